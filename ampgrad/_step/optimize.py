"""The user's optimizer behind its gate. Nothing moves unless the step applies."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, dtypes, gate, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts import checks, masters, optimizer
from ampgrad._parts.checks import Verdict
from ampgrad._step import skipping
from ampgrad._step.plan import Batch, Plan

# Returns the params in full precision. A gate that captured those would hold an fp32 copy.
FullParams = Callable[[], Leaves]


class GatedOptimizer:
    """For one batch. `kept` is what the masters keep beside `params`."""

    def __init__(self, plan: Plan, batch: Batch, params: Leaves, kept: Leaves) -> None:
        self._plan, self._batch, self._params, self._kept = plan, batch, params, kept
        self._full_params: FullParams = functools.partial(masters.join, params, kept)
        self._update = functools.partial(_update, plan, params, batch)
        # The check reads the optimizer's jaxpr, and the gate then finds it in this cache.
        self._traced_once = jax.jit(self._update)

    def check_gradients(self, state: Tree) -> Verdict:
        stack, batch = self._plan.stack, self._batch

        def update(grads: Leaves, state: Tree) -> tuple[Leaves, Tree]:
            return self._traced_once(grads, state, _arrays(self._full_params()))

        if not (stack.scale or skipping.is_needed(self._plan, update, batch.grads, state)):
            return Verdict(True, dict)
        return checks.of_gradients(batch.grads, batch.statistics, update, state, stack.model_axes)

    def in_place(
        self, applies: Any, state: Tree, dither: masters.Dither | None
    ) -> tuple[Leaves, Leaves, Tree]:
        """With nothing to follow, one gate writes the params, their masters and the state."""
        update = self._traced_once if is_traced(applies) else self._update

        def step(carry: tuple[Leaves, Leaves, Leaves, Tree]) -> tuple[Leaves, Leaves, Leaves, Tree]:
            grads, trained, kept, state = carry
            full = masters.join(self._params | trained, kept)
            updates, state = update(grads, state, _arrays(full))
            targets = masters.shortened(moved_by(lambda: full, updates), trained, kept, dither)
            return grads, *masters.store(targets, trained, kept, writes_params=True), state

        grads = self._batch.grads
        carry = grads, {name: self._params[name] for name in grads}, self._kept, state
        _, trained, kept, state = self._select(applies, step, carry)
        return trained, masters.count_skip(kept, trained, applies), state

    def to_updates(self, applies: Any, ready: Any, state: Tree) -> tuple[Leaves, Tree]:
        if applies is not True and optimizer.hides_collectives(state):
            return self._relayed(applies, state)
        runs = applies & ready
        update = self._traced_once if is_traced(runs) else self._update
        updates, state = self._select(
            runs,
            lambda carry: update(carry[0], carry[1], _arrays(self._full_params())),
            (self._batch.grads, state),  # The updates overwrite the gradients.
        )
        return trees.zero_unless(runs, updates), state

    def undone_unless_finite(
        self, verdict: Verdict, updates: Leaves, old: Tree, new: Tree
    ) -> tuple[Verdict, Leaves, Tree]:
        model_axes = self._plan.stack.model_axes
        verdict = checks.of_result(verdict, self._full_params(), updates, old, new, model_axes)
        state = optax.tree.where(verdict.is_sound, *trees.with_cloned_keys((new, old)))
        return verdict, trees.zero_unless(verdict.is_sound, updates), state

    def _relayed(self, applies: Any, state: Tree) -> tuple[Leaves, Tree]:
        """No replica may miss a hidden wrapper's collective, so it runs, and is told of a skip."""
        relay, grads = optimizer.Relay(applies), trees.zero_unless(applies, self._batch.grads)
        extra_args = self._batch.extra_args | {optimizer.RELAY_ARGUMENT: relay}
        batch = self._batch._replace(extra_args=extra_args)
        result = _update(self._plan, self._params, batch, grads, state, self._full_params())
        return optimizer.undo_unless(relay, *result, state)

    def _select(self, is_open: Any, body: Callable[[Any], Any], carry: Any) -> Any:
        return gate.select(is_open, body, carry, always_run=self._plan.must_not_branch)


def moved_by(full_params: FullParams, updates: Leaves) -> Leaves:
    params = full_params() if updates else {}
    return {
        name: jnp.asarray(dtypes.widened(params[name]), update.dtype) + update
        for name, update in updates.items()
    }


def _update(
    plan: Plan, params: Leaves, batch: Batch, grads: Leaves, state: Tree, full_params: Leaves
) -> tuple[Leaves, Tree]:
    stack, seen, has_gradient = plan.stack, params | full_params, batch.has_gradient or {}
    with axes.split_over(stack.model_axes if stack.scale else None):
        return optimizer.update(
            stack.optimizer, plan.leaves, batch.extra_args, grads, state, seen, has_gradient
        )


def _arrays(params: Leaves) -> Leaves:
    """Other leaves, such as an Equinox model's functions, cannot enter `jit`."""
    return {name: param for name, param in params.items() if isinstance(param, jax.Array)}
