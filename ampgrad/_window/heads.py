"""Finds the logits in a program, and has few of them exist at a time.

They are the large result of a forward matmul, from which nothing as large reaches another layer.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ampgrad._jaxpr import graph as graphs
from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.loops import Loop, alias, is_barrier
from ampgrad._jaxpr.primitives import MATMULS, REDUCTIONS
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._window import devices
from ampgrad._window.chunks import Chunks, Region, run_in_chunks
from ampgrad._window.groups import in_turn
from ampgrad._window.notes import CannotRewrite, Notes
from ampgrad._window.rows import HAVE_RULES, Rows, follow_rows

# Logits have at least this many classes for each feature, and this many values.
_CLASSES_PER_FEATURE, _FEWEST_VALUES = 3, 2**18
# Each chunk reads and writes the table's gradient. An H100 hides that from about 1,000 rows on.
_FEWEST_ROWS, _MOST_ROWS = 128, 2048
_MOST_MATMULS = 9  # Of a head, an adapter on it, and a teacher's head.


class Head(NamedTuple):
    matmul: Step
    side: int  # Of the operand that has the rows. The other is the table.

    @property
    def logits(self) -> Value:
        return self.matmul.results[0]

    @property
    def row_axes(self) -> range:
        """Of the logits."""
        count = len(self.matmul.operands[self.side].shape) - len(self._contracted)
        rank = len(self.logits.shape)
        return range(rank - count, rank) if self.side else range(count)

    @property
    def rows(self) -> int:
        return math.prod(self.logits.shape[axis] for axis in self.row_axes)

    @property
    def features(self) -> int:
        return math.prod(self.matmul.operands[self.side].shape[axis] for axis in self._contracted)

    @property
    def _contracted(self) -> tuple[int, ...]:
        return self.matmul.params["dimension_numbers"][0][self.side]


def find_heads(program: Program, stacked: Collection[Value]) -> Iterator[Head]:
    """Matmuls with the shape of a head's. Some are a layer's."""
    for step in program.steps:
        if step.name == "dot_general" and not step.params["dimension_numbers"][1][0]:
            # If either operand may have the rows, a user writes the table second.
            head = Head(step, side=int(step.operands[0] not in stacked))
            fewest = max(_FEWEST_VALUES, _CLASSES_PER_FEATURE * head.features * head.rows)
            if head.logits.size >= fewest and step.operands[head.side] in stacked:
                yield head


@dataclasses.dataclass
class HeadRewriter:
    stacked: Collection[Value]
    backward: Collection[Value]
    is_grouped: bool  # Whether several micro-batches run together.
    notes: Notes

    def rewrite(self, program: Program) -> Program:
        graph, tried = Graph(program), set()
        for head in [*find_heads(program, self.stacked)]:
            if head.logits in tried or head.logits in self.backward:
                continue
            if not (region := _find_region(program, graph, head, tried)):
                continue
            if not any(self._reduces(step, region) for step in region.steps):
                continue
            while region and (barriers := [*filter(is_barrier, region.steps)]):
                program = _dissolve(program, barriers)
                region = _find_region(program, Graph(program), head, tried)
            if region:
                tried.update(region.wide)
                program = self._rewrite_head(program, region, head)
            graph = Graph(program)
        if not self.notes.lines:
            self.notes.lines.append("It has no logits that are large enough to cut.")
        return program

    def _reduces(self, step: Step, region: Region) -> bool:
        """A loss does that to its logits. A layer that is recomputed may only look like a head."""
        return (
            step.name in REDUCTIONS
            and step.operands[0] in region.wide
            and step.operands[0] not in self.backward
        )

    def _rewrite_head(self, program: Program, region: Region, head: Head) -> Program:
        label, split = (
            f"Logits {list(head.logits.shape)}",
            devices.find_split(program, head.logits, head.row_axes),
        )
        most = min(max(2 * head.features, _FEWEST_ROWS), _MOST_ROWS)
        own_rows = head.rows // (split.count if split else 1)
        takes_turns = self.is_grouped and 2 * own_rows >= most
        if own_rows <= most and not takes_turns:
            self.notes.lines.append(f"{label} stay whole: they are no larger than a chunk.")
            return program

        if split and (
            prepared := devices.keep_local(program, region, head.matmul, head.side, split)
        ):
            program = prepared
            region = _find_region(program, Graph(program), head, set()) or region
        steps = region.steps
        try:
            if own_rows > most:
                steps = self._chunk(program, region, head, split, most / own_rows, label)
            else:
                self.notes.lines.append(f"{label} are made for one micro-batch at a time.")
        except CannotRewrite as reason:
            self.notes.lines.append(f"{label} stay whole for each micro-batch: {reason}.")
            self.notes.has_whole_logits = True
            if not takes_turns:
                return program
        if takes_turns:
            steps = [in_turn(steps, graphs.find_outputs(region.steps, region.graph), head.matmul)]
        return graphs.replace_steps(program, {*region.steps}, steps)

    def _chunk(
        self,
        program: Program,
        region: Region,
        head: Head,
        split: devices.Split | None,
        share: float,
        label: str,
    ) -> list[Step]:
        """Each chunk has at most `share` of the rows."""
        if split is None and devices.count_hidden_shards(head.logits) > 1:
            raise CannotRewrite("the mesh does not show which devices hold which rows")
        inside, reasons = {*region.steps}, []
        if any(not inside.issuperset(region.graph.users[x]) for x in region.wide):
            raise CannotRewrite("they are returned")
        for rows in _find_ways_to_cut(head, region, split):
            places = follow_rows(inside, region.graph, head.logits, rows)
            chunks = Chunks.of(rows.count, max(1, int(share * rows.count)))
            try:
                for step in region.steps:
                    if step not in places and not region.wide.isdisjoint(
                        [*step.operands, *step.results]
                    ):
                        raise CannotRewrite(f"a {step.name} may mix their rows")
                steps, loops = run_in_chunks(program, region, places, chunks)
            except CannotRewrite as reason:
                reasons.append(reason)
                continue
            self.notes.has_chunks = True
            again = f", {loops} times, since the gradient needs a sum over all rows" * (loops > 1)
            self.notes.lines.append(f"{label} are made in {chunks.count} chunks{again}.")
            return steps
        raise reasons[0]


def _find_ways_to_cut(head: Head, region: Region, split: devices.Split | None) -> list[Rows]:
    """The longest first. Rows that were flattened may be cut within each of their sequences."""
    ways = []
    for axis in head.row_axes:
        length, shards = head.logits.shape[axis], split.count if split and split.axis == axis else 1
        sequences = {x.shape[0] for x in region.wide if len(x.shape) > len(head.logits.shape)}
        outers = (n for n in sorted({shards, *sequences}) if n % shards == 0 and length % n == 0)
        ways += [Rows(axis, outer, 0, length // outer) for outer in outers if outer < length]
    return sorted(ways, key=lambda rows: -rows.count)


def _find_region(program: Program, graph: Graph, head: Head, tried: set[Value]) -> Region | None:
    """`None` if a layer lies between the steps that touch the logits."""
    wide, core, pending, matmuls = {head.logits}, set(), [head.logits], 0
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
                if 2 * x.size >= head.logits.size and x not in wide
            ]
            wide.update(new)
            pending += new

    positions = [graph.position[step] for step in core]
    span = program.steps[min(positions) : max(positions) + 1]
    # A step that comes before the first cannot depend on any, nor one after the last lead to any.
    between = _follow(span, core, "operands", "results") & _follow(
        span[::-1], core, "results", "operands"
    )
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


def _dissolve(program: Program, barriers: list[Step]) -> Program:
    """A checkpoint around part of the head has nothing to save once the head runs in chunks."""
    steps = []
    for step in program.steps:
        pairs = zip(step.operands, step.results, strict=False)
        steps += [alias(*pair, step) for pair in pairs] if step in barriers else [step]
    return dataclasses.replace(program, steps=steps)
