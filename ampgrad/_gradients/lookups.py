"""Refuses to cut a table that is as long as the batch by chance, such as of class weights."""

from ampgrad._jaxpr.flow import Flow, through
from ampgrad._jaxpr.primitives import ELEMENTWISE, MOVEMENT
from ampgrad._jaxpr.steps import Value

_KEEP_ENTRIES = (ELEMENTWISE | MOVEMENT) - {"gather", "transpose"}


def refuse_cut_tables(flow: Flow, pieces: dict[Value, tuple[str, int]]) -> None:
    """`pieces` has the label and the cut axis of each input that was not named in `in_axes`.

    JAX would clamp the indices that fall outside the piece, and raise nothing.
    """
    reached = {x: flow.after([x], through(_KEEP_ENTRIES)) for x in pieces}
    for step in flow.named(frozenset({"gather"})):
        tables, indices = ([x for x in pieces if y in reached[x]] for y in step.operands)
        indices = [x for x in indices if x not in tables and not x.is_float]
        looked_up = step.operands[0].shape, step.params["dimension_numbers"].start_index_map
        for table in tables if indices else ():
            label, axis = pieces[table]
            if looked_up == (table.shape, (axis,)):
                raise ValueError(
                    f"{label} would be cut like the batch, but {pieces[indices[0]][0]} indexes "
                    "it, as if it were a table. Give it None in in_axes, to share it. If the "
                    "indices count within each part, give it an entry of its own there."
                )
