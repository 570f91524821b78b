"""A sync among the replicas of one program, in which collectives carry the changes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, finite, gate, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name
from ampgrad._comm import collectives, compressed
from ampgrad._state import slots
from ampgrad._sync import constants, eager, halves, heal, moments, resting, vote
from ampgrad._sync.fragments import cut
from ampgrad._sync.halves import Halves, Held, Holdings, Mean
from ampgrad._sync.measured import MeasuredPeriod
from ampgrad._sync.settings import Method, Shared, Sync
from ampgrad._sync.state import LocalSGDState
from ampgrad._sync.timetable import Events

# The shared params, the state, and whether this replica was left out: `None` if no rule asks.
Exchanged = tuple[Leaves, LocalSGDState, Any]


def exchange(
    sync: Sync,
    shared: Shared,
    events: Events,
    params: Leaves,
    state: LocalSGDState,
    is_applied: Any,
    after: compressed.Flags,
) -> Exchanged:
    """Syncs the trained `params` as the events say. The transfer runs beside the steps `after`."""
    method, names, anchors = sync.method, shared.names, trees.name_leaves(state.anchor)
    own = {name: x for name, x in params.items() if name in names}
    # A local leaf may hold inf on purpose, as an attention mask does, but not NaN.
    local = {name: finite.clear_inf(x) for name, x in params.items() if name not in names}
    is_live, still = _examine(sync, shared, own, local, anchors)

    run = _Transfer(method, shared, events, still, is_applied, after).run
    if isinstance(sync.when, MeasuredPeriod):
        run = functools.partial(sync.when.watch, run, sync.axis_names, shared.within, events)
    own, state, is_left_out = run(is_live, resting.blank(still, own), state)
    own = resting.put_back(still, params, own)
    counts = is_live if is_left_out is None else is_live & ~is_left_out
    state = state._replace(inner_state=moments.average_due(sync, shared, events, state, counts))
    if is_left_out is None:
        return own, state, None

    if method.rules.heals:
        # Nobody else has this replica's local leaves, and changes alone cannot mend its anchor.
        unsent = local, anchors if method.sends_only_changes else {}
        own, state, is_healed = heal.restore(
            sync, shared, events, is_left_out, unsent, own, anchors, state
        )
        is_live |= is_healed
    broken = axes.psum((~is_live).astype(jnp.int32), sync.axis_names)
    broken = jnp.where(events.sends.any(), broken, state.broken_replicas)
    return own, slots.put(state, broken_replicas=broken), is_left_out


def _examine(
    sync: Sync, shared: Shared, own: Leaves, local: Leaves, anchors: Leaves
) -> tuple[jax.Array, dict[Name, jax.Array]]:
    """Returns whether this replica is finite, and whether each leaf with no gradient is frozen."""
    frozen = {name: x for name, x in own.items() if name in shared.without_gradient}
    trained = {name: x for name, x in own.items() if name not in frozen}
    scope = sync.axis_names, shared.model_axes
    is_live = constants.are_sound(trained, anchors, *scope)
    is_live &= collectives.are_finite(local, shared.model_axes) if local else True
    # A leaf with no gradient in this call takes part only if an earlier call has moved it.
    still = resting.flag_still(frozen, anchors, is_live, sync.axis_names, shared.all_axes)
    if still:
        frozen, anchors = resting.blank(still, frozen), resting.blank(still, anchors)
        is_live &= constants.are_sound(frozen, anchors, *scope)
    return is_live, still


class _Roll(NamedTuple):
    """Who took part in the fragments so far."""

    live: jax.Array  # How many counted in the last.
    is_left_out: jax.Array | None  # This replica, from any. None if no rule asks.


class _Transfer(NamedTuple):
    """Sends and applies each fragment, behind a gate of its own."""

    method: Method
    shared: Shared
    events: Events
    still: dict[Name, jax.Array]
    is_applied: Any  # This replica's last step.
    after: compressed.Flags

    def run(self, is_live: jax.Array, params: Leaves, state: LocalSGDState) -> Exchanged:
        method, shared, events = self.method, self.shared, self.events
        params, holdings = dict(params), Holdings(state, shared.fragments)
        replicas = axes.get_size(method.axis_names)
        is_left_out = jnp.array(False) if method.rules.is_guarded else None
        roll = _Roll((replicas - state.left_out).astype(jnp.float32), is_left_out)
        mix = None if method.mix is None else jnp.where(events.is_full, 0, method.mix)

        for index, fragment in enumerate(shared.fragments):
            is_only_event = len(shared.fragments) == 1 and events.arrives is None
            sends, own = is_only_event or events.sends[index], halves.select(fragment, params)
            weight = None if state.applied_weight is None else state.applied_weight[index]
            if not (held := holdings[index]).anchors:
                average = functools.partial(self._average, index, is_live, weight, mix)
                own, live = gate.branch(sends, average, (own, roll.live))
                params, roll = params | own, roll._replace(live=live)
                continue
            send = functools.partial(self._send, index, is_live, weight, state, own)
            held, roll = gate.branch(sends, send, (held, roll))
            holdings[index] = held
            has_mean = method.is_eager or roll.live > 0
            applies = _and_lazily(_and_lazily(sends, events.at_once[index]), has_mean)
            applies |= False if events.arrives is None else events.arrives[index]
            params |= gate.branch(applies, functools.partial(self._arrive, index, held, mix), own)

        state = halves.end_first_period(method, holdings.store_in(state), events.ends_period)
        if state.applied_weight is not None:
            weights = jnp.where(events.sends, 0, state.applied_weight)
            state = slots.put(state, applied_weight=weights)
        return params, state.set_left_out(replicas - roll.live.astype(jnp.int32)), roll.is_left_out

    def _average(
        self, index: int, is_live: jax.Array, weight: Any, mix: Any, carry: tuple[Leaves, jax.Array]
    ) -> tuple[Leaves, jax.Array]:
        """Syncs a fragment that has no anchor, by the mean of the params themselves."""
        method, fragment = self.method, self.shared.fragments[index]
        own = cut(fragment, carry[0])
        if not own and method.rules.is_guarded:  # An empty fragment must not hide who was left out.
            return carry
        scope = method.axis_names, self.shared.model_axes
        voted = vote.cast(method.rules, {}, is_live, weight, None, *scope)
        means, _, live, _ = _carry(method, voted, own, {}, voted.counts, ())
        return halves.arrive(self.shared, fragment, means, mix, carry[0]), live

    def _send(
        self,
        index: int,
        is_live: jax.Array,
        weight: Any,
        state: LocalSGDState,
        params: Leaves,
        carry: tuple[Held, _Roll],
    ) -> tuple[Held, _Roll]:
        """Proposes this replica's change, carries all to their mean, and absorbs that."""
        (held, roll), method, shared = carry, self.method, self.shared
        sync = Halves(method, shared, state, index, held, self.still)
        pieces, restarts = sync.cut_params(params), sync.restarts
        seen = shared.tolerances, self.is_applied, is_live, shared.all_axes
        idle = resting.detect_idle(self.events, index, pieces, sync.anchors, *seen)
        changes = sync.propose(pieces, is_ahead=idle.has_just_left)

        judged = changes if restarts is False else jax.tree.map(finite.clear_inf, changes)
        scope = method.axis_names, shared.model_axes
        voted = vote.cast(method.rules, judged, is_live, weight, held.usual_change, *scope)
        sends = voted.counts & (voted.has_weight | restarts)
        means, residuals, live, is_finite = _carry(
            method, voted, changes, sync.residuals, sends, self.after
        )
        # A frozen leaf sent nothing.
        means |= {n: jnp.zeros_like(x) for n, x in sync.anchors.items() if n not in means}
        exists, is_forced = (live > 0) & is_finite, self.events.is_forced
        mean = Mean(means, exists, residuals, voted.usual_change, {}, idle.is_idle, is_forced)
        if method.is_eager:
            own = eager.make_own_term(voted.weigh(changes), sync.anchors, voted.counted, scope[0])
            pending = cut(sync.fragment, held.late)
            mean = self._put_off(mean, trees.zero_unless(sends, own), pending, voted.has_weight)

        is_left_out = None if roll.is_left_out is None else roll.is_left_out | ~voted.counts
        live = live if voted.counted is None else voted.counted
        return sync.absorb(mean), _Roll(live, is_left_out)

    def _put_off(self, mean: Mean, own: Leaves, pending: Leaves, has_weight: Any) -> Mean:
        """Swaps the others' terms of this mean for their terms of the last, for eager updates."""
        shared, is_full, is_idle = self.shared, self.events.is_full, mean.is_idle
        means = trees.zero_unless(
            axes.holds_everywhere(mean.exists, shared.model_axes), mean.changes
        )
        steps = jnp.asarray(has_weight | is_full)
        if is_idle is not False:
            is_idle &= eager.is_delivered(pending, shared.all_axes)
        now, late = eager.split(pending, own, means, steps, is_full)
        return mean._replace(changes=now, exists=steps, late=late, is_idle=is_idle)

    def _arrive(self, index: int, held: Held, mix: Any, params: Leaves) -> Leaves:
        fragment = self.shared.fragments[index]
        return halves.arrive(self.shared, fragment, cut(fragment, held.anchors), mix, params)


def _carry(
    method: Method,
    voted: vote.Vote,
    values: Leaves,
    residuals: Leaves,
    sends: jax.Array,
    after: compressed.Flags,
) -> compressed.Exchanged:
    """Returns the replicas' weighted mean of `values`.

    Without a codec nothing overflows on the way, so any inf in the mean is a constant.
    """
    names = method.axis_names
    exchange = functools.partial(compressed.exchange, average=True, after=after)
    if method.codec:
        return exchange(voted.weigh(values), residuals, sends, method.codec, names)
    values = voted.weigh(constants.shrink(values, names))
    if after:
        means, _, live, _ = exchange(values, {}, sends, None, names)
    else:
        means, live = collectives.average_live(values, sends, names)
    return compressed.Exchanged(constants.regrow(means, names), residuals, live, jnp.array(True))


def _and_lazily(first: Any, second: Any) -> Any:
    """Ands two flags. If `first` is known to be false, nothing waits for `second`'s collective."""
    return first & second if is_traced(first) or first else False
