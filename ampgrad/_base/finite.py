"""Whether values are finite, in forms that fuse well and survive the compiler's fast math."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes, gate
from ampgrad._base.trees import Tree


def is_finite(x: Any) -> jax.Array:
    """Whether each value is finite, as told by its bits.

    Fast math folds `jnp.isfinite`, and `x - x`, to a constant.
    """
    x = dtypes.widen(jnp.asarray(x))
    if jnp.iscomplexobj(x):
        return is_finite(x.real) & is_finite(x.imag)
    info = jnp.finfo(x.dtype)
    exponent = (2**info.nexp - 1) << info.nmant
    return _to_bits(lax.stop_gradient(x)) & exponent != exponent


def is_all_finite(tree: Tree, model_axes: axes.Axes = ()) -> jax.Array:
    """Whether all floats in `tree` are finite, on every shard along `model_axes` too."""
    # Finite values this small have a finite sum. Unlike `all`, it needs no temporary on the CPU.
    return axes.holds_everywhere(
        is_finite(_sum_each_leaf(tree, lambda x: x * 2.0**-64)).all(), model_axes
    )


def is_norm_finite(tree: Tree) -> jax.Array:
    """Whether the sum of all squares is finite. XLA reuses that sum for a clip's norm."""
    return is_finite(_sum_each_leaf(tree, jnp.square).sum())


def clear_old_faults(old: Any, new: Any) -> Any:
    """Returns `new` with zeros where it is unchanged or was NaN, or `None` if it is no float.

    So only what has newly broken is left to check. A running minimum, for one, is inf at first.
    """
    return jnp.where((new == old) | jnp.isnan(old), 0, new) if dtypes.is_inexact(new) else None


@jax.custom_jvp
def turn_inf_to_nan(x: jax.Array) -> jax.Array:
    """Returns `x` with NaN in place of each inf.

    It sets a bit, since a NaN literal would stop a clean run under `jax.debug_nans`.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(turn_inf_to_nan(x.real), turn_inf_to_nan(x.imag))
    quiet = 1 << (jnp.finfo(x.dtype).nmant - 1)
    return lax.bitcast_convert_type(
        jnp.where(is_finite(x), _to_bits(x), _to_bits(x) | quiet), x.dtype
    )


@turn_inf_to_nan.defjvp
def _spoil_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Makes the derivative NaN wherever the value is not finite.

    A gradient penalty must overflow with its inner gradient, even behind a relu.
    """
    (x,), (tangent,) = primals, tangents
    return turn_inf_to_nan(x), tangent * (1 + make_nan_unless(is_finite(x), x.dtype))


def make_nan_unless(condition: jax.Array, dtype: Any) -> jax.Array:
    """Returns 0 where `condition` holds and NaN elsewhere, also without a NaN literal."""
    return jnp.zeros_like(condition, dtype) / condition.astype(dtype)


def clear_faults(leaf: jax.Array) -> jax.Array:
    """Returns `leaf` with 0 in place of each NaN and inf."""
    return jnp.where(is_finite(leaf), leaf, 0)


def clear_inf(leaf: jax.Array) -> jax.Array:
    """Returns `leaf` with 0 in place of each inf."""
    return jnp.where(dtypes.is_inf(leaf), 0, leaf)


def _to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}"))


def _sum_each_leaf(tree: Tree, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns a vector with the sum of `term` over each floating leaf.

    Adding the sums up instead makes JAX 0.10 compile 1,000 leaves far slower.
    """
    sums = [
        lax.reduce_sum(term(part), range(part.ndim))
        for leaf in filter(dtypes.is_inexact, jax.tree.leaves(tree))
        for part in dtypes.split_complex(dtypes.widen(jnp.asarray(leaf)))
    ]
    # The CPU's fast math takes any result for finite, unless it is read back from memory.
    return gate.stage(dtypes.stack(sums))
