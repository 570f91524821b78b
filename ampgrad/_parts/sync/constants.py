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


def changes(anchors: Leaves, params: Leaves) -> Leaves:
    def change(anchor: jax.Array, param: jax.Array) -> jax.Array:
        is_constant = dtypes.is_inf(anchor) & (anchor == param)
        return jnp.where(is_constant, 0, anchor) - jnp.where(is_constant, 0, param)

    return {name: change(dtypes.widened(anchors[name]), x) for name, x in params.items()}


def are_sound(
    params: Leaves, anchors: Leaves, names: axes.Axes, model_axes: axes.Axes = ()
) -> jax.Array:
    """Whether all but the constants are finite. Only a replica that has any looks twice."""
    is_finite = collectives.all_finite(params, model_axes)
    if not params:
        return is_finite
    if not anchors:
        return _has_only_shared_infs(params, is_finite, names, model_axes)
    is_sound = gate.branch(
        ~is_finite, lambda _: collectives.all_finite(changes(anchors, params)), is_finite
    )
    return axes.everywhere(is_sound, model_axes)


def _has_only_shared_infs(
    params: Leaves, is_finite: jax.Array, names: axes.Axes, model_axes: axes.Axes
) -> jax.Array:
    """The constants are the infinities of the replicas that have the fewest, if those agree."""

    def survey(_: Any) -> jax.Array:
        bundles = collectives.bundles(lax.stop_gradient(params))
        parts = (x for bundle in bundles for x in dtypes.real_parts(dtypes.widened(bundle)))
        return sum(_survey(*part) for part in enumerate(parts)) + jnp.zeros(3, jnp.uint32)

    own = gate.branch(~is_finite, survey, jnp.zeros(3, jnp.uint32))
    own = axes.total(own, model_axes) if model_axes else own
    nans, infs, places = jnp.unstack(axes.gathered(own, names), axis=1)
    has_fewest = (nans == 0) & (infs == own[1])
    agree = ((nans > 0) | (infs > own[1]) | (has_fewest & (places == own[2]))).all()
    has_witness = (has_fewest.sum(dtype=jnp.int32) > 1) | (infs >= own[1]).all()
    return (own[0] == 0) & agree & has_witness


def _survey(index: int, x: jax.Array) -> jax.Array:
    """Whether it has a NaN, how many infinities, and a checksum of their places and signs."""
    is_inf, salts = dtypes.is_inf(x), noise.bits(x.shape, jnp.uint32(index))
    places = is_inf.astype(jnp.uint32) * (salts << (x > 0).astype(jnp.uint32))
    figures = (~finite.each(x) & ~is_inf).any(), is_inf, places
    return jnp.stack([figure.sum(dtype=jnp.uint32) for figure in figures])


def unless_overflowed(means: Leaves, own: Leaves, counts: Any) -> Leaves:
    """The sum of a mask of `finfo.min` is -inf, so a replica that counts keeps its own."""
    return means | {
        n: jnp.where(counts & dtypes.is_inf(means[n]), x, means[n]) for n, x in own.items()
    }


def tamed(x: jax.Array) -> jax.Array:
    """With a mask's values as their logarithms, so that they do not dwarf the weights in a norm."""
    if jnp.iscomplexobj(x):
        return x
    size = jnp.minimum(jnp.abs(x), jnp.finfo(x.dtype).max)
    return jnp.where(size >= _MASKED, jnp.sign(x) * jnp.log(jnp.maximum(size, 1)), x)
