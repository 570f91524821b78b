"""Reads the shardings of a tree, and gives them to an abstract one."""

from typing import Any

import jax


def get_shardings(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def attach_shardings(shapes: Any, shardings: Any) -> Any:
    """Does for abstract arrays what `jax.device_put` does for real ones."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        shardings,
    )
