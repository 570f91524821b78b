"""Clipping by a global norm that is right for any finite gradient, and for a split model."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, dtypes, norms
from ampgrad._base.arguments import AxisName, Scalar
from ampgrad._base.trees import Tree
from ampgrad._parts import checks


def clip_by_global_norm(
    max_norm: Scalar, *, model_axis_name: AxisName | None = None
) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, with a norm that cannot overflow and that covers all shards.

    Optax's norm is inf from about 2e19 on, or from 256 for fp16 gradients, and it then returns
    zeros. The two have the same state, so one can replace the other in a running experiment.

    Args:
        max_norm: The largest norm that passes unchanged.
        model_axis_name: The axis or axes over which the model is split by hand. By default, those
            of the loss scale around it. Under `jax.shard_map`, a leaf that is not split counts
            once. Under `pmap`, `vmap` or `check_vma=False`, every leaf counts as split.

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
    max_norm = arguments.number("max_norm", max_norm, lambda x: x >= 0, "a norm of at least 0")
    given = arguments.axis_names("model_axis_name", model_axis_name, optional=True)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        with jax.named_scope(checks.SAFE_SCOPE):
            return _clipped(updates, max_norm, _model_axes(given)), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def _model_axes(given: axes.Axes) -> axes.Axes:
    if (together := axes.SKIP_TOGETHER.value) is None:
        return given
    if not set(given) <= set(together):
        raise ValueError(
            f"clip_by_global_norm has model_axis_name={given!r}, but the loss scale around it "
            "would let those shards skip apart, and one would wait for the other's norm. Give "
            "the loss scale, or mixed_precision, the same model_axis_name."
        )
    return given or together


def _clipped(grads: Tree, max_norm: Any, model_axes: axes.Axes) -> Tree:
    square, shrink, fits = norms.square(grads, model_axes)
    limit = jnp.asarray(max_norm, square.dtype)
    passes = jnp.sqrt(square) <= limit * shrink
    # The root of 0 has no derivative, so it must not be taken even where it is not used.
    norm = jnp.sqrt(jnp.where(passes, 1, square))
    shrink, factor = jnp.where(passes, 1, shrink), jnp.where(passes, 1, limit / norm)

    def clipped(grad: Any) -> Any:
        if not dtypes.is_inexact(grad):
            return grad
        wide = dtypes.widened(jnp.asarray(grad))
        # The selection keeps XLA from joining two factors whose product would flush to zero.
        wide = jnp.where(fits, wide, wide * shrink.astype(wide.dtype))
        return (wide * factor.astype(wide.dtype)).astype(dtypes.dtype_of(grad))

    return jax.tree.map(clipped, grads)


def zclip() -> None:
    raise NotImplementedError
