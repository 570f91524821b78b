"""Clipping by a global norm that is right for any finite gradient, and for a split model."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, dtypes, finite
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
    # Shrunk by this, the largest values of the widest dtype still have a finite sum of squares.
    floats = filter(dtypes.is_inexact, jax.tree.leaves(grads))
    exponent = max([128, *(jnp.finfo(dtypes.dtype_of(x)).maxexp for x in floats)])
    shrinking = 2.0 ** -(exponent // 2 + 22)
    square, shrunk_square = _squares(grads, shrinking, model_axes)
    fits = finite.each(square)
    shrink = jnp.where(fits, 1, jnp.asarray(shrinking, square.dtype))
    square = jnp.where(fits, square, shrunk_square)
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


def _squares(grads: Tree, shrinking: float, model_axes: axes.Axes) -> jax.Array:
    """The squared norm of `grads`, and of the shrunk `grads`, from one pass over them."""
    tracked = axes.tracked(model_axes)
    groups: dict[axes.Axes, list[jax.Array]] = collections.defaultdict(list)
    for grad in filter(dtypes.is_inexact, jax.tree.leaves(grads)):
        whole_along = tracked - axes.varying(grad)
        split_over = tuple(axis for axis in model_axes if axis not in whole_along)
        groups[split_over] += dtypes.real_parts(dtypes.widened(jnp.asarray(grad)))

    def total(parts: list[jax.Array], split_over: axes.Axes) -> jax.Array:
        plain = dtypes.stacked([jnp.square(x).sum() for x in parts])
        # The maximum keeps XLA from squaring a scalar before it is shrunk.
        shrunk = [jnp.maximum(jnp.abs(x) * shrinking, 0) for x in parts]
        shrunk = dtypes.stacked([jnp.square(x).sum() for x in shrunk])
        own = jnp.stack([plain.sum(), shrunk.sum()])
        return axes.total(own, split_over) if split_over else own

    totals = [total(parts, split_over) for split_over, parts in groups.items()]
    return dtypes.stacked(totals).sum(0) if totals else jnp.zeros(2, jnp.float32)
