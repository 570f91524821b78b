"""Accumulation, master weights, and `mixed_precision`, which is both and a loss scale."""

# ruff: noqa: B008 (NumPy scalars are immutable)

from collections.abc import Iterable
from typing import Any

import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ampgrad._base import arguments, masks
from ampgrad._base.arguments import AxisName, Scalar, Schedule, flatten_settings
from ampgrad._base.masks import Mask
from ampgrad._comm.codecs import Codec, parse_codec
from ampgrad._guards.loss_scale import check_scale, dynamic_loss_scale, static_loss_scale
from ampgrad._parts.masters import Masters
from ampgrad._parts.storage import STORAGES
from ampgrad._parts.window.reduction import Reduction
from ampgrad._parts.window.state import TRACKABLE, Window
from ampgrad._sharding.layout import Layout
from ampgrad._step.transformation import wrap


def mixed_precision(
    inner: optax.GradientTransformation,
    *,
    every: int | Schedule = 1,
    average: bool = True,
    axis_name: AxisName | None = None,
    mesh: Mesh | None = None,
    codec: Codec | str | None = None,
    model_axis_name: AxisName | None = None,
    storage: str = "float32",
    seed: int = 0,
    loss_scale: str | Scalar = "dynamic",
    check: str = "gradient",
    track_overflows: bool = False,
    track: str | Iterable[str] = (),
    trainable: Mask | None = None,
    hysteresis: int | None = None,
    accumulator_dtype: DTypeLike = "float32",
    shard_state: bool = False,
    **scale_settings: Scalar | None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient accumulation, master weights and a loss scale around `inner`.

    Take gradients with `ampgrad.value_and_grad`. An overflow drops its whole window.

    Args:
        inner: Any Optax transformation. Chain clipping inside it.
        every: Micro-batches per window, as for `accumulate`.
        average: If false, `inner` gets the window's sum, as for `accumulate`.
        axis_name: The data-parallel axis, as for `accumulate`.
        mesh: The mesh of that axis under plain `jit`, as for `accumulate`.
        codec: Compresses the gradients' reduction, as for `accumulate`.
        model_axis_name: The axes over which the model is split by hand, as for
            `dynamic_loss_scale`.
        storage: How masters are kept, as for `master_weights`.
        seed: Of the stochastic rounding, of masters and of sums.
        loss_scale: `"dynamic"`, or a number for a static scale. 1 suits bf16, and still skips
            non-finite steps.
        check: What makes a step be skipped, as for `dynamic_loss_scale`.
        track_overflows: Whether to count overflows by leaf, for `overflow_counts`.
        track: Numbers of each window to add to `metrics`, as for `accumulate`.
        trainable: Which params to train, as for `accumulate`.
        hysteresis: Overflows before the scale first falls, as for `dynamic_loss_scale`.
        accumulator_dtype: Of the window's sums, as for `accumulate`.
        shard_state: Whether each replica keeps only its share of the state, as for `accumulate`.
        **scale_settings: Passed to `dynamic_loss_scale`, such as `initial_scale`.

    Returns:
        The wrapped transformation. Its `update` needs `params`, and takes `weight`, `flush` and
        `value` as for `accumulate`.

    References:
        Micikevicius et al., "Mixed Precision Training", 2018, arXiv:1710.03740.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.mixed_precision(optax.sgd(0.25), every=2)
        >>> param = jnp.float16(1)
        >>> opt_state = tx.init(param)
        >>> for _ in range(2):
        ...     loss, grad = ampgrad.value_and_grad(lambda p: p * p / 2, opt_state)(param)
        ...     update, opt_state = tx.update(grad, opt_state, param)
        ...     param = optax.apply_updates(param, update)
        ...     print(param)
        1.0
        0.75
    """
    settings = flatten_settings(scale_settings, "scale_settings")
    arguments.require_known(settings, mixed_precision, passed_to=dynamic_loss_scale)
    settings |= {} if hysteresis is None else {"hysteresis": hysteresis}
    checks: Any = {
        "model_axis_name": model_axis_name,
        "check": check,
        "track_overflows": track_overflows,
    }
    if isinstance(loss_scale, str):
        if loss_scale != "dynamic":
            raise ValueError(f"loss_scale={loss_scale!r} is unknown. Pass 'dynamic' or a number.")
        scaled = dynamic_loss_scale(inner, **checks, **settings)
    else:
        if settings:
            raise TypeError(
                f"loss_scale={loss_scale!r} is static, so {', '.join(settings)} would have "
                "no effect. Remove that, or pass loss_scale='dynamic'."
            )
        scale = check_scale("loss_scale", loss_scale)
        scaled = static_loss_scale(inner, scale, **checks)
    return accumulate(
        master_weights(scaled, storage=storage, seed=seed),
        every,
        average=average,
        axis_name=axis_name,
        mesh=mesh,
        codec=codec,
        track=track,
        trainable=trainable,
        accumulator_dtype=accumulator_dtype,
        seed=seed,
        shard_state=shard_state,
    )


def accumulate(
    inner: optax.GradientTransformation,
    every: int | Schedule,
    *,
    average: bool = True,
    axis_name: AxisName | None = None,
    mesh: Mesh | None = None,
    codec: Codec | str | None = None,
    track: str | Iterable[str] = (),
    trainable: Mask | None = None,
    accumulator_dtype: DTypeLike = "float32",
    seed: int | np.integer = np.int32(0),
    shard_state: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Sums micro-batch gradients, in fp32 by default, and runs `inner` once per window.

    Other calls return zero updates. `update` takes three optional scalars:

    - `weight`, such as a token count, makes the window's gradient Σwg / Σw. Weight 0 ignores a
      micro-batch, even a NaN one, and a window with no weight changes nothing in `inner`.
    - `flush=True` closes the window with this call. It must be the same on all replicas. With
      `None` for the gradients, it closes the window without adding to it.
    - `value`, the loss, reaches `inner` as the window's weighted mean.

    A window with no weight keeps the last tracked loss and gradient norm. Under local SGD, each
    replica tracks its own numbers. A codec's error feedback stays in fp32.

    Args:
        inner: Any Optax transformation. Chain clipping inside it.
        every: Micro-batches per window, or a schedule of the number of completed windows.
        average: If false, `inner` gets Σwg.
        axis_name: The data-parallel axis or axes. The sums then also run over replicas, with one
            all-reduce per window. Do not `pmean` the gradients yourself.
        mesh: For plain `jit`, where no axis is bound: the mesh that has `axis_name`. `update` then
            takes one gradient for each of its R entries, stacked as `[R, ...]`, and likewise
            `weight` and `value`. Params and updates have no such axis.
        codec: Compresses the reduction: `"bf16"`, `quantize(bits)` or a `Codec`.
        track: Any of `"value"`, `"weight"`, `"grad_norm"`, `"update_norm"` and `"noise_scale"`.
            Each becomes a key of `metrics`, and describes the last closed window over all its
            micro-batches, replicas and shards. `"value"` needs `value=loss` in every call.
            `"grad_norm"` is unscaled and unclipped. `"update_norm"` is that of `inner`'s updates,
            and 0 if they were skipped. `"noise_scale"` estimates the batch size past which a larger
            window helps little, in units of `weight` or else in micro-batches, smoothed over about
            100 windows. It needs more than one micro-batch or replica in a window.
        trainable: Which params to train: a tree of booleans, a prefix of one, or a function of the
            params that makes one. The others get no sum, master, check or sync, `inner` does not
            see them, and their gradients may be `None`. `update` then needs `params`.
        accumulator_dtype: `jnp.bfloat16` halves the memory of the sums. Each addition is rounded up
            or down at random, so a long window stays unbiased. Replicas are still summed in fp32.
            With `every=1` there are no sums.
        seed: Of that rounding.
        shard_state: Whether each of the R replicas along a bound `axis_name` keeps and steps only
            1/R of the state inside the window (ZeRO-1). The gradients are then scattered, and the
            new params gathered, once per window. `update` needs `params`. Pass the state through
            `replicate`, or call `init` where the axis is bound. Under plain `jit`, use
            `state_shardings` instead.

    Returns:
        The wrapped transformation.

    References:
        McCandlish et al., "An Empirical Model of Large-Batch Training", 2018, arXiv:1812.06162,
        for the noise scale.

    Examples:
        >>> import ampgrad, optax
        >>> tx = ampgrad.accumulate(optax.sgd(1.0), every=2)
        >>> _, opt_state = tx.update(1.0, tx.init(0.0), weight=1)
        >>> update, opt_state = tx.update(3.0, opt_state, weight=9)
        >>> print(update)
        -2.8
    """
    stack = None if mesh is None else Layout.parse(mesh, axis_name)
    bound = () if stack else arguments.parse_axes("axis_name", axis_name, optional=True)
    reduction = Reduction(bound, stack, parse_codec(codec))
    if reduction.codec and not reduction.has_replicas:
        raise ValueError("`codec` compresses the reduction over replicas. Pass axis_name too.")
    every = arguments.parse_length("every", every)
    average = arguments.parse_boolean("average", average)
    trainable = None if trainable is None else masks.parse("trainable", trainable)
    if (shard_state := arguments.parse_boolean("shard_state", shard_state)) and not bound:
        raise ValueError(
            "shard_state=True splits the state over a bound axis. Pass axis_name, without mesh. "
            "Under plain jit, place the state with ampgrad.state_shardings instead."
        )
    dtype = arguments.parse_storage_dtype("accumulator_dtype", accumulator_dtype)
    lean = dtype, arguments.parse_integer("seed", seed, minimum=0), shard_state
    return wrap(inner, Window(every, average, reduction, _parse_track(track), trainable, *lean))


def master_weights(
    inner: optax.GradientTransformation, *, storage: str = "float32", seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Trains an fp32 copy of each 16-bit param, so that small updates are not rounded away.

    `inner` sees the copies. The updates are fp32, and `optax.apply_updates` takes each param to its
    rounded master, which saturates rather than becoming inf. `update` needs `params`. A param that
    you change yourself, by loading weights for example, overrides its master; with
    the remainders and `"kahan"`, to within half an ulp.

    An ulp is the gap between neighbouring values of a dtype. `"remainder"` rounds ties away from
    zero, so its params can differ from the default's by one. `"kahan"` and `"remainder8"` round
    small steps without bias, and `"stochastic"` adds noise of up to an ulp to each step. These lean
    forms keep a master within its param's range, and round alike under any sharding and after a
    resume.

    Args:
        inner: Any Optax transformation.
        storage: How masters are kept. `"float32"` takes 4 bytes per 16-bit param. `"remainder"`,
            for bf16, gives the same masters in 2, and `"remainder8"` their first 24 bits in 1.
            `"kahan"` keeps twice the param's precision in 2. `"stochastic"` keeps nothing, and
            rounds each step at random, without bias.
        seed: Of the stochastic rounding. All replicas round with the same bits.

    Returns:
        The wrapped transformation.

    References:
        Micikevicius et al., "Mixed Precision Training", 2018, arXiv:1710.03740.

        Zamirai et al., "Revisiting BFloat16 Training", 2020, arXiv:2010.06192, for Kahan
        summation and stochastic rounding.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.master_weights(optax.sgd(1.0))
        >>> param = jnp.bfloat16(1)
        >>> update, opt_state = tx.update(0.001, tx.init(param), param)
        >>> param = optax.apply_updates(param, update)
        >>> print(param, ampgrad.master_params(opt_state, param))
        1 0.999
    """
    storage = arguments.parse_choice("storage", storage, tuple(STORAGES))
    return wrap(inner, Masters(storage, arguments.parse_integer("seed", seed, minimum=0)))


def _parse_track(track: Any) -> tuple[str, ...]:
    names = track if isinstance(track, Iterable) and not isinstance(track, str) else [track]
    return tuple(sorted({arguments.parse_choice("track", name, TRACKABLE) for name in names}))
