"""Keeps a loop over the logits from communicating in every trip.

Where devices hold different rows, the table is gathered before the loop. Each device sums its own
rows' part of the table's gradient, and the parts are added up after the loop.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from ampgrad._base import dtypes
from ampgrad._jaxpr.graph import Graph, replace_ops
from ampgrad._jaxpr.loops import Loop, make_alias, make_barrier, trace_ops, walk
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.rows import Places, Rows, follow_rows, is_sum
from ampgrad._sharding import layout
from ampgrad._window.regions import HeadRegion


class RowSharding(NamedTuple):
    """The mesh axes over which one axis of the logits is sharded."""

    axis: int
    mesh_axes: tuple[Any, ...]
    mesh: Any

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes)

    def remove_from(self, spec: Sequence[Any]) -> list[Any]:
        """Returns `spec` without these mesh axes, which is that of an array gathered over them."""
        return [
            tuple(x for x in layout.list_axes(entry) if x not in self.mesh_axes) or None
            for entry in spec
        ]


def is_on_several(value: Value) -> bool:
    """Whether `value` lies on a mesh with several devices that the compiler manages."""
    mesh = value.aval.sharding.mesh if value.dtype is not None else None
    return bool(mesh) and any(
        mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def is_on_cpu(values: Iterable[Value]) -> bool:
    """Whether the program of these values is compiled for CPUs."""
    return layout.has_cpus(x.aval.sharding.mesh for x in values if x.dtype is not None)


def count_hidden_shards(value: Value) -> int:
    """Returns into how many shards the compiler may divide `value`, beyond what its type shows."""
    mesh = value.aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def find_row_sharding(
    program: Program, logits: Value, row_axes: Sequence[int]
) -> RowSharding | None:
    """Returns how the rows of `logits` are sharded, or `None` if they are not or it is unknown.

    On an Auto mesh the user's constraints tell, or else the rows are taken to be on all axes. A
    wrong guess costs time, and changes no result.
    """
    mesh, spec = logits.aval.sharding.mesh, logits.aval.sharding.spec
    for axis in row_axes:
        if spec[axis]:
            return RowSharding(axis, layout.list_axes(spec[axis]), mesh)
    if not (row_axes and (hidden := layout.find_hidden_axes(mesh))):
        return None
    axis = row_axes[0]
    hints = (
        op.params["sharding"].spec[0]
        for op in walk(program.ops)
        if op.name == "sharding_constraint"
        and op.results[0].shape[:-1] == logits.shape[:-1]
        and isinstance(op.params["sharding"], jax.NamedSharding)
        and op.params["sharding"].spec
    )
    hinted = next((layout.list_axes(x) for x in hints if x is not jax.P.UNCONSTRAINED), hidden)
    row_sharding = RowSharding(axis, tuple(name for name in hinted if name in hidden), mesh)
    return row_sharding if logits.shape[axis] % row_sharding.devices == 0 else None


def keep_local(
    program: Program, region: HeadRegion, matmul: Op, side: int, row_sharding: RowSharding
) -> Program:
    """Rewrites a region so that no device needs another's data within it.

    `matmul` makes the logits, from the rows on `side` and the table. The table is gathered first,
    and each sum over the rows becomes one for each device.
    """
    logits, table = matmul.results[0], matmul.operands[1 - side]
    rows = Rows(row_sharding.axis, 1, 0, logits.shape[row_sharding.axis])
    for op, places in follow_rows({*region.ops}, region.graph, logits, rows).items():
        if (
            op.name == "dot_general"
            and is_sum(places)
            and all(x and x.outer == 1 for x in places[:2])
        ):
            by_device = functools.partial(_sum_by_device, op, places, row_sharding)
            ops, (result,) = trace_ops(by_device, op.operands, program, op)
            program = replace_ops(program, {op}, [*ops, make_alias(result, op.results[0], op)])

    contracted = matmul.params["dimension_numbers"][0][1 - side]
    ops, (gathered,) = trace_ops(
        functools.partial(_gather, row_sharding, contracted), [table], program, matmul
    )
    for op in region.ops:
        op.operands = [gathered if x is table else x for x in op.operands]
    return replace_ops(program, {matmul}, [*ops, matmul])


def reduce_early(program: Program) -> Program:
    """Has the devices add up their partial sums right after the loop that made them.

    A barrier puts that before the layers' backward pass, so that the partial sums are freed.
    """
    makers = Graph(program).maker
    for op in program.ops:
        loop = makers.get(op.operands[0]) if op.name == "reduce_sum" else None
        if (
            type(op) is Op
            and isinstance(loop, Loop)
            and op.operands[0] in loop.results[: loop.carries]
        ):
            tied = [*op.results, *loop.results[loop.carries :]]
            untied = [Value.from_aval(x.aval) for x in tied]
            op.results, loop.results[loop.carries :] = untied[:1], untied[1:]
            program = replace_ops(program, {op}, [op, make_barrier(untied, tied, op)])
    return program


def _sum_by_device(op: Op, places: Places, row_sharding: RowSharding, *operands: Any) -> list[Any]:
    """Runs a matmul that sums over rows on each device's own rows, and then adds up the devices."""
    arrays, contracted, batch = [], [], []
    for side, (array, rows) in enumerate(zip(operands, places, strict=False)):
        assert rows
        shape, axis = array.shape, rows.axis
        arrays.append(array.reshape(*shape[:axis], row_sharding.devices, -1, *shape[axis + 1 :]))
        own = ([x + (x >= axis) for x in pair[side]] for pair in op.params["dimension_numbers"])
        contracted.append(next(own))
        batch.append([axis, *next(own)])
    (like,) = op.results
    lhs, rhs = arrays
    numbers: Any = contracted, batch
    parts = lax.dot_general(lhs, rhs, numbers, op.params["precision"], like.dtype)
    total = dtypes.widen(parts).sum(0)
    if like.aval.sharding.mesh.explicit_axes:
        total = jax.reshard(total, like.aval.sharding)
    return [total.astype(like.dtype)]


def _gather(row_sharding: RowSharding, contracted: Sequence[int], table: Any) -> list[Any]:
    """Returns `table`, gathered over the mesh axes that shard the rows."""
    if not {*row_sharding.mesh_axes} <= {*row_sharding.mesh.auto_axes}:
        spec = jax.P(*row_sharding.remove_from(jax.typeof(table).sharding.spec))
        return [jax.reshard(table, jax.NamedSharding(row_sharding.mesh, spec))]
    # The classes may be sharded over the other axes.
    classes = (
        jax.P.UNCONSTRAINED
        if {*layout.find_hidden_axes(row_sharding.mesh)} - {*row_sharding.mesh_axes}
        else None
    )
    spec = jax.P(*(None if axis in contracted else classes for axis in range(table.ndim)))
    return [lax.with_sharding_constraint(table, jax.NamedSharding(row_sharding.mesh, spec))]
