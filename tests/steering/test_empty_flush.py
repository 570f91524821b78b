"""Closing a window with `None` in place of a micro-batch."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    SGD,
    assert_close,
    assert_same_bits,
    launch,
    make_mesh,
    normal,
    recorder,
    stacked,
    stepped,
)

INNER = optax.chain(recorder("value"), optax.adamw(0.1, weight_decay=0.5))
PARAMS = {"half": jnp.ones(3, jnp.bfloat16), "single": jnp.ones(()), "resting": jnp.ones(2)}
GRADS = [{"half": normal(i, 3), "single": jnp.float32(i), "resting": None} for i in (1, 2)]
TRACK = "value", "weight", "grad_norm", "update_norm", "noise_scale"


def trained_state(params, state):
    """All but the window's sums, which are stale once it has closed."""
    return params, state.inner_state, ampgrad.metrics(state)


@pytest.mark.slow
@IN_BOTH_WAYS
def test_equals_a_flush_with_the_last_micro_batch(direct, platform):
    tx = ampgrad.mixed_precision(ampgrad.average_params(INNER, 0.5), every=4, track=TRACK)
    step = jax.jit(functools.partial(stepped, tx, direct=direct))
    params, state = step(PARAMS, GRADS[0], tx.init(PARAMS), weight=1, value=8.0, flush=False)
    expected = step(params, GRADS[1], state, weight=3, value=4.0, flush=True)
    params, state = step(params, GRADS[1], state, weight=3, value=4.0, flush=False)
    params, state = step(params, None, state, flush=True)
    assert_close(trained_state(params, state), trained_state(*expected))
    assert optax.tree.get(ampgrad.inner_state(state), "value") == 5

    again = step(params, None, state, flush=True)
    assert_same_bits(again, (params, state._replace(applied=jnp.array(False))))


@IN_BOTH_WAYS
@pytest.mark.parametrize(
    "tx",
    [SGD, ampgrad.mixed_precision(SGD), ampgrad.accumulate(INNER, 2), ampgrad.skip_spikes(SGD)],
)
def test_with_no_open_window_nothing_changes(tx, direct):
    if tx is SGD and not direct:
        tx = ampgrad.master_weights(SGD)
    step = jax.jit(functools.partial(stepped, tx, direct=direct, flush=True))
    assert_same_bits(step(PARAMS, None), (PARAMS, jax.jit(tx.init)(PARAMS)))


@pytest.mark.parametrize("last", [None, {"w": None, "never": None}], ids=["empty", "none"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@IN_BOTH_WAYS
def test_a_gradient_of_zero_is_a_gradient(last, dtype, direct):
    tx = ampgrad.accumulate(optax.adamw(0.5, weight_decay=0.5), 4, accumulator_dtype=dtype)
    params = {"w": jnp.ones(2), "never": jnp.ones(2)}

    @jax.jit
    def window(*grads):
        state = tx.init(params)
        for grad in grads:
            _, state = stepped(tx, params, {"w": grad, "never": None}, state, direct=direct)
        return stepped(tx, params, last, state, direct=direct, flush=True)[0]

    for sizes in (-0.0, -0.0), (0.0, 0.0), (-1.0, 1.0):
        result = window(*(jnp.full(2, size) for size in sizes))
        assert_close(result, {"w": 0.75, "never": 1})


def test_sync_closes_the_window_with_no_local_sgd():
    tx = ampgrad.accumulate(SGD, 4)
    assert stepped(tx, 0.0, 2.0, sync=True)[0] == -2
    params, state = stepped(tx, 0.0, 2.0)
    for _ in range(2):
        params, state = stepped(tx, params, None, state, sync=True)
    assert (params, ampgrad.metrics(state)["windows"]) == (-2, 1)


def test_a_false_flag_leaves_the_window_open():
    tx = ampgrad.accumulate(SGD, 2)
    before = stepped(tx, jnp.float32(0), 1.0)
    assert_same_bits(stepped(tx, before[0], None, before[1], flush=jnp.array(False)), before)


@pytest.mark.parametrize("launcher", ["shard_map", "pmap"])
def test_reduces_over_replicas(launcher):
    tx = ampgrad.mixed_precision(SGD, every=4, axis_name=AXIS)

    def epoch(params, grads, weight):
        params, state = stepped(tx, params, grads, direct=True, weight=weight)
        return ampgrad.apply_gradients(tx, None, state, params, flush=True)[0]

    result = launch(epoch, 2, launcher)(jnp.zeros(2), jnp.array([8.0, 4.0]), jnp.array([1, 3]))
    assert result.tolist() == [-5, -5]


@pytest.mark.slow
def test_reduces_stacked_gradients():
    tx = ampgrad.mixed_precision(SGD, every=4, axis_name=AXIS, mesh=make_mesh((2,)))
    step = jax.jit(functools.partial(stepped, tx, direct=True))
    params, state = step(jnp.float32(0), jnp.array([8.0, 4.0]), weight=jnp.array([1, 3]))
    assert step(params, None, state, flush=True)[0] == -5


@pytest.mark.parametrize("every", [1, 2, None])
def test_forces_a_sync(every):
    tx = ampgrad.local_sgd(ampgrad.accumulate(SGD, every) if every else SGD, AXIS, 9)

    def epoch(params, grads):
        params, state = stepped(tx, params, grads, direct=True)
        return ampgrad.apply_gradients(tx, None, state, params, sync=True)[0]

    assert launch(epoch, 2)(stacked(0.0, 2), jnp.array([1.0, 3.0])).tolist() == [-2, -2]


def test_the_flax_adapters_do_not_count_it_as_a_step():
    tx = ampgrad.accumulate(SGD, 4)
    state = ampgrad.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx)
    state = state.apply_gradients(grads={"w": 2.0}).apply_gradients(grads=None, flush=True)
    assert (state.params["w"], state.step) == (-2, 1)

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = ampgrad.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.apply_gradients(model, nnx.grad(lambda model: model(jnp.ones(1)).sum())(model))
    nnx.jit(lambda o, model: o.apply_gradients(model, None, flush=True))(optimizer, model)
    assert (model.bias[0], optimizer.step[...]) == (-1, 1)


def test_a_hidden_window_is_refused():
    tx = optax.chain(ampgrad.accumulate(SGD, 4))
    with pytest.raises(ValueError, match="Put accumulate or mixed_precision outermost"):
        stepped(tx, 0.0, None, direct=True, flush=True)
