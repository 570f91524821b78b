"""Every storage of the masters follows steps that are far below an ulp of the param."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import AXIS, assert_same_bits, at, launch, stacked

exhaustive = pytest.mark.exhaustive
RATE, STEPS = 1e-6, 1000
ADAM, SGD = optax.adam(RATE), optax.sgd(RATE)


def weights(dtype):
    return jnp.tile(jnp.array([0.15, -0.02, 0.4, 3e-5], dtype), (8, 1))


def distances(tx, start, gradient=1.0, direct=True):
    def step(_, carry):
        (params, state), grads = carry, jnp.full_like(start, gradient)
        if direct:
            return ampgrad.apply_gradients(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.lax.fori_loop(0, STEPS, step, (start, tx.init(start)))
    return start.astype(jnp.float32) - ampgrad.master_params(state, params)


@pytest.mark.parametrize(
    ("storage", "dtype", "inner", "direct"),
    [
        ("remainder8", "bfloat16", ADAM, True),
        ("kahan", "bfloat16", SGD, False),
        pytest.param("remainder8", "bfloat16", SGD, False, marks=exhaustive),
        pytest.param(
            "remainder8", "bfloat16", optax.chain(SGD, optax.ema(0)), True, marks=exhaustive
        ),
        pytest.param("kahan", "bfloat16", ADAM, True, marks=exhaustive),
        pytest.param("kahan", "float16", ADAM, True, marks=exhaustive),
        pytest.param("remainder", "bfloat16", ADAM, True, marks=exhaustive),
    ],
)
def test_each_weight_moves_as_far_as_its_steps_add_up_to(storage, dtype, inner, direct):
    tx = ampgrad.master_weights(inner, storage=storage)
    found = jax.jit(lambda x: distances(tx, x, direct=direct))(weights(dtype))
    np.testing.assert_allclose(found, RATE * STEPS, rtol=0.04)


@exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_storage_does_so_on_average(dtype):
    tx = ampgrad.master_weights(ADAM, storage="stochastic")
    found = jax.jit(lambda x: distances(tx, x))(jnp.full(8192, 0.15, dtype))
    assert found.mean() == pytest.approx(RATE * STEPS, rel=0.04)


@exhaustive
@pytest.mark.parametrize("storage", ["remainder8", "kahan"])
@pytest.mark.parametrize("period", [1, 10])
def test_replicas_move_by_their_mean_and_end_alike(storage, period):
    tx = ampgrad.master_weights(ampgrad.local_sgd(SGD, AXIS, period), storage=storage)
    train = launch(lambda x, gradient: distances(tx, x, gradient), 2, "vmap")
    found = train(stacked(weights("bfloat16"), 2), jnp.array([0.5, 1.5]))
    assert_same_bits(at(found, 0), at(found, 1))
    assert found.mean() == pytest.approx(RATE * STEPS, rel=0.1)


def test_only_an_optimizer_without_a_count_gets_one():
    params = weights("bfloat16")
    counted, plain = (ampgrad.master_weights(x, storage="remainder8") for x in (ADAM, SGD))
    assert counted.init(params).options == {}
    with pytest.raises(ValueError, match="adopt"):
        plain.update(params, plain.init(params)._replace(options={}), params)
