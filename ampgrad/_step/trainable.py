"""Frozen params, which `None` hides from every part and from the optimizer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import dtypes, masks, trees
from ampgrad._base.trees import Tree
from ampgrad._leaves import require_same_structure
from ampgrad._parts.masters import MasterWeightsState
from ampgrad._parts.window.state import AccumulateState
from ampgrad._state.nesting import walk_states

_START_AGAIN = (
    "To train other params, call init() again, and keep the precision of the old masters with "
    "ampgrad.set_master_params."
)


def select_trained(mask: Any, params: Tree) -> Tree:
    """Returns `params`, with `None` for those that `mask` freezes."""
    if mask is None:
        return params
    trained = masks.select("trainable", mask, params)
    if not any(map(dtypes.is_inexact, jax.tree.leaves(trained))):
        raise ValueError("`trainable` marks no floating param. Make it True for those to train.")
    return trained


def hide_frozen(mask: Any, grads: Tree, params: Tree, state: Tree) -> tuple[Tree, Tree]:
    """Returns the gradients and the params, both in the structure that `init` saw."""
    if mask is None:
        return grads, params
    if params is None:
        raise ValueError("`trainable` needs the params. Call update(grads, opt_state, params).")
    require_same_structure(grads, params)
    trained = select_trained(mask, params)
    frozen = trees.name_leaves(params).keys() - trees.name_leaves(trained).keys()
    if kept := sorted(frozen & _find_kept(state)):
        raise ValueError(
            f"This state was made with {'/'.join(kept[0])!r} among the `trainable` params. "
            + _START_AGAIN
        )
    return None if grads is None else trees.arrange_like(trained, trees.name_leaves(grads)), trained


@contextlib.contextmanager
def explain_other_mask(init: Callable[[Tree], Tree], params: Tree, state: Tree) -> Iterator[None]:
    """Adds a note to an error if the state seems to be from another `trainable`.

    The state does not record its mask, so an optimizer is the first to stumble on another.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        with contextlib.suppress(TypeError, ValueError):
            fitting = jax.eval_shape(lambda: init(params))
            if other := sorted(_find_stateful(params, fitting) ^ _find_stateful(params, state)):
                error.add_note(
                    f"The state may have been made with another `trainable` for "
                    f"{'/'.join(other[0])!r}. {_START_AGAIN}"
                )
        raise


def make_zero_updates(params: Tree) -> Tree:
    """Returns updates that change nothing, since `optax.apply_updates` cannot skip a leaf.

    Only a negative zero leaves every float as it is.
    """

    def make_zero(param: Any) -> jax.Array | None:
        if not isinstance(param, jax.Array | np.ndarray | float) or dtypes.is_key(param):
            return None
        return jnp.full_like(param, -0.0 if dtypes.is_inexact(param) else 0)

    return jax.tree.map(make_zero, params)


def _find_stateful(params: Tree, state: Tree) -> set[trees.Name]:
    """Returns the names of the params for which `state` seems to have a leaf."""
    endings = {name[start:] for name in trees.name_leaves(state) for start in range(len(name))}
    return trees.name_leaves(params).keys() & endings


def _find_kept(state: Tree) -> set[trees.Name]:
    """Returns the names of the params that have a master or a sum."""
    kept = {}
    for own in walk_states(state):
        if isinstance(own, MasterWeightsState):
            kept |= trees.name_leaves(own.masters)
        elif isinstance(own, AccumulateState) and own.sums:
            kept |= trees.name_leaves(own.sums.gradient_sum)
    return set(kept)
