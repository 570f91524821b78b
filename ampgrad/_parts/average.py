"""A moving average of the params in full precision."""

from collections.abc import Container
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dtypes, finite, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._state import slots
from ampgrad._state.nesting import make_settings_error, unbox
from ampgrad._state.slots import Like, Loss, Option, Place, Role, Slot

_LOSS = Loss(
    "an average of the params", "Keep average_params and `trainable`", shown_by="averaged_steps"
)


@slots.allow_pickling
class LastStep(NamedTuple):
    """What the average took in last, so that a later edit of the params can take its place."""

    share: jax.Array  # Of the average. 0 leaves nothing to amend.
    was_skipped: jax.Array  # The very last step did not enter it.
    reached: Tree  # Like the average, with None where an fp32 master holds the same.


class AverageState(NamedTuple):
    steps: jax.Array
    averaged_steps: jax.Array  # Those that moved the params.
    # In at least fp32, with None for what is not trained.
    average: Annotated[Tree, Slot(like=Like.PARAMS, label="average", role=Role.AVERAGE, loss=_LOSS)]
    options: dict[str, Any]
    inner_state: Tree

    last_step = Option("last_step", like=Like.PARAMS, label="average", starts_at=0)


slots.declare(AverageState, "average_params", Place.AVERAGE, discard="average")


class Average(NamedTuple):
    decay: Any

    state_type = AverageState

    def read_decay(self, averaged_steps: jax.Array) -> Any:
        decay: Any = self.decay(averaged_steps) if callable(self.decay) else self.decay
        if shape := jnp.shape(decay):
            raise ValueError(f"`decay` returned shape {shape}. Make it return one number.")
        return decay


def init(params: Tree, mastered: Container[Name], inner_state: Tree) -> AverageState:
    """Returns the first state. `mastered` names the params that have an fp32 master."""

    def copy(param: Any) -> jax.Array | None:
        return jnp.copy(dtypes.widen(param)) if dtypes.is_inexact(param) else None

    average = jax.tree.map(copy, params)
    zeros = {
        n: jnp.zeros_like(x) for n, x in trees.name_leaves(average).items() if n not in mastered
    }
    last = LastStep(
        jnp.zeros((), jnp.float32), jnp.array(False), trees.arrange_like(average, zeros)
    )
    options = {AverageState.last_step.key: last}
    return AverageState(counters.make_zero(), counters.make_zero(), average, options, inner_state)


def settle(state: AverageState, kept: Leaves, params: Leaves) -> Leaves:
    """Returns the average as if the last step had ended at `params`, given in full precision.

    They differ from what that step reached if the user has masked or clipped them since, or a sync
    has moved them. `kept` is what the masters held after the step.
    """
    last = _get_last_step(state)
    fraction, reached = unbox(last.share), kept | trees.name_leaves(last.reached)

    def correct(name: Name, average: jax.Array) -> jax.Array:
        if params.get(name) is None:
            return average
        now, before = (trees.cast_like(jnp.asarray(x[name]), average) for x in (params, reached))
        own = jnp.expand_dims(fraction, range(fraction.ndim, average.ndim))  # One for each replica.
        return _shift(average, own, now, before, own != 0)

    return {name: correct(name, x) for name, x in trees.name_leaves(state.average).items()}


def advance(
    average: Average, state: AverageState, kept: Leaves, old: Leaves, new: Leaves, has_moved: Any
) -> AverageState:
    """Takes a step from `old` to `new` into the average. `kept` is what the masters held."""
    state = _follow(average, state, kept, old, new, has_moved, jnp.logical_not(has_moved))
    return state._replace(steps=counters.increment(state.steps))


def amend(
    average: Average, state: AverageState, kept: Leaves, old: Leaves, new: Leaves, has_moved: Any
) -> AverageState:
    """Takes in a sync that belongs to the last step, so that the two count as one."""
    was_skipped = _get_last_step(state).was_skipped
    old = old | {n: jnp.where(was_skipped, trees.cast_like(old[n], x), x) for n, x in new.items()}
    counts = was_skipped & has_moved
    return _follow(average, state, kept, old, new, counts, was_skipped & ~counts)


def restart(state: AverageState, params: Leaves, restarts: Any) -> AverageState:
    """Begins the average again at the params, if the replica `restarts` from the others'."""
    if restarts is False:
        return state
    stored = {name: x for name, x in trees.name_leaves(state.average).items() if name in params}
    new = {n: jnp.where(restarts, trees.cast_like(params[n], x), x) for n, x in stored.items()}
    return state._replace(average=trees.replace_leaves(state.average, new))


@jax.named_scope("average_params")
def _follow(
    average: Average,
    state: AverageState,
    kept: Leaves,
    old: Leaves,
    new: Leaves,
    counts: Any,
    is_skipped: jax.Array,
) -> AverageState:
    """Settles the last step at `old`, and takes in `new` if it `counts`.

    Until the first step that counts, the average is `old`, so weights may be loaded after `init`.
    One that is not finite begins again.
    """
    trees.require_all(trees.name_leaves(state.average), old, "an average")
    fraction = 1 - average.read_decay(state.averaged_steps)
    new = {name: x for name, x in (old | new).items() if x is not None}

    def follow(name: Name, before: jax.Array) -> jax.Array:
        first, param = (trees.cast_like(jnp.asarray(x[name]), before) for x in (old, new))
        before = jnp.where(state.averaged_steps > 0, before, first)
        before = jnp.where(finite.is_finite(before), before, param)
        return _shift(before, fraction, param, before, counts)

    moved = {name: follow(name, x) for name, x in settle(state, kept, old).items() if name in new}
    before = _get_last_step(state)
    last_fraction = jnp.where(counts, jnp.float32(fraction), before.share)
    last = LastStep(last_fraction, is_skipped, trees.replace_leaves(before.reached, new))
    return slots.put(
        state,
        averaged_steps=counters.increment(state.averaged_steps, counts),
        average=trees.replace_leaves(state.average, moved),
        last_step=trees.cast_like(last, before),
    )


def _shift(
    average: jax.Array, fraction: Any, new: jax.Array, old: jax.Array, when: Any
) -> jax.Array:
    """Adds a fraction of `new - old` to the average.

    A param that stands still, even at inf, adds exactly nothing.
    """
    moves = when & (new != old)
    gap = jnp.where(moves, new, 0) - jnp.where(moves, old, 0)
    return average + jnp.asarray(fraction).astype(average.dtype) * gap


def _get_last_step(state: AverageState) -> LastStep:
    if state.last_step is None:
        raise make_settings_error("by an earlier version of average_params")
    return state.last_step
