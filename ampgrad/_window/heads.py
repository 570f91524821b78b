"""Finds the logits in a program, and has few of them exist at a time.

They are the large result of a forward matmul, from which nothing as large reaches another layer.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ampgrad._jaxpr import graph as graphs
from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.loops import Loop, is_barrier
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import MATMULS, REDUCTIONS
from ampgrad._jaxpr.rows import Rows, follow_rows
from ampgrad._window import devices
from ampgrad._window.chunks import Chunks, run_in_chunks
from ampgrad._window.groups import wrap_in_turn
from ampgrad._window.notes import CannotRewrite, Notes
from ampgrad._window.regions import HeadRegion, find_region, remove_barriers

# Logits have at least this many classes for each feature, and this many values.
_CLASSES_PER_FEATURE, _FEWEST_VALUES = 3, 2**18
# Each chunk reads and writes the table's gradient. An H100 hides that from about 1,000 rows on.
_FEWEST_ROWS, _MOST_ROWS = 128, 2048


class Head(NamedTuple):
    """A matmul that may make logits, from rows of features and a table of classes."""

    matmul: Op
    side: int  # Of the operand that has the rows. The other is the table.

    @property
    def logits(self) -> Value:
        return self.matmul.results[0]

    @property
    def row_axes(self) -> range:
        """The axes of the logits that hold the rows."""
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
    """Yields the matmuls with the shape of a head's. Some of them may be a layer's."""
    layers = (op for op in program.ops if isinstance(op, Loop) or op.name in (*MATMULS, "gather"))
    activations = graphs.find_dependents(program, (x for op in layers for x in op.results))
    for op in program.ops:
        if op.name == "dot_general" and not op.params["dimension_numbers"][1][0]:
            claims = [(x in stacked, x in activations) for x in op.operands]  # To have the rows.
            head = Head(op, side=int(claims[1] > claims[0]))
            fewest = max(_FEWEST_VALUES, _CLASSES_PER_FEATURE * head.features * head.rows)
            if head.logits.size >= fewest and op.operands[head.side] in stacked:
                yield head


@dataclasses.dataclass
class HeadRewriter:
    """Rewrites each head of a program so that few of its logits exist at a time.

    `stacked` values differ between the micro-batches, and `backward` ones are of the backward pass.
    """

    stacked: Collection[Value]
    backward: Collection[Value]
    is_grouped: bool  # Whether several micro-batches run together.
    notes: Notes

    def rewrite(self, program: Program) -> Program:
        """Returns `program` with each head rewritten that can be, and notes what happened."""
        graph, tried = Graph(program), set()
        for head in [*find_heads(program, self.stacked)]:
            if head.logits in tried or head.logits in self.backward:
                continue
            if not (region := find_region(program, graph, head.logits, tried)):
                continue
            if not any(self._is_loss_reduction(op, region) for op in region.ops):
                continue
            while region and (barriers := [*filter(is_barrier, region.ops)]):
                program = remove_barriers(program, barriers)
                region = find_region(program, Graph(program), head.logits, tried)
            if region:
                tried.update(region.large)
                program = self._rewrite_head(program, region, head)
            graph = Graph(program)
        if not self.notes.lines:
            self.notes.lines.append("It has no logits that are large enough to cut.")
        return program

    def _is_loss_reduction(self, op: Op, region: HeadRegion) -> bool:
        """Whether an op reduces the region's logits in the forward pass, as a loss does.

        That tells a head from a recomputed layer of the same shape.
        """
        return (
            op.name in REDUCTIONS
            and op.operands[0] in region.large
            and op.operands[0] not in self.backward
        )

    def _rewrite_head(self, program: Program, region: HeadRegion, head: Head) -> Program:
        """Runs one head in chunks, for one micro-batch at a time, or both, as its size demands."""
        label = f"Logits {list(head.logits.shape)}"
        row_sharding = devices.find_row_sharding(program, head.logits, head.row_axes)
        most = min(max(2 * head.features, _FEWEST_ROWS), _MOST_ROWS)
        own_rows = head.rows // (row_sharding.devices if row_sharding else 1)
        takes_turns = self.is_grouped and 2 * own_rows >= most
        if own_rows <= most and not takes_turns:
            self.notes.lines.append(f"{label} stay whole: they are no larger than a chunk.")
            return program

        if row_sharding and row_sharding.devices > 1:
            program = devices.keep_local(program, region, head.matmul, head.side, row_sharding)
            region = find_region(program, Graph(program), head.logits, set()) or region
        ops = region.ops
        try:
            if own_rows > most:
                ops = self._chunk(program, region, head, row_sharding, most / own_rows, label)
            else:
                self.notes.lines.append(f"{label} are made for one micro-batch at a time.")
        except CannotRewrite as reason:
            self.notes.lines.append(f"{label} stay whole for each micro-batch: {reason}.")
            self.notes.has_whole_logits = True
            if not takes_turns:
                return program
        if takes_turns:
            ops = [wrap_in_turn(ops, graphs.find_outputs(region.ops, region.graph), head.matmul)]
        return graphs.replace_ops(program, {*region.ops}, ops)

    def _chunk(
        self,
        program: Program,
        region: HeadRegion,
        head: Head,
        row_sharding: devices.RowSharding | None,
        fraction: float,
        label: str,
    ) -> list[Op]:
        """Returns ops that run the region in chunks of at most `fraction` of its rows."""
        if row_sharding is None and devices.count_hidden_shards(head.logits) > 1:
            raise CannotRewrite("the mesh does not show which devices hold which rows")
        inside, reasons = {*region.ops}, []
        if any(not inside.issuperset(region.graph.users[x]) for x in region.large):
            raise CannotRewrite("they are returned")
        for rows in _find_ways_to_cut(head, region, row_sharding):
            places = follow_rows(inside, region.graph, head.logits, rows)
            chunks = Chunks.choose(rows.length, max(1, int(fraction * rows.length)))
            try:
                ops, loops = run_in_chunks(program, region, places, chunks)
            except CannotRewrite as reason:
                reasons.append(reason)
                continue
            self.notes.has_chunks = True
            again = f", {loops} times, since the gradient needs a sum over all rows" * (loops > 1)
            self.notes.lines.append(f"{label} are made in {chunks.count} chunks{again}.")
            return ops
        raise reasons[0]


def _find_ways_to_cut(
    head: Head, region: HeadRegion, row_sharding: devices.RowSharding | None
) -> list[Rows]:
    """Returns the axes along which the logits could be cut into chunks, the longest first.

    Rows that were flattened may be cut within each of their sequences.
    """
    ways = []
    for axis in head.row_axes:
        length, shards = (
            head.logits.shape[axis],
            row_sharding.devices if row_sharding and row_sharding.axis == axis else 1,
        )
        sequences = {x.shape[0] for x in region.large if len(x.shape) > len(head.logits.shape)}
        outers = (n for n in sorted({shards, *sequences}) if n % shards == 0 and length % n == 0)
        ways += [Rows(axis, outer, 0, length // outer) for outer in outers if outer < length]
    return sorted(ways, key=lambda rows: -rows.length)
