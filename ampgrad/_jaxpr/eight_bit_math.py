"""The arithmetic of a matmul in 8 bits: its scales, its codes and their product.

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

from ampgrad._jaxpr.ops import FP32
from ampgrad._sharding.layout import count_shards

FORMATS = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
# What an operand is to its layer. The result is the third, and a cotangent counts as its primal.
ROLES = INPUT, WEIGHT, OUTPUT = "input", "weight", "output"
_LEVELS = 127  # Of int8, on each side of zero.
LONGEST_ROW = 2**31 // _LEVELS**2  # Whose sum int32 always holds.
_EXPONENT = 0x7F800000  # Its bits in fp32.
_BLOCK = 128  # The most features that are rotated together.


class Coded(NamedTuple):
    codes: Any
    scale: Any  # In fp32, with the same axes. One that is not finite passes that on.


class Axes(NamedTuple):
    """An operand's axes."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]


def sort_axes(ndim: int, side: int, params: dict[str, Any]) -> Axes:
    contracted, batch = (tuple(map(int, x[side])) for x in params["dimension_numbers"])
    return Axes(batch, tuple(x for x in range(ndim) if x not in contracted + batch), contracted)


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
        return _choose_power(_find_peak(x, row), FORMATS["fp8"])
    return _choose_step(x, row)


def make_codes(x: Any, scale: Any, side: int, params: dict[str, Any]) -> Any:
    if params["format"] == "fp8":
        codes = _round(x, FORMATS["fp8"], 1 / scale)
    else:
        codes = _round_to_levels(x, scale)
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
    roots = [jnp.sqrt(_find_peak(x, own.free)) for x, own in zip(operands, axes, strict=True)]
    least = np.sqrt(jnp.finfo(FP32).tiny)
    return [
        x.astype(FP32)
        * (_align(roots[1 - side], x, side, params) / jnp.maximum(roots[side], least))
        for side, x in enumerate(operands)
    ]


def _find_peak(x: Any, axes: Sequence[int]) -> Any:
    """Returns the largest magnitudes, with a NaN as infinite.

    It compares bits, since a maximum of floats across devices may pass over a NaN.
    """
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits = (x.view(unsigned) & np.iinfo(unsigned).max // 2).max(axes, keepdims=True, initial=0)
    return jnp.minimum(bits, np.array(np.inf, x.dtype).view(unsigned)).view(x.dtype).astype(FP32)


def _choose_step(x: Any, contracted: Sequence[int]) -> Any:
    """Returns int8's scale. Past `LONGEST_ROW`, it may be coarser, so that int32 holds any sum.

    A sum of products is at most the product of the rows' norms, to which rounding adds a little.
    """
    peak, length = _find_peak(x, contracted), math.prod(x.shape[axis] for axis in contracted)
    if not jax.export.is_symbolic_dim(length) and length <= LONGEST_ROW:
        return _finish_scale(peak / _LEVELS)
    shares = x.astype(FP32) / jnp.maximum(peak, jnp.finfo(FP32).tiny)
    norm = jnp.sqrt(jnp.square(shares).sum(contracted, keepdims=True))
    allowed = 0.99 * 2**15.5 - jnp.sqrt(jnp.asarray(length, FP32)) / 2
    return _finish_scale(peak * jnp.maximum(1 / _LEVELS, norm / allowed))


def _finish_scale(scale: Any) -> Any:
    """Keeps a scale above zero, and out of its users' kernels, which then compile much sooner."""
    return lax.optimization_barrier(jnp.maximum(scale, jnp.finfo(FP32).tiny))


def _choose_power(peak: Any, dtype: Any) -> Any:
    """Returns the power of two that brings `peak` to just under half of the format's range.

    A power of two rounds nothing, so a loss scale changes no code.
    """
    floor = (peak.view(jnp.uint32) & _EXPONENT).view(FP32)
    return _finish_scale(floor * 2.0 ** (2 - jnp.finfo(dtype).maxexp))


def _round(x: Any, dtype: Any, *factors: Any) -> Any:
    """Returns `x` times these powers of two, in an FP8 `dtype`."""
    exact = x.dtype if x.dtype == jnp.bfloat16 else FP32  # XLA may store what lies between.
    for factor in factors:
        x = x.astype(exact) * factor.astype(exact)
    # XLA may compute `x` twice, with other roundings, and a code past the largest would be NaN.
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest).astype(dtype)


def _round_to_levels(x: Any, step: Any) -> Any:
    return jnp.round(jnp.clip(x.astype(FP32) * (1 / step), -_LEVELS, _LEVELS)).astype(jnp.int8)


def _encode_cotangent(x: Any, side: int, absorbed: Any, params: dict[str, Any]) -> Coded:
    """Codes a cotangent times the other operand's scales.

    In FP8, both of a layer's gradients start from each token's peak, so that one pass finds it.
    """
    own, absorbed = sort_axes(x.ndim, side, params), _align(absorbed, x, side, params)
    if params["format"] == "int8":
        x = x.astype(FP32) * absorbed
        step = _choose_step(x, own.contracted)
        return Coded(_round_to_levels(x, step), step)
    if WEIGHT in params["roles"]:
        peak = _find_peak(x, own.contracted) * _find_peak(absorbed, own.contracted)
    else:
        peak = _find_peak(_find_peak(x, own.free) * absorbed, own.contracted)
    scale = _choose_power(peak, jnp.float8_e5m2)
    return Coded(_round(x, jnp.float8_e5m2, absorbed, 1 / scale), scale)


def _multiply_codes(operands: list[Coded], params: dict[str, Any], dtype: Any) -> Any:
    """XLA keeps a matmul in FP8 only if each scale is a scalar, or is applied after it."""
    if params["format"] == "int8":
        precision, total = None, jnp.int32
    else:  # By default, cuBLAS sums in fewer bits. fp16 cannot hold a product of codes.
        precision, total = lax.Precision.HIGHEST, dtype if dtype == jnp.bfloat16 else FP32
        if WEIGHT not in params["roles"] and all(
            x.scale is None or x.scale.size == 1 for x in operands
        ):
            operands = _scale_first(operands, params["roles"])
    lhs, rhs = (x.codes for x in operands)
    product = lax.dot_general(
        lhs, rhs, params["dimension_numbers"], precision, total, out_sharding=params["out_sharding"]
    )
    for side, (_, scale) in enumerate(operands):
        if scale is not None:
            batch, free, _ = sort_axes(scale.ndim, side, params)
            first = product.ndim - len(free) if side else len(batch)
            places = *range(len(batch)), *range(first, first + len(free))
            product = product.astype(FP32) * _place(scale, batch + free, places, product)
    return product.astype(dtype)


def _scale_first(operands: list[Coded], roles: Sequence[str]) -> list[Coded]:
    """Writes scalar scales so that cuBLAS applies them, and can add the product into a sum.

    They go to the input, since XLA would merge the matmuls that share one into a wide matmul.
    """
    arrays = [x.codes.astype(jnp.bfloat16) for x in operands]
    scale: Any = math.prod(x.scale.squeeze() for x in operands if x.scale is not None)
    arrays[roles.index(INPUT)] *= scale.astype(jnp.bfloat16)
    return [Coded(x, None) for x in arrays]


def _align(factor: Any, x: Any, side: int, params: dict[str, Any]) -> Any:
    """Turns a factor along the other operand's contraction into one for `x`."""
    own, other = sort_axes(x.ndim, side, params), sort_axes(factor.ndim, 1 - side, params)
    return _place(factor, other.batch + other.contracted, own.batch + own.contracted, x)


def _place(scale: Any, axes: Sequence[int], places: Sequence[int], target: Any) -> Any:
    """Returns `scale` as a factor for `target`, with its own `axes` at `places`."""
    order = [axis for _, axis in sorted(zip(places, axes, strict=True))]
    others = [axis for axis in range(scale.ndim) if axis not in axes]
    scale = scale.transpose(*order, *others).squeeze(range(len(order), scale.ndim))
    scale = jnp.expand_dims(scale, [axis for axis in range(target.ndim) if axis not in places])
    sharding = jax.typeof(target).sharding
    if not sharding.mesh.explicit_axes:
        return scale
    names = (sharding.spec.partitions[i] if i in places else None for i in range(target.ndim))
    return jax.reshard(scale, sharding.update(spec=jax.P(*names)))
