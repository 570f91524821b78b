"""Restates how a loss picks its labels' logits, in a form that fuses and keeps rows apart.

The gradient of picking one entry of each row is a scatter into zeros, which XLA stores whole. A
comparison with the label gives the same array on the way. `logits[jnp.arange(n), labels]` names
its rows by number, which hides that each row reads only itself. And the largest of all
logits, which some log, is the largest of each row's.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import trees
from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.graph import Graph, prune
from ampgrad._jaxpr.loops import make_alias, trace_ops
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._window import terms


def restate_picks(program: Program) -> Program:
    """Returns `program` with its picks of labels, their gradients and its maxima restated."""
    graph, ops = Graph(program), []
    for op in program.ops:
        if op.name in ("reduce_max", "reduce_min") and len(op.params["axes"]) > 1:
            ops += _restate(op, _reduce_twice, op.operands, program)
            continue
        is_scatter = op.name == "scatter-add" and graph.is_zero(op.operands[0])
        labels = _find_labels(op, program, graph) if is_scatter or op.name == "gather" else None
        if labels is None or (labels is op.operands[1] and not is_scatter):
            ops.append(op)
            continue
        fn, array = (_spread, op.operands[2]) if is_scatter else (_pick, op.operands[0])
        ops += _restate(op, fn, [array, labels], program)
    return prune(dataclasses.replace(program, ops=ops))


def _restate(op: Op, fn: Callable[..., Any], operands: list[Value], program: Program) -> list[Op]:
    """Returns ops that make the result of `op` by `fn(op, *operands)`."""
    ops, (result,) = trace_ops(functools.partial(fn, op), operands, program, op)
    return [*ops, make_alias(result, op.results[0], op)]


def _reduce_twice(op: Op, array: Any) -> list[Any]:
    """Takes a maximum or a minimum over the last of its axes, and then over the others."""
    *others, last = sorted(op.params["axes"])
    reduce = lax.reduce_max if op.name == "reduce_max" else lax.reduce_min
    return [reduce(reduce(array, [last]), others)]


def _find_labels(op: Op, program: Program, graph: Graph) -> Value | None:
    """Returns the labels, if a gather or a scatter indexes one class in each row."""
    table, indices = op.operands[:2]
    _, _, indexed, table_batch, indices_batch = map(tuple, op.params["dimension_numbers"])
    rows, found = tuple(range(len(table.shape) - 1)), (*op.operands, *op.results)[2]
    count = math.prod(table.shape[:-1])
    if not rows or found.size != count or indices.size != count * len(indexed):
        return None
    if indexed == (len(rows),):  # JAX leaves an axis of length 1 out of the batch.
        is_batched = all(axis in table_batch or table.shape[axis] == 1 for axis in rows)
        is_in_order = all(x == tuple(sorted(x)) for x in (table_batch, indices_batch))
        return indices if is_batched and is_in_order else None
    joined = graph.find_maker(indices, "concatenate")
    if not joined or indexed != (*rows, len(rows)) or len(joined.operands) != len(indexed):
        return None
    is_by_columns = (
        joined.params["dimension"] == len(rows) and indices.shape[:-1] == table.shape[:-1]
    )
    counted = tuple(_find_counted_axis(x, program, graph) for x in joined.operands[:-1])
    return joined.operands[-1] if is_by_columns and counted == rows else None


def _find_counted_axis(value: Value, program: Program, graph: Graph) -> int | None:
    """Returns the axis along which `value` is known to be 0, 1, 2 and so on, if there is one."""
    op, constant = graph.maker.get(value), program.constants.get(value)
    if op is None:
        if constant is None or is_traced(constant):
            return None
        return 0 if np.array_equal(constant, np.arange(value.size)) else None
    if op.name == "iota":
        return op.params["dimension"]
    if op.name == "select_n":  # As JAX wraps negative indices.
        test = graph.find_maker(op.operands[0], "lt")
        is_wrap = test and test.operands[0] is op.operands[1] and graph.is_zero(test.operands[1])
        return _find_counted_axis(op.operands[1], program, graph) if is_wrap else None
    is_wide = value.dtype.itemsize >= 4
    if op.name not in ("broadcast_in_dim", "convert_element_type", "pvary") or not is_wide:
        return None
    axis = _find_counted_axis(op.operands[0], program, graph)
    if axis is None or op.name != "broadcast_in_dim":
        return axis
    new = int(op.params["broadcast_dimensions"][axis])
    return new if value.shape[new] == op.operands[0].shape[axis] else None


def _pick(gather: Op, table: Any, labels: Any) -> list[Any]:
    """Gathers each row's entry at its label, with the rows as batch axes."""
    rows, last = tuple(range(table.ndim - 1)), (table.ndim - 1,)
    numbers = lax.GatherDimensionNumbers((), last, last, rows, rows)
    (picked,) = gather.bind([table, labels], dimension_numbers=numbers, indices_are_sorted=False)
    return [picked.reshape(gather.results[0].shape)]


def _spread(scatter: Op, updates: Any, labels: Any) -> list[Any]:
    """Puts each row's update at its label, among zeros, by a comparison and not a scatter."""
    *rows, classes = scatter.results[0].shape
    labels = labels.reshape(*rows, 1).astype(jnp.result_type(int))
    if scatter.params["mode"] == lax.GatherScatterMode.CLIP:
        labels = jnp.clip(labels, 0, classes - 1)
    is_label = labels == lax.broadcasted_iota(labels.dtype, (*[1] * len(rows), classes), len(rows))
    spread = jnp.where(is_label, updates.reshape(*rows, 1), jnp.zeros((), updates.dtype))
    return [trees.cast_like(spread, terms.make_zeros(scatter.results[0].aval))]
