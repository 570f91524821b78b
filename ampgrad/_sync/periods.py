"""The length of a period: given, scheduled, or adapted to the loss."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, counters, dataflow, finite, gate
from ampgrad._state import slots
from ampgrad._state.nesting import make_settings_error
from ampgrad._sync.state import LocalSGDState

# The named scope of a rule that is read at a period's first step, and held until its last.
_HELD = "ampgrad_held_period"


class SyncStep(NamedTuple):
    """What a period may learn from one step."""

    axis_names: axes.Axes
    within: axes.Axes  # The axes inside a replica.
    completed: jax.Array  # Steps before this one.
    length: jax.Array  # Of the period so far, with this step.
    ends_period: jax.Array  # It synced, and not as part of the warm-up.
    is_forced: Any
    value: Any
    has_weight: Any  # Without any, `value` means nothing.
    is_applied: Any


def _read_rate(rate: Any, completed: Any) -> jax.Array:
    return jnp.asarray(rate(completed) if callable(rate) else rate, jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class QuadraticRule:
    learning_rate: Any
    growth: Any
    min_period: Any
    warmup_steps: Any
    total_steps: Any

    @jax.named_scope(_HELD)
    def __call__(self, completed: jax.Array) -> jax.Array:
        rate = _read_rate(self.learning_rate, jnp.maximum(completed, self.warmup_steps))
        rate = jnp.maximum(jnp.abs(rate), self.growth * 2.0**-16)  # It may reach 0.
        length = jnp.floor(jnp.square(self.growth / rate) * (1 + 1e-6))  # 3.9999995 is 4.
        period = jnp.maximum(counters.round_up(length), self.min_period)
        if self.total_steps is None:
            return period
        left = self.total_steps - completed
        return jnp.where(left > 0, jnp.minimum(period, left), self.min_period)


@dataclasses.dataclass(frozen=True, eq=False)
class GivenPeriod:
    period: Any

    @functools.cached_property
    def is_held(self) -> bool:
        step = jax.ShapeDtypeStruct((), jnp.int32)
        jaxpr = dataflow.try_trace(self.period, step) if callable(self.period) else None
        equations = dataflow.walk_equations(jaxpr.eqns if jaxpr else ())
        return any(dataflow.is_in_scope(eqn, _HELD) for eqn in equations)

    def init(self) -> tuple[jax.Array, dict[str, Any]]:
        return jnp.copy(counters.read_length(self.period, counters.make_zero())), {}

    def read(self, state: LocalSGDState) -> jax.Array:
        # From the setting, so that a run can resume with another period.
        step = state.steps - state.steps_since_sync if self.is_held else state.steps
        return counters.read_length(self.period, step)

    def adapt(self, state: LocalSGDState, step: SyncStep) -> LocalSGDState:
        return state._replace(period=self.read(state))


@slots.allow_pickling
class PeriodReference(NamedTuple):
    """The first finite, positive loss and learning rate; zeros until there is such a pair."""

    reference_loss: jax.Array
    reference_rate: jax.Array


class AdaptivePeriod(NamedTuple):
    initial_period: Any
    learning_rate: Any
    min_period: Any
    max_period: Any
    rule: str

    def init(self) -> tuple[jax.Array, dict[str, Any]]:
        reference = PeriodReference(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))
        return jnp.array(self.initial_period, jnp.int32), {LocalSGDState.adaptive.key: reference}

    def read(self, state: LocalSGDState) -> jax.Array:
        return state.period

    def adapt(self, state: LocalSGDState, step: SyncStep) -> LocalSGDState:
        if step.value is None:
            raise ValueError(
                "adaptive_local_sgd needs the loss. Call update(grads, opt_state, params, "
                "value=loss); with Linen, use ampgrad.TrainState, which forwards it."
            )
        if state.adaptive is None:
            raise make_settings_error("by local_sgd, not adaptive_local_sgd")
        local_loss = arguments.parse_scalar("value", step.value, jnp.float32)
        rate = _read_rate(self.learning_rate, step.completed)

        def learn(carry: tuple[jax.Array, PeriodReference]) -> tuple[jax.Array, PeriodReference]:
            period, reference = carry
            loss = _average_finite(local_loss, step.has_weight, step.axis_names)
            usable = _is_positive(loss) & _is_positive(rate)
            is_first = usable & (reference.reference_loss == 0)
            reference = optax.tree.where(is_first, PeriodReference(loss, rate), reference)
            answer = jnp.where(usable, self._apply_rule(loss, rate, reference), period)
            answer = jnp.clip(answer, self.min_period, self.max_period)
            return jnp.where(step.ends_period, answer, period), reference

        # The reference comes from a mean, so all replicas agree on whether they have one.
        reference = state.adaptive
        needs_loss = step.ends_period | (reference.reference_loss == 0)
        period, reference = gate.branch(needs_loss, learn, (state.period, reference))
        return slots.put(state, period=period, adaptive=reference)

    def _apply_rule(
        self, loss: jax.Array, rate: jax.Array, reference: PeriodReference
    ) -> jax.Array:
        progress = (reference.reference_rate / rate) * (loss / reference.reference_loss)
        initial = jnp.asarray(self.initial_period, jnp.float32)
        if self.rule == "paddle":
            return counters.round_up(jnp.sqrt(initial * progress))
        return counters.round_up(initial * jnp.sqrt(progress))


def _is_positive(x: jax.Array) -> jax.Array:
    return finite.is_finite(x) & (x > 0)


def _average_finite(loss: jax.Array, has_weight: Any, axis_names: axes.Axes) -> jax.Array:
    """Returns the mean over the replicas that have a finite loss, or 0 if there is none."""
    counts = has_weight & finite.is_finite(loss)
    local = jnp.stack([jnp.where(counts, loss, 0), counts.astype(jnp.float32)])
    total, replicas = axes.psum(local, axis_names)
    return total / jnp.maximum(replicas, 1)
