"""Decides which ops run in 16 bits."""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from ampgrad._autocast.matmuls import find_unrounded, has_explicit_precision, is_layer
from ampgrad._autocast.policy import Policy
from ampgrad._autocast.sums import has_overlapping_windows
from ampgrad._jaxpr.ops import Op, Program, Value, flatten
from ampgrad._jaxpr.primitives import ARITHMETIC, MATMULS, parse_names

# Leaves room for the other operand: 64 * 1024 already overflows fp16.
_LARGEST_LITERAL = 1024.0
# Their derivatives add up repeated rows, count ties, or wrap a rule that was traced in fp32.
# An outer `vmap` turns `dynamic_slice` into `gather`.
_SUMMING = parse_names(
    "gather dynamic_slice reduce_max reduce_min convert_element_type custom_jvp_call"
)
_BROADCASTING = parse_names("add sub mul div max min clamp rem pow atan2 broadcast_in_dim tile pad")


@dataclasses.dataclass
class Narrowing:
    """The ops that run in 16 bits, and the values that may be held so.

    A value can be narrow although its op computes in fp32. It is then rounded when needed.
    """

    ops: set[Op]
    values: set[Value]
    unrounded: Collection[Op]  # Matmuls whose results stay in fp32.


def choose_narrowing(
    program: Program,
    policy: Policy,
    inputs: Collection[Value],
    exempt: Collection[Op],
    on_tangents: set[Op],
) -> Narrowing:
    """Decides which ops and values of `program` are in 16 bits.

    `inputs` arrive in 16 bits, `exempt` ops stay as they are, and ops `on_tangents` will be
    transposed.

    Arithmetic whose result is wanted in fp32 gains nothing from rounding it first, and can lose
    everything: `log(1 - sigmoid(x))` would be -inf. So a second pass leaves that in fp32.
    """
    hopeful = _propagate(program, policy, inputs, exempt)
    wanted_wide, kept = set(program.outputs), set(exempt)
    for op in reversed(program.ops):
        results = op.results
        if op.name in policy.half and op in hopeful.ops:
            continue
        if op.name in policy.reclassed and hopeful.values.issuperset(results):
            continue
        if not hopeful.values.issuperset(results) or not wanted_wide.isdisjoint(results):
            wanted_wide.update(op.operands)
            if op.name in ARITHMETIC:
                kept.add(op)

    def runs_in_fp32(op: Op) -> bool:
        return op in kept or not hopeful.values.issuperset(op.results)

    unrounded = find_unrounded(program, policy, runs_in_fp32) - on_tangents
    return _propagate(program, policy, inputs, kept, unrounded)


def _propagate(
    program: Program,
    policy: Policy,
    inputs: Collection[Value],
    kept: Collection[Op],
    unrounded: Collection[Op] = (),
) -> Narrowing:
    """Spreads 16 bits forward from `inputs` and the matmuls, through all ops but the `kept`."""
    narrow = Narrowing(set(), set(inputs), unrounded)
    for op in program.ops:
        if op in kept:
            continue
        if op.name in policy.half:
            is_chosen = _can_lower(op)
            runs_narrow = is_chosen and not (_has_body(op) or _has_broadcast(op))
        elif op.name in policy.following or op.name == "custom_jvp_call":
            is_chosen = _can_follow(op, policy, narrow.values)
            runs_narrow = is_chosen and _is_safe_in_16_bits(op, policy.dtype)
        else:
            continue
        if runs_narrow:
            narrow.ops.add(op)
        if is_chosen and op not in unrounded:
            narrow.values.update(result for result in op.results if result.is_fp32)
    return narrow


def _can_lower(op: Op) -> bool:
    """Whether an op of the policy's 16-bit class has fp32 operands that may be cast down."""
    if not any(operand.is_fp32 for operand in op.operands) or _has_fixed_precision(op):
        return False
    if op.name not in MATMULS:
        return True
    return op.results[0].is_fp32 and is_layer(op)


def _can_follow(op: Op, policy: Policy, narrow: set[Value]) -> bool:
    """Whether an op's float operands are all `narrow`, or constants that 16 bits can hold.

    An fp32 array is never lowered to match its neighbour: it may be a mask or a position.
    """
    if narrow.isdisjoint(op.operands) or _has_fixed_precision(op):
        return False
    floats = [operand for operand in op.operands if operand.is_float]
    if op.name == "mul" and floats[0] is floats[-1]:
        return False
    if op.name == "convert_element_type":
        return op.results[0].is_fp32
    if op.name == "custom_jvp_call":
        return narrow.issuperset(floats) and _is_selection(op, policy)
    fits = _is_in_range if op.name in ARITHMETIC else _is_exact
    return all(
        operand in narrow or (operand.is_fp32 and fits(operand.fill, policy.dtype))
        for operand in floats
    )


def _is_safe_in_16_bits(op: Op, dtype: np.dtype) -> bool:
    """Whether an op that follows its operands, and its derivative, can compute in 16 bits.

    If not, it computes in fp32, and only its result counts as narrow.
    """
    if not any(result.is_float for result in op.results) or op.name in MATMULS:
        return True
    if op.name in _SUMMING or _has_body(op) or has_overlapping_windows(op):
        return False
    floats = [operand for operand in op.operands if operand.is_float]
    arrays = [operand for operand in floats if operand.fill is None]
    if len(arrays) > 1 or _has_broadcast(op):  # An outer `vmap` may broadcast one array of two.
        return False
    if op.name == "div" and floats[1].fill is None:  # Its derivative squares the divisor.
        return False
    return all(_is_exact(operand.fill, dtype) for operand in floats if operand.fill is not None)


def _has_broadcast(op: Op) -> bool:
    """Whether an op repeats a float operand. The derivative is a sum, which stalls in 16 bits."""
    repeated = op.operands[1:] if op.name == "pad" else op.operands
    return op.name in _BROADCASTING and any(
        operand.is_float and operand.fill is None and operand.size < op.results[0].size
        for operand in repeated
    )


def _is_selection(op: Op, policy: Policy) -> bool:
    """Whether a function such as `relu` maps 16-bit values to 16-bit values exactly."""
    body = flatten(op.params["call_jaxpr"])
    if any(inner.name in policy.half or inner.name in ARITHMETIC for inner in body.ops):
        return False
    inputs = [value for value in body.inputs if value.is_fp32]
    return _propagate(body, policy, inputs, ()).values.issuperset(body.outputs)


def _has_fixed_precision(op: Op) -> bool:
    """Whether the op's author chose its precision or the dtype of its result."""
    return has_explicit_precision(op.params) or op.params.get("out_dtype") is not None


def _has_body(op: Op) -> bool:
    """Whether an op holds a jaxpr, such as the reducer of `scatter-add`, traced for fp32."""
    return any(True for _ in jaxprs_in_params(op.params))


def _is_in_range(number: float | None, dtype: np.dtype) -> bool:
    """Whether a constant is known, and not too small or too large to compute with in `dtype`."""
    if number is None:
        return False
    smallest = float(jnp.finfo(dtype).tiny)
    return number == 0 or math.isinf(number) or smallest <= abs(number) <= _LARGEST_LITERAL


@functools.lru_cache(maxsize=1024)
def _is_exact(number: float | None, dtype: np.dtype) -> bool:
    """Whether a constant is in range, and `dtype` holds it without rounding."""
    return _is_in_range(number, dtype) and float(np.asarray(number, dtype)) == number
