"""What a leaf or a function is called, or is wrapped in, never changes the maths."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import AXIS, SGD, assert_close, at, run_replicas, stacked


@pytest.mark.parametrize("name", ["layer_scale", "input_scale", "scale"])
def test_a_param_of_a_module_called_fp8_is_trained(name):
    tx, params = ampgrad.mixed_precision(optax.sgd(0.1)), {"Fp8Block_0": {name: 1.0}}
    state = tx.init(params)
    _, grads = ampgrad.value_and_grad(lambda params: params["Fp8Block_0"][name], state)(params)
    assert_close(ampgrad.apply_gradients(tx, grads, state, params)[0], {"Fp8Block_0": {name: 0.9}})


class Heads(NamedTuple):
    value: float  # Flax's boxes have a field of this name.
    policy: float


@pytest.mark.parametrize(
    "params",
    [
        {"w": 0.0, "mu": {"w": 0.0}},
        {"w": 0.0, "nu": {"w": 0.0}, "count": 0.0},
        {"mu": 0.0, "0": {"mu": 0.0, "nu": 0.0}},
        Heads(0.0, 0.0),
    ],
)
def test_sync_state_averages_the_named_field_of_every_param_and_no_other(params):
    tx = ampgrad.local_sgd(optax.adam(0.1), AXIS, 1, sync_state={"mu": 1})
    grads = jax.tree.map(lambda _: jnp.array([[1.0], [3.0]]), params)
    adam, _ = ampgrad.inner_state(
        run_replicas(tx, stacked(params, 2), grads, launcher="vmap").state
    )
    assert_close(adam.mu, jax.tree.map(lambda _: np.array([0.2, 0.2]), params))
    assert_close(adam.nu, jax.tree.map(lambda _: np.array([0.001, 0.009]), params))


def test_sync_state_does_not_take_the_loss_scale_for_a_field():
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD), AXIS, 1, sync_state={"loss_scale": 1})
    with pytest.raises(ValueError, match="no floating field"):
        tx.init({"loss_scale": 1.0})


def test_params_that_would_share_their_outer_momentum_are_refused():
    with pytest.raises(ValueError, match="Rename one"):
        ampgrad.diloco(SGD, AXIS).init({"a.b": 1.0, "a": {"b": 1.0}})


RULE = ampgrad.quadratic_sync_rule(optax.linear_schedule(0.1, 0.0, 20), 0.2, total_steps=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    "period",
    [RULE, lambda step: RULE(step), jax.jit(RULE), lambda step: jnp.minimum(RULE(step), 100)],
    ids=["bare", "lambda", "jit", "capped"],
)
def test_the_quadratic_rule_is_held_for_a_period_wherever_it_is_called(period):
    tx = ampgrad.local_sgd(SGD, AXIS, period)
    synced = run_replicas(tx, jnp.zeros(2), jnp.ones((2, 20)), launcher="vmap").metrics["synced"]
    assert (np.flatnonzero(synced[0]) + 1).tolist() == [4, 10, 20]


def test_a_schedule_and_an_optimizer_that_need_numbers_run_outside_jit():
    inner = optax.stateless(lambda grad, _: -grad if grad > 0 else 0 * grad)
    tx = ampgrad.mixed_precision(inner, every=lambda window: 1 if window < 3 else 2)
    update, state = tx.update(2.0, tx.init(1.0), 1.0)
    assert update == -2
    assert tx.update(jnp.nan, state, 1.0)[0] == 0


@pytest.mark.parametrize("params", [{"w": jnp.ones(2), "b": 1.0}, Heads(1.0, 1.0)])
def test_a_sync_that_flatten_hides_reaches_every_leaf(params):
    tx = ampgrad.accumulate(optax.flatten(ampgrad.local_sgd(SGD, AXIS, 1)), 1)
    grads = jax.tree.map(lambda x: x.at[0].set(0), stacked(stacked(params, 1), 2))
    result = run_replicas(tx, stacked(params, 2), grads)
    assert_close(at(result.params, slice(None), 0), stacked(optax.tree.scale(0.5, params), 2))
