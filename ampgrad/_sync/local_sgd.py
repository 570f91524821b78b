"""Replicas step on their own, and average their params now and then."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._core import arguments, axes, bundling, counters, dtypes, trees
from ampgrad._core.arguments import AxisName, Scalar, Schedule
from ampgrad._core.gate import gate
from ampgrad._core.stage import Call, Proposal
from ampgrad._core.state import LocalSGDState
from ampgrad._core.trees import Tree
from ampgrad._core.wrapper import Wrapper, as_stage
from ampgrad._sync.mask import checked_mask, shared_leaves
from ampgrad._sync.periods import AdaptivePeriod, GivenPeriod, SyncStep


def local_sgd(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    period: int | Schedule,
    *,
    warmup_steps: int = 0,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Lets each replica step on its own gradients, and averages the params every `period` steps.

    The state of `inner` stays local. A replica with non-finite params is left out of the mean.
    `update` needs `params`. See Stich, "Local SGD Converges Fast and Communicates Little",
    arXiv:1805.09767.

    Args:
        inner: Any Optax transformation.
        axis_name: The replica axis or axes, bound by `per_replica`, `pmap`, `vmap` or `shard_map`.
        period: Steps between syncs, or a schedule of the number of completed steps. Beside
            `accumulate`, a step is a window. Skipped steps count.
        warmup_steps: Steps 1 to `warmup_steps` all sync.
        mask: Which params are shared: a tree of booleans, a prefix of one, or a function of the
            params that returns either. The others stay local. By default all are shared.

    Example:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.local_sgd(optax.sgd(1.0), "replica", period=2)
        >>> params, grads = jnp.zeros(2), jnp.array([1.0, 3.0])
        >>> opt_state = jax.vmap(tx.init)(params)
        >>> update = jax.vmap(tx.update, axis_name="replica")
        >>> for _ in range(2):
        ...     updates, opt_state = update(grads, opt_state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(params)
        [-1. -3.]
        [-4. -4.]
    """
    when = GivenPeriod(arguments.integer_or_schedule("period", period))
    return _local_sgd(inner, axis_name, when, warmup_steps, mask)


def adaptive_local_sgd(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    initial_period: int,
    *,
    learning_rate: Scalar | Schedule | None = None,
    warmup_steps: int = 0,
    min_period: int = 1,
    max_period: int = 16,
    rule: str = "paddle",
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`local_sgd` that syncs more often as the loss falls. `update` needs `value=loss`.

    With F the mean loss over replicas, η the learning rate, and F₀, η₀ the first finite, positive
    pair, each sync after the warm-up sets the period from r = (η₀ / η) · (F / F₀). Where F or η is
    not finite and positive, the period is kept. See Wang and Joshi, arXiv:1810.08313.

    Args:
        inner: Any Optax transformation.
        axis_name: As for `local_sgd`.
        initial_period: k₀, the first period. The bounds apply from the second on.
        learning_rate: The rate of `inner`, or its schedule. `None` means a constant rate.
        warmup_steps: As for `local_sgd`.
        min_period: The shortest period.
        max_period: The longest period.
        rule: `"paddle"` for ⌈√(k₀ · r)⌉, which takes k₀ = 16 to 4 at an unchanged loss, or
            `"adacomm"` for the paper's ⌈k₀ · √r⌉.
        mask: As for `local_sgd`.

    Example:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.adaptive_local_sgd(optax.sgd(1.0), "replica", 4, rule="adacomm")
        >>> zeros = jnp.zeros(2)
        >>> opt_state = jax.vmap(tx.init)(zeros)
        >>> update = jax.jit(jax.vmap(tx.update, axis_name="replica"))
        >>> for loss in 4.0, 3.0, 2.0, 1.0:
        ...     _, opt_state = update(zeros, opt_state, zeros, value=jnp.full(2, loss))
        >>> print(ampgrad.metrics(opt_state)["period"])
        [2 2]
    """
    if not callable(learning_rate):
        learning_rate = arguments.number(
            "learning_rate",
            1 if learning_rate is None else learning_rate,
            lambda x: 0 < x < math.inf,
            "the inner optimizer's positive rate, its schedule, or None",
        )
    when = AdaptivePeriod(
        initial_period=arguments.integer("initial_period", initial_period, minimum=1),
        learning_rate=learning_rate,
        min_period=arguments.integer("min_period", min_period, minimum=1),
        max_period=arguments.integer("max_period", max_period, minimum=1),
        rule=arguments.one_of("rule", rule, ("paddle", "adacomm")),
    )
    arguments.ordered("min_period", when.min_period, "max_period", when.max_period)
    return _local_sgd(inner, axis_name, when, warmup_steps, mask)


def _local_sgd(
    inner: Any, axis_name: Any, when: GivenPeriod | AdaptivePeriod, warmup_steps: Any, mask: Any
) -> optax.GradientTransformationExtraArgs:
    return LocalSGD(
        as_stage(inner),
        axis_names=arguments.axis_names("axis_name", axis_name),
        when=when,
        warmup_steps=arguments.integer("warmup_steps", warmup_steps, minimum=0),
        mask=checked_mask(mask),
    ).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class LocalSGD(Wrapper):
    axis_names: axes.Axes
    when: GivenPeriod | AdaptivePeriod
    warmup_steps: Any
    mask: Any
    state_type = LocalSGDState

    def replica_axes(self) -> axes.Axes:
        return self.axis_names

    def around_own_kind(self, inner: "LocalSGD") -> "LocalSGD":
        return self

    def initial_state(self, params: Tree) -> LocalSGDState:
        trained = jax.tree.map(lambda p: p if dtypes.is_inexact(p) else None, params)
        shared_leaves(self.mask, params, trained)  # A wrong mask fails here, not in the step.
        period, options = self.when.initial()
        return LocalSGDState(
            steps=counters.zero(),
            steps_since_sync=counters.zero(),
            syncs=counters.zero(),
            period=period,
            lost_replicas=counters.zero(),
            replicas=counters.zero(),
            options=options,
            inner_state=self.inner.initial_state(params),
        )

    def step(self, call: Call, state: LocalSGDState) -> tuple[Proposal, LocalSGDState]:
        local, inner_state = self.inner.step(call, state.inner_state)

        # Only counters decide, never `call.active`, so every replica joins the same syncs.
        steps_since_sync = counters.incremented(state.steps_since_sync)
        warming_up = state.steps < self.warmup_steps
        due = warming_up | (steps_since_sync >= self.when.current(state))
        proposal, lost_replicas = self._sync_if(due, local, call.params, state.lost_replicas)

        stepped = state._replace(
            steps=counters.incremented(state.steps),
            steps_since_sync=jnp.where(due, 0, steps_since_sync),
            syncs=counters.incremented(state.syncs, due),
            lost_replicas=lost_replicas,
            replicas=jnp.full_like(state.replicas, axes.size(self.axis_names)),
            inner_state=inner_state,
        )
        step = SyncStep(
            self.axis_names, state.steps, due & ~warming_up, call.extra_args.get("value")
        )
        return proposal, self.when.adapted(stepped, step)

    def _sync_if(
        self, due: jax.Array, local: Proposal, params: Tree, lost_replicas: jax.Array
    ) -> tuple[Proposal, jax.Array]:
        shared = shared_leaves(self.mask, params, local.values)

        def sync(carry: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
            values = carry[0]
            targets = local._replace(values=values).targets(params)
            is_live = trees.all_finite(jax.tree.map(_checked_part, targets, shared))
            sent = jax.tree.map(lambda target, flag: target if flag else None, targets, shared)
            sums, live = bundling.total(
                (trees.zero_unless(is_live, sent), is_live.astype(jnp.float32)), self.axis_names
            )

            def averaged(value: jax.Array, total: Any, target: jax.Array, param: Any) -> jax.Array:
                if total is None:
                    return value
                mean = total / jnp.maximum(live, 1).astype(total.dtype)
                if dtypes.is_narrow(param):  # Or a tie could round either way on each replica.
                    mean = dtypes.rounded(mean, param.dtype)
                return jnp.where(live > 0, mean, target)

            lost = axes.size(self.axis_names) - live.astype(jnp.int32)
            return trees.map_present(averaged, values, sums, targets, params), lost

        with jax.named_scope("sync"):
            values, lost_replicas = gate(due, sync, (local.values, lost_replicas))
        is_target = jax.tree.map(lambda flag: due if flag else False, shared)
        if local.is_target is not None:
            is_target = jax.tree.map(jnp.logical_or, is_target, local.is_target)
        return Proposal(values, is_target), lost_replicas


def _checked_part(param: jax.Array, is_shared: bool) -> jax.Array:
    """A local leaf may hold inf on purpose, as an attention mask does, but not NaN."""
    return param if is_shared else jnp.where(jnp.isinf(param), 0, param)
