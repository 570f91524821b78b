"""Local SGD's part in a step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, gate, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.owners import left_out
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts import masters
from ampgrad._parts.sync import resting, skeleton
from ampgrad._state import LocalSGDState
from ampgrad._step.commit import Moved
from ampgrad._step.optimize import FullParams, moved_by
from ampgrad._step.plan import Batch, Plan

AnchoredSync = tuple[skeleton.Sync, skeleton.Shared | None, LocalSGDState]


def anchored(
    plan: Plan, states: list[LocalSGDState], full_params: FullParams
) -> tuple[list[AnchoredSync], Any]:
    """The flag is always true, and the optimizer waits for it.

    Otherwise XLA would copy the old params on every step, in case an anchor still had to read them.
    """
    stack, syncs, after_anchors = plan.stack, [], True
    for part, state in zip(stack.syncs, states, strict=True):
        if skeleton.IN_ROUND in state.options:
            _refuse_flags(plan)
            state.options[skeleton.IN_ROUND].without_gradient |= plan.leaves.frozen
        if skeleton.IN_ROUND in state.options or part.is_detached:
            syncs.append((part, None, state))
            continue
        shared = skeleton.find_shared(part, state, plan.leaves, full_params(), stack.model_axes)
        state, is_taken = skeleton.take_anchor(part, shared, state, full_params)
        syncs.append((part, shared, state))
        after_anchors &= is_taken
    return syncs, after_anchors


def _refuse_flags(plan: Plan) -> None:
    for flag in "flush", "sync":
        if (given := plan.extra_args.get(flag)) is not None and (is_traced(given) or given):
            raise ValueError(
                "whole_round lays out its windows and syncs in advance, so its step cannot pass "
                f"`{flag}`. After the round, call apply_gradients(tx, None, ..., {flag}=True)."
            )


def with_resting_leaves(plan: Plan, batch: Batch, syncs: list[AnchoredSync], state: Tree) -> Batch:
    """A shared param with no gradient in this call may have had one before, so it syncs too."""
    shared = {name for _, sync, _ in syncs if sync for part in sync.fragments for name in part}
    params = plan.leaves.params
    resting = {name for name in shared - batch.grads.keys() if hasattr(params[name], "shape")}
    if batch.has_all_leaves or not resting:
        return batch
    names = sorted(resting - left_out(state, plan.leaves.paths))
    zeros = {name: jnp.zeros_like(dtypes.widened(params[name])) for name in names}
    return batch._replace(grads=batch.grads | zeros)


def without_infinite(syncs: list[AnchoredSync], updates: Leaves, params: Leaves) -> Leaves:
    """Weight decay would turn a constant of -inf into NaN, on every replica at once."""
    if not syncs:
        return updates

    @jax.jit  # So that leaves of one shape are traced once.
    def kept(update: jax.Array, param: jax.Array) -> jax.Array:
        return jnp.where(trees.sharded_like(dtypes.is_inf(param), update), 0, update)

    return {name: kept(x, params[name]) for name, x in updates.items()}


def synchronize(
    plan: Plan,
    anchored: AnchoredSync,
    batch: Batch,
    applies: Any,
    is_sound: Any,
    full_params: FullParams,
    moved: Moved,
    inner_state: Tree,
) -> tuple[Moved, LocalSGDState]:
    """Only counters decide, never a skip, so every replica joins the same syncs."""
    part, shared, state = anchored
    step = skeleton.LocalStep(
        is_applied=applies,
        has_weight=batch.active,
        value=batch.extra_args.get("value"),
        weight=batch.extra_args.get("weight"),
        without_gradient=plan.leaves.frozen,
        checks_result=plan.stack.checks_result,
        all_axes=plan.stack.synced_and_model_axes,
        within=plan.stack.within_replica,
        is_sound=True if plan.stack.scale else is_sound,
        precision=resting.precision(
            plan.stack.masters and plan.stack.masters.storage, plan.leaves.params
        ),
    )
    state = skeleton.with_step(state._replace(inner_state=inner_state), step)
    if shared is None:
        is_step = plan.has_batch or batch.active
        return moved, skeleton.advance_alone(part, state, batch.extra_args, is_step)
    exchange = functools.partial(_exchange, plan, part, shared, step, full_params)
    if part.overlaps and not plan.has_batch:  # Only the call that ends a run compiles both.
        events, state = skeleton.schedule_owed(part, state)
        moved, state = exchange(events, moved, skeleton.belatedly(state))
        state = skeleton.after_belated(state, events.ends_period)
    events, state = skeleton.schedule(part, state, batch.extra_args)
    moved, state = exchange(events, moved, state)
    return moved, skeleton.advance(part, state, events, step)


def _exchange(
    plan: Plan,
    part: skeleton.Sync,
    shared: skeleton.Shared,
    step: skeleton.LocalStep,
    full_params: FullParams,
    events: skeleton.Events,
    moved: Moved,
    state: LocalSGDState,
) -> tuple[Moved, LocalSGDState]:
    def sync(carry: tuple[Moved, LocalSGDState]) -> tuple[Moved, LocalSGDState]:
        moved, state = carry[0], memory.fetched(carry[1])
        old = full_params() if moved.updates else {}
        local = moved.targets | moved_by(full_params, moved.updates)
        new, state, is_left_out = skeleton.exchange(part, shared, events, step, local, state)
        targets = {name: new.get(name, x) for name, x in moved.targets.items()}
        if not plan.writes_params:  # No update leads from a saturated param to the mean.
            targets = jax.tree.map(dtypes.unless_inf, moved.targets, targets)
        updates = {n: dtypes.step_to(new[n], old[n]) for n in moved.updates if n in new}
        is_healed = skeleton.was_healed(carry[1], state)
        rounded = masters.round_again(targets, masters.healed(targets, moved.rounded, is_healed))
        statistics = skeleton.share_statistics(part, shared, events, moved.statistics, is_left_out)
        return Moved(targets, moved.updates | updates, rounded, statistics, None, None), state

    reads_inner = part.sync_state or part.merge.rules.heals
    carried = state if reads_inner else state._replace(inner_state=None)
    with jax.named_scope("sync"):
        bare = moved._replace(has_moved=None, is_healed=None)
        new, synced = gate.branch(events.any, sync, (bare, carried))
    moved = new._replace(
        has_moved=moved.has_moved | events.move_params,
        is_healed=moved.is_healed | skeleton.was_healed(state, synced),
    )
    return moved, synced if reads_inner else synced._replace(inner_state=state.inner_state)
