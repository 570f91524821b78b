"""Proves that ops treat the rows of an array apart, by following one axis through them."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ampgrad._jaxpr.dot_axes import sort_axes
from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._jaxpr.primitives import ELEMENTWISE, FACTORISATIONS, REDUCTIONS, parse_names

# An axis of each operand and each result of an op, such that the op maps over them together.
# If the results have none, it reduces over them.
_Link = Sequence[int | None]

_ALONG_ONE_AXIS = {
    **dict.fromkeys(parse_names("cumlogsumexp cummax cummin cumprod cumsum split top_k"), "axis"),
    **dict.fromkeys(parse_names("concatenate sort"), "dimension"),
}
HAVE_RULES = (
    ELEMENTWISE
    | REDUCTIONS
    | FACTORISATIONS
    | _ALONG_ONE_AXIS.keys()
    | parse_names("broadcast_in_dim dot_general gather iota pad reshape scatter scatter-add slice")
    | parse_names("rev squeeze transpose")
)
# The parameter that holds the shape of each primitive's result.
_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}


class Rows(NamedTuple):
    """Where an array holds the rows from `start` to `stop`.

    Its `axis` may be merged with others, and is then of length `outer` × rows × something.
    """

    axis: int
    outer: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def split_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns `shape` with three axes in place of `axis`: `outer`, the rows, and the rest."""
        inner = shape[self.axis] // (self.outer * self.length)
        return *shape[: self.axis], self.outer, self.length, inner, *shape[self.axis + 1 :]

    def resize(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        """Returns the shape that the array would have with `count` rows."""
        return tuple(
            n // self.length * count if axis == self.axis else n for axis, n in enumerate(shape)
        )


Places = list[Rows | None]  # For each operand and then each result. `None` is used whole.


def follow_rows(ops: Collection[Op], graph: Graph, source: Value, rows: Rows) -> dict[Op, Places]:
    """Follows the `rows` of `source` through `ops`, forward and back.

    It returns the places of the rows for each op that treats them apart, or sums over them.
    """
    found: dict[Op, Places] = {}
    pending, seen = [(source, rows)], {source}
    while pending:
        value, own = pending.pop()
        for op in (graph.maker[value], *graph.users[value]):
            if op is None or op not in ops or op in found:
                continue
            values = [*op.operands, *op.results]
            places = place_rows(op, values.index(value), own)
            if places and all(x is None or (x.start >= 0 and x.stop <= rows.stop) for x in places):
                found[op] = places
                for other, place in zip(values, places, strict=True):
                    if place and other not in seen and graph.maker.get(other) in ops:
                        seen.add(other)
                        pending.append((other, place))
    return found


def is_sum(places: Places) -> bool:
    """Whether an op with these places sums over the rows."""
    return places[-1] is None


def resize_params(op: Op, places: Places, count: int) -> dict[str, Any]:
    """Returns the params of an op that change when it runs on `count` of the rows."""
    rows, params = places[-1], op.params
    if rows is None:
        return {}
    shape = rows.resize(op.results[0].shape, count)

    def put(name: str, axis: int, entry: Any) -> dict[str, Any]:
        return {name: (*params[name][:axis], entry, *params[name][axis + 1 :])}

    if op.name == "slice":
        limit = put("limit_indices", rows.axis, shape[rows.axis])
        return put("start_indices", rows.axis, 0) | limit
    if op.name == "pad":
        return put("padding_config", rows.axis, (0, 0, 0))
    if op.name == "gather" and places[0] and not places[1]:
        return put("slice_sizes", places[0].axis, shape[rows.axis])
    return {_SHAPES[op.name]: shape} if op.name in _SHAPES else {}


def place_rows(op: Op, known: int, rows: Rows) -> Places | None:
    """Returns an op's places, given the `rows` of its operand or result number `known`.

    It returns `None` if the op may mix the rows.
    """
    if op.name not in HAVE_RULES:
        return None
    if op.name == "reshape":
        return _place_in_reshape(op, known, rows)
    link = next((x for x in _list_links(op) if x[known] == rows.axis), None)
    if link is None or (link[-1] is None and op.name not in ("dot_general", "reduce_sum")):
        return None
    places: Places = [None if axis is None else rows._replace(axis=axis) for axis in link]
    return _place_in_slice(op, known, rows, places) if op.name in ("pad", "slice") else places


def _place_in_reshape(op: Op, known: int, rows: Rows) -> Places | None:
    """Does `place_rows` for a reshape, which may merge the rows' axis with others or split it."""
    shapes = op.operands[0].shape, op.results[0].shape
    outer, other = math.prod(shapes[known][: rows.axis]) * rows.outer, shapes[1 - known]
    for axis, length in enumerate(other if op.params["dimensions"] is None else ()):
        own, rest = divmod(outer, math.prod(other[:axis]))
        if own and not rest and length % (own * rows.length) == 0:
            new = rows._replace(axis=axis, outer=own)
            return [new, rows] if known else [rows, new]
    return None


def _place_in_slice(op: Op, known: int, rows: Rows, places: Places) -> Places | None:
    """Does `place_rows` for a slice or a pad, which may drop or add rows at the ends.

    A loss drops the last token so, and its derivative pads that row back.
    """
    length, axis = op.operands[0].shape[rows.axis], rows.axis
    if op.name == "pad":
        before, after, gap = map(int, op.params["padding_config"][axis])
    else:
        before, after = (
            -op.params["start_indices"][axis],
            op.params["limit_indices"][axis] - length,
        )
        gap = op.params["strides"][axis] - 1 if op.params["strides"] else 0
    if not (before or after or gap):
        return places
    if gap or [*op.operands, *op.results][known].shape[axis] != rows.length:
        return None
    sign, other = (-1, 0) if known else (1, -1)
    new = places[other] = rows._replace(
        start=rows.start - sign * before, stop=rows.stop + sign * after
    )
    return places if new.length > 1 else None


def _list_links(op: Op) -> Iterator[_Link]:
    """Yields a `_Link` for each axis that an op maps or reduces over."""
    name, params, shape = op.name, op.params, op.results[0].shape
    values = [*op.operands, *op.results]
    if name == "dot_general":
        yield from _list_matmul_links(op)
    elif name == "gather":
        yield from _list_indexing_links(values, params["dimension_numbers"])
    elif name in ("scatter", "scatter-add"):
        for operand, indices, updates in _list_indexing_links(
            op.operands, params["dimension_numbers"]
        ):
            if operand is not None:
                yield operand, indices, updates, operand
    elif name in FACTORISATIONS:
        yield from ([axis] * len(values) for axis in range(len(values[0].shape) - 2))
    elif name == "rev":
        yield from ((axis, axis) for axis in range(len(shape)) if axis not in params["dimensions"])
    elif name == "transpose":
        yield from zip(params["permutation"], range(len(shape)), strict=True)
    elif name == "broadcast_in_dim":
        sources = {int(new): old for old, new in enumerate(params["broadcast_dimensions"])}
        for axis, length in enumerate(shape):
            is_kept = axis in sources and values[0].shape[sources[axis]] == length
            yield sources[axis] if is_kept else None, axis
    elif name in REDUCTIONS or name == "squeeze":
        gone, kept = params["dimensions" if name == "squeeze" else "axes"], iter(range(len(shape)))
        yield from (
            (axis, None if axis in gone else next(kept)) for axis in range(len(values[0].shape))
        )
    elif name in ("pad", "slice"):
        yield from ([axis if x.shape else None for x in values] for axis in range(len(shape)))
    elif all(len(x.shape) in (0, len(shape)) for x in values):
        along = params["dimension"] if name == "iota" else params.get(_ALONG_ONE_AXIS.get(name, ""))
        if name in _ALONG_ONE_AXIS and along is None:
            return
        for axis, length in enumerate(shape):
            if along is None or axis != along % len(shape):
                yield [axis if x.shape[axis : axis + 1] == (length,) else None for x in values]


def _list_matmul_links(op: Op) -> Iterator[_Link]:
    """Yields the links of a matmul's batch axes, free axes and contracted axes."""
    lhs, rhs = (sort_axes(len(x.shape), side, op.params) for side, x in enumerate(op.operands))
    kept = [
        *zip(lhs.batch, rhs.batch, strict=True),
        *((axis, None) for axis in lhs.free),
        *((None, axis) for axis in rhs.free),
    ]
    yield from ((*pair, axis) for axis, pair in enumerate(kept))
    yield from ((*pair, None) for pair in zip(lhs.contracted, rhs.contracted, strict=True))


def _list_indexing_links(
    values: Sequence[Value], numbers: Sequence[Sequence[int]]
) -> Iterator[_Link]:
    """Yields the links of a gather or a scatter.

    `values` are the table, the indices, and the gather's result or the scatter's updates.
    """
    table, indices, found = values
    window, collapsed, indexed, table_batch, indices_batch = numbers
    paired = dict(zip(indices_batch, table_batch, strict=True))
    queries = (axis for axis in range(len(found.shape)) if axis not in window)
    for own, axis in zip(range(len(indices.shape) - 1), queries, strict=True):
        yield paired.get(own), own, axis
    spanned = (axis for axis in range(len(table.shape)) if axis not in (*collapsed, *table_batch))
    for own, axis in zip(spanned, window, strict=True):
        if own not in indexed and table.shape[own] == found.shape[axis]:
            yield own, None, axis
