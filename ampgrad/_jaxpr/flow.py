"""Where values go in a whole program, through every loop, branch and call."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax import lax

from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.ops import Op, Program, Value, flatten

# Whether an op hands on what is being followed, between this operand and this result.
Passes = Callable[[Op, Value, Value], bool]


def pass_through(names: frozenset[str]) -> Passes:
    """Returns a `Passes` that follows a value through the primitives with these `names` only."""
    return lambda op, *_: op.name in names


class Flow:
    """The graph of all ops of a program, those in the bodies of its calls included.

    Each call is replaced by its bodies, which `copy` ops join to the call's operands and results. A
    loop's carries make cycles.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.ops: list[Op] = []  # Without the calls.
        self.bodies: dict[Op, list[Program]] = {}
        self._contents: dict[Op, slice] = {}  # Where each call's bodies are among `ops`.
        self.constants: dict[Value, Any] = {}
        self._add(program)
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self.makers: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in self.ops:
            for operand in op.operands:
                self.users[operand].append(op)
            for result in op.results:
                self.makers[result].append(op)

    def find_ops(self, names: frozenset[str]) -> Iterator[Op]:
        """Yields the ops whose primitive is one of `names`."""
        return (op for op in self.ops if op.name in names)

    def find_inside(self, call: Op) -> set[Op]:
        """Returns the ops in the bodies of `call`, at any depth."""
        return set(self.ops[self._contents[call]])

    def follow_forward(self, sources: Iterable[Value], passes: Passes) -> set[Value]:
        """Returns `sources`, and all values that they reach through ops that `passes` accepts."""
        return _find_reachable(
            sources,
            lambda x: (y for op in self.users[x] for y in op.results if passes(op, x, y)),
        )

    def follow_back(self, targets: Iterable[Value], passes: Passes) -> set[Value]:
        """Returns `targets`, and all values that reach them through ops that `passes` accepts."""
        return _find_reachable(
            targets,
            lambda y: (x for op in self.makers[y] for x in op.operands if passes(op, x, y)),
        )

    def _add(self, program: Program) -> None:
        self.constants.update(program.constants)
        for op in program.ops:
            if op.name in control_flow.BODIES:
                self._add_call(op)
            else:
                self.ops.append(op)

    def _add_call(self, call: Op) -> None:
        """Adds the ops of a call's bodies, and the copies for its inputs, outputs and carries."""
        start, entries = len(self.ops), control_flow.list_bodies(call)
        self.bodies[call] = programs = [flatten(body) for body, _ in entries]
        for program in programs:
            self._add(program)
        self._contents[call] = slice(start, len(self.ops))
        for program, (_, operands) in zip(programs, entries, strict=True):
            self._join(operands, program.inputs, call)
        for program in programs[1:] if call.name == "while" else programs:
            self._join(program.outputs, call.results, call)
            carries = control_flow.locate_carries(call)
            outputs = program.outputs[: len(carries)]
            self._join(outputs, [program.inputs[index] for index in carries], call)

    def _join(self, sources: Sequence[Value], targets: Sequence[Value], call: Op) -> None:
        """Adds a `copy` from each source to its target."""
        copy = dataclasses.replace(call, primitive=lax.copy_p, params={})
        self.ops += [
            dataclasses.replace(copy, operands=[x], results=[y])
            for x, y in zip(sources, targets, strict=True)
        ]


def _find_reachable(
    start: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]
) -> set[Value]:
    """Returns `start`, and all that can be reached from it by way of `neighbours`."""
    found = set(start)
    pending = [*found]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
