"""How far the replicas are from each other."""

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, dtypes, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.trees import Tree
from ampgrad._comm import collectives
from ampgrad._fp8 import drop_statistics

_HUGE = 1e15  # A mask's constant, whose square would hide all else.


def replica_drift(
    params: optax.Params, axis_name: AxisName | None = None, *, per_leaf: bool = False
) -> optax.ArrayTree:
    """Returns the replicas' RMS distance from their mean, as a share of the mean's norm.

    It is 0 after a plain sync and grows until the next. It costs two all-reduces of the params, so
    call it now and then.

    Args:
        params: With a leading replica axis; for NNX, `nnx.state(model, nnx.Param)`. Pass
            `master_params` to see differences below 16-bit rounding.
        axis_name: Inside a mapped step, where `params` has no replica axis: the replicas' axis.
        per_leaf: Whether to return a tree of shares in place of one for the whole model.

    Returns:
        A scalar array, or with `per_leaf` a tree like `params` that has one for each floating leaf.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> print(ampgrad.replica_drift({"w": jnp.array([[3.0], [5.0]])}))
        0.25
    """
    names = arguments.parse_axes("axis_name", axis_name, optional=True)
    per_leaf = arguments.parse_boolean("per_leaf", per_leaf)
    own = jax.tree.map(
        lambda x: jnp.asarray(dtypes.widen(x)) if dtypes.is_inexact(x) else None,
        drop_statistics(params),
    )
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(own)}
    if not names and (len(sizes) != 1 or sizes == {()}):
        raise ValueError(
            "params has no common leading replica axis. Pass what replicate or per_replica "
            "returned, or inside a step, the axis_name."
        )

    def average(tree: Tree) -> Tree:
        if not names:
            return jax.tree.map(lambda x: x.mean(0), tree)
        return jax.tree.map(
            lambda x: x / axes.get_size(names), collectives.sum_over_replicas(tree, names)
        )

    def sum_squares(x: jax.Array, first_axis: int) -> jax.Array:
        return jnp.square(jnp.abs(x)).sum(range(first_axis, x.ndim))

    def subtract(x: jax.Array, other: jax.Array) -> jax.Array:
        other = other if names else other[None]
        return jnp.where(x == other, 0, x - other)  # A constant may be infinite.

    # From the first replica, so that replicas which agree are exactly 0 from their mean.
    if names:
        first = collectives.sum_over_replicas(
            trees.zero_unless(jax.lax.axis_index(names) == 0, own), names
        )
    else:
        first = jax.tree.map(lambda x: jnp.where(_is_first(x), x, 0).sum(0), own)
    offsets = jax.tree.map(subtract, own, first)
    shift = average(offsets)
    distances = jax.tree.map(subtract, offsets, shift)
    spread = average(jax.tree.map(lambda x: sum_squares(x, 0 if names else 1), distances))
    centre = jax.tree.map(jnp.add, first, shift)
    size = jax.tree.map(lambda x: sum_squares(jnp.where(abs(x) > _HUGE, 0, x), 0), centre)
    if not per_leaf:
        spread, size = sum(jax.tree.leaves(spread)), sum(jax.tree.leaves(size))
    return jax.tree.map(lambda a, b: jnp.where(a == 0, 0, jnp.sqrt(a / b)), spread, size)


def _is_first(rows: jax.Array) -> jax.Array:
    """Whether each row is the first, as a mask.

    JAX does not index an axis that is sharded over an Explicit one.
    """
    return jnp.expand_dims(jnp.arange(len(rows)) == 0, range(1, rows.ndim))
