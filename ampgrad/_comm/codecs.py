"""How values are compressed for an exchange."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad._base import arguments, dtypes

_LARGEST_BLOCK = 2**20  # Each leaf is padded to a whole block.


@dataclasses.dataclass(frozen=True)
class Codec:
    """A compression of your own, for the `codec` of `local_sgd` and `accumulate`.

    Each leaf is padded with zeros and cut into blocks. Only the bytes of the codes travel.

    Args:
        encode: Takes fp32 blocks of shape `[n, block_size]`, and returns the codes: a tree of
            arrays with leading size n, whose row i depends only on block i.
        decode: Takes the codes, and returns the blocks' approximation.
        block_size: Values per block, up to 2**20.
        error_feedback: Whether what a code misses is added to the next exchange, which takes 4
            bytes of state per param. A number from 0 to 1 is the share that is carried over.
        all_gather: Whether each replica sends its codes to all the others, in one collective. By
            default it sends each a share, whose mean is coded again and gathered. For R replicas
            this sends R/2 times those bytes, but codes nothing twice.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> signs = ampgrad.Codec(
        ...     encode=lambda x: (jnp.packbits(x > 0, axis=1), jnp.abs(x).mean(1, keepdims=True)),
        ...     decode=lambda codes: (2.0 * jnp.unpackbits(codes[0], axis=1) - 1) * codes[1],
        ...     error_feedback=True,
        ... )
        >>> signs.bits_per_value
        1.5
    """

    encode: Callable[[jax.Array], optax.ArrayTree]
    decode: Callable[..., jax.Array]
    block_size: int = 64
    error_feedback: bool | float = False
    all_gather: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        arguments.parse_boolean("all_gather", self.all_gather)
        check_block_size(self.block_size)
        if not isinstance(self.error_feedback, bool | np.bool_):
            arguments.parse_number(
                "error_feedback", self.error_feedback, lambda x: 0 <= x <= 1, "a boolean, or 0 to 1"
            )
        for name in "encode", "decode":
            if not callable(function := getattr(self, name)):
                raise TypeError(f"{name}={function!r} is not callable. Pass a function.")
        for blocks in 2, 3:  # Two sizes, so that a fixed leading size cannot pass.
            codes = self.describe_codes(blocks)
            shapes = [leaf.shape for leaf in jax.tree.leaves(codes)]
            if {shape[:1] for shape in shapes} != {(blocks,)}:
                raise ValueError(
                    f"encode returned shapes {shapes} for {blocks} blocks. Return arrays with one "
                    "row for each block."
                )
            shape = getattr(jax.eval_shape(self.decode, codes), "shape", None)
            if shape != (blocks, self.block_size):
                raise ValueError(
                    f"decode returned shape {shape} for {blocks} blocks of {self.block_size}. "
                    "Return one array shaped like the argument of encode."
                )

    @property
    def keeps_residual(self) -> bool:
        return arguments.is_traced(self.error_feedback) or bool(self.error_feedback)

    @property
    def bits_per_value(self) -> float:
        """The size of the codes, block scales included."""
        codes = jax.tree.leaves(self.describe_codes(1))
        return 8 * sum(x.size * x.dtype.itemsize for x in codes) / self.block_size

    def describe_codes(self, blocks: int) -> optax.ArrayTree:
        """Returns the shapes and dtypes of the codes of so many blocks."""
        shape = blocks, int(self.block_size)
        return jax.eval_shape(self.encode, jax.ShapeDtypeStruct(shape, jnp.float32))


def quantize(bits: int, *, error_feedback: bool | float = True, block_size: int = 64) -> Codec:
    """A codec that sends `bits` per value, and a 16-bit scale per block.

    The levels are evenly spaced, and include zero and the block's largest magnitude. So zeros stay
    zeros, and an outlier coarsens only its own block.

    Args:
        bits: 8, 4 or 2.
        error_feedback: As for `Codec`.
        block_size: Values per scale, up to 2**20.

    Returns:
        A `Codec`, for the `codec` of `local_sgd` or `accumulate`.

    References:
        Thérien et al., "MuLoCo", 2025, arXiv:2505.23725, on error feedback.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> codec = ampgrad.quantize(4, block_size=4)
        >>> print(codec.decode(codec.encode(jnp.array([[-8.0, 0.0, 2.3, 6.8]]))))
        [[-8.  0.  2.  7.]]
    """
    bits = arguments.parse_static_integer("bits", bits, minimum=1)
    if bits not in (8, 4, 2):
        raise ValueError(f"bits={bits} is not supported. Pass 8, 4 or 2.")
    if check_block_size(block_size) * bits % 8:
        raise ValueError(
            f"block_size={block_size} values of {bits} bits do not fill whole bytes. Pass a "
            f"multiple of {8 // bits}."
        )
    encode, decode = (
        functools.partial(_encode_levels, bits),
        functools.partial(_decode_levels, bits),
    )
    return Codec(encode, decode, block_size, error_feedback)


def _encode_levels(bits: int, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each block's values as levels of `bits`, packed into bytes, and its bf16 scale."""
    half = 2 ** (bits - 1)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    # Codes run from -half to half - 1. The scale's sign gives the longer side to the extreme.
    scale = dtypes.round_to(jnp.where(-low >= high, low, high) / -half, jnp.bfloat16)
    codes = jnp.clip(jnp.round(blocks / jnp.where(scale == 0, 1, scale)), -half, half - 1)
    parts = jnp.split((codes + half).astype(jnp.uint8), 8 // bits, axis=1)
    packed = functools.reduce(jnp.bitwise_or, (x << (bits * i) for i, x in enumerate(parts)))
    return packed, scale.astype(jnp.bfloat16)


def _decode_levels(bits: int, codes: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Returns the fp32 blocks that `_encode_levels` has coded."""
    packed, scale = codes
    # A broadcast fuses into whatever reads the values, where a concatenation would be stored.
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[None, :, None]
    parts = (packed[:, None] >> shifts) & (2**bits - 1)
    levels = parts.reshape(len(packed), -1).astype(jnp.float32) - 2 ** (bits - 1)
    return levels * scale.astype(jnp.float32)


def _encode_bf16(blocks: jax.Array) -> jax.Array:
    return dtypes.round_to(blocks, jnp.bfloat16).astype(jnp.bfloat16)


def check_block_size(size: Any) -> int:
    """Returns `size` as an integer, or raises if it is no valid block size."""
    return arguments.parse_static_integer("block_size", size, minimum=1, maximum=_LARGEST_BLOCK)


def parse_codec(codec: Any) -> Codec | None:
    """Returns the `Codec` that a user's `codec` argument means, or raises."""
    if codec is None or isinstance(codec, Codec):
        return codec
    name = codec if isinstance(codec, str) else getattr(codec, "__name__", str(codec))
    if name in ("bf16", "bfloat16"):
        return Codec(_encode_bf16, dtypes.widen, block_size=1)
    why = (
        " Small values underflow in fp16; bf16 is as short." if name in ("fp16", "float16") else ""
    )
    raise ValueError(
        f"codec={codec!r} is not a codec.{why} Pass 'bf16', ampgrad.quantize(bits) or an "
        "ampgrad.Codec."
    )
