"""Adding and removing the replica axis."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ampgrad import _shares
from ampgrad._base import arguments, dtypes, memory, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.models import Crossing
from ampgrad._base.trees import Leaves, Tree
from ampgrad._replicas import merging
from ampgrad._sharding import annotations, processes
from ampgrad._sharding.layout import Layout
from ampgrad._state import LocalSGDState, all_states, outermost_states

PyTree = TypeVar("PyTree")


def replicate(tree: PyTree, mesh: Mesh, axis_name: AxisName, *, split_keys: bool = True) -> PyTree:
    """Returns a copy of `tree` in which every array has a leading axis with one entry per replica.

    Each array keeps its kind of memory and its sharding over the mesh's other axes, and Flax's
    sharding annotations gain the axis. Python ints and floats become arrays, except in Equinox
    modules; other leaves that are not arrays stay as they are. Replicate an NNX model and its
    optimizer together, as a tuple. The state of `shard_state=True` is split among the replicas.
    With several processes, all call it, with the same values.

    Args:
        tree: Arrays, `jax.ShapeDtypeStruct`s, NNX objects or Equinox modules.
        mesh: The device mesh.
        axis_name: The replica axis or axes of `mesh`.
        split_keys: Whether each replica gets its own stream from every typed PRNG key. Keys in
            the state of a wrapped optimizer without local SGD are never split: its replicas must
            take the same step.

    Returns:
        A tree like `tree`, with each entry of the new axis on the devices of its replica.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp
        >>> mesh = jax.make_mesh((4,), ("replica",))
        >>> params = ampgrad.replicate({"w": jnp.ones(3)}, mesh, "replica")
        >>> params["w"].shape, ampgrad.unreplicate(params)["w"].shape
        ((4, 3), (3,))
    """
    layout = Layout.checked(mesh, axis_name)
    split_keys = arguments.boolean("split_keys", split_keys)
    if processes.spans_all(mesh):
        processes.require_same("tree", tree, "Initialise it from the same seed on every process.")
    in_lockstep = {
        id(leaf)
        for state in outermost_states(tree)
        if not any(isinstance(inner, LocalSGDState) for inner in all_states(state))
        for leaf in jax.tree.leaves(state)
    }

    def replicated(leaf: Any) -> Any:
        within = layout.spec_within_replica(leaf)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            sharding = layout.sharding(layout.axes, *within)
            return jax.ShapeDtypeStruct(
                (layout.replicas, *leaf.shape), leaf.dtype, sharding=sharding
            )
        is_stream = dtypes.is_key(leaf) and id(leaf) not in in_lockstep
        stack = _stacker(layout, within, split_keys and is_stream)
        return stack(layout.placed(memory.on_device(leaf), *within))

    def all_replicated(packed: Tree) -> Tree:
        shares = _shares_of(layout, trees.by_name(packed))

        def stacked(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
            name = trees.leaf_name(path)
            return memory.stored_like(leaf, shares[name] if name in shares else replicated(leaf))

        return annotations.with_axis(jax.tree.map_with_path(stacked, packed), layout.axes)

    return _while_packed(all_replicated, tree)


def _shares_of(layout: Layout, leaves: Leaves) -> Leaves:
    """The stacked arrays that `shard_state` splits, and its record of them."""
    shares, replicas = {}, layout.replicas
    for record in _shares.records(leaves):
        if not set(record.axis_names) <= set(layout.axes):
            continue
        count = Layout(layout.mesh, tuple(record.axis_names)).replicas
        rows = jax.ShapeDtypeStruct((replicas, count), bool, sharding=layout.sharding(layout.axes))
        owners = _shares.own_shares(record, rows, count)
        marks = {record.flags: owners[:, None] == np.arange(count)}
        for name, axis in record.choose_axes(leaves, count).items():
            marks[record.marks[name]] = np.zeros((replicas, axis + 1), bool)
            leaf, within = leaves[name], layout.spec_within_replica(leaves[name])
            divide = _divider(layout, within, axis, tuple(owners.tolist()))
            if isinstance(leaf, jax.ShapeDtypeStruct):
                shape = [size // count if i == axis else size for i, size in enumerate(leaf.shape)]
                sharding = layout.sharding(layout.axes, *within)
                shares[name] = jax.ShapeDtypeStruct(
                    (replicas, *shape), leaf.dtype, sharding=sharding
                )
            else:
                shares[name] = divide(layout.placed(memory.on_device(leaf), *within))
        is_abstract = isinstance(leaves[record.flags], jax.ShapeDtypeStruct)
        shares |= {
            name: rows.update(shape=mark.shape) if is_abstract else layout.placed(mark, layout.axes)
            for name, mark in marks.items()
        }
    return shares


@functools.lru_cache(maxsize=64)
def _divider(layout: Layout, within: Any, axis: int, owners: Any) -> Callable[..., jax.Array]:
    def divide(leaf: jax.Array) -> jax.Array:
        shares = _shares.divided(leaf[None], axis, np.array(owners))
        return layout.placed(shares, layout.axes, *within)

    return jax.jit(divide)


@functools.lru_cache(maxsize=64)
def _stacker(layout: Layout, within: tuple[Any, ...], splits: bool) -> Callable[..., jax.Array]:
    """Compiled, so that no device ever holds more than its own replica."""

    def stack(leaf: jax.Array) -> jax.Array:
        if splits:
            fold_in = jnp.vectorize(jax.random.fold_in)
            stacked = jax.vmap(lambda index: fold_in(leaf, index))(jnp.arange(layout.replicas))
        else:
            stacked = jnp.broadcast_to(leaf, (layout.replicas, *leaf.shape))
            stacked = stacked.astype(leaf.dtype) if jax.typeof(leaf).weak_type else stacked
        return layout.placed(stacked, layout.axes, *within)

    return jax.jit(stack)


def unreplicate(tree: PyTree, *, mean: bool = False) -> PyTree:
    """Returns a copy of `tree` without the replica axis.

    It takes the first replica. Only an open window of data-parallel gradients keeps the mean share
    of all replicas, so that `replicate` restores its sum, and the state of `shard_state=True` is
    joined. With several processes, all call it, and each gets the result.

    Args:
        tree: A replicated tree.
        mean: Whether floating arrays are averaged, in at least fp32, and keep their dtype. As in
            a sync, a replica that holds NaN or inf where others do not is then left out of every
            leaf, unless none would be left. A 16-bit param beside its master becomes the rounded
            mean of the masters, FP8 statistics take the maximum, and a loss scale the minimum.

    Returns:
        A tree like `tree`, whose arrays have the shapes of one replica's.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> print(ampgrad.unreplicate(jnp.array([1, 2, 3, jnp.nan]), mean=True))
        2.0
    """
    mean, tree = arguments.boolean("mean", mean), _shares.joined(tree)

    def single(packed: Tree) -> Tree:
        _require_common_axis(packed)
        packed = annotations.without_leading_axis(packed)
        return merging.merged(packed, merging.Roles.of(tree), mean)

    return _while_packed(single, tree)


def _require_common_axis(tree: Tree) -> None:
    sizes = set()
    for path, leaf in jax.tree.leaves_with_path(tree):
        if hasattr(leaf, "shape"):
            sizes.add(leaf.shape[0] if leaf.shape else 0)
            if 0 in sizes or len(sizes) > 1:
                raise ValueError(
                    f"tree{jax.tree_util.keystr(path)} has shape {leaf.shape}, so the tree has no "
                    "common leading replica axis. Pass what replicate or per_replica returned."
                )


def _while_packed(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    crossing = Crossing()  # Never opened, so NNX objects come back as copies.
    return crossing.unpack(fn(crossing.pack(tree)))
