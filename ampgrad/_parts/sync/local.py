"""The record of which params `mask` keeps local. No step reads it.

Between syncs all params differ among the replicas, so only this tells a resize what not to average.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, names, trees
from ampgrad._base.trees import Name, Tree
from ampgrad._state import LocalSGDState, is_wrapper_state

OPTION = "local"
_PREFIX = "local."  # So that `optax.tree.get` takes no key for a param or a field.


def record(params: Tree, shared: Tree) -> dict[str, Any]:
    """The option, if any param is local. Only its keys mean anything."""
    trained = {name for name, x in trees.by_name(params).items() if dtypes.is_inexact(x)}
    keys = [_key(name) for name in trained - trees.by_name(shared).keys()]
    return {OPTION: {key: jnp.array(False) for key in sorted(keys)}} if keys else {}


def without_records(tree: Tree) -> Tree:
    """For what is inside a local SGD, whose syncs reach the params that inner ones leave out."""

    def cleared(state: Any) -> Any:
        if not is_wrapper_state(state):
            return state
        if isinstance(state, LocalSGDState):
            return state._replace(options={k: x for k, x in state.options.items() if k != OPTION})
        return state._replace(inner_state=without_records(state.inner_state))

    return jax.tree.map(cleared, tree, is_leaf=is_wrapper_state)


def is_record(name: Name) -> bool:
    """`name` has no Flax variable in it."""
    return name[-3:-1] == ("options", OPTION) and name[-1].startswith(_PREFIX)


def among(leaves: Collection[Name], records: Collection[Name]) -> set[Name]:
    """The local params, and their masters and moments, by the keys among `records`."""
    keys = {name[-1] for name in records if is_record(name)}
    roots = {
        name: name[:depth]
        for name in leaves
        for depth in reversed(range(len(name) + 1))
        if keys and _key(name[depth:]) in keys
    }
    # If "w" is local, a shared "layer/w" ends alike, but lies deeper in the same tree.
    found = set(roots.values())
    return {name for name, root in roots.items() if not names.is_under(root, *found - {root})}


def _key(name: Name) -> str:
    return _PREFIX + ".".join(name)
