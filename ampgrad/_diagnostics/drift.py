"""How far the replicas are from each other."""

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, dtypes, finite
from ampgrad._base.arguments import AxisName
from ampgrad._base.trees import Tree
from ampgrad._comm import collectives
from ampgrad._leaves import without_statistics


def replica_drift(
    params: optax.Params, axis_name: AxisName | None = None, *, per_leaf: bool = False
) -> optax.ArrayTree:
    """Returns the replicas' RMS distance from their mean, as a share of the mean's norm.

    It is 0 after a plain sync and grows until the next. It costs one all-reduce of the params, as
    a sync does, so call it now and then.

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
    names = arguments.axis_names("axis_name", axis_name, optional=True)
    per_leaf = arguments.boolean("per_leaf", per_leaf)
    own = jax.tree.map(
        lambda x: jnp.asarray(dtypes.widened(x)) if dtypes.is_inexact(x) else None,
        without_statistics(params),
    )
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(own)}
    if not names and (len(sizes) != 1 or sizes == {()}):
        raise ValueError(
            "params has no common leading replica axis. Pass what replicate or per_replica "
            "returned, or inside a step, the axis_name."
        )

    def mean(tree: Tree) -> Tree:
        if not names:
            return jax.tree.map(lambda x: x.mean(0), tree)
        return jax.tree.map(lambda x: x / axes.size(names), collectives.total(tree, names))

    def squared_norm(x: jax.Array, first_axis: int) -> jax.Array:
        return jnp.square(jnp.abs(x)).sum(range(first_axis, x.ndim))

    centre = mean(own)

    def squared_distance(x: jax.Array, centre: jax.Array) -> jax.Array:
        centre = centre if names else centre[None]
        # A constant may be infinite.
        return squared_norm(jnp.where(x == centre, 0, x - centre), 0 if names else 1)

    spread = mean(jax.tree.map(squared_distance, own, centre))
    size = jax.tree.map(lambda x: squared_norm(finite.without_inf(x), 0), centre)
    if not per_leaf:
        spread, size = sum(jax.tree.leaves(spread)), sum(jax.tree.leaves(size))
    return jax.tree.map(lambda a, b: jnp.where(a == 0, 0, jnp.sqrt(a / b)), spread, size)
