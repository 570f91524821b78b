"""Means over replicas, plain or compressed.

A compressed mean is a scatter and a gather, like an all-reduce. Each replica receives everyone's
codes for its share of the blocks, averages them in fp32, and sends the codes of the result to all.
So the bytes do not grow with the number of replicas, and all decode the very same mean.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from ampgrad._core import axes, bundling, dtypes, trees
from ampgrad._core.codecs import Codec
from ampgrad._core.layout import spec_of
from ampgrad._core.trees import Leaves, Tree


def live_mean(tree: Tree, is_live: jax.Array, names: axes.Axes) -> tuple[Tree, jax.Array]:
    """The mean over the live replicas, and their number. With none, each keeps its own values."""
    tree = jax.tree.map(dtypes.widened, tree)
    sent = trees.zero_unless(is_live, tree), is_live.astype(jnp.float32)
    sums, live = bundling.total(sent, names)

    def mean(total: jax.Array, own: jax.Array) -> jax.Array:
        return jnp.where(live > 0, total / jnp.maximum(live, 1).astype(total.dtype), own)

    return jax.tree.map(mean, sums, tree), live


def zero_residuals(params: Tree) -> Tree:
    def zero(param: Any) -> jax.Array | None:
        is_coded = dtypes.is_narrow(param) or dtypes.dtype_of(param) == jnp.float32
        return jnp.zeros_like(param, jnp.float32) if is_coded else None

    return jax.tree.map(zero, params)


def compressed_total(
    values: Leaves, residuals: Leaves, is_live: jax.Array, codec: Codec, names: axes.Axes
) -> tuple[Leaves, Leaves, jax.Array]:
    """The sum over the live replicas, the new residuals, and the number of those replicas.

    A replica that is not live keeps its residuals. Complex and float64 leaves travel as they are.
    """
    fed = {
        name: x + jnp.float32(codec.error_feedback) * residuals[name] if name in residuals else x
        for name, x in values.items()
    }
    fed = trees.zero_unless(is_live, fed)
    coded = {name: x for name, x in fed.items() if x.dtype == jnp.float32 and x.size}
    plain = {name: x for name, x in fed.items() if name not in coded}
    totals, live = bundling.total((plain, is_live.astype(jnp.float32)), names)
    # One exchange, unless that would make leaves vary over an axis that a model is split over.
    missed = {}
    for varying in sorted(
        {axes.varying(x) for x in coded.values()}, key=lambda x: sorted(map(repr, x))
    ):
        group = {name: x for name, x in coded.items() if axes.varying(x) == varying}
        results = _shard_by_shard(functools.partial(_exchanged, codec, names), group)
        totals, missed = totals | results[0], missed | results[1]
    kept = {
        name: jnp.where(is_live & jnp.isfinite(new), new, residuals[name])
        for name, new in missed.items()
        if name in residuals
    }
    return totals, residuals | kept, live


def _shard_by_shard(exchange: Any, leaves: Leaves) -> tuple[Leaves, Leaves]:
    """In a replica that is itself sharded, each device codes and sends only its own part."""
    mesh = jax.sharding.get_abstract_mesh()
    others = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if not (mesh.manual_axes and others):
        return exchange(leaves)
    shards = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)

    def spec(leaf: jax.Array) -> PartitionSpec:
        entries = list(spec_of(leaf))
        # A type does not show Auto axes, so choose: the compiler moves data within the replica.
        free = [i for i, size in enumerate(leaf.shape) if not entries[i] and size % shards == 0]
        if mesh.auto_axes and free:
            entries[free[0]] = tuple(mesh.auto_axes)
        return PartitionSpec(*entries)

    specs = jax.tree.map(spec, leaves)
    return jax.shard_map(
        exchange,
        in_specs=(specs,),
        out_specs=(specs, specs),
        axis_names=set(others),
        check_vma=False,
    )(leaves)


def _exchanged(codec: Codec, names: axes.Axes, leaves: Leaves) -> tuple[Leaves, Leaves]:
    """The decoded sum, and this replica's part of what that misses."""
    replicas, tracked = axes.size(names), axes.tracked(names)
    blocks = _to_blocks(leaves, int(codec.block_size), replicas)
    sent = axes.vary(_encoded(codec, blocks), tracked)
    received = lax.all_to_all(sent, names, 0, 0, tiled=True)
    share = _decoded(codec, received).reshape(replicas, -1, blocks.shape[1])
    mean = (share / replicas).sum(0)
    answer = _encoded(codec, mean)
    gathered = lax.all_gather(answer, names, tiled=True, to="invarying" if tracked else "varying")

    # Only the sum of the residuals matters, so a share's owner answers for its second rounding.
    missed = (blocks - _decoded(codec, sent)).reshape(share.shape)
    is_own = (jnp.arange(replicas) == lax.axis_index(names))[:, None, None]
    missed += jnp.where(is_own, replicas * (mean - _decoded(codec, answer))[None], 0)
    total = replicas * _decoded(codec, gathered)
    return _from_blocks(total, leaves), _from_blocks(missed.reshape(blocks.shape), leaves)


def _to_blocks(leaves: Leaves, size: int, replicas: int) -> jax.Array:
    """No block spans two leaves, whose magnitudes may differ."""
    parts = [jnp.pad(x.ravel(), (0, -x.size % size)).reshape(-1, size) for x in leaves.values()]
    blocks = jnp.concatenate(parts)
    return jnp.pad(blocks, ((0, -len(blocks) % replicas), (0, 0)))


def _from_blocks(blocks: jax.Array, like: Leaves) -> Leaves:
    ends = itertools.accumulate(-(-x.size // blocks.shape[1]) for x in like.values())
    return {
        name: part.ravel()[: x.size].reshape(x.shape)
        for (name, x), part in zip(like.items(), jnp.split(blocks, list(ends)), strict=False)
    }


def _encoded(codec: Codec, blocks: jax.Array) -> jax.Array:
    """A row of bytes per block. As floats, the CPU backend would widen the codes to fp32."""

    def as_bytes(code: jax.Array) -> jax.Array:
        code = code.astype(jnp.uint8) if code.dtype == bool else code
        return lax.bitcast_convert_type(code, jnp.uint8).reshape(len(blocks), -1)

    rows = jnp.concatenate(list(map(as_bytes, jax.tree.leaves(codec.encode(blocks)))), axis=1)
    # Or XLA may skip a rounding in the sender's own decoding, and the residual would miss it.
    return lax.optimization_barrier(rows)


def _decoded(codec: Codec, rows: jax.Array) -> jax.Array:
    shapes, structure = jax.tree.flatten(codec.codes_for(len(rows)))
    ends = itertools.accumulate(math.prod(x.shape[1:]) * x.dtype.itemsize for x in shapes)

    def code(like: jax.ShapeDtypeStruct, part: jax.Array) -> jax.Array:
        if like.dtype == bool:
            return part.reshape(like.shape) != 0
        width = (like.dtype.itemsize,) if like.dtype.itemsize > 1 else ()
        return lax.bitcast_convert_type(part.reshape(*like.shape, *width), like.dtype)

    codes = map(code, shapes, jnp.split(rows, list(ends), axis=1))
    return codec.decode(structure.unflatten(codes)).astype(jnp.float32)
