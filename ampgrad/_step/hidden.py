"""Wrappers that another transformation, such as `optax.partition`, hides inside a stack.

They are part of the optimizer, so a step that is skipped does not reach them. One that must see
every call is refused where that can happen, and so is a harmful order.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dataflow, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.checks import Update
from ampgrad._state import finding
from ampgrad._state.nesting import find_states, walk_states
from ampgrad._state.slots import Kind, Place, get_kind, list_kinds

# (outer, inner): what would go wrong. Other orders give the right numbers.
_HARMFUL_ORDERS = {
    (Place.SYNC, Place.WINDOW): "the period would count micro-batches",
    (Place.SYNC, Place.MASTERS): "a sync would discard the masters' precision",
    (Place.SYNC, Place.AVERAGE): "the average would miss the syncs",
    (Place.SCALE, Place.WINDOW): "an overflow would drop a micro-batch, not its window",
    (Place.SCALE, Place.SYNC): "a replica that overflows would miss a sync and hang the rest",
    (Place.GUARD, Place.WINDOW): "a skip would drop a micro-batch, not its window",
    (Place.GUARD, Place.SYNC): "a replica that skips would miss a sync and hang the rest",
    (Place.GUARD, Place.SCALE): "an overflow would be skipped, and not lower the scale",
    (Place.AVERAGE, Place.WINDOW): "the average would count micro-batches",
    (Place.AVERAGE, Place.MASTERS): "the rounded params would be averaged, not the masters",
    (Place.AVERAGE, Place.SCALE): "the average would count skipped steps",
    (Place.AVERAGE, Place.GUARD): "the average would count skipped steps",
}
# True while a stack tries out an optimizer that it may skip.
_MAY_BE_SKIPPED: Any = jax.make_user_context(False)


def refuse_harmful_order(kinds: Iterable[Kind], optimizer_state: Tree) -> None:
    """Refuses what the optimizer's state shows. A constructor cannot see through the optimizer."""
    for outer in kinds:
        for inner in map(get_kind, walk_states(optimizer_state)):
            if inner is outer and outer.place not in (Place.WINDOW, Place.SYNC):
                raise make_duplicate_error(outer)
            if harm := _HARMFUL_ORDERS.get((outer.place, inner.place)):
                order = ", ".join(kind.title for kind in list_kinds())
                raise ValueError(
                    f"{inner.name} is hidden inside {outer.name} by another transformation, so "
                    f"{harm}. The right order, from the outside, is {order}. Nest them directly, "
                    "and put optax.chain and the like innermost."
                )


def refuse_skipping(update: Update, grads: Leaves, state: Tree) -> None:
    """Traces an optimizer that may be skipped, so that the wrappers in it can object."""
    if find_states(state, Place.WINDOW, Place.SYNC):
        with _MAY_BE_SKIPPED(True):
            dataflow.try_trace(update, grads, state)


def count_skip(state: Tree, applies: Any) -> Tree:
    """Counts a step that was skipped in the hidden windows, which are of one call each."""
    if applies is True or not find_states(state, Place.WINDOW):
        return state
    leaves = trees.name_leaves(state)
    names = [(*x, "windows") for x in finding.find_at(finding.find_by_type(state), Place.WINDOW)]
    skips = jnp.logical_not(applies)
    return trees.replace_leaves(
        state, {name: counters.increment(leaves[name], skips) for name in names}
    )


def refuse_if_skippable(name: str) -> None:
    """Raises in a wrapper that must see every call, if a stack around it may skip some."""
    if _MAY_BE_SKIPPED.value:
        raise ValueError(
            f"{name} is hidden inside another wrapper by a transformation such as optax.chain or "
            "partition. It would miss each step of weight 0, lose count, and could hang the other "
            "replicas. Nest the wrappers directly, with that transformation innermost. To sync "
            "only some params, give local_sgd a `mask`."
        )


def make_duplicate_error(kind: Kind) -> ValueError:
    included = "; mixed_precision includes both master weights and a loss scale"
    return ValueError(
        f"`inner` already contains {kind.name}, and only one may apply. Remove one"
        f"{included if kind.place in (Place.MASTERS, Place.SCALE) else ''}."
    )
