"""Runs the steps around the logits in a loop over chunks of their rows.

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
from ampgrad._jaxpr.loops import alias, trace_steps
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._sharding.layout import explicit_sharding
from ampgrad._window import terms
from ampgrad._window.editing import widen
from ampgrad._window.notes import CannotRewrite
from ampgrad._window.regions import Region
from ampgrad._window.rows import Places, Rows, is_sum

_MOST_LOOPS = 3
# The parameter that holds the shape of each primitive's result.
_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}


@dataclasses.dataclass(frozen=True)
class Chunks:
    count: int
    rows: int  # In each. The last may reach past the end.

    @classmethod
    def of(cls, rows: int, most: int) -> "Chunks":
        """Of one size if it can, since only then is no row masked."""
        fewest = math.ceil(rows / most)
        count = next((n for n in range(fewest, fewest * 3 // 2 + 1) if rows % n == 0), fewest)
        return cls(count, math.ceil(rows / count))


def run_in_chunks(
    program: Program, region: Region, places: dict[Step, Places], chunks: Chunks
) -> tuple[list[Step], int]:
    """The steps to run in place of the region's, and the number of loops among them."""
    for step in region.steps:
        if step not in places and region.touches_wide(step):
            raise CannotRewrite(f"a {step.name} may mix their rows")
    stages = _Stages(region, places)
    steps = [step for step in region.steps if step not in places]
    for stage in reversed(range(stages.count)):
        members, outputs = stages.gather(stage)
        if outputs:
            loop = _ChunkLoop(members, outputs, stages, chunks)
            traced, results = trace_steps(
                loop.run, [x for x, _ in loop.inputs], program, members[0]
            )
            steps += [
                *traced,
                *(alias(*pair, members[0]) for pair in zip(results, outputs, strict=True)),
            ]
    return sort(steps), stages.count


class _Stages:
    """Deals the steps out to loops. A step waits for the next loop if it needs a whole array."""

    def __init__(self, region: Region, places: dict[Step, Places]) -> None:
        self.region, self.places = region, places
        self.made = {
            x: rows
            for step, own in places.items()
            for x, rows in zip(step.results, own[len(step.operands) :], strict=True)
        }
        self.stage: dict[Step, int] = {}
        for step in region.steps:
            waits = [0]
            for operand, rows in self.operands(step):
                is_late = operand in self.made and not self.is_passed(operand, rows)
                if is_late and operand in region.wide:
                    raise CannotRewrite(f"a {step.name} mixes their rows")
                waits.append(self.stage.get(region.graph.maker.get(operand, step), 0) + is_late)
            self.stage[step] = max(waits)
        self.count = 1 + max(self.stage[step] for step in places)
        if self.count > _MOST_LOOPS:
            raise CannotRewrite(f"they would be made {self.count} times")
        inside = {*places}
        self._wanted = {x for x in self.made if not inside.issuperset(region.graph.users[x])}

    def operands(self, step: Step) -> list[tuple[Value, Rows | None]]:
        return [
            *zip(step.operands, self.places.get(step, [None] * len(step.operands)), strict=False)
        ]

    def is_passed(self, value: Value, rows: Rows | None) -> bool:
        """Whether the chunk that is made of `value` is the one that a user takes."""
        return rows is not None and self.made.get(value) == rows

    def gather(self, stage: int) -> tuple[list[Step], list[Value]]:
        """A loop's steps and outputs. Go from the last loop, whose needs the others must meet."""
        own = [step for step in self.region.steps if step in self.places]
        outputs = [
            x
            for step in own
            if self.stage[step] == stage
            for x in step.results
            if x in self._wanted
        ]
        members, needed = [], {*outputs}
        for step in reversed(own):
            if needed.isdisjoint(step.results):
                continue
            members.append(step)
            for operand in step.operands:
                if operand in self.made:
                    is_earlier = self.stage[self.region.graph.maker[operand]] < stage
                    is_stored = is_earlier and operand not in self.region.wide
                    (self._wanted if is_stored else needed).add(operand)
        return members[::-1], outputs


class _ChunkLoop:
    def __init__(
        self, steps: list[Step], outputs: list[Value], stages: _Stages, chunks: Chunks
    ) -> None:
        self.steps, self.outputs, self.stages, self.chunks = steps, outputs, stages, chunks
        made = {x for step in steps for x in step.results}
        used = dict.fromkeys(pair for step in steps for pair in stages.operands(step))
        self.inputs = [(x, rows) for x, rows in used if x not in made and x.literal is None]
        self.sums = [x for x in outputs if stages.made[x] is None]
        self.summed = {
            pair for step in steps if is_sum(stages.places[step]) for pair in stages.operands(step)
        }

    def run(self, *arrays: Any) -> list[Any]:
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
        totals, stacks = lax.scan(body, [terms.zeros(widen(x.aval)) for x in self.sums], stacks)
        results = {x: total.astype(x.dtype) for x, total in zip(self.sums, totals, strict=True)}
        results |= {
            x: self._join(stack, x, rows) for (x, rows), stack in zip(rest, stacks, strict=True)
        }
        return [results[x] for x in self.outputs]

    def _run_chunk(self, inputs: dict[Any, Any], index: Any) -> dict[Any, Any]:
        """Values are known by their rows too, as one input may be used both whole and cut."""
        env, names = {}, source_info_util.current_name_stack()

        def store(value: Value, rows: Rows | None, array: Any) -> None:
            if rows and (value, rows) in self.summed:
                array = self._fill_outside(rows, index, array, 0)
            env[value, rows] = array

        for (value, rows), array in inputs.items():
            store(value, rows, array)
        for step in self.steps:
            arrays = [env.get(pair, pair[0].literal) for pair in self.stages.operands(step)]
            places = self.stages.places[step]
            with step.context(names):
                results = step.bind(arrays, **self._resize(step, places))
                if step.name == "pad" and places[0] and places[0] != places[-1]:
                    results = [self._fill_outside(places[0], index, results[0], arrays[1])]
            for value, array in zip(step.results, results, strict=True):
                store(value, self.stages.made[value], array)
        return env

    def _resize(self, step: Step, places: Places) -> dict[str, Any]:
        """The parameters that change with the number of rows."""
        rows, params, count = places[-1], step.params, self.chunks.rows
        if rows is None:
            return {}
        shape = rows.resize(step.results[0].shape, count)

        def put(name: str, axis: int, entry: Any) -> dict[str, Any]:
            return {name: (*params[name][:axis], entry, *params[name][axis + 1 :])}

        if step.name == "slice":
            return put("start_indices", rows.axis, 0) | put(
                "limit_indices", rows.axis, shape[rows.axis]
            )
        if step.name == "pad":
            return put("padding_config", rows.axis, (0, 0, 0))
        if step.name == "gather" and places[0] and not places[1]:
            return put("slice_sizes", places[0].axis, shape[rows.axis])
        return {_SHAPES[step.name]: shape} if step.name in _SHAPES else {}

    def _fill_outside(self, rows: Rows, index: Any, chunk: Any, fill: Any) -> Any:
        """Fills the rows of `chunk` that the whole array does not have."""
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
        """Missing rows repeat the nearest, so that nothing is divided by zero."""
        axis, shape = rows.axis + 1, rows.split(array.shape)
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
        axis, shape = rows.axis + 1, rows.split(like.shape)
        count, size = self.chunks.count, self.chunks.rows
        stack = jnp.moveaxis(stack.reshape(count, *shape[:axis], size, *shape[axis + 1 :]), 0, axis)
        whole = stack.reshape(*shape[:axis], count * size, *shape[axis + 1 :])
        whole = lax.slice_in_dim(whole, rows.start, rows.stop, axis=axis)
        return lax.reshape(whole, like.shape, out_sharding=explicit_sharding(like.aval))
