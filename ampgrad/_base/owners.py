"""Which param each leaf of an optimizer's state belongs to.

A field such as Adam's `mu` mirrors the params: it holds nothing else, and has a leaf or an empty
place for each of them. The ending of one name proves nothing, since a param may be called `mu` too.
"""

import collections
from collections.abc import Collection

import jax

from ampgrad._base import trees
from ampgrad._base.trees import Name, Tree


def owners(state: Tree, params: Collection[Name]) -> dict[Name, Name]:
    """The name of its param, for each leaf of `state` that has one."""
    leaves = trees.by_name(state)
    entries = jax.tree.leaves_with_path(state, is_leaf=_is_empty)
    empty = {trees.leaf_name(path) for path, node in entries if _is_empty(node)}
    below: dict[Name, set[Name]] = collections.defaultdict(set)
    for name in leaves:
        for depth in range(len(name) + 1):
            below[name[:depth]].add(name[depth:])

    def has_place(root: Name, param: Name) -> bool:
        places = (root + param[:depth] for depth in range(len(param) + 1))
        return param in below[root] or not empty.isdisjoint(places)

    found: dict[Name, Name] = {}
    for root in sorted(below, key=len, reverse=True):  # An outer mirror has the last word.
        if all(name in params for name in below[root]) and all(has_place(root, x) for x in params):
            found |= {root + name: name for name in below[root]}
    return found


def _is_empty(node: Tree) -> bool:
    return not jax.tree.leaves(node)
