"""Skipping a step whose gradient norm or loss is far above the recent ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import arguments, axes, counters, finite
from ampgrad._state import SpikeState, other_settings_error

_LATEST_START = 64
_SMALLEST_SPREAD = 1e-6  # Of the largest recent number, so that rounding is no spike.


class Spikes(NamedTuple):
    sigmas: Any
    window: int

    @property
    def fewest_seen(self) -> int:
        """Before the first step that is watched. A deviation takes two numbers."""
        return max(min(_LATEST_START, self.window // 2) - 1, 2)


class Reading(NamedTuple):
    norm: jax.Array
    loss: jax.Array | None
    is_spike: jax.Array


def init(spikes: Spikes, inner_state: Any) -> SpikeState:
    return SpikeState(
        spikes=counters.zero(),
        applied=jnp.array(False),
        norms_seen=counters.zero(),
        losses_seen=counters.zero(),
        recent_norms=jnp.zeros(spikes.window, jnp.float32),
        recent_losses=jnp.zeros(spikes.window, jnp.float32),
        options={},
        inner_state=inner_state,
    )


def read(
    spikes: Spikes, state: SpikeState, norm: jax.Array, value: Any, model_axes: axes.Axes
) -> Reading:
    if state.recent_norms.shape != (spikes.window,):
        raise other_settings_error(f"with window={len(state.recent_norms)}, not {spikes.window}")
    is_spike = ~finite.each(norm) | _is_far(spikes, norm, state.recent_norms, state.norms_seen)
    if value is None:
        return Reading(norm, None, is_spike)
    loss = lax.stop_gradient(arguments.scalar_argument("value", value, jnp.float32))
    # Devices that share a gradient must share the decision, even if each brings its own loss.
    if shared := tuple(sorted({*model_axes, *(axes.varying(loss) - axes.varying(norm))}, key=repr)):
        loss = axes.total(loss, shared) / axes.size(shared)
    is_high = _is_far(spikes, loss, state.recent_losses, state.losses_seen)
    return Reading(norm, loss, is_spike | (finite.each(loss) & is_high))


def advance(state: SpikeState, reading: Reading, counts: Any) -> SpikeState:
    """`counts` is false for an overflow, and for a window with no weight.

    A spike is recorded like any other step. That lets a lasting shift through.
    """
    counts_finite = counts & finite.each(reading.norm)
    norms, seen = _record(reading.norm, state.recent_norms, state.norms_seen, counts_finite)
    state = state._replace(recent_norms=norms, norms_seen=seen)
    if (loss := reading.loss) is not None:
        counts_finite &= finite.each(loss)
        losses, seen = _record(loss, state.recent_losses, state.losses_seen, counts_finite)
        state = state._replace(recent_losses=losses, losses_seen=seen)
    spikes = counters.incremented(state.spikes, counts & reading.is_spike)
    return state._replace(spikes=spikes, applied=counts & ~reading.is_spike)


def _is_far(spikes: Spikes, number: jax.Array, recent: jax.Array, seen: jax.Array) -> jax.Array:
    is_seen = jnp.arange(spikes.window, dtype=jnp.int32) < seen
    count = jnp.clip(seen, 1, spikes.window).astype(jnp.float32)
    # In this unit no square overflows, and no reciprocal flushes to zero.
    unit = jnp.clip(jnp.abs(recent).max(), 2.0**-100, 2.0**100)
    recent = recent / unit
    mean = jnp.where(is_seen, recent, 0).sum() / count
    spread = jnp.sqrt(jnp.where(is_seen, jnp.square(recent - mean), 0).sum() / count)
    limit = mean + spikes.sigmas * jnp.maximum(spread, _SMALLEST_SPREAD)
    return (seen >= spikes.fewest_seen) & (number > limit * unit)


def _record(
    number: jax.Array, recent: jax.Array, seen: jax.Array, when: Any
) -> tuple[jax.Array, jax.Array]:
    pushed = jnp.concatenate([number[None], recent[:-1]])
    return jnp.where(when, pushed, recent), counters.incremented(seen, when & (seen < len(recent)))
