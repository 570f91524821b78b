"""Which values of an array share a scale. This is a file format.

The shape of the scales tells the blocks. Where their number does not divide an axis, the axis is
cut into as many equal segments as divide both, and each segment ends in a shorter block. So a shard
of the values, with its shard of the scales, describes itself too.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]

# Blocks leave room for this many shards wherever that costs few bytes: in long rows, and in a leaf
# of at most `_SMALL` values. They are then the same on any mesh up to that size.
SPARED_SHARDS, _SMALL = 8, 2**14


def choose_counts(shape: Shape, shards: Shape, block_size: int) -> Shape:
    """How many blocks each axis gets. None has over `block_size` values, or lies in two `shards`.

    Tokens' gradients differ by orders of magnitude, so a block stays within one token's values:
    within a row, or within a column of what is shaped like an output layer.
    """
    order = list(reversed(range(len(shape))))
    if len(shape) > 1 and _is_output_layer(*shape[-2:]):
        order[:2] = order[1::-1]
    enough, width = max(block_size // 2, 1), shape[order[0]]
    shortest, is_small = min(enough, 4), math.prod(shape) <= _SMALL
    # The last axes of a convolution's kernel are no rows. And where only its shards shorten the
    # rows of a large matrix that is no table, bytes count for more.
    has_rows = len(shape) == 2 or (len(shape) > 2 and width >= 8)
    keeps_to_rows = has_rows and (
        is_small or shards[order[0]] == 1 or _is_long(shape[order[1]], width)
    )

    counts, values = list(shape), 1
    for axis in order:
        size, parts = shape[axis], shards[axis]
        spared = math.lcm(math.gcd(size, SPARED_SHARDS), parts)
        if size // spared * values >= (shortest if is_small else enough):
            parts = spared
        unit = size // parts
        own = _count(unit, block_size // values)
        counts[axis], values = parts * own, values * math.ceil(unit / own)
        if values >= (shortest if keeps_to_rows else enough):
            break
    return tuple(counts)


def in_blocks(x: jax.Array, counts: Shape) -> jax.Array:
    """With three axes for each, of which the first counts the blocks. Zeros fill short blocks."""
    segments, padded, blocked = _views(x.shape, counts)
    spec = spec_of(x)
    if padded != segments:
        x = reshaped(x, segments, _interleaved(spec, 1))
        x = jnp.pad(x, [(0, new - old) for old, new in zip(segments, padded, strict=True)])
    return reshaped(x, blocked, _interleaved(spec, 2))


def spread(x: jax.Array, shape: Shape) -> jax.Array:
    """For each value in an array of `shape`, its block's entry of the int32 `x`."""
    segments, padded, blocked = _views(shape, counts := x.shape)
    x = jnp.broadcast_to(jnp.expand_dims(x, within_blocks(x.ndim)), blocked)
    spec = spec_of(x)[::3]
    if padded != segments:
        x = jax.lax.slice(reshaped(x, padded, _interleaved(spec, 1)), [0] * len(padded), segments)
    x = reshaped(x, shape, spec)
    if any(1 < count < size for count, size in zip(counts, shape, strict=True)):
        return x
    # XLA would move what follows before a mere broadcast, and store all of it for each block.
    axis = max(range(x.ndim), key=lambda axis: shape[axis] / counts[axis])
    return x | (jax.lax.broadcasted_iota(x.dtype, shape, axis) >> 31)


def within_blocks(ndim: int) -> list[int]:
    """Those axes of `in_blocks`."""
    return [axis for axis in range(3 * ndim) if axis % 3]


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def reshaped(x: jax.Array, shape: Shape, spec: tuple[Any, ...]) -> jax.Array:
    target = jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P(*spec)) if any(spec) else None
    return jnp.reshape(x, shape, out_sharding=target)


def _is_output_layer(rows: int, columns: int) -> bool:
    """A small one cannot be told from a table of a few wide rows."""
    is_large = columns >= 8000 or (columns >= 2048 and columns > 16 * rows)
    return rows >= 32 and is_large and _is_long(columns, rows)


def _is_long(size: int, other: int) -> bool:
    """Whether an axis may count tokens, beside the `other` of its matrix."""
    return size > 4 * other or size >= max(30_000, other + 1)


def _count(size: int, most: int) -> int:
    """Equal blocks, unless those would be less than half as long as they may be."""
    block = _divisor(size, most)
    return size // block if block >= most // 2 else math.ceil(size / most)


def _divisor(size: int, most: int) -> int:
    return max(factor for factor in range(1, min(size, most) + 1) if size % factor == 0)


def _views(shape: Shape, counts: Shape) -> tuple[Shape, Shape, Shape]:
    """`shape` in segments, in segments of whole blocks, and in blocks."""
    segments, padded, blocked = [], [], []
    for size, count in zip(shape, counts, strict=True):
        parts, block = math.gcd(size, count), math.ceil(size / count)
        run = _divisor(block, 32)  # The CPU would store the values to reduce a longer axis.
        segments += parts, size // parts
        padded += parts, count // parts * block
        blocked += count, block // run, run
    return tuple(segments), tuple(padded), tuple(blocked)


def _interleaved(spec: tuple[Any, ...], others: int) -> tuple[Any, ...]:
    return tuple(entry for own in spec for entry in (own, *[None] * others))
