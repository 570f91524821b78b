"""A codec's codes as one array of integers, with a long row for each replica.

Integers, because the CPU backend would widen floats to fp32. Long rows, because a TPU pads the last
axis to 128: a code that is wider than the others is therefore cut into planes by shifts, where a
bitcast would add a last axis of 2 or 4.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base.trees import Tree


def pack(codes: Tree, rows: int) -> jax.Array:
    """Packs `codes` into `rows` rows of integers, each with an equal share of the blocks."""
    leaves, planes = list(map(_to_unsigned, jax.tree.leaves(codes))), []
    word = min(map(_count_bits, leaves))
    for code in leaves:
        code = _invert_if_cut(code.reshape(rows, -1), word)
        planes += [
            (code >> shift).astype(_make_uint(word)) for shift in range(0, _count_bits(code), word)
        ]
    # Or XLA may skip a rounding in the sender's own decoding, and the residual would miss it.
    return lax.optimization_barrier(jnp.concatenate(planes, axis=1))


def unpack(packed: jax.Array, like: Tree) -> Tree:
    """Returns the codes of all rows, end to end. `like` has the types of one row's codes."""
    word, shapes = _count_bits(packed), jax.tree.leaves(like)
    sizes = [shape.size for shape in shapes for _ in range(0, _count_bits(shape), word)]
    planes = iter(lax.split(packed, sizes, axis=1))

    def read_code(shape: jax.ShapeDtypeStruct) -> jax.Array:
        own = itertools.islice(planes, _count_bits(shape) // word)
        parts = (x.astype(_make_uint(_count_bits(shape))) << (word * i) for i, x in enumerate(own))
        bits = _invert_if_cut(functools.reduce(jnp.bitwise_or, parts), word)
        bits = bits.reshape(len(packed) * shape.shape[0], *shape.shape[1:])
        return _from_unsigned(bits, shape.dtype)

    return jax.tree.map(read_code, like)


def _invert_if_cut(bits: jax.Array, word: int) -> jax.Array:
    """Inverts `bits` if they are wider than a `word`, and so will be cut into planes.

    That keeps the low byte of a 16-bit float from being stored straight after its rounding.
    NVIDIA's assembler, in CUDA 12.9 and 13.0, would store the float's value as an integer instead.
    """
    return ~bits if _count_bits(bits) > word else bits


def _to_unsigned(code: jax.Array) -> jax.Array:
    """Returns the bits of `code` as unsigned integers. A code of fewer than 8 bits takes a byte."""
    if code.dtype != bool:
        code = lax.bitcast_convert_type(code, _make_uint(jax.dtypes.itemsize_bits(code.dtype)))
    return code.astype(_make_uint(_count_bits(code)))


def _from_unsigned(bits: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if jnp.issubdtype(dtype, bool):
        return bits != 0
    return lax.bitcast_convert_type(bits.astype(_make_uint(jax.dtypes.itemsize_bits(dtype))), dtype)


def _count_bits(code: jax.Array | jax.ShapeDtypeStruct) -> int:
    return 8 * code.dtype.itemsize


def _make_uint(bits: int) -> jnp.dtype:
    return jnp.dtype(f"uint{bits}")
