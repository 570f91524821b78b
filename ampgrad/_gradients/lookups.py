"""Refuses to cut a table that is as long as the batch by chance, such as of class weights."""

from collections.abc import Iterator

from ampgrad._jaxpr.flow import Flow, pass_through
from ampgrad._jaxpr.ops import Op, Value
from ampgrad._jaxpr.primitives import ELEMENTWISE, MOVEMENT, parse_names

LOOKUPS = parse_names("dynamic_slice gather")
_KEEP_ENTRIES = (ELEMENTWISE | MOVEMENT | parse_names("cumprod cumsum")) - {"gather", "transpose"}
_KEEP_LABELS = ELEMENTWISE | MOVEMENT

Labelled = dict[Value, tuple[str, int]]


def refuse_cut_tables(flow: Flow, pieces: Labelled) -> None:
    """Raises if one cut input is indexed, along its cut axis, by the values of another.

    JAX would clamp the indices that fall outside the piece, and raise nothing. `pieces` has the
    label and the cut axis of each input that was not named in `in_axes`.
    """
    for table, (label, axis) in pieces.items():
        entries = {
            x
            for x in flow.follow_forward([table], pass_through(_KEEP_ENTRIES))
            if x.shape == table.shape
        }
        for indices in _find_indices(flow, entries, axis):
            if found := [x for x in _find_labels(flow, indices, pieces) if x is not table]:
                raise ValueError(
                    f"{label} would be cut like the batch, but {pieces[found[0]][0]} indexes "
                    "it, as if it were a table. Give it None in in_axes, to share it. If the "
                    "indices count within each part, give it an entry of its own there."
                )


def _find_indices(flow: Flow, tables: set[Value], axis: int) -> Iterator[Value]:
    """Yields the indices that pick along `axis` from one of `tables`."""
    for op in flow.find_ops(LOOKUPS):
        if op.operands[0] not in tables:
            continue
        if op.name == "dynamic_slice":
            yield op.operands[1 + axis]
        elif axis in op.params["dimension_numbers"].start_index_map:
            yield op.operands[1]


def _find_labels(flow: Flow, indices: Value, pieces: Labelled) -> list[Value]:
    """Returns the pieces that `indices` are read from; none if they may also count rows."""

    def keeps_labels(op: Op, operand: Value, _: Value | None = None) -> bool:
        if op.name != "argmax":
            return op.name in _KEEP_LABELS
        return operand in pieces and pieces[operand][1] not in op.params["axes"]  # A one-hot.

    def may_count_rows(value: Value) -> bool:
        if not (makers := flow.makers[value]):
            return value.size > 1 and value not in pieces
        return not all(x.operands and keeps_labels(x, x.operands[0]) for x in makers)

    sources = flow.follow_back([indices], keeps_labels)
    return [] if any(map(may_count_rows, sources)) else [x for x in pieces if x in sources]
