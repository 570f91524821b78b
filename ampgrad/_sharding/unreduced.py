"""Gradients that JAX types as `unreduced`: each device holds a term of a sum still to be made.

JAX allows only linear work on them, and they cannot be saved. So the terms become the rows of an
ordinary array, where they lie.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ampgrad._base import dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.axes import Axes
from ampgrad._base.trees import Leaves, Tree
from ampgrad._sharding.layout import Layout


def find_shardings(tree: Tree) -> Leaves:
    """Returns the sharding of each unreduced leaf, by name."""
    shardings = {name: _read_sharding(leaf) for name, leaf in trees.name_leaves(tree).items()}
    return {name: x for name, x in shardings.items() if x and x.spec.unreduced}


def make_plain(leaf: Any) -> Any:
    """Returns `leaf` as an ordinary array: summed if unreduced, and without the type `reduced`."""
    sharding = _read_sharding(leaf)
    if not (sharding and (sharding.spec.unreduced or sharding.spec.reduced)):
        return leaf
    return jax.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec(*_list_entries(sharding))))


def retype_for(params: Tree, results: Tree) -> Tree:
    """Gives the type `reduced` back to the new params, or to the updates that are added to them."""
    shardings = {name: _read_sharding(param) for name, param in trees.name_leaves(params).items()}
    reduced = {name: x for name, x in shardings.items() if x and x.spec.reduced}
    if not reduced:
        return results
    leaves = trees.name_leaves(results)
    return trees.replace_leaves(results, {n: jax.reshard(leaves[n], x) for n, x in reduced.items()})


def to_rows(tree: Tree, shardings: Leaves) -> Tree:
    """Turns the leaves named in `shardings` into arrays with a row for each device's term."""
    leaves = trees.name_leaves(tree)
    return trees.replace_leaves(
        tree, {n: _stack_terms(leaves[n], _find_unreduced_axes(x)) for n, x in shardings.items()}
    )


def from_rows(tree: Tree, shardings: Leaves) -> Tree:
    """Undoes `as_rows`."""

    def make_unreduced(rows: jax.Array, sharding: NamedSharding) -> jax.Array:
        spec = PartitionSpec(_find_unreduced_axes(sharding), *_list_entries(sharding))
        return _map_over_devices(lambda row: jnp.squeeze(row, 0), sharding, spec, sharding.spec)(
            rows
        )

    leaves = trees.name_leaves(tree)
    return trees.replace_leaves(
        tree, {name: make_unreduced(leaves[name], x) for name, x in shardings.items()}
    )


def stack_terms(leaf: Any, layout: Layout) -> Any:
    """Returns a row for each replica of `layout`, such that the rows add up to `leaf`."""
    if (sharding := _read_sharding(leaf)) and sharding.spec.unreduced == set(layout.axes):
        return _stack_terms(leaf, layout.axes)
    if not dtypes.is_inexact(leaf):
        return np.zeros((layout.replicas, *np.shape(leaf)), dtypes.get_dtype(leaf))
    leaf = jnp.asarray(make_plain(leaf))
    is_first = jnp.arange(layout.replicas).reshape(-1, *[1] * leaf.ndim) == 0
    return layout.place_rows(jnp.where(is_first, leaf[None], 0))


def _stack_terms(leaf: jax.Array, axes: Axes) -> jax.Array:
    """Returns the terms of an unreduced `leaf` as rows over `axes`, and moves no data."""
    sharding: Any = _read_sharding(leaf)
    spec = PartitionSpec(axes, *_list_entries(sharding))
    return _map_over_devices(lambda term: term[None], sharding, sharding.spec, spec)(leaf)


def _map_over_devices(fn: Any, sharding: NamedSharding, given: Any, returned: Any) -> Any:
    """Returns `fn` as run on each device's shard, from the spec `given` to the spec `returned`."""
    mesh = sharding.mesh
    names = set(mesh.explicit_axes)
    return jax.jit(
        jax.shard_map(
            fn, mesh=mesh, in_specs=given, out_specs=returned, axis_names=names, check_vma=False
        )
    )


def _read_sharding(leaf: Any) -> NamedSharding | None:
    """Returns the `NamedSharding` of an array of floats, and `None` for anything else."""
    if not (isinstance(leaf, jax.Array) and dtypes.is_inexact(leaf)):
        return None
    sharding = (jax.typeof(leaf) if is_traced(leaf) else leaf).sharding
    return sharding if isinstance(sharding, NamedSharding) else None


def _find_unreduced_axes(sharding: NamedSharding) -> Axes:
    return tuple(axis for axis in sharding.mesh.axis_names if axis in sharding.spec.unreduced)


def _list_entries(sharding: NamedSharding) -> tuple[Any, ...]:
    return tuple(sharding.spec.partitions)
