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
from ampgrad._base.owners import owners
from ampgrad._base.trees import Name, Tree
from ampgrad._sharding.layout import spec_of

Names = tuple[Any, ...]  # For each axis: `None`, a name, or a tuple of names.

_NNX_KEYS = "out_sharding", "optimizer_sharding"


def with_axis(tree: Tree, axes: Axes) -> Tree:
    """For arrays that have gained a leading axis over `axes`, which then split no other."""

    def shifted(names: Names, box: Any) -> Names:
        def kept(entry: Any) -> Any:
            on_mesh = _as_tuple(_logical_rules(box).get(entry, entry))
            others = tuple(name for name in on_mesh if name not in axes)
            return entry if others == on_mesh else _entry(others)

        return (_entry(axes), *map(kept, names))

    return _renamed(shifted, tree)


def without_axis(tree: Tree, axes: Axes) -> Tree:
    """Undoes `with_axis`, in the annotations that show it."""
    return _without_first(tree, {_entry(axes)})


def has_axis(tree: Tree, axes: Axes) -> bool:
    return any(names[0] == _entry(axes) for names, _ in _annotations(tree))


def without_leading_axis(tree: Tree) -> Tree:
    """`without_axis`, for whichever axes it is. Arrays that were stacked by hand name none."""
    pairs = [(names, spec_of(x)) for names, box in _annotations(tree) for x in jax.tree.leaves(box)]
    placed = {names[0] for names, spec in pairs if names[0] and spec[:1] == names[:1]}
    fitting = {names for names, spec in pairs if len(names) == len(spec)}
    # A factored moment has its param's names and an axis less, so it only seems to name them all.
    fitting -= {names for names, spec in pairs if len(names) < len(spec)}
    return _without_first(tree, placed | {names[0] for names in fitting})


def cleared_where_unfit(tree: Tree) -> Tree:
    """On scalars, and on NNX variables that hold no array, where NNX would put a spec."""

    def cleared(names: Names, box: Any) -> Names:
        ranks = [*map(jnp.ndim, jax.tree.leaves(box))]
        return () if 0 in ranks or not (ranks or _is_linen_box(box)) else names

    return _renamed(cleared, tree)


def fitted(box: Any, mesh: Any, uneven: frozenset[int]) -> Any:
    """Without the names of the axes that do not divide among their shards.

    Where the shards are not known, those are the `uneven` axes, counted from the end.
    """

    def kept(names: Names, box: Any) -> Names:
        shapes = [*map(jnp.shape, jax.tree.leaves(box))]
        if not shapes or len(shape := shapes[0]) < len(names):
            return names

        def fits(axis: int, entry: Any) -> bool:
            shards = _shards(entry, box, mesh)
            return shape[axis] % shards == 0 if shards else axis - len(shape) not in uneven

        return tuple(entry if fits(axis, entry) else None for axis, entry in enumerate(names))

    return _renamed(kept, box)


def flattened(state: Tree, params: Tree, key: Callable[[Name], str]) -> Any:
    """The arrays of `state` in one mapping, each annotated like its param, if it has its rank."""
    boxes, whole = _annotated_boxes(params), trees.by_name(params)
    owned, flat, uneven = owners(state, whole), {}, {}
    for name, leaf in trees.by_name(state).items():
        owner, own = owned.get(name), key(name)
        flat[own], uneven[own] = leaf, frozenset()
        if owner in boxes and jnp.ndim(leaf) == whole[owner].ndim:
            flat[own] = opened(boxes[owner])[1].unflatten([leaf])
            sizes = enumerate(zip(leaf.shape, whole[owner].shape, strict=True), -leaf.ndim)
            # A half or a quarter of an axis nearly always divides as the axis does.
            uneven[own] = frozenset(i for i, (x, n) in sizes if x != n and (x % 2 or n % (x or 1)))
    if not any(map(_is_box, flat.values())):
        return flat
    from ampgrad._sharding.hidden_boxes import HiddenBoxes  # It imports Flax.

    return HiddenBoxes.of(flat, tuple(uneven[own] for own in sorted(flat)))


def opened(box: Any) -> tuple[Any, Any]:
    """What is in a box, which may be no array, and the structure around that."""
    (content,), structure = jax.tree.flatten(box, is_leaf=lambda node: not _is_box(node))
    return content, structure


def without_variables(tree: Tree) -> Tree:
    """With each NNX variable's one leaf, or `None`, in its place: a prefix of any variable."""

    def bare(node: Any) -> Any:
        return next(iter(jax.tree.leaves(node)), None) if _is_variable(node) else node

    return jax.tree.map(bare, tree, is_leaf=_is_variable)


def with_named_shardings(params: Tree) -> Tree:
    """Gives abstract params that lack a sharding the one that they name on the mesh that is set."""
    mesh = jax.sharding.get_abstract_mesh()
    leaves, placed = trees.by_name(params), {}
    for name, box in _annotated_boxes(params).items():
        leaf: Any = leaves.get(name)
        names, _ = _annotations(box)[0]
        is_bare = isinstance(leaf, jax.ShapeDtypeStruct) and not any(spec_of(leaf))
        if is_bare and not mesh.empty and all(_shards(entry, box, mesh) for entry in names):
            spec = PartitionSpec(*(_entry(_mesh_axes(entry, box)) for entry in names))
            placed[name] = leaf.update(sharding=NamedSharding(mesh, spec))
    return trees.replaced(params, placed)


def _annotated_boxes(params: Tree) -> dict[Name, Any]:
    entries = jax.tree.leaves_with_path(params, is_leaf=_is_box)
    return {trees.path_name(path): box for path, box in entries if _annotations(box)}


def _mesh_axes(entry: Any, box: Any) -> tuple[Any, ...]:
    names = _as_tuple(_logical_rules(box).get(entry, entry))
    return tuple(name for name in names if name is not None)


def _shards(entry: Any, box: Any, mesh: Any) -> int:
    """0 if the mesh does not show it."""
    own = box.mesh if _is_linen_box(box) else box.get_metadata("mesh", None)
    sizes = (mesh or own or jax.sharding.get_abstract_mesh()).shape
    return math.prod(sizes.get(name, 0) for name in _mesh_axes(entry, box))


def _without_first(tree: Tree, entries: set[Any]) -> Tree:
    return _renamed(lambda names, _: names[1:] if names[0] in entries else names, tree)


def _annotations(tree: Tree) -> list[tuple[Names, Any]]:
    found = []
    _renamed(lambda names, box: found.append((names, box)) or names, tree)
    return found


def _renamed(rename: Callable[[Names, Any], Names], tree: Tree) -> Tree:
    """A copy of `tree` with `rename(names, box)` for each annotation that is not empty."""

    def renamed(node: Any) -> Any:
        if _hides_boxes(node):
            return node.showing(_renamed(rename, node.shown()))
        if _is_linen_box(node):
            return node.replace(names=_respecified(node.names, node, rename))
        if not (_is_box(node) and (keys := list(filter(node.has_metadata, _NNX_KEYS)))):
            return node
        copy = jax.tree.map(lambda leaf: leaf, node)
        for key in keys:
            copy.set_metadata(key, _respecified(node.get_metadata(key), node, rename))
        return copy

    return jax.tree.map(renamed, tree, is_leaf=lambda node: _is_box(node) or _hides_boxes(node))


def _respecified(spec: Any, box: Any, rename: Callable[[Names, Any], Names]) -> Any:
    if isinstance(spec, NamedSharding):
        return spec.update(spec=_respecified(spec.spec, box, rename))
    if not (isinstance(spec, tuple | PartitionSpec) and len(spec)):
        return spec
    names = rename(tuple(spec), box)
    return PartitionSpec(*names) if isinstance(spec, PartitionSpec) else names


def _logical_rules(box: Any) -> dict[Any, Any]:
    """Only NNX's matter: Linen itself drops a mesh axis that two names ask for."""
    if _is_linen_box(box):
        return {}
    own = box.get_metadata("sharding_rules", None) or ()
    return dict((*sys.modules["flax.core.spmd"].get_logical_axis_rules(), *own))


def _as_tuple(entry: Any) -> tuple[Any, ...]:
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _entry(axes: tuple[Any, ...]) -> Any:
    return axes[0] if len(axes) == 1 else axes or None


def _is_instance(module: str, kind: str, node: Any) -> bool:
    """A program that holds such an object has imported its module."""
    return isinstance(node, getattr(sys.modules.get(module), kind, ()))


_is_linen_box = functools.partial(_is_instance, "flax.core.meta", "Partitioned")
_is_variable = functools.partial(_is_instance, "flax.nnx", "Variable")


def _hides_boxes(node: Any) -> bool:
    """In an `nnx.Optimizer`, its arrays have variables of their own."""
    is_hiding = _is_instance("ampgrad._sharding.hidden_boxes", "HiddenBoxes", node)
    return is_hiding and not any(map(_is_variable, node.values()))


def _is_box(node: Any) -> bool:
    return _is_linen_box(node) or _is_variable(node)
