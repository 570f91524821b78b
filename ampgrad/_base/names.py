"""Trees as checkpoints store them: leaves by name, with no types to tell what they are."""

from collections.abc import Collection, Container, Mapping
from typing import Any

import jax
import numpy as np

from ampgrad._base.trees import Leaves, Name, Tree, to_name, to_stored_name

MODEL_KEYS = "params", "model"
_MOST_SHOWN = 4


def name_stored_leaves(tree: Tree) -> Leaves:
    """Returns the leaves of `tree`, by the names that a checkpoint stores them under."""
    return {to_stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_stored_names(tree: Tree) -> dict[Name, Name]:
    """Returns the name that the step knows each leaf by, from the name that it is stored under."""
    return {to_stored_name(path): to_name(path) for path, _ in jax.tree.leaves_with_path(tree)}


def unbox(saved: Leaves, wanted: Container[Name]) -> Leaves:
    """Drops the `value` that a Flax variable adds to a name, unless `wanted` has that name.

    In dicts, such a variable looks like a param called `value`.
    """
    return {
        name[:-1] if name[-1:] == ("value",) and name not in wanted else name: leaf
        for name, leaf in saved.items()
    }


def is_under(name: Name, *prefixes: Name) -> bool:
    return any(name[: len(prefix)] == prefix for prefix in prefixes)


def select_under(leaves: Leaves, prefix: Name) -> Leaves:
    """Returns the leaves of one subtree, by their names within it."""
    return {name[len(prefix) :]: x for name, x in leaves.items() if is_under(name, prefix)}


def add_prefix(prefix: Name, leaves: Leaves) -> Leaves:
    return {prefix + name: leaf for name, leaf in leaves.items()}


def find(name: Name, leaves: Container[Name]) -> Name | None:
    """Returns `name` as it is among `leaves`, or `None`. Either may be in a Flax variable."""
    bare = name[:-1] if name[-1:] == ("value",) else name
    return next((x for x in (name, (*name, "value"), bare) if x in leaves), None)


def find_roots(leaves: Collection[Name], members: Collection[Name]) -> list[Name]:
    """Returns the subtrees of `leaves` that have all `members`, the shallowest first."""
    subtrees = {name[:depth] for name in leaves for depth in range(len(name) + 1)}
    own = (x for x in subtrees if all(find(x + name, leaves) is not None for name in members))
    return sorted(own, key=lambda root: (len(root), root))


def choose_likeliest(candidates: list[Name], state: Name) -> list[Name]:
    """Returns those of several models of the same shapes that `state` most likely belongs to."""

    def count_common_keys(root: Name) -> int:
        return max(depth for depth in range(len(root) + 1) if root[:depth] == state[:depth])

    depth = max(map(count_common_keys, candidates), default=0)
    nearest = [root for root in candidates if count_common_keys(root) == depth]
    return [root for root in nearest if "/".join(root[depth:]) in MODEL_KEYS] or nearest


def list_differences(
    saved: Mapping[Name, Any], wanted: Mapping[Name, Any], owner: str
) -> list[str]:
    """Describes each name and shape that differs between a saved tree and that of `owner`."""
    faults = [f"{show(name)} is saved, but not in {owner}" for name in saved if name not in wanted]
    for name, leaf in wanted.items():
        if name not in saved:
            faults.append(f"{show(name)} is in {owner}, but not saved")
        elif (have := np.shape(saved[name])) != np.shape(leaf):
            faults.append(f"{show(name)} is saved with shape {have}, not {np.shape(leaf)}")
    return faults


def summarize(faults: list[str]) -> str:
    more = len(faults) - _MOST_SHOWN
    return "; ".join(faults[:_MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def show(name: Name) -> str:
    return "/".join(name) or "the root"
