from typing import NamedTuple

import jax
import optax
import pytest

from ampgrad._step import skipping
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


class _Unguarded(NamedTuple):
    pass


@pytest.fixture
def unguarded(monkeypatch):
    """Marks an optimizer whose steps local SGD does not check, so that faults reach the syncs."""
    choose_scope = skipping.choose_scope

    def choose(plan, state, partners):
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _Unguarded))
        is_marked = any(isinstance(node, _Unguarded) for node in nodes)
        return skipping.Scope.NOTHING if is_marked else choose_scope(plan, state, partners)

    monkeypatch.setattr(skipping, "choose_scope", choose)
    mark = optax.GradientTransformation(lambda _: _Unguarded(), optax.identity().update)
    return lambda inner: optax.chain(mark, inner)
