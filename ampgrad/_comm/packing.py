"""Leaves as the blocks that a codec takes, in the order of their names."""

import itertools

import jax
import jax.numpy as jnp

from ampgrad._base.trees import Leaves, Name
from ampgrad._comm import collectives


def pick_codable(leaves: Leaves) -> Leaves:
    """Returns the leaves that a codec takes: those in fp32 that are not empty."""
    return {name: x for name, x in leaves.items() if x.dtype == jnp.float32 and x.size}


def group_into_runs(leaves: Leaves) -> list[Leaves]:
    """Groups the sorted leaves: each large one alone, and the small ones between them together.

    Coding many small leaves as one array compiles faster.
    """

    def key(name: Name) -> Name | None:
        return name if leaves[name].size >= collectives.LARGE else None

    return [{n: leaves[n] for n in run} for _, run in itertools.groupby(sorted(leaves), key)]


def to_blocks(leaves: Leaves, size: int) -> jax.Array:
    """Lays the leaves end to end as blocks of `size`.

    Each is padded, so that no block spans two leaves, whose magnitudes may differ.
    """
    parts = [
        jnp.pad(x.ravel(), (0, -x.size % size)) if x.size % size else x.ravel()
        for x in leaves.values()
    ]
    return jnp.concatenate(parts).reshape(-1, size)


def from_blocks(blocks: jax.Array, like: Leaves) -> Leaves:
    """Undoes `to_blocks`, for leaves shaped as in `like`."""
    shapes = [leaf.shape for leaf in like.values()]
    return dict(zip(like, collectives.split(blocks.ravel(), shapes, blocks.shape[1]), strict=True))
