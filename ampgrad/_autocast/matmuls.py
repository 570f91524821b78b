"""Classifies matmuls, and runs those with 16-bit operands and an fp32 result."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ampgrad._autocast.policy import Policy
from ampgrad._jaxpr.dot_axes import sort_axes
from ampgrad._jaxpr.ops import FP32, Op, Program, Value, flatten
from ampgrad._jaxpr.primitives import MATMULS, MOVEMENT, parse_names

_DEFAULT_PRECISIONS = None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT
_PASSING = MOVEMENT | parse_names("name pvary reshard sharding_constraint")
_LINEAR = _PASSING | parse_names("add add_any sub neg select_n")
_DEQUANTIZING = MOVEMENT | parse_names("mul div")
# A result beyond fp16's range is no surprise before these.
_SHRINKING = parse_names("div log log1p log2 sqrt rsqrt cbrt reduce_sum")


def is_sum_of_products(op_name: str, params: dict[str, Any], shapes: Sequence[Any]) -> bool:
    """Whether a `dot_general` is only an outer or an inner product, which no matmul unit speeds up.

    The first multiplies positions by frequencies; the second is how squared norms overflow.
    """
    if op_name != "dot_general":
        return False
    summed = (shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    return all(length == 1 for length in summed) or _measure_free_axes(params, shapes) == (1, 1)


def is_layer(op: Op) -> bool:
    """Whether an op is a matmul with the shape of a layer's: no mere inner or outer product."""
    shapes = [x.shape for x in op.operands]
    return op.name in MATMULS and not is_sum_of_products(op.name, op.params, shapes)


def is_vector(op: Op, side: int) -> bool:
    """Whether the operand on `side` has only axes that are summed over or batched."""
    shapes = [x.shape for x in op.operands]
    return op.name == "dot_general" and _measure_free_axes(op.params, shapes)[side] == 1


def _measure_free_axes(params: dict[str, Any], shapes: Sequence[Any]) -> tuple[int, ...]:
    """Returns each operand's size along the axes that are neither summed over nor batched."""
    return tuple(
        math.prod(shape[axis] for axis in sort_axes(len(shape), side, params).free)
        for side, shape in enumerate(shapes)
    )


def has_explicit_precision(params: dict[str, Any]) -> bool:
    """Whether a matmul asks for any precision or algorithm but the default."""
    precision = params.get("precision")
    entries = precision if isinstance(precision, tuple) else (precision,)
    return any(entry not in _DEFAULT_PRECISIONS for entry in entries)


def has_algorithm(params: dict[str, Any]) -> bool:
    """Whether a matmul's precision is a dot algorithm, which fixes the dtypes that it uses."""
    is_algorithm = isinstance(params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return is_algorithm and has_explicit_precision(params)


def ask_for_fp32(ops: Sequence[Op], kept: Collection[Op]) -> None:
    """Gives the highest precision to fp32 matmuls that are `kept`, or are not a layer's.

    By default, fp32 operands are multiplied in bf16 on a TPU and in TF32 on a GPU.
    """
    for op in ops:
        if op.name not in MATMULS or op.params["precision"] is not None:
            continue
        if (op in kept or not is_layer(op)) and any(x.is_fp32 for x in op.operands):
            op.params = op.params | {"precision": (lax.Precision.HIGHEST,) * 2}


def find_fp8_matmuls(ops: Sequence[Op]) -> set[Op]:
    """Returns the matmuls of two dequantized FP8 arrays, which XLA turns into FP8 matmuls.

    Flax has its own inside a `custom_jvp`, so such calls count too.
    """
    values = _find_dequantized(ops)
    candidates = (op for op in ops if op.name in MATMULS or op.name == "custom_jvp_call")
    return {op for op in candidates if sum(x in values for x in op.operands) == 2}


def _find_dequantized(ops: Sequence[Op]) -> set[Value]:
    """Returns the values that are FP8 arrays, only cast, moved or scaled."""
    values = set()
    for op in ops:
        if op.name == "custom_vjp_call":
            body = flatten(op.params["call_jaxpr"])
            inner = _find_dequantized(body.ops)
            values.update(x for x, y in zip(op.results, body.outputs, strict=True) if y in inner)
        elif op.name in _DEQUANTIZING and any(
            x in values or (x.is_float and x.dtype.itemsize == 1) for x in op.operands
        ):
            values.update(op.results)
    return values


def find_unrounded(program: Program, policy: Policy, runs_in_fp32: Callable[[Op], bool]) -> set[Op]:
    """Returns the matmuls whose results must not be rounded to fp16.

    `jnp.matmul` and `jnp.einsum` fill in `preferred_element_type`, so a `dot_general` does not show
    whether its author asked for fp32, and its uses decide. An fp32 result costs nothing where it is
    returned, and is needed where it is scaled down, as attention's scores are. So is a product of
    quantized codes, which means little before its scale.
    """
    # bf16 has the range of fp32, and the CPU lacks this form of its matmul for some shapes.
    if policy.dtype != jnp.float16:
        return set()
    returned, codes = set(program.outputs), _find_codes(program.ops)
    shrunk: dict[Value, bool] = dict.fromkeys(returned, True)  # Whether every use shrinks it.
    chosen = set()
    for op in reversed(program.ops):
        is_returned = not returned.isdisjoint(op.results)
        uses = [shrunk[x] for x in op.results if x in shrunk]
        if not uses:
            continue
        may_ask = op.name in MATMULS and op.params["preferred_element_type"] == FP32
        if may_ask and (op.name != "dot_general" or is_returned or all(uses)):
            chosen.add(op)
        if op.name in MATMULS and not codes.isdisjoint(op.operands[:2]):
            chosen.add(op)
        is_free = op.name not in policy.reclassed
        if is_free and is_returned and op.name in _PASSING:
            returned.update(op.operands)
        for index, operand in enumerate(op.operands):
            shrinks = is_free and _is_shrunk(op, index, all(uses), runs_in_fp32)
            shrunk[operand] = shrunk.get(operand, True) and shrinks
    return chosen


def _find_codes(ops: Sequence[Op]) -> set[Value]:
    """Returns the quantized arrays, and their copies in wider dtypes."""
    values = {x for op in ops for x in op.operands if x.is_quantized}
    for op in ops:
        if op.name in _PASSING and op.operands[0] in values:
            values.update(op.results)
    return values


def _is_shrunk(op: Op, index: int, is_shrunk: bool, runs_in_fp32: Callable[[Op], bool]) -> bool:
    """Whether an op scales down the operand at `index`, or hands it on to ops that all do.

    Such an operand may lie beyond fp16's range, and is needed in 16 bits nowhere. `is_shrunk` says
    that of the op's results.
    """
    if op.name == "mul" or (op.name == "div" and index == 0):
        other = op.operands[1 - index]
        if other.fill is not None:  # Halving, as in GELU, gains too little.
            size = abs(other.fill)
            return is_shrunk or (size < 0.5 if op.name == "mul" else size > 2)
        if other.size == 1:
            return True
    if op.name in _SHRINKING:
        return runs_in_fp32(op)
    return is_shrunk and op.name in _LINEAR


def bind_with_fp32_result(op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a matmul of 16-bit operands with an fp32 result, and its derivative in 16 bits.

    JAX's own derivative would give the backward matmuls an fp32 operand.
    """

    @jax.custom_jvp
    def attach_tangent(product: Any, *operands: Any) -> Any:
        return product

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        operands = primals[1:]
        terms = [
            op.bind([*operands[:index], tangent, *operands[index + 1 :]])[0]
            for index, tangent in enumerate(tangents[1:3])
            if not isinstance(tangent, SymbolicZero)
        ]
        if not terms:
            return attach_tangent(*primals), tangents[0]
        return attach_tangent(*primals), functools.reduce(
            operator.add, (x.astype(FP32) for x in terms)
        )

    attach_tangent.defjvp(rule, symbolic_zeros=True)
    # Outside the custom function, where a checkpoint's policy can see the matmul.
    (product,) = op.bind(arrays, preferred_element_type=FP32)
    return [attach_tangent(product, *arrays)]
