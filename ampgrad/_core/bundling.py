"""Reduces many small leaves as one array.

XLA merges only so many reductions into one instruction, and Gloo then still makes a round trip for
each buffer. Large leaves are left alone, since bundling copies them.
"""

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._core import axes
from ampgrad._core.layout import Layout
from ampgrad._core.trees import Tree

_LARGE = 2**17
_MOST_LEFT_ALONE = 128

Arrays = list[jax.Array]


def total(tree: Tree, names: axes.Axes) -> Tree:
    """`axes.total` for a tree the size of a model."""
    return _reduced(lambda arrays: axes.total(arrays, names), tree)


def total_of_rows(tree: Tree, layout: Layout) -> Tree:
    """Sums each leaf over a leading axis that is sharded over the replicas."""
    return _reduced(lambda arrays: [rows.sum(0) for rows in arrays], tree, layout)


def _reduced(reduce: Callable[[Arrays], Arrays], tree: Tree, stack: Layout | None = None) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    stacked_over, skip = (stack.axes, 1) if stack else ((), 0)
    shapes = [leaf.shape[skip:] for leaf in leaves]
    sizes = list(map(math.prod, shapes))
    largest = set(sorted(range(len(leaves)), key=lambda index: -sizes[index])[:_MOST_LEFT_ALONE])

    groups: dict[Any, list[int]] = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        is_large = index in largest and sizes[index] >= _LARGE
        alone = is_large or (shapes[index] and _may_be_sharded(leaf, stacked_over))
        groups[index if alone else (leaf.dtype, axes.varying(leaf))].append(index)

    def joined(members: list[int]) -> jax.Array:
        if len(members) == 1:
            return leaves[members[0]]
        flat = [leaves[i].reshape(*leaves[i].shape[:skip], sizes[i]) for i in members]
        return jnp.concatenate(flat, axis=-1)

    results = {}
    for members, bundle in zip(
        groups.values(), reduce(list(map(joined, groups.values()))), strict=True
    ):
        ends = list(itertools.accumulate(sizes[index] for index in members))
        parts = jnp.split(bundle, ends[:-1]) if len(members) > 1 else [bundle]
        if stack and len(members) > 1:  # Or one leaf's sharding would spread to the others.
            parts = jax.lax.with_sharding_constraint(parts, stack.sharding())
        for index, part in zip(members, parts, strict=True):
            results[index] = part.reshape(shapes[index])
    return structure.unflatten([results[index] for index in range(len(leaves))])


def _may_be_sharded(leaf: jax.Array, stacked_over: axes.Axes) -> bool:
    """Flattening a sharded leaf would gather it. On an Auto axis, its type does not tell."""
    sharding = jax.typeof(leaf).sharding
    if any(tuple(sharding.spec)[1 if stacked_over else 0 :]):
        return True
    return any(
        mesh.shape[axis] > 1 and axis not in stacked_over
        for mesh in (sharding.mesh, jax.sharding.get_abstract_mesh())
        for axis in mesh.auto_axes
    )
