"""Widening to fp32, and rounding back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def get_dtype(leaf: Any) -> Any:
    """Returns the dtype of an array or number, and `None` for any other leaf."""
    if isinstance(leaf, int | float | complex):
        return jnp.result_type(leaf)
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return leaf.dtype
    return None


def is_of(leaf: Any, category: Any) -> bool:
    """Whether `leaf` is an array or number of a dtype in `category`, such as `jnp.floating`."""
    dtype = get_dtype(leaf)
    return dtype is not None and jnp.issubdtype(dtype, category)


def is_inexact(leaf: Any) -> bool:
    return is_of(leaf, jnp.inexact)


def is_key(leaf: Any) -> bool:
    return is_of(leaf, jax.dtypes.prng_key)


def is_narrow(leaf: Any) -> bool:
    """Whether `leaf` is a float of fewer than 32 bits."""
    return is_of(leaf, jnp.floating) and get_dtype(leaf).itemsize < 4


def is_single(leaf: Any) -> bool:
    """Whether `leaf` is fp32, or is once it is widened."""
    return is_narrow(leaf) or get_dtype(leaf) == jnp.float32


def widen(leaf: Any) -> Any:
    """Casts a float of fewer than 32 bits to fp32, and returns any other leaf as it is."""
    return jnp.asarray(leaf).astype(jnp.float32) if is_narrow(leaf) else leaf


def is_inf(x: Any) -> jax.Array:
    """Whether each value is infinite.

    `jnp.isinf` compares with an inf, which stops a clean run under `jax.debug_infs`.
    """
    x = jnp.asarray(x)
    return jnp.abs(x) > jnp.finfo(x.dtype).max


def keep_inf(old: Any, new: jax.Array) -> jax.Array:
    """Returns `new`, with the values of `old` wherever those are infinite."""
    return jnp.where(is_inf(old), old, new)


def split_complex(x: jax.Array) -> list[jax.Array]:
    """Returns the real and imaginary parts of `x`, or `x` alone if it is real."""
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def stack(floats: list[jax.Array]) -> jax.Array:
    """Stacks `floats` in the widest dtype among them, even where JAX is told not to promote."""
    if not floats:
        return jnp.zeros(0, jnp.float32)
    widest = max((x.dtype for x in floats), key=lambda dtype: dtype.itemsize)
    return jnp.stack([x.astype(widest) for x in floats])


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    """Clips `x` to the finite range of `dtype`."""
    return jnp.clip(x, float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max))


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """Returns the nearest finite value of the narrow `dtype`, still in fp32.

    XLA may delete a cast down and up again as "excess precision". It keeps `reduce_precision`,
    which however flushes the narrow type's subnormals, so those are rounded by hand.
    """
    info, x = jnp.finfo(dtype), saturate(x, dtype)
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if info.nexp == 8:
        return normal
    spacing = float(info.smallest_subnormal)
    fixed = lax.stop_gradient(x)  # `round` has derivative 0, and the difference restores it.
    subnormal = jnp.round(fixed * (1 / spacing)) * spacing - (fixed - x)
    return jnp.where(jnp.abs(x) < float(info.smallest_normal), subnormal, normal)


def step_to(target: jax.Array, param: Any) -> jax.Array:
    """Returns the update that takes `param` to `target`.

    An infinite param stays as it is, rather than turn NaN.
    """
    param = widen(param)
    return jnp.where(is_inf(param), 0, target - param)
