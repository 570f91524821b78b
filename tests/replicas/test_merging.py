"""What `unreplicate` makes of replicas that differ."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from benchmarks.common.program import read_program
from tests.support import (
    AXIS,
    INF,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    make_mesh,
    make_step,
    normal,
    run_replicas,
    stacked,
)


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


def test_a_mean_sends_less_than_three_plain_ones():
    """It sends the sum, one replica's values to compare with, and three flags for each value."""
    params = ampgrad.replicate({"w": np.ones((100, 100), np.float32)}, make_mesh(), AXIS)
    own, plain = (
        read_program(jax.jit(mean).lower(params).compile()).count_sent(4)
        for mean in (ampgrad.unreplicate, lambda params: params["w"].mean(0))
    )
    assert 0 < own < 3 * plain


def test_on_request_the_first_replica_is_taken_even_if_its_loss_is_nan():
    single = ampgrad.unreplicate(
        {"loss": jnp.array([NAN, 1]), "step": jnp.array([3, 4])}, mean=False
    )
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


@pytest.mark.slow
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
    assert ampgrad.unreplicate(run.state, mean=False).options["window"].gradient_sum == 5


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


@pytest.mark.slow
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


APART = np.float32([-1, -2, -3, -6])
LOCAL = ampgrad.local_sgd(optax.sgd(1.0, momentum=0.5), AXIS, 8)


def in_mid_period(tx, params):
    grads = jax.tree.map(lambda x: -APART.reshape(4, *[1] * x.ndim) * np.ones(x.shape), params)
    step = jax.jit(jax.vmap(make_step(tx), axis_name=AXIS))
    return step(*stacked((params, tx.init(params))), grads)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.quick_cases("shape0")
def test_the_default_is_the_mean_whatever_else_is_not_finite(shape):
    params, state = in_mid_period(LOCAL, {"w": jnp.zeros(shape), "b": jnp.zeros(shape)})
    loss, rows = np.float32([1, 1, 1, INF]), np.float32([[1] * 9] * 3 + [[NAN] * 9])
    bad = jax.tree.map(lambda x: x.at[3].set(INF), params)
    for single in [
        ampgrad.unreplicate(params),
        ampgrad.unreplicate((params, state, loss))[0],
        ampgrad.unreplicate((loss, params))[1],
        ampgrad.unreplicate((params, state, bad, {"losses": rows}))[0],
        ampgrad.unreplicate({"params": params, "logits": rows, "norm": loss})["params"],
        ampgrad.unreplicate(params | {"loss": loss}),
    ]:
        assert_close([single["w"], single["b"]], [-3, -3], 0, 0)
    assert_close(optax.tree.get(ampgrad.unreplicate((params, state, loss)), "trace")["w"], 3)


@pytest.mark.exhaustive
def test_a_replica_whose_params_blew_up_is_left_out_of_the_state_too():
    params, state = in_mid_period(LOCAL, {"w": jnp.zeros(2), "b": jnp.zeros(2)})
    params["w"] = params["w"].at[3, 0].set(NAN)
    params, state = ampgrad.unreplicate((params, state))
    assert_close((params["b"], optax.tree.get(state, "trace")["b"]), (-2, 2))


@pytest.mark.parametrize("storage", ["float32", "remainder", "kahan"])
@pytest.mark.quick_cases("float32")
def test_a_teacher_does_not_pass_for_the_params(storage):
    params, state = moved_apart(
        ampgrad.master_weights(SGD, storage=storage), {"w": jnp.bfloat16(1)}
    )
    teacher, expected = {"w": jnp.bfloat16([9] * 4)}, 1 + OFFSETS.mean()
    single = ampgrad.unreplicate((teacher, state, params))
    assert (single[0]["w"], ampgrad.master_params(*single[1:])["w"]) == (9, expected)
    single = ampgrad.unreplicate((teacher, state))
    assert_same_bits(single, ({"w": jnp.bfloat16(9)}, ampgrad.unreplicate(state)))
    assert storage != "float32" or single[1].masters["w"] == expected


@pytest.mark.parametrize("storage", ["float32", "remainder"])
@pytest.mark.exhaustive
def test_two_models_of_one_shape_keep_their_own_masters(storage):
    tx = ampgrad.master_weights(SGD, storage=storage)
    one, other = (moved_apart(tx, {"w": jnp.bfloat16(x)}) for x in (1, 1.5))
    single = ampgrad.unreplicate((*one, *other))
    found = [ampgrad.master_params(single[i + 1], single[i])["w"] for i in (0, 2)]
    assert found == [1 + OFFSETS.mean(), 1.5 + OFFSETS.mean()]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
@pytest.mark.parametrize("replicas", [3, 7])
@pytest.mark.quick_cases("3-float32")
def test_equal_replicas_keep_their_bits(dtype, replicas):
    info = jnp.finfo(dtype)
    edges = [info.min, info.max, -0.0, info.smallest_subnormal, -INF]
    values = np.concatenate([normal(0, 1000).astype(dtype), np.array(edges, dtype)])
    # As users compile it. Without LLVM's optimisations, JAX 0.11 flushes a bf16 subnormal on a CPU
    # that has AVX-512's bf16 instructions.
    merge = jax.jit(ampgrad.unreplicate, compiler_options={"xla_backend_optimization_level": 3})
    single = merge(np.stack([values] * replicas))
    assert np.asarray(single).tobytes() == values.tobytes()


def test_a_mean_near_the_largest_float_does_not_overflow():
    assert_close(ampgrad.unreplicate(np.float32([3e38, 3.2e38, 3.4e38])), 3.2e38)


@pytest.mark.exhaustive
@pytest.mark.parametrize("outer", [None, SGD], ids=["record", "anchor"])
def test_experts_are_averaged_only_on_request(outer):
    params = {"w": jnp.zeros(()), "layer": {"w": jnp.zeros(())}}
    tx = ampgrad.local_sgd(SGD, AXIS, 8, mask={"w": False, "layer": True}, outer=outer)
    params, state = in_mid_period(tx, params)
    with pytest.raises(ValueError, match=r"^0/w is kept local.*mean=True"):
        ampgrad.unreplicate((params, state))
    assert ampgrad.unreplicate((params, state), mean=True)[0]["w"] == -3
    single, _ = ampgrad.unreplicate((params | {"w": jnp.full(4, -INF)}, state))
    assert single == {"w": -INF, "layer": {"w": -3}}


@pytest.mark.exhaustive
def test_a_frozen_param_does_not_pass_for_a_local_one():
    params = {"w": jnp.zeros(()), "layer": {"w": jnp.zeros(())}}
    diloco = ampgrad.diloco(optax.sgd(1.0, 0.5), AXIS, 8)
    tx = ampgrad.mixed_precision(diloco, trainable={"w": False, "layer": True})
    params, state = in_mid_period(tx, params)
    single, _ = jax.jit(ampgrad.unreplicate)((params | {"w": jnp.arange(4.0)}, state))
    assert single == {"w": 1.5, "layer": {"w": -3}}


@pytest.mark.exhaustive
def test_large_logits_do_not_pass_for_the_model():
    w, logits = np.float32([[1], [2], [3], [6]]), np.float32([[1], [1], [1], [INF]]).repeat(8, 1)
    state = jax.vmap(ampgrad.local_sgd(SGD, AXIS, 8).init)(w)
    assert ampgrad.unreplicate(({"w": w}, logits))[0]["w"] == 3
    assert ampgrad.unreplicate((logits, {"w": w, "b": w}))[1]["w"] == 3
    assert ampgrad.unreplicate((w, state, {"a": logits}))[0] == 3
    assert ampgrad.unreplicate((w, logits))[0] == ampgrad.unreplicate((logits, w))[1] == 3
    run = {"weights": {"w": w}, "grads": {"w": logits[:, :1]}, "state": state}
    assert ampgrad.unreplicate(run)["weights"]["w"] == 3
    assert ampgrad.unreplicate(({"w": w, "b": w}, {"mean": logits}, state))[0]["w"] == 3


@pytest.mark.exhaustive
def test_numpy_keeps_its_64_bits():
    single = ampgrad.unreplicate({"time": 2.0**40 + np.arange(2), "tokens": np.full(2, 2**40)})
    assert jax.tree.map(float, single) == {"time": 2**40 + 0.5, "tokens": 2**40}
    assert jax.jit(lambda: ampgrad.unreplicate(np.arange(2.0)))() == 0.5
