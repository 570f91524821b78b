"""The compressed sum over replicas.

It is a scatter and a gather, like an all-reduce. Each replica receives everyone's codes for its
share of the blocks, averages them in fp32, and sends the codes of the result to all. So the bytes
do not grow with the number of replicas, and all decode the very same mean.

Large leaves are coded where they lie, and only their codes are laid end to end. The blocks are in
the order of the leaves' names, which decides whose residual holds each share's second rounding.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from ampgrad._base import axes, dtypes, finite, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, wire
from ampgrad._comm.codecs import Codec
from ampgrad._sharding.layout import spec_of


class Exchanged(NamedTuple):
    values: Leaves  # The sum, or the mean, over the live replicas.
    residuals: Leaves  # A replica that is not live keeps its own.
    live: jax.Array  # The number of live replicas.
    is_finite: jax.Array  # Whether `values` are.


def zero_residuals(params: Tree) -> Tree:
    def zero(param: Any) -> jax.Array | None:
        is_coded = dtypes.is_narrow(param) or dtypes.dtype_of(param) == jnp.float32
        return jnp.zeros_like(param, jnp.float32) if is_coded else None

    return jax.tree.map(zero, params)


def exchange(
    values: Leaves,
    residuals: Leaves,
    is_live: jax.Array,
    codec: Codec,
    names: axes.Axes,
    *,
    average: bool = False,
) -> Exchanged:
    """Complex and float64 leaves travel as they are."""
    feedback = jnp.float32(codec.error_feedback)
    # The old residuals are read here alone, so what is sent can take their memory.
    fed = {
        name: jnp.where(is_live, x + feedback * residuals[name], residuals[name])
        if name in residuals
        else x
        for name, x in values.items()
    }
    coded = {name: x for name, x in fed.items() if x.dtype == jnp.float32 and x.size}
    plain = trees.zero_unless(is_live, {name: x for name, x in fed.items() if name not in coded})
    totals, live = collectives.total((plain, is_live.astype(jnp.float32)), names)
    divisor = jnp.maximum(live, 1) if average else jnp.float32(1)
    totals = {name: x / divisor.astype(x.dtype) for name, x in totals.items()}
    is_finite, residuals = finite.throughout(totals), dict(residuals)

    # One exchange, unless that would make leaves vary over an axis that a model is split over.
    kinds = {axes.varying(x) for x in coded.values()}
    for varying in sorted(kinds, key=lambda x: sorted(map(repr, x))):
        group = {name: x for name, x in coded.items() if axes.varying(x) == varying}
        decoded, missed, fits = _shard_by_shard(
            functools.partial(_exchange, codec, names), group, is_live, divisor
        )
        totals, is_finite = totals | decoded, is_finite & fits
        for name in filter(residuals.__contains__, group):
            miss = jnp.where(jnp.isfinite(missed[name]), missed[name], 0)
            residuals[name] = jnp.where(is_live, miss, fed[name])
    return Exchanged(totals, residuals, live, is_finite)


def _shard_by_shard(exchange: Any, leaves: Leaves, *scalars: jax.Array) -> tuple[Any, Any, Any]:
    """In a replica that is itself sharded, each device codes and sends only its own part."""
    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    if not (mesh.manual_axes and others):
        return exchange(leaves, *scalars)
    shards = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)

    def spec(leaf: jax.Array) -> PartitionSpec:
        entries = list(spec_of(leaf))
        # A type does not show Auto axes, so choose: the compiler moves data within the replica.
        free = [i for i, size in enumerate(leaf.shape) if not entries[i] and size % shards == 0]
        if mesh.auto_axes and free:
            entries[free[0]] = tuple(mesh.auto_axes)
        return PartitionSpec(*entries)

    def on_shard(*args: Any) -> tuple[Leaves, Leaves, jax.Array]:
        decoded, missed, is_finite = exchange(*args)
        return decoded, missed, axes.everywhere(is_finite, others)

    specs, whole = jax.tree.map(spec, leaves), PartitionSpec()
    return jax.shard_map(
        on_shard,
        in_specs=(specs, *[whole] * len(scalars)),
        out_specs=(specs, specs, whole),
        axis_names=set(others),
        check_vma=False,
    )(leaves, *scalars)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _exchange(
    codec: Codec, names: axes.Axes, leaves: Leaves, is_live: jax.Array, divisor: jax.Array
) -> tuple[Leaves, Leaves, jax.Array]:
    """The decoded sum over `divisor`, this replica's part of its miss, and if it is finite."""
    replicas, tracked, size = axes.size(names), axes.tracked(names), int(codec.block_size)
    runs = _runs(leaves)
    blocks = [trees.zero_unless(is_live, _to_blocks(run, size)) for run in runs]
    edges = list(itertools.accumulate(map(len, blocks), initial=0))
    share = -(-edges[-1] // replicas)

    def joined(*codes: jax.Array) -> jax.Array:
        padding = jnp.zeros((replicas * share - edges[-1], *codes[0].shape[1:]), codes[0].dtype)
        return jnp.concatenate([*codes, padding])

    def decode(codes: Tree, start: int = 0, stop: int | None = None) -> jax.Array:
        return codec.decode(jax.tree.map(lambda x: x[start:stop], codes)).astype(jnp.float32)

    unpack = functools.partial(wire.unpack, like=codec.codes_for(share))
    sent = wire.pack(jax.tree.map(joined, *map(codec.encode, blocks)), replicas)
    # Under `vmap`, JAX's rule fails for an operand that does not depend on the replica.
    mapped = axes.vary(sent, tracked) | (0 * lax.axis_index(names)).astype(sent.dtype)
    received = lax.all_to_all(mapped, names, 0, 0, tiled=True)
    mean = (decode(unpack(received)).reshape(replicas, share, size) / replicas).sum(0)
    answer = wire.pack(codec.encode(mean), 1)
    gathered = lax.all_gather(answer, names, tiled=True, to="invarying" if tracked else "varying")

    # Only the sum of the residuals matters, so a share's owner answers for its second rounding.
    is_owner = (jnp.arange(replicas) == lax.axis_index(names))[:, None, None]
    second_miss = replicas * (mean - decode(unpack(answer)))
    owned = jnp.where(is_owner, second_miss[None], 0).reshape(-1, size)
    own_codes, all_codes = unpack(sent), unpack(gathered)
    results, missed, wholes = {}, {}, []
    for run, own, (start, stop) in zip(runs, blocks, itertools.pairwise(edges), strict=True):
        miss = own - decode(own_codes, start, stop) + owned[start:stop]
        wholes.append(replicas * decode(all_codes, start, stop) / divisor)
        results |= _from_blocks(wholes[-1], run)
        missed |= _from_blocks(miss, run)
    return results, missed, finite.throughout(wholes)


@_exchange.defjvp
def _as_if_exact(codec: Codec, names: axes.Axes, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Codes have no derivative, so it is that of the sum which they stand for."""
    (_, is_live, divisor), results = primals, _exchange(codec, names, *primals)
    sums = axes.total(trees.zero_unless(is_live, tangents[0]), names)
    exact = trees.typed_like({name: x / divisor for name, x in sums.items()}, results[0])
    missed = jax.tree.map(jnp.zeros_like, results[1])
    return results, (exact, missed, np.zeros((), jax.dtypes.float0))


def _runs(leaves: Leaves) -> list[Leaves]:
    """Each large leaf alone, and the small ones between them together, which compiles faster."""

    def key(name: Name) -> Name | None:
        return name if leaves[name].size >= collectives.LARGE else None

    return [{n: leaves[n] for n in run} for _, run in itertools.groupby(sorted(leaves), key)]


def _to_blocks(leaves: Leaves, size: int) -> jax.Array:
    """No block spans two leaves, whose magnitudes may differ."""
    parts = [
        jnp.pad(x.ravel(), (0, -x.size % size)) if x.size % size else x.ravel()
        for x in leaves.values()
    ]
    return jnp.concatenate(parts).reshape(-1, size)


def _from_blocks(blocks: jax.Array, like: Leaves) -> Leaves:
    shapes = [leaf.shape for leaf in like.values()]
    return dict(zip(like, collectives.split(blocks.ravel(), shapes, blocks.shape[1]), strict=True))
