"""Clipping by a global norm that is right for any finite gradient, and for a split model."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, counters, dtypes, finite, norms
from ampgrad._base.arguments import AxisName, Scalar
from ampgrad._base.trees import Tree


class ZClipState(NamedTuple):
    measured_steps: jax.Array  # Those that entered the mean and deviation.
    clipped_steps: jax.Array
    norm_mean: jax.Array
    norm_deviation: jax.Array  # Not the variance, which would overflow long before the norm.


def clip_by_global_norm(
    max_norm: Scalar, *, model_axis_name: AxisName | None = None
) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, with a norm that cannot overflow and that covers all shards.

    Optax's norm is inf from about 2e19 on, or from 256 for fp16 gradients, and it then returns
    zeros. The two have the same state, so one can replace the other in a running experiment.

    Args:
        max_norm: The largest norm that passes unchanged.
        model_axis_name: The axis or axes over which the model is split by hand. By default, those
            of the loss scale around it. A leaf that is not split counts once. Under `pmap`, `vmap`
            or `check_vma=False`, that is one whose gradient has the same bits on all shards.

    Returns:
        An Optax transformation.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> clip = ampgrad.clip_by_global_norm(5.0)
        >>> grads = jnp.array([3e30, 4e30])
        >>> clipped, _ = clip.update(grads, clip.init(grads))
        >>> [round(x, 3) for x in clipped.tolist()]
        [3.0, 4.0]
    """
    max_norm = arguments.parse_number(
        "max_norm", max_norm, lambda x: x >= 0, "a norm of at least 0"
    )
    given = arguments.parse_axes("model_axis_name", model_axis_name, optional=True)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        measured = norms.measure_square(updates, _choose_model_axes(given))
        limit = jnp.asarray(max_norm, measured.square.dtype)
        passes = jnp.sqrt(measured.square) <= limit * measured.shrink
        return _clip(updates, measured, limit, passes), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def zclip(
    *,
    threshold: Scalar = 2.5,
    decay: Scalar = 0.97,
    warmup_steps: int = 25,
    model_axis_name: AxisName | None = None,
) -> optax.GradientTransformation:
    """Clips a gradient whose global norm is far above the recent ones, with no limit to tune.

    It keeps a moving mean and standard deviation of the norm. A norm that lies `z` deviations above
    the mean, with `z > threshold`, is clipped to `mean + threshold**2 / z * deviation`, so a larger
    spike is cut harder. Chain it before the optimizer and inside the wrappers, where it sees each
    window's unscaled gradient once. `optax.tree.get(opt_state, "clipped_steps")` counts the clips.

    The statistics take in the clipped norm, so a large jump that lasts stays clipped to about the
    old mean. A gradient that is all zero, or not finite, passes unchanged and does not count.
    Nothing is clipped during the warm-up: chain `clip_by_global_norm(1.0)` after it for the fixed
    cap of the authors' code. Under local SGD, each replica keeps its own statistics.

    Args:
        threshold: How many deviations above the mean a norm may lie.
        decay: The share of the statistics that each step keeps.
        warmup_steps: How many steps give the first mean and deviation.
        model_axis_name: As for `clip_by_global_norm`.

    Returns:
        An Optax transformation.

    References:
        Kumar et al., "ZClip: Adaptive Spike Mitigation for LLM Pre-Training", 2025,
        arXiv:2504.02507.

    Examples:
        >>> import ampgrad
        >>> clip = ampgrad.zclip(warmup_steps=2)
        >>> state = clip.init(0.0)
        >>> for grad in 1.0, 3.0, 52.0:
        ...     clipped, state = clip.update(grad, state)
        ...     print(f"{clipped:.3f}")
        1.000
        3.000
        2.125
    """
    threshold = arguments.parse_number(
        "threshold", threshold, lambda x: 0 < x < math.inf, "a positive number of deviations"
    )
    decay = arguments.parse_number("decay", decay, lambda x: 0 < x < 1, "a number between 0 and 1")
    warmup_steps = arguments.parse_integer("warmup_steps", warmup_steps, minimum=2)
    given = arguments.parse_axes("model_axis_name", model_axis_name, optional=True)

    def init(params: Tree) -> ZClipState:
        zeros = (jnp.zeros((), jnp.float32) for _ in range(2))
        return ZClipState(counters.make_zero(), counters.make_zero(), *zeros)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, ZClipState]:
        measured = norms.measure_square(updates, _choose_model_axes(given))
        is_usable = finite.is_finite(measured.square) & (measured.square > 0)
        root = jnp.sqrt(jnp.where(is_usable, measured.square, 1))
        norm = (root / measured.shrink).astype(jnp.float32)

        is_warm = state.measured_steps >= warmup_steps
        margin, excess = threshold * state.norm_deviation, norm - state.norm_mean
        is_spike = is_usable & is_warm & (excess > margin)
        # This form holds for a deviation of 0, and for a norm beyond fp32.
        limit = state.norm_mean + margin * (margin / jnp.where(is_spike, excess, margin + 1))
        norm = jnp.where(is_spike, limit, norm)

        state = _record_norm(state, norm, is_usable & finite.is_finite(norm), is_warm, decay)
        state = state._replace(clipped_steps=counters.increment(state.clipped_steps, is_spike))
        return _clip(updates, measured, limit.astype(root.dtype), ~is_spike), state

    return optax.GradientTransformation(init, update)


def _record_norm(
    state: ZClipState, norm: jax.Array, counts: jax.Array, is_warm: jax.Array, decay: Any
) -> ZClipState:
    """Takes `norm` into the state's mean and deviation, if it `counts`.

    They are plain ones during the warm-up, by Welford's rule, and then moving ones.
    """
    rate = jnp.where(is_warm, 1 - decay, 1 / (state.measured_steps.astype(jnp.float32) + 1))
    gap = jnp.where(counts, norm, state.norm_mean) - state.norm_mean
    weight = rate * (1 - rate) * jnp.where(is_warm, 1 - rate, 1)
    deviation = _compute_hypot(jnp.sqrt(1 - rate) * state.norm_deviation, jnp.sqrt(weight) * gap)
    return state._replace(
        measured_steps=counters.increment(state.measured_steps, counts),
        norm_mean=state.norm_mean + rate * gap,
        norm_deviation=jnp.where(counts, deviation, state.norm_deviation),
    )


def _compute_hypot(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns `jnp.hypot`, but with a derivative at the origin, where every run starts."""
    is_origin = (x == 0) & (y == 0)
    return jnp.where(is_origin, 0, jnp.hypot(jnp.where(is_origin, 1, x), y))


def _choose_model_axes(given: axes.Axes) -> axes.Axes:
    """Returns the `given` axes, or else those of the loss scale around, which must cover them."""
    if (together := axes.SKIP_TOGETHER.value) is None:
        return given
    if not set(given) <= set(together):
        raise ValueError(
            f"The clip has model_axis_name={given!r}, but the loss scale around it would let those "
            "shards skip apart, and one would wait for the other's norm. Give the loss scale, or "
            "mixed_precision, the same model_axis_name."
        )
    return given or together


def _clip(grads: Tree, measured: norms.Square, limit: jax.Array, passes: jax.Array) -> Tree:
    """Returns `grads`, scaled to the norm `limit` unless it `passes`."""
    square, shrink, fits = measured
    # The root of 0 has no derivative, so it must not be taken even where it is not used.
    norm = jnp.sqrt(jnp.where(passes, 1, square))
    shrink, factor = jnp.where(passes, 1, shrink), jnp.where(passes, 1, limit / norm)

    def clip_leaf(grad: Any) -> Any:
        if not dtypes.is_inexact(grad):
            return grad
        wide = dtypes.widen(jnp.asarray(grad))
        # The selection keeps XLA from joining two factors whose product would flush to zero.
        wide = jnp.where(fits, wide, wide * shrink.astype(wide.dtype))
        return (wide * factor.astype(wide.dtype)).astype(dtypes.get_dtype(grad))

    return jax.tree.map(clip_leaf, grads)
