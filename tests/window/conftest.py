import pytest

from ampgrad._window import heads


@pytest.fixture
def small_chunks(monkeypatch):
    """Has tiny logits run in chunks of three rows."""
    monkeypatch.setattr(heads, "_FEWEST_VALUES", 1)
    monkeypatch.setattr(heads, "_FEWEST_ROWS", 3)
    monkeypatch.setattr(heads, "_MOST_ROWS", 6)
