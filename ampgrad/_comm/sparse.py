"""A codec that sends only the largest values of each block."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import arguments, dtypes
from ampgrad._comm.codecs import Codec, check_block_size

_REFITS = 3


def sparsify(
    density: float | np.floating,
    *,
    bits: int | np.integer = 2,
    error_feedback: bool | float = 0.95,
    block_size: int = 4096,
) -> Codec:
    """A codec that sends the largest values of each block, in `bits` each, and their positions.

    A position takes about 2 + log₂(1 / density) bits. A value is its sign and one of evenly spaced
    magnitudes, which are fitted to the block. Zeros stay zeros. Each replica's codes go to all the
    others, because a mean of sparse blocks is not sparse.

    Args:
        density: The share of the values that is sent, rounded to a whole number for each block.
        bits: Per value, from 1 to 8. With 1, all of a block's values have the same magnitude.
        error_feedback: As for `Codec`. It is what sends the other values later.
        block_size: Values that compete for being sent, up to 2**20. A smaller leaf takes a whole
            block.

    Returns:
        A `Codec`, for the `codec` of `local_sgd` or `accumulate`.

    References:
        Sarfi et al., "Communication Efficient LLM Pre-training with SparseLoCo", 2025,
        arXiv:2508.15706.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> codec = ampgrad.sparsify(0.5, block_size=6)
        >>> print(codec.decode(codec.encode(jnp.array([[0.5, -8.0, 0.0, 3.0, 0.25, 2.0]]))))
        [[ 0.  -8.   0.   2.5  0.   2.5]]
        >>> round(ampgrad.sparsify(1 / 32).bits_per_value, 2)
        0.29
    """
    if arguments.is_traced(density):
        raise TypeError(
            "density is traced, but decides the shapes of arrays. Pass a Python float; for "
            "optax.inject_hyperparams, list it in static_args."
        )
    density = arguments.parse_number(
        "density", density, lambda x: 0 < x <= 1, "a share such as 0.03"
    )
    size = check_block_size(block_size)
    if (bits := arguments.parse_static_integer("bits", bits, minimum=1)) > 8:
        raise ValueError(f"bits={bits} is not supported. Pass 1 to 8.")
    if not (kept := round(density * size)):
        raise ValueError(
            f"density={density} keeps no value of a block of {size}. Raise density or block_size."
        )
    top = _TopK(size, kept, bits)
    return Codec(top.encode, top.decode, size, error_feedback, all_gather=True)


class _TopK(NamedTuple):
    """Codes the `kept` largest values of each block of `size`, with `bits` for each value.

    Positions are sorted, and coded as by Elias and Fano. Their low bits are written out. The i-th
    sets mark number i + its high bits. A slot without a mark is unused, so a block with few values
    that are not zero sends only those.
    """

    size: int
    kept: int
    bits: int

    @property
    def low_bits(self) -> int:
        return int(math.log2(self.size / self.kept))

    @property
    def marks(self) -> int:
        return self.kept + ((self.size - 1) >> self.low_bits)

    @property
    def width(self) -> int:
        """The bits of a slot: the low bits of its position, its level and its sign."""
        return self.low_bits + self.bits

    def encode(self, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        largest, positions = lax.top_k(jnp.abs(blocks), self.kept)
        positions = jnp.sort(jnp.where(largest != 0, positions, self.size))
        is_used = positions < self.size
        values = jnp.take_along_axis(blocks, positions, 1, mode="fill", fill_value=0)
        levels, grid = _fit_levels(jnp.abs(values), is_used, 2 ** (self.bits - 1))

        places = jnp.where(is_used, (positions >> self.low_bits) + self._number_slots(), self.marks)
        marks = _spread(jnp.ones_like(places, jnp.uint8), places, self.marks, 0)
        slots = (positions << self.bits) | (levels << 1) | (values < 0).astype(jnp.int32)
        digits = (slots[..., None] >> self._number_digits()) & 1
        digits = digits.astype(jnp.uint8).reshape(len(blocks), self.kept * self.width)
        return jnp.packbits(jnp.concatenate([marks, digits], 1), 1), grid

    def decode(self, codes: tuple[jax.Array, jax.Array]) -> jax.Array:
        packed, grid = codes
        digits = jnp.unpackbits(packed, 1, self.marks + self.kept * self.width).astype(jnp.int32)
        marks, digits = jnp.split(digits, [self.marks], 1)
        slots = (digits.reshape(len(packed), self.kept, self.width) << self._number_digits()).sum(2)

        ranks = jnp.where(marks == 1, jnp.cumsum(marks, 1) - 1, self.kept)
        numbers = lax.broadcasted_iota(jnp.int32, marks.shape, 1)
        places = _spread(numbers, ranks, self.kept, self.marks)  # Unused ones land past the block.
        positions = ((places - self._number_slots()) << self.low_bits) | (slots >> self.bits)

        lowest, spacing = jnp.split(grid.astype(jnp.float32), 2, 1)
        sizes = lowest + spacing * ((slots & (2**self.bits - 1)) >> 1).astype(jnp.float32)
        return _spread(jnp.where(slots & 1 == 1, -sizes, sizes), positions, self.size, 0)

    def _number_slots(self) -> jax.Array:
        return jnp.arange(self.kept, dtype=jnp.int32)[None]

    def _number_digits(self) -> jax.Array:
        return jnp.arange(self.width, dtype=jnp.int32)[None, None]


def _spread(values: jax.Array, positions: jax.Array, size: int, otherwise: int) -> jax.Array:
    """Returns rows of `size` with `values` at their `positions`. Those beyond it are dropped."""
    rows = jnp.full((len(values), size), otherwise, values.dtype)
    return jnp.put_along_axis(rows, positions, values, 1, inplace=False, mode="drop")


def _fit_levels(sizes: jax.Array, is_used: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Fits `count` evenly spaced levels to each row of magnitudes, by Lloyd's algorithm.

    Returns each magnitude's level, and each row's lowest level and spacing.
    """

    def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
        return x / jnp.where(divisor == 0, 1, divisor)

    def mean(x: jax.Array) -> jax.Array:
        used = is_used.sum(1, keepdims=True, dtype=jnp.float32)
        return divide(jnp.where(is_used, x, 0).sum(1, keepdims=True), used)

    def find_nearest(x: jax.Array, lowest: jax.Array, spacing: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(divide(x - lowest, spacing)), 0, count - 1)

    largest = sizes.max(1, keepdims=True)
    shares = divide(sizes, largest)  # So that no product overflows.
    lowest = jnp.where(is_used, shares, 1).min(1, keepdims=True)
    spacing = (1 - lowest) / max(count - 1, 1)
    for _ in range(_REFITS):
        levels = find_nearest(shares, lowest, spacing)
        centred = levels - mean(levels)
        spacing = divide(mean(centred * shares), mean(centred * centred))
        lowest = mean(shares) - spacing * mean(levels)
    grid = dtypes.round_to(largest * jnp.concatenate([lowest, spacing], 1), jnp.bfloat16)
    return find_nearest(sizes, *jnp.split(grid, 2, 1)).astype(jnp.int32), grid.astype(jnp.bfloat16)
