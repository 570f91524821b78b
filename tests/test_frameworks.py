"""Flax NNX, Flax Linen and Equinox models, in the loops that their users write."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import ampgrad
from tests.support import AXIS, SGD, assert_close, make_mesh, normal, recorder

X = normal(0, 8, 3)


@pytest.mark.slow
def test_nnx_optimizer_as_it_is():
    model = nnx.Linear(3, 1, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    model.gain = nnx.Param(jnp.float32(1))  # A leaf with no master.
    tx = ampgrad.mixed_precision(optax.chain(recorder("value"), SGD), every=2, initial_scale=4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    kernel = model.kernel[...].astype(jnp.float32)

    @nnx.jit
    def step(model, optimizer, x):
        differentiate = ampgrad.value_and_grad(
            lambda model: model(x).mean() + model.gain[...], optimizer, using=nnx.value_and_grad
        )
        loss, grads = differentiate(model)
        optimizer.update(model, grads, value=loss, weight=len(x))
        return loss

    losses = [step(model, optimizer, rows) for rows in (X[:2], X[2:])]
    masters = ampgrad.master_params(optimizer, nnx.state(model, nnx.Param))
    assert_close(masters["kernel"][...], kernel - X.mean(0)[:, None], atol=1e-3)
    assert (model.kernel[...] == masters["kernel"][...].astype(jnp.float16)).all()
    assert (model.kernel.dtype, model.gain[...]) == (jnp.float16, 0)
    assert ampgrad.metrics(optimizer.opt_state)["applied"]
    assert_close(
        ampgrad.inner_state(optimizer)[0]["value"][...], np.average(losses, weights=[2, 6])
    )
    ampgrad.check_health(optimizer)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.shared = nnx.Linear(3, 16, param_dtype=jnp.bfloat16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.expert = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        hidden = self.dropout(self.norm(self.shared(x)))
        return (self.expert(hidden) ** 2).mean(), hidden != 0


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nnx.jit, lambda step: step], ids=["nnx.jit", "bare"])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.quick_cases("AxisType.Auto-nnx.jit")
def test_nnx_objects_change_inside_per_replica(wrap, axis_type):
    model, mesh = Network(nnx.Rngs(0)), make_mesh(axis_type=axis_type)
    mask = jax.tree.map_with_path(
        lambda path, _: path[0].key != "expert", nnx.state(model, nnx.Param)
    )
    tx = ampgrad.adaptive_local_sgd(ampgrad.mixed_precision(optax.adam(0.1)), AXIS, 2, mask=mask)
    initial = np.asarray(model.shared.kernel[...])
    model, optimizer = ampgrad.replicate(
        (model, nnx.Optimizer(model, tx, wrt=nnx.Param)), mesh, AXIS
    )

    def step(model, optimizer, x):
        (loss, kept), grads = ampgrad.value_and_grad(
            lambda model: model(x), optimizer, has_aux=True, using=nnx.value_and_grad
        )(model)
        optimizer.update(model, grads, value=loss)
        return kept

    step = wrap(ampgrad.per_replica(step, mesh, AXIS))
    kept = [
        np.asarray(step(model, optimizer, ampgrad.split_batch(X, mesh, AXIS))) for _ in range(2)
    ]
    assert len(np.unique(np.reshape(kept, (8, -1)), axis=0)) == 8  # Per step and per replica.
    assert optimizer.step[...].tolist() == [2] * 4
    assert ampgrad.metrics(optimizer)["syncs"].tolist() == [1] * 4
    assert np.asarray(model.norm.mean[...]).all()
    shared, expert = np.asarray(model.shared.kernel[...]), np.asarray(model.expert.kernel[...])
    assert (shared == shared[0]).all()
    assert (shared[0] != initial).any()
    assert (expert[0] != expert[1]).any()
    assert ampgrad.unreplicate(model, mean=True)(X)[0].shape == ()


class StateWithStatistics(ampgrad.TrainState):
    batch_stats: dict


def test_linen_train_state_tells_fields_from_extra_arguments():
    tx = ampgrad.accumulate(optax.chain(recorder("value"), SGD), 2)
    state = StateWithStatistics.create(
        apply_fn=None, params={"w": 0.0}, tx=tx, batch_stats={"n": 0.0}
    )

    @jax.jit
    def step(state, grad, weight):
        return state.apply_gradients(
            grads={"w": grad}, weight=weight, value=2 * grad, batch_stats={"n": grad}
        )

    state = step(step(state, 1.0, 1), 3.0, 9)
    assert_close((state.params["w"], ampgrad.inner_state(state)[0]["value"]), (-2.8, 5.6))
    assert (state.batch_stats, state.step, state.tx) == ({"n": 3}, 2, tx)


def test_linen_train_state_ignores_extra_arguments_that_a_plain_optimizer_cannot_take():
    state = ampgrad.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=optax.scale(-1))
    assert state.apply_gradients(grads={"w": 1.0}, value=5.0).params == {"w": -1}


@pytest.mark.slow
@pytest.mark.parametrize("state_type", [ampgrad.TrainState, train_state.TrainState])
def test_linen_model_over_replicas(state_type):
    model, mesh = nn.Dense(1, param_dtype=jnp.float16), make_mesh()
    params = model.init(jax.random.key(0), X)
    tx = ampgrad.mixed_precision(SGD, axis_name=AXIS, initial_scale=4)
    state = ampgrad.replicate(
        state_type.create(apply_fn=model.apply, params=params, tx=tx), mesh, AXIS
    )

    def step(state, x):
        _, grads = ampgrad.value_and_grad(lambda p: state.apply_fn(p, x).mean(), state)(
            state.params
        )
        return state.apply_gradients(grads=grads)

    state = jax.jit(ampgrad.per_replica(step, mesh, AXIS))(
        state, ampgrad.split_batch(X, mesh, AXIS)
    )
    state = ampgrad.unreplicate(state)
    expected = params["params"]["kernel"] - X.mean(0)[:, None]
    assert_close(state.params["params"]["kernel"], expected, atol=2e-3)
    assert state.step == 1


class EquinoxNetwork(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array
    power: int = 2

    def __call__(self, x):
        return (jax.vmap(self.mlp)(self.dropout(x[:, self.order])) ** self.power).mean()


def equinox_network(dtype):
    mlp = eqx.nn.MLP(3, 1, 4, 1, dtype=jnp.float16, key=jax.random.key(0))
    mlp = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, mlp)
    return EquinoxNetwork(mlp, eqx.nn.Dropout(inference=True), jnp.array([2, 0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("is_param", [eqx.is_array, eqx.is_inexact_array])
@pytest.mark.quick_cases("is_array")
def test_equinox_model_over_replicas(is_param):
    adamw, mesh = optax.adamw(0.1), make_mesh()
    tx = ampgrad.mixed_precision(adamw, every=2, axis_name=AXIS, initial_scale=4)
    model = equinox_network(jnp.float16)
    model, state = ampgrad.replicate((model, tx.init(eqx.filter(model, is_param))), mesh, AXIS)

    def step(model, state, x):
        differentiate = ampgrad.value_and_grad(
            lambda m: m(x), state, using=eqx.filter_value_and_grad
        )
        params = eqx.filter(model, is_param)
        updates, state = tx.update(differentiate(model)[1], state, params)
        return eqx.combine(optax.apply_updates(params, updates), model), state

    step = eqx.filter_jit(ampgrad.per_replica(step, mesh, AXIS))
    for rows in X[:4], X[4:]:
        model, state = step(model, state, ampgrad.split_batch(rows, mesh, AXIS))

    plain = equinox_network(jnp.float32)
    params = eqx.filter(plain, eqx.is_inexact_array)
    updates, _ = adamw.update(eqx.filter_grad(lambda m: m(X))(plain), adamw.init(params), params)
    masters = ampgrad.unreplicate(ampgrad.master_params(state, model))
    expected = eqx.apply_updates(plain, updates)
    assert_close(*eqx.filter((masters, expected), eqx.is_array), atol=1e-4)


@pytest.mark.slow
def test_equinox_apply_updates_is_caught_when_it_widens_the_params():
    tx, model = ampgrad.master_weights(SGD), equinox_network(jnp.float16)
    grads = eqx.filter_grad(lambda m: m(X))(model)
    updates, state = tx.update(grads, tx.init(eqx.filter(model, eqx.is_inexact_array)), model)
    with pytest.raises(ValueError, match=r"eqx\.combine"):
        tx.update(grads, state, eqx.apply_updates(model, updates))
