"""When replicas sync: the period, and which fragments are sent and arrive on each of its steps."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, counters, dataflow, finite, gate
from ampgrad._state import LocalSGDState, PeriodReference, other_settings_error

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


def _rate_at(rate: Any, completed: Any) -> jax.Array:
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
        rate = _rate_at(self.learning_rate, jnp.maximum(completed, self.warmup_steps))
        rate = jnp.maximum(jnp.abs(rate), self.growth * 2.0**-16)  # It may reach 0.
        length = jnp.floor(jnp.square(self.growth / rate) * (1 + 1e-6))  # 3.9999995 is 4.
        period = jnp.maximum(counters.whole_steps(length), self.min_period)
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
        jaxpr = dataflow.jaxpr_of(self.period, step) if callable(self.period) else None
        equations = dataflow.nested(jaxpr.eqns if jaxpr else ())
        return any(dataflow.is_in_scope(eqn, _HELD) for eqn in equations)

    def initial(self) -> tuple[jax.Array, dict[str, Any]]:
        return jnp.copy(counters.length_at(self.period, counters.zero())), {}

    def current(self, state: LocalSGDState) -> jax.Array:
        # From the setting, so that a run can resume with another period.
        step = state.steps - state.steps_since_sync if self.is_held else state.steps
        return counters.length_at(self.period, step)

    def adapted(self, state: LocalSGDState, step: SyncStep) -> LocalSGDState:
        return state._replace(period=self.current(state))


class AdaptivePeriod(NamedTuple):
    initial_period: Any
    learning_rate: Any
    min_period: Any
    max_period: Any
    rule: str

    def initial(self) -> tuple[jax.Array, dict[str, Any]]:
        reference = PeriodReference(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))
        return jnp.array(self.initial_period, jnp.int32), {"adaptive": reference}

    def current(self, state: LocalSGDState) -> jax.Array:
        return state.period

    def adapted(self, state: LocalSGDState, step: SyncStep) -> LocalSGDState:
        if step.value is None:
            raise ValueError(
                "adaptive_local_sgd needs the loss. Call update(grads, opt_state, params, "
                "value=loss); with Linen, use ampgrad.TrainState, which forwards it."
            )
        if "adaptive" not in state.options:
            raise other_settings_error("by local_sgd, not adaptive_local_sgd")
        local_loss = arguments.scalar_argument("value", step.value, jnp.float32)
        rate = _rate_at(self.learning_rate, step.completed)

        def adapt(carry: tuple[jax.Array, PeriodReference]) -> tuple[jax.Array, PeriodReference]:
            period, reference = carry
            loss = _mean_of_finite(local_loss, step.has_weight, step.axis_names)
            usable = _is_positive(loss) & _is_positive(rate)
            is_first = usable & (reference.reference_loss == 0)
            reference = optax.tree.where(is_first, PeriodReference(loss, rate), reference)
            answer = jnp.where(usable, self._answer(loss, rate, reference), period)
            answer = jnp.clip(answer, self.min_period, self.max_period)
            return jnp.where(step.ends_period, answer, period), reference

        # The reference comes from a mean, so all replicas agree on whether they have one.
        reference = state.options["adaptive"]
        needs_loss = step.ends_period | (reference.reference_loss == 0)
        period, reference = gate.branch(needs_loss, adapt, (state.period, reference))
        return state._replace(period=period, options=state.options | {"adaptive": reference})

    def _answer(self, loss: jax.Array, rate: jax.Array, reference: PeriodReference) -> jax.Array:
        progress = (reference.reference_rate / rate) * (loss / reference.reference_loss)
        initial = jnp.asarray(self.initial_period, jnp.float32)
        if self.rule == "paddle":
            return counters.whole_steps(jnp.sqrt(initial * progress))
        return counters.whole_steps(initial * jnp.sqrt(progress))


def _is_positive(x: jax.Array) -> jax.Array:
    return finite.each(x) & (x > 0)


def _mean_of_finite(loss: jax.Array, has_weight: Any, axis_names: axes.Axes) -> jax.Array:
    """The mean over replicas that have a finite loss; 0 if there is none."""
    counts = has_weight & finite.each(loss)
    local = jnp.stack([jnp.where(counts, loss, 0), counts.astype(jnp.float32)])
    total, replicas = axes.total(local, axis_names)
    return total / jnp.maximum(replicas, 1)


class Events(NamedTuple):
    sends: jax.Array  # Per fragment.
    arrives: jax.Array | None  # Per fragment; None without a delay.
    at_once: jax.Array  # Per fragment, whether sending it also applies it.
    is_full: Any  # Everything is sent, and applied at once and unmixed.
    just_sent: jax.Array  # Per fragment, whether it is known to have been sent on the step before.
    just_left: jax.Array  # The same, if it is also still on its way.
    is_forced: Any = False  # By the extra argument `sync`.

    @property
    def ends_period(self) -> jax.Array:
        return self.sends[-1]

    @property
    def any(self) -> jax.Array:
        return self.sends.any() | (self.arrives is not None and self.arrives.any())

    @property
    def move_params(self) -> jax.Array:
        moves = self.sends & self.at_once
        return (moves if self.arrives is None else moves | jnp.asarray(self.arrives)).any()


class Timetable(NamedTuple):
    """Only counters decide, so all replicas agree."""

    fragments: int
    delay: Any

    @property
    def delays(self) -> bool:
        return not (isinstance(self.delay, int) and self.delay == 0)

    def initial_options(self) -> dict[str, Any]:
        options = {"sent": jnp.zeros(self.fragments, bool)} if self.fragments > 1 else {}
        return options | ({"wait": jnp.zeros(self.fragments, jnp.int32)} if self.delays else {})

    def due(self, ordinal: jax.Array, period: jax.Array) -> jax.Array:
        """The step of a period at which the p-th fragment leaves: ⌈p H / P⌉."""
        whole, rest = jnp.divmod(period, self.fragments)  # Split, so that no product overflows.
        return ordinal * whole + (ordinal * rest + self.fragments - 1) // self.fragments

    def events(
        self, options: dict[str, Any], position: jax.Array, period: jax.Array, is_full: Any
    ) -> tuple[Events, dict[str, Any]]:
        """At step `position` of a period, counted from 1."""
        count, ordinal = self.fragments, jnp.arange(1, self.fragments + 1, dtype=jnp.int32)
        due = self.due(ordinal, period)
        sends, just_sent = position >= due, (ordinal == count) & (position == 1)
        changed = {}
        if count > 1:
            just_sent |= options["sent"] & (position == due + 1)
            sends = (sends & ~options["sent"]) | is_full
            changed["sent"] = (options["sent"] | sends) & ~sends[-1]
        else:
            sends |= is_full
        arrives, at_once, just_left = None, jnp.ones(count, bool), jnp.zeros(count, bool)
        if self.delays:
            # A period can fall to the delay or below. An arrival just before the next sending would
            # then discard every step in between, so the sending replaces it and does not wait.
            wait = options["wait"]
            arrives, just_left = (wait == 1) & ~sends, (wait > 0) & (wait == self.delay)
            at_once = (wait > 0) | is_full | (self.delay == 0) | (self.delay >= period)
            started = jnp.where(at_once, 0, self.delay)
            changed["wait"] = jnp.where(sends, started, jnp.maximum(wait - 1, 0))
        return Events(sends, arrives, at_once, is_full, just_sent, just_left), options | changed
