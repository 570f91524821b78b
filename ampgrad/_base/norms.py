"""The norm of a whole tree, which cannot overflow and covers every shard of a split model."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, finite
from ampgrad._base.trees import Tree


class Square(NamedTuple):
    """The squared norm of the tree times `shrink`, which is 1 wherever that `fits`."""

    square: jax.Array
    shrink: jax.Array
    fits: jax.Array


def square(tree: Tree, model_axes: axes.Axes) -> Square:
    # Shrunk by this, the largest values of the widest dtype still have a finite sum of squares.
    floats = filter(dtypes.is_inexact, jax.tree.leaves(tree))
    exponent = max([128, *(jnp.finfo(dtypes.dtype_of(x)).maxexp for x in floats)])
    shrinking = 2.0 ** -(exponent // 2 + 22)
    plain, shrunk = _squares(tree, shrinking, model_axes)
    fits = finite.each(plain)
    shrink = jnp.where(fits, 1, jnp.asarray(shrinking, plain.dtype))
    # A NaN must come from `plain`: on large arrays, the CPU's `maximum` drops it from `shrunk`.
    return Square(jnp.where(dtypes.is_inf(plain), shrunk, plain), shrink, fits)


def norm(tree: Tree, model_axes: axes.Axes) -> jax.Array:
    """In fp32, to be watched rather than differentiated."""
    squared, shrink, _ = square(jax.lax.stop_gradient(tree), model_axes)
    return (jnp.sqrt(squared) / shrink).astype(jnp.float32)


def plain_norm(tree: Tree, model_axes: axes.Axes) -> jax.Array:
    """Like `norm`, but inf from 2**64. Its one sum can join the pass that computes `tree`."""
    (squared,) = _squares(jax.lax.stop_gradient(tree), None, model_axes)
    return jnp.sqrt(squared).astype(jnp.float32)


def _squares(tree: Tree, shrinking: float | None, model_axes: axes.Axes) -> jax.Array:
    """The squared norm of `tree`, and with `shrinking` that of the shrunk `tree`, in one pass."""
    tracked = axes.tracked(model_axes)
    groups: dict[axes.Axes, list[jax.Array]] = collections.defaultdict(list)
    for leaf in filter(dtypes.is_inexact, jax.tree.leaves(tree)):
        whole_along = tracked - axes.varying(leaf)
        split_over = tuple(axis for axis in model_axes if axis not in whole_along)
        groups[split_over] += dtypes.real_parts(dtypes.widened(jnp.asarray(leaf)))

    def total(parts: list[jax.Array], split_over: axes.Axes) -> jax.Array:
        forms = [parts]
        if shrinking:  # The maximum keeps XLA from squaring a scalar before it is shrunk.
            forms.append([jnp.maximum(jnp.abs(x) * shrinking, 0) for x in parts])
        sums = [dtypes.stacked([jnp.square(x).sum() for x in form]) for form in forms]
        own = jnp.stack([by_leaf.sum() for by_leaf in sums])
        return axes.total(own, split_over) if split_over else own

    totals = [total(parts, split_over) for split_over, parts in groups.items() or [((), [])]]
    return dtypes.stacked(totals).sum(0)
