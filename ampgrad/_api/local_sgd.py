"""Replicas step on their own, and average their params now and then."""

# ruff: noqa: B008 (NumPy scalars are immutable)

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import optax
from jax.typing import DTypeLike

from ampgrad._api.compact import parse_bits
from ampgrad._base import arguments, masks
from ampgrad._base.arguments import AxisName, Scalar, Schedule
from ampgrad._base.counters import LARGEST_COUNT
from ampgrad._base.masks import Mask
from ampgrad._comm.codecs import Codec, parse_codec
from ampgrad._forms.compact import Compaction
from ampgrad._step.transformation import check_transformation, wrap
from ampgrad._sync.measured import MeasuredPeriod
from ampgrad._sync.moments import parse_periods
from ampgrad._sync.periods import AdaptivePeriod, GivenPeriod
from ampgrad._sync.settings import Method, Sync, When
from ampgrad._sync.timetable import Timetable
from ampgrad._sync.vote import Rules


class _Default(int):
    """Tells a default from the same number given. `None` would change inject_hyperparams' state."""


_SIXTEEN = _Default(16)
_MOST_FRAGMENTS = 1024  # Each is compiled on its own.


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
    state_bits: int | None = None,
    anchor_dtype: DTypeLike = "float32",
    weighted: bool = False,
    reject_outliers: Scalar | None = None,
    heal: bool = False,
    fragment_pattern: str = "contiguous",
    eager: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lets each replica step on its own gradients, and averages the params every `period` steps.

    A step whose gradients are not finite is skipped, also without a loss scale. A replica whose
    params are not finite all the same is left out of the mean, and `apply_gradients` gives it the
    mean. An infinity that all replicas start with, as in an attention mask, is a constant.

    `update` needs `params`, and with `sync=True`, which must be the same on all replicas, closes
    the window and syncs fully.

    `outer`, `codec`, `delay`, `reject_outliers`, `heal` and `eager` keep an anchor: a copy of the
    params last agreed on.

    `fragments` and `delay` decide the state's structure. They take Python ints; their defaults are
    NumPy ints only so that `optax.inject_hyperparams` does not trace them.

    The anchor is taken when the first window closes, so a later edit counts as local progress.
    Replicas that start apart are plainly averaged in their first sync. `sync=True` takes no outer
    step if no replica has trained since the last one; with `mix` or `delay`, steps of padding can
    pass for training unless `weighted=True`. Load a new infinity with `set_master_params`, or it
    stops syncs that keep an anchor. An `inner` with `optax.zero_nans` or `optax.apply_if_finite`
    gets NaN and inf, and its step is undone if it leaves a param or its state not finite. An
    `apply_if_finite` around all of `inner` decides alone, and so does a guard.

    With P fragments and a period of H, fragment p is sent, and its anchor moves, at step ⌈pH/P⌉.
    There is no delay while a changing period is no longer than `delay`. `eager` takes 4 more bytes
    per param, and replicas that start alike. The blocks of `state_bits` leave room for 8 shards, so
    rows of under 1,024 values take a little more. `sync_state` is neither compressed nor weighted;
    name a schedule-free optimizer's `z` there. Complex and float64 leaves are not compressed.

    `reject_outliers` ignores weights, so raise it if one replica applies several times the others'
    steps. While fewer than three move, the last limit holds, and grows by the factor at each sync
    that it rejects. Without `heal`, a rejected replica keeps its moments, and its share `mix` of
    its params. `heal` also copies the loss scale, but cannot restore local params, their moments or
    batch statistics. Where healing would undo a bad batch, the step is not checked for one.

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
        fragments: Divides the shared params into this many even shares, at most 1,024, which sync
            at evenly spaced steps of each period, each with its own state of `outer`.
        delay: Steps from sending a fragment until it is applied; less than the period.
        mix: The share of its own params that a replica keeps when a fragment is applied.
        sync_state: Fields of the inner state to average too, each with the syncs between its
            averages, such as `{"mu": 3, "nu": 6}` (DES-LOC, arXiv:2505.22549).
        state_bits: 16, 8 or 4 stores the state of `outer`, and the codec's error feedback, as
            `compact_state` would.
        anchor_dtype: `jnp.bfloat16` halves the anchor. Each sync then rounds the shared params to
            bf16 at random, without bias. If the first params need more bits, the first sync is a
            plain average.
        weighted: Whether a replica counts by the sum of the extra argument `weight` over the steps
            that it applied since the last sync, or without that argument by their number. If no
            replica has any weight, the anchor takes no step.
        reject_outliers: Leaves out a replica whose change has a norm of over this many times the
            median of those that moved. 3 is a good start. It needs three replicas, and most of them
            must be sound.
        heal: Whether a replica that is left out, or whose optimizer state is not finite, gets the
            shared params and a sound replica's optimizer state at that sync. It needs
            `apply_gradients`.
        fragment_pattern: `"contiguous"` gives each fragment a run of neighbouring values.
            `"strided"` deals out numbered layers in turn, and the rows of all other leaves.
        eager: Whether each replica steps its anchor at once on its own change and the others'
            previous ones, so that the exchange has a whole period to finish (arXiv:2502.12996).
            It takes the place of `delay`. The anchors differ until `sync=True`.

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
    when = GivenPeriod(arguments.parse_length("period", period))
    timetable = _make_timetable(fragments, delay, eager, when.period)
    if not callable(when.period):
        _require_room(timetable.delay, timetable.fragments, "period", when.period)
    rules = _make_rules(weighted, reject_outliers, heal)
    method = _make_method(axis_name, outer, codec, mix, state_bits, anchor_dtype, rules, eager)
    return _wrap_in_sync(
        inner, when, warmup_steps, timetable, mask, fragment_pattern, sync_state, method
    )


def adaptive_local_sgd(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    initial_period: int,
    *,
    learning_rate: Scalar | Schedule | None = None,
    warmup_steps: int = 0,
    min_period: int = 1,
    max_period: int = _SIXTEEN,
    rule: str = "paddle",
    sync_cost: Scalar | None = None,
    mask: Mask | None = None,
    outer: optax.GradientTransformation | None = None,
    codec: Codec | str | None = None,
    fragments: int | np.integer = np.int32(1),
    delay: int | np.integer = np.int32(0),
    mix: Scalar = 0.0,
    sync_state: Mapping[str, int] | None = None,
    state_bits: int | None = None,
    anchor_dtype: DTypeLike = "float32",
    weighted: bool = False,
    reject_outliers: Scalar | None = None,
    heal: bool = False,
    fragment_pattern: str = "contiguous",
    eager: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`local_sgd` that chooses its own period, at each sync after the warm-up.

    `rule="measured"` aims at the least time to a loss, and needs no tuning. It times the steps and
    syncs with the host's clock, and sets the period to c(1 + 1/(3d)). There c is a sync's time in
    steps, and d the replicas' distance from their mean, over the params' norm, that such a period
    would reach. The period is at most 50c, and four times the last. After one below c/2, it is 4c.

    The other rules sync more often as the loss falls, and their `update` needs `value=loss`. With F
    the mean loss over replicas, η the learning rate, and F₀, η₀ the first finite, positive pair,
    they read r = (η₀ / η) · (F / F₀). Where F or η is not finite and positive, the period is kept.

    The measured rule needs `sync_cost` if your own `pmean` joins devices along an axis that the
    optimizer does not know, and under `vmap`, where every call takes the time of a sync. A pause,
    as for an evaluation, shortens the next period. A forced sync leaves the period as it is.

    Args:
        inner: Any Optax transformation.
        axis_name: As for `local_sgd`.
        initial_period: k₀, the first period. The bounds apply from the second on.
        learning_rate: The rate of `inner`, or its schedule. `None` means a constant rate. The
            measured rule does not read it.
        warmup_steps: As for `local_sgd`.
        min_period: The shortest period.
        max_period: The longest period. The measured rule has none unless you pass one, or
            `optax.inject_hyperparams` passes the default.
        rule: `"paddle"` for ⌈√(k₀ · r)⌉, which takes k₀ = 16 to 4 at an unchanged loss,
            `"adacomm"` for the paper's ⌈k₀ · √r⌉, or `"measured"`.
        sync_cost: For the measured rule, c, in place of the clock. The run is then repeatable, and
            the step never calls the host. It must be the same on all replicas.
        mask: As for `local_sgd`.
        outer: As for `local_sgd`.
        codec: As for `local_sgd`.
        fragments: As for `local_sgd`. A period shorter than this sends several at a time.
        delay: As for `local_sgd`.
        mix: As for `local_sgd`.
        sync_state: As for `local_sgd`.
        state_bits: As for `local_sgd`.
        anchor_dtype: As for `local_sgd`.
        weighted: As for `local_sgd`.
        reject_outliers: As for `local_sgd`.
        heal: As for `local_sgd`.
        fragment_pattern: As for `local_sgd`.
        eager: As for `local_sgd`.

    Returns:
        The wrapped transformation. Its `update` needs `params`. `metrics` gives the current
        `period`, and with the measured rule also `sync_cost` and `drift`.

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
    when = _make_adaptive_period(
        rule, initial_period, min_period, max_period, learning_rate, sync_cost
    )
    timetable = _make_timetable(fragments, delay, eager, when.initial_period)
    _require_room(timetable.delay, timetable.fragments, "initial_period", when.initial_period)
    rules = _make_rules(weighted, reject_outliers, heal)
    method = _make_method(axis_name, outer, codec, mix, state_bits, anchor_dtype, rules, eager)
    return _wrap_in_sync(
        inner, when, warmup_steps, timetable, mask, fragment_pattern, sync_state, method
    )


def _make_adaptive_period(
    rule: Any, initial: Any, shortest: Any, longest: Any, rate: Any, cost: Any
) -> AdaptivePeriod | MeasuredPeriod:
    rule = arguments.parse_choice("rule", rule, ("paddle", "adacomm", "measured"))
    if longest is _SIXTEEN:
        longest = LARGEST_COUNT if rule == "measured" else int(longest)
    initial = arguments.parse_integer("initial_period", initial, minimum=1)
    shortest = arguments.parse_integer("min_period", shortest, minimum=1)
    longest = arguments.parse_integer("max_period", longest, minimum=1)
    arguments.require_order("min_period", shortest, "max_period", longest)
    rate = arguments.parse_rate("learning_rate", 1 if rate is None else rate)
    if cost is not None:
        if rule != "measured":
            raise ValueError(f"rule={rule!r} does not read sync_cost. Pass rule='measured'.")
        expected = "a sync's time in steps, above 0"
        cost = arguments.parse_number("sync_cost", cost, lambda x: 0 < x < math.inf, expected)
    if rule == "measured":
        return MeasuredPeriod(initial, shortest, longest, cost)
    return AdaptivePeriod(initial, rate, shortest, longest, rule)


def _make_timetable(fragments: Any, delay: Any, eager: Any, period: Any) -> Timetable:
    delay = arguments.parse_integer("delay", delay, minimum=0)
    if arguments.parse_boolean("eager", eager):
        if not any(map(arguments.is_traced, (delay, period))) and delay not in (0, period):
            raise ValueError(
                f"delay={delay} does not go with eager=True, whose delay is always one period. "
                "Remove either."
            )
        delay = 0
    count = arguments.parse_static_integer(
        "fragments", fragments, minimum=1, maximum=_MOST_FRAGMENTS
    )
    return Timetable(count, delay)


def _require_room(delay: Any, fragments: int, name: str, period: Any) -> None:
    """Refuses a period that is too short for its `fragments` or its `delay`."""
    arguments.require_order("fragments", fragments, name, period)
    if not any(map(arguments.is_traced, (delay, period))) and delay >= period:
        raise ValueError(
            f"delay={delay} is not below {name}={period}, so a fragment would be sent again before "
            f"it has arrived. Lower delay, raise {name}, or pass eager=True."
        )


def _make_rules(weighted: Any, factor: Any, heal: Any) -> Rules:
    if factor is not None:
        expected = "a factor above 1, such as 3, or None"
        factor = arguments.parse_number(
            "reject_outliers", factor, lambda x: 1 < x < math.inf, expected
        )
    return Rules(
        arguments.parse_boolean("weighted", weighted), factor, arguments.parse_boolean("heal", heal)
    )


def _make_method(
    axis_name: Any,
    outer: Any,
    codec: Any,
    mix: Any,
    bits: Any,
    dtype: Any,
    rules: Rules,
    eager: Any,
) -> Method:
    mix = arguments.parse_number("mix", mix, lambda x: 0 <= x < 1, "a share of at least 0, below 1")
    dtype = arguments.parse_storage_dtype("anchor_dtype", dtype)
    if eager and dtype != "float32":
        raise ValueError(
            "With eager=True each replica would round a bf16 anchor in its own way, and they "
            "would drift apart. Remove anchor_dtype."
        )
    return Method(
        arguments.parse_axes("axis_name", axis_name),
        None if outer is None else check_transformation("outer", outer),
        parse_codec(codec),
        mix if arguments.is_traced(mix) or mix else None,
        None if bits is None else Compaction(parse_bits("state_bits", bits)),
        dtype,
        rules,
        bool(eager),
    )


def _wrap_in_sync(
    inner: Any,
    when: When,
    warmup_steps: Any,
    timetable: Timetable,
    mask: Any,
    pattern: Any,
    sync_state: Any,
    method: Method,
) -> optax.GradientTransformationExtraArgs:
    pattern = arguments.parse_choice("fragment_pattern", pattern, ("contiguous", "strided"))
    sync = Sync(
        when=when,
        warmup_steps=arguments.parse_integer("warmup_steps", warmup_steps, minimum=0),
        timetable=timetable,
        mask=True if mask is None else masks.parse("mask", mask),
        is_strided=pattern == "strided" and timetable.fragments > 1,
        sync_state=parse_periods(sync_state),
        method=method,
    )
    return wrap(inner, sync)
