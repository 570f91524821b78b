"""Tells a param that is infinite by design, as in an attention mask, from one that overflowed.

A constant is in the anchor too, or without an anchor on every replica. It takes no outer step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, dtypes, finite, gate, noise
from ampgrad._base.trees import Leaves
from ampgrad._comm import collectives

_MASKED = 1e4  # No weight is this large, and no mask smaller.


def compute_changes(anchors: Leaves, params: Leaves) -> Leaves:
    """Returns each anchor minus its param, with 0 where both are the same infinity."""
    return {name: _compute_change(dtypes.widen(anchors[name]), x) for name, x in params.items()}


@jax.jit  # Here and below, so that leaves of one shape are traced once.
def _compute_change(anchor: jax.Array, param: jax.Array) -> jax.Array:
    is_constant = dtypes.is_inf(anchor) & (anchor == param)
    return jnp.where(is_constant, 0, anchor) - jnp.where(is_constant, 0, param)


def are_sound(
    params: Leaves, anchors: Leaves, names: axes.Axes, model_axes: axes.Axes = ()
) -> jax.Array:
    """Whether all but the constants are finite."""
    if params and not anchors:
        return _has_only_shared_infs(params, names, model_axes)
    return collectives.are_finite(compute_changes(anchors, params), model_axes)


def _has_only_shared_infs(params: Leaves, names: axes.Axes, model_axes: axes.Axes) -> jax.Array:
    """Whether this replica has no NaN, and no infinity but the constants.

    The constants are the infinities of the replicas that have the fewest, if those agree.
    """

    bundles = collectives.bundle_leaves(lax.stop_gradient(params))

    def survey(_: Any) -> tuple[jax.Array]:
        parts = (x for bundle in bundles for x in dtypes.split_complex(dtypes.widen(bundle)))
        return (sum(_survey(*part) for part in enumerate(parts)) + jnp.zeros(3, jnp.uint32),)

    (own,) = gate.select(~finite.is_all_finite(bundles), survey, (jnp.zeros(3, jnp.uint32),))
    own = axes.psum(own, model_axes) if model_axes else own
    nans, infs, places = jnp.unstack(axes.stack_by_sum(own, names), axis=1)
    has_fewest = (nans == 0) & (infs == own[1])
    agree = ((nans > 0) | (infs > own[1]) | (has_fewest & (places == own[2]))).all()
    has_witness = (has_fewest.sum(dtype=jnp.int32) > 1) | (infs >= own[1]).all()
    return (own[0] == 0) & agree & has_witness


def _survey(index: int, x: jax.Array) -> jax.Array:
    """Returns whether `x` has a NaN, its number of infinities, and a checksum of those.

    The checksum covers their places and signs.
    """
    is_inf, salts = dtypes.is_inf(x), noise.draw_bits(x.shape, jnp.uint32(index))
    places = is_inf.astype(jnp.uint32) * (salts << (x > 0).astype(jnp.uint32))
    figures = (~finite.is_finite(x) & ~is_inf).any(), is_inf, places
    return jnp.stack([figure.sum(dtype=jnp.uint32) for figure in figures])


def average(leaves: Leaves, is_live: jax.Array, names: axes.Axes) -> Leaves:
    """Returns the mean of the live replicas, which a mask of `finfo.min` does not overflow."""
    means, _ = collectives.average_live(shrink(leaves, names), is_live, names)
    return regrow(means, names)


def shrink(leaves: Leaves, names: axes.Axes) -> Leaves:
    """Divides by a power of two, so that the replicas' sum of a `finfo.min` mask stays finite."""
    return {name: x / _choose_headroom(names) for name, x in leaves.items()}


def regrow(means: Leaves, names: axes.Axes) -> Leaves:
    """Undoes `shrink`, without letting a finite value overflow."""

    @jax.jit
    def grow(x: jax.Array) -> jax.Array:
        whole = x * _choose_headroom(names)
        return whole if jnp.iscomplexobj(x) else dtypes.keep_inf(x, dtypes.saturate(whole, x.dtype))

    return jax.tree.map(grow, means)


def _choose_headroom(names: axes.Axes) -> float:
    return 2.0 ** axes.get_size(names).bit_length()


def tame(x: jax.Array) -> jax.Array:
    """Replaces a mask's values by about their logarithms, lest they dwarf the weights in a norm."""
    if jnp.iscomplexobj(x):
        return x
    exponent = dtypes.to_bits(lax.stop_gradient(x).astype(jnp.float32)).astype(x.dtype) * 2.0**-23
    return jnp.where(jnp.abs(x) >= _MASKED, exponent, x)
