"""Finds the wrappers' states and slots among named leaves, by their types or else by their layout.

Checkpoints and `nnx.state` keep no types. A field's name alone never decides, since a param may
have any name.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._state.nesting import is_wrapper_state
from ampgrad._state.slots import INNER, OPTIONS, Kind, Place, Role, Slot, get_kind, list_kinds

# The kind of each state, by its name in the tree, outermost first.
Wrappers = dict[Name, Kind]


def find(tree: Tree, plain: Collection[Name] | None = None) -> Wrappers:
    """Returns the wrappers in `tree`. `plain` has its names without them, if those are known."""
    found, leaves = find_by_type(tree), names.name_stored_leaves(tree)
    typed, expected = set(found), _list_children(plain or ())
    nodes = _list_children({trees.to_stored_name(path) for path, _ in _flatten_with_empty(tree)})
    (masters,) = (kind for kind in list_kinds() if kind.place is Place.MASTERS)
    for name, fields in sorted(_list_children(leaves).items(), key=lambda entry: len(entry[0])):
        if name in found or (bare := strip_wrappers(name, found)) is None:
            continue
        if kind := _match_counters(leaves, name, fields):
            found[name] = kind
        elif _may_be(masters, leaves, name, fields) and not names.is_under(name, *typed):
            if plain is not None:
                is_state = not typed and not fields <= expected.get(bare, set())
            else:  # Around a stateless optimizer, only its position or empty fields set it apart.
                holder = [key for key in name if not key.isdigit()][-1:]
                is_held = holder in (["opt_state"], [INNER])
                has_inner = INNER in nodes[name] and not typed
                is_state = masters.slots[0].key in fields and (has_inner or is_held)
            if is_state:
                found[name] = masters
    return dict(sorted(found.items(), key=lambda entry: (len(entry[0]), entry[0])))


def find_by_type(tree: Tree, prefix: Name = ()) -> Wrappers:
    found = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_wrapper_state):
        if is_wrapper_state(node):
            name = prefix + trees.to_stored_name(path)
            found |= {name: get_kind(node)} | find_by_type(node.inner_state, (*name, INNER))
    return found


def find_at(states: Wrappers, place: Place) -> list[Name]:
    """Returns the names of the wrappers that run at `place`."""
    return [state for state, kind in states.items() if kind.place is place]


def find_slots(leaves: Collection[Name], states: Wrappers) -> dict[Name, tuple[Name, Slot]]:
    """Returns, for each leaf that a wrapper keeps for itself, that wrapper's name and the slot."""
    homes = {state + x.path: (state, x) for state, kind in states.items() for x in kind.slots}
    return {
        name: homes[name[:depth]]
        for name in leaves
        for depth in range(1, len(name) + 1)
        if name[:depth] in homes
    }


def find_role(states: Wrappers, role: Role) -> dict[Name, Name]:
    """Returns the name of each slot that has this role, by that of its wrapper."""
    return {
        state: state + slot.path
        for state, kind in states.items()
        for slot in kind.slots
        if slot.role is role
    }


def find_numbers(leaves: Collection[Name], states: Wrappers, role: Role) -> dict[Name, Name]:
    """Returns what `find_role` does for a number, named as in `leaves`: in a variable or not."""
    found = {state: names.find(name, leaves) for state, name in find_role(states, role).items()}
    return {state: name for state, name in found.items() if name is not None}


def find_counters(leaves: Collection[Name], states: Wrappers) -> set[Name]:
    """Returns the names among `leaves` of all fields that hold one number."""
    fields = ((*state, field) for state, kind in states.items() for field in kind.counters)
    return {name for field in fields if (name := names.find(field, leaves)) is not None}


def find_optimizers(leaves: Collection[Name], states: Wrappers) -> set[Name]:
    """Returns the subtrees that are known to be an optimizer's state."""
    return {*states, *(n[: n.index("opt_state") + 1] for n in leaves if "opt_state" in n)}


def strip_wrappers(name: Name, states: Wrappers) -> Name | None:
    """Returns `name` as it would be without the wrappers, or `None` for what is a wrapper's own."""
    steps = [(key, name[:index] in states) for index, key in enumerate(name)]
    if any(is_field and key != INNER for key, is_field in steps):
        return None
    return tuple(key for key, is_field in steps if not is_field)


def select_own(leaves: Leaves, state: Name) -> Leaves:
    """Returns what one wrapper keeps for itself, by the names within its state."""
    return {name: x for name, x in names.select_under(leaves, state).items() if name[0] != INNER}


def describe(tree: Tree) -> Iterator[str]:
    """Names the wrappers that shaped a tree, each with the options that keep state."""
    leaves = names.name_stored_leaves(tree)
    for state, kind in find(tree).items():
        own = select_own(leaves, state)
        if options := sorted({name[1] for name in own if name[0] == OPTIONS}):
            yield f"{kind.title} (with {' and '.join(options)})"
        elif own:
            yield kind.title


def _flatten_with_empty(tree: Tree) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node))


def _list_children(leaves: Collection[Name]) -> dict[Name, set[str]]:
    children: dict[Name, set[str]] = {}
    for name in leaves:
        for index, key in enumerate(name):
            children.setdefault(name[:index], set()).add(key)
    return children


def _match_counters(leaves: Leaves, state: Name, fields: set[str]) -> Kind | None:
    """Returns the kind with exactly these counters. Unlike trained params, one is an integer."""
    for kind in list_kinds():
        if set(kind.counters) <= fields <= _list_fields(kind):
            found = find_counters(leaves, {state: kind})
            if len(found) == len(kind.counters) and any(_is_integer(leaves[x]) for x in found):
                return kind
    return None


def _may_be(kind: Kind, leaves: Leaves, state: Name, fields: set[str]) -> bool:
    """Whether these can be the fields of a kind that has no counters, but integers as options."""
    if not fields <= _list_fields(kind):
        return False
    return all(map(_is_integer, names.select_under(leaves, (*state, OPTIONS)).values()))


def _list_fields(kind: Kind) -> set[str]:
    return {INNER, OPTIONS, *(slot.path[0] for slot in kind.slots)}


def _is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.integer)
