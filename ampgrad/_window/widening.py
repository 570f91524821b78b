"""Moves the backward pass's long sums to fp32.

JAX gives a gradient the dtype of its param. It would add up an embedding's rows, a bias's
positions and the uses of a shared weight in 16 bits, where 256 + 1 is 256.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from jax import lax

from ampgrad._base.dataflow import nested_equations
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.graph import Graph, find_dependents, prune
from ampgrad._jaxpr.loops import Loop, is_barrier, open_loops, walk
from ampgrad._jaxpr.primitives import names
from ampgrad._jaxpr.steps import FP32, Program, Step, Value, cast, flattened, may_collide

_ADDITIONS = names("add add_any")
_LONG_SUMS = names("cumsum reduce_sum reduce_window_sum scatter-add")
_MOVES = names("""
    broadcast_in_dim concatenate dynamic_update_slice neg pad pvary reshape reshard rev
    sharding_constraint slice squeeze stack transpose
""")
# A sum of fewer, such as that of the queries', keys' and values' cotangents, is widened only if it
# is a param's gradient.
_MANY_TERMS = 5


def widen_sums(program: Program, seeds: Collection[Value], gradients: int) -> Program | None:
    """`None` if there is no such sum. The last `gradients` outputs may become fp32.

    The backward pass is what depends on `seeds`.
    """
    _free_running_sums(program)
    widener = _Widener(program, find_dependents(program, seeds), set())
    new = widener.rewrite()
    first = len(new.outputs) - gradients
    new.outputs[first:] = [widener.twins.get(x, x) for x in new.outputs[first:]]
    new = prune(new)
    marks = widener.marks
    return new if any(x in marks for step in walk(new.steps) for x in step.results) else None


def is_addition(step: Step) -> bool:
    """Of two arrays of one shape."""
    return step.name in _ADDITIONS and step.operands[0].shape == step.operands[1].shape


def is_running_sum(loop: Loop, index: int) -> bool:
    """Whether the body only adds to this carry, and never reads it."""
    return _follow_sum(loop, index) == []


def _follow_sum(loop: Loop, index: int) -> list[tuple[Step, Value]] | None:
    """The barriers that a carry passes, with its value before each, if it is only added to."""
    graph, barriers = Graph(loop.body), []
    value = loop.body.inputs[loop.constants + index]
    while step := graph.only_user(value):
        position = step.operands.index(value)
        if isinstance(step, Loop):
            position -= step.constants
            if not (0 <= position < step.carries and is_running_sum(step, position)):
                return None
        elif is_barrier(step):
            barriers.append((step, value))
        elif is_addition(step) or (step.name == "scatter-add" and position == 0):
            position = 0
        else:
            return None
        value = step.results[position]
    return barriers if value is loop.body.outputs[index] and len(graph.users[value]) == 1 else None


def _free_running_sums(program: Program) -> None:
    """Takes them out of checkpoints' barriers, as when a scan carries the weights themselves."""
    for loop in reversed([step for step in walk(program.steps) if isinstance(step, Loop)]):
        for index in range(loop.carries):
            for barrier, before in reversed(_follow_sum(loop, index) or []):
                position = barrier.operands.index(before)
                del barrier.operands[position]
                after = barrier.results.pop(position)
                for values in (loop.body.outputs, *(step.operands for step in loop.body.steps)):
                    values[:] = [before if x is after else x for x in values]
        loop.body.steps = [step for step in loop.body.steps if step.results or not is_barrier(step)]


class _Widener:
    """Gives each sum a twin in fp32. Pruning then drops whichever of the two nothing uses."""

    def __init__(self, program: Program, backward: set[Value], marks: set[Value]) -> None:
        self.program, self.graph, self.backward = program, Graph(program), backward
        self.marks = marks  # The results of all steps that were widened, at any depth.
        self.twins: dict[Value, Value] = {}
        self.terms: dict[Value, float] = {}
        self.steps: list[Step] = []

    def rewrite(self) -> Program:
        for step in self.program.steps:
            if self.backward.isdisjoint(step.results):
                self.steps.append(step)
            elif isinstance(step, Loop):
                self._add_loop(step)
            elif step.name in control_flow.RULES:
                self._add_call(step)
            else:
                self._add_step(step)
        return dataclasses.replace(self.program, steps=self.steps, outputs=[*self.program.outputs])

    def _add_step(self, step: Step) -> None:
        result, summed = step.results[0], [x for x in step.operands if self._has_twin(x)]
        terms = sum(self.terms[x] for x in summed)
        if step.name == "convert_element_type" and summed and result.is_fp32:
            step = dataclasses.replace(step, operands=[self.twins[summed[0]]])
        elif not result.is_half or result.aval.sharding.spec.unreduced:
            pass
        elif step.name in _LONG_SUMS and _has_many_terms(step):
            return self._add_twin(step, math.inf)
        elif step.name in _ADDITIONS or step.name == "scatter-add":
            return self._add_twin(step, terms + 2 - len(summed))
        elif step.name in _MOVES and summed:
            return self._add_twin(step, terms)
        elif step.name == "convert_element_type" and summed:
            self.twins[result], self.terms[result] = self.twins[summed[0]], terms
        elif step.name == "convert_element_type" and self._is_fp32_sum(step.operands[0]):
            self.twins[result], self.terms[result] = _in_fp32(result), 1
            self.steps.append(cast(step.operands[0], self.twins[result], step))
            self.marks.add(self.twins[result])
        self.steps.append(step)

    def _add_twin(self, step: Step, terms: float) -> None:
        (result,), twin = step.results, _in_fp32(step.results[0])
        operands = [self._widen(x, step) if x.is_half else x for x in step.operands]
        rule = scatter_add if step.name == "scatter-add" else None
        self.steps.append(dataclasses.replace(step, operands=operands, results=[twin], rule=rule))
        is_replaced = terms >= _MANY_TERMS and step.name not in _MOVES
        self.steps.append(cast(twin, result, step) if is_replaced else step)
        self.twins[result], self.terms[result] = twin, terms
        self.marks.add(twin)

    def _add_loop(self, loop: Loop) -> None:
        inside = _Widener(loop.body, self.backward, self.marks)
        sums = [
            index
            for index, result in enumerate(loop.results[: loop.carries])
            if result.is_half and result in self.backward and is_running_sum(loop, index)
        ]
        carried = loop.split(loop.body.inputs)[1]
        for index in sums:
            inside.twins[carried[index]] = _in_fp32(carried[index])
            inside.terms[carried[index]] = math.inf
        body = inside.rewrite()
        body.inputs = [*body.inputs]
        new = dataclasses.replace(
            loop, operands=[*loop.operands], results=[*loop.results], body=body
        )
        after = []
        for index in sums:
            start = self._widen(loop.operands[loop.constants + index], loop)
            output = inside._widen(loop.body.outputs[index], loop)
            result, twin = (
                loop.results[index],
                new.add_carry(start, inside.twins[carried[index]], output),
            )
            new.results[index] = Value.typed(result.aval)
            after.append(cast(twin, result, loop))
            self.twins[result], self.terms[result] = twin, math.inf
            self.marks.add(twin)
        self.steps += [new, *after]

    def _add_call(self, step: Step) -> None:
        """A branch or a sharded call keeps its types, so a sum within it is rounded once."""
        if any(
            eqn.primitive.name in _LONG_SUMS | _ADDITIONS
            and Value.typed(eqn.outvars[0].aval).is_half
            for eqn in nested_equations(step.params)
        ):
            rule = functools.partial(control_flow.RULES[step.name], _run_widened)
            step = dataclasses.replace(step, rule=rule)
            self.marks.update(step.results)
        self.steps.append(step)

    def _is_fp32_sum(self, value: Value) -> bool:
        """Such as autocast makes. To round it for a 16-bit param would be needless."""
        step = self.graph.maker.get(value)
        if step is None or not value.is_fp32:
            return False
        if isinstance(step, Loop):
            return value in step.results[: step.carries]
        return step.name in _LONG_SUMS | _ADDITIONS

    def _has_twin(self, value: Value) -> bool:
        """A value that others use too ends its sum, as the residual stream's cotangent does."""
        return value in self.twins and len(self.graph.users[value]) == 1

    def _widen(self, value: Value, at: Step) -> Value:
        if self._has_twin(value):
            return self.twins[value]
        self.steps.append(cast(value, _in_fp32(value), at))
        return self.steps[-1].results[0]


def scatter_add(step: Step, arrays: Sequence[Any], **changed: Any) -> list[Any]:
    """`step` in any dtype. Its own addition is a jaxpr, typed as its operands were."""
    params = {name: x for name, x in step.params.items() if not name.startswith("update_")}
    return [lax.scatter_add(*arrays, **params | changed)]


def _in_fp32(value: Value) -> Value:
    return Value.typed(value.aval.update(dtype=FP32, weak_type=False))


def _has_many_terms(step: Step) -> bool:
    """A scatter may have just one update for each row, as that of a loss's labels does."""
    if step.name == "reduce_sum":
        return step.operands[0].size > step.results[0].size
    return step.name != "scatter-add" or may_collide(step)


def _run_widened(body: Any, arrays: Sequence[Any]) -> list[Any]:
    program = open_loops(flattened(body))
    return (widen_sums(program, program.inputs, 0) or program).run(arrays)
