"""The counters that tell when a replica sends which fragment.

A round is the sync of one fragment, and rounds take the fragments in turn. The state counts those
that were sent, in `syncs` and `sent`, and those that were received, in `rounds`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import schedules

from ampgrad._base import axes
from ampgrad._base.trees import Tree
from ampgrad._state import slots
from ampgrad._state.nesting import get_layer, replace_layer
from ampgrad._step.between import Now
from ampgrad._sync.clock import count_sent
from ampgrad._sync.settings import Sync
from ampgrad._sync.state import SOME_WEIGHT, LocalSGDState

_SCHEDULES = (
    optax.ScaleByScheduleState,
    schedules.InjectHyperparamsState,
    schedules.InjectStatefulHyperparamsState,
)
# What is inside these does not count steps.
_OWN_CLOCKS = optax.MultiStepsState, optax.ConditionallyTransformState, optax.ConditionallyMaskState


class Reading(NamedTuple):
    steps: int
    sent: int
    received: int
    is_due: int
    is_due_next: int  # After one more step.
    is_full: int  # In the warm-up, whose syncs have no delay and no mixing.
    delay: int

    @classmethod
    def from_counters(cls, counters: jax.Array) -> "Reading":
        """Copies the counters to the host, and so waits for the device."""
        return cls(*np.asarray(counters).tolist())


class Pace:
    """Follows the counters one call late, so that the host never waits for the newest step."""

    def __init__(self) -> None:
        self.reading = Reading(0, 0, 0, False, False, False, 0)
        self._unread: jax.Array | None = None
        self._strides: set[int] = set()  # The steps between two calls.

    @property
    def steps(self) -> int:
        return self.reading.steps + (self._unread is not None and self._strides == {1})

    def follow(self, counters: jax.Array) -> None:
        if self._unread is not None:
            self.set(Reading.from_counters(self._unread), has_stepped=True)
        counters.copy_to_host_async()
        self._unread = counters

    def set(self, reading: Reading, *, has_stepped: bool = False) -> Reading:
        if has_stepped:
            self._strides.add(reading.steps - self.reading.steps)
        self.reading, self._unread = reading, None
        return reading

    def may_reach(self, arrival: float) -> bool:
        """Whether the newest step may be one that sends, or that of the `arrival`."""
        is_near = self.reading.is_due or self.reading.is_due_next
        return bool(is_near or self.reading.steps + 1 >= arrival or max(self._strides) > 1)


def make_reader(sync: Sync) -> Callable[[Tree], jax.Array]:
    """Returns a function that reads a state's counters into one array.

    That is a new array, so it outlives a state that is donated.
    """

    @jax.jit
    def read(state: LocalSGDState) -> jax.Array:
        return _stack_counters(
            sync, jax.tree.map(lambda x: x[0], state) if state.steps.ndim else state
        )

    def read_counters(opt_state: Tree) -> jax.Array:
        state = get_layer(opt_state, LocalSGDState)
        unread = dict.fromkeys(("period", "lost_replicas", "replicas", "inner_state"))
        bare = slots.keep_options(state, "rounds", "sent")._replace(**unread)
        if not np.ndim(state.steps):
            return read(bare)
        with jax.set_mesh(None):  # All rows count alike, so one device is enough.
            return read(jax.tree.map(lambda x: jnp.asarray(x).addressable_data(0), bare))

    return read_counters


def _stack_counters(sync: Sync, state: LocalSGDState) -> jax.Array:
    index = count_sent(state)

    def is_full(state: LocalSGDState) -> jax.Array:
        return (state.steps <= sync.warmup_steps) & (state.steps > 0)

    def is_due(state: LocalSGDState) -> jax.Array:
        due = sync.timetable.find_turn(jnp.int32(index + 1), _read_period(sync, state))
        return state.steps_since_sync >= jnp.where(is_full(state), 1, due)

    at_once = is_full(state) | (sync.timetable.delay >= _read_period(sync, state))
    figures = (
        state.steps,
        _count_rounds_sent(sync, state),
        state.rounds,
        is_due(state),
        is_due(_add_steps(state, 1)),
        is_full(state),
        jnp.where(at_once, 0, sync.timetable.delay),
    )
    return jnp.stack([x.astype(jnp.int32) for x in figures])


def count_sending(sync: Sync, index: int, state: LocalSGDState) -> LocalSGDState:
    """Marks a fragment as sent, and after the last one begins the next period."""
    is_last = index == sync.timetable.fragments - 1
    state = slots.put(state, sent=(jnp.arange(sync.timetable.fragments) <= index) & (not is_last))
    if state.applied_weight is not None:
        state = slots.put(state, applied_weight=state.applied_weight.at[index].set(0))
    if not is_last:
        return state
    # A fixed period keeps its phase when its end is sent late.
    period, position = _read_period(sync, state), state.steps_since_sync
    keeps_phase = not callable(getattr(sync.when, "period", None)) and position >= period
    position = jnp.where(keeps_phase, position % period, 0)
    state = state._replace(steps_since_sync=position, syncs=state.syncs + 1)
    return state._replace(period=sync.when.read(state))


def rewind(sync: Sync, state: LocalSGDState) -> LocalSGDState:
    """Makes what was sent, and never received, due again."""
    syncs, index = jnp.divmod(state.rounds, sync.timetable.fragments)
    sent = jnp.arange(sync.timetable.fragments) < index
    weights = state.applied_weight
    if weights is not None:  # Their weight left with them, but must not read as none.
        in_flight = _count_rounds_sent(sync, state) - state.rounds
        was_sent = (jnp.arange(len(sent)) - index) % len(sent) < in_flight
        weights += jnp.where(was_sent, SOME_WEIGHT, 0)
    back = jnp.where(syncs < state.syncs, state.period, 0)
    position = state.steps_since_sync + back
    return slots.put(
        state, steps_since_sync=position, syncs=syncs, sent=sent, applied_weight=weights
    )


def skip_to(now: Now, _: axes.Axes, steps: jax.Array) -> tuple[Now, None]:
    """Moves the clock on, with that of Optax's schedules, so that all replicas have one rate."""
    state = get_layer(now[1], LocalSGDState)
    skipped = jnp.maximum(steps - state.steps, 0)

    def is_schedule(node: Any) -> bool:
        return isinstance(node, _SCHEDULES + _OWN_CLOCKS)

    def move(node: Any) -> Any:
        if not isinstance(node, _SCHEDULES):
            return node
        fields = jax.tree.map(move, node._asdict(), is_leaf=is_schedule)
        fields["count"] += skipped
        for name, wrapped in fields.get("hyperparams_states", {}).items():
            if getattr(wrapped, "_fields", None) == ("count",):
                fields["hyperparams_states"][name] = wrapped._replace(count=wrapped.count + skipped)
        return node._replace(**fields)

    inner = jax.tree.map(move, state.inner_state, is_leaf=is_schedule)
    return (
        now[0],
        replace_layer(now[1], _add_steps(state, skipped)._replace(inner_state=inner)),
    ), None


def _count_rounds_sent(sync: Sync, state: LocalSGDState) -> jax.Array:
    return state.syncs * sync.timetable.fragments + count_sent(state)


def _add_steps(state: LocalSGDState, steps: Any) -> LocalSGDState:
    position = state.steps_since_sync + steps
    return state._replace(steps=state.steps + steps, steps_since_sync=position)


def _read_period(sync: Sync, state: LocalSGDState) -> jax.Array:
    """Returns the period as the step that has just ended saw it."""
    return sync.when.read(_add_steps(state, -jnp.minimum(state.steps, 1)))
