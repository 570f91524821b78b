"""The part of a program that works on one array of logits."""

import dataclasses

from ampgrad._jaxpr.graph import Graph, find_reached
from ampgrad._jaxpr.loops import Loop, is_barrier, make_alias
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import MATMULS
from ampgrad._jaxpr.rows import HAVE_RULES

_MOST_MATMULS = 9  # Of a head, an adapter on it, and a teacher's head.


@dataclasses.dataclass
class HeadRegion:
    """The ops that touch the logits or an array of their size, and the ops between those."""

    ops: list[Op]
    large: set[Value]  # Those arrays.
    graph: Graph

    def has_large_array(self, op: Op) -> bool:
        """Whether an op takes or gives one of the `large` arrays."""
        return not self.large.isdisjoint([*op.operands, *op.results])


def find_region(
    program: Program, graph: Graph, logits: Value, tried: set[Value]
) -> HeadRegion | None:
    """Returns the region around `logits`, or `None` if a layer lies between its ops.

    If the search runs into layers, the large arrays that it met are added to `tried`.
    """
    large, core, pending, matmuls = {logits}, set(), [logits], 0
    while pending:
        value = pending.pop()
        for op in (graph.maker.get(value), *graph.users[value]):
            if op is None or (op in core and not is_barrier(op)):
                continue
            core.add(op)
            matmuls += op.name in MATMULS
            if isinstance(op, Loop) or matmuls > _MOST_MATMULS:
                tried.update(large)
                return None
            new = [
                x
                for x in _find_neighbours(op, value, graph)
                if 2 * x.size >= logits.size and x not in large
            ]
            large.update(new)
            pending += new

    positions = [graph.position[op] for op in core]
    span = program.ops[min(positions) : max(positions) + 1]
    # An op that comes before the first cannot depend on any, nor one after the last lead to any.
    between = find_reached(span, core) & find_reached(span, core, backward=True)
    if any(isinstance(op, Loop) or op.name in MATMULS for op in between - core):
        return None
    return HeadRegion([op for op in span if op in between], large, graph)


def _find_neighbours(op: Op, value: Value, graph: Graph) -> list[Value]:
    """Returns the operands and results of an op that may be made in chunks along with `value`.

    A matmul has none, since its other arrays have no axis of classes.
    """
    if op.name in MATMULS:
        return []
    if is_barrier(op):
        return next([*pair] for pair in zip(op.operands, op.results, strict=True) if value in pair)
    makers = {x: graph.maker[x] for x in op.operands if x in graph.maker}
    return [
        *op.results,
        *(x for x, maker in makers.items() if maker.name in HAVE_RULES or is_barrier(maker)),
    ]


def remove_barriers(program: Program, barriers: list[Op]) -> Program:
    """Returns `program` with plain copies in place of these `barriers`.

    A checkpoint around part of the head has nothing to save once the head runs in chunks.
    """
    ops = []
    for op in program.ops:
        pairs = zip(op.operands, op.results, strict=False)
        ops += [make_alias(*pair, op) for pair in pairs] if op in barriers else [op]
    return dataclasses.replace(program, ops=ops)
