"""The window's part in a call: adding to it, the gate around its step, and reducing it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import gate, memory, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._parts.window import sums, tally, tracking
from ampgrad._parts.window.state import AccumulateState, Window, read_totals, require_fit
from ampgrad._parts.window.tally import Tally
from ampgrad._sharding import placement
from ampgrad._state import slots
from ampgrad._step import callbacks, sharded
from ampgrad._step.plan import Batch, Plan, Result, Stepped
from ampgrad._sync import heal

# From the sums, the params and the window's state.
Close = Callable[[Leaves, Leaves, AccumulateState], tuple[Result, Tree]]


class Closed(NamedTuple):
    """A window that has been reduced, and is ready for its step."""

    batch: Batch
    reduced: sums.Reduced
    split: sharded.Split


def add(plan: Plan, part: Window, state: AccumulateState) -> "OpenWindow":
    """Counts this call, and adds its gradients to the sums."""
    leaves, extra_args = plan.leaves, plan.extra_args
    require_fit(part, state, leaves)
    state = memory.fetch(state._replace(inner_state=None))._replace(inner_state=state.inner_state)
    if plan.has_batch:
        counted = tally.count(part, state, leaves, extra_args, plan.rows_are_terms)
    else:
        counted = tally.count_nothing(part, state, extra_args, plan.has_syncs)
    if "noise_scale" in part.track:
        model_axes = plan.stack.norm_axes
        counted = tracking.count_noise(part, state, counted, leaves.widen_gradients(), model_axes)
    window = OpenWindow(plan, part, state, counted, None)
    if (stored := read_totals(state)) is None:
        return window
    return window._replace(totals=window.add_to(stored, stored.keys() - plan.added_late))


class OpenWindow(NamedTuple):
    plan: Plan
    part: Window
    state: AccumulateState
    tally: Tally
    totals: Leaves | None  # None if every call is a window of its own.

    def add_to(self, totals: Leaves, names: set[Name]) -> Leaves:
        grads = self.plan.leaves.widen_gradients()
        return sums.add(self.part, self.state, self.tally, totals, grads, names)

    def if_it_closes(self, close: Close) -> tuple[Result, AccumulateState]:
        """Runs `close` if this call ends the window, and moves the window on in any case."""
        plan, part, state, counted, totals = self
        if counted.closes is False:  # There is no micro-batch, and no window.
            result, state = Result({}, {}), state._replace(applied=jnp.array(False))
        elif totals is None:
            grads = sums.begin(part, counted, plan.leaves.widen_gradients())
            result, state = close(grads, plan.leaves.params, state)
            state = sums.advance(state, counted, None)
        else:
            result, state, totals = self._gate(close, totals)
            state = sums.advance(slots.refill_options(state, self.state), counted, totals)
        return result, sums.equalize(part, state, plan.unmapped_axes)

    def _gate(self, close: Close, totals: Leaves) -> tuple[Result, AccumulateState, Leaves]:
        """Runs `close` behind a gate, whose carry lends its memory to the result."""
        plan, closes, late = self.plan, self.tally.closes, self.plan.added_late
        params = plan.leaves.params
        if plan.writes_params:  # The params go through the gate, so a shut one does not touch them.
            values = {name: params[name] for name in totals}
        elif plan.borrows_sums:  # The sums go in, and come out as updates if the window closes.
            values = totals
        else:  # Stacked sums do not have the updates' shape, nor bf16 sums their size.
            values = self.part.reduction.make_zero_updates(totals, params)

        def run(carry: tuple[Result, AccumulateState]) -> tuple[Result, AccumulateState]:
            (values, _), state = carry
            if plan.writes_params:
                return close(totals, params | values, state)
            own = _pin(self.add_to(values, late), late) if plan.borrows_sums else totals
            return close(own, params, state)

        idle = slots.drop_options(self.state, "sums", "maxima", "noise_sums")
        shut = Result(values, plan.leaves.get_statistics()), idle._replace(applied=jnp.array(False))
        result, state = gate.branch(closes, run, shut, as_cond=plan.writes_params)
        if plan.writes_params:
            return result, state, totals
        kept = totals
        if plan.borrows_sums:
            added = self.add_to(result.values, late)
            kept = result.values | {
                name: jnp.where(closes, result.values[name], added[name]) for name in sorted(late)
            }
        return result._replace(values=trees.zero_unless(closes, result.values)), state, kept

    @jax.named_scope("reduce_window")
    def reduce(self, totals: Leaves, params: Leaves, state: AccumulateState) -> Closed:
        """Adds up the replicas' windows into the batch that the optimizer steps on."""
        plan, part, counted = self.plan, self.part, self.tally
        split = sharded.find_split(part, state, params, totals.keys())
        stacked = {n: params[n] for n in totals if part.reduction.stack and params[n] is not None}
        like = params | placement.shard_like_state(stacked, params, state.inner_state)
        resting = totals.keys() - plan.leaves.trained.keys()
        reduced = sums.reduce(part, state, counted, totals, resting, like, split.params)

        weight = reduced.sums.weight_sum
        extra_args = sums.summarize(plan.extra_args, reduced.sums)
        batch = Batch(
            grads=reduced.sums.gradient_sum,
            statistics=part.reduction.take_largest(counted.maxima),
            extra_args=callbacks.average_over_replicas(
                part, extra_args, counted.sums.weight_sum, weight
            ),
            has_weight=True if counted.weight is None else weight != 0,
            has_all_leaves=counted.continues is not None,
            has_gradient=reduced.has_gradient,
        )
        return Closed(batch, reduced, split)

    def record(
        self, closed: Closed, stepped: Stepped, old: AccumulateState
    ) -> tuple[Result, AccumulateState]:
        """Returns the step's result, and the window's state around the stepped one."""
        stack = self.plan.stack
        # A guard records its own skips, but local SGD has no place to.
        is_recorded = stack.guards or not stack.syncs
        applied: Any = closed.batch.has_weight if is_recorded else stepped.figures.applies
        state = old._replace(applied=jnp.asarray(applied), inner_state=stepped.state)
        state = tracking.record(self.part, state, closed.reduced, stepped.figures)
        state = sums.keep_residual(state, closed.reduced.residual)
        return stepped.result, heal.reset_outside(state, old) if self.plan.has_syncs else state


def _pin(totals: Leaves, names: set[Name]) -> Leaves:
    """Keeps these sums from fusing with the overflow check, which would take new memory."""
    return {n: lax.optimization_barrier(x) if n in names else x for n, x in totals.items()}
