"""What each array of an optimizer's state is, and whose, from shapes alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ampgrad._base import dtypes, trees
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._state import finding
from ampgrad._state.slots import Like, Option, Role, Slot, list_kinds
from ampgrad._sync.outer import index_params

# Stands for the user's optimizer, which declares nothing.
_OPTIMIZER = Slot(like=Like.PARAMS, label="optimizer")


class Entry(NamedTuple):
    leaf: jax.ShapeDtypeStruct
    slot: Slot
    param: Name | None

    @property
    def is_stacked(self) -> bool:
        """Whether it has a row for each replica."""
        return isinstance(self.slot, Option) and self.slot.is_stacked


def list_labels() -> list[str]:
    """Returns the rows of a report in their order: the masters first, and the counters last."""
    slots = [*(slot for kind in list_kinds() for slot in kind.slots), _OPTIMIZER]
    slots.sort(key=lambda x: (x.label == Slot.label, x.is_small, x.role is not Role.MASTERS))
    return list(dict.fromkeys(slot.label for slot in slots))


def describe(tx: Any, params: Tree) -> tuple[Leaves, Tree, dict[Name, Entry]]:
    """Returns the params' arrays and the state, both abstract, and an entry per array of state."""
    arrays = {
        n: _to_abstract(x)
        for n, x in trees.name_leaves(params).items()
        if dtypes.get_dtype(x) is not None
    }
    if not arrays:
        raise ValueError("params holds no arrays. Pass the optimizer first, and then the params.")
    state = jax.eval_shape(lambda arrays: tx.init(trees.replace_leaves(params, arrays)), arrays)

    owned, leaves, entries = find_owners(state, arrays), trees.name_leaves(state), {}
    slots = finding.find_slots(leaves, finding.find_by_type(state))
    find_outer_owner = index_params(arrays)
    for name, leaf in leaves.items():
        slot = slots[name][1] if name in slots else _OPTIMIZER
        param = find_outer_owner(name[-1]) if slot.like is Like.PIECES else owned.get(name)
        entries[name] = Entry(leaf, slot, None if slot.is_small else param)
    return arrays, state, entries


def _to_abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, sharding.spec)  # Offloading changes no size.
    dtype = leaf.dtype if dtypes.is_key(leaf) else jnp.result_type(leaf)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=sharding)
