"""Cuts a region into jobs, one for each of its matrices."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._jaxpr.primitives import parse_names
from ampgrad._jaxpr.rows import Rows
from ampgrad._matrices import stacks
from ampgrad._matrices.regions import Region
from ampgrad._matrices.replay import replay
from ampgrad._matrices.sources import Nest, count_batch, count_work
from ampgrad._sharding import partition

# A table, such as an embedding, is so long that its products with itself are small. One owner would
# take longer than all devices together, and would need gigabytes.
_TABLE_SIZE, _TABLE_ASPECT = 2**25, 8
_NOT_MAPPED = parse_names("cond ffi_call pure_callback while")


class Cut(NamedTuple):
    """One axis of a stack, along which the matrices have nothing to do with each other."""

    axis: int  # Of the param.
    length: int
    inputs: list[Rows | None]
    outputs: list[Rows]


@dataclasses.dataclass(eq=False)
class Job:
    """The program for one matrix of a region, and the way from the region's arrays to its own."""

    region: Region
    cuts: list[Cut]
    nest: Nest

    @classmethod
    def cut_out(cls, region: Region, owners: int) -> "Job":
        """Cuts along each axis that is proved to be a stack's, first one that `owners` divides."""
        job, shape = cls(region, [], Nest(region.program)), region.shape
        # The first cut should be the axis that is split already. `shard_state` splits the layers,
        # and a mesh mostly their experts.
        order = range(len(shape))[:: 1 if partition.count_shares() > 1 else -1]
        for axis in sorted(order, key=lambda axis: shape[axis] % owners > 0):
            program, length = job.nest.program, shape[axis]
            starts = [
                x
                for x, whole in zip(program.inputs, region.program.inputs, strict=True)
                if len(whole.shape) > 2 and whole.shape[: axis + 1] == shape[: axis + 1]
            ]
            rows = dict.fromkeys(starts, Rows(axis, 1, 0, length))
            if length > 1 and starts and (placed := stacks.follow(job.nest, rows, length)):
                ends = [*map(placed.get, program.inputs)], [placed[x] for x in program.outputs]
                job = cls(
                    region, [*job.cuts, Cut(axis, length, *ends)], stacks.shrink(job.nest, placed)
                )
        return job

    @property
    def count(self) -> int:
        """How many matrices the region has."""
        return math.prod(cut.length for cut in self.cuts)

    @functools.cached_property
    def size(self) -> int:
        """The values in the largest array of one matrix."""
        return max(x.size for op in self.nest.walk() for x in (*op.operands, *op.results))

    @functools.cached_property
    def cost(self) -> int:
        return sum(map(count_work, self.nest.list_products()))

    @property
    def is_table(self) -> bool:
        operands = (x for op in self.nest.list_products() for x in op.operands)
        largest = max(operands, key=lambda x: x.size)
        return largest.size > max(_TABLE_SIZE, _TABLE_ASPECT * min(largest.shape[-2:]) ** 2)

    @property
    def is_uncut_stack(self) -> bool:
        """Whether it still holds a stack, which one owner would have to step alone."""
        cut, shape = [x.axis for x in self.cuts], self.region.shape
        lengths = {n for axis, n in enumerate(shape[:-2]) if axis not in cut and n > 1}
        scans = (op for op in self.nest.walk() if op.name == "scan")
        scanned = {x.shape[0] for op in scans for x in op.operands if len(x.shape) > 2}
        batched = any(count_batch(op) > 1 for op in self.nest.list_products())
        return bool(lengths and (batched or lengths & scanned))

    @property
    def can_be_mapped(self) -> bool:
        """Under `vmap`, every branch would run for every matrix, and a callback might fail."""
        return _NOT_MAPPED.isdisjoint(op.name for op in self.nest.walk())

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for jobs that compute the same function."""
        return _describe(self.nest)

    def is_stacked(self, index: int) -> bool:
        """Whether each matrix has its own part of the input number `index`."""
        return any(cut.inputs[index] for cut in self.cuts)

    def stack(self, index: int, x: Any) -> jax.Array:
        """Returns the region's input number `index`, with an entry for each matrix."""
        x = jnp.asarray(x)
        for lead, cut in enumerate(self.cuts):
            if rows := cut.inputs[index]:
                first, own = x.shape[:lead], x.shape[lead:]
                x = jnp.moveaxis(
                    x.reshape(*first, *rows.split_shape(own)), lead + rows.axis + 1, lead
                )
                x = x.reshape(*first, cut.length, *rows.resize(own, 1))
            else:
                x = jnp.repeat(jnp.expand_dims(x, lead), cut.length, lead)
        return x.reshape(self.count, *x.shape[len(self.cuts) :])

    def unstack(self, index: int, x: jax.Array) -> jax.Array:
        """Returns the region's output number `index`, from an entry for each matrix."""
        x = x.reshape(*(cut.length for cut in self.cuts), *x.shape[1:])
        for lead, cut in reversed([*enumerate(self.cuts)]):
            rows, first, own = cut.outputs[index], x.shape[:lead], x.shape[lead + 1 :]
            x = x.reshape(
                *first, cut.length, *own[: rows.axis], rows.outer, -1, *own[rows.axis + 1 :]
            )
            whole = (n * cut.length if axis == rows.axis else n for axis, n in enumerate(own))
            x = jnp.moveaxis(x, lead, lead + rows.axis + 1).reshape(*first, *whole)
        return x

    def run(self, arrays: Sequence[Any], varying: frozenset[Hashable]) -> list[Any]:
        """Runs the job on one matrix, whose owners differ along the `varying` mesh axes."""
        return replay(self.nest, arrays, {}, varying)


def _describe(nest: Nest) -> Hashable:
    """Returns all that decides what a program computes."""
    program = nest.program
    made = [*program.inputs, *(x for op in program.ops for x in op.results)]
    numbers = {x: index for index, x in enumerate(made)}

    def describe_value(x: Value) -> Hashable:
        if x in numbers:
            return numbers[x]
        held = program.constants.get(x, x.literal)
        is_number = x.size <= 1 and not (is_traced(held) or x.is_key)
        return x.aval, np.asarray(held).tobytes() if is_number else id(held)

    def describe_op(op: Op) -> Hashable:
        is_open = op in nest.bodies and op.name in control_flow.RULES
        skipped = control_flow.BODIES[op.name] if is_open else ()
        params = tuple(entry for entry in op.params.items() if entry[0] not in skipped)
        bodies = tuple(_describe(body) for body, _ in nest.bodies.get(op, ()))
        return op.primitive, params, bodies, *map(describe_value, op.operands)

    inputs, outputs = tuple(x.aval for x in program.inputs), map(describe_value, program.outputs)
    return inputs, tuple(map(describe_op, program.ops)), *outputs
