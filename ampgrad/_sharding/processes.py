"""Host values in a program of several processes."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, Sharding

from ampgrad._base import dtypes
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Tree


def is_local(leaf: Any) -> bool:
    """Whether `leaf` is an array or number that this process holds whole."""
    if is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
        return False
    return dtypes.get_dtype(leaf) is not None and getattr(leaf, "is_fully_addressable", True)


def place(leaf: Any, sharding: Sharding) -> jax.Array:
    """Places `leaf` as `jax.device_put` does, but sends no host value between processes.

    `jax.device_put` would, in order to compare them.
    """
    if sharding.is_fully_addressable or not is_local(leaf):
        return jax.device_put(leaf, sharding)
    if dtypes.is_key(leaf):
        data = place(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    host = np.asarray(leaf, jnp.result_type(leaf))
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index], host.dtype)


def spans_all(mesh: Mesh) -> bool:
    """Whether there are several processes, and each has a part of `mesh`."""
    if not mesh.is_multi_process:
        return False
    return len({device.process_index for device in mesh.devices.flat}) == jax.process_count()


def require_same(name: str, tree: Tree, fix: str) -> None:
    """Raises on every process if their local leaves differ. Only checksums travel."""
    local = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree) if is_local(leaf)]
    checksums = np.array([_compute_checksum(leaf) for _, leaf in local], np.uint32)
    if _differ(np.int32(len(local))):
        raise ValueError(f"{name} has more arrays on some processes than on others. {fix}")
    if local and (differ := _differ(checksums)).any():
        path = jax.tree_util.keystr(local[differ.argmax()][0])
        raise ValueError(f"{name}{path} differs between processes. {fix}")


def _differ(value: Any) -> np.ndarray:
    """Returns for each element of `value` whether the processes disagree on it."""
    gathered = multihost_utils.process_allgather(value)
    return (gathered != gathered[0]).any(0)


def _compute_checksum(leaf: Any) -> int:
    if dtypes.is_key(leaf):
        leaf = jax.random.key_data(leaf)
    host = np.asarray(leaf)
    return zlib.crc32(host.tobytes(), zlib.crc32(repr(host.shape).encode()))


def is_zero(leaf: Any) -> bool:
    """Whether all its values are 0. That is false where it cannot be known."""
    if is_local(leaf):
        return not np.asarray(leaf).any()
    return not is_traced(leaf) and hasattr(leaf, "any") and not leaf.any()
