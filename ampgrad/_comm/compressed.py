"""The compressed sum over replicas.

It is a scatter and a gather, like an all-reduce. Each replica receives everyone's codes for its
share of the blocks, averages them in fp32, and sends the codes of the result to all. So the bytes
do not grow with the number of replicas, and all decode the very same mean. A codec with
`all_gather` instead sends all its codes to everyone.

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
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import collectives, packing, wire
from ampgrad._comm.codecs import Codec
from ampgrad._comm.collectives import Arrays
from ampgrad._sharding.layout import read_spec

Flags = tuple[jax.Array, ...]


class Exchanged(NamedTuple):
    """The outcome of `exchange`."""

    values: Leaves  # The sum, or the mean, over the live replicas.
    residuals: Leaves  # A replica that is not live keeps its own.
    live: jax.Array  # The number of live replicas.
    is_finite: jax.Array  # Whether `values` are.


def count_stages(codec: Codec | None) -> int:
    """Returns how many collectives an exchange makes, one after the other."""
    return 2 if codec and not codec.all_gather else 1


def init_residuals(params: Tree) -> Tree:
    """Returns the first state of error feedback: fp32 zeros for each param that can be coded."""

    def zero(param: Any) -> jax.Array | None:
        return jnp.zeros_like(param, jnp.float32) if dtypes.is_single(param) else None

    return jax.tree.map(zero, params)


def exchange(
    values: Leaves,
    residuals: Leaves,
    is_live: jax.Array,
    codec: Codec | None,
    names: axes.Axes,
    *,
    average: bool = False,
    after: Flags = (),
) -> Exchanged:
    """Sums or averages `values` over the live replicas, through `codec` and its error feedback.

    Complex and float64 leaves travel as they are. With no codec, the others are one fp32 buffer.

    `after` has a flag for each of the `stages`. It is always true, but the stage's result waits for
    its computation, so the compiler runs the two side by side.
    """
    feedback = jnp.float32(codec.error_feedback if codec else 0)
    # The old residuals are read here alone, so what is sent can take their memory.
    fed = {
        name: jnp.where(is_live, x + feedback * residuals[name], residuals[name])
        if name in residuals
        else x
        for name, x in values.items()
    }
    coded = packing.pick_codable(fed)
    plain = trees.zero_unless(is_live, {name: x for name, x in fed.items() if name not in coded})
    totals, live = collectives.sum_over_replicas((plain, is_live.astype(jnp.float32)), names)
    divisor = jnp.maximum(live, 1) if average else jnp.float32(1)
    totals = {name: x / divisor.astype(x.dtype) for name, x in totals.items()}
    is_finite, residuals = finite.is_all_finite(totals), dict(residuals)

    # One exchange, unless that would make leaves vary over an axis that a model is split over.
    kinds = {axes.get_varying(x) for x in coded.values()}
    for varying in sorted(kinds, key=lambda x: sorted(map(repr, x))):
        group = {name: x for name, x in coded.items() if axes.get_varying(x) == varying}
        decoded, missed, fits = _exchange_by_shard(
            functools.partial(_exchange, codec, names), group, is_live, divisor, *after
        )
        totals, is_finite = totals | decoded, is_finite & fits
        for name in filter(residuals.__contains__, group):
            miss = jnp.where(jnp.isfinite(missed[name]), missed[name], 0)
            residuals[name] = jnp.where(is_live, miss, fed[name])
    return Exchanged(totals, residuals, live, is_finite)


def _exchange_by_shard(exchange: Any, leaves: Leaves, *scalars: jax.Array) -> tuple[Any, Any, Any]:
    """Calls `exchange`.

    If a replica is itself sharded, each device codes and sends its own shard.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    if not (mesh.manual_axes and others):
        return exchange(leaves, *scalars)
    shards = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)

    def choose_spec(leaf: jax.Array) -> PartitionSpec:
        entries = list(read_spec(leaf))
        # A type does not show Auto axes, so choose: the compiler moves data within the replica.
        free = [i for i, size in enumerate(leaf.shape) if not entries[i] and size % shards == 0]
        if mesh.auto_axes and free:
            entries[free[0]] = tuple(mesh.auto_axes)
        return PartitionSpec(*entries)

    def exchange_shard(*args: Any) -> tuple[Leaves, Leaves, jax.Array]:
        decoded, missed, is_finite = exchange(*args)
        return decoded, missed, axes.holds_everywhere(is_finite, others)

    specs, whole = jax.tree.map(choose_spec, leaves), PartitionSpec()
    return jax.shard_map(
        exchange_shard,
        in_specs=(specs, *[whole] * len(scalars)),
        out_specs=(specs, specs, whole),
        axis_names=set(others),
        check_vma=False,
    )(leaves, *scalars)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _exchange(
    codec: Codec | None,
    names: axes.Axes,
    leaves: Leaves,
    is_live: jax.Array,
    divisor: jax.Array,
    *after: jax.Array,
) -> tuple[Leaves, Leaves, jax.Array]:
    """Sums fp32 `leaves` over the replicas, through `codec`, and divides by `divisor`.

    Returns that, this replica's part of what the codes missed, and whether the sum is finite.
    """
    runs, size = packing.group_into_runs(leaves), int(codec.block_size) if codec else 1
    blocks = [trees.zero_unless(is_live, packing.to_blocks(run, size)) for run in runs]
    if codec is None:
        means, misses = _reduce(names, blocks, after)
    else:
        send = _gather if codec.all_gather else _scatter_and_gather
        means, misses = send(codec, names, blocks, after)
    wholes = [axes.get_size(names) * mean / divisor for mean in means]
    results, missed = {}, {}
    for run, whole, miss in zip(runs, wholes, misses, strict=True):
        results |= packing.from_blocks(whole, run)
        missed |= packing.from_blocks(miss, run)
    return results, missed, finite.is_all_finite(wholes)


def _wait_for(received: jax.Array, flags: Flags) -> jax.Array:
    """Returns `received`, made to depend on the first of `flags`, which is always true.

    It selects by the flag, since XLA would drop a barrier whose flag nothing reads.
    """
    return jnp.where(flags[0], received, 0) if flags else received


def _reduce(names: axes.Axes, blocks: Arrays, after: Flags) -> tuple[Arrays, Arrays]:
    """Averages each run of blocks by a plain all-reduce. Returns the means, and zeros as misses."""
    total = _wait_for(axes.psum(jnp.concatenate(blocks).ravel(), names), after)
    means = lax.split(total[:, None] / axes.get_size(names), list(map(len, blocks)))
    return list(means), list(map(jnp.zeros_like, blocks))


def _gather(codec: Codec, names: axes.Axes, blocks: Arrays, after: Flags) -> tuple[Arrays, Arrays]:
    """Sends all codes to all replicas. Returns each run's mean, and what this one's codes miss."""
    replicas = axes.get_size(names)
    edges = list(itertools.accumulate(map(len, blocks), initial=0))

    def decode_row(row: jax.Array) -> Arrays:
        codes = wire.unpack(row[None], codec.describe_codes(edges[-1]))
        return [_decode(codec, codes, *ends) for ends in itertools.pairwise(edges)]

    def add(means: Arrays, row: jax.Array) -> tuple[Arrays, None]:
        return [mean + x / replicas for mean, x in zip(means, decode_row(row), strict=True)], None

    sent = wire.pack(jax.tree.map(lambda *x: jnp.concatenate(x), *map(codec.encode, blocks)), 1)
    rows = _wait_for(axes.all_gather(sent, names, tiled=True), after)
    # One replica at a time, so that the model is never held once for each.
    zeros = [axes.vary(jnp.zeros(x.shape, x.dtype), axes.get_varying(rows)) for x in blocks]
    misses = [own - x for own, x in zip(blocks, decode_row(sent[0]), strict=True)]
    return lax.scan(add, zeros, rows)[0], misses


def _decode(codec: Codec, codes: Tree, start: int = 0, stop: int | None = None) -> jax.Array:
    """Returns the fp32 values of the blocks from `start` to `stop`."""
    return codec.decode(jax.tree.map(lambda x: x[start:stop], codes)).astype(jnp.float32)


def _scatter_and_gather(
    codec: Codec, names: axes.Axes, blocks: Arrays, after: Flags
) -> tuple[Arrays, Arrays]:
    """Has each replica average a share of the blocks, and gathers the coded means.

    Returns each run's mean, and this replica's part of what both codings miss.
    """
    replicas, tracked, size = axes.get_size(names), axes.find_tracked(names), int(codec.block_size)
    edges = list(itertools.accumulate(map(len, blocks), initial=0))
    share = -(-edges[-1] // replicas)

    def join(*codes: jax.Array) -> jax.Array:
        padding = jnp.zeros((replicas * share - edges[-1], *codes[0].shape[1:]), codes[0].dtype)
        return jnp.concatenate([*codes, padding])

    decode = functools.partial(_decode, codec)
    unpack = functools.partial(wire.unpack, like=codec.describe_codes(share))
    sent = wire.pack(jax.tree.map(join, *map(codec.encode, blocks)), replicas)
    # Under `vmap`, JAX's rule fails for an operand that does not depend on the replica.
    mapped = axes.vary(sent, tracked) | (0 * lax.axis_index(names)).astype(sent.dtype)
    received = _wait_for(lax.all_to_all(mapped, names, 0, 0, tiled=True), after[:1])
    mean = (decode(unpack(received)).reshape(replicas, share, size) / replicas).sum(0)
    answer = wire.pack(codec.encode(mean), 1)
    gathered = axes.all_gather(answer, names, tiled=True)

    # Only the sum of the residuals matters, so a share's owner answers for its second rounding.
    is_owner = (jnp.arange(replicas) == lax.axis_index(names))[:, None, None]
    second_miss = replicas * (mean - decode(unpack(answer)))
    owned = jnp.where(is_owner, second_miss[None], 0).reshape(-1, size)
    own_codes, all_codes = unpack(sent), unpack(_wait_for(gathered, after[1:]))
    means, misses = [], []
    for own, (start, stop) in zip(blocks, itertools.pairwise(edges), strict=True):
        misses.append(own - decode(own_codes, start, stop) + owned[start:stop])
        means.append(decode(all_codes, start, stop))
    return means, misses


@_exchange.defjvp
def _differentiate_as_sum(
    codec: Any, names: axes.Axes, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """Gives `_exchange` the derivative of the exact sum, since codes have none."""
    (_, is_live, divisor, *_), results = primals, _exchange(codec, names, *primals)
    sums = axes.psum(trees.zero_unless(is_live, tangents[0]), names)
    exact = trees.cast_like({name: x / divisor for name, x in sums.items()}, results[0])
    missed = jax.tree.map(jnp.zeros_like, results[1])
    return results, (exact, missed, np.zeros((), jax.dtypes.float0))
