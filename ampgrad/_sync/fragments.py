"""What travels: the params that `mask` selects, divided into fragments of about equal size.

The division decides the shapes of the outer optimizer's state, so it is part of the file format.
"""

import collections
import itertools
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import dtypes, masks
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree

# How far, as a fraction of a fragment, a boundary may move to spare a leaf or fall between rows.
_SLACK = 0.1


def select_shared(mask: Any, params: Tree) -> Tree:
    """Returns `params`, with `None` for what is local or not trained. Leaves match by name."""
    shared = masks.select("mask", mask, params)
    return jax.tree.map(lambda param: param if dtypes.is_inexact(param) else None, shared)


class Piece(NamedTuple):
    """Every `stride`-th row of a range along one axis of a leaf, or with no axis, all of it."""

    axis: int | None = None
    start: int = 0
    stop: int = 0
    stride: int = 1

    def shift(self, lead: int) -> "Piece":
        """Returns the same piece of a leaf that has `lead` replica axes in front."""
        return self if self.axis is None else self._replace(axis=self.axis + lead)

    def cut(self, leaf: jax.Array) -> jax.Array:
        if self.axis is None:
            return leaf
        whole = _shard_along(leaf, self.axis, None)
        piece = lax.slice_in_dim(whole, self.start, self.stop, self.stride, self.axis)
        return _shard_along(piece, self.axis, _get_mesh_axes(leaf, self.axis))

    def paste(self, leaf: jax.Array, piece: jax.Array) -> jax.Array:
        if self.axis is None:
            return piece
        whole, piece = (_shard_along(x, self.axis, None) for x in (leaf, piece.astype(leaf.dtype)))
        if self.stride == 1:
            whole = lax.dynamic_update_slice_in_dim(whole, piece, self.start, self.axis)
        else:  # Unlike a scatter, this fuses into the pass that computes `piece`.
            gaps, rows = [(0, 0, 0)] * leaf.ndim, range(self.start, self.stop, self.stride)
            gaps[self.axis] = self.start, leaf.shape[self.axis] - rows[-1] - 1, self.stride - 1
            is_own = lax.broadcasted_iota(np.int32, leaf.shape, self.axis) % self.stride
            whole = jnp.where(is_own == self.start, lax.pad(piece, leaf.dtype.type(0), gaps), whole)
        return _shard_along(whole, self.axis, _get_mesh_axes(leaf, self.axis))


Fragment = dict[Name, Piece]
Shapes = dict[Name, tuple[int, ...]]


def cut(fragment: Fragment, leaves: Leaves) -> Leaves:
    """Returns the fragment's pieces of `leaves`."""
    return {name: piece.cut(leaves[name]) for name, piece in fragment.items() if name in leaves}


def paste(fragment: Fragment, leaves: Leaves, pieces: Leaves) -> Leaves:
    """Returns `leaves`, with `pieces` written over the fragment's pieces of them."""
    return leaves | {name: fragment[name].paste(leaves[name], x) for name, x in pieces.items()}


def divide(shapes: Shapes, count: int, is_strided: bool = False) -> list[Fragment]:
    """Divides leaves of these shapes into `count` fragments."""
    total = sum(map(math.prod, shapes.values()))
    if count > max(total, 1):
        raise ValueError(f"fragments={count} is more than the {total} shared values. Lower it.")
    if is_strided and count > 1:
        return _divide_strided(shapes, count)
    return _divide_contiguous(shapes, count, total)


def _divide_strided(shapes: Shapes, count: int) -> list[Fragment]:
    """Deals out the layers in turn, and the rows of any other leaf, such as stacked layers."""
    fragments: list[Fragment] = [{} for _ in range(count)]
    layers, dealt = _number_layers(list(shapes), count), 0
    for name, shape in sorted(shapes.items()):
        axis = next((axis for axis, rows in enumerate(shape) if rows >= count), None)
        if name in layers:
            fragments[layers[name] % count][name] = Piece()
        elif axis is None or not math.prod(shape):
            fragments[dealt % count][name] = Piece()
            dealt += 1
        else:
            for index, fragment in enumerate(fragments):
                fragment[name] = Piece(axis, index, shape[axis], count)
    return fragments


def _number_layers(names: list[Name], at_least: int) -> dict[Name, int]:
    """Returns the index of its layer for each name that lies in one.

    A layer is the first of a path's keys that has enough siblings which differ by a number.
    """

    def find_numbers(name: Name) -> list[tuple[Any, int]]:
        matches = ((depth, re.fullmatch(r"(\D*)(\d+)", key)) for depth, key in enumerate(name))
        return [((name[:depth], x[1]), int(x[2])) for depth, x in matches if x]

    siblings = collections.defaultdict(set)
    for family, number in itertools.chain.from_iterable(map(find_numbers, names)):
        siblings[family].add(number)
    return {
        name: sorted(siblings[family]).index(number)
        for name in names
        for family, number in reversed(find_numbers(name))
        if len(siblings[family]) >= at_least
    }


def _divide_contiguous(shapes: Shapes, count: int, total: int) -> list[Fragment]:
    """Lays the leaves end to end in the order of their names, and cuts `count - 1` times."""
    slack = _SLACK * total / count
    fragments: list[Fragment] = [{} for _ in range(count)]
    offset = 0
    for name, shape in sorted(shapes.items()):
        size = math.prod(shape)
        boundaries = [index * total / count - offset for index in range(1, count)]
        for index, piece in _cut_leaf(shape, boundaries, slack):
            fragments[index][name] = piece
        offset += size
    return fragments


def _cut_leaf(shape: tuple[int, ...], boundaries: list[float], slack: float) -> Any:
    """Cuts a leaf at the boundaries that fall in it.

    Returns each piece with its fragment's index.
    """
    size = math.prod(shape)
    if size <= 1 or not any(slack < boundary < size - slack for boundary in boundaries):
        return [(sum(boundary <= size / 2 for boundary in boundaries), Piece())]
    # The first axis, which stacked layers lie along, unless its rows are too coarse.
    fine = [
        axis
        for axis, rows in enumerate(shape)
        if _rounds_well(size / rows, boundaries, size, slack)
    ]
    axis = fine[0] if fine else shape.index(max(shape))
    rows = shape[axis]
    edges = [0, *(min(max(round(at * rows / size), 0), rows) for at in boundaries), rows]
    return [
        (index, Piece(axis, start, stop))
        for index, (start, stop) in enumerate(itertools.pairwise(edges))
        if start < stop
    ]


def _rounds_well(row: float, boundaries: list[float], size: int, slack: float) -> bool:
    return all(abs(math.remainder(at, row)) <= slack for at in boundaries if 0 < at < size)


def _get_mesh_axes(leaf: jax.Array, axis: int) -> Any:
    """Returns the Explicit mesh axes that `axis` is sharded over. Such an axis cannot be sliced."""
    spec = jax.typeof(leaf).sharding.spec
    return spec[axis] if axis < len(spec) else None


def _shard_along(leaf: jax.Array, axis: int, entry: Any) -> jax.Array:
    """Reshards one axis of `leaf` over the mesh axes in `entry`, if they divide its length."""
    if _get_mesh_axes(leaf, axis) == entry:
        return leaf
    sharding: Any = (jax.typeof(leaf) if is_traced(leaf) else leaf).sharding
    names = entry if isinstance(entry, tuple) else (entry,)
    if leaf.shape[axis] % math.prod(sharding.mesh.shape.get(name, 1) for name in names):
        return leaf
    spec = [entry if index == axis else _get_mesh_axes(leaf, index) for index in range(leaf.ndim)]
    return jax.reshard(leaf, jax.NamedSharding(sharding.mesh, jax.P(*spec)))
