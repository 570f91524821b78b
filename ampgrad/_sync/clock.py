"""The counters of local SGD: what they make due, and how a step moves them on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import arguments, axes, counters, finite
from ampgrad._base.trees import Name
from ampgrad._state import slots
from ampgrad._sync.periods import SyncStep
from ampgrad._sync.settings import Sync
from ampgrad._sync.state import OWED, LocalSGDState
from ampgrad._sync.timetable import Events

_LARGEST = float(jnp.finfo(jnp.float32).max)


@jax.tree_util.register_static
class Round:
    """The value of `in_round`. A step that is traced notes in it which params had no gradient."""

    def __init__(self) -> None:
        self.without_gradient: set[Name] = set()


class LocalStep(NamedTuple):
    """What local SGD needs to know of a replica's own step."""

    is_applied: Any
    has_weight: Any
    is_sound: Any  # False if local SGD itself skipped it.
    value: Any
    weight: Any
    is_forced: Any  # It came with `sync=True`.


def count_weight(state: LocalSGDState, step: LocalStep) -> LocalSGDState:
    """Counts a skip of local SGD's own, or adds the step's weight to each fragment's."""
    state = state.count_own_skip(step.is_sound, step.has_weight)
    if state.applied_weight is None:
        return state
    given = 1 if step.weight is None else step.weight
    weight = arguments.parse_scalar("weight", given, jnp.float32)
    added = jnp.where(step.is_applied & finite.is_finite(weight) & (weight > 0), weight, 0)
    return slots.put(state, applied_weight=jnp.minimum(state.applied_weight + added, _LARGEST))


def count_sent(state: LocalSGDState) -> Any:
    """Returns how many fragments have left in this period."""
    return 0 if state.sent is None else state.sent.sum(dtype=jnp.int32)


def schedule(sync: Sync, state: LocalSGDState, is_forced: Any) -> tuple[Events, LocalSGDState]:
    """Returns the events that follow the step at hand."""
    is_full = (state.steps < sync.warmup_steps) | is_forced
    position, period = counters.increment(state.steps_since_sync), sync.when.read(state)
    events, state = sync.timetable.schedule(state, position, period, is_full)
    return events._replace(is_forced=is_forced), state


def schedule_owed(sync: Sync, state: LocalSGDState) -> tuple[Events, LocalSGDState]:
    """Returns the sending that `whole_round` has left, as the step before would have had it."""
    is_owed, never = state.steps_since_sync == OWED, np.zeros(sync.timetable.fragments, bool)
    if state.sent is not None:
        state = slots.put(state, sent=state.sent & ~is_owed)
    return sync.timetable.schedule_given(state, jnp.asarray(never).at[-1].set(is_owed), never)


def turn_back(state: LocalSGDState) -> LocalSGDState:
    """Sets the clock for a sync that belongs to the step that has just ended."""
    return state._replace(steps=state.steps - 1)


def turn_forward(state: LocalSGDState, events: Events) -> LocalSGDState:
    """Undoes `turn_back`, and counts the sync."""
    return state._replace(
        steps=state.steps + 1,
        steps_since_sync=jnp.where(events.ends_period, 0, state.steps_since_sync),
        syncs=counters.increment(state.syncs, events.ends_period),
    )


def advance(
    sync: Sync, state: LocalSGDState, events: Events, step: LocalStep, within: axes.Axes
) -> LocalSGDState:
    """Counts a step and its sync, and lets the period learn from them."""
    due, length = events.ends_period, counters.increment(state.steps_since_sync)
    stepped = state._replace(
        steps=counters.increment(state.steps),
        steps_since_sync=jnp.where(due, 0, length),
        syncs=counters.increment(state.syncs, due),
        replicas=jnp.full_like(state.replicas, axes.get_size(sync.axis_names)),
    )
    seen = SyncStep(
        axis_names=sync.axis_names,
        within=within,
        completed=state.steps,
        length=length,
        ends_period=due & (state.steps >= sync.warmup_steps),
        is_forced=events.is_forced,
        value=step.value,
        has_weight=step.has_weight,
        is_applied=step.is_applied,
    )
    return sync.when.adapt(stepped, seen)


def advance_alone(sync: Sync, state: LocalSGDState, is_step: Any, is_forced: Any) -> LocalSGDState:
    """Counts a call that leaves its syncs to another program. Forcing makes all fragments due."""
    period = sync.when.read(state)
    position = counters.increment(state.steps_since_sync, is_step)
    if sync.is_detached:  # They go in turn, so those that have left go again in the next period.
        turn = sync.timetable.find_turn(jnp.int32(count_sent(state)), period)
        has_any = (position > 0) | (sync.timetable.fragments > 1)
        position = jnp.where(is_forced & has_any, jnp.maximum(position, period + turn), position)
    else:
        position = jnp.where(position >= period, OWED, position)
    steps = counters.increment(state.steps, is_step)
    return state._replace(steps=steps, steps_since_sync=position)
