"""Finds the values that are only summed.

Nothing but linear ops, with factors that all micro-batches share, lies between such a value and
a gradient. So the weighted sum over the micro-batches may be taken before those ops.
"""

import dataclasses
from collections.abc import Collection

import numpy as np

from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.loops import Loop
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import LINEAR_COLLECTIVES, parse_names
from ampgrad._window.widening import is_running_sum

_IN_FIRST = parse_names("""
    broadcast_in_dim copy div dynamic_slice name neg pvary reshape reshard rev sharding_constraint
    slice squeeze transpose
""")
_IN_ALL = parse_names("add add_any concatenate pad stack sub")
_IN_EITHER = parse_names("dot_general mul")


@dataclasses.dataclass(frozen=True)
class Linearity:
    """Tells in which operands an op is linear, given what differs between the micro-batches."""

    stacked: Collection[Value]  # What differs between the micro-batches.
    weight: Value | None  # Of one micro-batch.

    def find_summed(self, program: Program, graph: Graph, flags: list[bool]) -> set[Value]:
        """Returns the values that are only summed. `flags` says which of the outputs are."""
        others = {x for x, flag in zip(program.outputs, flags, strict=True) if not flag}
        summed = set()
        for op in reversed(program.ops):
            summed.update(x for x in op.results if x not in others and is_real(x))
            passed = self._pass_back(op, graph, summed)
            others.update(x for index, x in enumerate(op.operands) if index not in passed)
        return summed

    def find_linear_operands(self, op: Op, graph: Graph) -> list[int]:
        """Returns the positions of the operands in which an op is linear.

        It returns none if any other operand differs between the micro-batches.
        """
        differing = [index for index, x in enumerate(op.operands) if x in self.stacked]
        chosen = self._list_candidates(op, graph, differing) if len(op.results) == 1 else []
        is_linear = {*differing} <= {*chosen} and all(is_real(op.operands[i]) for i in chosen)
        return chosen if is_linear else []

    def _pass_back(self, op: Op, graph: Graph, summed: set[Value]) -> Collection[int]:
        """Returns the positions of the operands that an op uses only to make `summed` values."""
        if isinstance(op, Loop):
            sums = (i for i in range(op.carries) if op.results[i] in summed)
            return [op.constants + index for index in sums if is_running_sum(op, index)]
        if summed.isdisjoint(op.results):
            return ()
        return [0] if op.name == "scatter-add" else self.find_linear_operands(op, graph)

    def _list_candidates(self, op: Op, graph: Graph, differing: list[int]) -> list[int]:
        """Returns the positions of the operands in which this kind of op can be linear."""
        name, everything = op.name, [*range(len(op.operands))]
        if name == "convert_element_type":
            is_rounding = all(x.is_half or x.is_fp32 for x in (*op.operands, *op.results))
            return [0] if is_rounding else []
        if name == "reduce_sum":  # Any other is a term, which sums over the group as well.
            parts = op.operands[0]
            while maker := graph.find_maker(parts, "convert_element_type", "copy"):
                parts = maker.operands[0]
            return [0] if isinstance(graph.maker.get(parts), Loop) else []
        if name in LINEAR_COLLECTIVES:  # Weights may differ between the replicas.
            return [] if self.weight else everything
        if name in _IN_EITHER:
            return differing[:1]  # With none, it is shared as a whole.
        if name == "select_n":
            return everything[1:]
        if name == "dynamic_update_slice":
            return [0, 1]
        return everything if name in _IN_ALL else [0] if name in _IN_FIRST else []


def is_real(value: Value) -> bool:
    """Whether `value` holds real floats of 16 bits or more."""
    return value.is_half or value.is_fp32 or value.dtype == np.dtype(np.float64)
