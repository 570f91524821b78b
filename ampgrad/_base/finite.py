"""Whether values are finite, in forms that fuse well and survive the compiler's fast math."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes
from ampgrad._base.trees import Tree


def each(x: Any) -> jax.Array:
    """`jnp.isfinite` by bits. Fast math folds that, and `x - x`, to a constant."""
    x = dtypes.widened(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        return each(x.real) & each(x.imag)
    info = jnp.finfo(x.dtype)
    exponent = (2**info.nexp - 1) << info.nmant
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{info.bits}"))
    return bits & exponent != exponent


def throughout(tree: Tree, model_axes: axes.Axes = ()) -> jax.Array:
    """With `model_axes`, on every shard of a model that is split by hand."""
    # Finite values this small have a finite sum. Unlike `all`, it needs no temporary on the CPU.
    return axes.everywhere(each(_sums(tree, lambda x: x * 2.0**-64)).all(), model_axes)


def in_norm(tree: Tree, model_axes: axes.Axes = ()) -> jax.Array:
    """Whether the sum of all squares is finite too. XLA shares it with a clip's norm."""
    return axes.everywhere(each(_sums(tree, jnp.square).sum()), model_axes)


def newly_broken(old: Any, new: Any) -> Any:
    """`new`, with zeros where it was not finite before either, as a running minimum is at first."""
    return jnp.where((new == old) | jnp.isnan(old), 0, new) if dtypes.is_inexact(new) else None


def nan_unless(condition: jax.Array, dtype: Any) -> jax.Array:
    """0 where it holds. A NaN literal would stop a clean run under `jax.debug_nans`."""
    return jnp.zeros_like(condition, dtype) / condition.astype(dtype)


def without_inf(leaf: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(leaf), 0, leaf)


def _sums(tree: Tree, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """One for each leaf. Adding them up instead makes JAX 0.10 compile 1,000 leaves far slower."""
    sums = [
        lax.reduce_sum(term(part), range(part.ndim))
        for leaf in filter(dtypes.is_inexact, jax.tree.leaves(tree))
        for part in dtypes.real_parts(dtypes.widened(jnp.asarray(leaf)))
    ]
    return dtypes.stacked(sums)
