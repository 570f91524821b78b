import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.support import AXIS, NAN, SGD, make_mesh, run, run_replicas, stacked


@pytest.mark.parametrize(
    ("tx", "healthy_skips"),
    [
        (ampgrad.mixed_precision(SGD, initial_scale=2**10), 10 + 4),
        (ampgrad.static_loss_scale(SGD, 128), 4),
    ],
)
def test_health_fails_only_once_lower_scales_have_been_tried(tx, healthy_skips):
    ampgrad.check_health(run(tx, 0.0, [NAN] * healthy_skips).state)
    stuck = run(tx, 0.0, [NAN] * (healthy_skips + 1)).state
    with pytest.raises(RuntimeError, match=r"at its minimum.*Likely causes"):
        ampgrad.check_health(stuck)
    ampgrad.check_health(stuck, patience=6)
    ampgrad.check_health(run(tx, 0.0, [1.0], stuck).state)


def test_health_warns_at_the_maximum_scale():
    tx = ampgrad.dynamic_loss_scale(SGD, growth_interval=1)
    ampgrad.check_health(run(tx, 0.0, [1.0] * 16).state)
    with pytest.warns(RuntimeWarning, match="ampgrad.value_and_grad"):
        ampgrad.check_health(run(tx, 0.0, [1.0] * 17).state)


def test_health_sees_one_stuck_replica():
    state = run_replicas(
        ampgrad.static_loss_scale(SGD, 1), [0.0, 0.0], [[1.0] * 5, [NAN] * 5]
    ).state
    with pytest.raises(RuntimeError, match="last 5 steps"):
        ampgrad.check_health(state)


def test_health_is_for_the_host():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(ampgrad.check_health)(ampgrad.mixed_precision(SGD).init(1.0))


def test_a_scale_that_does_not_scale_the_loss_may_be_at_its_maximum():
    def state(*scales):
        txs = [ampgrad.dynamic_loss_scale(SGD, initial_scale=x, max_scale=8) for x in scales]
        return [tx.init(1.0) for tx in txs]

    ampgrad.check_health(state(8, 2))
    with pytest.warns(RuntimeWarning, match="maximum"):
        ampgrad.check_health(state(8, 8))


def test_state_that_is_wrongly_typed_as_replicated_is_refused_before_it_is_saved():
    tx = ampgrad.accumulate(SGD, 2, axis_name=AXIS)
    specs = {"in_specs": (jax.P(AXIS), jax.P()), "out_specs": jax.P(), "check_vma": False}
    update = jax.jit(jax.shard_map(tx.update, mesh=make_mesh((2,)), **specs))
    ampgrad.check_health(update(np.float32([6, 6]), tx.init(jnp.zeros(1)))[1])
    _, state = update(np.float32([0, 12]), tx.init(jnp.zeros(1)))
    with pytest.raises(RuntimeError, match="Give the state a replica axis"):
        ampgrad.check_health(state)


def test_with_a_replica_axis_an_open_window_survives_being_fetched():
    tx = ampgrad.accumulate(SGD, 2, axis_name=AXIS)
    update, mesh = jax.pmap(tx.update, AXIS), make_mesh((2,))
    _, state = update(np.float32([0, 12]), stacked(tx.init(0.0), 2))
    ampgrad.check_health(state)
    for fetched in state, ampgrad.replicate(ampgrad.unreplicate(state), mesh, AXIS):
        assert update(np.float32([6, 6]), jax.device_get(fetched))[0].tolist() == [-6, -6]


def after_a_window(differentiate, dtype, **settings):
    tx, params = ampgrad.mixed_precision(SGD, every=2, **settings), jnp.ones(2, dtype)
    state = tx.init(params)
    for _ in range(2):
        _, grads = differentiate(lambda p: (p * p).astype(jnp.float32).sum() / 8, state)(params)
        params, state = ampgrad.apply_gradients(tx, grads, state, params)
    return state


def unscaled(loss, _):
    return jax.value_and_grad(loss)


@pytest.mark.parametrize(
    ("differentiate", "dtype", "loss_scale"),
    [
        (ampgrad.value_and_grad, jnp.float16, "dynamic"),
        (unscaled, jnp.float16, 1),
        (unscaled, jnp.bfloat16, "dynamic"),
        (unscaled, jnp.float32, "dynamic"),
    ],
)
def test_health_is_silent_where_no_scale_is_missed(differentiate, dtype, loss_scale):
    state = after_a_window(differentiate, dtype, loss_scale=loss_scale)
    with warnings.catch_warnings(action="error"):
        ampgrad.check_health(state)
    assert ampgrad.metrics(state)["applied"]
