"""Converts between the trees that users pass and the trees that stages work on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ampgrad._core import dtypes, trees
from ampgrad._core.arguments import is_traced
from ampgrad._core.trees import Tree


def concrete_params(params: Tree) -> Tree:
    """Zeros stand in for abstract params. Masters then adopt the real ones as an outside edit."""

    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
        return jnp.asarray(leaf) if dtypes.is_inexact(leaf) else leaf

    return jax.tree.map(concrete, params)


def placed_with(params: Tree, state: Tree) -> Tree:
    """Puts counters on the params' mesh, where the first step would otherwise move them."""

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
        lambda x: jax.device_put(x, replicated) if is_placed(x) and not x.committed else x, state
    )


def wide_gradients(grads: Tree, params: Tree) -> Tree:
    """Widens gradients to at least fp32, and marks those of integer leaves as absent."""

    def wide(path: jax.tree_util.KeyPath, grad: Any, param: Any = None) -> Any:
        if grad is None:
            return None
        if param is None:
            param = float(grad) if isinstance(grad, int) else grad
        if np.shape(grad) != np.shape(param):
            raise ValueError(
                f"grads{jax.tree_util.keystr(path)} has shape {np.shape(grad)}, but its param has "
                f"shape {np.shape(param)}. Pass the gradient of the same params."
            )
        dtype = dtypes.dtype_of(param)
        if dtype == jax.dtypes.float0:
            return trees.Untrained(np.shape(param), np.dtype(np.int32))
        if not dtypes.is_inexact(param):
            return trees.Untrained(np.shape(param), dtype)
        grad = dtypes.widened(jnp.asarray(grad))
        dtype = jnp.float32 if dtypes.is_narrow(param) else jnp.result_type(dtype)
        return grad.astype(jnp.promote_types(grad.dtype, dtype))

    return trees.map_with_params(wide, grads, params)


def complete_updates(updates: Tree, params: Tree) -> Tree:
    """Gives zeros to arrays without a gradient, which `optax.apply_updates` cannot skip."""

    def complete(_: Any, update: Any, param: Any = None) -> Any:
        if not trees.is_absent(update):
            return update
        if isinstance(param, jax.Array | np.ndarray):
            return None if dtypes.is_of(param, jax.dtypes.prng_key) else jnp.zeros_like(param)
        return None if update is None else jnp.zeros(update.shape, update.dtype)

    return trees.map_with_params(complete, updates, params)
