"""Finds the scales of an array's rows, and rounds it to FP8 or int8."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._jaxpr.ops import FP32

_LEVELS = 127  # Of int8, on each side of zero.
LONGEST_ROW = 2**31 // _LEVELS**2  # Whose sum int32 always holds.
_EXPONENT = 0x7F800000  # Its bits in fp32.


def find_peak(x: Any, axes: Sequence[int]) -> Any:
    """Returns the largest magnitudes, with a NaN as infinite.

    It compares bits, since a maximum of floats across devices may pass over a NaN.
    """
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits = (x.view(unsigned) & np.iinfo(unsigned).max // 2).max(axes, keepdims=True, initial=0)
    return jnp.minimum(bits, np.array(np.inf, x.dtype).view(unsigned)).view(x.dtype).astype(FP32)


def choose_step(x: Any, contracted: Sequence[int]) -> Any:
    """Returns int8's scale. Past `LONGEST_ROW`, it may be coarser, so that int32 holds any sum.

    A sum of products is at most the product of the rows' norms, to which rounding adds a little.
    """
    peak, length = find_peak(x, contracted), math.prod(x.shape[axis] for axis in contracted)
    if not jax.export.is_symbolic_dim(length) and length <= LONGEST_ROW:
        return _finish_scale(peak / _LEVELS)
    shares = x.astype(FP32) / jnp.maximum(peak, jnp.finfo(FP32).tiny)
    norm = jnp.sqrt(jnp.square(shares).sum(contracted, keepdims=True))
    allowed = 0.99 * 2**15.5 - jnp.sqrt(jnp.asarray(length, FP32)) / 2
    return _finish_scale(peak * jnp.maximum(1 / _LEVELS, norm / allowed))


def choose_power(peak: Any, dtype: Any) -> Any:
    """Returns the power of two that brings `peak` to just under half of the format's range.

    A power of two rounds nothing, so a loss scale changes no code.
    """
    floor = (peak.view(jnp.uint32) & _EXPONENT).view(FP32)
    return _finish_scale(floor * 2.0 ** (2 - jnp.finfo(dtype).maxexp))


def _finish_scale(scale: Any) -> Any:
    """Keeps a scale above zero, and out of its users' kernels, which then compile much sooner."""
    return lax.optimization_barrier(jnp.maximum(scale, jnp.finfo(FP32).tiny))


def round_to_fp8(x: Any, dtype: Any, *factors: Any) -> Any:
    """Returns `x` times these powers of two, in an FP8 `dtype`."""
    exact = x.dtype if x.dtype == jnp.bfloat16 else FP32  # XLA may store what lies between.
    for factor in factors:
        x = x.astype(exact) * factor.astype(exact)
    # XLA may compute `x` twice, with other roundings, and a code past the largest would be NaN.
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest).astype(dtype)


def round_to_levels(x: Any, step: Any) -> Any:
    return jnp.round(jnp.clip(x.astype(FP32) * (1 / step), -_LEVELS, _LEVELS)).astype(jnp.int8)
