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
from ampgrad._jaxpr.loops import alias, trace_steps
from ampgrad._jaxpr.steps import Program, Step, Value
from ampgrad._window import terms


def restate_picks(program: Program) -> Program:
    graph, steps = Graph(program), []
    for step in program.steps:
        if step.name in ("reduce_max", "reduce_min") and len(step.params["axes"]) > 1:
            steps += _restate(step, _reduce_twice, step.operands, program)
            continue
        is_scatter = step.name == "scatter-add" and graph.is_zero(step.operands[0])
        labels = _find_labels(step, program, graph) if is_scatter or step.name == "gather" else None
        if labels is None or (labels is step.operands[1] and not is_scatter):
            steps.append(step)
            continue
        fn, array = (_spread, step.operands[2]) if is_scatter else (_pick, step.operands[0])
        steps += _restate(step, fn, [array, labels], program)
    return prune(dataclasses.replace(program, steps=steps))


def _restate(
    step: Step, fn: Callable[..., Any], operands: list[Value], program: Program
) -> list[Step]:
    steps, (result,) = trace_steps(functools.partial(fn, step), operands, program, step)
    return [*steps, alias(result, step.results[0], step)]


def _reduce_twice(step: Step, array: Any) -> list[Any]:
    *others, last = sorted(step.params["axes"])
    reduce = lax.reduce_max if step.name == "reduce_max" else lax.reduce_min
    return [reduce(reduce(array, [last]), others)]


def _find_labels(step: Step, program: Program, graph: Graph) -> Value | None:
    """If `step` indexes one entry of the last axis in each row, then which."""
    table, indices = step.operands[:2]
    _, _, indexed, table_batch, indices_batch = map(tuple, step.params["dimension_numbers"])
    rows, found = tuple(range(len(table.shape) - 1)), (*step.operands, *step.results)[2]
    count = math.prod(table.shape[:-1])
    if not rows or found.size != count or indices.size != count * len(indexed):
        return None
    if indexed == (len(rows),):  # JAX leaves an axis of length 1 out of the batch.
        is_batched = all(axis in table_batch or table.shape[axis] == 1 for axis in rows)
        is_in_order = all(x == tuple(sorted(x)) for x in (table_batch, indices_batch))
        return indices if is_batched and is_in_order else None
    joined = graph.made_by(indices, "concatenate")
    if not joined or indexed != (*rows, len(rows)) or len(joined.operands) != len(indexed):
        return None
    is_by_columns = (
        joined.params["dimension"] == len(rows) and indices.shape[:-1] == table.shape[:-1]
    )
    counted = tuple(_find_counted_axis(x, program, graph) for x in joined.operands[:-1])
    return joined.operands[-1] if is_by_columns and counted == rows else None


def _find_counted_axis(value: Value, program: Program, graph: Graph) -> int | None:
    """The axis along which `value` is known to be 0, 1, 2 and so on."""
    step, constant = graph.maker.get(value), program.constants.get(value)
    if step is None:
        if constant is None or is_traced(constant):
            return None
        return 0 if np.array_equal(constant, np.arange(value.size)) else None
    if step.name == "iota":
        return step.params["dimension"]
    if step.name == "select_n":  # As JAX wraps negative indices.
        test = graph.made_by(step.operands[0], "lt")
        is_wrap = test and test.operands[0] is step.operands[1] and graph.is_zero(test.operands[1])
        return _find_counted_axis(step.operands[1], program, graph) if is_wrap else None
    is_wide = value.dtype.itemsize >= 4
    if step.name not in ("broadcast_in_dim", "convert_element_type", "pvary") or not is_wide:
        return None
    axis = _find_counted_axis(step.operands[0], program, graph)
    if axis is None or step.name != "broadcast_in_dim":
        return axis
    new = int(step.params["broadcast_dimensions"][axis])
    return new if value.shape[new] == step.operands[0].shape[axis] else None


def _pick(gather: Step, table: Any, labels: Any) -> list[Any]:
    rows, last = tuple(range(table.ndim - 1)), (table.ndim - 1,)
    numbers = lax.GatherDimensionNumbers((), last, last, rows, rows)
    (picked,) = gather.bind([table, labels], dimension_numbers=numbers, indices_are_sorted=False)
    return [picked.reshape(gather.results[0].shape)]


def _spread(scatter: Step, updates: Any, labels: Any) -> list[Any]:
    *rows, classes = scatter.results[0].shape
    labels = labels.reshape(*rows, 1).astype(jnp.result_type(int))
    if scatter.params["mode"] == lax.GatherScatterMode.CLIP:
        labels = jnp.clip(labels, 0, classes - 1)
    is_label = labels == lax.broadcasted_iota(labels.dtype, (*[1] * len(rows), classes), len(rows))
    spread = jnp.where(is_label, updates.reshape(*rows, 1), jnp.zeros((), updates.dtype))
    return [trees.typed_like(spread, terms.zeros(scatter.results[0].aval))]
