"""What each array of an optimizer's state is, and whose, from shapes alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ampgrad._base import dtypes, trees
from ampgrad._base.owners import owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._state import TRACKED, is_wrapper_state

_OPTIMIZER, _COUNTERS, OUTER = "optimizer", "counters", "outer optimizer"
_SPIKES, _TRACKED = "spike history", "tracked numbers"
# By a wrapper's field, or key of its options. Whatever else it holds is small.
_PARTS = {
    "masters": "masters",
    "window": "window sums",
    "maxima": "window sums",
    "residual": "error feedback",
    "average": "average",
    "last_step": "average",
    "anchor": "anchor",
    "late": "late changes",
    "outer": OUTER,
    "recent_norms": _SPIKES,
    "recent_losses": _SPIKES,
    "noise_sums": _TRACKED,
}
SMALL = _SPIKES, _TRACKED, _COUNTERS  # Whole on every device, whatever their shapes.
ORDER = [*dict.fromkeys(x for x in _PARTS.values() if x not in SMALL), _OPTIMIZER, *SMALL]
_STACKED = "stacked_"


class Entry(NamedTuple):
    leaf: jax.ShapeDtypeStruct
    part: str
    param: Name | None
    is_stacked: bool  # Whether it has a row for each replica.


def of(tx: Any, params: Tree) -> tuple[Leaves, Tree, dict[Name, Entry]]:
    """The params' arrays and the state, both abstract, and an entry for each array of the state."""
    arrays = {
        n: _abstract(x) for n, x in trees.by_name(params).items() if dtypes.dtype_of(x) is not None
    }
    if not arrays:
        raise ValueError("params holds no arrays. Pass the optimizer first, and then the params.")
    state = jax.eval_shape(lambda arrays: tx.init(trees.replaced(params, arrays)), arrays)

    owned, places, entries = owners(state, arrays), _places(state, ()), {}
    for name, leaf in trees.by_name(state).items():
        part = _part(places[name].removeprefix(_STACKED))
        param = _outer_owner(name, arrays) if part == OUTER else owned.get(name)
        is_stacked = places[name].startswith(_STACKED)
        entries[name] = Entry(leaf, part, None if part in SMALL else param, is_stacked)
    return arrays, state, entries


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, sharding.spec)  # Offloading changes no size.
    dtype = leaf.dtype if dtypes.is_key(leaf) else jnp.result_type(leaf)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=sharding)


def _places(tree: Tree, prefix: Name) -> dict[Name, str]:
    """For each leaf, the field or option of a wrapper that holds it; empty for the optimizer's."""
    found = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_wrapper_state):
        if not is_wrapper_state(node):
            found[prefix + trees.leaf_name(path)] = ""
            continue
        state = prefix + trees.path_name(path)
        for name in trees.by_name(node._replace(inner_state=None)):
            found[state + name] = name[1] if name[0] == "options" else name[0]
        found |= _places(node.inner_state, (*state, "inner_state"))
    return found


def _part(place: str) -> str:
    if place.startswith(TRACKED):
        return _TRACKED
    return _PARTS.get(place, _COUNTERS) if place else _OPTIMIZER


def _outer_owner(name: Name, params: Leaves) -> Name | None:
    """The outer optimizer's state is flat, with each leaf's path joined by dots."""
    owners = [param for param in params if name[-1].endswith(".".join(("", *param))) or not param]
    return max(owners, key=len, default=None)
