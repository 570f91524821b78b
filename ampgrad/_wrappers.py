"""Finds the wrappers' states in a tree, by their types or, where those are lost, their layout.

Checkpoints and `nnx.state` keep no types. A field's name alone never decides, since a param may
have any name.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._state import (
    AccumulateState,
    AverageState,
    LocalSGDState,
    LossScaleState,
    MasterWeightsState,
    SpikeState,
    is_wrapper_state,
)

# The type of each state, by its name in the tree, outermost first.
Wrappers = dict[Name, type]

TITLES: dict[type, str] = {
    AccumulateState: "accumulate",
    MasterWeightsState: "master weights",
    AverageState: "average_params",
    LocalSGDState: "local_sgd",
    LossScaleState: "loss scale",
    SpikeState: "skip_spikes",
}
# The kinds that have counters, and the fields of any kind that hold more than one number.
COUNTED: list[Any] = [kind for kind in TITLES if kind is not MasterWeightsState]
ARRAYS = "masters", "average", "recent_norms", "recent_losses"
_INNER = "inner_state"


def counters(kind: Any) -> list[str]:
    """The fields that hold one number."""
    return [field for field in kind._fields if field not in (*ARRAYS, "options", _INNER)]


def counter_names(leaves: Collection[Name], state: Name, field: str) -> set[Name]:
    """The name of a counter among `leaves`, in a Flax variable or not; if it is there."""
    return {name for name in ((*state, field), (*state, field, "value")) if name in leaves}


def all_counters(leaves: Collection[Name], states: Wrappers) -> set[Name]:
    return {
        name
        for state, kind in states.items()
        for field in counters(kind)
        for name in counter_names(leaves, state, field)
    }


def of_kind(states: Wrappers, kind: type) -> list[Name]:
    return [state for state in states if states[state] is kind]


def optimizers(leaves: Collection[Name], states: Wrappers) -> set[Name]:
    """The subtrees that are known to be an optimizer's state."""
    return {*states, *(n[: n.index("opt_state") + 1] for n in leaves if "opt_state" in n)}


def find(tree: Tree, plain: Collection[Name] | None = None) -> Wrappers:
    """`plain` has the names that `tree` should have without its wrappers, if they are known."""
    found, leaves = dict(_by_type(tree, ())), names.stored_leaves(tree)
    typed, expected = set(found), _children(plain or ())
    nodes = _children({trees.path_name(path) for path, _ in _with_empty(tree)})
    for name, fields in sorted(_children(leaves).items(), key=lambda entry: len(entry[0])):
        if name in found or (place := place_of(name, found)) is None:
            continue
        if kind := _counted_kind(leaves, name, fields):
            found[name] = kind
        elif _may_keep_masters(leaves, name, fields) and not names.is_under(name, *typed):
            if plain is not None:
                is_state = not typed and not fields <= expected.get(place, set())
            else:  # Around a stateless optimizer, only its position or empty fields set it apart.
                holder = [key for key in name if not key.isdigit()][-1:]
                is_held = holder in (["opt_state"], [_INNER])
                has_inner = _INNER in nodes[name] and not typed
                is_state = "masters" in fields and (has_inner or is_held)
            if is_state:
                found[name] = MasterWeightsState
    return dict(sorted(found.items(), key=lambda entry: (len(entry[0]), entry[0])))


def place_of(name: Name, wrappers: Wrappers) -> Name | None:
    """What `name` would be without the wrappers; `None` for what a wrapper keeps for itself."""
    steps = [(key, name[:index] in wrappers) for index, key in enumerate(name)]
    if any(is_field and key != _INNER for key, is_field in steps):
        return None
    return tuple(key for key, is_field in steps if not is_field)


def own_leaves(leaves: Leaves, state: Name) -> Leaves:
    """What one wrapper keeps for itself, by the names within its state."""
    return {name: x for name, x in names.under(leaves, state).items() if name[0] != _INNER}


def option_keys(own: Collection[Name]) -> list[str]:
    return sorted({name[1] for name in own if name[0] == "options"})


def described(tree: Tree) -> list[str]:
    """The wrappers that shaped a tree, each with the options that keep state."""
    leaves, found = names.stored_leaves(tree), []
    for state, kind in find(tree).items():
        own = own_leaves(leaves, state)
        if options := option_keys(own):
            found.append(f"{TITLES[kind]} (with {' and '.join(options)})")
        elif own:
            found.append(TITLES[kind])
    return found


def _by_type(tree: Tree, prefix: Name) -> Iterator[tuple[Name, type]]:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_wrapper_state):
        if is_wrapper_state(node):
            name = prefix + trees.path_name(path)
            yield name, type(node)
            yield from _by_type(node.inner_state, (*name, _INNER))


def _with_empty(tree: Tree) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node))


def _children(leaves: Collection[Name]) -> dict[Name, set[str]]:
    children: dict[Name, set[str]] = {}
    for name in leaves:
        for index, key in enumerate(name):
            children.setdefault(name[:index], set()).add(key)
    return children


def _counted_kind(leaves: Leaves, state: Name, fields: set[str]) -> type | None:
    """A state has exactly its kind's counters, and unlike trained params, integers among them."""
    for kind in COUNTED:
        if set(counters(kind)) <= fields <= set(kind._fields):
            found = [counter_names(leaves, state, field) for field in counters(kind)]
            if all(found) and any(_is_integer(leaves[name]) for (name,) in found):
                return kind
    return None


def _may_keep_masters(leaves: Leaves, state: Name, fields: set[str]) -> bool:
    """Unlike a param of that name, its options are integers."""
    if not fields <= set(MasterWeightsState._fields):
        return False
    return all(map(_is_integer, names.under(leaves, (*state, "options")).values()))


def _is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.integer)
