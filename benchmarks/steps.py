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


def by_update(tx: Any) -> Step:
    def step(state: Any, grads: Any) -> Any:
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    return step


def by_apply_gradients(tx: Any) -> Step:
    """For a peer's optimizer, this is the same as `by_update`."""
    return lambda state, grads: ampgrad.apply_gradients(tx, grads, state[1], state[0])


def lean(inner: Any, bits: int, seed: int = 0, **settings: Any) -> Any:
    """AdamW then takes 7 or 5 bytes per param."""
    compact = ampgrad.compact_state(inner, bits, seed=seed)
    return ampgrad.mixed_precision(compact, storage=LEAN_STORAGES[bits], seed=seed, **settings)


def given_gradients(tx: Any, params: Any) -> tuple[Step, Any]:
    return by_apply_gradients(tx), (params, tx.init(params))


def with_ampgrad(inner: Any, every: int, loss: Loss, params: Any) -> tuple[Step, Any]:
    tx = ampgrad.mixed_precision(inner, every=every, initial_scale=INITIAL_SCALE)
    apply, state = given_gradients(tx, params)

    def step(state: Any, batch: Any) -> Any:
        return apply(state, ampgrad.value_and_grad(loss, state[1])(state[0], batch)[1])

    return step, state


def with_dynamic_scale(tx: Any, loss: Loss, params: Any, *, branch: bool) -> tuple[Step, Any]:
    """Flax's guide skips a step by selecting; `lax.cond` is often faster."""
    apply, state = given_gradients(tx, params)

    def step(state: Any, batch: Any) -> Any:
        old = state[:2]
        scale, finite, _, grads = state[2].value_and_grad(loss)(old[0], batch)
        if branch:
            return *jax.lax.cond(finite, lambda: apply(old, grads), lambda: old), scale
        return *optax.tree.where(finite, apply(old, grads), old), scale

    counters: Any = {"scale": jnp.float32(INITIAL_SCALE), "fin_steps": jnp.int32(0)}
    return step, (*state, DynamicScale(**counters))


def with_jmp(tx: Any, loss: Loss, params: Any) -> tuple[Step, Any]:
    import jmp  # Here, so that the benchmarks that do not race it run without it.

    apply, state = given_gradients(tx, params)

    def step(state: Any, batch: Any) -> Any:
        # The state holds the scale's leaves: jmp's class cannot be compiled ahead of time.
        old, scale = state[:2], jmp.DynamicLossScale(*state[2])
        grads = scale.unscale(jax.grad(lambda p: scale.scale(loss(p, batch)))(old[0]))
        finite = jmp.all_finite(grads)
        new = jmp.select_tree(finite, apply(old, grads), old)
        return *new, jax.tree.leaves(scale.adjust(finite))

    return step, (*state, [jnp.float32(INITIAL_SCALE), jnp.int32(0)])


def scaling_contenders(inner: Any, loss: Loss, params: Any) -> dict[str, tuple[Step, Any]]:
    """Loss scaling with no accumulation, on fp32 params."""
    return {
        "ampgrad, fp32 params": with_ampgrad(inner, 1, loss, params),
        "DynamicScale, select": with_dynamic_scale(inner, loss, params, branch=False),
        "DynamicScale, cond": with_dynamic_scale(inner, loss, params, branch=True),
        "jmp": with_jmp(inner, loss, params),
    }


def multi_steps(inner: Any, **settings: Any) -> Any:
    return optax.MultiSteps(inner, WINDOW, **settings).gradient_transformation()


def aggregated(inner: Any) -> Any:
    return aggregating.process(optax.identity(), aggregating.accumulate_avg_updates(WINDOW), inner)


def if_finite(inner: Any) -> Any:
    return optax.apply_if_finite(inner, max_consecutive_errors=100)


def require_same_params(states: dict[str, Any], initial: Any, tolerance: float) -> None:
    """A time means nothing unless every contender moved the params the same way."""

    def movement(state: Any) -> Any:
        is_half = jax.tree.leaves(state[0])[0].dtype != jnp.float32
        params = ampgrad.master_params(state[1], state[0]) if is_half else state[0]
        return optax.tree.sub(params, initial)

    reference = movement(next(iter(states.values())))
    for name, state in states.items():
        error = optax.tree.norm(optax.tree.sub(movement(state), reference))
        if not (error := error / optax.tree.norm(reference)) <= tolerance:
            raise RuntimeError(f"{name} ended {error:.1%} away from the first contender.")
