"""Cheap random bits, which fuse into their consumer and do not depend on the sharding."""

import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import dtypes, gate
from ampgrad._base.derivatives import differentiate_as
from ampgrad._base.trees import Leaves, Name

# 2**32 over the golden ratio and over the plastic one, whose multiples spread most evenly.
_GOLDEN, _PLASTIC = np.uint32(0x9E3779B9), np.uint32(0xC13FA9A9)


def make_leaf_seed(name: Name, seed: Any = 0) -> jax.Array:
    return scramble(scramble(jnp.asarray(seed).astype(jnp.uint32)) ^ hash_name(name))


def make_leaf_seeds(names: Iterable[Name], seed: Any) -> Leaves:
    """Returns each leaf's seed, hidden from the CPU compiler so that like leaves share kernels."""
    seeds = {name: make_leaf_seed(name, seed) for name in names}
    return gate.stage(seeds) if seeds else {}


def hash_name(name: Name) -> np.uint32:
    return np.uint32(zlib.crc32("/".join(name).encode()))


def draw_bits(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """Returns 32 random bits for each value of an array of `shape`."""
    return scramble(_number_positions(shape, np.uint32(0)) * _GOLDEN + scramble(seed))


def draw_evenly(shape: tuple[int, ...], seed: jax.Array, step: jax.Array) -> jax.Array:
    """Returns random bits that, for each value, cover their range evenly as `step` counts up.

    The errors of rounding a steady drift then cancel, where independent ones would add up.
    """
    # Reusing the positions of `draw_bits` would lead XLA to fuse the wrong kernels.
    return _number_positions(shape, seed) * _PLASTIC + step * _GOLDEN


def _number_positions(shape: tuple[int, ...], start: Any) -> jax.Array:
    """Returns each value's flat index in an array of `shape`, offset by `start` such arrays."""
    index = jnp.full(shape, start, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def to_uniform(bits: jax.Array) -> jax.Array:
    """Turns random bits into floats from 0 to below 1."""
    return (bits >> 8).astype(jnp.float32) * 2.0**-24


def round_to(x: jax.Array, dtype: Any, seed: jax.Array) -> jax.Array:
    """Rounds as `dtypes.round_to` does, but up or down at random, without bias."""
    return round_by(draw_bits(x.shape, seed), x, dtype)


def round_by(draws: jax.Array, x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds `x` up or down to a value of `dtype`, still in fp32, as the random `draws` decide."""
    info, x = jnp.finfo(dtype), dtypes.saturate(x, dtype)
    dropped = 23 - info.nmant
    raised = dtypes.to_bits(x) + (draws >> (32 - dropped)).astype(jnp.int32)
    target = dtypes.from_bits(raised & -(2**dropped))
    if info.nexp < 8:
        steps = jnp.abs(x) * (1 / float(info.smallest_subnormal))
        rises = to_uniform(draws) < steps - jnp.floor(steps)
        steps = jnp.floor(steps) + rises.astype(jnp.float32)
        subnormal = jnp.copysign(steps * float(info.smallest_subnormal), x)
        target = jnp.where(jnp.abs(x) < float(info.smallest_normal), subnormal, target)
    return jnp.where(jnp.isnan(x), x, differentiate_as(target, x))


def store_like(old: jax.Array, new: jax.Array, seed: jax.Array) -> jax.Array:
    """Returns `new`, rounded at random to the dtype of a narrow `old`. An overflow stays one."""
    if not dtypes.is_narrow(old):
        return new
    return dtypes.keep_inf(new, round_to(new, old.dtype, seed)).astype(old.dtype)


def store_all(old: Leaves, new: Leaves, seed: Any) -> Leaves:
    """Does `store_like` for each leaf, with a seed of its own."""
    seeds = make_leaf_seeds((name for name in new if dtypes.is_narrow(old[name])), seed)
    return new | {name: store_like(old[name], new[name], x) for name, x in seeds.items()}


def scramble(x: jax.Array) -> jax.Array:
    """Scrambles the bits of each word, with MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
