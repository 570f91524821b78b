"""What depends on what, in a program with opened loops."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.loops import Loop, is_barrier
from ampgrad._jaxpr.steps import Program, Step, Value

# Says which results of a step count as dependent, or leaves that to its operands with `None`.
Overrule = Callable[[Step], Sequence[Value] | None]


class Graph:
    """Who makes and who uses each value, outside the bodies of loops. `None` is an output."""

    def __init__(self, program: Program) -> None:
        self.maker = {x: step for step in program.steps for x in step.results}
        self.position = {step: index for index, step in enumerate(program.steps)}
        self.users: dict[Value, list[Step | None]] = collections.defaultdict(list)
        for step in program.steps:
            for operand in step.operands:
                self.users[operand].append(step)
        for output in program.outputs:
            self.users[output].append(None)

    def made_by(self, value: Value, *names: str) -> Step | None:
        step = self.maker.get(value)
        return step if step and step.name in names else None

    def only_user(self, value: Value) -> Step | None:
        return self.users[value][0] if len(self.users[value]) == 1 else None

    def is_zero(self, value: Value) -> bool:
        """Whether it is known to hold nothing but zeros."""
        while step := self.made_by(value, "broadcast_in_dim", "convert_element_type", "pvary"):
            value = step.operands[0]
        is_known = value.literal is not None and not value.shape and not is_traced(value.literal)
        return is_known and bool(value.literal == 0)


def has_effects(step: Step) -> bool:
    """Whether it prints, calls back or writes to a ref. To use a named axis is no effect."""
    if isinstance(step, Loop):
        return any(map(has_effects, step.body.steps))
    is_own = step.origin.primitive is step.primitive
    return is_own and any(type(x).__name__ != "NamedAxisEffect" for x in step.origin.effects)


def find_dependents(
    program: Program, sources: Iterable[Value], overrule: Overrule = lambda _: None
) -> set[Value]:
    """`sources`, and all values that depend on them, in the bodies of loops too."""
    found = set(sources)
    for step in program.steps:
        if (chosen := overrule(step)) is not None:
            found.update(chosen)
        elif isinstance(step, Loop):
            inside = follow_loop(step, [x in found for x in step.operands], overrule)
            found |= inside | {x for x, y in _outcomes(step) if not inside.isdisjoint(y)}
        elif is_barrier(step):
            found.update(y for x, y in zip(step.operands, step.results, strict=True) if x in found)
        elif not found.isdisjoint(step.operands):
            found.update(step.results)
    return found


def follow_loop(loop: Loop, flags: Sequence[bool], overrule: Overrule) -> set[Value]:
    """What depends on the flagged operands in the body, after any number of trips."""
    sources = set(itertools.compress(loop.body.inputs, flags))
    carried = loop.split(loop.body.inputs)[1]
    while True:
        found = find_dependents(loop.body, sources, overrule)
        again = {x for x, y in zip(carried, loop.body.outputs, strict=False) if y in found}
        if again <= sources:
            return found
        sources |= again


def find_needed(program: Program, outputs: Iterable[Value]) -> set[Value]:
    """`outputs`, and all values that they or an effect depend on, in the bodies of loops too."""
    found = set(outputs)
    for step in reversed(program.steps):
        if found.isdisjoint(step.results) and not has_effects(step):
            continue
        if isinstance(step, Loop):
            inside = _needed_inside(step, found)
            found |= inside | {x for x, y in _entries(step) if y in inside}
        elif is_barrier(step):
            found.update(x for x, y in zip(step.operands, step.results, strict=True) if y in found)
        else:
            found.update(step.operands)
    return found


def prune(program: Program) -> Program:
    """A copy without the steps, and the parts of loops and barriers, that nothing needs."""
    return _keep(program, find_needed(program, program.outputs))


def sort(steps: Sequence[Step]) -> list[Step]:
    """Keeps the order, except that a step which is needed earlier moves up."""
    maker = {x: step for step in steps for x in step.results}
    done: dict[Step, None] = {}
    for first in steps:
        path = {first: iter(first.operands)}
        while path:
            step = next(reversed(path))
            missing = next(
                (maker[x] for x in path[step] if x in maker and maker[x] not in done), None
            )
            if missing is None:
                done[step] = None
                del path[step]
            elif missing in path:
                raise ValueError(f"a {missing.name} would depend on its own result")
            else:
                path[missing] = iter(missing.operands)
    return [*done]


def find_inputs(steps: Sequence[Step], outputs: Sequence[Value] = ()) -> list[Value]:
    """What `steps` use or give as `outputs`, and do not make, other than literals."""
    made = {x for step in steps for x in step.results}
    used = dict.fromkeys(itertools.chain(*(step.operands for step in steps), outputs))
    return [x for x in used if x not in made and x.literal is None]


def replace_steps(program: Program, old: Collection[Step], new: Sequence[Step]) -> Program:
    """A copy with `new` at the place of the last step of `old`."""
    last = max(index for index, step in enumerate(program.steps) if step in old)
    before = (step for step in program.steps[:last] if step not in old)
    return dataclasses.replace(program, steps=sort([*before, *new, *program.steps[last + 1 :]]))


def find_outputs(steps: Collection[Step], graph: Graph) -> list[Value]:
    """What `steps` make for the rest of the program."""
    inside = set(steps)
    return [x for step in steps for x in step.results if not inside.issuperset(graph.users[x])]


def clone(program: Program) -> Program:
    """A copy that shares no value with `program`, so that both can be part of one."""
    copies: dict[Value, Value] = {}

    def copy(values: Iterable[Value]) -> list[Value]:
        return [copies.get(x) or copies.setdefault(x, dataclasses.replace(x)) for x in values]

    steps = [
        dataclasses.replace(step, operands=copy(step.operands), results=copy(step.results))
        for step in program.steps
    ]
    for step in steps:
        if isinstance(step, Loop):
            step.body = clone(step.body)
    constants = dict(zip(copy(program.constants), program.constants.values(), strict=True))
    return Program(copy(program.inputs), constants, steps, copy(program.outputs))


def _entries(loop: Loop) -> Iterator[tuple[Value, Value]]:
    return zip(loop.operands, loop.body.inputs, strict=True)


def _outcomes(loop: Loop) -> Iterator[tuple[Value, list[Value]]]:
    """Each result, with the body's output for it, and for a carry its input too."""
    carried = loop.split(loop.body.inputs)[1]
    for index, (result, output) in enumerate(zip(loop.results, loop.body.outputs, strict=True)):
        yield result, [output, *carried[index : index + 1]]


def _needed_inside(loop: Loop, needed: Collection[Value]) -> set[Value]:
    wanted = {y for x, sources in _outcomes(loop) if x in needed for y in sources}
    while True:
        found = find_needed(loop.body, wanted)
        carried = loop.split(loop.body.inputs)[1]
        again = {y for x, y in zip(carried, loop.body.outputs, strict=False) if x in found}
        if again <= wanted:
            return found
        wanted |= again


def _keep(program: Program, needed: set[Value]) -> Program:
    steps = []
    for step in program.steps:
        if needed.isdisjoint(step.results) and not has_effects(step):
            continue
        if isinstance(step, Loop):
            step = _keep_in_loop(step, needed)
        elif is_barrier(step):
            flags = [x in needed for x in step.results]
            operands, results = (
                [*itertools.compress(x, flags)] for x in (step.operands, step.results)
            )
            step = dataclasses.replace(step, operands=operands, results=results)
        else:
            step = dataclasses.replace(step, operands=[*step.operands])
        steps.append(step)
    constants = {x: array for x, array in program.constants.items() if x in needed}
    return Program([*program.inputs], constants, steps, [*program.outputs])


def _keep_in_loop(loop: Loop, needed: set[Value]) -> Loop:
    takes = [x in needed for x in loop.body.inputs]
    constants, carries, _ = loop.split(takes)
    gives = [*carries, *(x in needed for x in loop.results[loop.carries :])]
    body = _keep(loop.body, needed)
    body.inputs = [*itertools.compress(body.inputs, takes)]
    body.outputs = [*itertools.compress(body.outputs, gives)]
    return dataclasses.replace(
        loop,
        operands=[*itertools.compress(loop.operands, takes)],
        results=[*itertools.compress(loop.results, gives)],
        body=body,
        constants=sum(constants),
        carries=sum(carries),
    )
