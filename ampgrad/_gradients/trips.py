"""Reads what the function does with one part of a batch, for slips that shapes do not show."""

from collections.abc import Callable
from typing import Any

import jax

from ampgrad._base.dataflow import walk_equations
from ampgrad._base.trees import Tree
from ampgrad._gradients.cutting import INDEX, Cut, Pieces
from ampgrad._gradients.lookups import LOOKUPS, refuse_cut_tables
from ampgrad._gradients.streams import Keys, separate_streams
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.ops import flatten
from ampgrad._jaxpr.primitives import DRAWS


def check_trip(
    trip: Callable[..., Any], arguments: Callable[[Pieces], Any], cut: Cut, params: Tree
) -> Callable[..., Any]:
    """Refuses a table that was cut like the batch, and gives each part its own random numbers.

    `trip` runs one part, and `arguments` makes its arguments from that part's pieces. Its results
    start with the next values of its first two arguments. It is jitted, so tracing it again costs
    nothing. Returns the function to run in its place.
    """
    pieces = cut.first
    args = arguments(pieces)
    closed, shapes = jax.make_jaxpr(trip, return_shape=True)(*args)
    used = {eqn.primitive.name for eqn in walk_equations(closed.jaxpr.eqns)}
    may_look_up = used & LOOKUPS and len(cut.unnamed) > 1
    if cut.parts == 1 or not (may_look_up or used & DRAWS):
        return trip
    flow = Flow(program := flatten(closed))
    inputs = dict(zip(map(id, jax.tree.leaves(args)), program.inputs, strict=True))
    if may_look_up:
        refuse_cut_tables(flow, {inputs[id(pieces[i])]: x for i, x in cut.unnamed.items()})
    if not used & DRAWS:
        return trip

    def trace_whole() -> Flow | None:
        try:
            return Flow(flatten(jax.make_jaxpr(trip)(*arguments(pieces | cut.whole))))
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
