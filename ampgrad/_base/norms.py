"""The norm of a whole tree, which cannot overflow and covers every shard of a split model."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes, finite, noise
from ampgrad._base.trees import Tree


class Square(NamedTuple):
    """The squared norm of the tree times `shrink`, which is 1 wherever that `fits`."""

    square: jax.Array
    shrink: jax.Array
    fits: jax.Array


def measure_square(tree: Tree, model_axes: axes.Axes) -> Square:
    """Returns the squared norm of `tree`, or that of the shrunk `tree` if it would overflow."""
    # Shrunk by this, the largest values of the widest dtype still have a finite sum of squares.
    floats = filter(dtypes.is_inexact, jax.tree.leaves(tree))
    exponent = max([128, *(jnp.finfo(dtypes.get_dtype(x)).maxexp for x in floats)])
    shrinking = 2.0 ** -(exponent // 2 + 22)
    plain, shrunk = _sum_squares(tree, shrinking, model_axes)
    fits = finite.is_finite(plain)
    shrink = jnp.where(fits, 1, jnp.asarray(shrinking, plain.dtype))
    # A NaN must come from `plain`: on large arrays, the CPU's `maximum` drops it from `shrunk`.
    return Square(jnp.where(dtypes.is_inf(plain), shrunk, plain), shrink, fits)


def measure(tree: Tree, model_axes: axes.Axes) -> jax.Array:
    """Returns the norm of `tree` in fp32, with no derivative: it is only to be watched."""
    squared, shrink, _ = measure_square(lax.stop_gradient(tree), model_axes)
    return (jnp.sqrt(squared) / shrink).astype(jnp.float32)


def measure_plainly(tree: Tree, model_axes: axes.Axes) -> jax.Array:
    """Returns what `measure` does, but inf from 2**64 on.

    In return it takes only one sum, which can join the pass that computes `tree`.
    """
    (squared,) = _sum_squares(lax.stop_gradient(tree), None, model_axes)
    return jnp.sqrt(squared).astype(jnp.float32)


def hash_leaf(leaf: jax.Array) -> jax.Array:
    """Returns one word that tells whether two devices hold the same bits."""
    x = jnp.stack(dtypes.split_complex(dtypes.widen(lax.stop_gradient(leaf))))
    words = lax.bitcast_convert_type(x, jnp.uint32)
    weighted = (words ^ (words >> 16)) * (noise.draw_bits(words.shape, jnp.uint32(0)) | 1)
    return jnp.sum(weighted, dtype=jnp.uint32)


def _count_copies(parts: list[jax.Array], model_axes: list[Hashable]) -> jax.Array:
    """Returns how many shards hold each of `parts` whole.

    Under `pmap` or `vmap`, only equal bits show that. If all parts are equal, so are the shards of
    the model, since something in it is split.
    """
    sums, copies = jnp.stack(list(map(hash_leaf, parts))), jnp.ones(len(parts), jnp.int32)
    for axis in model_axes:
        highest, inverted_lowest = lax.pmax(jnp.stack([sums, ~sums]), axis)
        is_equal = highest == ~inverted_lowest
        copies *= jnp.where(is_equal & ~is_equal.all(), lax.axis_size(axis), 1)
    return copies


def _sum_squares(tree: Tree, shrinking: float | None, model_axes: axes.Axes) -> jax.Array:
    """Returns the squared norm of `tree`, and with `shrinking` also the shrunk one, in one pass."""
    tracked = axes.find_tracked(model_axes)
    groups: dict[axes.Axes, list[jax.Array]] = collections.defaultdict(list)
    for leaf in filter(dtypes.is_inexact, jax.tree.leaves(tree)):
        whole_along = tracked - axes.get_varying(leaf)
        split_over = tuple(axis for axis in model_axes if axis not in whole_along)
        groups[split_over] += dtypes.split_complex(dtypes.widen(jnp.asarray(leaf)))

    def sum_group(parts: list[jax.Array], split_over: axes.Axes) -> jax.Array:
        forms = [parts]
        if shrinking:  # The maximum keeps XLA from squaring a scalar before it is shrunk.
            forms.append([jnp.maximum(jnp.abs(x) * shrinking, 0) for x in parts])
        sums = [dtypes.stack([jnp.square(x).sum() for x in form]) for form in forms]
        if parts and (unknown := [axis for axis in split_over if axis not in tracked]):
            copies = _count_copies(parts, unknown)
            sums = [by_leaf / copies.astype(by_leaf.dtype) for by_leaf in sums]
        own = jnp.stack([by_leaf.sum() for by_leaf in sums])
        return axes.psum(own, split_over) if split_over else own

    totals = [sum_group(parts, split_over) for split_over, parts in groups.items() or [((), [])]]
    return dtypes.stack(totals).sum(0)
