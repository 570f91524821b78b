"""The innermost stage: the user's own Optax transformation, behind a gate."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad._core import dtypes, trees
from ampgrad._core.gate import gate
from ampgrad._core.in_place import overwriting_gradients
from ampgrad._core.stage import Call, Proposal
from ampgrad._core.state import (
    AccumulateState,
    LocalSGDState,
    all_states,
    is_wrapper_state,
    outermost_states,
)
from ampgrad._core.trees import Tree

RELAY_ARGUMENT = "ampgrad_relay"


@dataclasses.dataclass
class Relay:
    """Carries `Call.active` through a foreign transformation to the wrappers that it hides."""

    active: Any
    reached: set[tuple[str, ...]] = dataclasses.field(default_factory=set)  # Leaves they update.


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """Runs `tx` on params of at least fp32, unless it hides a wrapper, which needs the real ones.

    On fp16 params, Adam would keep fp16 moments, and the second would underflow to zero.
    """

    tx: optax.GradientTransformationExtraArgs

    def initial_state(self, params: Tree) -> Tree:
        hides_wrapper = any(map(dtypes.is_narrow, jax.tree.leaves(params))) and outermost_states(
            jax.eval_shape(lambda: self.tx.init(params))
        )
        if not hides_wrapper:
            params = jax.tree.map(dtypes.widened, params)
        # Some optimizers keep the params they are given, and a shared buffer cannot be donated.
        params = jax.tree.map(lambda p: jnp.copy(p) if isinstance(p, jax.Array) else p, params)
        return jax.tree.map(_strongly_typed, self.tx.init(params))

    def step(self, call: Call, state: Tree) -> tuple[Proposal, Tree]:
        if call.active is not True and any(
            isinstance(hidden, AccumulateState | LocalSGDState) for hidden in all_states(state)
        ):
            return self._step_without_gate(call, state)
        updates, state = gate(
            call.active,
            lambda carry: self._run(call._replace(grads=carry[0]), carry[1]),
            (call.grads, state),
        )
        return Proposal(trees.zero_unless(call.active, updates)), state

    def _run(self, call: Call, state: Tree) -> tuple[Tree, Tree]:
        params = call.params
        if not outermost_states(state):
            params = jax.tree.map(dtypes.widened, params)
        grads = _with_stand_ins(call, state)
        with jax.named_scope("inner_optimizer"):
            updates, state = overwriting_gradients(
                lambda g: self.tx.update(g, state, params, **call.extra_args), grads
            )
        return trees.map_present(lambda _, update: update, call.grads, updates), state

    def _step_without_gate(self, call: Call, state: Tree) -> tuple[Proposal, Tree]:
        """A hidden wrapper may communicate, so `tx` always runs, and the rest of it is undone."""
        relay = Relay(call.active)
        extra_args = call.extra_args | {RELAY_ARGUMENT: relay}
        updates, stepped = self._run(call._replace(extra_args=extra_args), state)
        if not relay.reached:
            raise ValueError(
                "`weight` cannot reach an inner accumulate or local_sgd, because a transformation "
                "around it drops extra arguments. Move that transformation inside the wrapper."
            )
        updates = jax.tree.map_with_path(
            lambda path, update: (
                update
                if trees.leaf_name(path) in relay.reached
                else trees.zero_unless(call.active, update)
            ),
            trees.typed_like(updates, call.grads),
        )
        return Proposal(updates), _keep_unless(call.active, trees.typed_like(stepped, state), state)


def _with_stand_ins(call: Call, state: Tree) -> Tree:
    """Optax needs a gradient wherever it keeps state, so absent ones become zeros there."""
    if not any(map(trees.is_absent, jax.tree.leaves(call.grads, is_leaf=trees.is_absent))):
        return call.grads
    names = [trees.leaf_name(path) for path, _ in jax.tree.leaves_with_path(state)]
    endings = {name[start:] for name in names for start in range(len(name))}

    def stand_in(path: jax.tree_util.KeyPath, grad: Any, param: Any = None) -> Any:
        if isinstance(grad, trees.Untrained):
            return jnp.zeros(grad.shape, jnp.float32)
        if grad is None and hasattr(param, "shape") and trees.leaf_name(path) in endings:
            return jnp.zeros_like(param, jnp.float32)
        return grad

    return trees.map_with_params(stand_in, call.grads, call.params)


def _keep_unless(active: Any, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(
        lambda new, old: new if is_wrapper_state(new) else jnp.where(active, new, old),
        new,
        old,
        is_leaf=is_wrapper_state,
    )


def _strongly_typed(leaf: Any) -> Any:
    """A weak type would turn strong in the first step, and the second would compile again."""
    if dtypes.dtype_of(leaf) is None or not jax.typeof(leaf).weak_type:
        return leaf
    return lax.convert_element_type(leaf, dtypes.dtype_of(leaf))
