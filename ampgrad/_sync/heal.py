"""Gives a replica that went wrong the shared params, and the optimizer state of a sound one.

A fresh state would restart its schedules, and zeroed moments would make its next steps too large.
Each wrapper's slots say what is copied, and what is reset.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad._base import axes, counters, dtypes, finite, gate, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._state import finding, slots
from ampgrad._state.nesting import find_states
from ampgrad._state.slots import Heal, Place, get_kind
from ampgrad._sync.settings import Shared, Sync
from ampgrad._sync.state import LocalSGDState
from ampgrad._sync.timetable import Events


def restore(
    sync: Sync,
    shared: Shared,
    events: Events,
    is_left_out: jax.Array,
    unsent: Tree,
    params: Leaves,
    old_anchors: Leaves,
    state: LocalSGDState,
) -> tuple[Leaves, LocalSGDState, jax.Array]:
    """Heals this replica if it needs that, and if what no other can give it, `unsent`, is sound.

    One whose moments are not finite is healed too, since it may have stopped moving.
    """
    names, inner = sync.axis_names, state.inner_state
    can_heal = collectives.are_finite(jax.tree.map(finite.clear_inf, unsent), shared.model_axes)
    leaves, local = select_copied(inner), find_local(inner, shared)
    is_donor = ~is_left_out & is_sound(leaves, shared.model_axes)
    donors = axes.stack_by_sum(is_donor.astype(jnp.int32), names) > 0
    heals = events.sends.any() & can_heal & (is_left_out | (~is_donor & donors.any()))

    def copy(own: Leaves) -> Leaves:
        gives = is_donor & (lax.axis_index(names) == jnp.argmax(donors))
        sent = {n: jnp.where(gives, _as_number(x), 0) for n, x in own.items() if n not in local}
        new = {name: make_usable(x) for name, x in own.items()}
        for name, given in collectives.sum_over_replicas(sent, names).items():
            new[name] = jnp.where(donors.any(), given.astype(own[name].dtype), new[name])
        return {name: jnp.where(heals, new[name], x) for name, x in own.items()}

    leaves = gate.branch(~axes.holds_everywhere(~heals, shared.all_axes), copy, leaves)
    # The others receive what is delayed only later, and so does this replica.
    at_once, goals = (events.sends & events.at_once).any(), trees.name_leaves(state.anchor)
    if is_traced(at_once):
        goals = optax.tree.where(at_once, goals, old_anchors)
    elif not at_once:  # In a round, the steps must not wait for the transfer.
        goals = old_anchors
    params = {
        name: jnp.where(heals, trees.shard_like(dtypes.widen(goals[name]), x), x)
        for name, x in params.items()
    }
    return (
        params,
        count(state._replace(inner_state=trees.replace_leaves(inner, leaves)), heals),
        heals,
    )


def count(state: LocalSGDState, heals: Any) -> LocalSGDState:
    if state.healed is None:
        return state
    return slots.put(state, healed=counters.increment(state.healed, heals))


def has_happened(before: LocalSGDState, after: LocalSGDState) -> Any:
    return before.healed is not None and after.healed != before.healed


def reset_outside(after: Any, before: Any) -> Any:
    """Zeroes a wrapper's slots that ask for it, if a sync inside it has healed this replica."""
    own = trees.name_leaves(after._replace(inner_state=None))
    found = finding.find_slots(own, {(): get_kind(after)})
    reset = {name: own[name] for name, (_, slot) in found.items() if slot.on_heal is Heal.RESET}
    for pair in zip(*(find_states(x, Place.SYNC) for x in (before, after)), strict=True):
        if reset and (is_healed := has_happened(*pair)) is not False:
            return trees.replace_leaves(after, trees.zero_unless(~is_healed, reset))
    return after


def clear_params(targets: Leaves, params: Leaves, is_healed: Any) -> Leaves:
    """Returns the params to store `targets` over. A broken replica's inf was not on purpose."""
    if is_healed is False:
        return params

    def clear(target: jax.Array, param: jax.Array) -> jax.Array:
        blank = jnp.where(dtypes.is_inf(target), target, 0).astype(param.dtype)
        return jnp.where(is_healed, trees.shard_like(blank, param), param)

    narrow = (name for name in targets if dtypes.is_narrow(params.get(name)))
    return params | {name: clear(targets[name], params[name]) for name in narrow}


def select_copied(state: Tree) -> Leaves:
    """Returns what one replica can give to another. Each keeps its own random keys."""
    leaves = trees.name_leaves(state)
    own = finding.find_slots(leaves, finding.find_by_type(state))
    kept = {name for name, (_, slot) in own.items() if slot.on_heal is not Heal.COPY}
    return {name: x for name, x in leaves.items() if name not in kept and not dtypes.is_key(x)}


def find_local(state: Tree, shared: Shared) -> set[Name]:
    """Returns the leaves of `state` that belong to a param which `mask` keeps local."""
    names = shared.names
    if all(name in names for name, x in shared.params.items() if dtypes.is_inexact(x)):
        return set()
    return {name for name, owner in find_owners(state, shared.params).items() if owner not in names}


def is_sound(leaves: Leaves, model_axes: axes.Axes = ()) -> jax.Array:
    """Whether they are finite. A scalar may be inf on purpose, as a lowest loss is at first."""
    floats = filter(dtypes.is_inexact, leaves.values())
    values = [x if jnp.ndim(x) else finite.clear_inf(x) for x in floats]
    return collectives.are_finite(values, model_axes)


def make_usable(x: jax.Array) -> jax.Array:
    """Zeroes what is not finite, which is the best to do when no sound replica has this value."""
    if not dtypes.is_inexact(x):
        return x
    return jnp.where(finite.is_finite(x if x.ndim else finite.clear_inf(x)), x, 0)


def _as_number(x: jax.Array) -> jax.Array:
    """Returns `x` in a dtype to sum. Beside an Explicit axis, a bf16 sum aborts the CPU's XLA."""
    return x.astype(jnp.uint8) if x.dtype == bool else dtypes.widen(x)
