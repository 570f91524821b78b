"""One call of the optimizer, from top to bottom.

    add the micro-batch to the window
    if the window closes:                     a branch
        reduce it over the replicas
        check the gradients, for overflows and for spikes
        if they are sound:                    a selection
            run the optimizer on the masters
        check the result, if asked to
        move the loss scale
        if a sync is due:                     a branch
            average the masters
        move their moving average
        round the masters to the params
        record what is tracked

Parts that the stack lacks are left out while tracing. Leaves travel in flat dicts, by name. What
comes out is the new params for `apply_gradients`, or the updates for `update`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import dtypes, finite, gate, memory, model_statistics, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts import loss_scale, masters, optimizer, spikes, tracking, window
from ampgrad._parts.checks import Verdict
from ampgrad._parts.tracking import Closed
from ampgrad._parts.window import Tally, Window
from ampgrad._sharding import placement
from ampgrad._state import AccumulateState
from ampgrad._step import callbacks, sharded, skipping, syncing
from ampgrad._step.commit import Moved, commit, with_masters
from ampgrad._step.optimize import GatedOptimizer, moved_by
from ampgrad._step.plan import Batch, Plan
from ampgrad._step.stack import Layers


class Result(NamedTuple):
    values: Leaves  # The new params, or the updates, of the trained leaves.
    statistics: Leaves  # The FP8 statistics to keep.


def run(plan: Plan, state: Tree) -> tuple[Tree, Tree]:
    leaves = plan.leaves
    if plan.stack.window:
        result, stepped = _accumulate(plan, plan.stack.window, state)
        stepped = window.equalize(plan.stack.window, stepped, plan.unmapped_axes)
    else:
        batch = Batch(leaves.gradients(), leaves.statistics, plan.extra_args, plan.active)
        result, stepped, _ = _apply(plan, batch, leaves.params, state)
    stepped = trees.typed_like(stepped, state)
    if plan.writes_params:
        return leaves.new_params(result.values | result.statistics), stepped
    return leaves.updates(result.values, result.statistics), stepped


def _accumulate(plan: Plan, part: Window, state: AccumulateState) -> tuple[Result, AccumulateState]:
    leaves = plan.leaves
    state = state._replace(options=memory.fetched(state.options))
    stored = window.stored_sums(part, state, leaves)
    tally = _count(plan, part, state)
    close = functools.partial(_close, plan, part, tally)
    if tally.closes is False:  # There is no micro-batch, and no window.
        return Result({}, {}), state._replace(applied=jnp.array(False))
    if stored is None:  # Every call is a window.
        result, state = close(window.alone(part, tally, leaves.gradients()), leaves.params, state)
        return result, window.advance(part, state, tally, {})

    def add(totals: Leaves, names: set[trees.Name]) -> Leaves:
        with jax.named_scope("accumulate"):
            return window.add(part, state, tally, totals, leaves.gradients(), names)

    def if_closes(values: Leaves, body: Callable[..., Any]) -> tuple[Result, AccumulateState]:
        """The gate replaces `values` with the step's result, in their own memory."""
        idle = Result(values, _current_statistics(plan)), window.idle(part, state)
        return gate.branch(
            tally.closes,
            lambda carry: body(carry[0].values, carry[1]),
            idle,
            as_cond=plan.writes_params,
        )

    late = plan.added_late
    totals = add(stored, stored.keys() - late)
    if plan.writes_params:  # The params go through the gate, so a shut one does not touch them.
        result, closed = if_closes(
            {name: leaves.params[name] for name in totals},
            lambda params, state: close(totals, leaves.params | params, state),
        )
    elif plan.borrows_sums:  # The sums go in, and come out as updates if the window closes.
        result, closed = if_closes(
            totals, lambda sums, state: close(_pinned(add(sums, late), late), leaves.params, state)
        )
        still_open = add(result.values, late)
        totals = result.values | {
            name: jnp.where(tally.closes, result.values[name], still_open[name])
            for name in sorted(late)
        }
    else:  # Stacked sums do not have the updates' shape, nor bf16 sums their size.
        result, closed = if_closes(
            part.reduction.zero_updates(totals, leaves.params),
            lambda _, state: close(totals, leaves.params, state),
        )
    if not plan.writes_params:
        result = result._replace(values=trees.zero_unless(tally.closes, result.values))
    closed = closed._replace(options=state.options | closed.options)
    return result, window.advance(part, closed, tally, totals)


def _count(plan: Plan, part: Window, state: AccumulateState) -> Tally:
    leaves, extra_args = plan.leaves, plan.extra_args
    if plan.has_batch:
        tally = window.count(part, state, leaves, plan.active, extra_args, plan.rows_are_terms)
    else:
        tally = window.count_nothing(part, state, extra_args, plan.has_syncs)
    if "noise_scale" not in part.track:
        return tally
    weight = jnp.ones(part.reduction.rows, jnp.float32) if tally.weight is None else tally.weight
    terms = tracking.noise_terms(leaves.gradients(), weight, plan.stack.norm_axes)
    return window.with_rider(part, state, tally, tracking.NOISE_SUMS, terms)


def _close(
    plan: Plan, part: Window, tally: Tally, totals: Leaves, params: Leaves, state: AccumulateState
) -> tuple[Result, AccumulateState]:
    split = sharded.split_axes(part, state)
    scattered = sharded.param_axes(split, state.inner_state, params)
    scattered = {name: axis for name, axis in scattered.items() if name in totals}
    earlier = {name: x for name, x in totals.items() if name not in plan.leaves.trained}
    tally = window.with_gradient_flags(part, tally, earlier)
    with jax.named_scope("reduce_window"):
        # The sum of stacked gradients lands where `like` lies.
        stacked = {n: params[n] for n in totals if part.reduction.stack and params[n] is not None}
        like = params | placement.beside_state(stacked, params, state.inner_state)
        sums, riders, closed = window.close(part, tally, totals, state, like, scattered)
        statistics = part.reduction.largest(tally.statistics)
    active = True if tally.weight is None else sums.weight_sum != 0
    extra_args, has_sums = window.summarize(plan.extra_args, sums), tally.continues is not None
    extra_args = callbacks.over_replicas(part, extra_args, tally.sums.weight_sum, sums.weight_sum)
    has_gradient = window.leaves_with_gradient(riders)
    batch = Batch(sums.gradient_sum, statistics, extra_args, active, has_sums, has_gradient)
    apply = functools.partial(_apply_to_shares, split, scattered) if split else _apply
    result, inner_state, seen = apply(plan, batch, params, state.inner_state)
    noise = riders.get(tracking.NOISE_SUMS)
    options = tracking.record(part.track, closed.options, sums, noise, part.average, seen)
    # A guard records its own skips, but local SGD has no place to.
    is_guarded = plan.stack.scale or plan.stack.spikes or not plan.stack.syncs
    applied = jnp.asarray(active if is_guarded else seen.applies)
    closed = closed._replace(applied=applied, options=options, inner_state=inner_state)
    closed = window.undeliver_if_skipped(part, closed, state)
    return result, window.forget_if_healed(part, closed, state)


def _apply_to_shares(
    split: dict[trees.Name, int],
    scattered: dict[trees.Name, int],
    plan: Plan,
    batch: Batch,
    params: Leaves,
    state: Tree,
) -> tuple[Result, Tree, Closed]:
    """With masters, the replicas gather 16-bit params even where updates are asked for."""
    own = plan._replace(writes_params=plan.writes_params or plan.stack.masters is not None)

    def apply(grads: Leaves, params: Leaves, state: Tree) -> tuple[Leaves, Tree, Tree]:
        result, state, seen = _apply(own, batch._replace(grads=grads), params, state)
        if own.writes_params:
            result = result._replace(
                values={n: x.astype(jnp.result_type(params[n])) for n, x in result.values.items()}
            )
        # The compiler drops a norm that is not tracked.
        norms = (seen.grad_norm(), seen.update_norm()) if plan.stack.track else ()
        return result.values, state, (result.statistics, seen.applies, norms)

    values, state, (statistics, applies, norms) = sharded.run(
        plan.stack.reduced_over, apply, batch.grads, params, state, split, scattered
    )
    if own.writes_params and not plan.writes_params:
        values = {n: dtypes.step_to(dtypes.widened(x), params[n]) for n, x in values.items()}
    seen = Closed(applies, lambda: norms[0], lambda: norms[1])
    return Result(values, statistics), state, seen


def _apply(plan: Plan, batch: Batch, params: Leaves, state: Tree) -> tuple[Result, Tree, Closed]:
    """Everything inside the window. The state is taken apart, and nested again on the way out."""
    stack, leaves, old = plan.stack, plan.leaves, plan.stack.layers(state).fetched()
    params = params | dict.fromkeys(leaves.statistics)  # No part may take them for params.
    kept = masters.stored(stack.masters, old.masters, leaves) if stack.masters else {}
    full_params = functools.partial(masters.join, params, kept)
    syncs, after_anchors = syncing.anchored(plan, old.syncs, full_params)
    batch = syncing.with_resting_leaves(plan, batch, syncs, old.optimizer)
    batch = batch._replace(grads=placement.beside_state(batch.grads, params, state))
    dither = masters.dither(stack.masters, old.masters, (old.syncs, old.optimizer))
    inner = GatedOptimizer(plan, batch, params, kept)

    with jax.named_scope("check_finite"):
        verdict = inner.check_gradients(old.optimizer)
    applies, reading = verdict.is_sound & batch.active, None
    grad_norm = functools.cache(lambda: tracking.norm(batch.grads, stack.norm_axes))
    if stack.spikes:
        value = batch.extra_args.get("value")
        reading = spikes.read(stack.spikes, old.spikes, grad_norm(), value, stack.norm_axes)
        applies &= ~reading.is_spike

    updates, targets = {}, {}
    needs_updates = stack.reads_updates or optimizer.hides_collectives(old.optimizer)
    if plan.writes_params and not needs_updates:
        values, kept, nested = inner.in_place(applies, old.optimizer, dither)
        nested = with_masters(old, kept, _counted(plan, old, verdict, reading, batch, nested))
        statistics = _next_statistics(plan, batch, applies)
    else:
        updates, nested = inner.to_updates(applies, after_anchors, old.optimizer)
        if stack.checks_result:
            verdict, updates, nested = inner.undone_unless_finite(
                verdict, updates, old.optimizer, nested
            )
            applies &= verdict.is_sound
        nested = _counted(plan, old, verdict, reading, batch, nested)

        updates = syncing.without_infinite(syncs, updates, params)
        own = {n: x for n, x in updates.items() if not (plan.writes_params or n in kept)}
        targets = moved_by(full_params, {n: x for n, x in updates.items() if n not in own})
        targets = masters.shortened(targets, params, kept, dither)
        rounded = masters.round_early(targets, params, kept) if plan.writes_params else {}
        has_moved = applies & skipping.passed_optaxs_check(nested)
        moved = Moved(targets, own, rounded, _next_statistics(plan, batch, applies), has_moved)
        for sync in reversed(syncs):
            moved, nested = syncing.synchronize(
                plan, sync, batch, applies, verdict.is_sound, full_params, moved, nested
            )
        values, nested = commit(
            stack, old, params, kept, moved, nested, writes_params=plan.writes_params
        )
        statistics = moved.statistics

    seen = Closed(
        applies, grad_norm, lambda: tracking.update_norm(updates, targets, stack.norm_axes)
    )
    return Result(values, statistics), nested, seen


def _counted(
    plan: Plan,
    old: Layers,
    verdict: Verdict,
    reading: spikes.Reading | None,
    batch: Batch,
    state: Tree,
) -> Tree:
    """The optimizer's `state`, inside those of the spike guard and the loss scale, if any."""
    if reading:
        counts = verdict.is_sound & batch.active
        state = spikes.advance(old.spikes, reading, counts)._replace(inner_state=state)
    if scale := plan.stack.scale:
        counted = loss_scale.advance(scale, old.scale, *verdict, batch.active)
        state = counted._replace(inner_state=state)
    return state


def _pinned(sums: Leaves, names: set[trees.Name]) -> Leaves:
    """Fused with the overflow check, a sum that is added in the gate would take new memory."""
    return {name: lax.optimization_barrier(x) if name in names else x for name, x in sums.items()}


def _current_statistics(plan: Plan) -> Leaves:
    return {name: dtypes.widened(plan.leaves.params[name]) for name in plan.leaves.statistics}


def _next_statistics(plan: Plan, batch: Batch, applies: Any) -> Leaves:
    is_sound = applies & finite.throughout(batch.statistics)
    return model_statistics.kept_fp8(is_sound, batch.statistics, _current_statistics(plan))
