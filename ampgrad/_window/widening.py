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

from ampgrad._base.dataflow import walk_bodies
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.graph import Graph, find_dependents, prune
from ampgrad._jaxpr.loops import Loop, is_barrier, open_loops, walk
from ampgrad._jaxpr.ops import Op, Program, Value, flatten, make_cast, may_collide
from ampgrad._jaxpr.primitives import parse_names

_ADDITIONS = parse_names("add add_any")
_LONG_SUMS = parse_names("cumsum reduce_sum reduce_window_sum scatter-add")
_MOVES = parse_names("""
    broadcast_in_dim concatenate dynamic_update_slice neg pad pvary reshape reshard rev
    sharding_constraint slice squeeze stack transpose
""")
# A sum of fewer, such as that of the queries', keys' and values' cotangents, is widened only if it
# is a param's gradient.
_MANY_TERMS = 5


def widen_sums(program: Program, seeds: Collection[Value], gradients: int) -> Program | None:
    """Returns `program` with the long sums of its backward pass in fp32, or `None` if it has none.

    The backward pass is what depends on `seeds`. The last `gradients` outputs may become fp32.
    """
    _free_running_sums(program)
    widener = _Widener(program, find_dependents(program, seeds), set())
    new = widener.rewrite()
    first = len(new.outputs) - gradients
    new.outputs[first:] = [widener.twins.get(x, x) for x in new.outputs[first:]]
    new = prune(new)
    marks = widener.marks
    return new if any(x in marks for op in walk(new.ops) for x in op.results) else None


def is_addition(op: Op) -> bool:
    """Whether an op adds two arrays of one shape."""
    return op.name in _ADDITIONS and op.operands[0].shape == op.operands[1].shape


def is_running_sum(loop: Loop, index: int) -> bool:
    """Whether a loop's body only adds to the carry at `index`, and never reads it."""
    return _follow_sum(loop, index) == []


def _follow_sum(loop: Loop, index: int) -> list[tuple[Op, Value]] | None:
    """Follows a carry through a loop's body, and returns `None` unless it is only added to.

    Otherwise it returns the barriers that the carry passes, with its value before each.
    """
    graph, barriers = Graph(loop.body), []
    value = loop.body.inputs[loop.constants + index]
    while op := graph.find_only_user(value):
        position = op.operands.index(value)
        if isinstance(op, Loop):
            position -= op.constants
            if not (0 <= position < op.carries and is_running_sum(op, position)):
                return None
        elif is_barrier(op):
            barriers.append((op, value))
        elif is_addition(op) or (op.name == "scatter-add" and position == 0):
            position = 0
        else:
            return None
        value = op.results[position]
    return barriers if value is loop.body.outputs[index] and len(graph.users[value]) == 1 else None


def _free_running_sums(program: Program) -> None:
    """Takes each loop's running sums out of the barriers of checkpoints, in place.

    They get there when a scan carries the weights themselves.
    """
    for loop in reversed([op for op in walk(program.ops) if isinstance(op, Loop)]):
        for index in range(loop.carries):
            for barrier, before in reversed(_follow_sum(loop, index) or []):
                position = barrier.operands.index(before)
                del barrier.operands[position]
                after = barrier.results.pop(position)
                for values in (loop.body.outputs, *(op.operands for op in loop.body.ops)):
                    values[:] = [before if x is after else x for x in values]
        loop.body.ops = [op for op in loop.body.ops if op.results or not is_barrier(op)]


class _Widener:
    """Gives each 16-bit sum a twin in fp32. Pruning then drops whichever of the two is unused."""

    def __init__(self, program: Program, backward: set[Value], marks: set[Value]) -> None:
        self.program, self.graph, self.backward = program, Graph(program), backward
        self.marks = marks  # The results of all ops that were widened, at any depth.
        self.twins: dict[Value, Value] = {}
        self.term_counts: dict[Value, float] = {}
        self.ops: list[Op] = []

    def rewrite(self) -> Program:
        """Returns the program with the twins added."""
        for op in self.program.ops:
            if self.backward.isdisjoint(op.results):
                self.ops.append(op)
            elif isinstance(op, Loop):
                self._add_loop(op)
            elif op.name in control_flow.RULES:
                self._add_call(op)
            else:
                self._add_op(op)
        return dataclasses.replace(self.program, ops=self.ops, outputs=[*self.program.outputs])

    def _add_op(self, op: Op) -> None:
        """Appends a plain op, and an fp32 twin if it makes, moves or casts a sum."""
        result, summed = op.results[0], [x for x in op.operands if self._has_twin(x)]
        terms = sum(self.term_counts[x] for x in summed)
        if op.name == "convert_element_type" and summed and result.is_fp32:
            op = dataclasses.replace(op, operands=[self.twins[summed[0]]])
        elif not result.is_half or result.aval.sharding.spec.unreduced:
            pass
        elif op.name in _LONG_SUMS and _has_many_terms(op):
            return self._add_twin(op, math.inf)
        elif op.name in _ADDITIONS or op.name == "scatter-add":
            return self._add_twin(op, terms + 2 - len(summed))
        elif op.name in _MOVES and summed:
            return self._add_twin(op, terms)
        elif op.name == "convert_element_type" and summed:
            self.twins[result], self.term_counts[result] = self.twins[summed[0]], terms
        elif op.name == "convert_element_type" and self._is_fp32_sum(op.operands[0]):
            self.twins[result], self.term_counts[result] = result.make_fp32_twin(), 1
            self.ops.append(make_cast(op.operands[0], self.twins[result], op))
            self.marks.add(self.twins[result])
        self.ops.append(op)

    def _add_twin(self, op: Op, terms: float) -> None:
        """Appends an op and its fp32 twin. A sum of many `terms` is made by rounding the twin."""
        (result,), twin = op.results, op.results[0].make_fp32_twin()
        operands = [self._widen(x, op) if x.is_half else x for x in op.operands]
        rule = scatter_add if op.name == "scatter-add" else None
        self.ops.append(dataclasses.replace(op, operands=operands, results=[twin], rule=rule))
        is_replaced = terms >= _MANY_TERMS and op.name not in _MOVES
        self.ops.append(make_cast(twin, result, op) if is_replaced else op)
        self.twins[result], self.term_counts[result] = twin, terms
        self.marks.add(twin)

    def _add_loop(self, loop: Loop) -> None:
        """Appends a loop, with an fp32 carry beside each 16-bit running sum."""
        inside = _Widener(loop.body, self.backward, self.marks)
        sums = [
            index
            for index, result in enumerate(loop.results[: loop.carries])
            if result.is_half and result in self.backward and is_running_sum(loop, index)
        ]
        carried = loop.split(loop.body.inputs)[1]
        for index in sums:
            inside.twins[carried[index]] = carried[index].make_fp32_twin()
            inside.term_counts[carried[index]] = math.inf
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
            new.results[index] = Value.from_aval(result.aval)
            after.append(make_cast(twin, result, loop))
            self.twins[result], self.term_counts[result] = twin, math.inf
            self.marks.add(twin)
        self.ops += [new, *after]

    def _add_call(self, op: Op) -> None:
        """Appends a branch or a sharded call, which widens the sums in its bodies when it runs.

        It keeps its types, so a sum within it is rounded once.
        """
        if any(
            eqn.primitive.name in _LONG_SUMS | _ADDITIONS
            and Value.from_aval(eqn.outvars[0].aval).is_half
            for eqn in walk_bodies(op.params)
        ):
            rule = functools.partial(control_flow.RULES[op.name], _run_widened)
            op = dataclasses.replace(op, rule=rule)
            self.marks.update(op.results)
        self.ops.append(op)

    def _is_fp32_sum(self, value: Value) -> bool:
        """Whether `value` is a sum that is in fp32 already, such as autocast makes.

        To round it for a 16-bit param would be needless.
        """
        op = self.graph.maker.get(value)
        if op is None or not value.is_fp32:
            return False
        if isinstance(op, Loop):
            return value in op.results[: op.carries]
        return op.name in _LONG_SUMS | _ADDITIONS

    def _has_twin(self, value: Value) -> bool:
        """Whether `value` has a twin that its only user can continue.

        A value with other uses ends its sum, as the residual stream's cotangent does.
        """
        return value in self.twins and len(self.graph.users[value]) == 1

    def _widen(self, value: Value, at: Op) -> Value:
        """Returns `value` in fp32: its twin, or else a cast."""
        if self._has_twin(value):
            return self.twins[value]
        self.ops.append(make_cast(value, value.make_fp32_twin(), at))
        return self.ops[-1].results[0]


def scatter_add(op: Op, arrays: Sequence[Any], **changed: Any) -> list[Any]:
    """Runs a `scatter-add` op on `arrays` of any dtype.

    The op cannot be bound again, since its addition is a jaxpr that is typed as its operands were.
    """
    params = {name: x for name, x in op.params.items() if not name.startswith("update_")}
    return [lax.scatter_add(*arrays, **params | changed)]


def _has_many_terms(op: Op) -> bool:
    """Whether a sum can add several terms into one element.

    The scatter of a loss's labels cannot.
    """
    if op.name == "reduce_sum":
        return op.operands[0].size > op.results[0].size
    return op.name != "scatter-add" or may_collide(op)


def _run_widened(body: Any, arrays: Sequence[Any]) -> list[Any]:
    program = open_loops(flatten(body))
    return (widen_sums(program, program.inputs, 0) or program).run(arrays)
