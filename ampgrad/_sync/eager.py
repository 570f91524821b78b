"""Eager updates: a replica steps on its own change at once, and on the others' a period late.

No step of the anchor then waits for the exchange that it starts.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, finite, gate, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import collectives
from ampgrad._sync import constants


def make_own_term(deltas: Leaves, anchors: Leaves, counted: Any, names: axes.Axes) -> Leaves:
    """Returns this replica's term of the mean. Whatever it misses is made up a period later."""
    divisor = jnp.float32(axes.get_size(names)) if counted is None else jnp.maximum(counted, 1)
    return {
        name: deltas[name] / divisor.astype(x.dtype) if name in deltas else jnp.zeros_like(x)
        for name, x in anchors.items()
    }


def is_delivered(late: Leaves, all_axes: axes.Axes) -> jax.Array:
    flags = [(x == 0).all() for x in collectives.bundle_leaves(late)]
    return axes.holds_everywhere(jnp.array(flags, bool).all(), all_axes)


def split(
    late: Leaves, own: Leaves, means: Leaves, steps: jax.Array, is_full: Any
) -> tuple[Leaves, Leaves]:
    """Returns what the anchors step on now, and what is left for the next time."""
    now = {name: x + own[name] for name, x in late.items()}
    others = {name: means[name] - own[name] for name in late}
    if is_full is not False:
        now = jax.tree.map(jnp.add, now, trees.zero_unless(is_full, others))
        others = trees.zero_unless(jnp.logical_not(is_full), others)
    return now, jax.tree.map(jnp.add, others, trees.zero_unless(~steps, now))


def reunite(is_forced: Any, held: Tree, names: axes.Axes) -> Tree:
    """Averages the anchors and the outer state in a forced sync, which must leave one model."""

    def average(floats: Leaves) -> Leaves:
        is_live = collectives.are_finite(jax.tree.map(finite.clear_inf, held[0]))
        return constants.average(floats, is_live, names)

    floats = {name: x for name, x in trees.name_leaves(held).items() if dtypes.is_inexact(x)}
    return trees.replace_leaves(held, gate.branch(is_forced, average, floats))
