"""Arrays that are offloaded to the host's memory."""

from typing import Any

import jax

from ampgrad._base.arguments import is_traced


def get_offload_kind(leaf: Any) -> str | None:
    """Returns JAX's `memory_kind` of an offloaded array, and `None` for any other leaf."""
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return None
    if is_traced(leaf):
        return "pinned_host" if jax.typeof(leaf).memory_space == jax.memory.Space.Host else None
    kind = getattr(leaf.sharding, "memory_kind", None)
    return None if kind == "device" else kind


def fetch_leaf(leaf: Any) -> Any:
    """Brings an offloaded leaf to its device, since an accelerator computes only on its memory."""
    return _move(leaf, "device", jax.memory.Space.Device) if get_offload_kind(leaf) else leaf


def fetch(tree: Any) -> Any:
    return jax.tree.map(fetch_leaf, tree)


def store_like(original: Any, array: Any) -> Any:
    """Offloads `array` if `original` is offloaded."""
    kind = get_offload_kind(original)
    return (
        _move(array, kind, jax.memory.Space.Host) if kind and not get_offload_kind(array) else array
    )


def _move(array: Any, kind: str, space: Any) -> Any:
    if is_traced(array):
        return jax.device_put(array, space)
    sharding = array.sharding.with_memory_kind(kind)
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    return jax.device_put(array, sharding)
