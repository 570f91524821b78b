"""Keeps in fp32 the sums that no op shows: a loop's carry, and those of a derivative.

JAX gives a gradient the dtype of its value, so each repetition of a 16-bit value becomes a 16-bit
sum in the backward pass, where 256 + 1 is 256. Here the op stays as it is, and only its tangent is
repeated in fp32.
"""

import collections
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.loops import make_loop
from ampgrad._jaxpr.ops import FP32, Op, Program, Value, may_collide
from ampgrad._jaxpr.primitives import LINEAR_COLLECTIVES, MOVEMENT, SCATTERED_SUMS, parse_names

# Up to this many terms are added in 16 bits: enough for queries, keys and values.
FEW_TERMS = 4
# A longer loop is over time, not over layers, whose saved inputs must stay small.
_MOST_LAYERS = 128

_ADDITIONS = parse_names("add add_any sub") | SCATTERED_SUMS
_RECURRENT = (
    _ADDITIONS | MOVEMENT | LINEAR_COLLECTIVES | parse_names("div mul name neg pvary select_n")
)
_BROADCASTING = parse_names("add atan2 clamp concatenate div max min mul rem select_n sub")
_REPEATING = parse_names("all_gather all_gather_invariant broadcast_in_dim pvary tile")


def find_running_sums(flow: Flow) -> set[Value]:
    """Returns the 16-bit values by which a loop adds to its carry, and that carry's last value."""
    found = set()
    for loop, (*_, body) in flow.bodies.items():
        for position, index in enumerate(control_flow.locate_carries(loop)):
            first, last = body.inputs[index], body.outputs[position]
            if first.is_half and (between := _find_sum(flow, loop, first, last)):
                found.update(between, [loop.results[position]])
    return {x for x in found if x.is_half}


def _find_sum(flow: Flow, loop: Op, first: Value, last: Value) -> set[Value]:
    """Returns the values between a carry's `first` and `last` value in a trip, if they add to it.

    A model's residual stream adds too, and is left out.
    """
    inside = flow.find_inside(loop)

    def find_between(ops: set[Op]) -> set[Value]:
        reached = flow.follow_forward([first], lambda op, _, result: op in ops and result.is_float)
        return reached & flow.follow_back([last], lambda op, *_: op in ops)

    direct = find_between({op for op in inside if op.name in _RECURRENT})
    adds = any(x.name in _ADDITIONS for y in direct for x in flow.makers[y] if x in inside)
    length = loop.params.get("length")
    may_be_layers = isinstance(length, int) and length <= _MOST_LAYERS
    return direct if adds and not (may_be_layers and find_between(inside) > direct) else set()


def may_repeat(op: Op, learned: Collection[Value], activations: Collection[Value]) -> bool:
    """Whether the derivative may add many terms into a 16-bit operand that is `learned`.

    An outer `vmap` can repeat any value that no layer made, such as a bias.
    """
    chosen = [x for x in op.operands if x.is_half and x in learned]
    if not chosen:
        return False
    name, size = op.name, op.results[0].size if op.results else 0
    is_weight = any(x not in activations for x in chosen)
    has_partner = len({x for x in op.operands if x.literal is None}) > 1
    if name in _REPEATING:
        return name == "pvary" or chosen[0].size < size
    if name in _BROADCASTING:
        is_broadcast = name != "concatenate" and any(x.size < size for x in chosen)
        return is_broadcast or (is_weight and has_partner)
    if name in ("gather", "dynamic_slice"):
        return (is_weight and has_partner) or (name == "gather" and may_collide(op))
    if name == "pad":
        return op.operands[1] in chosen
    return name in ("reduce_max", "reduce_min") or has_overlapping_windows(op)  # Ties are counted.


def has_overlapping_windows(op: Op) -> bool:
    """Whether an op is a max or min pool in which one value can win many windows."""
    if op.name not in ("reduce_window_max", "reduce_window_min"):
        return False
    pairs = zip(op.params["window_dimensions"], op.params["window_strides"], strict=True)
    return math.prod(-(-length // stride) for length, stride in pairs) > FEW_TERMS


def bind_with_fp32_tangents(op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a 16-bit op as it is, but its derivative in fp32."""
    # It gives fp32, because an outer `vmap` may repeat the tangent that it gives.
    result = jax.custom_jvp(lambda *operands: lax.convert_element_type(op.bind(operands)[0], FP32))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {
            index: x
            for index, x in enumerate(tangents)
            if op.operands[index].is_half and not isinstance(x, SymbolicZero)
        }

        def run_in_fp32(moved: dict[int, Any]) -> Any:
            return _bind_widened(op, [moved.get(i, x) for i, x in enumerate(primals)])

        return result(*primals), jax.jvp(
            run_in_fp32, ({i: primals[i] for i in moving},), (moving,)
        )[1]

    result.defjvp(rule, symbolic_zeros=True)
    return [lax.convert_element_type(result(*arrays), op.results[0].dtype)]


def bind_in_fp32(op: Op, arrays: list[Any]) -> Sequence[Any]:
    """Runs a 16-bit op in fp32, and rounds its result. It is for operands that are tangents."""
    return [lax.convert_element_type(_bind_widened(op, arrays), op.results[0].dtype)]


def _bind_widened(op: Op, arrays: Sequence[Any]) -> Any:
    """Returns the op's result on `arrays`, with the 16-bit ones cast to fp32."""
    pairs = zip(arrays, op.operands, strict=True)
    return op.bind([lax.convert_element_type(x, FP32) if y.is_half else x for x, y in pairs])[0]


def find_reused(flow: Flow, op: Op, learned: Collection[Value]) -> dict[int, int | None]:
    """Finds the 16-bit operands of a scan that can have a gradient, and that every trip reads.

    It maps the position of each to that of the result that hands it on unchanged, or to `None` for
    a constant.
    """
    carries, (body,) = control_flow.locate_carries(op), flow.bodies[op]
    inside = flow.find_inside(op)
    reused: dict[int, int | None] = dict.fromkeys(range(carries.start))
    for position, index in enumerate(carries):
        sources = flow.follow_back(
            [body.outputs[position]], lambda x, *_: x.name == "copy" and x in inside
        )
        is_copied = all(y.name == "copy" for x in sources for y in flow.makers[x])
        if is_copied and sources & {*body.inputs} == {body.inputs[index]}:
            reused[index] = position
    return {i: j for i, j in reused.items() if op.operands[i].is_half and op.operands[i] in learned}


def scan_with_fp32_tangents(
    reused: dict[int, int | None], evaluate: control_flow.Evaluate, op: Op, arrays: list[Any]
) -> Sequence[Any]:
    """Runs a scan so that the gradient of each `reused` operand adds up over the trips in fp32.

    The loop reads the operand in 16 bits, and takes its tangent from a copy in fp32.
    """
    wide = {index: lax.convert_element_type(arrays[index], FP32) for index in reused}
    still = [lax.stop_gradient(x) if i in reused else x for i, x in enumerate(arrays)]

    def run_body(inputs: list[Any]) -> list[Any]:
        given = [
            _borrow_tangent(still[i], wide[i]) if i in reused else x for i, x in enumerate(inputs)
        ]
        outputs = evaluate(op.params["jaxpr"], given)
        return hand_on(outputs, inputs)

    def hand_on(results: list[Any], operands: list[Any]) -> list[Any]:
        kept = {position: operands[index] for index, position in reused.items()}
        return [kept.get(position, x) for position, x in enumerate(results)]

    return hand_on(make_loop(op, Program([], {}, [], [])).scan(run_body, still), arrays)


@jax.custom_jvp
def _borrow_tangent(array: jax.Array, wide: jax.Array) -> jax.Array:
    """Returns `array` unchanged, but with the tangent of `wide`, its copy in fp32."""
    return array


@_borrow_tangent.defjvp
def _round_tangent(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _borrow_tangent(*primals), tangents[1].astype(primals[0].dtype)


def insert_fan_outs(program: Program) -> Program:
    """Gives each use of a much-used 16-bit value a copy of its own, whose gradients add in fp32.

    A Python loop can use one weight thousands of times.
    """
    uses = collections.Counter(x for op in program.ops for x in op.operands if x.is_half)
    busy = {
        value
        for value, count in uses.items()
        if count > FEW_TERMS and value.fill is None and value.literal is None
    }
    copies: dict[Value, list[Value]] = {}
    ops = []
    for op in program.ops:
        for value in op.operands:
            if value in busy and value not in copies:
                copies[value] = [Value(value.aval, value.dtype) for _ in range(uses[value])]
                call, results = primitives.custom_jvp_call_p, list(copies[value])
                ops.append(Op(call, {}, [value], results, op.names, op.origin, _fan_out))
        op.operands = [copies[x].pop() if x in busy else x for x in op.operands]
        ops.append(op)
    return Program(program.inputs, program.constants, ops, program.outputs)


def _fan_out(op: Op, arrays: list[Any]) -> list[jax.Array]:
    return _copy(len(op.results), *arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _copy(count: int, array: jax.Array) -> list[jax.Array]:
    """Returns `array` `count` times. The gradients of the copies add up in fp32."""
    return [array] * count


@_copy.defjvp
def _copy_tangent_from_fp32(count: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    wide = tangents[0].astype(FP32)
    return _copy(count, *primals), [wide.astype(tangents[0].dtype) for _ in range(count)]
