"""A fragment's changes as arrays to send, and the mean of such arrays.

The numbers are those of `compressed.exchange`, which codes the mean a second time.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import packing
from ampgrad._comm.codecs import Codec


class Parts(NamedTuple):
    runs: list[Tree]  # For each run of leaves, its codes or its blocks.
    plain: Leaves  # What no codec takes.


def encode(codec: Codec | None, values: Leaves) -> tuple[Parts, list[jax.Array]]:
    """Returns the arrays to send, and what their codes miss if the codec keeps that."""
    runs = _group_into_runs(codec, values)
    plain = {name: x for name, x in values.items() if not any(name in run for run in runs)}
    if codec is None:
        return Parts([], plain), []
    blocks = [packing.to_blocks(run, int(codec.block_size)) for run in runs]
    codes = lax.optimization_barrier(list(map(codec.encode, blocks)))
    misses = [x - _decode(codec, own) for x, own in zip(blocks, codes, strict=True)]
    return Parts(codes, plain), misses if codec.keeps_residual else []


def add(
    codec: Codec | None, total: Parts | None, sent: Parts, gain: jax.Array, replicas: jax.Array
) -> Parts:
    """Decodes one message, and adds its term of the mean to `total`."""
    values = Parts([_decode(codec, x) for x in sent.runs] if codec else [], sent.plain)
    values = jax.tree.map(lambda x: x * gain.astype(x.dtype) / replicas.astype(x.dtype), values)
    return values if total is None else jax.tree.map(jnp.add, total, values)


def finish(
    codec: Codec | None,
    like: Leaves,
    mean: Parts,
    misses: list[jax.Array],
    rank: jax.Array,
    replicas: jax.Array,
    gain: jax.Array,
) -> tuple[Leaves, Leaves]:
    """Returns the mean as leaves, and this replica's residuals.

    The next mean takes those `gain` times.
    """
    values, residuals, runs = dict(mean.plain), {}, _group_into_runs(codec, like)
    edges = list(itertools.accumulate(map(len, mean.runs), initial=0))
    for index, (run, blocks) in enumerate(zip(runs, mean.runs, strict=True)):
        miss = misses[index] if misses else jnp.zeros_like(blocks)
        if codec and not codec.all_gather:
            again = _decode(codec, lax.optimization_barrier(codec.encode(blocks)))
            owners = jnp.arange(edges[index], edges[index + 1]) // -(-edges[-1] // replicas)
            # A gain above 1 would send more than was missed.
            owed = (blocks - again) * (replicas.astype(jnp.float32) / jnp.maximum(gain, 1))
            blocks, miss = again, miss + jnp.where((owners == rank)[:, None], owed, 0)
        values |= packing.from_blocks(blocks, run)
        if misses:
            residuals |= packing.from_blocks(jnp.where(jnp.isfinite(miss), miss, 0), run)
    return values, residuals


def _group_into_runs(codec: Codec | None, leaves: Leaves) -> list[Leaves]:
    return packing.group_into_runs(packing.pick_codable(leaves)) if codec else []


def _decode(codec: Codec, codes: Tree) -> jax.Array:
    return codec.decode(codes).astype(jnp.float32)
