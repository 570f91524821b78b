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
    """Returns the option that names the local params, if there are any. Only its keys matter."""
    trained = {name for name, x in trees.name_leaves(params).items() if dtypes.is_inexact(x)}
    keys = [_to_key(name) for name in trained - trees.name_leaves(shared).keys()]
    flags = {key: jnp.array(False) for key in sorted(keys)}
    return {LocalSGDState.local.key: flags} if keys else {}


def drop_records(tree: Tree) -> Tree:
    """Drops the records inside a local SGD, whose syncs reach what inner ones leave out."""

    def clear(state: Any) -> Any:
        if not is_wrapper_state(state):
            return state
        if isinstance(state, LocalSGDState):
            return slots.drop_options(state, "local")
        return state._replace(inner_state=drop_records(state.inner_state))

    return jax.tree.map(clear, tree, is_leaf=is_wrapper_state)


def find(leaves: Collection[Name], run: Tree) -> set[Name]:
    """Returns which `leaves` a state in `run` keeps local: params, their masters and moments."""
    entries = jax.tree.leaves_with_path(run, is_leaf=trees.is_none)
    gaps = {trees.to_stored_name(path) for path, x in entries if x is None}
    arrays = {trees.to_stored_name(path) for path, x in entries if x is not None}
    syncs = finding.find_at(finding.find(run), Place.SYNC)
    keys = {key for state in syncs for key in _find_local_keys(state, arrays, gaps)}
    roots = {
        name: name[:depth]
        for name in ({*arrays, *gaps, *leaves} if keys else ())
        for depth in reversed(range(len(name)))
        if _to_key(_unbox(name[depth:])) in keys
    }
    # If "w" is local, a shared "layer/w" ends alike, but lies deeper in the same tree.
    found = set(roots.values())
    shallowest = {root for root in found if found.isdisjoint(root[:i] for i in range(len(root)))}
    return {name for name in leaves if roots.get(name) in shallowest}


def _find_local_keys(state: Name, arrays: set[Name], gaps: set[Name]) -> Iterator[str]:
    """Yields a key for each local param, from the state's record or from its anchor's gaps.

    An anchor also has a gap for each statistic, and for each param that is frozen.
    """
    for key, *_ in _select_under(arrays, state + LocalSGDState.local.path):
        yield _to_key(_unbox(tuple(key.removeprefix(_PREFIX).split("."))))
    anchor, inner = state + LocalSGDState.anchor.path, (*state, INNER)
    unshared = _select_under(gaps, anchor)
    params = unshared | _select_under(arrays, anchor)
    frozen = _find_params(_select_under(gaps, inner), params) - _find_params(
        _select_under(arrays, inner), params
    )
    yield from (_to_key(x) for x in unshared if x not in frozen and not is_statistic(x, unshared))


def _select_under(leaves: set[Name], prefix: Name) -> set[Name]:
    return {_unbox(name[len(prefix) :]) for name in leaves if names.is_under(name, prefix)}


def _find_params(moments: set[Name], params: set[Name]) -> set[Name | None]:
    return {next((x[i:] for i in range(len(x)) if x[i:] in params), None) for x in moments}


def _unbox(name: Name) -> Name:
    """Strips Flax variables from a name. In a checkpoint, one looks like a param called `value`."""
    return _unbox(name[:-1]) if name[1:][-1:] == ("value",) else name


def _to_key(name: Name) -> str:
    return _PREFIX + ".".join(name)
