"""The params in full precision, read from an optimizer state."""

from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts import masters
from ampgrad._state import (
    LocalSGDState,
    MasterWeightsState,
    all_states,
    optimizer_state,
    required_states,
    unboxed,
)


def master_params(opt_state: Any, params: Tree) -> Tree:
    """Returns `params` in full precision, for evaluation or export.

    Args:
        opt_state: A state that holds master weights, or the `nnx.Optimizer` or `TrainState`
            around it. With replicas, call this before `unreplicate`.
        params: The current params; for NNX, `nnx.state(model, nnx.Param)`.
    """
    required_states(opt_state, MasterWeightsState, "master weights")

    def master(path: jax.tree_util.KeyPath, kept: jax.Array, param: Any) -> jax.Array:
        masters.require_fit(f"params{jax.tree_util.keystr(path)}", kept, param)
        return masters.current(param, kept)

    return trees.widened_with(master, params, masters_in(opt_state), "a master")


def anchor_params(opt_state: Any, params: Tree) -> Tree:
    """Returns the shared model of DiLoCo and its kin, in at least fp32, for evaluation or export.

    It is equal on all replicas, and does not hold the steps since the last sync. Params that `mask`
    keeps local are taken from `params`.

    Args:
        opt_state: The state of a local SGD with `outer`, `codec` or `delay`, or the `nnx.Optimizer`
            or `TrainState` around it.
        params: The current params; for NNX, `nnx.state(model, nnx.Param)`.
    """
    states = [
        state
        for state in all_states(optimizer_state(opt_state))
        if isinstance(state, LocalSGDState) and "anchor" in state.options
    ]
    anchors = {
        name: (anchor, jnp.max(unboxed(state.replicas)) > 0)
        for state in states
        for name, anchor in trees.by_name(state.options["anchor"]).items()
    }
    if not states:
        raise ValueError(
            "opt_state holds no anchor, which only local SGD with `outer`, `codec` or `delay` "
            "keeps. Otherwise the shared model is ampgrad.unreplicate(params, mean=True)."
        )

    kept = masters_in(opt_state)

    def shared(path: jax.tree_util.KeyPath, entry: tuple[Any, Any], param: Any) -> Any:
        anchor, is_taken = entry
        if anchor.shape != jnp.shape(param):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(param)}, but its anchor "
                f"has shape {anchor.shape}. Pass params and state both replicated, or neither."
            )
        master = kept.get(trees.leaf_name(path))
        first = dtypes.widened(param) if master is None else masters.current(param, master)
        return jnp.where(is_taken, anchor, first)

    return trees.widened_with(shared, params, anchors, "an anchor")


def masters_in(opt_state: Any) -> Leaves:
    """What is kept beside each 16-bit param, by all the master weights in a state."""
    return {
        name: kept
        for state in all_states(optimizer_state(opt_state))
        if isinstance(state, MasterWeightsState)
        for name, kept in trees.by_name(state.masters).items()
    }
