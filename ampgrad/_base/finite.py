"""Whether values are finite, in forms that fuse well and survive the compiler's fast math."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes, gate
from ampgrad._base.trees import Tree


def each(x: Any) -> jax.Array:
    """`jnp.isfinite` by bits. Fast math folds that, and `x - x`, to a constant."""
    x = dtypes.widened(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        return each(x.real) & each(x.imag)
    info = jnp.finfo(x.dtype)
    exponent = (2**info.nexp - 1) << info.nmant
    return _bits(lax.stop_gradient(x)) & exponent != exponent


def throughout(tree: Tree, model_axes: axes.Axes = ()) -> jax.Array:
    """With `model_axes`, on every shard of a model that is split by hand."""
    # Finite values this small have a finite sum. Unlike `all`, it needs no temporary on the CPU.
    return axes.everywhere(each(_sums(tree, lambda x: x * 2.0**-64)).all(), model_axes)


def in_norm(tree: Tree) -> jax.Array:
    """Whether the sum of all squares is finite too. XLA shares it with a clip's norm."""
    return each(_sums(tree, jnp.square).sum())


def newly_broken(old: Any, new: Any) -> Any:
    """`new`, with zeros where it was not finite before either, as a running minimum is at first."""
    return jnp.where((new == old) | jnp.isnan(old), 0, new) if dtypes.is_inexact(new) else None


@jax.custom_jvp
def inf_as_nan(x: jax.Array) -> jax.Array:
    """By bits, since a NaN literal would stop a clean run under `jax.debug_nans`."""
    if jnp.iscomplexobj(x):
        return lax.complex(inf_as_nan(x.real), inf_as_nan(x.imag))
    quiet = 1 << (jnp.finfo(x.dtype).nmant - 1)
    return lax.bitcast_convert_type(jnp.where(each(x), _bits(x), _bits(x) | quiet), x.dtype)


@inf_as_nan.defjvp
def _spoil_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A gradient penalty must overflow with its inner gradient, even behind a relu."""
    (x,), (tangent,) = primals, tangents
    return inf_as_nan(x), tangent * (1 + nan_unless(each(x), x.dtype))


def nan_unless(condition: jax.Array, dtype: Any) -> jax.Array:
    """0 where it holds, and again without a NaN literal."""
    return jnp.zeros_like(condition, dtype) / condition.astype(dtype)


def without_inf(leaf: jax.Array) -> jax.Array:
    return jnp.where(dtypes.is_inf(leaf), 0, leaf)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}"))


def _sums(tree: Tree, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """One for each leaf. Adding them up instead makes JAX 0.10 compile 1,000 leaves far slower."""
    sums = [
        lax.reduce_sum(term(part), range(part.ndim))
        for leaf in filter(dtypes.is_inexact, jax.tree.leaves(tree))
        for part in dtypes.real_parts(dtypes.widened(jnp.asarray(leaf)))
    ]
    # The CPU's fast math takes any result for finite, unless it is read back from memory.
    return gate.staged(dtypes.stacked(sums))
