"""The period that follows from a sync's cost and the replicas' drift."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from ampgrad._sync import measured
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    LAUNCHERS,
    NAN,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    at,
    collectives,
    compile_replicated_step,
    launch,
    make_mesh,
    normal,
    run_replicas,
    stacked,
    stepped,
)

PARAMS = stacked(normal(0, 256))


def rule(period=4, **settings):
    return ampgrad.adaptive_local_sgd(SGD, AXIS, period, rule="measured", **settings)


def walked(tx, steps, noise=0.02, **options):
    return run_replicas(tx, PARAMS, noise * normal(1, 4, steps, 256), launcher="vmap", **options)


def quickest(cost, drift, last):
    """By trying every period."""
    if last < cost / 2:
        return 4 * cost
    periods = np.arange(1, np.ceil(min(50 * cost, 4 * last)) + 1)
    return periods[np.argmin((1 + cost / periods) * (1 + 6 * drift * np.sqrt(periods / last)))]


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "noise"), [(0.01, 0.02), (1, 1e-5), (3, 0.02), (100, 0.02)])
@pytest.mark.quick_cases("100-0.02", "0.01-0.02")
def test_each_period_is_the_quickest_for_the_drift_of_the_last(cost, noise):
    metrics = at(walked(rule(sync_cost=cost), 600, noise).metrics, 0)
    ends = np.flatnonzero(metrics["synced"])
    lengths = np.diff(ends, prepend=-1)
    assert lengths.tolist() == [4, *metrics["period"][ends[:-1]]]
    assert len(ends) > 1
    for end, length in zip(ends, lengths, strict=True):
        best = quickest(cost, metrics["drift"][end], length)
        assert metrics["period"][end] == pytest.approx(best, rel=0.03, abs=1)


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.quick_cases("apply_gradients")
def test_the_drift_is_that_of_the_params_and_the_syncs_are_plain_ones(direct):
    result = walked(rule(sync_cost=9, max_period=4), 200, direct=direct)
    assert_close(result.params, walked(ampgrad.local_sgd(SGD, AXIS, 4), 200).params, atol=1e-5)
    before = result.params[:, 2::4] - 0.02 * normal(1, 4, 200, 256)[:, 3::4]
    exact = np.sqrt(before.var(0).sum(1) / np.square(before).mean(0).sum(1))
    shares = result.metrics["drift"][0, 3::4] / exact
    assert shares.mean() == pytest.approx(1, abs=0.06)
    assert shares.std() < 0.2


@pytest.mark.slow
def test_a_broken_replica_does_not_count_and_all_agree():
    grads = 0.02 * normal(1, 4, 40, 256)
    grads[2, 1] = NAN
    metrics = run_replicas(rule(sync_cost=2), PARAMS, grads, launcher="vmap").metrics
    assert (metrics["period"] == metrics["period"][0]).all()
    assert 0.015 < metrics["drift"][0, 3] < 0.06


@pytest.mark.slow
def test_the_bounds_and_the_warm_up_hold():
    tx = rule(3, sync_cost=100, warmup_steps=2, max_period=16)
    assert np.flatnonzero(walked(tx, 22).metrics["synced"][0]).tolist() == [0, 1, 4, 20]
    assert walked(rule(sync_cost=0.01, min_period=3), 5).metrics["period"][0, -1] == 3


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test moves it, and its count of ticks soon wraps."""
    fake = types.SimpleNamespace(now=2**32 * measured._TICK - 2.5, monotonic=lambda: fake.now)
    monkeypatch.setattr(measured, "time", fake)
    return fake


def taking(seconds, clock):
    """An outer optimizer that averages, and meanwhile moves the clock."""

    def wait(deltas):
        clock.now += seconds
        return deltas

    def update(deltas, state, params=None):
        shape = jax.ShapeDtypeStruct(deltas.shape, deltas.dtype)
        return -jax.pure_callback(wait, shape, deltas), state

    return optax.GradientTransformation(lambda _: (), update)


@pytest.mark.slow
@pytest.mark.parametrize("fragments", [1, 2])
@pytest.mark.quick_cases("2")
def test_the_clock_tells_syncs_from_steps(clock, fragments):
    tx = rule(max_period=4, fragments=fragments, outer=taking(7, clock))
    step = launch(lambda params, state: stepped(tx, params, params / 8, state), replicas=1)
    params, state, costs = PARAMS[:1], jax.vmap(tx.init)(PARAMS[:1]), []
    for _ in range(8):
        clock.now += 2
        params, state = jax.block_until_ready(step(params, state))
        costs += ampgrad.metrics(state)["sync_cost"].tolist()
    # The clock starts after the first step, which may have been compiled meanwhile.
    assert_close(np.float32(costs[3::4]), np.float32([4 / 3, 1]) * fragments * 3.5, rtol=1e-4)

    clock.now += 0.001
    forced = launch(lambda p, s: stepped(tx, p, None, s, direct=True, sync=True), replicas=1)
    report = ampgrad.metrics(forced(params, state)[1])
    assert (report["sync_cost"], report["period"]) == (costs[-1], 4)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica")
def test_the_real_clock_gives_all_replicas_one_period(launcher):
    metrics = run_replicas(rule(), PARAMS, normal(1, 4, 12, 256), launcher=launcher).metrics
    assert (metrics["sync_cost"][:, -1] > 0).all()
    assert (metrics["period"] == metrics["period"][0]).all()


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("explicit")
def test_the_clock_is_read_in_sharded_replicas(axis_type):
    mesh, tx = make_mesh((2, 2), (AXIS, "model"), axis_type), ampgrad.mixed_precision(rule(2))
    params = jax.device_put(jnp.ones((4, 8), jnp.bfloat16), jax.NamedSharding(mesh, jax.P("model")))
    params, state = ampgrad.replicate((params, tx.init(params)), mesh, AXIS)
    step = ampgrad.per_replica(lambda p, s, x: stepped(tx, p, x * p, s, direct=True), mesh, AXIS)
    for _ in range(2):
        params, state = step(params, state, np.float32([0, 0.5]))
    assert_close(params, 0.625)
    assert (ampgrad.metrics(state)["sync_cost"] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("shard_state", [False, True])
@pytest.mark.quick_cases("True")
def test_the_members_of_a_data_parallel_replica_read_one_clock(shard_state):
    mesh, names = make_mesh((2, 2), (AXIS, "data")), (AXIS, "data")
    tx = ampgrad.accumulate(rule(2), 1, axis_name="data", shard_state=shard_state)
    tx = ampgrad.master_weights(tx)
    params = jnp.ones((8, 4), jnp.bfloat16)
    params, state = ampgrad.replicate((params, tx.init(params)), mesh, names)
    step = ampgrad.per_replica(lambda p, s, g: stepped(tx, p, g, s, direct=True), mesh, names)
    for grads in normal(0, 2, 4, 8, 4):
        params, state = step(params, state, grads)
    assert len(set(ampgrad.metrics(state)["sync_cost"].tolist()) - {0}) == 1


@pytest.mark.slow
def test_a_given_cost_needs_no_host_and_few_bytes():
    params = jnp.ones(4096)
    plain, own = (
        compile_replicated_step(tx, params)
        for tx in (ampgrad.local_sgd(SGD, AXIS, 4), rule(sync_cost=5))
    )
    assert "callback" not in own.as_text()
    assert all(op.gated for op in collectives(own))
    sent = [sum(op.traffic for op in collectives(x)) for x in (plain, own)]
    assert 0 < sent[1] - sent[0] < 128


@pytest.mark.slow
def test_a_run_moves_to_the_rule_and_mistakes_are_named():
    state = walked(ampgrad.local_sgd(SGD, AXIS, 2), 4).state
    tx = rule(3, sync_cost=1)
    with pytest.raises(ValueError, match="without rule='measured'"):
        walked(tx, 1, state=state)
    state = ampgrad.adopt(jax.vmap(tx.init)(PARAMS), state)
    assert walked(tx, 3, state=state).metrics["syncs"][0].tolist() == [2, 2, 3]
    with pytest.raises(ValueError, match="Pass rule='measured'"):
        ampgrad.adaptive_local_sgd(SGD, AXIS, 4, sync_cost=3)
    with pytest.raises(ValueError, match="sync_cost=0 is out of range"):
        rule(sync_cost=0)
