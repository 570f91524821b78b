"""Which values of an array have the same scale. This is a file format.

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
    """Returns how many blocks each axis gets.

    No block has over `block_size` values, or lies in two `shards`. Tokens' gradients differ by
    orders of magnitude, so a block stays within one token's values: within a row, or within a
    column of what is shaped like an output layer.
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
        own = _count_blocks(unit, block_size // values)
        counts[axis], values = parts * own, values * math.ceil(unit / own)
        if values >= (shortest if keeps_to_rows else enough):
            break
    return tuple(counts)


def to_blocks(x: jax.Array, counts: Shape) -> jax.Array:
    """Splits each axis of `x` into three, of which the first counts the blocks.

    Zeros fill the short blocks.
    """
    segments, padded, blocked = _make_views(x.shape, counts)
    spec = get_spec(x)
    if padded != segments:
        x = reshape(x, segments, _interleave(spec, 1))
        x = jnp.pad(x, [(0, new - old) for old, new in zip(segments, padded, strict=True)])
    return reshape(x, blocked, _interleave(spec, 2))


def spread(x: jax.Array, shape: Shape) -> jax.Array:
    """Returns an array of `shape` in which each value has its block's entry of the int32 `x`."""
    segments, padded, blocked = _make_views(shape, counts := x.shape)
    x = jnp.broadcast_to(jnp.expand_dims(x, list_inner_axes(x.ndim)), blocked)
    spec = get_spec(x)[::3]
    if padded != segments:
        x = jax.lax.slice(reshape(x, padded, _interleave(spec, 1)), [0] * len(padded), segments)
    x = reshape(x, shape, spec)
    if any(1 < count < size for count, size in zip(counts, shape, strict=True)):
        return x
    # XLA would move what follows before a mere broadcast, and store all of it for each block.
    axis = max(range(x.ndim), key=lambda axis: shape[axis] / counts[axis])
    return x | (jax.lax.broadcasted_iota(x.dtype, shape, axis) >> 31)


def list_inner_axes(ndim: int) -> list[int]:
    """Returns the axes of a result of `to_blocks` that run within a block."""
    return [axis for axis in range(3 * ndim) if axis % 3]


def get_spec(x: jax.Array) -> tuple[Any, ...]:
    """Returns the Explicit mesh axes of each axis of `x`, or `None` where it has none."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def reshape(x: jax.Array, shape: Shape, spec: tuple[Any, ...]) -> jax.Array:
    """Reshapes `x`, and shards the result as `spec` says if that names any mesh axis."""
    target = jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P(*spec)) if any(spec) else None
    return jnp.reshape(x, shape, out_sharding=target)


def _is_output_layer(rows: int, columns: int) -> bool:
    """Whether a matrix is shaped like a large output layer.

    A small one cannot be told from a table of a few wide rows.
    """
    is_large = columns >= 8000 or (columns >= 2048 and columns > 16 * rows)
    return rows >= 32 and is_large and _is_long(columns, rows)


def _is_long(size: int, other: int) -> bool:
    """Whether an axis may count tokens, beside the `other` of its matrix."""
    return size > 4 * other or size >= max(30_000, other + 1)


def _count_blocks(size: int, most: int) -> int:
    """Returns into how many blocks of at most `most` values to cut an axis of `size`.

    The blocks are equal, unless they would then be less than half as long as they may be.
    """
    block = find_divisor(size, most)
    return size // block if block >= most // 2 else math.ceil(size / most)


def find_divisor(size: int, most: int) -> int:
    """Returns the largest divisor of `size` that is at most `most`."""
    return max(factor for factor in range(1, min(size, most) + 1) if size % factor == 0)


def _make_views(shape: Shape, counts: Shape) -> tuple[Shape, Shape, Shape]:
    """Returns `shape` in segments, in segments of whole blocks, and in blocks."""
    segments, padded, blocked = [], [], []
    for size, count in zip(shape, counts, strict=True):
        parts, block = math.gcd(size, count), math.ceil(size / count)
        run = find_divisor(block, 32)  # The CPU would store the values to reduce a longer axis.
        segments += parts, size // parts
        padded += parts, count // parts * block
        blocked += count, block // run, run
    return tuple(segments), tuple(padded), tuple(blocked)


def _interleave(spec: tuple[Any, ...], others: int) -> tuple[Any, ...]:
    """Returns `spec` with `others` unsharded axes after each of its own."""
    return tuple(entry for own in spec for entry in (own, *[None] * others))
