"""An fp32 array as short codes, with a bf16 scale for each block. This is a file format.

A code is a float with few mantissa bits, counted down from its block's largest magnitude, which is
the scale. The grid is therefore the same whatever the scale: a value that stands still is not
rounded again, and all the work is on integers, so no block is too small or too large.

- A scale is negative if its block has negative values. Only then do the codes spend a bit on signs.
- Rounding is random and unbiased, or a slow decay would never reach the next code.
- Code 0 is zero. A second moment must not become that, so a value below the lowest level is raised
  to it, unless the block has a sign or its scale is marked as that of values that can have one.
- With 8 bits, a block whose values lie far apart gives up mantissa bits to reach them all.
- A block that holds NaN is all NaN. One that holds inf has that for its scale.

With 8 and 4 bits, the mark and the mantissa bits given up are the scale's last three bits, which
are 0 in format 1. The codes' dtype tells the bits, and the scales' shape the blocks.
"""

import functools
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import dtypes, noise, tiling
from ampgrad._base.tiling import Shape

# With 4 bits, a byte holds two neighbours along the last axis.
_DTYPES = {16: jnp.uint16, 8: jnp.uint8, 4: jnp.int8}
BITS = tuple(_DTYPES)
_MANTISSA = {16: 9, 8: 4, 4: 1}
_SCALE_MANTISSA = 7
_INF, _NAN, _SMALLEST_NORMAL, _SIGN = 0x7F800000, 0x7FC00000, 0x00800000, -(2**31)
_CAN_BE_NEGATIVE, _WIDENING = 0b100, 0b011
# The fields of what is reduced over a block, beside the sign.
_LARGEST, _SECOND_EXPONENT, _LEAST_EXPONENT_INVERTED = 0x7FFF0000, 0xFF00, 0xFF
# The octaves by which a block's least value may lie below its codes, with signs and without. One of
# many values is near zero by chance.
_BY_CHANCE = 5, 2


class Format(NamedTuple):
    bits: int
    block: tuple[Fraction, ...]  # Its mean length along each axis.

    @classmethod
    def of(cls, bits: int, shape: Shape, counts: Shape) -> "Format":
        return cls(bits, tuple(map(Fraction, shape, counts)))


def choose_format(shape: Shape, known: Shape, possible: Shape, bits: int, size: int) -> Format:
    """For blocks of at most `size` values. Each axis has `known` shards, or `possible` ones."""
    *counts, count = tiling.choose_counts(shape, possible, size)
    width = shape[-1]
    if bits == 4:
        # A byte must not lie in two shards, nor its padding pass for a value.
        shards = possible[-1] if possible[-1] > tiling.SPARED_SHARDS else known[-1]
        fitting = range(count, min(2 * count + 4, width) + 1, possible[-1])
        found = next((x for x in fitting if _width(-(-width // 2), x) == width), None)
        if found is None or (shards > 1 and width // shards % 2):
            bits = 8
        else:
            count = found
    return Format.of(bits, shape, (*counts, count))


def format_of(codes: Any, scales: Any) -> Format:
    return Format.of(bits_of(codes), shape_of(codes, scales), scales.shape)


def shape_of(codes: Any, scales: Any) -> Shape:
    """That of the values."""
    if bits_of(codes) != 4:
        return tuple(codes.shape)
    return *codes.shape[:-1], _width(codes.shape[-1], scales.shape[-1])


def encode(
    x: jax.Array, form: Format, seed: jax.Array | None, signed: Any = False
) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales. Without a `seed`, it rounds to the nearest."""
    scales = find_scales(x, form, signed)
    return find_codes(x, scales, form, seed), scales


@functools.partial(jax.jit, static_argnames="form")
def find_scales(x: jax.Array, form: Format, signed: Any) -> jax.Array:
    """`signed` tells whether the values can be negative, for all blocks or for each."""
    found = _summaries(lax.stop_gradient(x).astype(jnp.float32), form)
    largest, widening = found & ~_SIGN, 0
    if form.bits == 8:
        largest, widening = found & _LARGEST, _widening(found)
    grid = 1 << jnp.maximum(_dropped(form, widening), 23 - _SCALE_MANTISSA)
    top = (jnp.clip(largest, _SMALLEST_NORMAL, _INF - grid) + (grid - 1)) & -grid
    if form.bits < 16:
        top |= (jnp.asarray(signed, jnp.int32) * _CAN_BE_NEGATIVE | widening) << 16
    top = jnp.where(largest < _INF, top, jnp.where(largest > _INF, _NAN, _INF)) | (found & _SIGN)
    return lax.bitcast_convert_type((top >> 16).astype(jnp.int16), jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="form")
def find_codes(x: jax.Array, scales: jax.Array, form: Format, seed: jax.Array | None) -> jax.Array:
    words = dtypes.to_bits(lax.stop_gradient(x).astype(jnp.float32))
    scale = tiling.spread(_words(scales), x.shape)
    top, sign_bit, base, dropped = _read(scale, form)
    magnitudes = jnp.minimum(words & ~_SIGN, top)
    draws = jnp.uint32(2**31) if seed is None else noise.bits(x.shape, seed)
    levels = (magnitudes + ((draws >> 9).astype(jnp.int32) >> (23 - dropped))) >> dropped
    lowest = (base + 1) << dropped
    chance = noise.uniform(draws) * _is_signed(scale, form).astype(jnp.float32)
    stays = dtypes.from_bits(magnitudes) > chance * dtypes.from_bits(lowest)
    codes = jnp.where(magnitudes >= lowest, levels - base, stays.astype(jnp.int32))
    return _packed(codes | ((words >> 31) & sign_bit), form.bits)


@jax.jit
def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    form = format_of(codes, scales)
    codes = _unpacked(codes, shape_of(codes, scales)[-1])
    top, sign_bit, base, dropped = _read(tiling.spread(_words(scales), codes.shape), form)
    levels = codes & ~sign_bit
    magnitudes = jnp.where(levels > 0, (base + levels) << dropped, 0)
    poison = top & ((_INF - top) >> 31)
    return dtypes.from_bits(magnitudes | poison | ((codes & sign_bit) << (32 - form.bits)))


def can_be_negative(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """For each block, as far as its scale tells."""
    return _is_signed(_words(scales), format_of(codes, scales)) > 0


def _summaries(x: jax.Array, form: Format) -> jax.Array:
    """One word for each block, so that one pass finds all that its scale depends on."""
    words = jnp.where(x == 0, 0, dtypes.to_bits(x))  # -0.0 needs no sign.
    merged = _extreme
    if form.bits == 8:
        least = -(words >> 23) & _LEAST_EXPONENT_INVERTED
        # The last bit of the high half stands for the low half, so it still rounds up.
        words = (words | ((words & 0xFFFF) + 0xFFFF)) & (_SIGN | _LARGEST) | least
        merged = _extremes
    counts = tuple(size // block for size, block in zip(x.shape, form.block, strict=True))
    words = tiling.in_blocks(words, counts)
    return lax.reduce(words, np.int32(0), merged, tiling.within_blocks(x.ndim))


def _extreme(a: jax.Array, b: jax.Array) -> jax.Array:
    """The larger magnitude, with a sign if either has one."""
    return lax.max(a & ~_SIGN, b & ~_SIGN) | ((a | b) & _SIGN)


def _extremes(a: jax.Array, b: jax.Array) -> jax.Array:
    def larger(field: int) -> jax.Array:
        return lax.max(a & field, b & field)

    runner_up = (lax.min(a & _LARGEST, b & _LARGEST) >> 15) & _SECOND_EXPONENT
    second = lax.max(larger(_SECOND_EXPONENT), runner_up)
    return ((a | b) & _SIGN) | larger(_LARGEST) | second | larger(_LEAST_EXPONENT_INVERTED)


def _widening(found: jax.Array) -> jax.Array:
    """From 0 to 3. It follows the least value for one step, and further only below one outlier.

    Otherwise a value that decays for good would take all the mantissa bits of its block.
    """
    largest, second = (found & _LARGEST) >> 23, (found & _SECOND_EXPONENT) >> 8
    has_sign = (found < 0).astype(jnp.int32)
    least = (-found & _LEAST_EXPONENT_INVERTED) + jnp.where(has_sign, *_BY_CHANCE)
    octaves = 2 ** (8 - _MANTISSA[8]) >> has_sign
    depth = largest - jnp.maximum(least, second - octaves)
    return sum((depth >= octaves << step).astype(jnp.int32) for step in range(3))  # pyright: ignore[reportReturnType]


def _dropped(form: Format, widening: Any) -> Any:
    """Of fp32's mantissa bits. Widening gives up 0, 1, 2 or 4 more."""
    return 23 - _MANTISSA[form.bits] + ((1 << widening) >> 1)


def _words(scales: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.stop_gradient(scales), jnp.uint16).astype(jnp.int32)


def _is_signed(scale: jax.Array, form: Format) -> jax.Array:
    """1 or 0. With 16 bits there is no mark, but the lowest level is as good as zero."""
    return (scale >> 15) | ((scale & _CAN_BE_NEGATIVE) >> 2 if form.bits < 16 else 0)


def _read(scale: jax.Array, form: Format) -> tuple[Any, ...]:
    """The largest magnitude, the sign bit or 0, the level of code 0, and the bits below a level.

    A comparison here would be stored for each block, where arithmetic fuses.
    """
    flags = _CAN_BE_NEGATIVE | _WIDENING if form.bits < 16 else 0
    top, sign_bit = (scale & (0x7FFF & ~flags)) << 16, (scale >> 15) << (form.bits - 1)
    is_infinite = (_INF - 1 - top) >> 31  # Such a scale has no room for flags, and is the widest.
    dropped = _dropped(form, (scale | is_infinite) & _WIDENING if form.bits == 8 else 0)
    count = 2**form.bits - 1 - sign_bit
    base = jnp.maximum((top >> dropped) - count, (_SMALLEST_NORMAL >> dropped) - 1)
    return top, sign_bit, base, dropped


def _width(pairs: int, count: int) -> int:
    """Of a row of 4-bit codes. An odd one has an odd `count` of blocks, which leaves a rest."""
    return 2 * pairs - (count % 2 == 1 and 2 * pairs % count > 0)


def _packed(codes: jax.Array, bits: int) -> jax.Array:
    if bits != 4:
        return codes.astype(_DTYPES[bits])
    if codes.shape[-1] % 2:
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs = tiling.reshaped(
        codes, (*codes.shape[:-1], codes.shape[-1] // 2, 2), (*tiling.spec_of(codes), None)
    )
    return (pairs[..., 0] | (pairs[..., 1] << 4)).astype(_DTYPES[bits])


def _unpacked(codes: jax.Array, size: int) -> jax.Array:
    """`size` is that of the last axis."""
    if bits_of(codes) != 4:
        return codes.astype(jnp.int32)
    shifts = 4 * lax.broadcasted_iota(jnp.int32, (1,) * codes.ndim + (2,), codes.ndim)
    pairs = (codes.astype(jnp.int32)[..., None] >> shifts) & 15
    values = tiling.reshaped(pairs, (*codes.shape[:-1], 2 * codes.shape[-1]), tiling.spec_of(codes))
    return values if values.shape[-1] == size else values[..., :size]


def bits_of(codes: Any) -> int:
    return next(bits for bits, dtype in _DTYPES.items() if codes.dtype == dtype)
