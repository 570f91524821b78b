"""Derivatives through a step, as in meta-learning, and through `value_and_grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import AXIS, IN_BOTH_WAYS, NAN, assert_close, launch, make_mesh, stepped


@pytest.mark.parametrize("excess", [lambda x: x, jax.nn.relu], ids=["two_sided", "one_sided"])
def test_a_gradient_penalty_backs_off_until_its_inner_gradient_fits(excess):
    tx, x = ampgrad.mixed_precision(optax.sgd(0.1)), jnp.ones((2, 2), jnp.float16)

    @jax.jit
    def step(w, state):
        def penalty(w):
            _, dx = ampgrad.value_and_grad(lambda x: (x @ w).sum(), state)(x)
            return jnp.mean(excess(dx - 1) ** 2)

        return stepped(tx, w, ampgrad.value_and_grad(penalty, state)(w)[1], state)

    w = jnp.full((2, 2), 4, jnp.float16)
    carry = w, tx.init(w)
    for _ in range(4):  # The inner gradient is 8, which fits from a scale of 4,096 down.
        carry = step(*carry)
    assert ampgrad.metrics(carry[1])["skipped_steps"] == 3
    assert_close(ampgrad.master_params(*carry[::-1]), np.full((2, 2), 3.3))


@IN_BOTH_WAYS
@pytest.mark.parametrize("every", [1, 2])
def test_maml_over_a_batch_of_tasks(every, direct):
    tx = ampgrad.mixed_precision(optax.sgd(0.25), every=every, loss_scale=1)

    def adapted_loss(param, target):
        param, _ = stepped(tx, param, param - target, direct=direct, flush=target > 0)
        return (param - target) ** 2 / 2

    def mean_loss(param):
        return jax.vmap(adapted_loss, (None, 0))(param, jnp.array([1.0, 3.0])).mean()

    assert jax.jit(jax.grad(mean_loss))(0.0) == -1.125


@IN_BOTH_WAYS
@pytest.mark.parametrize(
    ("storage", "dtype"),
    [
        ("float32", jnp.bfloat16),
        ("float32", jnp.float16),
        ("remainder", jnp.bfloat16),
        ("kahan", jnp.float16),
        ("stochastic", jnp.float16),
    ],
)
def test_rounding_passes_derivatives_on(storage, dtype, direct):
    """From 0, so that fp16 is subnormal, and with a state that was made outside the function."""
    start = jnp.zeros((), dtype)
    state = ampgrad.master_weights(optax.sgd(1.0), storage=storage).init(start)

    def trained(param, rate):
        tx, carry = ampgrad.master_weights(optax.sgd(rate), storage=storage), (param, state)
        for _ in range(2):
            carry = stepped(tx, carry[0], 0.5, carry[1], direct=direct)
        return carry[0].astype(jnp.float32)

    assert jax.jit(jax.grad(trained, (0, 1)))(start, 2.0**-20) == (1, -1)


def test_masters_keep_a_derivative_in_full_precision():
    tx = ampgrad.master_weights(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(1e-3)))

    def trained(param):
        def step(carry, _):
            return stepped(tx, carry[0], 0.0, carry[1], direct=True), None

        (param, state), _ = jax.lax.scan(step, (param, tx.init(param)), length=100)
        return ampgrad.master_params(state, param)

    _, slope = jax.jvp(trained, (jnp.bfloat16(1),), (jnp.bfloat16(1),))
    assert slope == pytest.approx(0.999**100, rel=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "launcher"),
    [
        (lambda tx: ampgrad.local_sgd(tx, AXIS, 1, codec="bf16"), "vmap"),
        (lambda tx: ampgrad.local_sgd(tx, AXIS, 1, codec=ampgrad.quantize(4)), "per_replica"),
        (lambda tx: ampgrad.accumulate(tx, 1, axis_name=AXIS, codec="bf16"), "shard_map"),
    ],
)
def test_a_codec_has_the_derivative_of_the_exact_mean(wrap, launcher):
    def one_replica(rate, grad):
        return stepped(wrap(optax.sgd(rate)), 0 * grad, grad)[0]

    def trained(rate):
        return launch(one_replica, 2, launcher)(jnp.full(2, rate), jnp.array([1.0, 3.0]))[0]

    assert jax.grad(trained)(0.5) == -2


def test_a_skipped_first_step_of_adam_has_derivative_zero():
    def trained(rate):
        tx = ampgrad.static_loss_scale(optax.adam(rate), 1)
        param, state = stepped(tx, rate * 0, jnp.float32(NAN))
        return stepped(tx, param, 2.0, state)[0]

    assert jax.jit(jax.grad(trained))(0.1) == pytest.approx(-1, rel=1e-4)


@pytest.mark.parametrize("cotangent", [1e-9, 1e-6, 1e3])
def test_fp16_does_not_limit_a_derivative_through_the_masters(cotangent):
    def trained(rate):
        tx, param = ampgrad.master_weights(optax.sgd(rate)), jnp.float16(1)
        carry = stepped(tx, param, 1.0)
        param, state = stepped(tx, carry[0], 1.0, carry[1], direct=True)
        return cotangent * ampgrad.master_params(state, param)

    assert jax.jit(jax.grad(trained))(0.01) == pytest.approx(-2 * cotangent, rel=1e-6)


def test_under_shard_map_replicas_that_skip_alone_may_share_their_rate():
    @jax.shard_map(mesh=make_mesh((2,)), in_specs=(jax.P(), jax.P(AXIS)), out_specs=jax.P(AXIS))
    def trained(rate, grads):
        return stepped(ampgrad.mixed_precision(optax.sgd(rate)), 0 * grads, grads)[0]

    assert jax.jit(jax.grad(lambda rate: trained(rate, jnp.array([1.0, 3.0])).sum()))(0.5) == -4
