"""BatchNorm statistics and dropout streams, over replicas."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    INF,
    NAN,
    SGD,
    assert_close,
    collectives,
    launch,
    make_mesh,
    normal,
    stacked,
)

MOMENTUM = optax.trace(0.5)
BATCHES = normal(0, 8, 16, 3) + np.arange(16, dtype=np.float32)[:, None]
BATCHES[2, 5, 0] = NAN  # For replica 1, in mid-window.


def expected_means(calls_per_sync):
    """The NaN spoils the loss of its window, so its replica keeps what it had until that ends."""
    mean = np.zeros((4, 3))
    for call, batch in enumerate(BATCHES):
        stepped = 0.5 * mean + 0.5 * batch.reshape(4, 4, 3).mean(1)
        if call in (2, 3):
            stepped[1] = mean[1]
        mean = stepped
        if (call + 1) % calls_per_sync == 0:
            mean = np.stack([mean.mean(0)] * 4)
        yield mean


class NNXModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.norm(x).mean(), self.dropout(jnp.ones(64))


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        loss = nn.BatchNorm(False, momentum=0.5, name="norm")(x).mean()
        return loss, nn.Dropout(0.5, deterministic=False)(jnp.ones(64))


class LinenState(ampgrad.TrainState):
    batch_stats: dict
    key: jax.Array


def train_nnx(tx, mesh):
    model = NNXModel()
    model, optimizer = ampgrad.replicate(
        (model, nnx.Optimizer(model, tx, wrt=nnx.Param)), mesh, AXIS
    )

    def step(model, optimizer, x):
        with ampgrad.updating_model_state(model, optimizer, AXIS):
            (loss, mask), grads = ampgrad.value_and_grad(
                NNXModel.__call__, optimizer, has_aux=True, using=nnx.value_and_grad
            )(model, x)
            optimizer.update(model, grads, value=loss)
        return mask

    step = ampgrad.per_replica(step, mesh, AXIS)
    for batch in BATCHES:
        mask = step(model, optimizer, ampgrad.split_batch(batch, mesh, AXIS))
        yield model.norm.mean[...], mask


def train_linen(tx, mesh):
    model, key = LinenModel(), jax.random.key(0)
    state = LinenState.create(apply_fn=model.apply, tx=tx, key=key, **model.init(key, BATCHES[0]))
    state = ampgrad.replicate(state, mesh, AXIS)

    def step(state, x):
        def loss_fn(params):
            (loss, mask), new = state.apply_fn(
                {"params": params, "batch_stats": state.batch_stats},
                x,
                rngs=jax.random.fold_in(state.key, state.step),
                mutable="batch_stats",
            )
            return loss, (mask, new["batch_stats"])

        differentiate = ampgrad.value_and_grad(loss_fn, state, has_aux=True)
        (loss, (mask, new)), grads = differentiate(state.params)
        state = state.apply_gradients(grads=grads, value=loss)
        kept = ampgrad.update_model_state(state.batch_stats, new, state, AXIS)
        return state.replace(batch_stats=kept), mask

    step = ampgrad.per_replica(step, mesh, AXIS)
    for batch in BATCHES:
        state, mask = step(state, ampgrad.split_batch(batch, mesh, AXIS))
        yield state.batch_stats["norm"]["mean"], mask


@pytest.mark.slow
@pytest.mark.parametrize("train", [train_nnx, train_linen])
def test_under_local_sgd(train):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2), AXIS, 2)
    means, masks = zip(*train(tx, make_mesh()), strict=True)
    assert_close(list(means), list(expected_means(4)), atol=1e-5)
    assert len(np.unique(np.reshape(masks, (32, 64)), axis=0)) == 32  # Per step and per replica.


def keep_mean(tx, axis_name=AXIS):
    def step(state, grad, old, new):
        _, state = tx.update(grad, state, 0.0)
        return state, ampgrad.update_model_state(old, new, state, axis_name)

    return step


@pytest.mark.parametrize("launcher", ["per_replica_explicit", "pmap", "vmap", "shard_map"])
@pytest.mark.quick_cases("vmap", "per_replica_explicit")
def test_without_local_sgd_each_window_averages(launcher):
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS)
    step, state = launch(keep_mean(tx), launcher=launcher), stacked(tx.init(0.0))
    old, new = jnp.zeros(4, jnp.bfloat16), jnp.array([1, INF, 3, 4], jnp.bfloat16)
    for expected in [1, 0, 3, 4], [2] * 4:
        state, kept = step(state, jnp.ones(4), old, new)
        assert (kept.tolist(), kept.dtype) == (expected, jnp.bfloat16)


@pytest.mark.slow
def test_statistics_travel_only_inside_a_gate():
    tx = ampgrad.local_sgd(SGD, AXIS, 4)
    args = stacked((tx.init(0.0), 0.0, [jnp.ones(50)] * 2, [jnp.ones(50)] * 2))
    found = collectives(jax.jit(launch(keep_mean(tx))).lower(*args).compile())
    assert sorted((op.gated, op.size) for op in found) == [(True, 2), (True, 12), (True, 101)]


@pytest.mark.parametrize(("grad", "expected"), [(1.0, 2), (INF, 1)])
def test_an_overflow_advances_only_the_random_streams(grad, expected):
    def state(n):
        return {"mean": float(n), "least": INF, "calls": n, "draws": np.uint32(n), "none": None}

    tx = ampgrad.mixed_precision(SGD)
    _, kept = jax.jit(keep_mean(tx, None))(tx.init(0.0), grad, state(1), state(2))
    assert kept == state(expected) | {"draws": 2}


def test_a_replica_whose_statistics_were_nan_is_left_out_and_healed():
    tx, old = ampgrad.local_sgd(SGD, AXIS, 1), jnp.array([NAN, 1, 2, 6])
    _, kept = launch(keep_mean(tx))(stacked(tx.init(0.0)), jnp.ones(4), old, old)
    assert kept.tolist() == [3] * 4


def test_the_mean_of_a_mask_stays_finite():
    tx, mask = ampgrad.local_sgd(SGD, AXIS, 1), jnp.full(4, jnp.finfo(jnp.float32).min)
    _, kept = launch(keep_mean(tx))(stacked(tx.init(0.0)), jnp.ones(4), mask, mask)
    assert kept.tolist() == mask.tolist()


def test_mistakes_are_named():
    state = ampgrad.local_sgd(SGD, AXIS, 2).init(0.0)
    with pytest.raises(ValueError, match="axis_name=None"):
        ampgrad.update_model_state(1.0, 2.0, state)
    with pytest.raises(ValueError, match="replica axis"):
        ampgrad.update_model_state(1.0, 2.0, stacked(state), AXIS)
    with pytest.raises(ValueError, match="differ at 'batch_stats/mean'"):
        ampgrad.update_model_state({"mean": 1.0}, {"batch_stats": {"mean": 1.0}}, state, AXIS)
    with pytest.raises(TypeError, match=r"nnx\.Optimizer"):
        ampgrad.updating_model_state(NNXModel(), state).__enter__()


@pytest.mark.parametrize("every", [1, 3])
def test_padding_leaves_batch_norm_as_it_was(every):
    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ampgrad.accumulate(SGD, every), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, weight):
        with ampgrad.updating_model_state(model, optimizer):
            grads = nnx.grad(lambda model: model(jnp.zeros((2, 1))).sum())(model)
            optimizer.update(model, grads, weight=weight)
        return model.var[0]

    weights = np.array([0, 2, 0, 2, 0, 2, 0, 0, 0])  # At each place of a window.
    variances = [step(model, optimizer, weight) for weight in weights]
    assert variances == list(0.5 ** np.cumsum(weights > 0))


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "tx", [ampgrad.accumulate(SGD, 3), ampgrad.master_weights(MOMENTUM), MOMENTUM]
)
def test_padding_shows_at_each_place_of_a_window(jit, tx):
    @jit
    def step(state, weight):
        _, state = ampgrad.apply_gradients(tx, 1.0, state, 0.0, weight=weight)
        return state, ampgrad.update_model_state(1.0, 2.0, state)

    state = tx.init(0.0)
    for weight in 0, 2, 0, 2, 0, 2:
        state, kept = step(state, weight)
        assert kept == (2 if weight else 1)


@pytest.mark.parametrize(
    "tx",
    [ampgrad.accumulate(SGD, 3), ampgrad.accumulate(SGD, 1), ampgrad.static_loss_scale(SGD, 1)],
)
def test_padding_shows_after_another_compiled_function(tx):
    update, state = jax.jit(tx.update), tx.init(0.0)
    for weight in 0, 2, 0, 2, 0, 2, None, 0, None:
        _, state = update(1.0, state, weight=weight, value=3.0)
        assert ampgrad.update_model_state(1.0, 2.0, state) == (1 if weight == 0 else 2)


def test_another_optimizers_weight_does_not_matter():
    other, tx = ampgrad.master_weights(MOMENTUM), ampgrad.master_weights(MOMENTUM)
    other.update(1.0, other.init(0.0), 0.0, weight=0)
    _, state = jax.jit(tx.update)(1.0, tx.init(0.0), 0.0)
    assert ampgrad.update_model_state(1.0, 2.0, state) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("merges", [False, True])
def test_the_record_of_padding_leaves_a_windows_loss_alone(merges):
    tx, mesh = ampgrad.accumulate(SGD, 4, axis_name=AXIS, track="value"), make_mesh()

    def step(state, value, weight):
        return tx.update(1.0, state, value=value, weight=weight)[1]

    def flush(state):
        return tx.update(None, state, 0.0, flush=True)[1]

    state, step = stacked(tx.init(0.0)), ampgrad.per_replica(step, mesh, AXIS)
    for value, weights in (1.0, [1, 1, 1, 1]), (4.0, [0, 1, 0, 1]):
        state = step(state, jnp.full(4, value), jnp.array(weights))
    if merges:
        state = ampgrad.replicate(ampgrad.unreplicate(state), mesh, AXIS)
    ends = step(step(state, jnp.ones(4), jnp.zeros(4)), jnp.full(4, 2.0), jnp.ones(4))
    for end in ends, ampgrad.per_replica(flush, mesh, AXIS)(state):
        assert_close(ampgrad.metrics(end)["value"], np.full(4, 2.0))


def test_the_padding_of_one_replica_shows():
    model, mesh = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), make_mesh()
    optimizer = nnx.Optimizer(model, ampgrad.accumulate(SGD, 1, axis_name=AXIS), wrt=nnx.Param)

    def step(model, optimizer, weight):
        with ampgrad.updating_model_state(model, optimizer, AXIS):
            grads = nnx.grad(lambda model: model(jnp.zeros((2, 1))).sum())(model)
            optimizer.update(model, grads, weight=weight)
        return model.var[0]

    pair, weights = ampgrad.replicate((model, optimizer), mesh, AXIS), jnp.array([0, 1, 1, 1])
    variances = ampgrad.per_replica(step, mesh, AXIS)(*pair, weights)
    assert variances.tolist() == [(1 + 3 * 0.5) / 4] * 4


def test_a_sync_of_any_branch_averages():
    branches = {"a": ampgrad.local_sgd(SGD, AXIS, 9), "b": ampgrad.local_sgd(SGD, AXIS, 1)}
    tx, params = optax.partition(branches, {"a": "a", "b": "b"}), {"a": 0.0, "b": 0.0}

    def step(new):
        _, state = tx.update(params, tx.init(params), params)
        return ampgrad.update_model_state(0.0, new, state, AXIS)

    assert launch(step)(jnp.arange(4.0)).tolist() == [1.5] * 4
