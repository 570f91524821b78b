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
from ampgrad._jaxpr.graph import Graph, replace_steps
from ampgrad._jaxpr.loops import Loop, alias, barrier, trace_steps, walk
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._sharding import layout
from ampgrad._window.regions import Region
from ampgrad._window.rows import Places, Rows, follow_rows, is_sum


class Split(NamedTuple):
    """The mesh axes over which one axis of the logits is sharded."""

    axis: int
    names: tuple[Any, ...]
    mesh: Any

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.names)

    def without(self, spec: Sequence[Any]) -> list[Any]:
        """`spec`, gathered over these mesh axes."""
        return [
            tuple(x for x in layout.axes_of(entry) if x not in self.names) or None for entry in spec
        ]


def is_on_several(value: Value) -> bool:
    """Whether it lies on a mesh whose devices the compiler manages."""
    mesh = value.aval.sharding.mesh if value.dtype is not None else None
    return bool(mesh) and any(
        mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def is_on_cpu(values: Iterable[Value]) -> bool:
    """A mesh names its devices, even where a program is compiled for others than the default."""
    found = (x.aval.sharding.mesh.abstract_device for x in values if x.dtype is not None)
    return next((x.device_kind for x in found if x), jax.default_backend()) == "cpu"


def count_hidden_shards(value: Value) -> int:
    """Into how many shards it may be divided, beyond what its type shows."""
    mesh = value.aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def find_split(program: Program, logits: Value, row_axes: Sequence[int]) -> Split | None:
    """On an Auto mesh, the user's constraints tell, or else the rows are taken to be on all axes.

    A wrong guess costs time, and changes no result.
    """
    mesh, spec = logits.aval.sharding.mesh, logits.aval.sharding.spec
    for axis in row_axes:
        if spec[axis]:
            return Split(axis, layout.axes_of(spec[axis]), mesh)
    if not (row_axes and (hidden := layout.hidden_axes(mesh))):
        return None
    axis = row_axes[0]
    hints = (
        step.params["sharding"].spec[0]
        for step in walk(program.steps)
        if step.name == "sharding_constraint"
        and step.results[0].shape[:-1] == logits.shape[:-1]
        and isinstance(step.params["sharding"], jax.NamedSharding)
        and step.params["sharding"].spec
    )
    hinted = next((layout.axes_of(x) for x in hints if x is not jax.P.UNCONSTRAINED), hidden)
    split = Split(axis, tuple(name for name in hinted if name in hidden), mesh)
    return split if logits.shape[axis] % split.devices == 0 else None


def keep_local(program: Program, region: Region, matmul: Step, side: int, split: Split) -> Program:
    """`matmul` makes the logits, from its operand on `side` and the table."""
    logits, table = matmul.results[0], matmul.operands[1 - side]
    rows = Rows(split.axis, 1, 0, logits.shape[split.axis])
    for step, places in follow_rows({*region.steps}, region.graph, logits, rows).items():
        if (
            step.name == "dot_general"
            and is_sum(places)
            and all(x and x.outer == 1 for x in places[:2])
        ):
            by_device = functools.partial(_sum_by_device, step, places, split)
            steps, (result,) = trace_steps(by_device, step.operands, program, step)
            program = replace_steps(program, {step}, [*steps, alias(result, step.results[0], step)])

    contracted = matmul.params["dimension_numbers"][0][1 - side]
    steps, (gathered,) = trace_steps(
        functools.partial(_gather, split, contracted), [table], program, matmul
    )
    for step in region.steps:
        step.operands = [gathered if x is table else x for x in step.operands]
    return replace_steps(program, {matmul}, [*steps, matmul])


def reduce_early(program: Program) -> Program:
    """Has the devices add up their parts before the layers' backward pass, which frees them."""
    makers = Graph(program).maker
    for step in program.steps:
        loop = makers.get(step.operands[0]) if step.name == "reduce_sum" else None
        if (
            type(step) is Step
            and isinstance(loop, Loop)
            and step.operands[0] in loop.results[: loop.carries]
        ):
            tied = [*step.results, *loop.results[loop.carries :]]
            untied = [Value.typed(x.aval) for x in tied]
            step.results, loop.results[loop.carries :] = untied[:1], untied[1:]
            program = replace_steps(program, {step}, [step, barrier(untied, tied, step)])
    return program


def _sum_by_device(step: Step, places: Places, split: Split, *operands: Any) -> list[Any]:
    """The matmul `step`, with a batch axis for the devices, and then the sum over that."""
    arrays, contracted, batch = [], [], []
    for side, (array, rows) in enumerate(zip(operands, places, strict=False)):
        assert rows
        shape, axis = array.shape, rows.axis
        arrays.append(array.reshape(*shape[:axis], split.devices, -1, *shape[axis + 1 :]))
        own = ([x + (x >= axis) for x in pair[side]] for pair in step.params["dimension_numbers"])
        contracted.append(next(own))
        batch.append([axis, *next(own)])
    (like,) = step.results
    lhs, rhs = arrays
    numbers: Any = contracted, batch
    parts = lax.dot_general(lhs, rhs, numbers, step.params["precision"], like.dtype)
    total = dtypes.widened(parts).sum(0)
    if like.aval.sharding.mesh.explicit_axes:
        total = jax.reshard(total, like.aval.sharding)
    return [total.astype(like.dtype)]


def _gather(split: Split, contracted: Sequence[int], table: Any) -> list[Any]:
    if not {*split.names} <= {*split.mesh.auto_axes}:
        spec = jax.P(*split.without(jax.typeof(table).sharding.spec))
        return [jax.reshard(table, jax.NamedSharding(split.mesh, spec))]
    # The classes may be sharded over the other axes.
    classes = jax.P.UNCONSTRAINED if {*layout.hidden_axes(split.mesh)} - {*split.names} else None
    spec = jax.P(*(None if axis in contracted else classes for axis in range(table.ndim)))
    return [lax.with_sharding_constraint(table, jax.NamedSharding(split.mesh, spec))]
