"""Runs the ops around the logits in a loop over chunks of their rows.

One loop makes the logits, the loss and the gradients. If the gradients need something of all the
rows, such as their mean loss, that comes from a loop before, and the logits are made again.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from ampgrad._jaxpr.graph import sort
from ampgrad._jaxpr.loops import make_alias, trace_ops
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.rows import Places, Rows, is_sum, resize_params
from ampgrad._sharding.layout import choose_out_sharding
from ampgrad._window import terms
from ampgrad._window.editing import widen_type
from ampgrad._window.notes import CannotRewrite
from ampgrad._window.regions import HeadRegion

_MOST_LOOPS = 3


@dataclasses.dataclass(frozen=True)
class Chunks:
    """How the rows are cut: into `count` chunks of `rows` rows."""

    count: int
    rows: int  # In each. The last may reach past the end.

    @classmethod
    def choose(cls, rows: int, most: int) -> "Chunks":
        """Cuts `rows` rows into chunks of at most `most`, evenly if a few more chunks allow it.

        Only then does no row have to be masked.
        """
        fewest = math.ceil(rows / most)
        count = next((n for n in range(fewest, fewest * 3 // 2 + 1) if rows % n == 0), fewest)
        return cls(count, math.ceil(rows / count))


def run_in_chunks(
    program: Program, region: HeadRegion, places: dict[Op, Places], chunks: Chunks
) -> tuple[list[Op], int]:
    """Returns the ops to run in place of the region's, and the number of loops among them."""
    for op in region.ops:
        if op not in places and region.has_large_array(op):
            raise CannotRewrite(f"a {op.name} may mix their rows")
    stages = _Stages(region, places)
    ops = [op for op in region.ops if op not in places]
    for stage in reversed(range(stages.count)):
        members, outputs = stages.gather(stage)
        if outputs:
            loop = _ChunkLoop(members, outputs, stages, chunks)
            traced, results = trace_ops(loop.run, [x for x, _ in loop.inputs], program, members[0])
            ops += [
                *traced,
                *(make_alias(*pair, members[0]) for pair in zip(results, outputs, strict=True)),
            ]
    return sort(ops), stages.count


class _Stages:
    """Assigns the region's ops to loops. One that needs a whole array waits for the next loop."""

    def __init__(self, region: HeadRegion, places: dict[Op, Places]) -> None:
        self.region, self.places = region, places
        self.made = {
            x: rows
            for op, own in places.items()
            for x, rows in zip(op.results, own[len(op.operands) :], strict=True)
        }
        self.stage: dict[Op, int] = {}
        for op in region.ops:
            waits = [0]
            for operand, rows in self.place_operands(op):
                is_late = operand in self.made and not self.is_passed(operand, rows)
                if is_late and operand in region.large:
                    raise CannotRewrite(f"a {op.name} mixes their rows")
                waits.append(self.stage.get(region.graph.maker.get(operand, op), 0) + is_late)
            self.stage[op] = max(waits)
        self.count = 1 + max(self.stage[op] for op in places)
        if self.count > _MOST_LOOPS:
            raise CannotRewrite(f"they would be made {self.count} times")
        inside = {*places}
        self._wanted = {x for x in self.made if not inside.issuperset(region.graph.users[x])}

    def place_operands(self, op: Op) -> list[tuple[Value, Rows | None]]:
        """Pairs each operand of an op with where it holds the rows, or `None` if used whole."""
        return [*zip(op.operands, self.places.get(op, [None] * len(op.operands)), strict=False)]

    def is_passed(self, value: Value, rows: Rows | None) -> bool:
        """Whether `value` is made in the same chunks as those in which a user takes it."""
        return rows is not None and self.made.get(value) == rows

    def gather(self, stage: int) -> tuple[list[Op], list[Value]]:
        """Returns the ops and the outputs of one loop.

        Call it for the last loop first: it notes what that loop needs the earlier ones to store.
        """
        own = [op for op in self.region.ops if op in self.places]
        outputs = [
            x for op in own if self.stage[op] == stage for x in op.results if x in self._wanted
        ]
        members, needed = [], {*outputs}
        for op in reversed(own):
            if needed.isdisjoint(op.results):
                continue
            members.append(op)
            for operand in op.operands:
                if operand in self.made:
                    is_earlier = self.stage[self.region.graph.maker[operand]] < stage
                    is_stored = is_earlier and operand not in self.region.large
                    (self._wanted if is_stored else needed).add(operand)
        return members[::-1], outputs


class _ChunkLoop:
    """One scan that runs some of the region's ops on a chunk of the rows at a time."""

    def __init__(
        self, ops: list[Op], outputs: list[Value], stages: _Stages, chunks: Chunks
    ) -> None:
        self.ops, self.outputs, self.stages, self.chunks = ops, outputs, stages, chunks
        made = {x for op in ops for x in op.results}
        used = dict.fromkeys(pair for op in ops for pair in stages.place_operands(op))
        self.inputs = [(x, rows) for x, rows in used if x not in made and x.literal is None]
        self.sums = [x for x in outputs if stages.made[x] is None]
        self.summed = {
            pair for op in ops if is_sum(stages.places[op]) for pair in stages.place_operands(op)
        }

    def run(self, *arrays: Any) -> list[Any]:
        """Takes the arrays of `inputs`, runs the scan, and returns the whole `outputs`."""
        given = dict(zip(self.inputs, arrays, strict=True))
        cut = [(x, rows) for x, rows in self.inputs if rows]
        rest = [(x, rows) for x in self.outputs if (rows := self.stages.made[x])]

        def body(totals: list[Any], inputs: Any) -> tuple[list[Any], list[Any]]:
            index, pieces = inputs
            env = self._run_chunk(given | dict(zip(cut, pieces, strict=True)), index)
            new = [
                terms.add(total, env[x, None]) for total, x in zip(totals, self.sums, strict=True)
            ]
            return new, [env[pair] for pair in rest]

        stacks = jnp.arange(self.chunks.count), [self._cut(given[pair], pair[1]) for pair in cut]
        totals, stacks = lax.scan(
            body, [terms.make_zeros(widen_type(x.aval)) for x in self.sums], stacks
        )
        results = {x: total.astype(x.dtype) for x, total in zip(self.sums, totals, strict=True)}
        results |= {
            x: self._join(stack, x, rows) for (x, rows), stack in zip(rest, stacks, strict=True)
        }
        return [results[x] for x in self.outputs]

    def _run_chunk(self, inputs: dict[Any, Any], index: Any) -> dict[Any, Any]:
        """Runs the ops on chunk number `index`, and returns all their arrays.

        These are keyed by value and rows, as one input may be used both whole and cut.
        """
        env, names = {}, source_info_util.current_name_stack()

        def store(value: Value, rows: Rows | None, array: Any) -> None:
            if rows and (value, rows) in self.summed:
                array = self._fill_outside(rows, index, array, 0)
            env[value, rows] = array

        for (value, rows), array in inputs.items():
            store(value, rows, array)
        for op in self.ops:
            arrays = [env.get(pair, pair[0].literal) for pair in self.stages.place_operands(op)]
            places = self.stages.places[op]
            with op.restore_context(names):
                results = op.bind(arrays, **resize_params(op, places, self.chunks.rows))
                if op.name == "pad" and places[0] and places[0] != places[-1]:
                    results = [self._fill_outside(places[0], index, results[0], arrays[1])]
            for value, array in zip(op.results, results, strict=True):
                store(value, self.stages.made[value], array)
        return env

    def _fill_outside(self, rows: Rows, index: Any, chunk: Any, fill: Any) -> Any:
        """Sets to `fill` the rows of `chunk` that lie outside the whole array."""
        size = self.chunks.rows
        if (rows.start, rows.stop) == (0, self.chunks.count * size):
            return chunk
        length = chunk.shape[rows.axis]
        row = index * size + lax.iota(index.dtype, length) // (length // (rows.outer * size)) % size
        is_held = lax.broadcast_in_dim(
            (rows.start <= row) & (row < rows.stop),
            [n if axis == rows.axis else 1 for axis, n in enumerate(chunk.shape)],
            [rows.axis],
        )
        return jnp.where(is_held, chunk, jnp.asarray(fill, chunk.dtype))

    def _cut(self, array: Any, rows: Rows) -> Any:
        """Returns `array` as a stack of chunks.

        Rows that it lacks repeat the nearest one, so that nothing is divided by zero.
        """
        axis, shape = rows.axis + 1, rows.split_shape(array.shape)
        count, size = self.chunks.count, self.chunks.rows
        padded = whole = array.reshape(shape)
        if rows.length < count * size:
            first, last = (lax.index_in_dim(whole, index, axis) for index in (0, -1))
            ends = (
                jnp.repeat(first, rows.start, axis),
                jnp.repeat(last, count * size - rows.stop, axis),
            )
            padded = jnp.concatenate([ends[0], whole, ends[1]], axis)
        stack = jnp.moveaxis(
            padded.reshape(*shape[:axis], count, size, *shape[axis + 1 :]), axis, 0
        )
        return stack.reshape(count, *rows.resize(array.shape, size))

    def _join(self, stack: Any, like: Value, rows: Rows) -> Any:
        """Undoes `_cut`: returns a stack of chunks as one array of the type of `like`."""
        axis, shape = rows.axis + 1, rows.split_shape(like.shape)
        count, size = self.chunks.count, self.chunks.rows
        stack = jnp.moveaxis(stack.reshape(count, *shape[:axis], size, *shape[axis + 1 :]), 0, axis)
        whole = stack.reshape(*shape[:axis], count * size, *shape[axis + 1 :])
        whole = lax.slice_in_dim(whole, rows.start, rows.stop, axis=axis)
        return lax.reshape(whole, like.shape, out_sharding=choose_out_sharding(like.aval))
