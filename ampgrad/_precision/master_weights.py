"""fp32 copies of 16-bit params."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad._core import arguments, dtypes, trees
from ampgrad._core.stage import Call, Proposal
from ampgrad._core.state import MasterWeightsState, required_states
from ampgrad._core.trees import Tree
from ampgrad._core.wrapper import Wrapper, as_stage


def master_weights(
    inner: optax.GradientTransformation, *, storage: str = "float32"
) -> optax.GradientTransformationExtraArgs:
    """Trains an fp32 copy of each 16-bit param, so that small updates are not rounded away.

    `inner` sees the copies. The updates are fp32, and `optax.apply_updates` takes each param to its
    rounded master, which saturates rather than becoming inf. `update` needs `params`. A param that
    you change yourself, by loading weights for example, overrides its master.

    Args:
        inner: Any Optax transformation.
        storage: How masters are kept. `"float32"` takes 4 bytes per 16-bit param.

    Example:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.master_weights(optax.sgd(1.0))
        >>> param = jnp.bfloat16(1)
        >>> update, opt_state = tx.update(0.001, tx.init(param), param)
        >>> param = optax.apply_updates(param, update)
        >>> print(param, ampgrad.master_params(opt_state, param))
        1 0.999
    """
    arguments.one_of("storage", storage, ("float32",))
    return MasterWeights(as_stage(inner)).transformation()


def master_params(opt_state: Any, params: Tree) -> Tree:
    """Returns `params` in full precision, for evaluation or export.

    Args:
        opt_state: A state that holds master weights, or the `nnx.Optimizer` or `TrainState`
            around it. With replicas, call this before `unreplicate`.
        params: The current params; for NNX, `nnx.state(model, nnx.Param)`.
    """
    # By name, because under `optax.partition` each state holds only some of the leaves.
    unused = {
        trees.leaf_name(path): master
        for state in required_states(opt_state, MasterWeightsState, "master weights")
        for path, master in jax.tree.leaves_with_path(state.masters)
    }

    def full(path: jax.tree_util.KeyPath, param: Any) -> Any:
        master = unused.pop(trees.leaf_name(path), None)
        return dtypes.widened(param) if master is None else _current(path, master, param)

    result = jax.tree.map_with_path(full, params)
    if unused:
        raise ValueError(
            f"params has no leaf {'/'.join(next(iter(unused)))!r}, which has a master. Pass the "
            "tree that the optimizer was initialised on."
        )
    return result


@dataclasses.dataclass(frozen=True, eq=False)
class MasterWeights(Wrapper):
    state_type = MasterWeightsState

    def initial_state(self, params: Tree) -> MasterWeightsState:
        full = jax.tree.map(dtypes.widened, params)
        masters = jax.tree.map(lambda f, p: f if dtypes.is_narrow(p) else None, full, params)
        return MasterWeightsState(masters, options={}, inner_state=self.inner.initial_state(full))

    def step(self, call: Call, state: MasterWeightsState) -> tuple[Proposal, MasterWeightsState]:
        def seen_by_inner(path: jax.tree_util.KeyPath, grad: Any, master: Any, param: Any) -> Any:
            if master is not None:
                return _current(path, master, param)
            if dtypes.is_narrow(param) and grad is not None:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} is {param.dtype} but has no master, "
                    "because it was wider at init(). Cast the params before calling init()."
                )
            return param

        full = jax.tree.map_with_path(
            seen_by_inner, call.grads, state.masters, call.params, is_leaf=trees.is_absent
        )
        proposal, inner_state = self.inner.step(call._replace(params=full), state.inner_state)
        with jax.named_scope("master_weights"):
            masters = trees.map_all(
                lambda old, new: None if old is None else trees.typed_like(new, old),
                state.masters,
                proposal.targets(full),
            )
            updates = trees.map_present(
                lambda update, master, param: update if master is None else _reach(master, param),
                proposal.updates(full),
                masters,
                call.params,
            )
        return Proposal(updates), state._replace(masters=masters, inner_state=inner_state)


def _current(path: jax.tree_util.KeyPath, master: jax.Array, param: Any) -> jax.Array:
    """The master, except where the param was edited from outside."""
    name = f"params{jax.tree_util.keystr(path)}"
    if not dtypes.is_narrow(param):
        raise ValueError(
            f"{name} has a master but is now {dtypes.dtype_of(param)}, no longer 16-bit. Apply "
            "updates with optax.apply_updates, which casts; eqx.apply_updates does not. For "
            "Equinox: eqx.combine(optax.apply_updates(eqx.filter(model, eqx.is_inexact_array), "
            "updates), model)."
        )
    if master.shape != param.shape:
        raise ValueError(
            f"{name} has shape {param.shape}, but its master has shape {master.shape}. Pass params "
            "and state of the same model, both replicated or neither."
        )
    wide = dtypes.widened(param)
    return jnp.where(dtypes.rounded(master, param.dtype) == wide, master, wide)


def _reach(master: jax.Array, param: jax.Array) -> jax.Array:
    return dtypes.step_to(dtypes.rounded(master, param.dtype), param)
