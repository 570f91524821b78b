"""Finds the values that are only summed.

Nothing but linear steps, with factors that all micro-batches share, lies between such a value and
a gradient. So the weighted sum over the micro-batches may be taken before those steps.
"""

import dataclasses
from collections.abc import Collection

import numpy as np

from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.loops import Loop
from ampgrad._jaxpr.primitives import LINEAR_COLLECTIVES, names
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._window.widening import is_running_sum

_IN_FIRST = names("""
    broadcast_in_dim copy div dynamic_slice name neg pvary reshape reshard rev sharding_constraint
    slice squeeze transpose
""")
_IN_ALL = names("add add_any concatenate pad stack sub")
_IN_EITHER = names("dot_general mul")


@dataclasses.dataclass(frozen=True)
class Linearity:
    stacked: Collection[Value]  # What differs between the micro-batches.
    weight: Value | None  # Of one micro-batch.

    def find_summed(self, program: Program, graph: Graph, flags: list[bool]) -> set[Value]:
        """`flags` says which outputs are only summed."""
        others = {x for x, flag in zip(program.outputs, flags, strict=True) if not flag}
        summed = set()
        for step in reversed(program.steps):
            summed.update(x for x in step.results if x not in others and is_real(x))
            passed = self._passed_back(step, graph, summed)
            others.update(x for index, x in enumerate(step.operands) if index not in passed)
        return summed

    def linear_operands(self, step: Step, graph: Graph) -> list[int]:
        """Those in which `step` is linear, if all the others are shared."""
        differing = [index for index, x in enumerate(step.operands) if x in self.stacked]
        chosen = self._candidates(step, graph, differing) if len(step.results) == 1 else []
        is_linear = {*differing} <= {*chosen} and all(is_real(step.operands[i]) for i in chosen)
        return chosen if is_linear else []

    def _passed_back(self, step: Step, graph: Graph, summed: set[Value]) -> Collection[int]:
        if isinstance(step, Loop):
            sums = (i for i in range(step.carries) if step.results[i] in summed)
            return [step.constants + index for index in sums if is_running_sum(step, index)]
        if summed.isdisjoint(step.results):
            return ()
        return [0] if step.name == "scatter-add" else self.linear_operands(step, graph)

    def _candidates(self, step: Step, graph: Graph, differing: list[int]) -> list[int]:
        name, everything = step.name, [*range(len(step.operands))]
        if name == "convert_element_type":
            is_rounding = all(x.is_half or x.is_fp32 for x in (*step.operands, *step.results))
            return [0] if is_rounding else []
        if name == "reduce_sum":  # Any other is a term, which sums over the group as well.
            parts = step.operands[0]
            while maker := graph.made_by(parts, "convert_element_type", "copy"):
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
    return value.is_half or value.is_fp32 or value.dtype == np.dtype(np.float64)
