"""Which param each leaf of an optimizer's state belongs to.

A field such as Adam's `mu` mirrors the params: it holds nothing else, and has a leaf or an empty
place for each of them. The ending of one name proves nothing, since a param may be called `mu` too.
"""

import collections
from collections.abc import Collection, Iterator

import jax

from ampgrad._base import trees
from ampgrad._base.trees import Name, Tree


def find_owners(state: Tree, params: Collection[Name]) -> dict[Name, Name]:
    """Returns the name of its param, for each leaf of `state` that has one.

    Their order is the same in every process, since it may decide the order of collectives.
    """
    mirrors = _find_mirrors(state, params)
    return {root + name: name for root, names in mirrors for name in sorted(names)}


def find_left_out(state: Tree, params: Collection[Name]) -> set[Name]:
    """Returns the params that were `None` in the optimizer's `init`, as far as `state` shows."""
    entries = jax.tree.leaves_with_path(state, is_leaf=trees.is_none)
    nones = {trees.to_name(path) for path, node in entries if node is None}
    return {
        param
        for root, _ in _find_mirrors(state, params)
        for param in params
        if not nones.isdisjoint(_list_places(root, param))
    }


def _find_mirrors(state: Tree, params: Collection[Name]) -> Iterator[tuple[Name, set[Name]]]:
    """Yields each field that mirrors the params, with those it has a leaf for, inner ones first."""
    entries = jax.tree.leaves_with_path(state, is_leaf=_is_empty)
    empty = {trees.to_name(path) for path, node in entries if _is_empty(node)}
    below: dict[Name, set[Name]] = collections.defaultdict(set)
    for name in trees.name_leaves(state):
        for depth in range(len(name) + 1):
            below[name[:depth]].add(name[depth:])
    for root, names in sorted(below.items(), key=lambda entry: -len(entry[0])):
        has_place = (x in names or not empty.isdisjoint(_list_places(root, x)) for x in params)
        if all(name in params for name in names) and all(has_place):
            yield root, names


def _list_places(root: Name, param: Name) -> Iterator[Name]:
    """Returns where an empty node may stand for a param: at its name, or at a subtree around it."""
    return (root + param[:depth] for depth in range(len(param) + 1))


def _is_empty(node: Tree) -> bool:
    return not jax.tree.leaves(node)
