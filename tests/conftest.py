import jax
import pytest

from tests.cover import spare_cases


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in spare_cases(items):
        item.add_marker("exhaustive")


@pytest.fixture(params=["cpu", "accelerator"])
def platform(request, monkeypatch):
    """With "accelerator", the CPU runs the forms of the gates that a GPU or TPU would get."""
    if request.param == "accelerator":

        def as_accelerator(*args, default, **_):
            return default(*args)

        monkeypatch.setattr(jax.lax, "platform_dependent", as_accelerator)
    return request.param
