"""Cuts the arguments of one call into micro-batches."""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import dtypes, models, trees
from ampgrad._base.trees import Tree
from ampgrad._sharding import layout

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Pieces = dict[int, jax.Array]  # By the index of the leaf.

INDEX = -1  # Of one more piece, which numbers the micro-batches.


class Cut(NamedTuple):
    """The arguments of a call, cut into `parts` micro-batches."""

    parts: int
    pieces: Pieces  # With the micro-batches first.
    whole: Pieces  # The leaves as they were given.
    arguments: Callable[[Pieces], Arguments]  # From one entry of each piece.
    positions: set[int]  # Of the arguments that have a piece.
    rows: int  # The most micro-batches that the batch could be cut into.
    unnamed: dict[int, tuple[str, int]]  # The label and axis of pieces that share their entry.
    shared: list[Any]  # The leaves with None in `in_axes`.

    @property
    def first(self) -> Pieces:
        """The pieces of the first micro-batch."""
        return {index: lax.index_in_dim(x, 0, keepdims=False) for index, x in self.pieces.items()}


def check_in_axes(in_axes: Any) -> None:
    """Raises unless each entry of `in_axes` is an integer or `None`."""
    for axis in jax.tree.leaves(in_axes):
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise TypeError(
                f"in_axes={in_axes!r} holds {axis!r}. Pass the axis to cut, None for what is "
                "shared, or a tuple of those with one entry for each argument of the batch."
            )


def cut(args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any, count: int, first: int) -> Cut:
    """Cuts the arrays among the arguments into `count` parts, along their `in_axes`.

    `args` start at position `first` of the user's call. What is not an array is shared.
    """
    is_per_argument = isinstance(in_axes, tuple | list)
    if is_per_argument and len(in_axes) != len(args):
        raise ValueError(
            f"in_axes={in_axes!r} has {len(in_axes)} entries, but the batch has {len(args)} "
            f"positional arguments, from args[{first}] on. Give one entry for each."
        )
    given = [*args, *kwargs.values()]
    labels = [*(f"args[{first + index}]" for index in range(len(args))), *kwargs]
    specs = [*in_axes, *[0] * len(kwargs)] if is_per_argument else [in_axes] * len(given)

    entries, structure = jax.tree.flatten_with_path(given, is_leaf=models.is_nnx_object)
    pieces, positions, rows, shared = {}, set(), 0, []
    alike: dict[Any, dict[int, tuple[str, int]]] = collections.defaultdict(dict)
    for index, ((path, leaf), (place, axis)) in enumerate(
        zip(entries, _assign_axes(specs, given), strict=True)
    ):
        if axis is None:
            shared += jax.tree.leaves(leaf)
        elif isinstance(leaf, jax.Array | np.ndarray):
            label = labels[path[0].idx] + jax.tree_util.keystr(path[1:])
            pieces[index] = _cut_leaf(label, leaf, axis, count)
            if leaf.ndim and not jax.export.is_symbolic_dim(leaf.shape[axis]):
                rows = math.gcd(
                    rows, leaf.shape[axis] // layout.count_explicit_shards(leaf, axis % leaf.ndim)
                )
            if not dtypes.is_key(leaf):
                is_named = not isinstance(in_axes, int | np.integer) and path[0].idx < len(args)
                alike[place if is_named else None][index] = label, axis % leaf.ndim
            positions.add(first + path[0].idx)
    if not pieces:
        raise ValueError(
            f"There is nothing to cut: no array from args[{first}] on has an axis "
            "in in_axes. Pass the batch as an argument, rather than closing over it."
        )

    whole = {index: entries[index][1] for index in pieces}
    groups = _group_by_entry(alike)
    for group in groups if count > 1 else ():
        _require_one_length({label: whole[i].shape[axis] for i, (label, axis) in group.items()})

    def build_arguments(own: Pieces) -> Arguments:
        values = structure.unflatten(own.get(i, leaf) for i, (_, leaf) in enumerate(entries))
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    pieces[INDEX] = jnp.arange(count)
    unnamed = {index: x for group in groups for index, x in group.items()}
    return Cut(count, pieces, whole, build_arguments, positions, rows or count, unnamed, shared)


def _group_by_entry(alike: dict[Any, dict[int, Any]]) -> list[dict[int, Any]]:
    """Returns the groups of several leaves that share one entry of `in_axes`.

    Keywords, which `alike` has under `None`, join the first entry.
    """
    keywords, groups = alike.pop(None, {}), [*alike.values()] or [{}]
    return [group for group in (groups[0] | keywords, *groups[1:]) if len(group) > 1]


def _require_one_length(lengths: dict[str, int]) -> None:
    """Raises unless the arrays with these labels have the same number of rows."""
    (label, length), *others = lengths.items()
    for other, other_length in others:
        if other_length != length:
            raise ValueError(
                f"{label} has {length} rows and {other} has {other_length}, so they are not one "
                "batch. Pass them by position, and give each an entry in in_axes: None for what "
                "all parts of the batch share, such as a table, or the axis to cut."
            )


def _assign_axes(specs: list[Any], given: list[Tree]) -> list[tuple[int, int | None]]:
    """Returns for each leaf the number of its entry in `specs`, and that entry's axis.

    As for `jax.vmap`, an entry may cover a subtree.
    """
    entries, structure = jax.tree.flatten(specs, is_leaf=trees.is_none)
    try:
        subtrees = structure.flatten_up_to(given)
    except ValueError as error:
        raise ValueError(f"in_axes is not a prefix of the batch's arguments. {error}") from None
    return [
        (place, axis)
        for place, (axis, subtree) in enumerate(zip(entries, subtrees, strict=True))
        for _ in jax.tree.leaves(subtree, is_leaf=models.is_nnx_object)
    ]


def _cut_leaf(label: str, leaf: Any, axis: int, count: int) -> jax.Array:
    """Returns `leaf` as a stack of `count` equal pieces along `axis`. A single key is split."""
    if dtypes.is_key(leaf) and leaf.ndim == 0:
        return jax.random.split(leaf, count)
    if leaf.shape == (2,) and leaf.dtype == jnp.uint32 and count > 1:
        raise TypeError(
            f"{label} looks like a key from jax.random.PRNGKey, which would be cut like data. Make "
            "it with jax.random.key, to have it split. If it is data, cast it to int32."
        )
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(
            f"{label} has shape {leaf.shape}, so it has no axis {axis} to cut. "
            "If all parts of the batch share it, give it None in in_axes."
        )
    axis %= leaf.ndim
    shards = layout.count_explicit_shards(leaf, axis)
    if leaf.shape[axis] % (count * shards):
        over = f", each sharded over {shards} devices" if shards > 1 else ""
        raise ValueError(
            f"{label} has shape {leaf.shape}, and axis {axis} cannot be cut into {count} equal "
            f"parts{over}. Pad or trim it to a multiple of {count * shards}, or if all of "
            "them share it, give it None in in_axes."
        )
    return jnp.moveaxis(layout.cut_across_shards(jnp.asarray(leaf), axis, count), axis, 0)
