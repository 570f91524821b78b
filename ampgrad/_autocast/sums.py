"""Sums that no step shows: those of a loop's carry, and those that a derivative will make.

JAX gives a gradient the dtype of its value, so each repetition of a 16-bit value becomes a 16-bit
sum in the backward pass, where 256 + 1 is 256. Here the step stays as it is, and only its tangent
is repeated in fp32.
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
from ampgrad._jaxpr.loops import as_loop
from ampgrad._jaxpr.primitives import LINEAR_COLLECTIVES, MOVEMENT, SCATTERED_SUMS, names
from ampgrad._jaxpr.steps import FP32, Program, Step, Value, may_collide

# Up to this many terms are added in 16 bits: enough for queries, keys and values.
FEW_TERMS = 4
# A longer loop is over time, not over layers, whose saved inputs must stay small.
_MOST_LAYERS = 128

_ADDITIONS = names("add add_any sub") | SCATTERED_SUMS
_RECURRENT = _ADDITIONS | MOVEMENT | LINEAR_COLLECTIVES | names("div mul name neg pvary select_n")
_BROADCASTING = names("add atan2 clamp concatenate div max min mul rem select_n sub")
_REPEATING = names("all_gather all_gather_invariant broadcast_in_dim pvary tile")


def find_running_sums(flow: Flow) -> set[Value]:
    """The 16-bit values by which a loop adds to its carry, with the loop's result."""
    found = set()
    for loop, (*_, body) in flow.bodies.items():
        for position, index in enumerate(control_flow.carries(loop)):
            first, last = body.inputs[index], body.outputs[position]
            if first.is_half and (between := _find_sum(flow, loop, first, last)):
                found.update(between, [loop.results[position]])
    return {x for x in found if x.is_half}


def _find_sum(flow: Flow, loop: Step, first: Value, last: Value) -> set[Value]:
    """The values from `first` to `last`, if that way adds, and is no model's residual stream."""
    inside = flow.inside(loop)

    def find_between(steps: set[Step]) -> set[Value]:
        reached = flow.after([first], lambda step, _, result: step in steps and result.is_float)
        return reached & flow.before([last], lambda step, *_: step in steps)

    direct = find_between({step for step in inside if step.name in _RECURRENT})
    adds = any(x.name in _ADDITIONS for y in direct for x in flow.makers[y] if x in inside)
    length = loop.params.get("length")
    may_be_layers = isinstance(length, int) and length <= _MOST_LAYERS
    return direct if adds and not (may_be_layers and find_between(inside) > direct) else set()


def may_repeat(step: Step, learned: Collection[Value], activations: Collection[Value]) -> bool:
    """Whether the derivative may add many terms into a 16-bit operand that is `learned`.

    An outer `vmap` can repeat any value that no layer made, such as a bias.
    """
    chosen = [x for x in step.operands if x.is_half and x in learned]
    if not chosen:
        return False
    name, size = step.name, step.results[0].size if step.results else 0
    is_weight = any(x not in activations for x in chosen)
    has_partner = len({x for x in step.operands if x.literal is None}) > 1
    if name in _REPEATING:
        return name == "pvary" or chosen[0].size < size
    if name in _BROADCASTING:
        is_broadcast = name != "concatenate" and any(x.size < size for x in chosen)
        return is_broadcast or (is_weight and has_partner)
    if name in ("gather", "dynamic_slice"):
        return (is_weight and has_partner) or (name == "gather" and may_collide(step))
    if name == "pad":
        return step.operands[1] in chosen
    return name in ("reduce_max", "reduce_min") or overlaps(step)  # Ties are counted.


def overlaps(step: Step) -> bool:
    """Whether one value can be the largest of many windows."""
    if step.name not in ("reduce_window_max", "reduce_window_min"):
        return False
    pairs = zip(step.params["window_dimensions"], step.params["window_strides"], strict=True)
    return math.prod(-(-length // stride) for length, stride in pairs) > FEW_TERMS


def bind_with_fp32_tangents(step: Step, arrays: list[Any]) -> Sequence[Any]:
    # It gives fp32, because an outer `vmap` may repeat the tangent that it gives.
    result = jax.custom_jvp(
        lambda *operands: lax.convert_element_type(step.bind(operands)[0], FP32)
    )

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {
            index: x
            for index, x in enumerate(tangents)
            if step.operands[index].is_half and not isinstance(x, SymbolicZero)
        }

        def in_fp32(moved: dict[int, Any]) -> Any:
            return _bind_widened(step, [moved.get(i, x) for i, x in enumerate(primals)])

        return result(*primals), jax.jvp(in_fp32, ({i: primals[i] for i in moving},), (moving,))[1]

    result.defjvp(rule, symbolic_zeros=True)
    return [lax.convert_element_type(result(*arrays), step.results[0].dtype)]


def bind_in_fp32(step: Step, arrays: list[Any]) -> Sequence[Any]:
    """For a step whose operands are tangents already."""
    return [lax.convert_element_type(_bind_widened(step, arrays), step.results[0].dtype)]


def _bind_widened(step: Step, arrays: Sequence[Any]) -> Any:
    pairs = zip(arrays, step.operands, strict=True)
    return step.bind([lax.convert_element_type(x, FP32) if y.is_half else x for x, y in pairs])[0]


def find_reused(flow: Flow, step: Step, learned: Collection[Value]) -> dict[int, int | None]:
    """A scan's 16-bit operands that every trip reads, each with the result that hands it on."""
    carries, (body,) = control_flow.carries(step), flow.bodies[step]
    inside = flow.inside(step)
    reused: dict[int, int | None] = dict.fromkeys(range(carries.start))
    for position, index in enumerate(carries):
        sources = flow.before(
            [body.outputs[position]], lambda x, *_: x.name == "copy" and x in inside
        )
        is_copied = all(y.name == "copy" for x in sources for y in flow.makers[x])
        if is_copied and sources & {*body.inputs} == {body.inputs[index]}:
            reused[index] = position
    return {
        i: j for i, j in reused.items() if step.operands[i].is_half and step.operands[i] in learned
    }


def scan_with_fp32_tangents(
    reused: dict[int, int | None], evaluate: control_flow.Evaluate, step: Step, arrays: list[Any]
) -> Sequence[Any]:
    """The loop reads each `reused` operand in 16 bits, and its tangent from a copy in fp32."""
    wide = {index: lax.convert_element_type(arrays[index], FP32) for index in reused}
    still = [lax.stop_gradient(x) if i in reused else x for i, x in enumerate(arrays)]

    def run_body(inputs: list[Any]) -> list[Any]:
        given = [
            _with_tangent_of(still[i], wide[i]) if i in reused else x for i, x in enumerate(inputs)
        ]
        outputs = evaluate(step.params["jaxpr"], given)
        return handed_on(outputs, inputs)

    def handed_on(results: list[Any], operands: list[Any]) -> list[Any]:
        kept = {position: operands[index] for index, position in reused.items()}
        return [kept.get(position, x) for position, x in enumerate(results)]

    return handed_on(as_loop(step, Program([], {}, [], [])).scan(run_body, still), arrays)


@jax.custom_jvp
def _with_tangent_of(array: jax.Array, wide: jax.Array) -> jax.Array:
    return array


@_with_tangent_of.defjvp
def _round_tangent(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _with_tangent_of(*primals), tangents[1].astype(primals[0].dtype)


def with_fan_outs(program: Program) -> Program:
    """Gives each use of a much-used 16-bit value a copy of its own, whose gradients add in fp32.

    A Python loop can use one weight thousands of times.
    """
    uses = collections.Counter(x for step in program.steps for x in step.operands if x.is_half)
    busy = {
        value
        for value, count in uses.items()
        if count > FEW_TERMS and value.fill is None and value.literal is None
    }
    copies: dict[Value, list[Value]] = {}
    steps = []
    for step in program.steps:
        for value in step.operands:
            if value in busy and value not in copies:
                copies[value] = [Value(value.aval, value.dtype) for _ in range(uses[value])]
                call, results = primitives.custom_jvp_call_p, list(copies[value])
                steps.append(Step(call, {}, [value], results, step.names, step.origin, _fan_out))
        step.operands = [copies[x].pop() if x in busy else x for x in step.operands]
        steps.append(step)
    return Program(program.inputs, program.constants, steps, program.outputs)


def _fan_out(step: Step, arrays: list[Any]) -> list[jax.Array]:
    return _copies(len(step.results), *arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _copies(count: int, array: jax.Array) -> list[jax.Array]:
    return [array] * count


@_copies.defjvp
def _copy_tangent_from_fp32(count: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    wide = tangents[0].astype(FP32)
    return _copies(count, *primals), [wide.astype(tangents[0].dtype) for _ in range(count)]
