"""The arithmetic of one term of a gradient, summed over a group and added to a running total.

Each function takes the term's step and its operands, which have a leading axis for the group.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes
from ampgrad._jaxpr.steps import Step
from ampgrad._sharding.layout import explicit_sharding, hidden_axes
from ampgrad._window.widening import scatter_add


def add(total: Any, term: Any) -> Any:
    return term if total is None else dtypes.widened(total) + dtypes.widened(term)


def zeros(aval: Any, varying: frozenset[Any] = frozenset()) -> jax.Array:
    array = jnp.zeros(aval.shape, aval.dtype, out_sharding=explicit_sharding(aval))
    return axes.vary(array, aval.mat.varying | varying)


def mask(x: Any, weight: Any) -> Any:
    """Selects rather than multiplies, since a micro-batch of weight 0 may hold NaN."""
    return jnp.where(_beside(x, weight) != 0, x, jnp.zeros((), x.dtype))


def weigh(x: Any, weight: Any) -> Any:
    """In at least fp32."""
    x = dtypes.widened(x)
    return mask(x * _beside(x, weight).astype(x.dtype), weight)


def sum_values(x: Any, summed: tuple[int, ...] = ()) -> Any:
    x = dtypes.widened(x)
    return x.sum((0, *_shifted(summed)), x.dtype)


def sum_products(step: Step, lhs: Any, rhs: Any, *, aval: Any, is_swapped: bool) -> Any:
    """One matmul of the type `aval`, in which the group's axis is contracted too."""
    (contracted, batch), is_alone = step.params["dimension_numbers"], len(lhs) == 1
    if is_alone:  # The compiler would copy an operand to be rid of that axis.
        lhs, rhs = lhs.squeeze(0), rhs.squeeze(0)
    else:
        contracted, batch = [(0, *_shifted(x)) for x in contracted], [*map(_shifted, batch)]
    sides, precision = slice(None, None, -1 if is_swapped else 1), step.params["precision"]
    precision = precision[sides] if isinstance(precision, tuple) else precision

    def multiply(lhs: Any, rhs: Any, dtype: Any = aval.dtype) -> Any:
        numbers: Any = contracted[sides], batch[sides]
        lhs, rhs = [lhs, rhs][sides]
        return lax.dot_general(
            lhs, rhs, numbers, precision, dtype, out_sharding=explicit_sharding(aval)
        )

    def on_cpu(lhs: Any, rhs: Any) -> Any:
        """For some shapes it has no matmul from bf16 to fp32, so one end is cast.

        One micro-batch's product is rounded, as in the plain loop, which takes less memory.
        """
        if is_alone:
            return multiply(lhs, rhs, lhs.dtype).astype(aval.dtype)
        return multiply(dtypes.widened(lhs), dtypes.widened(rhs))

    if lhs.dtype == rhs.dtype == jnp.bfloat16 != aval.dtype:
        return lax.platform_dependent(lhs, rhs, cpu=on_cpu, default=multiply)
    return multiply(lhs, rhs)


def sum_convolutions(step: Step, lhs: Any, rhs: Any) -> Any:
    """A kernel's gradient contracts the rows, as its input features. The group joins those."""
    numbers = step.params["dimension_numbers"]

    def join(x: Any, axis: int) -> Any:
        return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

    return step.bind([join(lhs, numbers.lhs_spec[1]), join(rhs, numbers.rhs_spec[1])])[0]


def scatter_into(step: Step, total: Any, indices: Any, updates: Any) -> Any:
    numbers = step.params["dimension_numbers"]
    numbers = numbers._replace(
        update_window_dims=_shifted(numbers.update_window_dims),
        scatter_indices_batching_dims=_shifted(numbers.scatter_indices_batching_dims),
    )
    mesh = jax.typeof(updates).sharding.mesh
    if hidden_axes(mesh) and updates.size <= total.size:
        # To gather the rows sends less than to add up a whole table from each device.
        free = (
            jax.P.UNCONSTRAINED if x in numbers.update_window_dims else None
            for x in range(updates.ndim)
        )
        shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P(*free))
        indices, updates = lax.with_sharding_constraint((indices, updates), shardings)
    arrays = dtypes.widened(total), indices, dtypes.widened(updates)
    promises = {"unique_indices": False, "indices_are_sorted": False}
    return scatter_add(step, arrays, dimension_numbers=numbers, **promises)[0]


def in_context(scale: jax.Array) -> jax.Array:
    """A scale that a `shard_map` closes over is still typed with the mesh outside."""
    context, own = jax.sharding.get_abstract_mesh(), jax.typeof(scale).sharding.mesh
    if context.manual_axes and own.explicit_axes and own != context:
        return jax.reshard(scale, jax.NamedSharding(context, jax.P()))
    return scale


def _shifted(positions: Any) -> tuple[int, ...]:
    return tuple(int(axis) + 1 for axis in positions)


def _beside(x: Any, weight: Any) -> Any:
    """JAX leaves some steps of an Explicit mesh to the compiler, on a mesh of Auto axes."""
    mesh, own = (jax.typeof(array).sharding.mesh for array in (x, weight))
    is_apart = not (mesh.empty or own.empty or mesh == own)
    return jax.reshard(weight, jax.NamedSharding(mesh, jax.P())) if is_apart else weight
