"""Gives a replica that went wrong the optimizer state of a sound one.

A fresh state would restart its schedules, and zeroed moments would make its next steps too large.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes, finite, gate, trees
from ampgrad._base.owners import owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._state import LossScaleState, SpikeState, is_wrapper_state

# What a replica takes over beside its optimizer. It keeps the counts of what happened to it.
_OF_WRAPPERS = {
    LossScaleState: (
        "loss_scale",
        "good_steps",
        "bad_steps",
        "consecutive_skips",
        "skips_at_minimum",
        "at_maximum",
    ),
    SpikeState: ("norms_seen", "losses_seen", "recent_norms", "recent_losses"),
}


class Healed(NamedTuple):
    state: Tree
    is_healed: jax.Array


def of_local_params(state: Tree, params: Leaves, shared: set[Name]) -> set[Name]:
    """The leaves of `state` that belong to a param which differs between replicas by design."""
    if all(name in shared for name, x in params.items() if dtypes.is_inexact(x)):
        return set()
    return {name for name, owner in owners(state, params).items() if owner not in shared}


def restored(
    state: Tree,
    local: set[Name],
    is_due: Any,
    is_left_out: jax.Array,
    can_heal: jax.Array,
    names: axes.Axes,
    model_axes: axes.Axes,
    all_axes: axes.Axes,
) -> Healed:
    """A replica whose moments are not finite is healed too, since it may have stopped moving."""
    leaves = copied(state)
    is_donor = ~is_left_out & is_sound(leaves, model_axes)
    donors = axes.gathered(is_donor.astype(jnp.int32), names) > 0
    heals = is_due & can_heal & (is_left_out | (~is_donor & donors.any()))

    def copy(own: Leaves) -> Leaves:
        gives = is_donor & (lax.axis_index(names) == jnp.argmax(donors))
        sent = {n: jnp.where(gives, _as_number(x), 0) for n, x in own.items() if n not in local}
        new = {name: usable(x) for name, x in own.items()}
        for name, given in collectives.total(sent, names).items():
            new[name] = jnp.where(donors.any(), given.astype(own[name].dtype), new[name])
        return {name: jnp.where(heals, new[name], x) for name, x in own.items()}

    leaves = gate.branch(~axes.everywhere(~heals, all_axes), copy, leaves)
    return Healed(trees.replaced(state, leaves), heals)


def copied(state: Tree) -> Leaves:
    """What one replica can give to another."""
    return trees.by_name(_copied_part(state))


def is_sound(leaves: Leaves, model_axes: axes.Axes = ()) -> jax.Array:
    """A scalar may be infinite on purpose, as a lowest loss so far is at first."""
    values = [x if jnp.ndim(x) else finite.without_inf(x) for x in _floats(leaves).values()]
    return collectives.all_finite(values, model_axes)


def _copied_part(state: Tree) -> Tree:
    def part(node: Any) -> Any:
        if not is_wrapper_state(node):
            return None if dtypes.is_key(node) else node
        taken = {field: getattr(node, field) for field in _OF_WRAPPERS.get(type(node), ())}
        taken["inner_state"] = _copied_part(node.inner_state)
        return node._replace(**dict.fromkeys(node._fields) | taken)

    return jax.tree.map(part, state, is_leaf=is_wrapper_state)


def _floats(leaves: Leaves) -> Leaves:
    return {name: x for name, x in leaves.items() if dtypes.is_inexact(x)}


def _as_number(x: jax.Array) -> jax.Array:
    return x.astype(jnp.uint8) if x.dtype == bool else x


def usable(x: jax.Array) -> jax.Array:
    """The best that is left when no sound replica has this value."""
    if not dtypes.is_inexact(x):
        return x
    return jnp.where(finite.each(x if x.ndim else finite.without_inf(x)), x, 0)
