"""Where values go in a whole program, through every loop, branch and call."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax import lax

from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.steps import Program, Step, Value, flattened

# Whether a step hands on what is being followed, between this operand and this result.
Passes = Callable[[Step, Value, Value], bool]


def through(names: frozenset[str]) -> Passes:
    return lambda step, *_: step.name in names


class Flow:
    """A call's bodies are joined to its operands and results by copies. It can have cycles."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: list[Step] = []  # Without the calls.
        self.bodies: dict[Step, list[Program]] = {}
        self._contents: dict[Step, slice] = {}  # Where each call's bodies are among `steps`.
        self.constants: dict[Value, Any] = {}
        self._add(program)
        self.users: dict[Value, list[Step]] = collections.defaultdict(list)
        self.makers: dict[Value, list[Step]] = collections.defaultdict(list)
        for step in self.steps:
            for operand in step.operands:
                self.users[operand].append(step)
            for result in step.results:
                self.makers[result].append(step)

    def named(self, names: frozenset[str]) -> Iterator[Step]:
        return (step for step in self.steps if step.name in names)

    def inside(self, call: Step) -> set[Step]:
        """The steps of its bodies, at any depth."""
        return set(self.steps[self._contents[call]])

    def after(self, sources: Iterable[Value], passes: Passes) -> set[Value]:
        """`sources`, and what they reach."""
        return _closure(
            sources,
            lambda x: (y for step in self.users[x] for y in step.results if passes(step, x, y)),
        )

    def before(self, targets: Iterable[Value], passes: Passes) -> set[Value]:
        """`targets`, and what reaches them."""
        return _closure(
            targets,
            lambda y: (x for step in self.makers[y] for x in step.operands if passes(step, x, y)),
        )

    def _add(self, program: Program) -> None:
        self.constants.update(program.constants)
        for step in program.steps:
            if step.name in control_flow.BODIES:
                self._add_call(step)
            else:
                self.steps.append(step)

    def _add_call(self, call: Step) -> None:
        start, entries = len(self.steps), control_flow.bodies(call)
        self.bodies[call] = programs = [flattened(body) for body, _ in entries]
        for program in programs:
            self._add(program)
        self._contents[call] = slice(start, len(self.steps))
        for program, (_, operands) in zip(programs, entries, strict=True):
            self._join(operands, program.inputs, call)
        for program in programs[1:] if call.name == "while" else programs:
            self._join(program.outputs, call.results, call)
            carries = control_flow.carries(call)
            outputs = program.outputs[: len(carries)]
            self._join(outputs, [program.inputs[index] for index in carries], call)

    def _join(self, sources: Sequence[Value], targets: Sequence[Value], call: Step) -> None:
        copy = dataclasses.replace(call, primitive=lax.copy_p, params={})
        self.steps += [
            dataclasses.replace(copy, operands=[x], results=[y])
            for x, y in zip(sources, targets, strict=True)
        ]


def _closure(start: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(start)
    pending = [*found]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
