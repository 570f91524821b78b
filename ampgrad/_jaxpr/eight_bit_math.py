"""The arithmetic of a matmul in 8 bits: how each operand is coded, and their product.

Each token's input has a scale of its own, and so has each output feature's column of a weight. In
the backward pass such scales vary along the contraction, and so go into the cotangent. In FP8 that
is e5m2, to have the range for it.

int8 has little range, and needs more against outliers. Its forward pass first rotates the features,
and the weight's gradient shares each token's magnitude between its two factors.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from ampgrad._jaxpr.dot_axes import align, place, sort_axes
from ampgrad._jaxpr.eight_bit_rounding import (
    choose_power,
    choose_step,
    find_peak,
    round_to_fp8,
    round_to_levels,
)
from ampgrad._jaxpr.ops import FP32
from ampgrad._sharding.layout import count_shards

FORMATS = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
# What an operand is to its layer. The result is the third, and a cotangent counts as its primal.
ROLES = INPUT, WEIGHT, OUTPUT = "input", "weight", "output"
_BLOCK = 128  # The most features that are rotated together.


class Coded(NamedTuple):
    codes: Any
    scale: Any  # In fp32, with the same axes. One that is not finite passes that on.


def find_row(ndim: int, side: int, params: dict[str, Any]) -> tuple[int, ...]:
    """Returns the axes along which an operand's values share a scale."""
    axes = sort_axes(ndim, side, params)
    return axes.free if _absorbs(params) else axes.contracted


def find_block(shape: Sequence[int], side: int, params: dict[str, Any]) -> tuple[int, int]:
    """Returns the axis that is rotated, and the length of its blocks, which is 1 if none is."""
    if params["format"] == "fp8" or OUTPUT in params["roles"]:
        return 0, 1
    contracted = sort_axes(len(shape), side, params).contracted[::-1]
    return max(((x, math.gcd(shape[x], _BLOCK)) for x in contracted), key=lambda x: x[1])


def rotate(x: Any, side: int, params: dict[str, Any]) -> Any:
    """Spreads each feature over its block. Rotating both operands leaves their product as it is.

    Trained models have a few features far larger than the rest, which would round those to zero.
    """
    axis, block = find_block(x.shape, side, params)
    if block == 1:
        return x
    # Hadamard's matrix, with Rudin and Shapiro's signs, so that a mean is spread out too.
    rows, columns = np.ogrid[:block, :block]
    signs = (-1.0) ** np.bitwise_count(rows & (columns ^ rows >> 1))
    matrix = np.asarray(signs / (block if params["roles"][side] == WEIGHT else 1), jnp.bfloat16)

    @jax.named_scope("rotation")
    def apply(x: Any) -> Any:
        blocks = x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])
        rotated = jnp.tensordot(blocks.astype(jnp.bfloat16), matrix, (axis + 1, 0))
        return jnp.moveaxis(rotated, -1, axis + 1).reshape(x.shape)

    sharding = jax.typeof(x).sharding
    if x.shape[axis] // block % count_shards(jax.typeof(x))[axis]:  # A block spans devices.
        names = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(apply, axes=names, out_sharding=sharding)(x)
    return apply(x)


def find_scale(x: Any, side: int, params: dict[str, Any]) -> Any:
    """Returns the scales of an operand that does not absorb the other's."""
    row = find_row(x.ndim, side, params)
    if params["format"] == "fp8":
        return choose_power(find_peak(x, row), FORMATS["fp8"])
    return choose_step(x, row)


def make_codes(x: Any, scale: Any, side: int, params: dict[str, Any]) -> Any:
    if params["format"] == "fp8":
        codes = round_to_fp8(x, FORMATS["fp8"], 1 / scale)
    else:
        codes = round_to_levels(x, scale)
    codes = lax.optimization_barrier(codes)  # A kernel that also transposes is slow to compile.
    if params["roles"][side] != WEIGHT:
        return codes
    # Or XLA would keep a transposed copy of all the wide weights.
    return with_layout_constraint(codes, Layout(tuple(range(x.ndim))))


def multiply(lhs: Any, rhs: Any, params: dict[str, Any], dtype: Any) -> Any:
    """Returns the product in `dtype`. The weight may come as `Coded`."""
    roles, operands = params["roles"], [lhs, rhs]
    absorbing = roles.index(OUTPUT) if _absorbs(params) else None
    if params["format"] == "int8" and WEIGHT not in roles:
        operands = _balance(operands, params)
    for side, x in enumerate(operands):
        if side != absorbing and not isinstance(x, Coded):
            x = rotate(x, side, params)
            scale = find_scale(x, side, params)
            operands[side] = Coded(make_codes(x, scale, side, params), scale)
    if absorbing is not None:
        other = operands[1 - absorbing]
        operands[absorbing] = _encode_cotangent(operands[absorbing], absorbing, other.scale, params)
        operands[1 - absorbing] = Coded(other.codes, None)
    return _multiply_codes(operands, params, dtype)


def _absorbs(params: dict[str, Any]) -> bool:
    """Whether one operand is a cotangent that takes in the other's scales."""
    roles = params["roles"]
    return OUTPUT in roles and (params["format"] == "fp8" or WEIGHT in roles)


def _balance(operands: list[Any], params: dict[str, Any]) -> list[Any]:
    """Gives each token's input and cotangent the same peak, and leaves their product as it is.

    A token then takes up only as much of the scales as it adds to the weight's gradient.
    """
    axes = [sort_axes(x.ndim, side, params) for side, x in enumerate(operands)]
    roots = [jnp.sqrt(find_peak(x, own.free)) for x, own in zip(operands, axes, strict=True)]
    least = np.sqrt(jnp.finfo(FP32).tiny)
    return [
        x.astype(FP32) * (align(roots[1 - side], x, side, params) / jnp.maximum(roots[side], least))
        for side, x in enumerate(operands)
    ]


def _encode_cotangent(x: Any, side: int, absorbed: Any, params: dict[str, Any]) -> Coded:
    """Codes a cotangent times the other operand's scales.

    In FP8, both of a layer's gradients start from each token's peak, so that one pass finds it.
    """
    own, absorbed = sort_axes(x.ndim, side, params), align(absorbed, x, side, params)
    if params["format"] == "int8":
        x = x.astype(FP32) * absorbed
        step = choose_step(x, own.contracted)
        return Coded(round_to_levels(x, step), step)
    if WEIGHT in params["roles"]:
        peak = find_peak(x, own.contracted) * find_peak(absorbed, own.contracted)
    else:
        peak = find_peak(find_peak(x, own.free) * absorbed, own.contracted)
    scale = choose_power(peak, jnp.float8_e5m2)
    return Coded(round_to_fp8(x, jnp.float8_e5m2, absorbed, 1 / scale), scale)


def _multiply_codes(operands: list[Coded], params: dict[str, Any], dtype: Any) -> Any:
    """Applies the scales last. Even a scalar one that came first would widen a Triton matmul."""
    if params["format"] == "int8":
        precision, total = None, jnp.int32
    else:  # By default, cuBLAS sums in fewer bits. fp16 cannot hold a product of codes.
        precision, total = lax.Precision.HIGHEST, dtype if dtype == jnp.bfloat16 else FP32
    lhs, rhs = (x.codes for x in operands)
    product = lax.dot_general(
        lhs, rhs, params["dimension_numbers"], precision, total, out_sharding=params["out_sharding"]
    )
    for side, (_, scale) in enumerate(operands):
        if scale is not None:
            batch, free, _ = sort_axes(scale.ndim, side, params)
            if all(scale.shape[axis] == 1 for axis in free):  # Such axes cannot be sharded.
                free = ()
            first = product.ndim - len(free) if side else len(batch)
            places = *range(len(batch)), *range(first, first + len(free))
            product = product.astype(FP32) * place(scale, batch + free, places, product)
    return product.astype(dtype)
