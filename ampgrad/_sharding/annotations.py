"""The names of mesh axes that Flax keeps in a box around a param.

State that is made by mapping over the params inherits their boxes, whatever its own shape. An
empty annotation fits any shape, so it gains no axis.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ampgrad._base import trees
from ampgrad._base.axes import Axes
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Name, Tree
from ampgrad._sharding.layout import read_spec

Names = tuple[Any, ...]  # For each axis: `None`, a name, or a tuple of names.

_NNX_KEYS = "out_sharding", "optimizer_sharding"


def add_axis(tree: Tree, axes: Axes) -> Tree:
    """Puts `axes` first in each annotation, for arrays that have gained a leading axis over them.

    Those mesh axes are dropped from all other entries.
    """

    def prepend(names: Names, box: Any) -> Names:
        def drop_axes(entry: Any) -> Any:
            on_mesh = _as_tuple(_read_logical_rules(box).get(entry, entry))
            others = tuple(name for name in on_mesh if name not in axes)
            return entry if others == on_mesh else _make_entry(others)

        return (_make_entry(axes), *map(drop_axes, names))

    return _map_annotations(prepend, tree)


def remove_axis(tree: Tree, axes: Axes) -> Tree:
    """Undoes `add_axis`, in the annotations that show it."""
    return _drop_first(tree, {_make_entry(axes)})


def has_axis(tree: Tree, axes: Axes) -> bool:
    """Whether any annotation starts with `axes`."""
    return any(names[0] == _make_entry(axes) for names, _ in _list_annotations(tree))


def remove_leading_axis(tree: Tree) -> Tree:
    """Does `remove_axis` for whichever axes lead. Arrays that were stacked by hand name none."""
    pairs = [
        (names, read_spec(x))
        for names, box in _list_annotations(tree)
        for x in jax.tree.leaves(box)
    ]
    placed = {names[0] for names, spec in pairs if names[0] and spec[:1] == names[:1]}
    fitting = {names for names, spec in pairs if len(names) == len(spec)}
    # A factored moment has its param's names and an axis less, so it only seems to name them all.
    fitting -= {names for names, spec in pairs if len(names) < len(spec)}
    return _drop_first(tree, placed | {names[0] for names in fitting})


def clear_unfit(tree: Tree) -> Tree:
    """Empties the annotations of scalars, and of NNX variables that hold no array.

    NNX would otherwise give them a spec that does not fit.
    """

    def clear(names: Names, box: Any) -> Names:
        ranks = [*map(jnp.ndim, jax.tree.leaves(box))]
        return () if 0 in ranks or not (ranks or _is_linen_box(box)) else names

    return _map_annotations(clear, tree)


def fit_box(box: Any, mesh: Any, uneven: frozenset[int]) -> Any:
    """Returns `box` without the names of the axes that do not divide among their shards.

    Where the shards are not known, those are the `uneven` axes, counted from the end.
    """

    def keep_fitting(names: Names, box: Any) -> Names:
        shapes = [*map(jnp.shape, jax.tree.leaves(box))]
        if not shapes or len(shape := shapes[0]) < len(names):
            return names

        def fits(axis: int, entry: Any) -> bool:
            shards = _count_shards(entry, box, mesh)
            return shape[axis] % shards == 0 if shards else axis - len(shape) not in uneven

        return tuple(entry if fits(axis, entry) else None for axis, entry in enumerate(names))

    return _map_annotations(keep_fitting, box)


def flatten_state(state: Tree, params: Tree, key: Callable[[Name], str]) -> Any:
    """Returns the arrays of `state` in one mapping, by the `key` of their names.

    Each is annotated like its param, if it has that param's rank.
    """
    boxes, whole = _find_boxes(params), trees.name_leaves(params)
    owned, flat, uneven = find_owners(state, whole), {}, {}
    for name, leaf in trees.name_leaves(state).items():
        owner, own = owned.get(name), key(name)
        flat[own], uneven[own] = leaf, frozenset()
        if owner in boxes and jnp.ndim(leaf) == whole[owner].ndim:
            flat[own] = open_box(boxes[owner])[1].unflatten([leaf])
            sizes = enumerate(zip(leaf.shape, whole[owner].shape, strict=True), -leaf.ndim)
            # A half or a quarter of an axis nearly always divides as the axis does.
            uneven[own] = frozenset(i for i, (x, n) in sizes if x != n and (x % 2 or n % (x or 1)))
    if not any(map(_is_box, flat.values())):
        return flat
    from ampgrad._sharding.hidden_boxes import HiddenBoxes  # It imports Flax.

    return HiddenBoxes.from_boxes(flat, tuple(uneven[own] for own in sorted(flat)))


def open_box(box: Any) -> tuple[Any, Any]:
    """Returns what is in a box, which may be no array, and the tree structure around it."""
    (content,), structure = jax.tree.flatten(box, is_leaf=lambda node: not _is_box(node))
    return content, structure


def unwrap_variables(tree: Tree) -> Tree:
    """Replaces each NNX variable with its one leaf, or `None`: a prefix of any variable."""

    def unwrap(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), None) if _is_variable(node) else node

    return jax.tree.map(unwrap, tree, is_leaf=_is_variable)


def apply_annotations(params: Tree) -> Tree:
    """Gives abstract params that lack a sharding the one that they name on the mesh that is set."""
    mesh = jax.sharding.get_abstract_mesh()
    leaves, placed = trees.name_leaves(params), {}
    for name, box in _find_boxes(params).items():
        leaf: Any = leaves.get(name)
        names, _ = _list_annotations(box)[0]
        is_bare = isinstance(leaf, jax.ShapeDtypeStruct) and not any(read_spec(leaf))
        if is_bare and not mesh.empty and all(_count_shards(entry, box, mesh) for entry in names):
            spec = PartitionSpec(*(_make_entry(_resolve_axes(entry, box)) for entry in names))
            placed[name] = leaf.update(sharding=NamedSharding(mesh, spec))
    return trees.replace_leaves(params, placed)


def _find_boxes(params: Tree) -> dict[Name, Any]:
    """Returns the boxes that have an annotation, by name."""
    entries = jax.tree.leaves_with_path(params, is_leaf=_is_box)
    return {trees.to_stored_name(path): box for path, box in entries if _list_annotations(box)}


def _resolve_axes(entry: Any, box: Any) -> tuple[Any, ...]:
    """Returns the mesh axes that one entry of an annotation names, after the logical rules."""
    names = _as_tuple(_read_logical_rules(box).get(entry, entry))
    return tuple(name for name in names if name is not None)


def _count_shards(entry: Any, box: Any, mesh: Any) -> int:
    """Returns into how many shards an entry divides its axis, or 0 if no mesh shows that."""
    own = box.mesh if _is_linen_box(box) else box.get_metadata("mesh", None)
    sizes = (mesh or own or jax.sharding.get_abstract_mesh()).shape
    return math.prod(sizes.get(name, 0) for name in _resolve_axes(entry, box))


def _drop_first(tree: Tree, entries: set[Any]) -> Tree:
    """Drops the first entry of each annotation that starts with one of `entries`."""
    return _map_annotations(lambda names, _: names[1:] if names[0] in entries else names, tree)


def _list_annotations(tree: Tree) -> list[tuple[Names, Any]]:
    """Returns each annotation in `tree` that is not empty, with its box."""
    found = []
    _map_annotations(lambda names, box: found.append((names, box)) or names, tree)
    return found


def _map_annotations(rename: Callable[[Names, Any], Names], tree: Tree) -> Tree:
    """Returns a copy of `tree` with `rename(names, box)` for each annotation that is not empty."""

    def rename_node(node: Any) -> Any:
        if _has_hidden_boxes(node):
            return node.replace_boxes(_map_annotations(rename, node.show_boxes()))
        if _is_linen_box(node):
            return node.replace(names=_rename_spec(node.names, node, rename))
        if not (_is_box(node) and (keys := list(filter(node.has_metadata, _NNX_KEYS)))):
            return node
        copy = jax.tree.map(lambda leaf: leaf, node)
        for key in keys:
            copy.set_metadata(key, _rename_spec(node.get_metadata(key), node, rename))
        return copy

    return jax.tree.map(
        rename_node, tree, is_leaf=lambda node: _is_box(node) or _has_hidden_boxes(node)
    )


def _rename_spec(spec: Any, box: Any, rename: Callable[[Names, Any], Names]) -> Any:
    """Applies `rename` to a tuple, a spec or a sharding, and returns the same kind."""
    if isinstance(spec, NamedSharding):
        return spec.update(spec=_rename_spec(spec.spec, box, rename))
    if not (isinstance(spec, tuple | PartitionSpec) and len(spec)):
        return spec
    names = rename(tuple(spec), box)
    return PartitionSpec(*names) if isinstance(spec, PartitionSpec) else names


def _read_logical_rules(box: Any) -> dict[Any, Any]:
    """Returns the rules from logical names to mesh axes that apply to an NNX box.

    Linen's do not matter, since Linen itself drops a mesh axis that two names ask for.
    """
    if _is_linen_box(box):
        return {}
    own = box.get_metadata("sharding_rules", None) or ()
    return dict((*sys.modules["flax.core.spmd"].get_logical_axis_rules(), *own))


def _as_tuple(entry: Any) -> tuple[Any, ...]:
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _make_entry(axes: tuple[Any, ...]) -> Any:
    """Returns the entry of a spec for these mesh axes."""
    return axes[0] if len(axes) == 1 else axes or None


def _is_instance(module: str, kind: str, node: Any) -> bool:
    """Whether `node` is a `module.kind`. It imports nothing: whoever has one has the module."""
    return isinstance(node, getattr(sys.modules.get(module), kind, ()))


_is_linen_box = functools.partial(_is_instance, "flax.core.meta", "Partitioned")
_is_variable = functools.partial(_is_instance, "flax.nnx", "Variable")


def _has_hidden_boxes(node: Any) -> bool:
    """Whether `node` is a `HiddenBoxes`. In an `nnx.Optimizer` its variables show the boxes."""
    is_hiding = _is_instance("ampgrad._sharding.hidden_boxes", "HiddenBoxes", node)
    return is_hiding and not any(map(_is_variable, node.values()))


def _is_box(node: Any) -> bool:
    return _is_linen_box(node) or _is_variable(node)
