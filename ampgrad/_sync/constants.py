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
    return {name: _change(dtypes.widened(anchors[name]), x) for name, x in params.items()}


@jax.jit  # Here and below, so that leaves of one shape are traced once.
def _change(anchor: jax.Array, param: jax.Array) -> jax.Array:
    is_constant = dtypes.is_inf(anchor) & (anchor == param)
    return jnp.where(is_constant, 0, anchor) - jnp.where(is_constant, 0, param)


def are_sound(
    params: Leaves, anchors: Leaves, names: axes.Axes, model_axes: axes.Axes = ()
) -> jax.Array:
    """Whether all but the constants are finite."""
    if params and not anchors:
        return _has_only_shared_infs(params, names, model_axes)
    return collectives.all_finite(changes(anchors, params), model_axes)


def _has_only_shared_infs(params: Leaves, names: axes.Axes, model_axes: axes.Axes) -> jax.Array:
    """The constants are the infinities of the replicas that have the fewest, if those agree."""

    bundles = collectives.bundles(lax.stop_gradient(params))

    def survey(_: Any) -> tuple[jax.Array]:
        parts = (x for bundle in bundles for x in dtypes.real_parts(dtypes.widened(bundle)))
        return (sum(_survey(*part) for part in enumerate(parts)) + jnp.zeros(3, jnp.uint32),)

    (own,) = gate.select(~finite.throughout(bundles), survey, (jnp.zeros(3, jnp.uint32),))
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


def mean(leaves: Leaves, is_live: jax.Array, names: axes.Axes) -> Leaves:
    """That of the live replicas, which a mask of `finfo.min` does not overflow."""
    means, _ = collectives.live_mean(shrunk(leaves, names), is_live, names)
    return regrown(means, names)


def shrunk(leaves: Leaves, names: axes.Axes) -> Leaves:
    """By a power of two, so that the replicas' sum of a mask of `finfo.min` stays finite."""
    return {name: x / _headroom(names) for name, x in leaves.items()}


def regrown(means: Leaves, names: axes.Axes) -> Leaves:
    @jax.jit
    def grown(x: jax.Array) -> jax.Array:
        whole = x * _headroom(names)
        return (
            whole if jnp.iscomplexobj(x) else dtypes.unless_inf(x, dtypes.saturated(whole, x.dtype))
        )

    return jax.tree.map(grown, means)


def _headroom(names: axes.Axes) -> float:
    return 2.0 ** axes.size(names).bit_length()


def tamed(x: jax.Array) -> jax.Array:
    """With a mask's values near their logarithms, so that they do not dwarf weights in a norm."""
    if jnp.iscomplexobj(x):
        return x
    exponent = dtypes.to_bits(lax.stop_gradient(x).astype(jnp.float32)).astype(x.dtype) * 2.0**-23
    return jnp.where(jnp.abs(x) >= _MASKED, exponent, x)
