"""The guards' verdict, and the user's optimizer behind its gate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad import _fp8
from ampgrad._base import axes, dtypes, finite, gate, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts import checks, guard, masters, optimizer
from ampgrad._parts.guard import Evidence, Verdict
from ampgrad._parts.window import tracking
from ampgrad._parts.window.tracking import Figures
from ampgrad._sharding import placement
from ampgrad._state.nesting import nest
from ampgrad._step import commit, hidden, skipping
from ampgrad._step.commit import Move, Start
from ampgrad._step.plan import Batch, Plan
from ampgrad._step.skipping import Scope

Carry = tuple[Leaves, Leaves, Leaves, Tree]  # Gradients, params, masters' keeps, and the state.


class GatedOptimizer:
    """Steps on one batch. Nothing moves unless the step applies."""

    def __init__(self, plan: Plan, start: Start, batch: Batch, whole_state: Tree) -> None:
        stack, states = plan.stack, start.states
        self._plan, self._start, self._batch, self._state = plan, start, batch, states.optimizer
        # Stacks of matrices travel in their own dtype, and are checked before they leave.
        given = plan.leaves.trained if plan.steps_on_given else batch.grads
        sent = plan.matrices.send_to_state(given, plan.leaves.params, whole_state)
        self._unsent = {name: batch.grads[name] for name in sent}
        self._grads = placement.shard_like_state(batch.grads, start.params, whole_state)
        self._grads |= {name: x.astype(batch.grads[name].dtype) for name, x in sent.items()}
        self._dither = masters.make_dither(
            stack.masters, states.masters, (states.syncs, self._state)
        )
        self._update = functools.partial(_update, plan, start.params, batch)
        self._select = functools.partial(gate.select, always_run=plan.must_not_branch)
        # The check reads the optimizer's jaxpr, and the gate then finds it in this cache.
        self._traced_once = jax.jit(self._update)
        self._partners = functools.cache(
            lambda: skipping.find_partners(plan, self._try_out, self._grads, self._state)
        )
        self._scope = skipping.choose_scope(plan, self._state, self._partners)
        if is_traced(batch.has_weight) and self._partners():  # It may step for their sake.
            self._grads, self._unsent = trees.zero_unless(batch.has_weight, self._grads), {}

    def judge(self) -> Verdict:
        """Checks the gradients, and asks the guards whether to take the step."""
        stack, batch, update = self._plan.stack, self._batch, self._try_out
        grads = self._grads | self._unsent
        check = checks.Check()
        if Scope.GRADIENTS in self._scope:
            with jax.named_scope("check_finite"):
                check = checks.check_gradients(
                    grads, batch.statistics, update, self._state, stack.model_axes
                )
        elif Scope.REST in self._scope:
            rest = jax.tree.map(finite.clear_faults, grads)
            check = checks.check_gradients(rest, {}, update, self._state, stack.model_axes)
        norm = functools.cache(lambda: tracking.measure_gradients(grads, stack.norm_axes))
        evidence = Evidence(grads, norm, batch.extra_args.get("value"), check, stack.norm_axes)
        verdict = self._ask_guards(evidence)
        if verdict.applies is not True:
            hidden.refuse_skipping(update, grads, self._state)
        return verdict

    def run(self, verdict: Verdict, after: Any) -> tuple[Move, Tree, Verdict, Figures]:
        """Returns the move, the guards' states around the optimizer's, and the final verdict.

        `after` is always true, and makes the optimizer wait for it.
        """
        plan, stack, updates = self._plan, self._plan.stack, {}
        if plan.writes_params and not stack.reads_updates:
            move, state = self._run_in_place(verdict.applies)
        else:
            updates, state = self._run_to_updates(verdict.applies & after)
            if stack.syncs:
                updates = {
                    n: _spare_constants(x, self._start.params[n]) for n, x in updates.items()
                }
            if Scope.RESULT in self._scope:
                verdict, updates, state = self._undo_unless_finite(verdict, updates, state)
            move = self._make_move(self._start, updates, rounds_early=plan.writes_params)

        applies, proposed = verdict.applies, self._batch.statistics
        counts = applies & finite.is_all_finite(proposed) if proposed else False
        move = move._replace(
            statistics=_fp8.choose(counts, proposed, plan.leaves.get_statistics()),
            has_moved=applies & skipping.passed_optaxs_check(state),
        )
        norm = functools.partial(tracking.measure_updates, updates, move.targets, stack.norm_axes)
        figures = Figures(applies, verdict.evidence.grad_norm, norm)
        state = hidden.count_skip(state, applies)
        return move, nest(verdict.states, state), verdict, figures

    def _try_out(self, grads: Leaves, state: Tree) -> tuple[Leaves, Tree]:
        """Runs the optimizer outside its gate, for those who only read its jaxpr."""
        return self._traced_once(grads, state, _select_arrays(self._start.join_masters()))

    def _ask_guards(self, evidence: Evidence) -> Verdict:
        guards, states = self._plan.stack.guards, self._start.states.guards
        verdict = guard.judge(guards, states, evidence, self._batch.has_weight)
        if is_traced(verdict.applies) and self._partners():
            return guard.agree(verdict, self._batch.has_weight, self._partners())
        return verdict

    def _run_in_place(self, applies: Any) -> tuple[Move, Tree]:
        """Writes the params, their masters and the state in one gate, since nothing follows."""
        update = self._traced_once if is_traced(applies) else self._update

        def step(carry: Carry) -> Carry:
            grads, trained, kept, state = carry
            start = self._start._replace(params=self._start.params | trained, kept=kept)
            updates, state = update(grads, state, _select_arrays(start.join_masters()))
            move = self._make_move(start, updates, rounds_early=False)
            return grads, *commit.store(start, move, writes_params=True), state

        trained = {name: self._start.params[name] for name in self._grads}
        carry = self._grads, trained, self._start.kept, self._state
        _, trained, kept, state = self._select(applies, step, carry)
        return Move(
            {}, {}, trained, {}, None, kept=masters.count_skip(kept, trained, applies)
        ), state

    def _run_to_updates(self, runs: Any) -> tuple[Leaves, Tree]:
        update = self._traced_once if is_traced(runs) else self._update
        updates, state = self._select(
            runs,
            lambda carry: update(carry[0], carry[1], _select_arrays(self._start.join_masters())),
            (self._grads, self._state),  # The updates overwrite the gradients.
        )
        return trees.zero_unless(runs, updates), state

    def _undo_unless_finite(
        self, verdict: Verdict, updates: Leaves, new: Tree
    ) -> tuple[Verdict, Leaves, Tree]:
        """Checks the result too, and asks the guards again."""
        params, together = self._start.join_masters(), self._plan.stack.model_axes
        together += self._partners() if any(map(is_traced, updates.values())) else ()
        check = verdict.evidence.check
        check = checks.check_result(check, params, updates, self._state, new, together)
        state = optax.tree.where(check.is_sound, *trees.clone_keys((new, self._state)))
        verdict = self._ask_guards(verdict.evidence._replace(check=check))
        return verdict, trees.zero_unless(check.is_sound, updates), state

    def _make_move(self, start: Start, updates: Leaves, *, rounds_early: bool) -> Move:
        """Turns updates into targets, except those that `update` can return as they are."""
        params, kept = start.params, start.kept
        own = {n: x for n, x in updates.items() if not (self._plan.writes_params or n in kept)}
        targets = start.add_updates({n: x for n, x in updates.items() if n not in own})
        targets = masters.shorten(targets, params, kept, self._dither)
        final = masters.round_early(targets, params, kept) if rounds_early else {}
        return Move(targets, own, final, {}, None)


def _update(
    plan: Plan, params: Leaves, batch: Batch, grads: Leaves, state: Tree, full_params: Leaves
) -> tuple[Leaves, Tree]:
    stack, seen, has_gradient = plan.stack, params | full_params, batch.has_gradient or {}
    with axes.skip_together(stack.checks and stack.model_axes):
        return optimizer.update(
            stack.optimizer, plan.leaves, batch.extra_args, grads, state, seen, has_gradient
        )


@jax.jit  # So that leaves of one shape are traced once.
def _spare_constants(update: jax.Array, param: jax.Array) -> jax.Array:
    """Zeroes the update of an inf. Weight decay would turn it into NaN on every replica at once."""
    return jnp.where(trees.shard_like(dtypes.is_inf(param), update), 0, update)


def _select_arrays(params: Leaves) -> Leaves:
    """Leaves out what cannot enter `jit`, such as an Equinox model's functions."""
    return {name: param for name, param in params.items() if isinstance(param, jax.Array)}
