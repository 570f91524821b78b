"""Which params the replicas share."""

from typing import Any

import jax
import numpy as np

from ampgrad._core import dtypes, trees
from ampgrad._core.trees import Leaves, Name, Tree

_EXPECTED = "Pass a tree of Python booleans, a prefix of one, or a function that makes one."


def checked_mask(mask: Any) -> Any:
    if mask is None:
        return True
    if not _is_function(mask):
        _entries(mask)
    return mask


def shared_part(mask: Any, params: Tree) -> Tree:
    """`params`, with `None` for what is local or not trained. Leaves match by name."""
    entries = _entries(mask(params) if _is_function(mask) else mask)

    def is_shared(path: jax.tree_util.KeyPath) -> bool:
        if (entry := _entry(entries, trees.leaf_name(path))) is None:
            raise ValueError(
                f"mask has no entry for params{jax.tree_util.keystr(path)}. Give it the structure "
                "of the params, or of a prefix of them."
            )
        return entry

    return jax.tree.map_with_path(
        lambda path, param: param if dtypes.is_inexact(param) and is_shared(path) else None, params
    )


def shared_statistics(mask: Any, params: Tree, statistics: Leaves) -> Leaves:
    """The FP8 statistics that `mask` does not mark as local. `params` has `None` in their place."""
    if _is_function(mask):
        mask = mask(
            trees.map_with_params(
                lambda path, x: statistics.get(trees.leaf_name(path), x), params, None
            )
        )
    entries = _entries(mask)
    return {name: x for name, x in statistics.items() if _entry(entries, name) is not False}


def _entry(entries: dict[Name, bool], name: Name) -> bool | None:
    # Longest first: the entry for a field called `value` goes by its parent's name.
    prefixes = (name[:length] for length in range(len(name), -1, -1))
    return next((entries[prefix] for prefix in prefixes if prefix in entries), None)


def _is_function(mask: Any) -> bool:
    """An Equinox module of booleans is callable too."""
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def _entries(mask: Tree) -> dict[Name, bool]:
    entries = {}
    for path, entry in jax.tree.leaves_with_path(mask):
        if not isinstance(entry, bool | np.bool_):
            name = f"mask{jax.tree_util.keystr(path)}"
            raise TypeError(f"{name}={entry!r} is not a boolean. {_EXPECTED}")
        entries[trees.leaf_name(path)] = bool(entry)
    return entries
