"""Local SGD's part in a step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad import _fp8
from ampgrad._base import arguments, dtypes, gate, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.owners import find_left_out
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm.compressed import Flags
from ampgrad._leaves import LeafTable
from ampgrad._parts import masters
from ampgrad._parts.guard import Verdict
from ampgrad._step.commit import Move, Start
from ampgrad._step.plan import Batch, Plan
from ampgrad._sync import anchor, clock, heal, initial, mesh, resting
from ampgrad._sync.fragments import select_shared
from ampgrad._sync.settings import Shared, Sync
from ampgrad._sync.state import LocalSGDState
from ampgrad._sync.timetable import Events


class Syncer(NamedTuple):
    """One local SGD, bound to the params that it syncs."""

    sync: Sync
    start: Start
    leaves: LeafTable
    shared: Shared

    @classmethod
    def bind(cls, sync: Sync, start: Start, leaves: LeafTable, state: LocalSGDState) -> "Syncer":
        """Finds what travels. Refuses a state that does not fit."""
        stack, tree = start.stack, leaves.to_tree(start.join_masters())
        own = trees.name_leaves(select_shared(sync.mask, tree))
        if state.anchor is not None:  # A frozen leaf may have been `None` at `init`.
            unknown = leaves.frozen - trees.name_leaves(state.anchor).keys()
            own = {name: x for name, x in own.items() if name not in unknown}
        initial.require_fit(sync, state, own)
        shared = Shared(
            params=trees.name_leaves(tree),
            fragments=sync.divide(own),
            without_gradient=leaves.frozen,
            tolerances=resting.find_tolerances(
                stack.masters and stack.masters.storage, leaves.params
            ),
            checks_result=stack.checks_result,
            model_axes=stack.model_axes,
            all_axes=stack.synced_and_model_axes,
            within=stack.within_replica,
        )
        return cls(sync, start, leaves, shared)

    def take_anchor(self, state: LocalSGDState) -> tuple[LocalSGDState, Any]:
        scope = self.sync.method.anchor_dtype, self.sync.axis_names, self.shared.model_axes
        return anchor.take(state, self.start.join_masters, *scope)

    def exchange(
        self,
        events: Events,
        move: Move,
        before: LocalSGDState,
        *,
        writes_params: bool = True,
        is_applied: Any = True,
        unmoved: Leaves | None = None,
        after: Flags = (),
    ) -> tuple[Move, LocalSGDState]:
        """Syncs where `move` leads. The `unmoved` params only tell whether the replica is sound."""
        sync, start = self.sync, self.start
        local = (unmoved or {}) | move.targets | start.add_updates(move.updates)
        new, state, is_left_out = mesh.exchange(
            sync, self.shared, events, local, memory.fetch(before), is_applied, after
        )
        targets = {name: new.get(name, x) for name, x in move.targets.items()}
        if not writes_params:  # No update leads from a saturated param to the mean.
            targets = jax.tree.map(dtypes.keep_inf, move.targets, targets)
        old = start.join_masters() if move.updates else {}
        updates = {n: dtypes.step_to(new[n], old[n]) for n in move.updates if n in new}
        is_healed = heal.has_happened(before, state)
        final = masters.round_again(targets, heal.clear_params(targets, move.final, is_healed))
        if statistics := move.statistics:
            is_due = events.ends_period if is_left_out is None else events.sends.any()
            params = self.leaves.to_tree(self.shared.params)
            statistics = _fp8.sync(
                statistics, sync.mask, params, sync.axis_names, is_due, is_left_out
            )
        return Move(targets, move.updates | updates, final, statistics, None, None), state

    def exchange_if_due(
        self, events: Events, move: Move, state: LocalSGDState, **how: Any
    ) -> tuple[Move, LocalSGDState]:
        """Runs `exchange` behind a gate, which carries only what a sync may change."""
        inner = state.inner_state
        carried = state if self.sync.reads_inner_state else state._replace(inner_state=None)
        with jax.named_scope("sync"):
            new, synced = gate.branch(
                events.any,
                lambda carry: self.exchange(events, *carry, **how),
                (move._replace(has_moved=None, is_healed=None), carried),
            )
        synced = synced if self.sync.reads_inner_state else synced._replace(inner_state=inner)
        return note_events(new, move, events, state, synced), synced


def note_events(
    new: Move, old: Move, events: Events, before: LocalSGDState, after: LocalSGDState
) -> Move:
    """Gives the result of `exchange` its flags, which need not pass through a gate."""
    return new._replace(
        has_moved=old.has_moved | events.move_params,
        is_healed=old.is_healed | heal.has_happened(before, after),
    )


class Syncs(NamedTuple):
    """All the local SGDs of a step, the outermost first."""

    plan: Plan
    batch: Batch
    states: list[LocalSGDState]
    syncers: list[Syncer | None]  # None for one that leaves its syncs to a round or to `elastic`.
    are_ready: Any  # Always true, once all have their anchors.

    def run(self, verdict: Verdict, move: Move, inner: Tree) -> tuple[Move, Tree]:
        """Runs the syncs that are due, from the inside out, and nests `inner` in their states."""
        plan, layers = self.plan, zip(self.plan.stack.syncs, self.syncers, self.states, strict=True)
        for sync, syncer, own in reversed(list(layers)):
            step = self._describe(verdict)
            state = clock.count_weight(own._replace(inner_state=inner), step)
            if syncer is None:
                is_step = plan.has_batch or step.has_weight
                inner = clock.advance_alone(sync, state, is_step, step.is_forced)
                continue
            exchange = functools.partial(
                syncer.exchange_if_due, writes_params=plan.writes_params, is_applied=step.is_applied
            )
            if sync.overlaps and not plan.has_batch:  # Only the call that ends a run compiles both.
                events, state = clock.schedule_owed(sync, state)
                move, state = exchange(events, move, clock.turn_back(state))
                state = clock.turn_forward(state, events)
            events, state = clock.schedule(sync, state, step.is_forced)
            move, state = exchange(events, move, state)
            inner = clock.advance(sync, state, events, step, plan.stack.within_replica)
        return move, inner

    def _describe(self, verdict: Verdict) -> clock.LocalStep:
        given = self.batch.extra_args.get
        is_forced = given("sync") is not None and arguments.parse_scalar(
            "sync", given("sync"), bool
        )
        return clock.LocalStep(
            is_applied=verdict.applies,
            has_weight=self.batch.has_weight,
            is_sound=True if self.plan.stack.checks else verdict.evidence.check.is_sound,
            # A call that only forces a sync has no loss to give, and no rule adapts to one of 0.
            value=given("value", None if self.plan.has_batch else 0.0),
            weight=given("weight"),
            is_forced=is_forced,
        )


def prepare(plan: Plan, start: Start, batch: Batch) -> tuple[Batch, Syncs]:
    """Takes the first anchors, and adds to the batch the shared params that have no gradient."""
    states, syncers, are_ready = [], [], True
    for sync, state in zip(plan.stack.syncs, start.states.syncs, strict=True):
        syncer = None
        if state.in_round:
            _refuse_flags(plan)
            state.in_round.without_gradient |= plan.leaves.frozen
        elif not sync.is_detached:
            syncer = Syncer.bind(sync, start, plan.leaves, state)
            state, is_taken = syncer.take_anchor(state)
            are_ready &= is_taken
        states.append(state)
        syncers.append(syncer)
    shared = {name for syncer in syncers if syncer for name in syncer.shared.names}
    # Such a param may have had a gradient before, so it syncs too.
    params = plan.leaves.params
    resting = {name for name in shared - batch.grads.keys() if hasattr(params[name], "shape")}
    if resting and not batch.has_all_leaves:
        names = sorted(resting - find_left_out(start.states.optimizer, plan.leaves.paths))
        zeros = {name: jnp.zeros_like(dtypes.widen(params[name])) for name in names}
        batch = batch._replace(grads=batch.grads | zeros)
    return batch, Syncs(plan, batch, states, syncers, are_ready)


def _refuse_flags(plan: Plan) -> None:
    for flag in "flush", "sync":
        if (given := plan.extra_args.get(flag)) is not None and (is_traced(given) or given):
            raise ValueError(
                "whole_round lays out its windows and syncs in advance, so its step cannot pass "
                f"`{flag}`. After the round, call apply_gradients(tx, None, ..., {flag}=True)."
            )
