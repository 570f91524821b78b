"""Walks states that are nested in one another, and in the states of other transformations."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeAlias

import jax
import optax

from ampgrad._base.trees import Tree
from ampgrad._state.slots import KINDS, Place, get_kind


class Holder(Protocol):
    """A `TrainState` or an `nnx.Optimizer`."""

    @property
    def opt_state(self) -> optax.OptState: ...


StateOrHolder: TypeAlias = optax.OptState | Holder


def is_wrapper_state(node: Any) -> bool:
    return type(node) in KINDS


def get_opt_state(holder: Any) -> Tree:
    """Returns the state in an `nnx.Optimizer` or a `TrainState`, or any other argument as it is."""
    return getattr(holder, "opt_state", holder)


def find_outermost_states(tree: Tree) -> list[Any]:
    """Returns the wrappers' states in `tree` that lie inside no other."""
    return list(filter(is_wrapper_state, jax.tree.leaves(tree, is_leaf=is_wrapper_state)))


def walk_states(tree: Tree) -> Iterator[Any]:
    """Yields every wrapper's state in `tree`, each before those inside it."""
    for state in find_outermost_states(tree):
        yield state
        yield from walk_states(state.inner_state)


def find_states(tree: Tree, *places: Place) -> list[Any]:
    """Returns the states of the wrappers that run at one of these places, the outermost first."""
    return [state for state in walk_states(tree) if get_kind(state).place in places]


def find_skipping_states(tree: Tree) -> list[Any]:
    """Returns the states of the wrappers that may skip a step: the guards and local SGD."""
    return find_states(tree, Place.SYNC, Place.SCALE, Place.GUARD)


def get_layer(state: Any, cls: type) -> Any:
    """Returns the outermost state of this class among directly nested ones."""
    return state if isinstance(state, cls) else get_layer(state.inner_state, cls)


def replace_layer(state: Any, new: Any) -> Any:
    """Puts `new` in the place of the outermost state of its class."""
    if isinstance(state, type(new)):
        return new
    return state._replace(inner_state=replace_layer(state.inner_state, new))


def unnest(state: Any, depth: int) -> tuple[list[Any], Tree]:
    """Returns the outer `depth` states, each without its `inner_state`, and what lies inside."""
    layers = []
    for _ in range(depth):
        layers.append(state._replace(inner_state=None))
        state = state.inner_state
    return layers, state


def nest(layers: Iterable[Any], inner: Tree) -> Tree:
    """Undoes `unnest`. A layer that is `None` is left out."""
    for state in reversed([x for x in layers if x is not None]):
        inner = state._replace(inner_state=inner)
    return inner


def drop_wrappers(tree: Tree) -> Tree:
    """Replaces each wrapper's state with what lies inside it."""
    return jax.tree.map(
        lambda node: drop_wrappers(node.inner_state) if is_wrapper_state(node) else node,
        tree,
        is_leaf=is_wrapper_state,
    )


def require_states(opt_state: Any, cls: type, missing: str) -> list[Any]:
    """Returns the states of this class, or raises an error that says what is `missing`."""
    found = [state for state in walk_states(get_opt_state(opt_state)) if isinstance(state, cls)]
    if not found:
        kind = KINDS[cls]
        others = "or in mixed_precision, " if kind.place in (Place.MASTERS, Place.SCALE) else ""
        raise ValueError(
            f"opt_state holds no {missing}; it is a {type(opt_state).__name__}. Check the order of "
            f"the arguments. Wrap the optimizer in {kind.name}, {others}"
            "and pass the state from its init(). Restore a checkpoint with that state as the "
            "target: plain dicts are not recognised."
        )
    return found


def make_settings_error(made: str) -> ValueError:
    """Makes the error for a state whose layout does not fit the optimizer that it was given to."""
    return ValueError(
        f"This state was made {made}. Keep the old settings, or carry the optimizer over with "
        "ampgrad.adopt(tx.init(params), opt_state)."
    )


def unbox(field: Any) -> jax.Array:
    """Returns the array in a field, which `nnx.Optimizer` keeps inside a variable."""
    (array,) = jax.tree.leaves(field)
    return array
