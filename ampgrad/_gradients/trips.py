"""Reads what the function does with one part of a batch, for slips that shapes do not show."""

from collections.abc import Callable
from typing import Any

import jax

from ampgrad._base.dataflow import nested
from ampgrad._base.trees import Tree
from ampgrad._gradients.cutting import INDEX, Cut, Pieces
from ampgrad._gradients.lookups import LOOKUPS, refuse_cut_tables
from ampgrad._gradients.streams import Keys, separate_streams
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.primitives import DRAWS
from ampgrad._jaxpr.steps import flattened


def check_trip(
    trip: Callable[..., Any], arguments: Callable[[Pieces], Any], cut: Cut, params: Tree
) -> Callable[..., Any]:
    """`trip`, with a stream of its own for each part. `arguments` gives its, for some pieces.

    It is jitted, so tracing it again costs nothing. Its results start with its next two arguments.
    """
    pieces = cut.first
    args = arguments(pieces)
    closed, shapes = jax.make_jaxpr(trip, return_shape=True)(*args)
    used = {eqn.primitive.name for eqn in nested(closed.jaxpr.eqns)}
    may_look_up = used & LOOKUPS and len(cut.unnamed) > 1
    if cut.parts == 1 or not (may_look_up or used & DRAWS):
        return trip
    flow = Flow(program := flattened(closed))
    inputs = dict(zip(map(id, jax.tree.leaves(args)), program.inputs, strict=True))
    if may_look_up:
        refuse_cut_tables(flow, {inputs[id(pieces[i])]: x for i, x in cut.unnamed.items()})
    if not used & DRAWS:
        return trip

    def trace_whole() -> Flow | None:
        try:
            return Flow(flattened(jax.make_jaxpr(trip)(*arguments(pieces | cut.whole))))
        except Exception:  # It may be written for one size.
            return None

    carried = len(jax.tree.leaves(args[:2]))
    unchanged = {
        x for x, y in zip(program.inputs[:carried], program.outputs, strict=False) if x is y
    }
    own = [x for x in program.inputs if x not in unchanged]
    keys = Keys(jax.tree.leaves(params), cut.shared)
    new = separate_streams(flow, own, inputs[id(pieces[INDEX])], keys, trace_whole)
    if new is None:
        return trip
    return lambda *args: jax.tree.structure(shapes).unflatten(new.run(jax.tree.leaves(args)))
