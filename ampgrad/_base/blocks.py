"""An fp32 array as short codes, with a bf16 scale for each block. This is a file format.

A code is a float with few mantissa bits, counted down from its block's largest magnitude, which is
the scale. The grid is therefore the same whatever the scale: a value that stands still is not
rounded again, and all the work is on integers, so no block is too small or too large.

- A scale is negative if its block has negative values. Only then do the codes spend a bit on signs.
- Rounding is random and unbiased, or a slow decay would never reach the next code.
- Code 0 is zero. A block without signs may hold second moments, so there a value below the lowest
  level is raised to it.
- A block that holds NaN or inf is all NaN.

The arrays describe themselves. The codes' dtype tells the bits, and the scales' shape the blocks.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import dtypes, noise

Shape = tuple[int, ...]

# With 4 bits, a byte holds two neighbours along the last axis.
_DTYPES = {16: jnp.uint16, 8: jnp.uint8, 4: jnp.int8}
BITS = tuple(_DTYPES)
_MANTISSA = {16: 9, 8: 4, 4: 1}
_SCALE_MANTISSA = 7
_INF, _NAN, _SMALLEST_NORMAL = 0x7F800000, 0x7FC00000, 0x00800000
# An Auto mesh hides its shards, so blocks leave room for this many along every axis.
_SPARED_SHARDS = 8


class Format(NamedTuple):
    bits: int
    block: Shape


def choose_format(shape: Shape, shards: Shape, bits: int, block_size: int) -> Format:
    """Blocks of at most `block_size` values that divide each of an axis's `shards`."""
    units = [
        size // math.lcm(math.gcd(size, _SPARED_SHARDS), count)
        for size, count in zip(shape, shards, strict=True)
    ]
    block = [1] * len(shape)
    # One axis is enough for most leaves, and the last is the fastest.
    enough = max(block_size // 2, 1)
    sizes = [min(_divisor(unit, block_size), enough) for unit in units]
    for axis in sorted(range(len(shape)), key=lambda axis: (-sizes[axis], -axis)):
        if math.prod(block) < enough:
            block[axis] = _divisor(units[axis], block_size // math.prod(block))
    is_odd = shape[-1] // shards[-1] % 2
    if bits == 4 and is_odd and (shards[-1] > 1 or block[-1] == shape[-1]):
        bits = 8  # A byte would lie in two shards, or its padding would pass for a value.
    return Format(bits, tuple(block))


def format_of(codes: Any, scales: Any) -> Format:
    sizes = zip(shape_of(codes, scales), scales.shape, strict=True)
    return Format(bits_of(codes), tuple(size // count for size, count in sizes))


def shape_of(codes: Any, scales: Any) -> Shape:
    """That of the values."""
    if bits_of(codes) != 4:
        return tuple(codes.shape)
    padded = 2 * codes.shape[-1]
    return *codes.shape[:-1], padded - padded % scales.shape[-1]


def encode(x: jax.Array, form: Format, seed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales. Without a `seed`, it rounds to the nearest."""
    scales = find_scales(x, form)
    return find_codes(x, scales, form, seed), scales


@functools.partial(jax.jit, static_argnames="form")
def find_scales(x: jax.Array, form: Format) -> jax.Array:
    x = lax.stop_gradient(x).astype(jnp.float32)
    words = _in_blocks(jnp.where(x == 0, 0, dtypes.to_bits(x)), form.block)  # -0.0 needs no sign.
    extreme = lax.reduce(
        words, np.int32(0), _extreme, [axis for axis in range(words.ndim) if axis % 3]
    )
    largest, grid = extreme & 0x7FFFFFFF, 1 << (23 - min(_MANTISSA[form.bits], _SCALE_MANTISSA))
    top = (jnp.clip(largest, _SMALLEST_NORMAL, _INF - grid) + (grid - 1)) & -grid
    top = jnp.where(largest < _INF, top, _NAN) | (extreme - largest)
    return lax.bitcast_convert_type((top >> 16).astype(jnp.int16), jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="form")
def find_codes(x: jax.Array, scales: jax.Array, form: Format, seed: jax.Array | None) -> jax.Array:
    dropped = 23 - _MANTISSA[form.bits]
    words = dtypes.to_bits(lax.stop_gradient(x).astype(jnp.float32))
    top, sign_bit, base = _read(scales, form, x)
    magnitudes = jnp.minimum(words & 0x7FFFFFFF, top)
    draws = jnp.uint32(2**31) if seed is None else noise.bits(x.shape, seed)
    levels = (magnitudes + (draws >> (32 - dropped)).astype(jnp.int32)) >> dropped
    lowest = (base + 1) << dropped
    chance = noise.uniform(draws) * (sign_bit >> (form.bits - 1)).astype(jnp.float32)
    stays = dtypes.from_bits(magnitudes) > chance * dtypes.from_bits(lowest)
    codes = jnp.where(magnitudes >= lowest, levels - base, stays.astype(jnp.int32))
    return _packed(codes | ((words >> 31) & sign_bit), form.bits)


@jax.jit
def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    form = format_of(codes, scales)
    codes = _unpacked(codes, shape_of(codes, scales)[-1])
    top, sign_bit, base = _read(lax.stop_gradient(scales), form, codes)
    levels = codes & ~sign_bit
    magnitudes = jnp.where(levels > 0, (base + levels) << (23 - _MANTISSA[form.bits]), 0)
    poison = top & ((_INF - top) >> 31)
    return dtypes.from_bits(magnitudes | poison | ((codes & sign_bit) << (32 - form.bits)))


def _extreme(a: jax.Array, b: jax.Array) -> jax.Array:
    """The larger magnitude, with a sign if either has one."""
    return lax.max(a & 0x7FFFFFFF, b & 0x7FFFFFFF) | ((a | b) & -(2**31))


def _read(scales: jax.Array, form: Format, like: jax.Array) -> tuple[jax.Array, ...]:
    """For each value: its block's largest magnitude, its sign bit or 0, and the level of code 0.

    A comparison here would be stored for each block, where arithmetic fuses.
    """
    words = lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32)
    words = jnp.expand_dims(words, [axis for axis in range(3 * scales.ndim) if axis % 3])
    words = jnp.broadcast_to(words, _blocked_shape(like.shape, form.block))
    words = _reshaped(words, like.shape, _spec(words)[::3])
    top, sign_bit = (words & 0x7FFF) << 16, (words >> 15) << (form.bits - 1)
    count, mantissa = 2**form.bits - 1 - sign_bit, _MANTISSA[form.bits]
    return top, sign_bit, jnp.maximum((top >> (23 - mantissa)) - count, 2**mantissa - 1)


def _packed(codes: jax.Array, bits: int) -> jax.Array:
    if bits != 4:
        return codes.astype(_DTYPES[bits])
    if codes.shape[-1] % 2:
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs = _reshaped(codes, (*codes.shape[:-1], codes.shape[-1] // 2, 2), (*_spec(codes), None))
    return (pairs[..., 0] | (pairs[..., 1] << 4)).astype(_DTYPES[bits])


def _unpacked(codes: jax.Array, size: int) -> jax.Array:
    """`size` is that of the last axis."""
    if bits_of(codes) != 4:
        return codes.astype(jnp.int32)
    shifts = 4 * lax.broadcasted_iota(jnp.int32, (1,) * codes.ndim + (2,), codes.ndim)
    pairs = (codes.astype(jnp.int32)[..., None] >> shifts) & 15
    values = _reshaped(pairs, (*codes.shape[:-1], 2 * codes.shape[-1]), _spec(codes))
    return values if values.shape[-1] == size else values[..., :size]


def bits_of(codes: Any) -> int:
    return next(bits for bits, dtype in _DTYPES.items() if codes.dtype == dtype)


def _divisor(size: int, most: int) -> int:
    return max(factor for factor in range(1, min(size, most) + 1) if size % factor == 0)


def _blocked_shape(shape: Shape, block: Shape) -> Shape:
    """Three axes for each. The CPU would store the values to reduce an axis of more than 32."""
    runs = [_divisor(own, 32) for own in block]
    sizes = zip(shape, block, runs, strict=True)
    return tuple(n for size, own, run in sizes for n in (size // own, own // run, run))


def _in_blocks(x: jax.Array, block: Shape) -> jax.Array:
    spec = tuple(entry for own in _spec(x) for entry in (own, None, None))
    return _reshaped(x, _blocked_shape(x.shape, block), spec)


def _spec(x: jax.Array) -> tuple[Any, ...]:
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def _reshaped(x: jax.Array, shape: Shape, spec: tuple[Any, ...]) -> jax.Array:
    target = jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P(*spec)) if any(spec) else None
    return jnp.reshape(x, shape, out_sharding=target)
