"""The params in full precision, read from an optimizer state."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import dtypes, memory, trees
from ampgrad._base.trees import Leaves
from ampgrad._forms import shares
from ampgrad._parts import average, masters
from ampgrad._parts.average import AverageState
from ampgrad._parts.masters import MasterWeightsState
from ampgrad._state.nesting import (
    StateOrHolder,
    get_opt_state,
    require_states,
    unbox,
    walk_states,
)
from ampgrad._sync.state import LocalSGDState, is_detached

Params = TypeVar("Params")


def master_params(opt_state: StateOrHolder, params: Params) -> Params:
    """Returns `params` in full precision, for evaluation or export.

    Args:
        opt_state: A state that holds master weights, or the `nnx.Optimizer` or `TrainState`
            around it.
        params: The current params; for NNX, `nnx.state(model, nnx.Param)`.

    Returns:
        A tree like `params`, with each master in the place of its param. A 16-bit param that has no
        master, such as a frozen one, is cast to fp32.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx, param = ampgrad.master_weights(optax.sgd(0.001)), jnp.bfloat16(1)
        >>> param, opt_state = ampgrad.apply_gradients(tx, 1.0, tx.init(param), param)
        >>> print(param, ampgrad.master_params(opt_state, param))
        1 0.999
    """
    require_states(opt_state, MasterWeightsState, "master weights")
    opt_state = _join_shares(opt_state)

    def read_master(path: jax.tree_util.KeyPath, kept: jax.Array, param: Any) -> jax.Array:
        masters.require_fit(f"params{jax.tree_util.keystr(path)}", kept, param)
        return masters.read_master(param, memory.fetch_leaf(kept))

    return trees.widen_with(read_master, params, find_masters(opt_state), "a master")


def averaged_params(opt_state: StateOrHolder, params: optax.Params | None = None) -> optax.Params:
    """Returns the moving average that `average_params` keeps, in at least fp32.

    Args:
        opt_state: A state that holds an average, or the `nnx.Optimizer` or `TrainState` around it.
        params: The current params; for NNX, `nnx.state(model, nnx.Param)`. Those that have no
            average, such as frozen ones, are taken from here, and so is any edit since the last
            step, such as a mask.

    Returns:
        A tree like the params. Without `params`, it has `None` for each that has no average. The
        arrays are copies, so they outlive a state that is donated.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> params = {"frozen": jnp.float32(3), "trained": jnp.bfloat16(1)}
        >>> tx = ampgrad.average_params(optax.sgd(1.0), decay=0.5)
        >>> tx = ampgrad.mixed_precision(tx, trainable={"frozen": False, "trained": True})
        >>> grads = {"frozen": None, "trained": 0.002}
        >>> params, opt_state = ampgrad.apply_gradients(tx, grads, tx.init(params), params)
        >>> average = ampgrad.averaged_params(opt_state, params)
        >>> print(f"{average['frozen']:.3f} {average['trained']:.3f}")
        3.000 0.999
    """
    whole = _join_shares(opt_state)
    states = require_states(whole, AverageState, "average")
    if params is None and len(states) > 1:
        raise ValueError(
            f"opt_state holds {len(states)} averages, each of a part of the params. To join "
            "them, call averaged_params(opt_state, params)."
        )
    stored = {name: x for state in states for name, x in trees.name_leaves(state.average).items()}
    kept = memory.fetch(find_masters(whole))

    def read_param(path: jax.tree_util.KeyPath, own: jax.Array, param: Any) -> Any:
        if own.shape != jnp.shape(param):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(param)}, but its average "
                f"has shape {own.shape}. Pass params and state both replicated, or neither."
            )
        master = kept.get(trees.to_name(path))
        return param if master is None else masters.read_master(param, master)

    current = getattr(opt_state, "params", None) if params is None else params  # A TrainState's.
    if current is not None:
        current = trees.widen_with(read_param, current, stored, "an average")
    averages, now = {}, trees.name_leaves(current)
    for state in states:
        averages |= average.settle(memory.fetch(state._replace(inner_state=None)), kept, now)
    like = states[0].average if params is None else current
    return trees.replace_leaves(like, jax.tree.map(jnp.copy, averages))


def anchor_params(opt_state: StateOrHolder, params: Params) -> Params:
    """Returns the shared model of DiLoCo and its kin, in at least fp32, for evaluation or export.

    It does not hold the steps since the last sync. It is equal on all replicas, with `eager` only
    after `sync=True`. Params that `mask` keeps local are taken from `params`.

    Args:
        opt_state: The state of a local SGD that keeps an anchor, or the `nnx.Optimizer` or
            `TrainState` around it.
        params: The current params; for NNX, `nnx.state(model, nnx.Param)`.

    Returns:
        A tree like `params`, with the replica axis if that has one.

    Examples:
        >>> import ampgrad, jax, jax.numpy as jnp, optax
        >>> tx = ampgrad.diloco(optax.sgd(1.0), "replica", period=2)
        >>> params, grads = jnp.full(2, 5.0), jnp.array([1.0, 3.0])
        >>> update = jax.vmap(tx.update, axis_name="replica")
        >>> updates, opt_state = update(grads, jax.vmap(tx.init)(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> print(params, ampgrad.anchor_params(opt_state, params))
        [4. 2.] [5. 5.]
    """
    opt_state = _join_shares(opt_state)
    states = [
        state
        for state in walk_states(opt_state)
        if isinstance(state, LocalSGDState) and state.anchors_differ is not None
    ]
    anchors = {
        name: (anchor, is_detached(state) or jnp.max(unbox(state.replicas)) > 0)
        for state in states
        for name, anchor in trees.name_leaves(state.anchor).items()
    }
    if not states:
        raise ValueError(
            "opt_state holds no anchor, which only local SGD with `outer`, `codec` or `delay` "
            "keeps. Otherwise the shared model is ampgrad.unreplicate(params)."
        )

    kept = find_masters(opt_state)

    def read_anchor(path: jax.tree_util.KeyPath, entry: tuple[Any, Any], param: Any) -> Any:
        anchor, is_taken = memory.fetch(entry)
        if anchor.shape != jnp.shape(param):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(param)}, but its anchor "
                f"has shape {anchor.shape}. Pass params and state both replicated, or neither."
            )
        master = memory.fetch_leaf(kept.get(trees.to_name(path)))
        first = dtypes.widen(param) if master is None else masters.read_master(param, master)
        return jnp.where(is_taken, dtypes.widen(anchor), first)

    return trees.widen_with(read_anchor, params, anchors, "an anchor")


def _join_shares(opt_state: Any) -> Any:
    return shares.join(get_opt_state(opt_state))


def find_masters(opt_state: Any) -> Leaves:
    """Returns what is kept beside each 16-bit param, by all the master weights in a state."""
    return {
        name: kept
        for state in walk_states(get_opt_state(opt_state))
        if isinstance(state, MasterWeightsState)
        for name, kept in trees.name_leaves(state.masters).items()
    }
