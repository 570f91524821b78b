"""Annotations for state whose saved names have no room for a box."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
from flax import serialization
from flax.core import meta

from ampgrad._base.models import get_nnx
from ampgrad._sharding import annotations


@jax.tree_util.register_pytree_with_keys_class
class HiddenBoxes(Mapping[str, Any], meta.AxisMetadata[Any]):
    """A dict of arrays to JAX and to a checkpoint, and a dict of boxes to Flax's functions.

    An array may be a piece of its param, which need not divide among the param's shards. The
    boxes keep the param's names, and are fitted to the mesh when Flax asks for them.
    """

    def __init__(self, arrays: Mapping[str, Any], boxes: tuple[Any, ...], uneven: Any) -> None:
        self._arrays = dict(sorted(arrays.items()))
        self._boxes = boxes  # The tree structure around each array, in the same order.
        self._uneven = uneven  # For each, the axes that are unlikely to divide, from the end.

    @classmethod
    def from_boxes(cls, shown: dict[str, Any], uneven: tuple[frozenset[int], ...]) -> Self:
        """Takes a dict of boxes apart, into their arrays and their structures."""
        parts = {key: annotations.open_box(shown[key]) for key in sorted(shown)}
        arrays = {key: array for key, (array, _) in parts.items()}
        return cls(arrays, tuple(box for _, box in parts.values()), uneven)

    def show_boxes(self) -> dict[str, Any]:
        """Returns the dict with each array in its box."""
        pairs = zip(self, self._boxes, strict=True)
        return {key: box.unflatten([self[key]]) for key, box in pairs}

    def replace_boxes(self, shown: dict[str, Any]) -> Self:
        """Returns a copy that holds these boxes."""
        return self.from_boxes(shown, self._uneven)

    def fit_boxes(self, mesh: Any = None) -> dict[str, Any]:
        """Returns the dict of boxes, without the names of axes that do not divide on `mesh`."""
        pairs = zip(self.show_boxes().items(), self._uneven, strict=True)
        return {key: annotations.fit_box(box, mesh, uneven) for (key, box), uneven in pairs}

    def __getitem__(self, key: str) -> Any:
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"HiddenBoxes({self.show_boxes()})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = [(jax.tree_util.DictKey(key), array) for key, array in self.items()]
        return children, (tuple(self), self._boxes, self._uneven)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Any:
        keys, *rest = static
        node, nnx = cls(dict(zip(keys, children, strict=True)), *rest), get_nnx()
        fresh = [
            key
            for key, child in node.items()
            if nnx and isinstance(child, nnx.OptArray) and not child.has_metadata("out_sharding")
        ]
        if not fresh:
            return node
        # `nnx.Optimizer` has given each array a variable, which can hold the annotation.
        arrays = {k: annotations.open_box(x)[0] for k, x in node.items()}
        boxes = node.replace_boxed(arrays).fit_boxes()
        return node.replace_boxed(dict(node) | {k: _annotate(node[k], boxes[k]) for k in fresh})

    def unbox(self) -> Any:
        return dict(self)  # With no constraint, since it may hold specs in place of arrays.

    def replace_boxed(self, val: Any) -> Self:
        return type(self)(val, self._boxes, self._uneven)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self.replace_boxes(meta.add_axis(self.show_boxes(), index, params))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self.replace_boxes(meta.remove_axis(self.show_boxes(), index, params))

    def get_partition_spec(self) -> Self:
        return self.replace_boxed(meta.get_partition_spec(self.fit_boxes()))

    def get_sharding(self, mesh: jax.sharding.Mesh) -> Self:
        return self.replace_boxed(meta.get_sharding(self.fit_boxes(mesh), mesh))


def _annotate(variable: Any, box: Any) -> Any:
    """Returns `variable` with the metadata of `box`, as `nnx.Optimizer` gives it to boxed state."""
    if not isinstance(box, get_nnx().Variable):
        return variable
    metadata = box.get_metadata()
    if "optimizer_sharding" in metadata:
        metadata["out_sharding"] = metadata.pop("optimizer_sharding")
    return type(variable)(variable.get_value(), **metadata)


serialization.register_serialization_state(
    HiddenBoxes,
    lambda node: serialization.to_state_dict(dict(node)),
    lambda node, saved: node.replace_boxed(serialization.from_state_dict(dict(node), saved)),
)
