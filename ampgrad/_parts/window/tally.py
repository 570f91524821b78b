"""Counts one call into the open window: its weight, its loss, and whether it closes the window.

With stacked gradients, each number has a leading replica axis.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import arguments, counters, trees
from ampgrad._base.trees import Leaves
from ampgrad._leaves import LeafTable
from ampgrad._parts.window.reduction import WindowSums
from ampgrad._parts.window.state import AccumulateState, NoiseSums, Window, choose_scalar_dtype
from ampgrad._sharding import processes


class Tally(NamedTuple):
    """The window with this call counted, in all but the gradients' sums."""

    sums: WindowSums
    maxima: Leaves  # Of the FP8 statistics that were proposed. None is negative.
    weight: jax.Array | None  # Of this call; `None` if it is known to be 1.
    continues: jax.Array | None  # Earlier calls belong to the window; `None` without sums.
    closes: Any
    has_batch: bool = True  # False for a call that only closes the window.
    noise_sums: NoiseSums | None = None


def count(
    window: Window,
    state: AccumulateState,
    leaves: LeafTable,
    extra_args: dict[str, Any],
    rows_are_terms: bool,
) -> Tally:
    """Counts a micro-batch. With `rows_are_terms`, its rows add up to one, of one weight."""
    reduction = window.reduction
    dtype = choose_scalar_dtype([leaves.trained, [leaves.params[name] for name in leaves.trained]])
    given, value = extra_args.get("weight"), extra_args.get("value")
    read = functools.partial(_read, rows=reduction.rows, dtype=dtype, is_scalar=rows_are_terms)
    weight = read("weight", 1 if given is None else given)
    require_valid_weight(given)
    factor = None if given is None else weight
    if value is None:
        value_sums = jnp.zeros_like(weight), jnp.zeros_like(weight)
    else:
        value_sums = weigh(read("value", value), factor), weight
    sums = WindowSums(None, weight, *value_sums)
    if rows_are_terms:
        sums = trees.zero_unless(jnp.arange(len(weight)) == 0, sums)
    sums = reduction.place_rows(sums)
    maxima = {
        name: jnp.maximum(jnp.where(align_rows(weight != 0, proposed), proposed, 0), 0)
        for name, proposed in leaves.statistics.items()
    }
    if state.sums is None:
        return Tally(sums, maxima, factor, continues=None, closes=True)

    continues, earlier = state.micro_step > 0, trees.name_leaves(state.maxima)
    stored = state.sums.clear_flag()._replace(gradient_sum=None)
    sums = jax.tree.map(lambda new, old: add_term(new, old, continues), sums, stored)
    maxima = {n: jnp.maximum(x, jnp.where(continues, earlier[n], 0)) for n, x in maxima.items()}
    length = counters.read_length(window.every, state.windows)
    closes = counters.increment(state.micro_step) >= length
    for name in "flush", "sync":  # A forced sync can only happen at the end of a window.
        if extra_args.get(name) is not None:
            closes |= _read_flag(extra_args, name)
    return Tally(sums, maxima, factor, continues, closes)


def count_nothing(
    window: Window, state: AccumulateState, extra_args: dict[str, Any], has_syncs: bool
) -> Tally:
    """Counts a call with no micro-batch. A sync must happen even if the window is empty."""
    rows = window.reduction.rows
    zeros = window.reduction.place_rows(WindowSums(None, *[jnp.zeros(rows, jnp.float32)] * 3))
    if state.sums is None:
        closes = has_syncs and extra_args.get("sync") is not None
        return Tally(zeros, {}, zeros.weight_sum, None, closes, has_batch=False)
    continues = state.micro_step > 0
    closes = (continues | has_syncs) & _read_flag(extra_args, "sync")
    closes |= continues & _read_flag(extra_args, "flush")
    kept = state.sums.clear_flag()._replace(gradient_sum=None), state.maxima
    sums, maxima = jax.tree.map(lambda x: jnp.where(continues, x, 0), kept)
    return Tally(
        sums, trees.name_leaves(maxima), zeros.weight_sum, continues, closes, has_batch=False
    )


def require_valid_weight(weight: Any) -> None:
    known = np.asarray(weight if processes.is_local(weight) else 1)
    if not (np.isfinite(known) & (known >= 0)).all():
        raise ValueError(f"weight={weight!r} is out of range. Pass a finite weight of at least 0.")


def add_term(new: jax.Array, old: jax.Array, continues: Any) -> jax.Array:
    """Adds `new` to a sum. A window's first call overwrites it, which saves a pass to clear it."""
    new = trees.cast_like(new, old)
    return lax.select(continues, old + new, new)


def weigh(leaf: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Multiplies by the weight. A weight of 0 gives zeros, even from NaN."""
    if weight is None:
        return leaf
    factor = align_rows(weight, leaf)
    return trees.zero_unless(factor != 0, leaf * factor.astype(leaf.dtype))


def align_rows(scalars: jax.Array, leaf: jax.Array) -> jax.Array:
    """Shapes `scalars`, one or one for each stacked row, to broadcast against `leaf`."""
    return jnp.expand_dims(scalars, tuple(range(scalars.ndim, leaf.ndim)))


def _read_flag(extra_args: dict[str, Any], name: str) -> jax.Array:
    given = extra_args.get(name)
    return arguments.parse_scalar(name, False if given is None else given, bool)


def _read(name: str, given: Any, rows: tuple[int, ...], dtype: Any, is_scalar: bool) -> jax.Array:
    """Returns an extra argument as one number for each row."""
    if is_scalar or not rows:
        return jnp.broadcast_to(arguments.parse_scalar(name, given, dtype), rows)
    if np.shape(given) not in ((), rows):
        raise ValueError(
            f"`{name}` has shape {np.shape(given)}. Pass update() one for each of the "
            f"{rows[0]} stacked gradients, or one scalar for all."
        )
    return jnp.asarray(given, dtype) + jnp.zeros(rows, dtype)
