"""Decides which steps run in 16 bits."""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from ampgrad._autocast.matmuls import has_explicit_precision, is_layer, with_fp32_results
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.sums import overlaps
from ampgrad._jaxpr.primitives import ARITHMETIC, MATMULS, names
from ampgrad._jaxpr.steps import Program, Step, Value, flattened

# Leaves room for the other operand: 64 * 1024 already overflows fp16.
_LARGEST_LITERAL = 1024.0
# Their derivatives add up repeated rows, count ties, or wrap a rule that was traced in fp32.
# An outer `vmap` turns `dynamic_slice` into `gather`.
_SUMMING = names("gather dynamic_slice reduce_max reduce_min convert_element_type custom_jvp_call")
_BROADCASTING = names("add sub mul div max min clamp rem pow atan2 broadcast_in_dim tile pad")


@dataclasses.dataclass
class Narrowing:
    """A value can be narrow although its step computes in fp32. It is then rounded when needed."""

    steps: set[Step]
    values: set[Value]
    unrounded: Collection[Step]  # Matmuls whose results stay in fp32.


def narrowing(
    program: Program,
    policy: Policy,
    inputs: Collection[Value],
    exempt: Collection[Step],
    on_tangents: set[Step],
) -> Narrowing:
    """`inputs` are those that arrive in 16 bits. Steps `on_tangents` will be transposed.

    Arithmetic whose result is wanted in fp32 gains nothing from rounding it first, and can lose
    everything: `log(1 - sigmoid(x))` would be -inf. So a second pass leaves that in fp32.
    """
    hopeful = _propagate(program, policy, inputs, exempt)
    wanted_wide, kept = set(program.outputs), set(exempt)
    for step in reversed(program.steps):
        results = step.results
        if step.name in policy.half and step in hopeful.steps:
            continue
        if step.name in policy.moved and hopeful.values.issuperset(results):
            continue
        if not hopeful.values.issuperset(results) or not wanted_wide.isdisjoint(results):
            wanted_wide.update(step.operands)
            if step.name in ARITHMETIC:
                kept.add(step)

    def runs_in_fp32(step: Step) -> bool:
        return step in kept or not hopeful.values.issuperset(step.results)

    unrounded = with_fp32_results(program, policy, runs_in_fp32) - on_tangents
    return _propagate(program, policy, inputs, kept, unrounded)


def _propagate(
    program: Program,
    policy: Policy,
    inputs: Collection[Value],
    kept: Collection[Step],
    unrounded: Collection[Step] = (),
) -> Narrowing:
    narrow = Narrowing(set(), set(inputs), unrounded)
    for step in program.steps:
        if step in kept:
            continue
        if step.name in policy.half:
            is_chosen = _can_lower(step)
            runs_narrow = is_chosen and not (_has_body(step) or _broadcasts(step))
        elif step.name in policy.following or step.name == "custom_jvp_call":
            is_chosen = _can_follow(step, policy, narrow.values)
            runs_narrow = is_chosen and _is_safe_in_16_bits(step, policy.dtype)
        else:
            continue
        if runs_narrow:
            narrow.steps.add(step)
        if is_chosen and step not in unrounded:
            narrow.values.update(result for result in step.results if result.is_fp32)
    return narrow


def _can_lower(step: Step) -> bool:
    if not any(operand.is_fp32 for operand in step.operands) or _fixes_precision(step):
        return False
    if step.name not in MATMULS:
        return True
    return step.results[0].is_fp32 and is_layer(step)


def _can_follow(step: Step, policy: Policy, narrow: set[Value]) -> bool:
    """An fp32 array is never lowered to match its neighbour: it may be a mask or a position."""
    if narrow.isdisjoint(step.operands) or _fixes_precision(step):
        return False
    floats = [operand for operand in step.operands if operand.is_float]
    if step.name == "mul" and floats[0] is floats[-1]:
        return False
    if step.name == "convert_element_type":
        return step.results[0].is_fp32
    if step.name == "custom_jvp_call":
        return narrow.issuperset(floats) and _only_selects(step, policy)
    fits = _is_in_range if step.name in ARITHMETIC else _is_exact
    return all(
        operand in narrow or (operand.is_fp32 and fits(operand.fill, policy.dtype))
        for operand in floats
    )


def _is_safe_in_16_bits(step: Step, dtype: np.dtype) -> bool:
    """Otherwise the step computes in fp32, and only its result counts as narrow."""
    if not any(result.is_float for result in step.results) or step.name in MATMULS:
        return True
    if step.name in _SUMMING or _has_body(step) or overlaps(step):
        return False
    floats = [operand for operand in step.operands if operand.is_float]
    arrays = [operand for operand in floats if operand.fill is None]
    if len(arrays) > 1 or _broadcasts(step):  # An outer `vmap` may broadcast one array of two.
        return False
    if step.name == "div" and floats[1].fill is None:  # Its derivative squares the divisor.
        return False
    return all(_is_exact(operand.fill, dtype) for operand in floats if operand.fill is not None)


def _broadcasts(step: Step) -> bool:
    """A broadcast transposes to a sum, and a long sum in 16 bits stalls."""
    repeated = step.operands[1:] if step.name == "pad" else step.operands
    return step.name in _BROADCASTING and any(
        operand.is_float and operand.fill is None and operand.size < step.results[0].size
        for operand in repeated
    )


def _only_selects(step: Step, policy: Policy) -> bool:
    """Whether a function such as `relu` maps 16-bit values to 16-bit values exactly."""
    body = flattened(step.params["call_jaxpr"])
    if any(inner.name in policy.half or inner.name in ARITHMETIC for inner in body.steps):
        return False
    inputs = [value for value in body.inputs if value.is_fp32]
    return _propagate(body, policy, inputs, ()).values.issuperset(body.outputs)


def _fixes_precision(step: Step) -> bool:
    return has_explicit_precision(step.params) or step.params.get("out_dtype") is not None


def _has_body(step: Step) -> bool:
    """A reducer, such as that of `scatter-add`, was traced for fp32."""
    return any(True for _ in jaxprs_in_params(step.params))


def _is_in_range(number: float | None, dtype: np.dtype) -> bool:
    if number is None:
        return False
    smallest = float(jnp.finfo(dtype).tiny)
    return number == 0 or math.isinf(number) or smallest <= abs(number) <= _LARGEST_LITERAL


@functools.lru_cache(maxsize=1024)
def _is_exact(number: float | None, dtype: np.dtype) -> bool:
    return _is_in_range(number, dtype) and float(np.asarray(number, dtype)) == number
