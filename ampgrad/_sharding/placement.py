"""Shards a fresh state as its first step would leave it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ampgrad._base import dtypes, models, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Tree
from ampgrad._sharding import annotations, processes, ties


def place_state(params: Tree, state: Tree) -> Tree:
    """Returns a fresh `state`, with the annotations, shardings and mesh that suit `params`."""
    models.allow_empty_variables(state)
    return _move_to_mesh(params, tie_state(params, _clear_unfit_annotations(state)))


def _clear_unfit_annotations(state: Tree) -> Tree:
    """Clears the annotations that do not fit their arrays, in the wrappers' own fields.

    An inner optimizer's must stay, since it maps over its state and the params at once.
    """
    fields = set(getattr(state, "_fields", ()))
    if "block_scales" in fields:
        return state._replace(block_scales=annotations.clear_unfit(state.block_scales))
    if not {"options", "inner_state"} <= fields:
        return state
    own = annotations.clear_unfit(state._replace(inner_state=None))
    return own._replace(inner_state=_clear_unfit_annotations(state.inner_state))


def tie_to_param(param: Any, leaf: jax.Array) -> jax.Array:
    """Returns `leaf`, made to depend on `param` where only that carries a sharding over.

    Under `jit` on an Auto mesh, `zeros_like(param)` knows nothing of `param`, and would be whole on
    every device, as it would on an Explicit mesh that is not set.
    """
    if not (is_traced(param) and dtypes.is_inexact(param) and dtypes.is_inexact(leaf)):
        return leaf
    sharding = jax.typeof(param).sharding
    if not (sharding.mesh.auto_axes or any(sharding.spec)):
        return leaf
    return ties.tie(leaf, param)


def tie_state(params: Tree, state: Tree) -> Tree:
    """Applies `tie_to_param` to each leaf of `state` that has the shape of its param."""
    by_name = trees.name_leaves(params)
    owned = {name: by_name[param] for name, param in find_owners(state, by_name).items()}

    def tie_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        param = owned.get(trees.to_name(path))
        same_shape = getattr(param, "shape", None) == getattr(leaf, "shape", ())
        return tie_to_param(param, leaf) if same_shape else leaf

    return jax.tree.map_with_path(tie_leaf, state)


def shard_like_state(grads: Leaves, params: Leaves, state: Tree) -> Leaves:
    """On an Explicit mesh, splits each gradient as its state is, so that the work is split too."""
    if not any(jax.typeof(grad).sharding.mesh.explicit_axes for grad in grads.values()):
        return grads
    homes = find_homes(grads, params, state)
    return grads | {name: trees.shard_like(grads[name], x) for name, x in homes.items()}


def find_homes(leaves: Leaves, params: Leaves, state: Tree) -> Leaves:
    """Returns an array of state for each of `leaves` whose param has one of that shape."""
    arrays = trees.name_leaves(state)
    owned = [(param, arrays[name]) for name, param in find_owners(state, params).items()]
    return {n: x for n, x in owned if n in leaves and jnp.shape(x) == jnp.shape(leaves[n])}


def _move_to_mesh(params: Tree, state: Tree) -> Tree:
    """Replicates the leaves of `state` that have no place yet on the mesh of `params`.

    Counters start on the default device, from where the first step would move them.
    """

    def is_placed(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and not is_traced(leaf)

    meshes = {
        leaf.sharding.mesh
        for leaf in jax.tree.leaves(params)
        if is_placed(leaf) and isinstance(leaf.sharding, NamedSharding)
    }
    if len(meshes) != 1:
        return state
    replicated = NamedSharding(meshes.pop(), PartitionSpec())
    return jax.tree.map(
        lambda x: processes.place(x, replicated) if is_placed(x) and not x.committed else x, state
    )
