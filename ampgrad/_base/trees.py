"""Trees, and their leaves by name."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from optax import MaskedNode

from ampgrad._base import axes, dtypes, memory

Tree = Any
Name = tuple[str, ...]
Leaves = dict[Name, Any]


def is_none(node: Any) -> bool:
    return node is None


def zero_unless(condition: Any, tree: Tree) -> Tree:
    """Returns `tree` if `condition` holds, and otherwise zeros.

    It selects rather than multiplies, since 0 * inf is NaN. The zero is negative because only `x +
    -0.0` is `x` for every float. The compiler knows that, and on the CPU drops the whole of
    `apply_updates` from a step that is not applied.
    """
    if condition is True:
        return tree
    return jax.tree.map(
        lambda x: jnp.where(condition, x, complex(-0.0, -0.0) if jnp.iscomplexobj(x) else -0.0),
        tree,
    )


def cast_like(new: Tree, old: Tree) -> Tree:
    """Gives `new` the dtypes, placement and varying axes of `old`, whose leaves fill any `None`."""

    def cast_leaf(new: Any, old: Any) -> Any:
        if new is None:
            return old
        if dtypes.get_dtype(old) is None:
            return new
        have, want = jax.typeof(new), jax.typeof(old)
        if have.dtype != want.dtype or have.weak_type:
            new = lax.convert_element_type(new, want.dtype)
        return memory.store_like(old, axes.vary(shard_like(new, old), want.mat.varying))

    return jax.tree.map(cast_leaf, new, old, is_leaf=is_none)


def shard_like(new: Any, old: Any) -> Any:
    """Moves `new` to where `old` lies on the Explicit axes of a mesh, if they have one shape."""
    have, want = jax.typeof(new), jax.typeof(old)
    if have.sharding.spec == want.sharding.spec or have.shape != want.shape:
        return new
    mesh = have.sharding.mesh if want.sharding.mesh.empty else want.sharding.mesh
    return jax.reshard(new, jax.NamedSharding(mesh, want.sharding.spec))


def clone_keys(tree: Tree) -> Tree:
    """Returns `tree` with a clone of each random key.

    A step that is discarded returns its old keys, which `jax.debug_key_reuse` must allow.
    """
    if not any(map(dtypes.is_key, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: jax.random.clone(x) if dtypes.is_key(x) else x, tree)


def to_stored_name(path: jax.tree_util.KeyPath) -> Name:
    """Returns a leaf's path as a checkpoint stores it."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def to_name(path: jax.tree_util.KeyPath) -> Name:
    """Returns a leaf's path, the same whether or not Flax has boxed the leaf in a variable."""
    is_boxed = bool(path) and path[-1] == jax.tree_util.GetAttrKey("value")
    return to_stored_name(path[:-1] if is_boxed else path)


def name_leaves(tree: Tree) -> Leaves:
    """Returns the leaves of `tree` in a flat dict, by their names."""
    return {to_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def list_places(tree: Tree) -> set[Name]:
    """Returns the names of the leaves, and of those that `None` or an Optax mask has taken away."""
    entries = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None or type(x) is MaskedNode)
    return {to_name(path) for path, _ in entries}


def replace_leaves(tree: Tree, leaves: Leaves) -> Tree:
    """Returns `tree` with `leaves` in the places of those that have their names."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(to_name(path), leaf), tree)


def fill_from(whole: Tree, part: Tree) -> Tree:
    """Returns `part`, with what `whole` has wherever it is `None`."""
    return jax.tree.map(lambda x, other: other if x is None else x, part, whole, is_leaf=is_none)


def arrange_like(tree: Tree, leaves: Leaves) -> Tree:
    """Returns `leaves` in the structure of `tree`, with `None` everywhere else."""
    return jax.tree.map_with_path(lambda path, _: leaves.get(to_name(path)), tree)


def require_all(kept: Leaves, params: Leaves, what: str) -> None:
    """Requires a param for each leaf of the state `kept`, which the error calls `what`."""
    if unused := sorted(kept.keys() - params.keys()):
        raise ValueError(
            f"params has no leaf {'/'.join(unused[0])!r}, which has {what}. Pass the tree that the "
            "optimizer was initialised on."
        )


def widen_with(join: Callable[..., Any], params: Tree, kept: Leaves, what: str) -> Tree:
    """Returns `params` in at least fp32, with `join(path, entry, param)` where `kept` has one.

    It matches entries by name, because under `optax.partition` each state holds only some leaves.
    """
    require_all(kept, name_leaves(params), what)

    def widen_leaf(path: jax.tree_util.KeyPath, param: Any) -> Any:
        entry = kept.get(to_name(path))
        return dtypes.widen(param) if entry is None else join(path, entry, param)

    return jax.tree.map_with_path(widen_leaf, params)
