"""Adding and removing the replica axis."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ampgrad._base import arguments, memory, names, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.models import Crossing
from ampgrad._base.trees import Leaves, Tree
from ampgrad._forms import shares
from ampgrad._replicas import keys, merging
from ampgrad._sharding import annotations, processes
from ampgrad._sharding.layout import Layout
from ampgrad._state import finding
from ampgrad._sync import local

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
        split_keys: Whether each replica gets its own stream from every PRNG key, typed or from
            `jax.random.PRNGKey`. Keys with which all replicas take one step are never split: those
            of an outer optimizer, and of a wrapped one without local SGD.

    Returns:
        A tree like `tree`, with each entry of the new axis on the devices of its replica.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp
        >>> mesh = jax.make_mesh((4,), ("replica",))
        >>> params = ampgrad.replicate({"w": jnp.ones(3)}, mesh, "replica")
        >>> params["w"].shape, ampgrad.unreplicate(params)["w"].shape
        ((4, 3), (3,))
    """
    layout = Layout.parse(mesh, axis_name)
    split_keys = arguments.parse_boolean("split_keys", split_keys)
    if processes.spans_all(mesh):
        processes.require_same("tree", tree, "Initialise it from the same seed on every process.")

    def replicate_all(packed: Tree) -> Tree:
        split, states = _make_shares(layout, trees.name_leaves(packed)), finding.find(packed)

        def copy_or_split(name: trees.Name, leaf: Any) -> Any:
            if not split_keys or keys.must_agree(name, states):
                return add_axis(layout, leaf, splits=False)
            if keys.may_be_raw(leaf) and not keys.is_key(name, leaf):
                raise TypeError(
                    f"{names.show(name)} may be keys from jax.random.PRNGKey, or data. To have "
                    "it split, pass it through jax.random.wrap_key_data. To have it copied, "
                    "replicate it with split_keys=False."
                )
            return add_axis(layout, leaf, splits=keys.is_key(name, leaf))

        def stack(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
            name = trees.to_name(path)
            new = split[name] if name in split else copy_or_split(name, leaf)
            return memory.store_like(leaf, new)

        return annotations.add_axis(jax.tree.map_with_path(stack, packed), layout.axes)

    return _call_packed(replicate_all, tree)


def add_axis(layout: Layout, leaf: Any, *, splits: bool) -> Any:
    """Returns a copy of `leaf` for each replica, or if it `splits`, a stream of that key."""
    within = layout.read_inner_spec(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        sharding = layout.make_sharding(layout.axes, *within)
        return jax.ShapeDtypeStruct((layout.replicas, *leaf.shape), leaf.dtype, sharding=sharding)
    return _compile_stack(layout, within, splits)(layout.place(memory.fetch_leaf(leaf), *within))


def _make_shares(layout: Layout, leaves: Leaves) -> Leaves:
    """Returns the stacked arrays that `shard_state` splits, and its record of them."""
    split, replicas = {}, layout.replicas
    for record in shares.find_records(leaves):
        if not set(record.axis_names) <= set(layout.axes):
            continue
        count = Layout(layout.mesh, tuple(record.axis_names)).replicas
        by_replica = layout.make_sharding(layout.axes)
        rows = jax.ShapeDtypeStruct((replicas, count), bool, sharding=by_replica)
        owners = shares.assign_shares(record, rows, count)
        marks = {record.flags: owners[:, None] == np.arange(count)}
        for name, axis in record.choose_axes(leaves, count).items():
            marks[record.marks[name]] = np.zeros((replicas, axis + 1), bool)
            leaf, within = leaves[name], layout.read_inner_spec(leaves[name])
            divide = _compile_divide(layout, within, axis, tuple(owners.tolist()))
            if isinstance(leaf, jax.ShapeDtypeStruct):
                shape = [size // count if i == axis else size for i, size in enumerate(leaf.shape)]
                sharding = layout.make_sharding(layout.axes, *within)
                split[name] = jax.ShapeDtypeStruct(
                    (replicas, *shape), leaf.dtype, sharding=sharding
                )
            else:
                split[name] = divide(layout.place(memory.fetch_leaf(leaf), *within))
        is_abstract = isinstance(leaves[record.flags], jax.ShapeDtypeStruct)
        split |= {
            name: rows.update(shape=mark.shape) if is_abstract else layout.place(mark, layout.axes)
            for name, mark in marks.items()
        }
    return split


@functools.lru_cache(maxsize=64)
def _compile_divide(
    layout: Layout, within: Any, axis: int, owners: Any
) -> Callable[..., jax.Array]:
    def divide(leaf: jax.Array) -> jax.Array:
        rows = shares.divide(leaf[None], axis, np.array(owners))
        return layout.place(rows, layout.axes, *within)

    return jax.jit(divide)


@functools.lru_cache(maxsize=64)
def _compile_stack(
    layout: Layout, within: tuple[Any, ...], splits: bool
) -> Callable[..., jax.Array]:
    """Returns a function that stacks copies, compiled so that a device holds only its own."""

    def stack(leaf: jax.Array) -> jax.Array:
        stacked = jnp.broadcast_to(leaf, (layout.replicas, *leaf.shape))
        if splits:
            stacked = keys.make_streams(stacked, jnp.arange(layout.replicas))
        elif jax.typeof(leaf).weak_type:
            stacked = stacked.astype(leaf.dtype)
        return layout.place(stacked, layout.axes, *within)

    return jax.jit(stack)


def unreplicate(tree: PyTree, *, mean: bool | None = None) -> PyTree:
    """Returns the mean of the replicas in `tree`, without the replica axis.

    Floating arrays are averaged in at least fp32 and keep their dtype, and values on which the
    replicas agree keep their bits. A 16-bit param beside its master becomes the rounded mean of the
    masters. FP8 statistics take the maximum, a loss scale the minimum, and integers and keys the
    first replica's value. The state of `shard_state=True` is joined, and `replicate` restores the
    sum of an open window. With several processes, all call it, and each gets the result.

    As in a sync, a replica whose params hold NaN or inf where others do not is left out of every
    leaf, unless none would be left. One whose loss, say, is not finite is left out only of that.

    If several entries of `tree` look like params, name the model's `"params"` or `"model"`.

    Args:
        tree: A replicated tree.
        mean: `False` takes the first replica instead. `True` also averages params that `mask`
            keeps local.

    Returns:
        A tree like `tree`, whose arrays have the shapes of one replica's.

    Raises:
        ValueError: `mean` is not given, and the optimizer's state in `tree` shows that params which
            differ are local, as experts are.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> print(ampgrad.unreplicate(jnp.array([1, 2, 3, jnp.nan])))
        2.0
    """
    takes_mean = mean is None or arguments.parse_boolean("mean", mean)

    def merge(packed: Tree) -> Tree:
        _require_common_axis(packed)
        packed = annotations.remove_leading_axis(packed)
        states, arrays, abstract = finding.find(packed), {}, {}
        for name, leaf in trees.name_leaves(packed).items():
            if isinstance(leaf, jax.ShapeDtypeStruct):
                abstract[name] = _drop_abstract_axis(leaf)
            elif hasattr(leaf, "shape"):
                arrays[name] = leaf
        unshared = local.find(arrays, packed) if mean is None else set()
        if (name := merging.find_differing_local(arrays, states, unshared)) is not None:
            raise ValueError(
                f"{names.show(name)} is kept local by `mask`, so the mean of its replicas would "
                "lose what each has learnt. Take such leaves from the replicated tree, and pass "
                "mean=True for the others."
            )
        return trees.replace_leaves(
            packed, abstract | merging.merge_leaves(arrays, states, mean=takes_mean)
        )

    return _call_packed(merge, shares.join(tree))


def _drop_abstract_axis(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    sharding = merging.choose_sharding(leaf) or leaf.sharding
    single = jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype, sharding=sharding)
    return memory.store_like(leaf, single)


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


def _call_packed(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Calls `fn` on `tree` with its NNX objects and static leaves packed away."""
    crossing = Crossing()  # Never opened, so NNX objects come back as copies.
    return crossing.unpack(fn(crossing.pack(tree)))
