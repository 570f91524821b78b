"""Refuses to cut a table that is as long as the batch by chance, such as of class weights."""

from ampgrad._jaxpr.origins import NONE, Origins, trace_origins
from ampgrad._jaxpr.primitives import ELEMENTWISE, MOVEMENT
from ampgrad._jaxpr.steps import Program, Step, Value

_KEEP_ENTRIES = (ELEMENTWISE | MOVEMENT) - {"gather", "transpose"}


def refuse_cut_tables(program: Program, pieces: dict[Value, tuple[str, int]]) -> None:
    """`pieces` has the label and the cut axis of each input that was not named in `in_axes`.

    JAX would clamp the indices that fall outside the piece, and raise nothing.
    """

    def passes(step: Step, given: list[Origins], _: bool) -> Origins:
        return NONE.union(*given) if step.name in _KEEP_ENTRIES else NONE

    for step, given in trace_origins(program, {x: frozenset({x}) for x in pieces}, passes):
        if step.name != "gather":
            continue
        indices = [x for x in given[1] - given[0] if not x.is_float]
        looked_up = step.operands[0].shape, step.params["dimension_numbers"].start_index_map
        for table in given[0] if indices else ():
            label, axis = pieces[table]
            if looked_up == (table.shape, (axis,)):
                raise ValueError(
                    f"{label} would be cut like the batch, but {pieces[indices[0]][0]} indexes "
                    "it, as if it were a table. Give it None in in_axes, to share it. If the "
                    "indices count within each part, give it an entry of its own there."
                )
