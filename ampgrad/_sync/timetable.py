"""Which fragments are sent, and which arrive, on a step. Only counters decide."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Events(NamedTuple):
    sends: jax.Array  # Per fragment.
    arrives: jax.Array | None  # Per fragment; None without a delay.
    at_once: jax.Array  # Per fragment, whether sending it also applies it.
    is_full: Any  # Everything is sent, and applied at once and unmixed.

    @property
    def ends_period(self) -> jax.Array:
        return self.sends[-1]


class Timetable(NamedTuple):
    fragments: int
    delay: Any

    @property
    def delays(self) -> bool:
        return not (isinstance(self.delay, int) and self.delay == 0)

    def initial_options(self) -> dict[str, Any]:
        options = {"sent": jnp.zeros(self.fragments, bool)} if self.fragments > 1 else {}
        return options | ({"wait": jnp.zeros(self.fragments, jnp.int32)} if self.delays else {})

    def events(
        self, options: dict[str, Any], position: jax.Array, period: jax.Array, is_full: Any
    ) -> tuple[Events, dict[str, Any]]:
        """At step `position` of a period, counted from 1. Fragment p is due at ⌈(p + 1) H / P⌉."""
        count, ordinal = self.fragments, jnp.arange(1, self.fragments + 1, dtype=jnp.int32)
        whole, rest = jnp.divmod(period, count)  # Split, so that no product overflows.
        sends = position >= ordinal * whole + (ordinal * rest + count - 1) // count
        changed = {}
        if count > 1:
            sends = (sends & ~options["sent"]) | is_full
            changed["sent"] = (options["sent"] | sends) & ~sends[-1]
        else:
            sends |= is_full
        arrives, at_once = None, jnp.ones(count, bool)
        if self.delays:
            # A period can fall to the delay or below. An arrival just before the next sending would
            # then discard every step in between, so the sending replaces it and does not wait.
            wait = options["wait"]
            arrives = (wait == 1) & ~sends
            at_once = (wait > 0) | is_full | (self.delay == 0) | (self.delay >= period)
            started = jnp.where(at_once, 0, self.delay)
            changed["wait"] = jnp.where(sends, started, jnp.maximum(wait - 1, 0))
        return Events(sends, arrives, at_once, is_full), options | changed
