"""Trees as checkpoints store them: leaves by name, with no types to tell what they are."""

from collections.abc import Container, Mapping
from typing import Any

import jax
import numpy as np

from ampgrad._base.trees import Leaves, Name, Tree, leaf_name, path_name

_MOST_SHOWN = 4


def stored_leaves(tree: Tree) -> Leaves:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def leaf_names(tree: Tree) -> dict[Name, Name]:
    """The name that the step knows each leaf by, from the name that it is stored under."""
    return {path_name(path): leaf_name(path) for path, _ in jax.tree.leaves_with_path(tree)}


def unboxed(saved: Leaves, wanted: Container[Name]) -> Leaves:
    """In dicts, a Flax variable looks like a param called `value`. `wanted` tells them apart."""
    return {
        name[:-1] if name[-1:] == ("value",) and name not in wanted else name: leaf
        for name, leaf in saved.items()
    }


def is_under(name: Name, *prefixes: Name) -> bool:
    return any(name[: len(prefix)] == prefix for prefix in prefixes)


def under(leaves: Leaves, prefix: Name) -> Leaves:
    """The leaves of one subtree, by their names within it."""
    return {name[len(prefix) :]: x for name, x in leaves.items() if is_under(name, prefix)}


def prefixed(prefix: Name, leaves: Leaves) -> Leaves:
    return {prefix + name: leaf for name, leaf in leaves.items()}


def differences(saved: Mapping[Name, Any], wanted: Mapping[Name, Any], owner: str) -> list[str]:
    """Names and shapes that differ between a saved tree and that of `owner`."""
    found = [f"{shown(name)} is saved, but not in {owner}" for name in saved if name not in wanted]
    for name, leaf in wanted.items():
        if name not in saved:
            found.append(f"{shown(name)} is in {owner}, but not saved")
        elif (have := np.shape(saved[name])) != np.shape(leaf):
            found.append(f"{shown(name)} is saved with shape {have}, not {np.shape(leaf)}")
    return found


def summary(found: list[str]) -> str:
    more = len(found) - _MOST_SHOWN
    return "; ".join(found[:_MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def shown(name: Name) -> str:
    return "/".join(name) or "the root"
