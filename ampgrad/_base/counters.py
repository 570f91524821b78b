"""Step counters, and lengths measured in steps."""

from typing import Any

import jax
import jax.numpy as jnp

LARGEST_COUNT = 2**31 - 1


def make_zero() -> jax.Array:
    """Returns a counter at 0 in a new buffer, since one buffer in two fields cannot be donated."""
    return jnp.zeros((), jnp.int32)


def increment(counter: jax.Array, when: Any = True) -> jax.Array:
    """Adds 1 to `counter` where `when` holds. It stops at the largest int32."""
    return jnp.where(when & (counter < LARGEST_COUNT), counter + 1, counter)


def round_up(length: Any) -> jax.Array:
    """Rounds a length up to an int32 of at least 1."""
    length = jnp.asarray(length)
    if length.shape != ():
        raise ValueError(f"A schedule returned shape {length.shape}. Make it return one number.")
    if jnp.issubdtype(length.dtype, jnp.floating):
        # 4.0000005 is 4 with a rounding error, not 5. Casting NaN or inf is undefined.
        length = length.astype(jnp.float32)
        nearest = jnp.round(length)
        length = jnp.where(jnp.abs(length - nearest) <= 1e-6 * nearest, nearest, jnp.ceil(length))
        length = jnp.where(jnp.isnan(length), 1, jnp.clip(length, 1, 2.0**30))
    return jnp.maximum(length.astype(jnp.int32), 1)


def read_length(length: Any, completed: jax.Array) -> jax.Array:
    """Returns a window length or period, which may be a schedule of the `completed` count."""
    return round_up(length(completed) if callable(length) else length)
