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


def parse(argument: str, mask: Any) -> Mask:
    """Returns `mask` once its entries are checked. A function's are checked when it is called."""
    if not is_function(mask):
        read_entries(argument, mask, None)
    return mask


def is_function(mask: Any) -> bool:
    """Whether `mask` is a function. An Equinox module of booleans is callable too, but is none."""
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def read_entries(argument: str, mask: Any, params: Tree) -> Entries:
    """Returns the mask's booleans by name. Errors call the mask `argument`."""
    entries = {}
    for path, entry in jax.tree.leaves_with_path(mask(params) if is_function(mask) else mask):
        if not isinstance(entry, bool | np.bool_):
            name = f"{argument}{jax.tree_util.keystr(path)}"
            raise TypeError(f"{name}={entry!r} is not a boolean. {_EXPECTED}")
        entries[trees.to_name(path)] = bool(entry)
    return entries


def find_entry(entries: Entries, name: Name) -> bool | None:
    """Returns the entry for the leaf `name` or for the nearest subtree around it, or `None`."""
    # Longest first: the entry for a field called `value` goes by its parent's name.
    prefixes = (name[:length] for length in range(len(name), -1, -1))
    return next((entries[prefix] for prefix in prefixes if prefix in entries), None)


def select(argument: str, mask: Any, params: Tree) -> Tree:
    """Returns `params` with `None` for what `mask` marks false. Each float needs an entry."""
    entries = read_entries(argument, mask, params)

    def select_leaf(path: jax.tree_util.KeyPath, param: Any) -> Any:
        entry = find_entry(entries, trees.to_name(path))
        if entry is None and dtypes.is_inexact(param):
            raise ValueError(
                f"{argument} has no entry for params{jax.tree_util.keystr(path)}. Give it the "
                "structure of the params, or of a prefix of them."
            )
        return param if entry else None

    return jax.tree.map_with_path(select_leaf, params)
