"""Keeps the bias add between a 16-bit matmul and an activation out of fp32 memory.

Forward, XLA fuses the add into the activation, so the sum is never stored and rounding it would
save nothing. Backward, the bias needs the activation's gradient in fp32 and the matmul needs it in
16 bits, and XLA stores both. Here the bias takes the matmul's copy, and sums that in fp32.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ampgrad._autocast.narrowing import Narrowing
from ampgrad._autocast.sums import bind_with_fp32_tangents
from ampgrad._jaxpr.ops import FP32, Op, Program, Value
from ampgrad._jaxpr.primitives import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE_MATHS,
    MATMULS,
    MOVEMENT,
    SELECTION,
    parse_names,
)

_ELEMENTWISE = (
    (ARITHMETIC | COMPARISONS | ELEMENTWISE_MATHS | MOVEMENT | SELECTION)
    - parse_names("argmax argmin reduce_max reduce_min")
) | parse_names("custom_jvp_call jit name pvary reshard sharding_constraint")
# XLA fuses the derivative of any other activation, such as ReLU or SiLU, into the bias's sum by
# itself. The barrier would then only add a pass.
_COSTLY = parse_names("erf erfc tanh")


def find_bias_adds(program: Program, narrow: Narrowing, exempt: Collection[Op]) -> dict[Op, Value]:
    """Maps each add of a bias before an activation to the 16-bit value that the bias is added to.

    The sum must reach nothing but 16-bit matmuls, which rules out residuals, norms and losses.
    """
    before_activations = _find_activation_inputs(program, narrow, exempt)
    rounded = {x for op in narrow.ops for x in op.results if x in narrow.values}
    found = {}
    for op in program.ops:
        if op.name != "add" or op in narrow.ops or op in exempt:
            continue
        bias, product = sorted(op.operands, key=lambda operand: operand.size)
        is_bias = bias.fill is None and bias.size < product.size == op.results[0].size
        is_rounded = product in rounded or op.rule is bind_with_fp32_tangents
        if is_bias and is_rounded and op.results[0] in before_activations:
            found[op] = product
    return found


def _find_activation_inputs(
    program: Program, narrow: Narrowing, exempt: Collection[Op]
) -> set[Value]:
    """Returns the values that reach a costly activation, and beyond it only 16-bit matmuls."""
    needed_wide, found = set(program.outputs), set()
    for op in reversed(program.ops):
        if op.name in MATMULS and (op in narrow.ops or op.results[0].is_half):
            continue
        inner = {op.name, *op.inner_primitives}
        is_wide = op in exempt or not inner <= _ELEMENTWISE
        if is_wide or not needed_wide.isdisjoint(op.results):
            needed_wide.update(op.operands)
        elif not (inner.isdisjoint(_COSTLY) and found.isdisjoint(op.results)):
            found.update(op.operands)
    return found - needed_wide


def add_bias(op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a bias add in fp32, and rounds the gradient of its result to 16 bits."""
    (dtype,) = {operand.dtype for operand in op.operands if operand.is_half}
    (total,) = op.bind([lax.convert_element_type(array, FP32) for array in arrays])
    return [lax.convert_element_type(_round_gradient(dtype, total), op.results[0].dtype)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round_gradient(dtype: np.dtype, array: jax.Array) -> jax.Array:
    """Returns `array` unchanged. Its gradient is rounded to `dtype`."""
    return array


@_round_gradient.defjvp
def _round_tangent(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Without the barrier, XLA deletes the two casts as excess precision.
    rounded = lax.optimization_barrier(tangents[0].astype(dtype))
    return _round_gradient(dtype, *primals), rounded.astype(FP32)
