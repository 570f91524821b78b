"""The same training step, written with ampgrad and with each peer.

Every state is a tuple that starts with the params.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale
from optax.experimental import aggregating

import ampgrad
from benchmarks.measure import Step

WINDOW = 8
INITIAL_SCALE = 2.0**10  # Low enough that no contender gains time by skipping a step.
ADAMW = optax.adamw(1e-3)
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
LEAN_STORAGES = {8: "remainder8", 4: "stochastic"}  # By the bits of the optimizer's state.

Loss = Callable[[Any, Any], jax.Array]


def step_by_update(tx: Any) -> Step:
    def step(state: Any, grads: Any) -> Any:
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    return step


def step_directly(tx: Any) -> Step:
    """Makes a step by `apply_gradients`. For a peer's optimizer, that is a plain update."""
    return lambda state, grads: ampgrad.apply_gradients(tx, grads, state[1], state[0])


def make_lean(inner: Any, bits: int, seed: int = 0, **settings: Any) -> Any:
    """Stores the state and the masters in fewer bits. AdamW then takes 7 or 5 bytes per param."""
    compact = ampgrad.compact_state(inner, bits, seed=seed)
    return ampgrad.mixed_precision(compact, storage=LEAN_STORAGES[bits], seed=seed, **settings)


def prepare_optimizer(tx: Any, params: Any) -> tuple[Step, Any]:
    return step_directly(tx), (params, tx.init(params))


def prepare_ampgrad(inner: Any, every: int, loss: Loss, params: Any) -> tuple[Step, Any]:
    tx = ampgrad.mixed_precision(inner, every=every, initial_scale=INITIAL_SCALE)
    apply, state = prepare_optimizer(tx, params)

    def step(state: Any, batch: Any) -> Any:
        return apply(state, ampgrad.value_and_grad(loss, state[1])(state[0], batch)[1])

    return step, state


def prepare_dynamic_scale(tx: Any, loss: Loss, params: Any, *, branch: bool) -> tuple[Step, Any]:
    """Makes a step that skips by selecting, as in Flax's guide, or by the often faster `cond`."""
    apply, state = prepare_optimizer(tx, params)

    def step(state: Any, batch: Any) -> Any:
        old = state[:2]
        scale, finite, _, grads = state[2].value_and_grad(loss)(old[0], batch)
        if branch:
            return *jax.lax.cond(finite, lambda: apply(old, grads), lambda: old), scale
        return *optax.tree.where(finite, apply(old, grads), old), scale

    counters: Any = {"scale": jnp.float32(INITIAL_SCALE), "fin_steps": jnp.int32(0)}
    return step, (*state, DynamicScale(**counters))


def prepare_jmp(tx: Any, loss: Loss, params: Any) -> tuple[Step, Any]:
    import jmp  # Here, so that the benchmarks that do not race it run without it.

    apply, state = prepare_optimizer(tx, params)

    def step(state: Any, batch: Any) -> Any:
        # The state holds the scale's leaves: jmp's class cannot be compiled ahead of time.
        old, scale = state[:2], jmp.DynamicLossScale(*state[2])
        grads = scale.unscale(jax.grad(lambda p: scale.scale(loss(p, batch)))(old[0]))
        finite = jmp.all_finite(grads)
        new = jmp.select_tree(finite, apply(old, grads), old)
        return *new, jax.tree.leaves(scale.adjust(finite))

    return step, (*state, [jnp.float32(INITIAL_SCALE), jnp.int32(0)])


def prepare_scalers(inner: Any, loss: Loss, params: Any) -> dict[str, tuple[Step, Any]]:
    """Prepares each way of loss scaling, with no accumulation, on fp32 params."""
    return {
        "ampgrad, fp32 params": prepare_ampgrad(inner, 1, loss, params),
        "DynamicScale, select": prepare_dynamic_scale(inner, loss, params, branch=False),
        "DynamicScale, cond": prepare_dynamic_scale(inner, loss, params, branch=True),
        "jmp": prepare_jmp(inner, loss, params),
    }


def wrap_in_multi_steps(inner: Any, **settings: Any) -> Any:
    return optax.MultiSteps(inner, WINDOW, **settings).gradient_transformation()


def aggregate(inner: Any) -> Any:
    return aggregating.process(optax.identity(), aggregating.accumulate_avg_updates(WINDOW), inner)


def skip_unless_finite(inner: Any) -> Any:
    return optax.apply_if_finite(inner, max_consecutive_errors=100)


def require_same_params(states: dict[str, Any], initial: Any, tolerance: float) -> None:
    """Raises unless all contenders moved the params alike, without which a time means nothing."""

    def movement(state: Any) -> Any:
        is_half = jax.tree.leaves(state[0])[0].dtype != jnp.float32
        params = ampgrad.master_params(state[1], state[0]) if is_half else state[0]
        return optax.tree.sub(params, initial)

    reference = movement(next(iter(states.values())))
    for name, state in states.items():
        error = optax.tree.norm(optax.tree.sub(movement(state), reference))
        if not (error := error / optax.tree.norm(reference)) <= tolerance:
            raise RuntimeError(f"{name} ended {error:.1%} away from the first contender.")
