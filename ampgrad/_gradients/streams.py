"""Gives each part of a batch its own random numbers from a key that is no argument.

Otherwise every micro-batch would get the same dropout mask from a key in the loss's closure. What
the whole batch would draw only once, such as a fixed projection, must stay the same for all.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes
from ampgrad._base.arguments import is_traced
from ampgrad._jaxpr.flow import Flow
from ampgrad._jaxpr.loops import derive
from ampgrad._jaxpr.ops import Op, Program, Value
from ampgrad._jaxpr.primitives import DRAWS

_FIX = (
    "Pass the key as an argument, after the params. It is then split, unless you give it None in "
    "in_axes."
)


class Keys(NamedTuple):
    """What the user's arguments say about keys."""

    model: Collection[Any]  # The leaves of the params.
    shared: Collection[Any]  # Those with None in `in_axes`.


def separate_streams(
    flow: Flow,
    own: list[Value],
    index: Value,
    keys: Keys,
    whole: Callable[[], Flow | None],
) -> Program | None:
    """Returns the program with `index` folded into each key that the parts must not share.

    It returns `None` if there is no such key, and raises if one cannot be reached or its meaning is
    in doubt. The inputs `own` differ between the parts. `whole` traces the same function for the
    whole batch.
    """
    program, arrays = flow.program, flow.constants
    shared = {x for x, array in arrays.items() if any(array is leaf for leaf in keys.shared)}
    # A shared step or seed says nothing about the key that it goes into.
    differing = flow.follow_forward([*own, *filter(_may_be_key, shared)], lambda *_: True)
    draws = [*flow.find_ops(DRAWS)]
    origins = {
        draw: flow.follow_back(draw.operands[:1], lambda _, source, __: not source.is_float)
        for draw in draws
        if draw.operands[0] not in differing
    }
    if not origins:
        return None

    # A key that a loop, a branch or a checkpoint makes or holds itself cannot be reached.
    sources = {*filter(_may_be_key, arrays), *_find_seeded(flow.ops)}
    reachable = {*program.constants, *_find_seeded(program.ops)}
    folded: set[Value] = set()
    for draw in filter(origins.__contains__, _find_row_draws(draws, whole())):
        found = origins[draw] & sources
        if not (found and found <= reachable):
            raise ValueError(f"{_describe(draw)} would be the same for each part. {_FIX}")
        folded |= found
    outside = {
        x
        for x, array in arrays.items()
        if (_may_be_key(x) or is_traced(array)) and not any(array is leaf for leaf in keys.model)
    } - shared
    for draw, found in origins.items():
        if folded.isdisjoint(found) and not outside.isdisjoint(found):
            raise ValueError(
                f"{_describe(draw)} come from a key in the function's closure, and are not drawn "
                f"for each row, so the parts of the batch may or may not share them. {_FIX}"
            )
    return _fold(program, folded, index) if folded else None


def _find_seeded(ops: list[Op]) -> list[Value]:
    """Returns the keys that `ops` make from a seed."""
    return [op.results[0] for op in ops if op.name == "random_seed"]


def _find_row_draws(draws: list[Op], whole: Flow | None) -> list[Op]:
    """Returns the draws that grow with the rows: those that have another shape in `whole`."""
    if whole is None:
        return []
    others = [*whole.find_ops(DRAWS)]
    if len(others) != len(draws):  # A Python loop over the rows.
        return draws
    pairs = zip(draws, others, strict=True)
    return [x for x, y in pairs if x.results[0].shape != y.results[0].shape]


def _may_be_key(value: Value) -> bool:
    """Whether `value` is a key, or an array of uint32 as `jax.random.PRNGKey` makes."""
    return value.is_key or (value.dtype == jnp.uint32 and value.shape != ())


def _describe(draw: Op) -> str:
    return f"Random numbers of shape {draw.results[0].shape}"


def _fold(program: Program, keys: set[Value], index: Value) -> Program:
    """Returns `program` with `index` folded into each of `keys` before its first use.

    All uses get the same new key, so a recomputed layer draws what it drew before.
    """
    ops: list[Op] = []
    new: dict[Value, Value] = {}
    for op in program.ops:
        for key in dict.fromkeys(x for x in op.operands if x in keys and x not in new):
            ops.append(derive(jax.lax.copy_p, _fold_in, [key, index], key.aval, op))
            new[key] = ops[-1].results[0]
        ops.append(dataclasses.replace(op, operands=[new.get(x, x) for x in op.operands]))
    return dataclasses.replace(program, ops=ops)


def _fold_in(keys: jax.Array, index: jax.Array) -> jax.Array:
    """Folds `index` into a key or into each of an array of keys, raw or typed."""
    if not dtypes.is_key(keys):
        return jax.random.key_data(_fold_in(jax.random.wrap_key_data(keys), index))
    return (
        jax.vmap(_fold_in, (0, None))(keys, index) if keys.ndim else jax.random.fold_in(keys, index)
    )
