"""Proves that steps treat the rows of an array apart, by following one axis through them."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ampgrad._jaxpr.graph import Graph
from ampgrad._jaxpr.primitives import ELEMENTWISE, REDUCTIONS, names
from ampgrad._jaxpr.steps import Step, Value

# An axis of each operand and each result of a step, such that the step maps over them together.
# If the results have none, it reduces over them.
_Link = Sequence[int | None]

_ALONG_ONE_AXIS = {
    **dict.fromkeys(names("cumlogsumexp cummax cummin cumprod cumsum split top_k"), "axis"),
    **dict.fromkeys(names("concatenate sort"), "dimension"),
}
HAVE_RULES = (
    ELEMENTWISE
    | REDUCTIONS
    | _ALONG_ONE_AXIS.keys()
    | names("broadcast_in_dim dot_general gather iota pad reshape scatter scatter-add slice")
    | names("squeeze transpose")
)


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

    def split(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape`, with three axes in place of `axis`."""
        inner = shape[self.axis] // (self.outer * self.length)
        return *shape[: self.axis], self.outer, self.length, inner, *shape[self.axis + 1 :]

    def resize(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        """That of the array if it held `count` rows."""
        return tuple(
            n // self.length * count if axis == self.axis else n for axis, n in enumerate(shape)
        )


Places = list[Rows | None]  # For each operand and then each result. `None` is used whole.


def follow_rows(
    steps: Collection[Step], graph: Graph, source: Value, rows: Rows
) -> dict[Step, Places]:
    """Those of `steps` that treat the rows of `source` apart, or sum over them."""
    found: dict[Step, Places] = {}
    pending, seen = [(source, rows)], {source}
    while pending:
        value, own = pending.pop()
        for step in (graph.maker[value], *graph.users[value]):
            if step is None or step not in steps or step in found:
                continue
            values = [*step.operands, *step.results]
            places = _place(step, values.index(value), own)
            if places and all(x is None or (x.start >= 0 and x.stop <= rows.stop) for x in places):
                found[step] = places
                for other, place in zip(values, places, strict=True):
                    if place and other not in seen and graph.maker.get(other) in steps:
                        seen.add(other)
                        pending.append((other, place))
    return found


def is_sum(places: Places) -> bool:
    """Whether a step with these places sums over the rows."""
    return places[-1] is None


def _place(step: Step, known: int, rows: Rows) -> Places | None:
    if step.name not in HAVE_RULES:
        return None
    if step.name == "reshape":
        return _through_reshape(step, known, rows)
    link = next((x for x in _links(step) if x[known] == rows.axis), None)
    if link is None or (link[-1] is None and step.name not in ("dot_general", "reduce_sum")):
        return None
    places: Places = [None if axis is None else rows._replace(axis=axis) for axis in link]
    return _through_ends(step, known, rows, places) if step.name in ("pad", "slice") else places


def _through_reshape(step: Step, known: int, rows: Rows) -> Places | None:
    shapes = step.operands[0].shape, step.results[0].shape
    outer, other = math.prod(shapes[known][: rows.axis]) * rows.outer, shapes[1 - known]
    for axis, length in enumerate(other if step.params["dimensions"] is None else ()):
        own, rest = divmod(outer, math.prod(other[:axis]))
        if own and not rest and length % (own * rows.length) == 0:
            new = rows._replace(axis=axis, outer=own)
            return [new, rows] if known else [rows, new]
    return None


def _through_ends(step: Step, known: int, rows: Rows, places: Places) -> Places | None:
    """A slice drops rows at the ends, as of the last token, and its derivative pads them back."""
    length, axis = step.operands[0].shape[rows.axis], rows.axis
    if step.name == "pad":
        before, after, gap = map(int, step.params["padding_config"][axis])
    else:
        before, after = (
            -step.params["start_indices"][axis],
            step.params["limit_indices"][axis] - length,
        )
        gap = step.params["strides"][axis] - 1 if step.params["strides"] else 0
    if not (before or after or gap):
        return places
    if gap or [*step.operands, *step.results][known].shape[axis] != rows.length:
        return None
    sign, other = (-1, 0) if known else (1, -1)
    new = places[other] = rows._replace(
        start=rows.start - sign * before, stop=rows.stop + sign * after
    )
    return places if new.length > 1 else None


def _links(step: Step) -> Iterator[_Link]:
    name, params, shape = step.name, step.params, step.results[0].shape
    values = [*step.operands, *step.results]
    if name == "dot_general":
        yield from _matmul_links(step)
    elif name == "gather":
        yield from _indexing_links(values, params["dimension_numbers"])
    elif name in ("scatter", "scatter-add"):
        for operand, indices, updates in _indexing_links(
            step.operands, params["dimension_numbers"]
        ):
            if operand is not None:
                yield operand, indices, updates, operand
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


def _matmul_links(step: Step) -> Iterator[_Link]:
    contracted, batch = step.params["dimension_numbers"]
    lhs, rhs = (
        [axis for axis in range(len(x.shape)) if axis not in (*contracted[side], *batch[side])]
        for side, x in enumerate(step.operands)
    )
    kept = [
        *zip(*batch, strict=True),
        *((axis, None) for axis in lhs),
        *((None, axis) for axis in rhs),
    ]
    yield from ((*pair, axis) for axis, pair in enumerate(kept))
    yield from ((*pair, None) for pair in zip(*contracted, strict=True))


def _indexing_links(values: Sequence[Value], numbers: Sequence[Sequence[int]]) -> Iterator[_Link]:
    """The last of `values` is a gather's result, or a scatter's updates."""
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
