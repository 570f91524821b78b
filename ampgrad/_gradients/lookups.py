"""Refuses to cut a table that is as long as the batch by chance, such as of class weights."""

from collections.abc import Iterator

from ampgrad._jaxpr.flow import Flow, through
from ampgrad._jaxpr.primitives import ELEMENTWISE, MOVEMENT, names
from ampgrad._jaxpr.steps import Step, Value

LOOKUPS = names("dynamic_slice gather")
_KEEP_ENTRIES = (ELEMENTWISE | MOVEMENT | names("cumprod cumsum")) - {"gather", "transpose"}
_KEEP_LABELS = ELEMENTWISE | MOVEMENT

Labelled = dict[Value, tuple[str, int]]


def refuse_cut_tables(flow: Flow, pieces: Labelled) -> None:
    """`pieces` has the label and the cut axis of each input that was not named in `in_axes`.

    JAX would clamp the indices that fall outside the piece, and raise nothing.
    """
    for table, (label, axis) in pieces.items():
        entries = {x for x in flow.after([table], through(_KEEP_ENTRIES)) if x.shape == table.shape}
        for indices in _find_indices(flow, entries, axis):
            if found := [x for x in _find_labels(flow, indices, pieces) if x is not table]:
                raise ValueError(
                    f"{label} would be cut like the batch, but {pieces[found[0]][0]} indexes "
                    "it, as if it were a table. Give it None in in_axes, to share it. If the "
                    "indices count within each part, give it an entry of its own there."
                )


def _find_indices(flow: Flow, tables: set[Value], axis: int) -> Iterator[Value]:
    """Those that pick along `axis` from one of `tables`."""
    for step in flow.named(LOOKUPS):
        if step.operands[0] not in tables:
            continue
        if step.name == "dynamic_slice":
            yield step.operands[1 + axis]
        elif axis in step.params["dimension_numbers"].start_index_map:
            yield step.operands[1]


def _find_labels(flow: Flow, indices: Value, pieces: Labelled) -> list[Value]:
    """The pieces that `indices` are read from. None if they also count rows, as `arange` does."""

    def keeps_labels(step: Step, operand: Value, _: Value | None = None) -> bool:
        if step.name != "argmax":
            return step.name in _KEEP_LABELS
        return operand in pieces and pieces[operand][1] not in step.params["axes"]  # A one-hot.

    def may_count_rows(value: Value) -> bool:
        if not (makers := flow.makers[value]):
            return value.size > 1 and value not in pieces
        return not all(x.operands and keeps_labels(x, x.operands[0]) for x in makers)

    sources = flow.before([indices], keeps_labels)
    return [] if any(map(may_count_rows, sources)) else [x for x in pieces if x in sources]
