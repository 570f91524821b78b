"""Published methods, as settings of `local_sgd`."""

# ruff: noqa: B008 (NumPy scalars are immutable)

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad._api.local_sgd import local_sgd
from ampgrad._base import arguments
from ampgrad._base.arguments import AxisName, Scalar, Schedule
from ampgrad._base.trees import Tree
from ampgrad._comm.sparse import sparsify
from ampgrad._sync.periods import QuadraticRule


def diloco(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    period: int | Schedule = 500,
    *,
    outer_learning_rate: Scalar | Schedule = 0.7,
    outer_momentum: Scalar = 0.9,
    **settings: object,
) -> optax.GradientTransformationExtraArgs:
    """Local SGD whose mean change is a gradient for Nesterov momentum.

    With Δ the mean of anchor - params: v ← βv + Δ, and anchor ← anchor - η(Δ + βv). With
    `fragments`, `delay` and `mix`, it is Streaming DiLoCo.

    Args:
        inner: Any Optax transformation; AdamW in the paper.
        axis_name: As for `local_sgd`.
        period: As for `local_sgd`.
        outer_learning_rate: η, or a schedule of the number of syncs. Tune it: 0.3 to 1 is usual.
        outer_momentum: β.
        **settings: Passed to `local_sgd`, such as `codec` and `fragments`.

    Returns:
        The wrapped transformation, as from `local_sgd`. `anchor_params` returns its shared model.

    References:
        Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023,
        arXiv:2311.08105.

        Douillard et al., "Streaming DiLoCo with overlapping communication: Towards a Distributed
        Free Lunch", 2025, arXiv:2501.18512.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.diloco(optax.sgd(1.0), "replica", 1, outer_learning_rate=0.5)
        >>> params, grads = jnp.zeros(2), jnp.array([1.0, 3.0])
        >>> update = jax.vmap(tx.update, axis_name="replica")
        >>> _, opt_state = update(grads, jax.vmap(tx.init)(params), params)
        >>> print(ampgrad.anchor_params(opt_state, params))
        [-1.9 -1.9]
    """
    rate = arguments.parse_rate("outer_learning_rate", outer_learning_rate)
    outer = optax.sgd(rate, _parse_momentum(outer_momentum), nesterov=True)
    return local_sgd(inner, axis_name, period, outer=outer, **_parse_settings(diloco, settings))


def slowmo(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    period: int | Schedule = 48,
    *,
    learning_rate: Scalar | Schedule | None = None,
    outer_learning_rate: Scalar = 1.0,
    outer_momentum: Scalar = 0.5,
    **settings: object,
) -> optax.GradientTransformationExtraArgs:
    """Local SGD with slow momentum, which follows the inner learning rate.

    With Δ the mean of anchor - params, and η the inner rate at the syncing step: v ← βv + Δ/η, and
    anchor ← anchor - aηv.

    Args:
        inner: Any Optax transformation.
        axis_name: As for `local_sgd`.
        period: As for `local_sgd`.
        learning_rate: The rate of `inner`, or its schedule. `None` means a constant rate.
        outer_learning_rate: The factor a.
        outer_momentum: β.
        **settings: Passed to `local_sgd`.

    Returns:
        The wrapped transformation, as from `local_sgd`. `anchor_params` returns its shared model.

    References:
        Wang et al., "SlowMo: Improving Communication-Efficient Distributed SGD with Slow Momentum",
        2019, arXiv:1910.00643.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.slowmo(optax.sgd(1.0), "replica", period=1)
        >>> params, grads = jnp.zeros(2), jnp.array([1.0, 3.0])
        >>> opt_state = jax.vmap(tx.init)(params)
        >>> update = jax.jit(jax.vmap(tx.update, axis_name="replica"))
        >>> for _ in range(2):
        ...     updates, opt_state = update(grads, opt_state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(params)
        [-2. -2.]
        [-5. -5.]
    """
    inner_rate = arguments.parse_rate(
        "learning_rate", 1 if learning_rate is None else learning_rate
    )
    outer_rate = arguments.parse_number(
        "outer_learning_rate", outer_learning_rate, lambda x: 0 < x < math.inf, "a positive rate"
    )
    momentum = optax.trace(_parse_momentum(outer_momentum))

    def update(
        deltas: Tree, state: Tree, params: Tree = None, *, completed_steps: jax.Array, **_: Any
    ) -> tuple[Tree, Tree]:
        rate: Any = inner_rate(completed_steps) if callable(inner_rate) else inner_rate
        moves = rate > 0  # At a rate of 0, v has no effect and Δ/η no value; Δ itself still counts.
        divisor = jnp.where(moves, rate, 1)
        quotients = jax.tree.map(lambda x: jnp.where(moves, x / divisor, 0), deltas)
        speeds, state = momentum.update(quotients, state)
        steps = jax.tree.map(lambda v, delta: jnp.where(moves, rate * v, delta), speeds, deltas)
        return optax.tree.scale(-outer_rate, steps), state

    outer = optax.GradientTransformationExtraArgs(momentum.init, update)  # pyright: ignore[reportArgumentType]
    return local_sgd(inner, axis_name, period, outer=outer, **_parse_settings(slowmo, settings))


def sparse_loco(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    period: int | Schedule,
    *,
    density: float | np.floating = np.float32(1 / 32),
    bits: int | np.integer = np.int32(2),
    error_feedback: Scalar = 0.95,
    outer_learning_rate: Scalar | Schedule = 1.0,
    **settings: object,
) -> optax.GradientTransformationExtraArgs:
    """Local SGD that sends only the largest changes, and lets the rest build up.

    With Δ = anchor - params, each replica sets e ← βe + Δ, sends q = `sparsify`(e), and keeps
    e - q. Then anchor ← anchor - η · mean(q). The kept part does the work of outer momentum.

    The defaults of `density` and `bits` are NumPy scalars only so that `optax.inject_hyperparams`
    does not trace them.

    Args:
        inner: Any Optax transformation.
        axis_name: As for `local_sgd`.
        period: As for `local_sgd`; 15 in the paper. Longer ones need a higher density.
        density: As for `sparsify`.
        bits: As for `sparsify`.
        error_feedback: β.
        outer_learning_rate: η, or a schedule of the number of syncs.
        **settings: Passed to `local_sgd`, such as `fragments` and `heal`.

    Returns:
        The wrapped transformation, as from `local_sgd`. `anchor_params` returns its shared model.

    References:
        Sarfi et al., "Communication Efficient LLM Pre-training with SparseLoCo", 2025,
        arXiv:2508.15706.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.sparse_loco(optax.sgd(1.0), "replica", 1, density=1 / 4096)
        >>> params, grads = jnp.zeros((2, 3)), jnp.array([[4.0, 1.0, 0.0], [1.0, 1.0, -2.0]])
        >>> update = jax.vmap(tx.update, axis_name="replica")
        >>> updates, _ = update(grads, jax.vmap(tx.init)(params), params)
        >>> print(optax.apply_updates(params, updates)[0])
        [-2.  0.  1.]
    """
    passed = _parse_settings(sparse_loco, settings)
    if "codec" in passed:
        raise TypeError("sparse_loco makes its own `codec`. Pass yours to local_sgd.")
    feedback: Any = error_feedback
    codec = sparsify(density, bits=bits, error_feedback=feedback)
    outer = optax.sgd(arguments.parse_rate("outer_learning_rate", outer_learning_rate))
    return local_sgd(inner, axis_name, period, outer=outer, codec=codec, **passed)


def quadratic_sync_rule(
    learning_rate: Scalar | Schedule,
    growth: Scalar,
    *,
    min_period: int = 1,
    warmup_steps: int = 0,
    total_steps: int | None = None,
) -> Schedule:
    """A `period` that grows as the learning rate η decays: max(min_period, ⌊(growth / η)²⌋).

    Unlike other schedules, it is read once per period, at its first step.

    Args:
        learning_rate: The inner optimizer's schedule.
        growth: The paper's alpha. There it is about twice the peak rate.
        min_period: The shortest period.
        warmup_steps: The length of the learning rate's warm-up, during which the period is the one
            at its end. Otherwise the small early rates would give very long periods.
        total_steps: If given, the last period is cut short so that training ends with a sync.

    Returns:
        A schedule to pass as the `period` of `local_sgd`, `diloco` or `slowmo`.

    References:
        Gu et al., "A Quadratic Synchronization Rule for Distributed Deep Learning", 2023,
        arXiv:2310.14423.

    Examples:
        >>> import ampgrad, optax
        >>> rate = optax.linear_schedule(0.1, 0.0, 100)
        >>> rule = ampgrad.quadratic_sync_rule(rate, 0.2, total_steps=100)
        >>> print(rule(0), rule(50), rule(90))
        4 16 10
    """
    return QuadraticRule(
        arguments.parse_rate("learning_rate", learning_rate),
        arguments.parse_number("growth", growth, lambda x: 0 < x < math.inf, "a positive number"),
        arguments.parse_integer("min_period", min_period, minimum=1),
        arguments.parse_integer("warmup_steps", warmup_steps, minimum=0),
        None
        if total_steps is None
        else arguments.parse_integer("total_steps", total_steps, minimum=1),
    )


def _parse_settings(recipe: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the `**settings` of a `recipe`, checked, to pass on to `local_sgd`."""
    settings = arguments.flatten_settings(settings, "settings")
    if "outer" in settings:
        raise TypeError(f"{recipe.__name__} makes its own `outer`. Pass yours to local_sgd.")
    arguments.require_known(settings, recipe, passed_to=local_sgd, taken="outer")
    return settings


def _parse_momentum(momentum: Any) -> Any:
    return arguments.parse_number("outer_momentum", momentum, lambda x: 0 <= x < 1, "0 to below 1")
