"""The loss scale: how it moves, and the counts of skipped steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, counters, dtypes, finite, scale_slips, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Tree
from ampgrad._state import LossScaleState, other_settings_error

SMALLEST_SCALE = 2.0**-126

ByLeaf = Callable[[], Leaves]  # Whether each was finite.


class DynamicRule(NamedTuple):
    initial_scale: Any
    growth_interval: Any
    growth_factor: Any
    backoff_factor: Any
    backoff_after: Any
    is_cumulative: bool  # Whether overflows count until the scale grows, and not only in a row.
    min_scale: Any
    max_scale: Any

    def grown(self, scale: jax.Array) -> jax.Array:
        higher = scale * self.growth_factor
        if self.max_scale is None:
            return jnp.where(finite.each(higher), higher, scale)
        return jnp.minimum(higher, self.max_scale)

    def backed_off(self, scale: jax.Array) -> jax.Array:
        lower = scale * self.backoff_factor
        if self.min_scale is None:
            return jnp.where(lower >= SMALLEST_SCALE, lower, scale)
        return jnp.maximum(lower, self.min_scale)

    def at_maximum(self, scale: jax.Array) -> jax.Array:
        return (self.grown(scale) <= scale) & (self.growth_factor > 1)

    def moved(self, state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
        good_steps = jnp.where(is_finite, counters.incremented(state.good_steps), 0)
        bad_steps = counters.incremented(state.bad_steps, ~is_finite)
        grows = good_steps >= self.growth_interval
        backs_off = ~is_finite & (bad_steps >= self.backoff_after)
        forgives = grows if self.is_cumulative else is_finite | backs_off
        scale = jnp.where(grows, self.grown(state.loss_scale), state.loss_scale)
        return state._replace(
            loss_scale=jnp.where(backs_off, self.backed_off(scale), scale),
            good_steps=jnp.where(grows, 0, good_steps),
            bad_steps=jnp.where(forgives, 0, bad_steps),
        )


class StaticRule(NamedTuple):
    initial_scale: Any

    def backed_off(self, scale: jax.Array) -> jax.Array:
        return scale

    def at_maximum(self, scale: jax.Array) -> jax.Array:
        return jnp.zeros_like(scale, bool)

    def moved(self, state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
        # The setting wins over a restored state's scale.
        return state._replace(loss_scale=jnp.full_like(state.loss_scale, self.initial_scale))


class LossScale(NamedTuple):
    rule: DynamicRule | StaticRule
    model_axes: axes.Axes
    tracks_overflows: bool
    checks_result: bool


def init(scale: LossScale, params: Tree, inner_state: Tree) -> LossScaleState:
    def zero_count(param: Any) -> jax.Array | None:
        return counters.zero() if dtypes.is_inexact(param) else None

    initial = jnp.array(scale.rule.initial_scale, jnp.float32)
    return LossScaleState(
        loss_scale=initial,
        good_steps=counters.zero(),
        bad_steps=counters.zero(),
        skipped_steps=counters.zero(),
        consecutive_skips=counters.zero(),
        skips_at_minimum=counters.zero(),
        at_maximum=scale.rule.at_maximum(initial),
        applied=jnp.array(False),
        options={"overflows": jax.tree.map(zero_count, params)} if scale.tracks_overflows else {},
        inner_state=inner_state,
    )


def require_scaled(scale: LossScale, state: LossScaleState, grads: Tree, params: Tree) -> None:
    """A static scale of 1 only skips steps, so any gradients will do."""
    is_dynamic, setting = isinstance(scale.rule, DynamicRule), scale.rule.initial_scale
    if grads is not None and (is_dynamic or (not is_traced(setting) and setting > 1)):
        scale_slips.require_scaled(state.loss_scale, is_dynamic, grads, params)


def advance(
    scale: LossScale,
    state: LossScaleState,
    is_finite: Any,
    by_leaf: ByLeaf,
    active: Any,
) -> LossScaleState:
    """Counts one step, unless it had no weight. The result has no `inner_state`."""
    rule, before = scale.rule, state._replace(inner_state=None)
    stuck = ~is_finite & (rule.backed_off(state.loss_scale) >= state.loss_scale)
    after = rule.moved(before, is_finite)
    after = after._replace(
        skipped_steps=counters.incremented(state.skipped_steps, ~is_finite),
        consecutive_skips=jnp.where(is_finite, 0, counters.incremented(state.consecutive_skips)),
        # Format 1 may hold -1 there.
        skips_at_minimum=jnp.where(stuck, counters.incremented(state.skips_at_minimum.clip(0)), 0),
        at_maximum=rule.at_maximum(after.loss_scale),
        options=_count_overflows(scale, state.options, by_leaf),
    )
    counted = after if active is True else optax.tree.where(active, after, before)
    return counted._replace(applied=is_finite & active)


def _count_overflows(scale: LossScale, options: dict[str, Any], by_leaf: ByLeaf) -> dict[str, Any]:
    if "overflows" not in options:
        if scale.tracks_overflows:
            raise other_settings_error("without track_overflows")
        return options
    flags = by_leaf()
    faults = ~axes.everywhere(jnp.array(list(flags.values()), bool), scale.model_axes)
    old = trees.by_name(options["overflows"])
    new = {name: counters.incremented(old[name], faults[i]) for i, name in enumerate(flags)}
    return options | {"overflows": trees.replaced(options["overflows"], new)}
