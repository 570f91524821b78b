"""Dealing a batch out to the replicas."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from ampgrad._base import arguments, dtypes, memory, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.trees import Name, Tree
from ampgrad._replicas import arrays, keys
from ampgrad._sharding import processes
from ampgrad._sharding.layout import Layout

_compared: set[Any] = set()  # Kinds of batch that were found equal on all processes.


def split_batch(
    batch: optax.ArrayTree, mesh: Mesh, axis_name: AxisName, *, per_process: bool = False
) -> optax.ArrayTree:
    """Reshapes each array from `[B, ...]` to `[R, B/R, ...]`, with one slice on each replica.

    Args:
        batch: Arrays with equally many rows. One PRNG key among them is split into a stream for
            each replica.
        mesh: The device mesh.
        axis_name: The replica axis or axes of `mesh`.
        per_process: Whether each process passes only the rows for its own replicas, equally many
            for each replica. Otherwise all pass the same whole batch, which is checked for the
            first of each shape. Rows never travel between processes.

    Returns:
        A tree like `batch`, to pass to a function from `per_replica`.

    Examples:
        >>> import ampgrad, jax, numpy as np
        >>> mesh = jax.make_mesh((4,), ("replica",))
        >>> ampgrad.split_batch(np.zeros((32, 5)), mesh, "replica").shape
        (4, 8, 5)
    """
    layout = Layout.parse(mesh, axis_name)
    per_process = arguments.parse_boolean("per_process", per_process) and mesh.is_multi_process
    replicas = _count_own_replicas(layout) if per_process else layout.replicas
    if not per_process and processes.spans_all(mesh):
        _require_whole_batch(layout, batch)

    streams = _find_single_keys(batch)
    _require_one_length(batch, streams)

    def split(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        if trees.to_name(path) in streams:
            return arrays.add_axis(layout, leaf, splits=True)
        name, shape = f"batch{jax.tree_util.keystr(path)}", np.shape(leaf)
        if not shape or shape[0] % replicas:
            raise ValueError(
                f"{name} has shape {shape}, which cannot be split over {replicas} replicas. Pad "
                f"or trim its rows to a multiple of {replicas}."
            )
        shape = (shape[0] // replicas, *shape[1:])
        if not per_process:
            return _split_whole(layout, memory.fetch_leaf(leaf), shape)
        if not processes.is_local(leaf):
            raise ValueError(
                f"{name} is traced or already spans the processes. Pass per_process=False, or "
                "this process's rows, outside jit."
            )
        return jax.make_array_from_process_local_data(
            layout.make_sharding(layout.axes),
            np.asarray(leaf).reshape(replicas, *shape),
            (layout.replicas, *shape),
        )

    return jax.tree.map(memory.store_like, batch, jax.tree.map_with_path(split, batch))


def _find_single_keys(batch: Tree) -> set[Name]:
    """Returns the names of the leaves that are one PRNG key.

    A raw key may have the size of a tiny batch, and then only its name tells.
    """
    leaves = trees.name_leaves(batch)
    raw = {name for name, x in leaves.items() if keys.may_be_raw(x) and x.ndim == 1}
    sizes = {np.shape(x)[:1] for name, x in leaves.items() if name not in raw}
    typed = {name for name, x in leaves.items() if dtypes.is_key(x) and x.ndim == 0}
    return typed | {name for name in raw if leaves[name].shape not in sizes or keys.is_named(name)}


def _require_one_length(batch: Tree, streams: set[Name]) -> None:
    """Refuses arrays that differ in their number of rows.

    A table of class weights looks like a second, shorter batch, so neither can be assumed.
    """
    lengths = {
        np.shape(leaf)[0]: f"batch{jax.tree_util.keystr(path)} has {np.shape(leaf)[0]} rows"
        for path, leaf in jax.tree.leaves_with_path(batch)
        if np.ndim(leaf) and trees.to_name(path) not in streams
    }
    if len(lengths) > 1:
        raise ValueError(
            f"{', and '.join(lengths.values())}, so they are not one batch. Pass what all "
            "replicas need whole through ampgrad.replicate, and split a second batch by itself."
        )


def _split_whole(layout: Layout, leaf: Any, shape: tuple[int, ...]) -> jax.Array:
    within = layout.read_inner_spec(leaf)[1:]
    if isinstance(leaf, jax.Array):
        leaf = layout.place(leaf, layout.axes, *within)
    return layout.place(leaf.reshape(layout.replicas, *shape), layout.axes, None, *within)


def _count_own_replicas(layout: Layout) -> int:
    slices = layout.make_sharding(layout.axes).addressable_devices_indices_map((layout.replicas,))
    return len({index[0].start for index in slices.values() if index})


def _require_whole_batch(layout: Layout, batch: Tree) -> None:
    """Checks that all processes passed the same batch, for the first one of each shape.

    A round trip on every step would undo what local SGD saves.
    """
    local = [leaf for leaf in jax.tree.leaves(batch) if processes.is_local(leaf)]
    kind = layout, tuple(map(np.shape, local))
    if local and kind not in _compared:
        processes.require_same(
            "batch",
            batch,
            "Pass the same whole batch on each, or each one's own rows with per_process=True.",
        )
        _compared.add(kind)
