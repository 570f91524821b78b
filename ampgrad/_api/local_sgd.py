"""Replicas step on their own, and average their params now and then."""

# ruff: noqa: B008 (NumPy scalars are immutable)

from collections.abc import Mapping
from typing import Any

import numpy as np
import optax

from ampgrad._api.transformation import checked_transformation, wrap
from ampgrad._base import arguments, masks
from ampgrad._base.arguments import AxisName, Scalar, Schedule
from ampgrad._base.masks import Mask
from ampgrad._comm.codecs import Codec, checked_codec
from ampgrad._parts.sync.how import Merge
from ampgrad._parts.sync.moments import checked_periods
from ampgrad._parts.sync.skeleton import Sync
from ampgrad._parts.sync.when import AdaptivePeriod, GivenPeriod, Timetable


def local_sgd(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    period: int | Schedule,
    *,
    warmup_steps: int = 0,
    mask: Mask | None = None,
    outer: optax.GradientTransformation | None = None,
    codec: Codec | str | None = None,
    fragments: int | np.integer = np.int32(1),
    delay: int | np.integer = np.int32(0),
    mix: Scalar = 0.0,
    sync_state: Mapping[str, int] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Lets each replica step on its own gradients, and averages the params every `period` steps.

    A replica with non-finite params is left out of the mean. `update` needs `params`, and with
    `sync=True`, which must be the same on all replicas, closes the window and syncs fully.

    `outer`, `codec` and `delay` keep an anchor: an fp32 copy of the params last agreed on.

    `fragments` and `delay` decide the state's structure. They take Python ints; their defaults are
    NumPy ints only so that `optax.inject_hyperparams` does not trace them.

    Args:
        inner: Any Optax transformation.
        axis_name: The replica axis or axes, bound by `per_replica`, `pmap`, `vmap` or `shard_map`.
        period: Steps between syncs, or a schedule of the number of completed steps. Beside
            `accumulate`, a step is a window. Skipped steps count.
        warmup_steps: Steps 1 to `warmup_steps` all sync fully: every fragment, with no delay
            and no mixing.
        mask: Which params are shared: a tree of booleans, a prefix of one, or a function of the
            params that returns either. The others stay local. By default all are shared.
        outer: An Optax transformation that steps the anchor, with the replicas' mean of
            `anchor - params` as its gradient. It gets the extra argument `completed_steps`.
        codec: Compresses that difference: `"bf16"`, `quantize(bits)` or a `Codec`.
        fragments: Divides the shared params into this many even shares, which sync at evenly
            spaced steps of each period, each with its own state of `outer`.
        delay: Steps from sending a fragment until it is applied; less than the period.
        mix: The share of its own params that a replica keeps when a fragment is applied.
        sync_state: Fields of the inner state to average too, each with the syncs between its
            averages, such as `{"mu": 3, "nu": 6}` (DES-LOC, arXiv:2505.22549).

    Returns:
        The wrapped transformation. Call its `update` where `axis_name` is bound.

    References:
        Stich, "Local SGD Converges Fast and Communicates Little", 2018, arXiv:1805.09767.

    Examples:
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
    timetable = _timetable(fragments, delay)
    if not callable(when.period):
        _require_room(timetable.delay, timetable.fragments, "period", when.period)
    merge = _merge(axis_name, outer, codec, mix)
    return _local_sgd(inner, when, warmup_steps, timetable, mask, sync_state, merge)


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
    mask: Mask | None = None,
    outer: optax.GradientTransformation | None = None,
    codec: Codec | str | None = None,
    fragments: int | np.integer = np.int32(1),
    delay: int | np.integer = np.int32(0),
    mix: Scalar = 0.0,
    sync_state: Mapping[str, int] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`local_sgd` that syncs more often as the loss falls. `update` needs `value=loss`.

    With F the mean loss over replicas, η the learning rate, and F₀, η₀ the first finite, positive
    pair, each sync after the warm-up sets the period from r = (η₀ / η) · (F / F₀). Where F or η is
    not finite and positive, the period is kept.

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
        outer: As for `local_sgd`.
        codec: As for `local_sgd`.
        fragments: As for `local_sgd`. A period shorter than this sends several at a time.
        delay: As for `local_sgd`.
        mix: As for `local_sgd`.
        sync_state: As for `local_sgd`.

    Returns:
        The wrapped transformation. Its `update` needs `params` and `value`, and `metrics` gives the
        current `period`.

    References:
        Wang and Joshi, "Adaptive Communication Strategies to Achieve the Best Error-Runtime
        Trade-off in Local-Update SGD", 2018, arXiv:1810.08313.

    Examples:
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
    when = AdaptivePeriod(
        initial_period=arguments.integer("initial_period", initial_period, minimum=1),
        learning_rate=arguments.rate(
            "learning_rate", 1 if learning_rate is None else learning_rate
        ),
        min_period=arguments.integer("min_period", min_period, minimum=1),
        max_period=arguments.integer("max_period", max_period, minimum=1),
        rule=arguments.one_of("rule", rule, ("paddle", "adacomm")),
    )
    arguments.ordered("min_period", when.min_period, "max_period", when.max_period)
    timetable = _timetable(fragments, delay)
    _require_room(timetable.delay, timetable.fragments, "initial_period", when.initial_period)
    merge = _merge(axis_name, outer, codec, mix)
    return _local_sgd(inner, when, warmup_steps, timetable, mask, sync_state, merge)


def _timetable(fragments: Any, delay: Any) -> Timetable:
    return Timetable(
        arguments.static_integer("fragments", fragments, minimum=1),
        arguments.integer("delay", delay, minimum=0),
    )


def _require_room(delay: Any, fragments: int, name: str, period: Any) -> None:
    arguments.ordered("fragments", fragments, name, period)
    if not any(map(arguments.is_traced, (delay, period))) and delay >= period:
        raise ValueError(
            f"delay={delay} is not below {name}={period}, so a fragment would be sent again before "
            f"it has arrived. Lower delay or raise {name}."
        )


def _merge(axis_name: Any, outer: Any, codec: Any, mix: Any) -> Merge:
    mix = arguments.number("mix", mix, lambda x: 0 <= x < 1, "a share of at least 0, below 1")
    return Merge(
        arguments.axis_names("axis_name", axis_name),
        None if outer is None else checked_transformation("outer", outer),
        checked_codec(codec),
        mix if arguments.is_traced(mix) or mix else None,
    )


def _local_sgd(
    inner: Any,
    when: GivenPeriod | AdaptivePeriod,
    warmup_steps: Any,
    timetable: Timetable,
    mask: Any,
    sync_state: Any,
    merge: Merge,
) -> optax.GradientTransformationExtraArgs:
    sync = Sync(
        when=when,
        warmup_steps=arguments.integer("warmup_steps", warmup_steps, minimum=0),
        timetable=timetable,
        mask=True if mask is None else masks.checked("mask", mask),
        sync_state=checked_periods(sync_state),
        merge=merge,
    )
    return wrap(inner, sync)
