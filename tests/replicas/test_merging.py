"""What `unreplicate` makes of replicas that differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ampgrad
from tests.support import AXIS, INF, NAN, SGD, make_mesh, make_step, run_replicas, stacked


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_lost_replica_is_left_out_of_every_leaf_of_a_mean(axis_type, wrap):
    tree = {
        "w": np.float32([NAN, 1, 2, 3]),
        "other": np.float32([99, 10, 20, 30]),
        "mask": np.float32([NAN, -INF, -INF, -INF]),
        "unset": np.float32([NAN] * 4),
        "step": np.int32([9, 5, 6, 7]),
    }
    tree = jax.device_put(tree, jax.NamedSharding(make_mesh(axis_type=axis_type), jax.P(AXIS)))
    single = wrap(lambda tree: ampgrad.unreplicate(tree, mean=True))(tree)
    assert [single[key] for key in ("w", "other", "mask", "step")] == [2, 20, -INF, 5]


def test_the_first_replica_is_taken_even_if_its_loss_is_nan():
    single = ampgrad.unreplicate({"loss": jnp.array([NAN, 1]), "step": jnp.array([3, 4])})
    np.testing.assert_equal(jax.device_get(single), {"loss": NAN, "step": 3})


@pytest.mark.parametrize("mean", [False, True])
def test_nothing_waits_for_the_host(mean):
    tree = ampgrad.replicate({"loss": 2.0, "step": 3}, make_mesh(), AXIS)
    with jax.transfer_guard("disallow_explicit"):
        single = ampgrad.unreplicate(tree, mean=mean)
    assert single == {"loss": 2, "step": 3}


def test_with_no_replica_left_the_fault_shows():
    tree = {"a": jnp.array([NAN, 1]), "b": jnp.array([1, INF]), "c": jnp.array([1.0, 3])}
    np.testing.assert_equal(
        jax.device_get(ampgrad.unreplicate(tree, mean=True)), {"a": NAN, "b": INF, "c": 2}
    )


def test_leaves_may_be_on_different_devices():
    rows = np.float32([1, 2, 3, NAN])
    placed = jax.device_put(rows, jax.NamedSharding(make_mesh((2,)), jax.P(AXIS)))
    tree = [rows, placed, jax.device_put(rows, jax.devices()[3])]
    assert [float(x) for x in ampgrad.unreplicate(tree, mean=True)] == [2] * 3


DATA_PARALLEL = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, initial_scale=4)


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize(("second", "expected"), [(12.0, -(3 * 12 + 2 * 6) / 6), (INF, 0)])
def test_an_open_window_survives_the_round_trip(mean, second, expected):
    opened = run_replicas(DATA_PARALLEL, [0.0, 0.0], [[0.0], [second]], weight=[[1], [3]]).state
    state = ampgrad.replicate(ampgrad.unreplicate(opened, mean=mean), make_mesh((2,)), AXIS)
    closed = run_replicas(DATA_PARALLEL, [0.0, 0.0], [[6.0], [6.0]], state, weight=[[1], [1]])
    assert closed.params[:, 0].tolist() == [expected] * 2


def test_under_local_sgd_a_window_is_its_replicas_own_and_an_overflow_loses_none():
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2, initial_scale=4), AXIS, 8)
    run = run_replicas(tx, [0.0, 0.0], [[1.0, 1.0, 5.0], [INF, 1.0, INF]])
    params, state = ampgrad.unreplicate((run.params[:, -1], run.state), mean=True)
    assert (params, ampgrad.metrics(state)["loss_scale"]) == (-0.5, 2)
    assert ampgrad.unreplicate(run.state).options["window"].gradient_sum == 5


# In steps of 2**-7, which is bf16's at 1. The params round to 0, 0, 0 and 1, whose mean rounds to
# 0, while the masters' mean rounds to 1.
OFFSETS = np.float32([0.375, 0.375, 0.375, 1.375]) * 2.0**-7


def moved_apart(tx, params):
    grads = jax.tree.map(lambda _: -OFFSETS, params)
    return jax.jit(jax.vmap(make_step(tx)))(*stacked((params, tx.init(params))), grads)


@pytest.mark.parametrize("storage", ["float32", "remainder", "kahan"])
def test_a_param_is_the_rounded_mean_of_the_masters(storage):
    tx = ampgrad.master_weights(SGD, storage=storage)
    params, state = ampgrad.unreplicate(moved_apart(tx, {"w": jnp.bfloat16(1)}), mean=True)
    assert params["w"] == 1 + 2.0**-7
    assert ampgrad.master_params(state, params)["w"] == 1 + OFFSETS.mean()


def test_a_copy_of_the_params_under_the_same_names_keeps_its_own_mean():
    params, state = moved_apart(ampgrad.master_weights(SGD), {"w": jnp.bfloat16(1)})
    average = {"w": jnp.bfloat16([2, 2, 4, 4])}
    params, state, average = ampgrad.unreplicate((params, state, average), mean=True)
    assert (ampgrad.master_params(state, params)["w"], average["w"]) == (1 + OFFSETS.mean(), 3)


def test_masters_are_found_in_an_nnx_optimizer():
    model = nnx.Dict(w=nnx.Param(jnp.bfloat16(1)))
    optimizer = nnx.Optimizer(model, ampgrad.master_weights(SGD), wrt=nnx.Param)
    pair = ampgrad.replicate((model, optimizer), make_mesh(), AXIS)

    def step(model, optimizer, offset):
        optimizer.update(model, jax.tree.map(lambda _: -offset, nnx.state(model)))

    ampgrad.per_replica(step, make_mesh(), AXIS)(*pair, OFFSETS)
    model, optimizer = ampgrad.unreplicate(pair, mean=True)
    assert ampgrad.master_params(optimizer, nnx.state(model))["w"][...] == 1 + OFFSETS.mean()


def test_the_mean_has_a_derivative():
    gradient = jax.grad(lambda rows: ampgrad.unreplicate(rows, mean=True))(jnp.array([1, NAN, 3]))
    assert gradient.tolist() == [0.5, 0, 0.5]
