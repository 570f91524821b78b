"""The copies of the params that an optimizer keeps, as the schedule-free ones do.

A state does not say how it was made. So a copy is known by the name of its field, or in a state
that is not Optax's, also by holding the params' very values.
"""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, memory, names, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree

_COPY = re.compile(r"z|x0|cache|init_particles|slow|(\w+_)?params0?")
# These hold the way from the copy to the params, and would lead away from the new ones.
_DISTANCES = {"MadgradState": "s", "COCOBState": "cumulative_gradients"}


def find(
    state: Tree, params: Leaves, has_values: Callable[[Name, Any], bool]
) -> tuple[dict[Name, Name], dict[Name, Name]]:
    """Returns the param of each leaf that is a copy, and of each that is a distance from one.

    `has_values` tells whether an array equals the param of that name.
    """
    leaves, fields = trees.name_leaves(state), collections.defaultdict(dict)
    for name, param in find_owners(state, params).items():
        if jnp.shape(leaves[name]) == jnp.shape(params[param]):
            fields[name[: len(name) - len(param)]][name] = param

    copies, distances, of_optax = {}, {}, dict(_walk_optax_fields(state, ()))
    for field, own in fields.items():
        is_named = bool(field) and _COPY.fullmatch(field[-1])
        if field and _DISTANCES.get(of_optax.get(field, "")) == field[-1]:
            distances |= own
        elif is_named or (field not in of_optax and _are_alike(own, leaves, has_values)):
            copies |= own
    for field in filter(lambda field: _COPY.fullmatch(field[-1]), of_optax):
        if field not in fields and names.select_under(leaves, field):
            raise ValueError(
                f"The optimizer keeps a copy of the params in another form, at "
                f"{names.show(field)}, which would pull them back to the old weights. Call init() "
                "on the loaded weights instead, or leave out what reshapes them, as optax.flatten."
            )
    return copies, distances


def is_outer_copy(key: str, param: Name) -> bool:
    """Whether `key` of the outer optimizer's flat state, which belongs to `param`, is a copy."""
    field = key.removesuffix(".".join(("", *param))).rpartition(".")[2]
    return _COPY.fullmatch(field) is not None


def _are_alike(own: dict[Name, Name], leaves: Leaves, has_values: Any) -> bool:
    """Whether the leaves `own` all hold their params' values, and not only zeros.

    Zeros prove nothing, since moments start as those.
    """
    arrays = [leaves[name] for name in own]
    if any(is_traced(x) or not dtypes.is_inexact(x) for x in arrays):
        return False
    is_equal = all(has_values(param, leaves[name]) for name, param in own.items())
    return is_equal and any(jnp.any(memory.fetch_leaf(x)) for x in arrays)


def _walk_optax_fields(tree: Tree, prefix: Name) -> Iterator[tuple[Name, str]]:
    """Yields the fields of Optax's own states, with the name of each state's type."""

    def is_optax(node: Any) -> bool:
        return type(node).__module__.startswith("optax.")

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_optax):
        if is_optax(node):
            for keys, child in jax.tree.leaves_with_path(
                node, is_leaf=lambda x, n=node: x is not n
            ):
                field = prefix + trees.to_stored_name(path + keys)
                yield field, type(node).__name__
                yield from _walk_optax_fields(child, field)
