"""Replicas that train on unequal amounts, or go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    INF,
    LAUNCHERS,
    NAN,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    make_mesh,
    normal,
    run_replicas,
    stacked,
    stepped,
)

GRADS, ZEROS = normal(0, 4, 6, 8), np.zeros((4, 8), np.float32)
TOKENS = np.float32([[100] * 6] * 3 + [[1] * 6])
ADAM = optax.adam(0.1)


def local(period=2, inner=SGD, **settings):
    return ampgrad.local_sgd(inner, AXIS, period, **settings)


def trained(tx, grads=GRADS, params=ZEROS, state=None, launcher="vmap", direct=True, **extra_args):
    return run_replicas(tx, params, grads, state, launcher, direct, **extra_args)


def last(result):
    return at(result.params, slice(None), -1)


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize("outer", [None, SGD], ids=["plain", "anchored"])
def test_each_replica_counts_by_its_tokens(outer, direct):
    result = trained(local(3, weighted=True, outer=outer), direct=direct, weight=TOKENS)
    expected = -np.average(GRADS.sum(1), 0, [100, 100, 100, 1])
    assert_close(last(result), np.tile(expected, (4, 1)), atol=1e-5)


@pytest.mark.slow
def test_only_applied_windows_count_and_without_weights_each_as_one():
    tx = local(3, ampgrad.mixed_precision(SGD, every=2), weighted=True)
    grads = np.ones((2, 6, 1), np.float32) * np.float32([1, 4])[:, None, None]
    grads[1, [0, 3]] = INF
    assert_close(last(trained(tx, grads, ZEROS[:2, :1])), -(3 * 3 + 1 * 4) / 4)
    weight = np.float32([[1] * 6, [50, 50, 50, 50, 2, 4]])
    assert_close(last(trained(tx, grads, ZEROS[:2, :1], weight=weight)), -(6 * 3 + 6 * 4) / 12)


@pytest.mark.slow
def test_each_fragment_weighs_the_steps_since_its_own_sync():
    weight = np.abs(normal(1, 4, 6)) + 0.1
    result = trained(local(2, weighted=True, fragments=2), weight=weight)
    params, since = ZEROS.copy(), np.zeros((2, 4))
    for step in range(6):
        params, since, due = params - GRADS[:, step], since + weight[:, step], step % 2
        half = slice(4 * due, 4 * due + 4)
        params[:, half], since[due] = np.average(params[:, half], 0, since[due]), 0
    assert_close(last(result), params, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("codec", [None, ampgrad.quantize(4)])
def test_with_no_weight_at_all_the_anchor_stands_still(codec):
    tx = ampgrad.diloco(ampgrad.accumulate(SGD, 1), AXIS, 2, weighted=True, codec=codec)
    first = trained(tx, GRADS[:, :2], weight=TOKENS[:, :2])
    second = trained(tx, GRADS[:, :2], last(first), first.state, weight=0 * TOKENS[:, :2])
    assert_same_bits(last(second), last(first))
    assert_same_bits(*(x.state.inner_state.options for x in (first, second)))
    assert (second.metrics["live_replicas"] == 4).all()


@pytest.mark.slow
def test_weights_go_through_a_codec():
    tx = local(3, weighted=True, codec=ampgrad.quantize(8))
    expected = -np.average(GRADS.sum(1), 0, [100, 100, 100, 1])
    assert_close(last(trained(tx, weight=TOKENS))[0], expected, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("factor", [30, 1e20])
@pytest.mark.quick_cases("30-pmap", "1e+20-vmap")
def test_a_wild_replica_is_left_out(factor, launcher, unguarded):
    grads = GRADS[:, :4].copy()
    grads[1, 0] *= factor
    result = trained(local(inner=unguarded(SGD), reject_outliers=3), grads, launcher=launcher)
    expected = -grads[[0, 2, 3], :2].sum(1).mean(0) - grads[:, 2:].sum(1).mean(0)
    assert_close(last(result), np.tile(expected, (4, 1)), atol=1e-5)
    np.testing.assert_array_equal(result.metrics["live_replicas"][0], [4, 3, 3, 4])


@pytest.mark.slow
@pytest.mark.parametrize(("largest", "live"), [(7.4, 4), (7.6, 3)])
def test_the_limit_is_a_multiple_of_the_median(largest, live):
    grads = np.float32([1, 2, 3, largest]).reshape(4, 1, 1)
    result = trained(local(1, reject_outliers=3), grads, ZEROS[:, :1])
    assert (result.metrics["live_replicas"] == live).all()
    ampgrad.check_health(result.state)


@pytest.mark.slow
def test_replicas_that_stand_still_outvote_nobody_and_a_lone_wild_one_is_still_caught():
    grads = np.zeros((4, 5, 1), np.float32)
    grads[0, :, 0] = 1, 1, 20, 20, 20
    result = trained(local(1, reject_outliers=3), grads, ZEROS[:, :1])
    assert_close(result.params[0, :, 0], [-0.25, -0.5, -0.5, -0.5, -5.5])


@pytest.mark.slow
def test_a_replica_that_starts_wild_is_left_out():
    params = np.float32([[3], [3], [3], [1e10]])
    result = trained(local(1, reject_outliers=3), np.ones((4, 2, 1), np.float32), params)
    assert_close(result.params[..., 0], [[2, 1]] * 4)


@pytest.mark.slow
def test_a_rejected_change_enters_neither_the_residual_nor_the_moments():
    settings = {"codec": ampgrad.quantize(4), "sync_state": {"trace": 1}, "reject_outliers": 3}
    grads = GRADS[:, :2].copy()
    grads[2] *= 1e6
    state = trained(local(2, optax.sgd(1.0, 0.5), **settings), grads).state
    assert np.abs(state.options["residual"]).max() < 2
    assert np.abs(optax.tree.get(state, "trace")).max() < 10


def spoiled(result, value, replica=1):
    return jnp.asarray(last(result)).at[replica].set(value)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica", "shard_map")
def test_a_broken_replica_gets_the_params_and_a_sound_ones_moments(launcher):
    grads = GRADS.copy()
    grads[0, 2] = NAN
    tx = local(2, ADAM, heal=True)
    result = trained(tx, grads[:, :4], launcher=launcher)
    assert_same_bits(at(result.params, 0, 3), at(result.params, 1, 3))
    assert_same_bits(*(at(ampgrad.inner_state(result.state), replica) for replica in (0, 1)))
    np.testing.assert_array_equal(result.metrics["healed"].T, [[0] * 4] * 3 + [[1, 0, 0, 0]])
    assert result.metrics["live_replicas"][0, 3] == 3
    ampgrad.check_health(result.state)
    assert not np.array_equal(*at(ampgrad.inner_state(result.state)[0].mu, slice(1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("value", [NAN, INF, 1e20])
@pytest.mark.parametrize("storage", ["float32", "remainder", "remainder8", "kahan", "stochastic"])
@pytest.mark.quick_cases("float32-nan", "remainder8-1e+20")
def test_masters_the_loss_scale_and_the_average_are_healed_too(storage, value):
    inner = ampgrad.average_params(ampgrad.compact_state(ADAM, min_size=0), 0.5)
    tx = local(2, ampgrad.mixed_precision(inner, storage=storage), heal=True, reject_outliers=3)
    params = jnp.ones((4, 8), jnp.bfloat16)
    first = trained(tx, GRADS[:, :2], params)
    grads = GRADS[:, 2:4].copy()
    grads[1] = NAN
    result = trained(tx, grads, spoiled(first, value), first.state)
    masters = ampgrad.master_params(result.state, last(result))
    assert_same_bits(masters[1], masters[0])
    assert_same_bits(last(result)[1], last(result)[0])
    assert_close(ampgrad.averaged_params(result.state)[1], masters[1], atol=0.01)
    report = at(result.metrics, slice(None), -1)
    assert (report["loss_scale"] == 2**15).all()
    assert report["skipped_steps"].tolist() == [0, 2, 0, 0]


@pytest.mark.slow
def test_a_streaming_replica_is_healed_whole_at_the_first_fragment():
    tx = ampgrad.diloco(SGD, AXIS, 4, fragments=2, delay=1, mix=0.5, heal=True)
    grads = GRADS.copy()
    grads[3, 0] = NAN
    result = trained(tx, grads)
    assert np.isfinite(result.params[:, 1:]).all()
    assert result.metrics["healed"][:, -1].tolist() == [0, 0, 0, 1]


@pytest.mark.slow
def test_moments_that_overflowed_are_replaced():
    grads = GRADS[:, :2].copy()
    grads[2, 0] = 1e30  # Adam's step is then 0 for ever.
    result = trained(local(2, ADAM, heal=True), grads)
    assert np.isfinite(optax.tree.get(result.state, "nu")).all()
    assert result.metrics["healed"][:, -1].tolist() == [0, 0, 1, 0]


@pytest.mark.slow
def test_if_all_break_all_return_to_the_anchor():
    grads = GRADS.copy()
    grads[:, 2] = NAN
    result = trained(local(2, ADAM, heal=True), grads)
    assert_same_bits(result.params[:, 3], result.params[:, 1])
    assert np.isfinite(last(result)).all()
    assert (result.params[:, 5] != result.params[:, 3]).all()


@pytest.mark.slow
def test_a_replica_that_starts_broken_is_healed():
    params = ZEROS.copy()
    params[0] = NAN
    result = trained(local(heal=True), GRADS[:, :4], params)
    expected = -GRADS[1:, :2].sum(1).mean(0) - GRADS[:, 2:4].sum(1).mean(0)
    assert_close(last(result), np.tile(expected, (4, 1)), atol=1e-5)


@pytest.mark.slow
def test_a_frozen_inf_survives_and_a_local_nan_is_reported(unguarded):
    params = stacked({"w": np.zeros(8), "mask": jnp.full(2, -INF, jnp.bfloat16), "own": 0.0})
    tx = local(
        2,
        ampgrad.master_weights(unguarded(SGD)),
        heal=True,
        mask={"w": True, "mask": True, "own": False},
    )
    grads = {"w": GRADS.copy(), "mask": None, "own": GRADS[..., 0].copy()}
    grads["w"][0, 0], grads["own"][1, 0] = NAN, NAN
    result = trained(tx, grads, params)
    assert (result.params["mask"] == -INF).all()
    assert result.metrics["healed"][:, -1].tolist() == [1, 0, 0, 0]
    with pytest.raises(RuntimeError, match="1 of 4 replicas"):
        ampgrad.check_health(result.state)


@pytest.mark.slow
def test_the_moments_of_a_local_param_are_not_another_replicas(unguarded):
    tx = local(1, unguarded(optax.sgd(1.0, 0.5)), heal=True, mask={"w": True, "expert": False})
    grads = {"w": np.float32([[1], [NAN]]), "expert": np.float32([[100], [-1]])}
    result = trained(tx, grads, {"w": ZEROS[:2, 0], "expert": ZEROS[:2, 0]})
    assert_close(optax.tree.get(result.state, "trace"), {"w": 1, "expert": np.float32([100, -1])})


@pytest.mark.slow
def test_a_rejected_replica_gets_the_others_fp8_statistics():
    params = stacked({"w": 0.0, "x_amax_history": jnp.ones(2), "x_scale": jnp.ones(1)})
    sizes = np.float32([1, 2, 1, 1e15])
    grads = jax.vmap(lambda p, size: jax.tree.map(lambda x: size + 0 * x[None], p))(params, sizes)
    result = last(trained(local(1, heal=True, reject_outliers=3), grads, params))
    assert_close((result["x_amax_history"], result["x_scale"]), (2, 2))


@pytest.mark.slow
def test_a_healed_replica_forgets_what_its_windows_codec_missed():
    inner = ampgrad.accumulate(SGD, 1, axis_name="data", codec=ampgrad.quantize(4))
    tx, params = local(1, inner, heal=True, reject_outliers=3), jnp.zeros((4, 1, 8))
    step = jax.vmap(lambda p, s, g: stepped(tx, p, g, s, direct=True), axis_name="data")
    step, state = jax.jit(jax.vmap(step, axis_name=AXIS)), jax.vmap(jax.vmap(tx.init))(params)
    for size in 1e15, 1, 1:
        grads = GRADS[:, :1] * np.float32([1, 1, 1, size])[:, None, None]
        params, state = step(params, state, grads)
    assert ampgrad.metrics(state)["healed"][:, 0].tolist() == [0, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["restore", "adopt"])
@pytest.mark.quick_cases("adopt")
def test_steps_from_before_weights_were_switched_on_still_count(by, tmp_path):
    before, tx = trained(local(4, outer=SGD), GRADS[:, :2]), local(4, outer=SGD, weighted=True)
    fresh = jax.vmap(tx.init)(ZEROS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", before.state)
    state = (
        ampgrad.adopt(fresh, before.state)
        if by == "adopt"
        else ampgrad.restore(tmp_path / "run", fresh)
    )
    finish = jax.vmap(lambda p, s: stepped(tx, p, None, s, direct=True, sync=True), axis_name=AXIS)
    assert_close(finish(last(before), state)[0][0], -GRADS[:, :2].sum(1).mean(0), atol=1e-5)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("explicit")
def test_sharded_replicas_vote_and_heal(axis_type):
    mesh = make_mesh((2, 2), (AXIS, "model"), axis_type)
    codec = ampgrad.sparsify(1, bits=8, block_size=8)
    tx = local(1, ampgrad.mixed_precision(ADAM), weighted=True, heal=True, codec=codec)
    params = jax.device_put(jnp.ones((4, 8), jnp.bfloat16), jax.NamedSharding(mesh, jax.P("model")))
    params, state = ampgrad.replicate((params, tx.init(params)), mesh, AXIS)

    def step(params, state, fault):
        return stepped(tx, params + fault.astype(params.dtype), params, state, direct=True)

    step = jax.jit(ampgrad.per_replica(step, mesh, AXIS))
    for fault in 0, NAN:
        params, state = step(params, state, np.float32([0, fault]))
    assert_close(params, 0.8, atol=0.01)


@pytest.mark.slow
def test_groups_that_split_their_state_heal_together():
    mesh = make_mesh((2, 2), ("group", "data"))
    inner = ampgrad.mixed_precision(ADAM, axis_name="data", shard_state=True)
    tx = ampgrad.local_sgd(inner, "group", 1, heal=True, weighted=True)
    params = jnp.ones((4, 8), jnp.bfloat16)
    params, state = ampgrad.replicate((params, tx.init(params)), mesh, ("group", "data"))

    def step(params, state, fault):
        return stepped(tx, params + fault.astype(params.dtype), params, state, direct=True)

    step = jax.jit(ampgrad.per_replica(step, mesh, ("group", "data")))
    for fault in 0, NAN:
        params, state = step(params, state, np.float32([0, 0, fault, fault]))
    assert_close(params, 0.8, atol=0.01)
    assert ampgrad.metrics(state)["healed"].tolist() == [0, 0, 1, 1]


@pytest.mark.exhaustive
def test_shards_of_a_hand_split_model_judge_their_replica_as_one():
    inner = ampgrad.static_loss_scale(SGD, 1, model_axis_name="model")
    tx = local(1, inner, reject_outliers=3, heal=True)

    def step(grad):
        return stepped(tx, jnp.zeros(()), grad, direct=True)[0]

    grads = np.float32([[1, 1], [1, 1], [2, 100]])
    assert_close(jax.vmap(jax.vmap(step, axis_name="model"), axis_name=AXIS)(grads), -1)


@pytest.mark.parametrize("holder", ["TrainState", "Optimizer"])
@pytest.mark.exhaustive
def test_flaxs_holders_heal(holder):
    tx = local(1, heal=True)

    def step(fault):
        if holder == "TrainState":
            state = ampgrad.TrainState.create(apply_fn=None, params={"w": fault}, tx=tx)
            return state.apply_gradients(grads={"w": jnp.ones(())}).params["w"]
        model = nnx.Dict(w=nnx.Param(fault))
        grads = jax.tree.map(jnp.ones_like, nnx.state(model))
        ampgrad.Optimizer(model, tx, wrt=nnx.Param).apply_gradients(model, grads)
        return model.w[...]

    assert_close(jax.vmap(step, axis_name=AXIS)(np.float32([3, NAN])), 2)


def test_mistakes_are_named():
    for settings in {"weighted": 1}, {"heal": "yes"}, {"reject_outliers": 1}, {"eager": None}:
        with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
            local(**settings)
    with pytest.raises(ValueError, match="needs three replicas"):
        trained(local(reject_outliers=3), GRADS[:2], ZEROS[:2])
    with pytest.raises(ValueError, match="apply_gradients"):
        trained(local(heal=True), direct=False)
    with pytest.raises(ValueError, match="weighted"):
        trained(local(weighted=True), state=jax.vmap(local().init)(ZEROS))
