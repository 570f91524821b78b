import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    normal,
    run,
    run_replicas,
    stepped,
)


def moving_average(history, decay):
    return functools.reduce(lambda mean, x: decay * mean + (1 - decay) * x, history)


@IN_BOTH_WAYS
@pytest.mark.parametrize("storage", ["float32", "remainder"])
def test_follows_the_masters_once_per_applied_window(direct, storage):
    grads = normal(0, 4, 2, 3) / 1000  # Too small to move a bf16 param.
    grads[1, 0, 0] = NAN
    tx = ampgrad.average_params(ampgrad.mixed_precision(SGD, every=2, storage=storage), 0.75)
    params = {"half": jnp.ones(3, jnp.bfloat16), "single": jnp.ones(3), "count": jnp.int32(7)}
    step, state = jax.jit(functools.partial(stepped, tx, direct=direct)), tx.init(params)
    for grad in grads.reshape(8, 3):
        params, state = step(params, {"half": grad, "single": grad, "count": None}, state)

    expected = moving_average([np.ones(3), *(1 - grads[[0, 2, 3]].mean(1).cumsum(0))], 0.75)
    average = {"half": expected, "single": expected}
    assert_close(ampgrad.averaged_params(state), average | {"count": None}, rtol=2e-7, atol=0)
    assert_close(ampgrad.averaged_params(state, params), average | {"count": 7})


def test_a_schedule_counts_only_the_steps_that_were_averaged():
    tx = ampgrad.average_params(ampgrad.mixed_precision(SGD), lambda n: n / (n + 1))
    result = run(tx, 0.0, [NAN] * 4 + [1.0] * 5, weight=[1] * 5 + [0] + [1] * 3)
    assert_close(ampgrad.averaged_params(result.state), -2.5)


@IN_BOTH_WAYS
@pytest.mark.parametrize("storage", [None, "float32", "remainder", "kahan"])
@pytest.mark.quick_cases("apply_gradients-float32", "float32-apply_gradients", "None")
def test_averages_the_weights_as_the_user_edits_them(storage, direct):
    tx = ampgrad.accumulate(ampgrad.average_params(ampgrad.static_loss_scale(SGD, 1), 0.75), 2)
    tx = ampgrad.master_weights(tx, storage=storage) if storage else tx
    params = {"half": jnp.ones(3, jnp.bfloat16), "single": jnp.ones(3)}
    step, state = jax.jit(functools.partial(stepped, tx, direct=direct)), tx.init(params)
    keep, history = np.array([False, True, True]), [np.ones(3)]
    for size in 0.25, NAN, -1.0, 0.5:
        grad = np.float32([1, 2, 0.5]) * size
        for _ in range(2):
            params, state = step(params, dict.fromkeys(params, grad), state)
            if ampgrad.metrics(state)["micro_step"] == 0:
                params = jax.tree.map(lambda x: jnp.where(keep, x, 0).clip(max=2), params)
        history += [] if np.isnan(size) else [np.where(keep, history[-1] - grad, 0).clip(max=2)]
        expected = dict.fromkeys(params, moving_average(history, 0.75))
        assert_close(ampgrad.averaged_params(state, params), expected)


def test_an_edit_of_a_resting_leaf_counts_once():
    tx = ampgrad.master_weights(ampgrad.average_params(SGD, 0.5))
    _, state = stepped(tx, {"w": jnp.bfloat16(0)}, {"w": -8.0})
    for _ in range(2):
        _, state = stepped(tx, {"w": jnp.bfloat16(0)}, {"w": None}, state)
    assert ampgrad.averaged_params(state)["w"] == 0


def test_a_weight_that_saturates_is_averaged_as_it_is():
    tx = ampgrad.master_weights(ampgrad.average_params(SGD, 0.5), storage="kahan")
    params, state = stepped(tx, jnp.float16(0), -1e6, direct=True)
    assert ampgrad.averaged_params(state) == ampgrad.averaged_params(state, params) == 65504 / 2


def test_an_average_that_is_not_finite_begins_again():
    tx = ampgrad.average_params(SGD, 0.5)
    _, state = stepped(tx, 0.0, NAN)
    assert ampgrad.averaged_params(stepped(tx, 4.0, 1.0, state)[1]) == 3


def test_starts_at_weights_that_were_loaded_after_init():
    tx = ampgrad.average_params(SGD, 0.5)
    assert ampgrad.averaged_params(stepped(tx, 10.0, 2.0, tx.init(0.0))[1]) == 9


def test_sees_a_sync_on_a_replica_that_skipped():
    tx = ampgrad.local_sgd(ampgrad.average_params(ampgrad.static_loss_scale(SGD, 1), 0.5), AXIS, 2)
    state = run_replicas(tx, [0.0, 0.0], [[4.0, 4.0], [NAN, NAN]]).state
    assert ampgrad.averaged_params(state).tolist() == [-3, -2]


def test_without_masters_it_follows_the_rounded_params():
    result = run(ampgrad.average_params(SGD, 0.5), jnp.bfloat16(1), [1e-3] * 4)
    assert result.params[-1] == ampgrad.averaged_params(result.state) == 1


@pytest.mark.slow
def test_does_not_change_the_training():
    tx = ampgrad.mixed_precision(optax.adam(0.1), every=2)
    params, grads = jnp.ones(3, jnp.float16), normal(1, 4, 3)
    averaging = run(ampgrad.average_params(tx, 0.9), params, grads)
    assert_same_bits(averaging.params, run(tx, params, grads).params)


@pytest.mark.slow
def test_loads_into_an_nnx_model():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = ampgrad.Optimizer(model, ampgrad.average_params(SGD, 0.75), wrt=nnx.Param)
    optimizer.apply_gradients(model, nnx.grad(lambda model: model(jnp.ones(1)).sum())(model))
    whole = ampgrad.averaged_params(optimizer, nnx.state(model, nnx.Param))
    for average in ampgrad.averaged_params(optimizer), whole:
        copy = nnx.clone(model)
        nnx.update(copy, average)
        assert (copy.bias[0], type(copy.bias)) == (-0.25, nnx.Param)


def test_bad_use_is_explained():
    with pytest.raises(ValueError, match="decay=2"):
        ampgrad.average_params(SGD, 2)
    with pytest.raises(ValueError, match="Wrap the optimizer in average_params"):
        ampgrad.averaged_params(ampgrad.mixed_precision(SGD).init(0.0))
    with pytest.raises(ValueError, match="would count micro-batches"):
        ampgrad.average_params(optax.chain(ampgrad.accumulate(SGD, 2)), 0.5).init(0.0)
    tx = ampgrad.average_params(SGD, 0.5)
    with pytest.raises(ValueError, match="needs the params"):
        tx.update(1.0, tx.init(0.0))


def test_a_step_that_optax_skips_stays_out():
    tx = ampgrad.average_params(optax.apply_if_finite(SGD, 9), lambda n: n / (n + 1))
    step, param, state = jax.jit(functools.partial(ampgrad.apply_gradients, tx)), 0.0, tx.init(0.0)
    for grad in [NAN] * 4 + [1.0] * 4:
        param, state = step(grad, state, param)
    assert ampgrad.averaged_params(state, param) == -2.5
