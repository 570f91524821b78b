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
_INF, _NAN, _ONE, _SMALLEST_NORMAL = 0x7F800000, 0x7FC00000, 0x3F800000, 0x00800000
_CAN_BE_NEGATIVE, _WIDENING = 0b100, 0b011
# What is reduced over a block has its largest magnitude in the high bits, and its sign in the last.
# With 8 bits, 16 more tell which bands of 4 octaves hold a value, counted round and round.
_BANDS, _BAND_SHIFT = 16, 25
# How many bands below the largest value another must lie, for each mantissa bit to be given up:
# with signs, and without. That is beyond the codes' reach, since one of many values is near zero by
# chance, and one that decays for good stays at the lowest level.
_DEPTHS = (4, 5), (6, 10)


class Format(NamedTuple):
    bits: int
    block: tuple[Fraction, ...]  # Its mean length along each axis.

    @classmethod
    def from_counts(cls, bits: int, shape: Shape, counts: Shape) -> "Format":
        """Returns the format of an array of `shape` that has `counts` blocks along its axes."""
        return cls(bits, tuple(map(Fraction, shape, counts)))


def choose_format(shape: Shape, known: Shape, possible: Shape, bits: int, size: int) -> Format:
    """Returns a format with blocks of at most `size` values, in 8 bits where 4 do not fit.

    Each axis is known to have `known` shards, and may have as many as `possible`.
    """
    *counts, count = tiling.choose_counts(shape, possible, size)
    width = shape[-1]
    if bits == 4:
        # A byte must not lie in two shards, nor its padding pass for a value.
        shards = possible[-1] if possible[-1] > tiling.SPARED_SHARDS else known[-1]
        fitting = range(count, min(2 * count + 4, width) + 1, possible[-1])
        found = next((x for x in fitting if _count_values(-(-width // 2), x) == width), None)
        if found is None or (shards > 1 and width // shards % 2):
            bits = 8
        else:
            count = found
    return Format.from_counts(bits, shape, (*counts, count))


def get_format(codes: Any, scales: Any) -> Format:
    return Format.from_counts(get_bits(codes), get_shape(codes, scales), scales.shape)


def get_shape(codes: Any, scales: Any) -> Shape:
    """Returns the shape of the values that `codes` and `scales` stand for."""
    if get_bits(codes) != 4:
        return tuple(codes.shape)
    return *codes.shape[:-1], _count_values(codes.shape[-1], scales.shape[-1])


def encode(
    x: jax.Array, form: Format, seed: jax.Array | None, signed: Any = False
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and scales of `x`.

    It rounds at random, or with no `seed` to the nearest.
    """
    scales = find_scales(x, form, signed)
    return find_codes(x, scales, form, seed), scales


@functools.partial(jax.jit, static_argnames="form")
def recode(x: jax.Array, form: Format) -> tuple[jax.Array, jax.Array]:
    """Encodes `x` to the nearest, and exactly in each block that was decoded from this format."""

    def try_widening(widening: jax.Array, scales: jax.Array) -> jax.Array:
        """Returns `scales`, with those of this `widening` for the blocks that it codes exactly."""
        tried = find_scales(x, form, False, jnp.int32(widening))
        kept = decode(find_codes(x, tried, form, None), tried)
        differs = tiling.to_blocks(kept != x, tried.shape).any(
            tuple(tiling.list_inner_axes(x.ndim))
        )
        return jnp.where(differs, scales, tried)

    scales = find_scales(x, form, False)
    if form.bits == 8:
        scales = lax.fori_loop(0, len(_DEPTHS) + 1, try_widening, scales)
    return find_codes(x, scales, form, None), scales


@functools.partial(jax.jit, static_argnames="form")
def find_scales(x: jax.Array, form: Format, signed: Any, widening: Any = None) -> jax.Array:
    """Returns the scale of each block of `x`.

    `signed` tells whether the values can be negative, for all blocks or for each. `widening` is the
    number of mantissa bits to give up, which by default each block chooses.
    """
    found = _summarize_blocks(lax.stop_gradient(x).astype(jnp.float32), form)
    sign, largest = (found << 31).astype(jnp.int32), (found >> 1).astype(jnp.int32)
    if widening is None:
        widening = _choose_widening(found) if form.bits == 8 else 0
    largest &= -(2**_BANDS) if form.bits == 8 else -1
    grid = 1 << (23 - min(_MANTISSA[form.bits], _SCALE_MANTISSA) + widening)
    top = (jnp.clip(largest, _SMALLEST_NORMAL, _INF - grid) + (grid - 1)) & -grid
    if form.bits < 16:
        top |= (jnp.asarray(signed, jnp.int32) * _CAN_BE_NEGATIVE | widening) << 16
    top = jnp.where(largest < _INF, top, jnp.where(largest > _INF, _NAN, _INF)) | sign
    return lax.bitcast_convert_type((top >> 16).astype(jnp.int16), jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="form")
def find_codes(x: jax.Array, scales: jax.Array, form: Format, seed: jax.Array | None) -> jax.Array:
    words = dtypes.to_bits(lax.stop_gradient(x).astype(jnp.float32))
    scale = tiling.spread(_to_words(scales), x.shape)
    top, sign_bit, base, dropped = _read_scale(scale, form)
    magnitudes = jnp.minimum(words & 0x7FFFFFFF, top)
    draws = 2**22 if seed is None else (noise.draw_bits(x.shape, seed) >> 9).astype(jnp.int32)
    levels = (magnitudes + (draws >> (23 - dropped))) >> dropped
    lowest = (base + 1) << dropped
    chance = dtypes.from_bits(jnp.int32(_ONE) | draws) - 1
    stays = dtypes.from_bits(magnitudes) > chance * dtypes.from_bits(
        lowest & -_is_signed(scale, form)
    )
    codes = jnp.where(magnitudes >= lowest, levels - base, stays.astype(jnp.int32))
    return _pack(codes | ((words >> 31) & sign_bit), form.bits)


@jax.jit
def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    form = get_format(codes, scales)
    codes = _unpack(codes, get_shape(codes, scales)[-1])
    top, sign_bit, base, dropped = _read_scale(tiling.spread(_to_words(scales), codes.shape), form)
    levels = codes & ~sign_bit
    magnitudes = jnp.where(levels > 0, (base + levels) << dropped, 0)
    poison = top & ((_INF - top) >> 31)
    return dtypes.from_bits(magnitudes | poison | ((codes & sign_bit) << (32 - form.bits)))


def can_be_negative(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Whether each block's values can be negative, as far as its scale tells."""
    return _is_signed(_to_words(scales), get_format(codes, scales)) > 0


def _summarize_blocks(x: jax.Array, form: Format) -> jax.Array:
    """Returns one word for each block, with all that its scale depends on."""
    counts = tuple(size // block for size, block in zip(x.shape, form.block, strict=True))
    words, axes = lax.bitcast_convert_type(x, jnp.uint32), tiling.list_inner_axes(x.ndim)
    magnitudes, flags, mask = words << 1, words >> 31, 1
    if form.bits == 8:
        flags |= jnp.uint32(2) << ((words >> _BAND_SHIFT) & (_BANDS - 1))
        mask = 2 ** (_BANDS + 1) - 1
    flags = jnp.where(magnitudes == 0, 0, flags)  # -0.0 needs no sign.

    def join(magnitudes: jax.Array, flags: jax.Array) -> jax.Array:
        # The last bit that stays stands for those that go, so it still rounds up.
        if form.bits == 8:
            magnitudes = (magnitudes | ((magnitudes & mask) + mask)) & ~np.uint32(mask)
        return magnitudes | flags

    def reduce_together(magnitudes: jax.Array, flags: jax.Array) -> jax.Array:
        words = tiling.to_blocks(join(magnitudes, flags), counts)
        return lax.reduce(words, np.uint32(0), lambda a, b: lax.max(a, b) | ((a | b) & mask), axes)

    def reduce_apart(*parts: jax.Array) -> jax.Array:
        """Reduces the magnitudes and the flags each on their own, and joins the results.

        The CPU vectorizes only plain reductions. A GPU would read the values twice for them.
        """
        magnitudes, flags = (tiling.to_blocks(part, counts) for part in parts)
        return join(lax.reduce_max(magnitudes, axes), lax.reduce_or(flags, axes))

    return lax.platform_dependent(magnitudes, flags, cpu=reduce_apart, default=reduce_together)


def _choose_widening(found: jax.Array) -> jax.Array:
    """Returns how many mantissa bits each block gives up, given the summary `found` for it."""
    bands, own = (found >> 1) & (2**_BANDS - 1), (found >> (_BAND_SHIFT + 1)) & (_BANDS - 1)
    deepest_first = (bands | bands << _BANDS) >> (own + 1)
    has_sign = (found & 1) == 1

    def reaches(depth: int) -> jax.Array:
        return (deepest_first & (2 ** (_BANDS - depth) - 1)) != 0

    one, two = (jnp.where(has_sign, *map(reaches, x)).astype(jnp.int32) for x in _DEPTHS)
    return one + two


def _to_words(scales: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.stop_gradient(scales), jnp.uint16).astype(jnp.int32)


def _is_signed(scale: jax.Array, form: Format) -> jax.Array:
    """Whether a block's values can be negative, as 1 or 0.

    With 16 bits the scale has no mark for that, but the lowest level is as good as zero.
    """
    return (scale >> 15) | ((scale & _CAN_BE_NEGATIVE) >> 2 if form.bits < 16 else 0)


def _read_scale(scale: jax.Array, form: Format) -> tuple[Any, ...]:
    """Returns the top magnitude, the sign bit or 0, code 0's level, and the bits below a level.

    It uses only arithmetic, which fuses. The result of a comparison would be stored for each block.
    """
    flags = _CAN_BE_NEGATIVE | _WIDENING if form.bits < 16 else 0
    top, sign_bit = (scale & (0x7FFF & ~flags)) << 16, (scale >> 15) << (form.bits - 1)
    dropped = 23 - _MANTISSA[form.bits]
    if form.bits == 8:  # An infinite scale has no room for flags, and gives up all four bits.
        dropped += (scale & _WIDENING) | (((top + _SMALLEST_NORMAL) >> 31) & 4)
    count = 2**form.bits - 1 - sign_bit
    base = jnp.maximum((top >> dropped) - count, (_SMALLEST_NORMAL >> dropped) - 1)
    return top, sign_bit, base, dropped


def _count_values(pairs: int, count: int) -> int:
    """Returns how many 4-bit codes a row holds that has `pairs` bytes and `count` blocks.

    A row of an odd length shows by an odd `count` that does not divide twice its bytes.
    """
    return 2 * pairs - (count % 2 == 1 and 2 * pairs % count > 0)


def _pack(codes: jax.Array, bits: int) -> jax.Array:
    """Returns `codes` in their stored dtype, with two in each byte if they have 4 bits."""
    if bits != 4:
        return codes.astype(_DTYPES[bits])
    if codes.shape[-1] % 2:
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs = tiling.reshape(
        codes, (*codes.shape[:-1], codes.shape[-1] // 2, 2), (*tiling.get_spec(codes), None)
    )
    return (pairs[..., 0] | (pairs[..., 1] << 4)).astype(_DTYPES[bits])


def _unpack(codes: jax.Array, size: int) -> jax.Array:
    """Returns one int32 for each stored code. `size` is the length of the result's last axis."""
    if get_bits(codes) != 4:
        return codes.astype(jnp.int32)
    shifts = 4 * lax.broadcasted_iota(jnp.int32, (1,) * codes.ndim + (2,), codes.ndim)
    pairs = (codes.astype(jnp.int32)[..., None] >> shifts) & 15
    values = tiling.reshape(pairs, (*codes.shape[:-1], 2 * codes.shape[-1]), tiling.get_spec(codes))
    return values if values.shape[-1] == size else values[..., :size]


def get_bits(codes: Any) -> int:
    return next(bits for bits, dtype in _DTYPES.items() if codes.dtype == dtype)
