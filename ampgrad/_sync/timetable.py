"""Which fragments are sent, and which arrive, on each step of a period.

Only counters decide, never a skip, so every replica joins the same syncs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._state import slots
from ampgrad._sync.state import LocalSGDState


class Events(NamedTuple):
    """What happens after one step. The arrays have a flag for each fragment."""

    sends: jax.Array
    arrives: jax.Array | None  # None without a delay.
    at_once: jax.Array  # Sending it also applies it.
    is_full: Any  # Everything is sent, and applied at once and unmixed.
    just_sent: jax.Array  # It is known to have been sent on the step before.
    just_left: jax.Array  # The same, and it is also still on its way.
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
    fragments: int
    delay: Any

    @property
    def delays(self) -> bool:
        return not (isinstance(self.delay, int) and self.delay == 0)

    def find_turn(self, ordinal: Any, period: Any) -> Any:
        """Returns the step of a period at which the p-th fragment leaves: ⌈p H / P⌉."""
        whole, rest = divmod(period, self.fragments)  # Split, so that no product overflows.
        return ordinal * whole + (ordinal * rest + self.fragments - 1) // self.fragments

    def schedule(
        self, state: LocalSGDState, position: jax.Array, period: jax.Array, is_full: Any
    ) -> tuple[Events, LocalSGDState]:
        """Returns the events at step `position` of a period, counted from 1."""
        count, ordinal = self.fragments, jnp.arange(1, self.fragments + 1, dtype=jnp.int32)
        due = self.find_turn(ordinal, period)
        sends, just_sent = position >= due, (ordinal == count) & (position == 1)
        if count > 1:
            just_sent |= state.sent & (position == due + 1)
            sends = (sends & ~state.sent) | is_full
            state = slots.put(state, sent=(state.sent | sends) & ~sends[-1])
        else:
            sends |= is_full
        arrives, at_once, just_left = None, jnp.ones(count, bool), jnp.zeros(count, bool)
        if self.delays:
            # A period can fall to the delay or below. An arrival just before the next sending would
            # then discard every step in between, so the sending replaces it and does not wait.
            wait = state.wait
            arrives, just_left = (wait == 1) & ~sends, (wait > 0) & (wait == self.delay)
            at_once = (wait > 0) | is_full | (self.delay == 0) | (self.delay >= period)
            started = jnp.where(at_once, 0, self.delay)
            state = slots.put(state, wait=jnp.where(sends, started, jnp.maximum(wait - 1, 0)))
        return Events(sends, arrives, at_once, is_full, just_sent, just_left), state

    def schedule_given(
        self, state: LocalSGDState, sends: Any, arrives: Any
    ) -> tuple[Events, LocalSGDState]:
        """Returns events that `whole_round` has chosen. Only what is on its way can arrive."""
        never: Any = np.zeros(self.fragments, bool)
        if not self.delays:
            return Events(sends, None, ~never, False, never, never), state
        flags: Any = [bool(x) and state.wait[index] > 0 for index, x in enumerate(arrives)]
        wait = jnp.where(sends, self.delay, jnp.where(arrives, 0, state.wait))
        events = Events(sends, flags if any(arrives) else never, never, False, never, never)
        return events, slots.put(state, wait=wait)
