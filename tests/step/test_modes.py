"""JAX's strict and debugging modes must find nothing to object to in a clean run."""

import jax
import jax.numpy as jnp
import optax
import pytest

import ampgrad
from tests.support import AXIS, assert_close, stepped

INNER = optax.chain(ampgrad.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.5))
WINDOW = ampgrad.mixed_precision(INNER, every=2, track_overflows=True, initial_scale=8)
RULE = ampgrad.quadratic_sync_rule(lambda step: 0.1 * (1 - jnp.minimum(step, 1).astype(float)), 0.1)
STACKS = {
    "data_parallel": ampgrad.mixed_precision(
        INNER,
        every=2,
        axis_name=AXIS,
        codec=ampgrad.quantize(4),
        storage="kahan",
        loss_scale=1,
        check="result",
    ),
    "adaptive": ampgrad.adaptive_local_sgd(WINDOW, AXIS, 1, sync_state={"trace": 1}),
    "streaming": ampgrad.diloco(WINDOW, AXIS, 2, fragments=2, delay=1, mix=0.5, codec="bf16"),
    "slowmo": ampgrad.slowmo(
        ampgrad.mixed_precision(INNER, storage="stochastic", loss_scale=1), AXIS, RULE
    ),
}
PARAMS = {"half": jnp.full((2, 3), 3, jnp.float16), "single": jnp.ones(())}


def loss_fn(params, rows):
    return (params["half"].astype(jnp.float32) * rows).mean() * params["single"]


def one_replica(tx, rows):
    carry = PARAMS, tx.init(PARAMS)
    for direct in False, True:
        differentiate = ampgrad.value_and_grad(
            loss_fn, carry[1], microbatches=2, weight=lambda rows: rows.sum()
        )
        loss, grads = differentiate(carry[0], rows)
        extra_args = {"value": loss, "weight": 3, "sync": direct}
        if direct:
            carry = ampgrad.apply_gradients(tx, grads, carry[1], carry[0], **extra_args)
        else:  # Strict promotion refuses the fp16 + fp32 in `optax.apply_updates`.
            updates, state = tx.update(grads, carry[1], carry[0], **extra_args)
            moved = optax.apply_updates(optax.tree.cast(carry[0], jnp.float32), updates)
            carry = optax.tree.cast_like(moved, PARAMS), state
    return ampgrad.master_params(carry[1], carry[0]), ampgrad.metrics(carry[1])["applied"]


def train(tx):
    rows = jnp.arange(1.0, 25).reshape(2, 4, 3)
    return jax.vmap(lambda rows: one_replica(tx, rows), axis_name=AXIS)(rows)


@pytest.mark.slow
@pytest.mark.parametrize("tx", STACKS.values(), ids=STACKS)
def test_the_step_needs_no_implicit_promotion(tx):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params, _ = jax.eval_shape(lambda: train(tx))
    assert params["half"].dtype == jnp.float32


@pytest.mark.slow
def test_no_tracer_leaks():
    """On a small stack, since the checker searches the heap after every trace."""
    tx = ampgrad.mixed_precision(optax.scale(-1.0), every=2)
    state = tx.init(1.0)
    with jax.checking_leaks():
        update, _ = jax.eval_shape(tx.update, 1.0, state, 1.0)
    assert update.shape == ()


def test_a_key_in_the_state_is_not_reused(platform):
    tx = ampgrad.mixed_precision(optax.noisy_sgd(1.0, key=0), every=2, check="result")
    with jax.debug_key_reuse(True):
        _, state = jax.jit(tx.update)(1.0, tx.init(1.0), 1.0, flush=True)
    assert ampgrad.metrics(state)["applied"]


@pytest.mark.slow
@pytest.mark.parametrize("tx", STACKS.values(), ids=STACKS)
@pytest.mark.quick_cases("adaptive")
def test_no_operation_makes_a_nan_or_an_inf(tx):
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        params, applied = train(tx)
    assert applied.all()
    assert_close(params["single"][0], params["single"][1])
    assert params["single"][0] < 1


@pytest.mark.slow
def test_a_window_of_padding_makes_no_nan():
    with jax.disable_jit(), jax.debug_nans(True):
        _, state = stepped(WINDOW, 1.0, 0.0, weight=0, value=0.0, flush=True)
    assert ampgrad.metrics(state)["windows"] == 1
