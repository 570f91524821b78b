"""A moving average of the params in full precision."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._state import AverageState


class Average(NamedTuple):
    decay: Any


def init(params: Tree, inner_state: Tree) -> AverageState:
    def copy(param: Any) -> jax.Array | None:
        return jnp.copy(dtypes.widened(param)) if dtypes.is_inexact(param) else None

    average = jax.tree.map(copy, params)
    return AverageState(counters.zero(), counters.zero(), average, {}, inner_state)


@jax.named_scope("average_params")
def advance(
    average: Average, state: AverageState, old: Leaves, new: Leaves, has_moved: Any
) -> AverageState:
    """Takes the params before and after a step.

    Until the first one that moves them, the average follows `old`, so weights may be loaded after
    `init`.
    """
    stored = trees.by_name(state.average)
    trees.require_all(stored, old, "an average")
    decay: Any = average.decay(state.steps) if callable(average.decay) else average.decay
    if jnp.shape(decay) != ():
        raise ValueError(f"`decay` returned shape {jnp.shape(decay)}. Make it return one number.")

    def averaged(name: trees.Name, before: jax.Array) -> jax.Array:
        first = trees.typed_like(jnp.asarray(old[name]), before)
        param = trees.typed_like(jnp.asarray(new.get(name, first)), before)
        before = jnp.where(state.averaged_steps > 0, before, first)
        # A param that stands still, at inf too, keeps its average exactly.
        moves = has_moved & (param != before)
        gap = jnp.where(moves, param, 0) - jnp.where(moves, before, 0)
        return before + jnp.asarray(1 - decay, before.dtype) * gap

    moved = {name: averaged(name, x) for name, x in stored.items() if old[name] is not None}
    return state._replace(
        steps=counters.incremented(state.steps),
        averaged_steps=counters.incremented(state.averaged_steps, has_moved),
        average=trees.replaced(state.average, moved),
    )
