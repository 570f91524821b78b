"""Sums, means and maxima over replicas, which take many small leaves as one array.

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
import numpy as np
from jax import lax

from ampgrad._base import axes, dtypes, finite, gate, noise, norms, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._sharding.layout import Layout

LARGE = 2**17
_MOST_LEFT_ALONE = 128
_TINY = 2**13  # Such as a bias. A copy of all these costs no memory to speak of.

# True while leaves may be split over replicas, so that a bundle would gather them.
UNBUNDLED: Any = jax.make_user_context(False)

Arrays = list[jax.Array]


def sum_over_replicas(tree: Tree, names: axes.Axes) -> Tree:
    """Sums each leaf over the replicas, as `axes.psum` does, but with small leaves bundled."""
    return _reduce_bundled(lambda arrays: axes.psum(arrays, names), tree)


def sum_rows(tree: Tree, layout: Layout) -> Tree:
    """Sums each leaf over a leading axis that is sharded over the replicas."""
    return _reduce_bundled(lambda arrays: [rows.sum(0) for rows in arrays], tree, layout)


def average_live(tree: Tree, is_live: jax.Array, names: axes.Axes) -> tuple[Tree, jax.Array]:
    """Returns the mean over the live replicas, and their number.

    With none, each keeps its values.
    """
    tree = jax.tree.map(dtypes.widen, tree)
    sent = trees.zero_unless(is_live, tree), is_live.astype(jnp.float32)
    sums, live = sum_over_replicas(sent, names)

    def mean(summed: jax.Array, own: jax.Array) -> jax.Array:
        return jnp.where(live > 0, summed / jnp.maximum(live, 1).astype(summed.dtype), own)

    return jax.tree.map(mean, sums, tree), live


def replace_nan(x: jax.Array) -> jax.Array:
    """Replaces NaN with infinity, since a maximum over devices may drop a NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, x)


def take_maximum(leaves: Leaves, names: axes.Axes) -> Leaves:
    """Returns each leaf's elementwise maximum over the replicas, in one exchange."""
    if not (leaves and names):
        return leaves
    flat = jnp.concatenate([lax.stop_gradient(leaf).ravel() for leaf in leaves.values()])
    flat = axes.vary(replace_nan(flat), axes.find_tracked(names))
    parts = lax.split(lax.pmax(flat, names), [leaf.size for leaf in leaves.values()])
    return {
        name: part.reshape(leaves[name].shape) for name, part in zip(leaves, parts, strict=True)
    }


def differ(
    leaves: Leaves, names: axes.Axes, model_axes: axes.Axes, *, counts_broken: bool = False
) -> jax.Array:
    """Whether the finite replicas hold different values, beyond rounding.

    It compares one random projection of each. With `counts_broken`, they also differ if only some
    are finite.
    """

    def project(index: int, leaf: jax.Array) -> jax.Array:
        x = (jnp.real(leaf) + jnp.imag(leaf)).astype(jnp.float32)
        weights = noise.to_uniform(noise.draw_bits(x.shape, jnp.uint32(index))) - 0.5
        return jnp.stack([jnp.sum(x * weights), jnp.sum(x * x)])

    numbered = enumerate(bundle_leaves(leaves))
    sums = sum(itertools.starmap(project, numbered), jnp.zeros(2, jnp.float32))
    projection, square = axes.psum(sums, model_axes) if model_axes else sums
    own = lax.stop_gradient(jnp.stack([projection, -projection, jnp.sqrt(square)]))
    own = jnp.where(finite.is_finite(square), own, jnp.finfo(jnp.float32).min)
    highest, minus_lowest, norm = lax.pmax(axes.vary(own, axes.find_tracked(names)), names)
    has_broken = counts_broken and ~axes.holds_everywhere(finite.is_finite(square), names)
    return (norm >= 0) & ((highest + minus_lowest > 1e-6 * norm) | has_broken)


def are_equal(leaves: Arrays, is_live: jax.Array, names: axes.Axes) -> jax.Array:
    """Returns for each leaf whether the live replicas hold the same bits, by a checksum."""
    own = jnp.stack(list(map(norms.hash_leaf, leaves)))
    own = axes.vary(jnp.where(is_live, jnp.stack([own, ~own]), 0), axes.find_tracked(names))
    highest, inverted_lowest = lax.pmax(own, names)
    return highest <= ~inverted_lowest


def are_finite(tree: Tree, model_axes: axes.Axes = ()) -> jax.Array:
    """Whether all values are finite, on all the devices of `model_axes`."""
    return finite.is_all_finite(bundle_leaves(tree), model_axes)


def bundle_leaves(tree: Tree) -> Arrays:
    """Returns the tree's values in few arrays, so that a reduction compiles few kernels."""
    leaves = list(map(jnp.asarray, jax.tree.leaves(tree)))
    small = [leaf for leaf in leaves if leaf.size <= _TINY]
    large = [leaf for leaf in leaves if leaf.size > _TINY]
    return large + [_join(small, members, 0) for members in _group_leaves(small, None)]


def split(flat: jax.Array, shapes: list[tuple[int, ...]], multiple: int = 1) -> Arrays:
    """Cuts `flat` into leaves of these `shapes`, which lie end to end, padded to a `multiple`."""
    sizes = list(map(math.prod, shapes))
    if len(shapes) == 1:
        return [flat[: sizes[0]].reshape(shapes[0])]
    starts = itertools.accumulate((size + -size % multiple for size in sizes[:-1]), initial=0)
    # Offsets that the CPU compiler cannot see let leaves of one shape share their kernels.
    flat, starts = gate.stage((flat, list(map(np.uint32, starts))))
    return [
        lax.dynamic_slice(flat, [start], [size]).reshape(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=True)
    ]


def _reduce_bundled(
    reduce: Callable[[Arrays], Arrays], tree: Tree, stack: Layout | None = None
) -> Tree:
    """Bundles the leaves, calls `reduce` on the bundles, and takes the results apart again.

    With `stack`, each leaf has a leading axis over its replicas, which `reduce` removes.
    """
    leaves, structure = jax.tree.flatten(tree)
    groups, skip = _group_leaves(leaves, stack), 1 if stack else 0
    reduced = reduce([_join(leaves, members, skip) for members in groups])
    results = {}
    for members, bundle in zip(groups, reduced, strict=True):
        shapes = [leaves[index].shape[skip:] for index in members]
        parts = split(bundle, shapes) if len(members) > 1 else [bundle]
        if stack and len(members) > 1:  # Or one leaf's sharding would spread to the others.
            parts = lax.with_sharding_constraint(parts, stack.make_sharding())
        results |= dict(zip(members, parts, strict=True))
    return structure.unflatten([results[index] for index in range(len(leaves))])


def _group_leaves(leaves: Arrays, stack: Layout | None) -> list[list[int]]:
    """Returns the indices of the leaves in each bundle. A large or a sharded leaf stays alone."""
    stacked_over, skip = (stack.axes, 1) if stack else ((), 0)
    sizes = [math.prod(leaf.shape[skip:]) for leaf in leaves]
    largest = set(sorted(range(len(leaves)), key=lambda index: -sizes[index])[:_MOST_LEFT_ALONE])
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        is_large = index in largest and sizes[index] >= LARGE
        alone = is_large or (leaf.ndim > skip and _may_be_sharded(leaf, stacked_over))
        alone |= UNBUNDLED.value and leaf.ndim > skip
        alone |= not leaf.size  # JAX cannot reshape an empty array that is explicitly sharded.
        groups[index if alone else (leaf.dtype, axes.get_varying(leaf))].append(index)
    return list(groups.values())


def _join(leaves: Arrays, members: list[int], skip: int) -> jax.Array:
    """Concatenates the leaves in `members`, flattened after their first `skip` axes."""
    if len(members) == 1:
        return leaves[members[0]]
    parts = [leaves[index] for index in members]
    flat = [x.reshape(*x.shape[:skip], math.prod(x.shape[skip:])) for x in parts]
    return jnp.concatenate(flat, axis=-1)


def _may_be_sharded(leaf: jax.Array, stacked_over: axes.Axes) -> bool:
    """Whether `leaf` may be sharded within a replica, so that flattening would gather it.

    On an Auto axis its type does not tell, so it is assumed to be.
    """
    sharding = jax.typeof(leaf).sharding
    if any(tuple(sharding.spec)[1 if stacked_over else 0 :]):
        return True
    return any(
        mesh.shape[axis] > 1 and axis not in stacked_over
        for mesh in (sharding.mesh, jax.sharding.get_abstract_mesh())
        for axis in mesh.auto_axes
    )
