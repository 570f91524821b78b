"""Masks over the params: a tree of booleans, a prefix of one, or a function that makes one."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from ampgrad._base import dtypes, trees
from ampgrad._base.trees import Name, Tree

Mask: TypeAlias = optax.Params | Callable[[optax.Params], optax.Params]
Entries = dict[Name, bool]

_EXPECTED = "Pass a tree of Python booleans, a prefix of one, or a function that makes one."


def checked(argument: str, mask: Any) -> Mask:
    if not is_function(mask):
        entries_of(argument, mask, None)
    return mask


def is_function(mask: Any) -> bool:
    """An Equinox module of booleans is callable too."""
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def entries_of(argument: str, mask: Any, params: Tree) -> Entries:
    entries = {}
    for path, entry in jax.tree.leaves_with_path(mask(params) if is_function(mask) else mask):
        if not isinstance(entry, bool | np.bool_):
            name = f"{argument}{jax.tree_util.keystr(path)}"
            raise TypeError(f"{name}={entry!r} is not a boolean. {_EXPECTED}")
        entries[trees.leaf_name(path)] = bool(entry)
    return entries


def entry_for(entries: Entries, name: Name) -> bool | None:
    # Longest first: the entry for a field called `value` goes by its parent's name.
    prefixes = (name[:length] for length in range(len(name), -1, -1))
    return next((entries[prefix] for prefix in prefixes if prefix in entries), None)


def select(argument: str, mask: Any, params: Tree) -> Tree:
    """`params`, with `None` for what `mask` marks false. Each floating leaf needs an entry."""
    entries = entries_of(argument, mask, params)

    def selected(path: jax.tree_util.KeyPath, param: Any) -> Any:
        entry = entry_for(entries, trees.leaf_name(path))
        if entry is None and dtypes.is_inexact(param):
            raise ValueError(
                f"{argument} has no entry for params{jax.tree_util.keystr(path)}. Give it the "
                "structure of the params, or of a prefix of them."
            )
        return param if entry else None

    return jax.tree.map_with_path(selected, params)
