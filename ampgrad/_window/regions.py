"""The part of a program that works on one array of logits."""

import dataclasses

from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.loops import Loop, alias, is_barrier
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._window.rows import HAVE_RULES

_MOST_MATMULS = 9  # Of a head, an adapter on it, and a teacher's head.


@dataclasses.dataclass
class Region:
    """The steps that touch the logits or an array of their size, and the steps between those."""

    steps: list[Step]
    wide: set[Value]  # Those arrays.
    graph: Graph

    def touches_wide(self, step: Step) -> bool:
        return not self.wide.isdisjoint([*step.operands, *step.results])


def find_region(program: Program, graph: Graph, logits: Value, tried: set[Value]) -> Region | None:
    """`None` if a layer lies between the steps that touch the logits.

    What it meets on a way that leads through layers is added to `tried`.
    """
    wide, core, pending, matmuls = {logits}, set(), [logits], 0
    while pending:
        value = pending.pop()
        for step in (graph.maker.get(value), *graph.users[value]):
            if step is None or (step in core and not is_barrier(step)):
                continue
            core.add(step)
            matmuls += step.name in MATMULS
            if isinstance(step, Loop) or matmuls > _MOST_MATMULS:
                tried.update(wide)
                return None
            new = [
                x
                for x in _find_neighbours(step, value, graph)
                if 2 * x.size >= logits.size and x not in wide
            ]
            wide.update(new)
            pending += new

    positions = [graph.position[step] for step in core]
    span = program.steps[min(positions) : max(positions) + 1]
    # A step that comes before the first cannot depend on any, nor one after the last lead to any.
    later = _follow(span, core, "operands", "results")
    between = later & _follow(span[::-1], core, "results", "operands")
    if any(isinstance(step, Loop) or step.name in MATMULS for step in between - core):
        return None
    return Region([step for step in span if step in between], wide, graph)


def _find_neighbours(step: Step, value: Value, graph: Graph) -> list[Value]:
    """What may be made in chunks along with `value`. A matmul's other arrays have no classes."""
    if step.name in MATMULS:
        return []
    if is_barrier(step):
        return next(
            [*pair] for pair in zip(step.operands, step.results, strict=True) if value in pair
        )
    makers = {x: graph.maker[x] for x in step.operands if x in graph.maker}
    return [
        *step.results,
        *(x for x, maker in makers.items() if maker.name in HAVE_RULES or is_barrier(maker)),
    ]


def _follow(steps: list[Step], sources: set[Step], into: str, out_of: str) -> set[Step]:
    values, found = set(), set()
    for step in steps:
        if step in sources or not values.isdisjoint(getattr(step, into)):
            found.add(step)
            values.update(getattr(step, out_of))
    return found


def dissolve(program: Program, barriers: list[Step]) -> Program:
    """A checkpoint around part of the head has nothing to save once the head runs in chunks."""
    steps = []
    for step in program.steps:
        pairs = zip(step.operands, step.results, strict=False)
        steps += [alias(*pair, step) for pair in pairs] if step in barriers else [step]
    return dataclasses.replace(program, steps=steps)
