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
from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr.primitives import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE_MATHS,
    MATMULS,
    MOVEMENT,
    SELECTION,
    names,
)
from ampgrad._jaxpr.steps import FP32, Program, Step, Value

_ELEMENTWISE = (
    (ARITHMETIC | COMPARISONS | ELEMENTWISE_MATHS | MOVEMENT | SELECTION)
    - names("argmax argmin reduce_max reduce_min")
) | names("custom_jvp_call jit name pvary reshard sharding_constraint")
# XLA fuses the derivative of any other activation, such as ReLU or SiLU, into the bias's sum by
# itself. The barrier would then only add a pass.
_COSTLY = names("erf erfc tanh")


def bias_adds(program: Program, narrow: Narrowing, exempt: Collection[Step]) -> dict[Step, Value]:
    """Each add of a bias to a 16-bit value before an activation, with that value.

    The sum must reach nothing but 16-bit matmuls, which rules out residuals, norms and losses.
    """
    before_activations = _before_activations(program, narrow, exempt)
    rounded = {x for step in narrow.steps for x in step.results if x in narrow.values}
    found = {}
    for step in program.steps:
        if step.name != "add" or step in narrow.steps or step in exempt:
            continue
        bias, product = sorted(step.operands, key=lambda operand: operand.size)
        is_bias = bias.fill is None and bias.size < product.size == step.results[0].size
        is_rounded = product in rounded or step.rule is bind_with_fp32_tangents
        if is_bias and is_rounded and step.results[0] in before_activations:
            found[step] = product
    return found


def _before_activations(
    program: Program, narrow: Narrowing, exempt: Collection[Step]
) -> set[Value]:
    needed_wide, found = set(program.outputs), set()
    for step in reversed(program.steps):
        if step.name in MATMULS and (step in narrow.steps or step.results[0].is_half):
            continue
        inner = {step.name, *(eqn.primitive.name for eqn in nested_equations(step.params))}
        is_wide = step in exempt or not inner <= _ELEMENTWISE
        if is_wide or not needed_wide.isdisjoint(step.results):
            needed_wide.update(step.operands)
        elif not (inner.isdisjoint(_COSTLY) and found.isdisjoint(step.results)):
            found.update(step.operands)
    return found - needed_wide


def add_bias(step: Step, arrays: list[Any]) -> Sequence[Any]:
    (dtype,) = {operand.dtype for operand in step.operands if operand.is_half}
    (total,) = step.bind([lax.convert_element_type(array, FP32) for array in arrays])
    return [lax.convert_element_type(_with_rounded_gradient(dtype, total), step.results[0].dtype)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_rounded_gradient(dtype: np.dtype, array: jax.Array) -> jax.Array:
    return array


@_with_rounded_gradient.defjvp
def _round_tangent(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Without the barrier, XLA deletes the two casts as excess precision.
    rounded = lax.optimization_barrier(tangents[0].astype(dtype))
    return _with_rounded_gradient(dtype, *primals), rounded.astype(FP32)
