import pytest

from ampgrad._sharding import layout


@pytest.fixture
def platform(platform, monkeypatch):
    """With "accelerator", the step also takes its turns as on a GPU or TPU."""
    monkeypatch.setattr(layout, "has_cpus", lambda _: platform == "cpu")
    return platform
