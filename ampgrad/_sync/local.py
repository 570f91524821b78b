"""Which params `mask` keeps local. No step asks.

Between syncs all params differ among the replicas, so their values do not tell a resize what not to
average. An anchor does, by its gaps. A state without one has a record, and it must be stored, since
`nnx.state` and Orbax keep no types, and `restore(only=...)` has no state in its target.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, names, trees
from ampgrad._base.trees import Name, Tree
from ampgrad._fp8 import is_statistic
from ampgrad._state import finding, slots
from ampgrad._state.nesting import is_wrapper_state
from ampgrad._state.slots import INNER, Place
from ampgrad._sync.state import LocalSGDState

_PREFIX = "local."  # So that `optax.tree.get` takes no key for a param or a field.


def record(params: Tree, shared: Tree) -> dict[str, Any]:
    """The option, if any param is local. Only its keys mean anything."""
    trained = {name for name, x in trees.by_name(params).items() if dtypes.is_inexact(x)}
    keys = [_key(name) for name in trained - trees.by_name(shared).keys()]
    flags = {key: jnp.array(False) for key in sorted(keys)}
    return {LocalSGDState.local.key: flags} if keys else {}


def without_records(tree: Tree) -> Tree:
    """For what is inside a local SGD, whose syncs reach the params that inner ones leave out."""

    def cleared(state: Any) -> Any:
        if not is_wrapper_state(state):
            return state
        if isinstance(state, LocalSGDState):
            return slots.drop_options(state, "local")
        return state._replace(inner_state=without_records(state.inner_state))

    return jax.tree.map(cleared, tree, is_leaf=is_wrapper_state)


def among(leaves: Collection[Name], run: Tree) -> set[Name]:
    """The params that a state in `run` keeps local, and their masters and moments."""
    entries = jax.tree.leaves_with_path(run, is_leaf=trees.is_none)
    gaps = {trees.path_name(path) for path, x in entries if x is None}
    arrays = {trees.path_name(path) for path, x in entries if x is not None}
    syncs = finding.find_at(finding.find(run), Place.SYNC)
    keys = {key for state in syncs for key in _local_keys(state, arrays, gaps)}
    roots = {
        name: name[:depth]
        for name in ({*arrays, *gaps, *leaves} if keys else ())
        for depth in reversed(range(len(name)))
        if _key(_unboxed(name[depth:])) in keys
    }
    # If "w" is local, a shared "layer/w" ends alike, but lies deeper in the same tree.
    found = set(roots.values())
    shallowest = {root for root in found if found.isdisjoint(root[:i] for i in range(len(root)))}
    return {name for name in leaves if roots.get(name) in shallowest}


def _local_keys(state: Name, arrays: set[Name], gaps: set[Name]) -> Iterator[str]:
    """An anchor also has a gap for each statistic, and for each param that is frozen."""
    for key, *_ in _within(arrays, state + LocalSGDState.local.path):
        yield _key(_unboxed(tuple(key.removeprefix(_PREFIX).split("."))))
    anchor, inner = state + LocalSGDState.anchor.path, (*state, INNER)
    unshared = _within(gaps, anchor)
    params = unshared | _within(arrays, anchor)
    frozen = _params_of(_within(gaps, inner), params) - _params_of(_within(arrays, inner), params)
    yield from (_key(x) for x in unshared if x not in frozen and not is_statistic(x, unshared))


def _within(leaves: set[Name], prefix: Name) -> set[Name]:
    return {_unboxed(name[len(prefix) :]) for name in leaves if names.is_under(name, prefix)}


def _params_of(moments: set[Name], params: set[Name]) -> set[Name | None]:
    return {next((x[i:] for i in range(len(x)) if x[i:] in params), None) for x in moments}


def _unboxed(name: Name) -> Name:
    """In a checkpoint, a Flax variable looks like a param called `value`."""
    return _unboxed(name[:-1]) if name[1:][-1:] == ("value",) else name


def _key(name: Name) -> str:
    return _PREFIX + ".".join(name)
