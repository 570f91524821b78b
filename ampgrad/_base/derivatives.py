"""Derivatives for results that are computed by rounding or by bits, where JAX would give 0."""

from typing import Any

import jax

from ampgrad._base import trees


@jax.custom_jvp
def differentiated_as(value: jax.Array, exact: jax.Array) -> jax.Array:
    """`value`, with the derivative of `exact`, which the compiler otherwise drops."""
    return value


@differentiated_as.defjvp
def _straight_through(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = differentiated_as(*primals)
    return value, trees.typed_like(tangents[1], value)
