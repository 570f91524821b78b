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
from ampgrad._jaxpr.loops import derive
from ampgrad._jaxpr.origins import NONE, Origins, trace_origins
from ampgrad._jaxpr.primitives import DRAWS
from ampgrad._jaxpr.steps import Program, Step, Value

_OWN = frozenset({"what differs between the parts"})
_HIDDEN = "a seed within a loop, a branch or a checkpoint"
_FIX = (
    "Pass the key as an argument, after the params. It is then split, unless you give it None in "
    "in_axes."
)


class Keys(NamedTuple):
    """What the user's arguments say about keys."""

    model: Collection[Any]  # The leaves of the params.
    shared: Collection[Any]  # Those with None in `in_axes`.


class _Draw(NamedTuple):
    step: Step
    origins: Origins


def separate_streams(
    program: Program,
    own: list[Value],
    index: Value,
    keys: Keys,
    whole: Callable[[], Program | None],
) -> Program | None:
    """`program` with `index` folded into those keys, or `None` if there are none.

    The inputs `own` differ between the parts. `whole` traces the same for the whole batch.
    """
    arrays = {x: array for x, array in program.constants.items() if not x.is_float}
    declared = [x for x, array in arrays.items() if any(array is leaf for leaf in keys.shared)]
    marks = {x: frozenset({x}) for x in (*arrays, *program.inputs)}
    draws = _find_draws(program, marks | dict.fromkeys((*own, *declared), _OWN))
    if all(draw.origins == _OWN for draw in draws):
        return None

    for_rows = [draw for draw in _follow_rows(draws, whole()) if draw.origins != _OWN]
    sources = {x for draw in for_rows for x in draw.origins}
    seeds = {x for step in program.steps if step.name == "random_seed" for x in step.results}
    folded = sources & (seeds | set(filter(_is_key, arrays)))
    for draw in for_rows:
        if _HIDDEN in draw.origins or folded.isdisjoint(draw.origins):
            raise ValueError(f"{_describe(draw)} would be the same for each part. {_FIX}")
    outside = {
        x
        for x, array in arrays.items()
        if (_is_key(x) or is_traced(array)) and not any(array is leaf for leaf in keys.model)
    }
    for draw in draws:
        if folded.isdisjoint(draw.origins) and not outside.isdisjoint(draw.origins):
            raise ValueError(
                f"{_describe(draw)} come from a key in the function's closure, and are not drawn "
                f"for each row, so the parts of the batch may or may not share them. {_FIX}"
            )
    return _fold(program, folded, index) if folded else None


def _find_draws(program: Program, marks: dict[Value, Origins]) -> list[_Draw]:
    def passes(step: Step, given: list[Origins], is_nested: bool) -> Origins:
        origins = NONE.union(*given)
        if origins >= _OWN:
            return _OWN
        if step.name == "random_seed":
            return origins | {_HIDDEN if is_nested else step.results[0]}
        return NONE if all(x.is_float for x in step.results) else origins

    found = trace_origins(program, marks, passes)
    return [_Draw(step, given[0]) for step, given in found if step.name in DRAWS]


def _follow_rows(draws: list[_Draw], whole: Program | None) -> list[_Draw]:
    """Those of which the whole batch would draw more."""
    if whole is None:
        return []
    others = _find_draws(whole, {})
    if len(others) != len(draws):  # A Python loop over the rows.
        return draws
    pairs = zip(draws, others, strict=True)
    return [x for x, y in pairs if x.step.results[0].shape != y.step.results[0].shape]


def _is_key(value: Value) -> bool:
    is_raw = value.dtype == jnp.uint32 and value.shape != ()
    return is_raw or jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _describe(draw: _Draw) -> str:
    return f"Random numbers of shape {draw.step.results[0].shape}"


def _fold(program: Program, keys: set[Value], index: Value) -> Program:
    """At a key's source, so that a recomputed layer draws what it drew before."""
    steps: list[Step] = []
    new: dict[Value, Value] = {}
    for step in program.steps:
        for key in dict.fromkeys(x for x in step.operands if x in keys and x not in new):
            steps.append(derive(jax.lax.copy_p, _fold_in, [key, index], key.aval, step))
            new[key] = steps[-1].results[0]
        steps.append(dataclasses.replace(step, operands=[new.get(x, x) for x in step.operands]))
    return dataclasses.replace(program, steps=steps)


def _fold_in(keys: jax.Array, index: jax.Array) -> jax.Array:
    if not dtypes.is_key(keys):
        return jax.random.key_data(_fold_in(jax.random.wrap_key_data(keys), index))
    return (
        jax.vmap(_fold_in, (0, None))(keys, index) if keys.ndim else jax.random.fold_in(keys, index)
    )
