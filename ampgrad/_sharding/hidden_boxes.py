"""Annotations for state whose saved names have no room for a box."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
from flax import serialization
from flax.core import meta

from ampgrad._base.models import loaded_nnx


@jax.tree_util.register_pytree_with_keys_class
class HiddenBoxes(Mapping[str, Any], meta.AxisMetadata[Any]):
    """A dict of arrays to JAX and to a checkpoint, and a dict of boxes to Flax's functions."""

    def __init__(self, arrays: Mapping[str, Any], boxes: tuple[Any, ...]) -> None:
        self._arrays = dict(sorted(arrays.items()))
        self._boxes = boxes  # The tree structure around each array, in the same order.

    @classmethod
    def of(cls, shown: dict[str, Any]) -> Self:
        arrays = {key: jax.tree.leaves(box)[0] for key, box in shown.items()}
        return cls(arrays, tuple(jax.tree.structure(shown[key]) for key in sorted(shown)))

    def shown(self) -> dict[str, Any]:
        pairs = zip(self, self._boxes, strict=True)
        return {key: box.unflatten([self[key]]) for key, box in pairs}

    def __getitem__(self, key: str) -> Any:
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"HiddenBoxes({self.shown()})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = [(jax.tree_util.DictKey(key), array) for key, array in self.items()]
        return children, (tuple(self), self._boxes)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Any:
        keys, boxes = static
        node, nnx = cls(dict(zip(keys, children, strict=True)), boxes), loaded_nnx()
        if nnx and all(isinstance(child, nnx.OptArray) for child in node.values()):
            # `nnx.Optimizer` has given each array a variable, which can hold the annotation.
            return {key: _annotated(node[key], box) for key, box in node.shown().items()}
        return node

    def unbox(self) -> Any:
        return dict(self)  # With no constraint, since it may hold specs in place of arrays.

    def replace_boxed(self, val: Any) -> Self:
        return type(self)(val, self._boxes)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self.of(meta.add_axis(self.shown(), index, params))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self.of(meta.remove_axis(self.shown(), index, params))

    def get_partition_spec(self) -> Self:
        return self.replace_boxed(meta.get_partition_spec(self.shown()))

    def get_sharding(self, mesh: jax.sharding.Mesh) -> Self:
        return self.replace_boxed(meta.get_sharding(self.shown(), mesh))


def _annotated(variable: Any, box: Any) -> Any:
    """As `nnx.Optimizer` annotates the state that keeps its params' boxes."""
    if box is variable:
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
