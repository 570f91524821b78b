"""A period that weighs the time of a sync against how far the replicas drift without one.

A sync takes as long as c steps. After H steps the replicas lie a fraction d of the params' norm
from their mean, and d grows as √H. If that drift makes training take 1 + κd times the steps, the
time to a loss is in proportion to (1 + c/H)(1 + κd), which is least at H = c(1 + 2/(κd)).
"""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import axes, counters, dtypes, finite, gate, noise
from ampgrad._base.trees import Leaves
from ampgrad._comm import collectives
from ampgrad._state import slots
from ampgrad._state.nesting import make_settings_error
from ampgrad._sync import constants
from ampgrad._sync.periods import SyncStep
from ampgrad._sync.state import LocalSGDState
from ampgrad._sync.timetable import Events

_PRICE_OF_DRIFT = 6.0  # κ. Fitted to a small transformer.
_MOST_STEPS_PER_COST = 50  # Beyond this, a longer period could save only 2%.
_GROWTH = 4  # A drift that is measured in the learning rate's warm-up is far too low.
_FIRST_STEPS_PER_COST = 4  # After a period too short for its drift to mean anything.
_PROJECTIONS = 8
_TICK = 16e-6  # Seconds. A 32-bit count of them wraps after 19 hours, which differences survive.

Exchanged = tuple[Leaves, LocalSGDState, Any]


@slots.allow_pickling
class PeriodMeasures(NamedTuple):
    """Of the last period, and the host's clock in this one. Each is 0 until it is known."""

    relative_drift: jax.Array
    sync_cost: jax.Array  # In steps.
    first_tick: jax.Array
    ticks_in_syncs: jax.Array


class MeasuredPeriod(NamedTuple):
    initial_period: Any
    min_period: Any
    max_period: Any
    sync_cost: Any  # None if the host's clock measures it.

    def init(self) -> tuple[jax.Array, dict[str, Any]]:
        kinds = jnp.float32, jnp.float32, jnp.uint32, jnp.uint32
        measures = PeriodMeasures(*(jnp.zeros((), kind) for kind in kinds))
        return jnp.array(self.initial_period, jnp.int32), {LocalSGDState.measured.key: measures}

    def read(self, state: LocalSGDState) -> jax.Array:
        return state.period

    def watch(
        self,
        exchange: Callable[[jax.Array, Leaves, LocalSGDState], Exchanged],
        names: axes.Axes,
        within: axes.Axes,
        events: Events,
        is_live: jax.Array,
        params: Leaves,
        state: LocalSGDState,
    ) -> Exchanged:
        """Runs `exchange`, and records the drift before it and the time that it takes."""
        seen, ends_period = _get_measures(state), events.ends_period
        drift = gate.branch(
            ends_period,
            lambda _: _measure_drift(params, is_live, state.steps, names, within),
            seen.relative_drift,
        )
        seen = seen._replace(relative_drift=drift)
        if self.sync_cost is not None:
            seen = seen._replace(sync_cost=jnp.float32(self.sync_cost))
            return exchange(is_live, params, slots.put(state, measured=seen))

        start = _read_clock(is_live & (drift > 0), within)
        is_live &= start > 0  # So it waits for the clock.
        params, state, is_left_out = exchange(is_live, params, state)
        end = _read_clock(collectives.are_finite((params, state.anchor)), within)
        syncing = seen.ticks_in_syncs + (end - start)
        stepping = jnp.maximum(end - seen.first_tick - syncing, 1).astype(jnp.float32)
        steps = counters.increment(state.steps_since_sync).astype(jnp.float32)
        cost = steps * syncing.astype(jnp.float32) / stepping
        # The slowest replica's figure: the others' includes their wait for it.
        cost = lax.pmin(axes.vary(cost, axes.find_tracked(names)), names)
        is_whole = ends_period & jnp.logical_not(events.is_forced) & (seen.first_tick > 0)
        seen = PeriodMeasures(
            drift,
            jnp.where(is_whole, cost, seen.sync_cost),
            jnp.where(ends_period, end, seen.first_tick),
            jnp.where(ends_period, 0, syncing),
        )
        return params, slots.put(state, measured=seen), is_left_out

    def adapt(self, state: LocalSGDState, step: SyncStep) -> LocalSGDState:
        seen = _get_measures(state)
        if self.sync_cost is None:
            first = gate.branch(
                seen.first_tick == 0,
                lambda _: _read_clock(jnp.asarray(step.is_applied), step.within),
                seen.first_tick,
            )
            state = slots.put(state, measured=seen._replace(first_tick=first))
        answer = jnp.clip(_solve_period(seen, step.length), self.min_period, self.max_period)
        # A forced sync may follow the last at once, with no step to compare its time with.
        is_known = step.ends_period & jnp.logical_not(step.is_forced) & (seen.sync_cost > 0)
        return state._replace(period=jnp.where(is_known, answer, state.period))


def _solve_period(seen: PeriodMeasures, length: jax.Array) -> jax.Array:
    """Returns the period that costs least, by the formula above and within limits on its growth."""
    cost, last = seen.sync_cost, length.astype(jnp.float32)
    longest = jnp.minimum(_MOST_STEPS_PER_COST * cost, _GROWTH * last)
    period = longest
    for _ in range(6):  # Each pass at least halves the error's logarithm.
        price = _PRICE_OF_DRIFT * seen.relative_drift * jnp.sqrt(period / last)
        period = jnp.minimum(cost * (1 + 2 / jnp.maximum(price, 1e-6)), longest)
    return counters.round_up(jnp.where(2 * last < cost, _FIRST_STEPS_PER_COST * cost, period))


def _measure_drift(
    params: Leaves, is_live: jax.Array, seed: jax.Array, names: axes.Axes, within: axes.Axes
) -> jax.Array:
    """Returns how far the replicas lie from their mean, as a fraction of the params' norm.

    It uses a few random projections, so that no array the size of the model travels.
    """

    def project(index: int, leaf: jax.Array) -> jax.Array:
        x = (jnp.real(leaf) + jnp.imag(leaf)).astype(jnp.float32)
        x = constants.tame(jnp.where(finite.is_finite(x), x, 0))
        signs = noise.draw_bits(x.shape, noise.make_leaf_seed((str(index),), seed))
        bits = ((signs >> bit & 1).astype(jnp.float32) for bit in range(_PROJECTIONS))
        sums = ((x * (2 * bit - 1)).sum() for bit in bits)
        return jnp.stack([*sums, jnp.square(x).sum()])

    leaves = collectives.bundle_leaves(jax.tree.map(dtypes.widen, lax.stop_gradient(params)))
    own = sum(itertools.starmap(project, enumerate(leaves)), jnp.zeros(_PROJECTIONS + 1))
    own = own.astype(jnp.float32)
    counts = is_live & finite.is_finite(own).all()
    mean, _ = collectives.average_live(own, counts, names)
    squares = jnp.stack([jnp.square(own - mean)[:-1].mean(), own[-1]])
    apart, size = axes.psum(jnp.where(counts, squares, 0), tuple(dict.fromkeys([*names, *within])))
    drift = jnp.sqrt(apart / size)
    return jnp.where(finite.is_finite(drift), drift, 0)


def _read_clock(after: jax.Array, within: axes.Axes) -> jax.Array:
    """Returns the host's time in ticks, never 0, read once `after` is computed."""

    def count_ticks(flag: np.ndarray) -> np.ndarray:
        return np.full(flag.shape, int(time.monotonic() / _TICK) % 2**32 | 1, np.uint32)

    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(x for x in mesh.axis_names if mesh.manual_axes and x not in mesh.manual_axes)

    def read(flag: jax.Array) -> jax.Array:
        shape = jax.ShapeDtypeStruct((), jnp.uint32)
        now = jax.pure_callback(count_ticks, shape, flag, vmap_method="expand_dims")
        now = axes.vary(now, axes.find_tracked(within))
        shared_over = *others, *within  # A replica's devices keep one time.
        return lax.pmax(now, shared_over) if shared_over else now

    if others:  # JAX calls the host only where every axis is manual.
        whole = jax.P()
        read = jax.shard_map(
            read, in_specs=whole, out_specs=whole, axis_names=set(others), check_vma=False
        )
    return read(after)


def _get_measures(state: LocalSGDState) -> PeriodMeasures:
    if state.measured is None:
        raise make_settings_error("without rule='measured'")
    return state.measured
