"""Proves that a program keeps the matrices of a stack apart, and cuts it down to one of them."""

from collections.abc import Iterator

import jax

from ampgrad._jaxpr import control_flow
from ampgrad._jaxpr.ops import Value, flatten
from ampgrad._jaxpr.rows import place_rows
from ampgrad._matrices.replay import Placed, replay
from ampgrad._matrices.sources import Nest, is_product


def follow(nest: Nest, starts: Placed, length: int) -> Placed | None:
    """Follows an axis of some inputs through a program, if all its ops keep the entries apart."""
    ties = [*_list_ties(nest)]
    ops = [op for op in nest.walk() if op.name not in control_flow.BODIES]
    placed, count = dict(starts), 0
    while count < (count := len(placed)):
        for outer, inner, lost in ties:
            for known, other, shift in (outer, inner, -lost), (inner, outer, lost):
                if own := placed.get(known):
                    new = own._replace(axis=own.axis + shift)
                    if new.axis < 0 or placed.setdefault(other, new) != new:
                        return None
        for op in ops:
            values = [*op.operands, *op.results]
            if (known := next((i for i, x in enumerate(values) if x in placed), None)) is None:
                continue
            places = place_rows(op, known, placed[values[known]])
            if not (places and places[-1]):
                return None
            placed = {x: own for x, own in zip(values, places, strict=True) if own} | placed
            if places != [*map(placed.get, values)]:
                return None
    # The rows of one matrix can be apart too, but then a product has an operand that lacks them.
    needed = [*nest.program.outputs, *(x for op in ops if is_product(op) for x in op.operands)]
    is_whole = all((x.start, x.stop) == (0, length) for x in placed.values())
    is_stored = not placed.keys().isdisjoint(_list_constants(nest))
    return placed if is_whole and not is_stored and placed.keys() >= {*needed} else None


def _list_ties(nest: Nest) -> Iterator[tuple[Value, Value, int]]:
    """Yields the values that are one outside a body and inside, and the axes that a scan takes."""
    for op, bodies in nest.bodies.items():
        for index, (body, operands) in enumerate(bodies):
            inputs, outputs = body.program.inputs, body.program.outputs
            pairs = [*zip(operands, inputs, strict=True)]
            if op.name != "while" or index:
                pairs += zip(op.results, outputs, strict=True)
                pairs += zip(
                    op.results, (inputs[i] for i in control_flow.locate_carries(op)), strict=False
                )
            elif outputs[0].shape:  # Under `vmap`, each entry of the carry has its own test.
                pairs += ((x, outputs[0]) for x in op.results)
            is_scan = op.name == "scan"
            yield from ((x, y, is_scan * (len(x.shape) - len(y.shape))) for x, y in pairs)
            yield from _list_ties(body)


def _list_constants(nest: Nest) -> Iterator[Value]:
    """Yields the values that a program holds, and those of calls that have rules of their own."""
    yield from nest.program.constants
    yield from (x for op in nest.program.ops for x in op.operands if x.literal is not None)
    for op, bodies in nest.bodies.items():
        yield from () if op.name in control_flow.RULES else (*op.operands, *op.results)
        for body, _ in bodies:
            yield from _list_constants(body)


def shrink(nest: Nest, placed: Placed) -> Nest:
    """Returns the program for one entry along the `placed` axis."""
    avals = (
        x.aval.update(shape=placed[x].resize(x.shape, 1)) if x in placed else x.aval
        for x in nest.program.inputs
    )
    return Nest(flatten(jax.make_jaxpr(lambda *x: replay(nest, x, placed, frozenset()))(*avals)))
