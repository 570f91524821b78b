"""Derivatives for results that are computed by rounding or by bits, where JAX would give 0."""

from typing import Any

import jax

from ampgrad._base import trees


@jax.custom_jvp
def differentiated_as(value: jax.Array, exact: jax.Array) -> jax.Array:
    """Returns `value` with the derivative of `exact`, which is computed only if that is taken."""
    return value


@differentiated_as.defjvp
def _pass_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = differentiated_as(*primals)
    return value, trees.typed_like(tangents[1], value)


@jax.custom_jvp
def following_both(master: jax.Array, param: jax.Array) -> jax.Array:
    """Returns `master`, whose derivative also takes up any of the param's that it lacks."""
    return master


@following_both.defjvp
def _add_edit_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    of_master, of_param = tangents
    # Without the barrier, XLA may round only one of the two paths of a cotangent.
    edit = jax.lax.optimization_barrier(of_param - of_master.astype(of_param.dtype))
    master = following_both(*primals)
    return master, trees.typed_like(of_master + edit.astype(of_master.dtype), master)
