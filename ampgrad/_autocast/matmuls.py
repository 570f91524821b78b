"""What a matmul asks for, and the form with 16-bit operands and an fp32 result."""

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
from ampgrad._jaxpr.primitives import MATMULS, MOVEMENT, names
from ampgrad._jaxpr.steps import FP32, Program, Step, Value, flattened

_DEFAULT_PRECISIONS = None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT
_PASSING = MOVEMENT | names("name pvary reshard sharding_constraint")
_LINEAR = _PASSING | names("add add_any sub neg select_n")
_DEQUANTIZING = MOVEMENT | names("mul div")
# A result beyond fp16's range is no surprise before these.
_SHRINKING = names("div log log1p log2 sqrt rsqrt cbrt reduce_sum")


def is_sum_of_products(step_name: str, params: dict[str, Any], shapes: Sequence[Any]) -> bool:
    """Whether a `dot_general` is only an outer or an inner product, which no matmul unit speeds up.

    The first multiplies positions by frequencies; the second is how squared norms overflow.
    """
    if step_name != "dot_general":
        return False
    summed = (shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    return all(length == 1 for length in summed) or _free_sizes(params, shapes) == (1, 1)


def is_layer(step: Step) -> bool:
    """Whether it has the shape of a layer's matmul."""
    shapes = [x.shape for x in step.operands]
    return step.name in MATMULS and not is_sum_of_products(step.name, step.params, shapes)


def is_vector(step: Step, side: int) -> bool:
    """Whether that operand has only axes that are summed over or batched."""
    shapes = [x.shape for x in step.operands]
    return step.name == "dot_general" and _free_sizes(step.params, shapes)[side] == 1


def _free_sizes(params: dict[str, Any], shapes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(
        math.prod(n for axis, n in enumerate(shape) if axis not in (*contracting, *batch))
        for shape, contracting, batch in zip(shapes, *params["dimension_numbers"], strict=True)
    )


def has_explicit_precision(params: dict[str, Any]) -> bool:
    precision = params.get("precision")
    entries = precision if isinstance(precision, tuple) else (precision,)
    return any(entry not in _DEFAULT_PRECISIONS for entry in entries)


def names_an_algorithm(params: dict[str, Any]) -> bool:
    is_algorithm = isinstance(params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return is_algorithm and has_explicit_precision(params)


def ask_for_fp32(steps: Sequence[Step], kept: Collection[Step]) -> None:
    """By default, fp32 operands are multiplied in bf16 on a TPU and in TF32 on a GPU."""
    for step in steps:
        if step.name not in MATMULS or step.params["precision"] is not None:
            continue
        if (step in kept or not is_layer(step)) and any(x.is_fp32 for x in step.operands):
            step.params = step.params | {"precision": (lax.Precision.HIGHEST,) * 2}


def of_dequantized_fp8(steps: Sequence[Step]) -> set[Step]:
    """Matmuls that XLA turns into FP8 ones. Flax has its own inside a `custom_jvp`."""
    values = _dequantized(steps)
    candidates = (step for step in steps if step.name in MATMULS or step.name == "custom_jvp_call")
    return {step for step in candidates if sum(x in values for x in step.operands) == 2}


def _dequantized(steps: Sequence[Step]) -> set[Value]:
    values = set()
    for step in steps:
        if step.name == "custom_vjp_call":
            body = flattened(step.params["call_jaxpr"])
            inner = _dequantized(body.steps)
            values.update(x for x, y in zip(step.results, body.outputs, strict=True) if y in inner)
        elif step.name in _DEQUANTIZING and any(
            x in values or (x.is_float and x.dtype.itemsize == 1) for x in step.operands
        ):
            values.update(step.results)
    return values


def with_fp32_results(
    program: Program, policy: Policy, runs_in_fp32: Callable[[Step], bool]
) -> set[Step]:
    """The matmuls whose results must not be rounded.

    `jnp.matmul` and `jnp.einsum` fill in `preferred_element_type`, so a `dot_general` does not show
    whether its author asked for fp32, and its uses decide. An fp32 result costs nothing where it is
    returned, and is needed where it is scaled down, as attention's scores are. So is a product of
    quantized codes, which means little before its scale.
    """
    # bf16 has the range of fp32, and the CPU lacks this form of its matmul for some shapes.
    if policy.dtype != jnp.float16:
        return set()
    returned, codes = set(program.outputs), _codes(program.steps)
    spared: dict[Value, bool] = dict.fromkeys(returned, True)  # Whether every use shrinks it.
    chosen = set()
    for step in reversed(program.steps):
        is_returned = not returned.isdisjoint(step.results)
        uses = [spared[x] for x in step.results if x in spared]
        if not uses:
            continue
        may_ask = step.name in MATMULS and step.params["preferred_element_type"] == FP32
        if may_ask and (step.name != "dot_general" or is_returned or all(uses)):
            chosen.add(step)
        if step.name in MATMULS and not codes.isdisjoint(step.operands[:2]):
            chosen.add(step)
        is_free = step.name not in policy.moved
        if is_free and is_returned and step.name in _PASSING:
            returned.update(step.operands)
        for index, operand in enumerate(step.operands):
            spares = is_free and _spares(step, index, all(uses), runs_in_fp32)
            spared[operand] = spared.get(operand, True) and spares
    return chosen


def _codes(steps: Sequence[Step]) -> set[Value]:
    """Quantized arrays, and their copies in wider dtypes."""
    values = {x for step in steps for x in step.operands if x.is_quantized}
    for step in steps:
        if step.name in _PASSING and step.operands[0] in values:
            values.update(step.results)
    return values


def _spares(step: Step, index: int, is_spared: bool, runs_in_fp32: Callable[[Step], bool]) -> bool:
    """Whether an operand can be beyond fp16's range, and yet be needed in 16 bits nowhere."""
    if step.name == "mul" or (step.name == "div" and index == 0):
        other = step.operands[1 - index]
        if other.fill is not None:  # Halving, as in GELU, gains too little.
            size = abs(other.fill)
            return is_spared or (size < 0.5 if step.name == "mul" else size > 2)
        if other.size == 1:
            return True
    if step.name in _SHRINKING:
        return runs_in_fp32(step)
    return is_spared and step.name in _LINEAR


def bind_with_fp32_result(step: Step, arrays: list[Any]) -> Sequence[Any]:
    """JAX's own derivative would give the backward matmuls an fp32 operand."""

    @jax.custom_jvp
    def result(product: Any, *operands: Any) -> Any:
        return product

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        operands = primals[1:]
        terms = [
            step.bind([*operands[:index], tangent, *operands[index + 1 :]])[0]
            for index, tangent in enumerate(tangents[1:3])
            if not isinstance(tangent, SymbolicZero)
        ]
        if not terms:
            return result(*primals), tangents[0]
        return result(*primals), functools.reduce(operator.add, (x.astype(FP32) for x in terms))

    result.defjvp(rule, symbolic_zeros=True)
    # Outside the custom function, where a checkpoint's policy can see the matmul.
    (product,) = step.bind(arrays, preferred_element_type=FP32)
    return [result(product, *arrays)]
