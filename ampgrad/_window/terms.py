"""The arithmetic of one term of a gradient, summed over a group and added to a running total.

The `sum_` functions and `scatter_into` take operands that have a leading axis for the group.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes
from ampgrad._jaxpr import eight_bits
from ampgrad._jaxpr.ops import Op
from ampgrad._sharding.layout import choose_out_sharding, find_hidden_axes
from ampgrad._window.widening import scatter_add


def add(total: Any, term: Any) -> Any:
    """Returns `total + term` in at least fp32. A `total` of `None` is zero."""
    return term if total is None else dtypes.widen(total) + dtypes.widen(term)


def make_zeros(aval: Any, varying: frozenset[Any] = frozenset()) -> jax.Array:
    """Returns zeros of the type `aval`, which also vary over the mesh axes in `varying`."""
    array = jnp.zeros(aval.shape, aval.dtype, out_sharding=choose_out_sharding(aval))
    return axes.vary(array, aval.mat.varying | varying)


def mask(x: Any, weight: Any) -> Any:
    """Returns `x`, or zeros if `weight` is 0. It selects, since such a micro-batch may hold NaN."""
    return jnp.where(_match_mesh(x, weight) != 0, x, jnp.zeros((), x.dtype))


def weigh(x: Any, weight: Any) -> Any:
    """Returns `x * weight` in at least fp32, and zeros if `weight` is 0."""
    x = dtypes.widen(x)
    return mask(x * _match_mesh(x, weight).astype(x.dtype), weight)


def sum_values(x: Any, summed: tuple[int, ...] = ()) -> Any:
    """Sums `x` in at least fp32, over the group and over one micro-batch's axes in `summed`."""
    x = dtypes.widen(x)
    return x.sum((0, *_shift(summed)), x.dtype)


def sum_products(op: Op, lhs: Any, rhs: Any, *, aval: Any, is_swapped: bool) -> Any:
    """Sums a matmul over the group, as one matmul that contracts the group's axis too.

    The result has the type `aval`. With `is_swapped` the operands trade places, which transposes
    it.
    """
    (contracted, batch), is_alone = op.params["dimension_numbers"], len(lhs) == 1
    if is_alone:  # The compiler would copy an operand to be rid of that axis.
        lhs, rhs = lhs.squeeze(0), rhs.squeeze(0)
    else:
        contracted, batch = [(0, *_shift(x)) for x in contracted], [*map(_shift, batch)]
    sides, precision = slice(None, None, -1 if is_swapped else 1), op.params["precision"]
    precision = precision[sides] if isinstance(precision, tuple) else precision

    def multiply(lhs: Any, rhs: Any, dtype: Any = aval.dtype) -> Any:
        numbers: Any = contracted[sides], batch[sides]
        lhs, rhs = [lhs, rhs][sides]
        return lax.dot_general(
            lhs, rhs, numbers, precision, dtype, out_sharding=choose_out_sharding(aval)
        )

    def multiply_on_cpu(lhs: Any, rhs: Any) -> Any:
        """Casts the operands or the result, since the CPU lacks some matmuls from bf16 to fp32.

        One micro-batch's product is rounded, as in the plain loop, which takes less memory.
        """
        if is_alone:
            return multiply(lhs, rhs, lhs.dtype).astype(aval.dtype)
        return multiply(dtypes.widen(lhs), dtypes.widen(rhs))

    if op.primitive is eight_bits.dot_p:
        return eight_bits.redirect(multiply, (lhs, rhs), op.params["format"], op.params["roles"])
    if lhs.dtype == rhs.dtype == jnp.bfloat16 != aval.dtype:
        return lax.platform_dependent(lhs, rhs, cpu=multiply_on_cpu, default=multiply)
    return multiply(lhs, rhs)


def sum_convolutions(op: Op, lhs: Any, rhs: Any) -> Any:
    """Sums the gradient of a convolution's kernel over the group, as one convolution.

    That gradient contracts the rows as its input features, so the group's axis joins those.
    """
    numbers = op.params["dimension_numbers"]

    def join(x: Any, axis: int) -> Any:
        return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

    return op.bind([join(lhs, numbers.lhs_spec[1]), join(rhs, numbers.rhs_spec[1])])[0]


def scatter_into(op: Op, total: Any, indices: Any, updates: Any) -> Any:
    """Adds the `updates` of the whole group into `total`, in one scatter and at least fp32."""
    numbers = op.params["dimension_numbers"]
    numbers = numbers._replace(
        update_window_dims=_shift(numbers.update_window_dims),
        scatter_indices_batching_dims=_shift(numbers.scatter_indices_batching_dims),
    )
    mesh = jax.typeof(updates).sharding.mesh
    if find_hidden_axes(mesh) and updates.size <= total.size:
        # To gather the rows sends less than to add up a whole table from each device.
        free = (
            jax.P.UNCONSTRAINED if x in numbers.update_window_dims else None
            for x in range(updates.ndim)
        )
        shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P(*free))
        indices, updates = lax.with_sharding_constraint((indices, updates), shardings)
    arrays = dtypes.widen(total), indices, dtypes.widen(updates)
    promises = {"unique_indices": False, "indices_are_sorted": False}
    return scatter_add(op, arrays, dimension_numbers=numbers, **promises)[0]


def match_context(scale: jax.Array) -> jax.Array:
    """Returns `scale`, typed with the mesh of the `shard_map` that is being traced, if any.

    A scale that a `shard_map` closes over is still typed with the mesh outside.
    """
    context, own = jax.sharding.get_abstract_mesh(), jax.typeof(scale).sharding.mesh
    if context.manual_axes and own.explicit_axes and own != context:
        return jax.reshard(scale, jax.NamedSharding(context, jax.P()))
    return scale


def _shift(positions: Any) -> tuple[int, ...]:
    """Returns the numbers of these axes once the group's axis stands before them."""
    return tuple(int(axis) + 1 for axis in positions)


def _match_mesh(x: Any, weight: Any) -> Any:
    """Returns `weight` on the mesh of `x`.

    They can differ, since JAX leaves some ops of an Explicit mesh to the compiler, on Auto axes.
    """
    mesh, own = (jax.typeof(array).sharding.mesh for array in (x, weight))
    is_apart = not (mesh.empty or own.empty or mesh == own)
    return jax.reshard(weight, jax.NamedSharding(mesh, jax.P())) if is_apart else weight
