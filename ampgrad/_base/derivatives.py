"""Derivatives for results that are computed by rounding or by bits, where JAX would give 0."""

from typing import Any

import jax

from ampgrad._base import trees


@jax.custom_jvp
def differentiate_as(value: jax.Array, exact: jax.Array) -> jax.Array:
    """Returns `value` with the derivative of `exact`, which is computed only if that is taken."""
    return value


@differentiate_as.defjvp
def _pass_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = differentiate_as(*primals)
    return value, trees.cast_like(tangents[1], value)


@jax.custom_jvp
def follow_both(master: jax.Array, param: jax.Array) -> jax.Array:
    """Returns `master`, whose derivative also takes up any of the param's that it lacks."""
    return master


@follow_both.defjvp
def _add_edit_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    of_master, of_param = tangents
    # Without the barrier, XLA may round only one of the two paths of a cotangent.
    edit = jax.lax.optimization_barrier(of_param - of_master.astype(of_param.dtype))
    master = follow_both(*primals)
    return master, trees.cast_like(of_master + edit.astype(of_master.dtype), master)
