"""A moving average of the params in full precision."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._state import AverageState


class Average(NamedTuple):
    decay: Any

    def decay_at(self, completed: jax.Array) -> Any:
        decay: Any = self.decay(completed) if callable(self.decay) else self.decay
        if shape := jnp.shape(decay):
            raise ValueError(f"`decay` returned shape {shape}. Make it return one number.")
        return decay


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
    decay = average.decay_at(state.steps)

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


def amended(average: Average, state: AverageState, old: Leaves, new: Leaves) -> AverageState:
    """As if the last step had ended at `new` and not at `old`."""
    decay = average.decay_at(state.steps - 1)

    def moved(name: trees.Name, x: jax.Array) -> jax.Array:
        gap = trees.typed_like(jnp.where(new[name] == old[name], 0, new[name] - old[name]), x)
        return x + jnp.asarray(1 - decay, x.dtype) * gap

    stored = {name: x for name, x in trees.by_name(state.average).items() if name in new}
    changed = {name: moved(name, x) for name, x in stored.items()}
    return state._replace(average=trees.replaced(state.average, changed))


def restarted(state: AverageState, params: Leaves, restarts: Any) -> AverageState:
    """A healed replica's average holds what went wrong, so it begins again at the params."""
    if restarts is False:
        return state
    stored = {name: x for name, x in trees.by_name(state.average).items() if name in params}
    new = {n: jnp.where(restarts, trees.typed_like(params[n], x), x) for n, x in stored.items()}
    return state._replace(average=trees.replaced(state.average, new))
