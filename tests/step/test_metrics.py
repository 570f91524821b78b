import jax
import jax.numpy as jnp
import optax
import pytest

import ampgrad
from tests.support import AXIS, INF, NAN, SGD, assert_same_bits, run_replicas

SCALE_KEYS = {"loss_scale", "skipped_steps", "consecutive_skips", "finite", "applied"}


@pytest.mark.parametrize(
    ("tx", "keys"),
    [
        (SGD, set()),
        (ampgrad.master_weights(SGD), set()),
        (optax.chain(optax.clip(1), ampgrad.static_loss_scale(SGD, 2)), SCALE_KEYS),
        (ampgrad.accumulate(SGD, 2), {"micro_step", "windows", "applied"}),
        (ampgrad.local_sgd(SGD, AXIS, 2), {"period", "syncs", "live_replicas", "synced"}),
    ],
)
def test_each_wrapper_contributes_its_keys(tx, keys):
    report = ampgrad.metrics(tx.init(1.0))
    assert set(report) == keys
    assert not report.get("applied")
    assert not report.get("synced")


@pytest.mark.slow
def test_flags_describe_the_last_call():
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2, initial_scale=8), AXIS, 2)
    grads = [[1.0, 1.0, INF, 1.0, 1.0, 1.0, 1.0, 1.0]] * 2
    report = run_replicas(tx, [0.0, 0.0], grads, weight=[[1, 1, 1, 1, 0, 0, 1, 1]] * 2).metrics
    assert {key: values[0].tolist() for key, values in report.items()} == {
        "applied": [0, 1, 0, 0, 0, 0, 0, 1],
        "finite": [1, 1, 1, 0, 1, 1, 1, 1],
        "synced": [0, 0, 0, 1, 0, 0, 0, 1],
        "micro_step": [1, 0, 1, 0, 1, 0, 1, 0],
        "windows": [0, 1, 1, 2, 2, 3, 3, 4],
        "loss_scale": [8, 8, 8, 4, 4, 4, 4, 4],
        "skipped_steps": [0, 0, 0, 1, 1, 1, 1, 1],
        "consecutive_skips": [0, 0, 0, 1, 1, 1, 1, 0],
        "period": [2] * 8,
        "syncs": [0, 0, 0, 1, 1, 1, 1, 2],
        "live_replicas": [0, 2, 2, 2, 2, 2, 2, 2],
    }


def test_of_two_alike_the_outer_is_reported():
    tx = ampgrad.local_sgd(ampgrad.local_sgd(SGD, "fast", 2), "slow", 6)
    assert ampgrad.metrics(tx.init(1.0))["period"] == 6


def test_inner_state_removes_wrappers_wherever_they_sit():
    adam, params = optax.adam(0.1), jnp.ones(2)
    wrapped = optax.chain(optax.clip(1), ampgrad.mixed_precision(adam, every=2)).init(params)
    assert_same_bits(ampgrad.inner_state(wrapped), optax.chain(optax.clip(1), adam).init(params))


def test_counters_saturate_and_the_run_goes_on():
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2, initial_scale=8), AXIS, 1)
    names = "windows", "steps", "syncs", "skipped_steps", "consecutive_skips"
    state = jax.vmap(tx.init)(jnp.zeros(2))
    for name in names:
        state = optax.tree.set(state, **{name: jnp.full(2, 2**31 - 1)})
    result = run_replicas(tx, [0.0, 0.0], [[INF, 1.0, 1.0, 1.0], [INF, 1.0, 3.0, 3.0]], state)
    assert result.params[:, -1].tolist() == [-2, -2]
    assert result.metrics["loss_scale"][0, -1] == 4
    for key in "windows", "syncs", "skipped_steps", "consecutive_skips":
        assert result.metrics[key][0, 1] == 2**31 - 1


@pytest.mark.parametrize("faulty", ["a", "b"])
def test_an_overflow_in_either_branch_shows(faulty):
    branches = {name: ampgrad.mixed_precision(SGD, initial_scale=8) for name in "ab"}
    tx, params = optax.partition(branches, {"a": "a", "b": "b"}), {"a": 1.0, "b": 1.0}
    _, state = jax.jit(tx.update)(params | {faulty: INF}, tx.init(params), params)
    assert ampgrad.metrics(state) == {
        **{"finite": False, "applied": False, "skipped_steps": 1, "consecutive_skips": 1},
        **{"loss_scale": 4, "micro_step": 0, "windows": 1},
    }
    assert ampgrad.update_model_state(1.0, 2.0, state) == 1


@pytest.mark.slow
@pytest.mark.parametrize("labels", [{"a": "a", "b": "b"}, {"a": "b", "b": "a"}])
def test_of_two_branches_the_one_that_is_behind_is_reported(labels):
    branches = {
        labels["a"]: ampgrad.local_sgd(ampgrad.accumulate(SGD, 1), AXIS, 1),
        labels["b"]: ampgrad.local_sgd(ampgrad.accumulate(SGD, 2), AXIS, 2),
    }
    params, grads = {"a": [0.0, 0.0], "b": [0.0, NAN]}, dict.fromkeys("ab", [[1.0] * 4] * 2)
    report = run_replicas(optax.partition(branches, labels), params, grads).metrics
    assert {key: values[0, 1:].tolist() for key, values in report.items()} == {
        "applied": [1, 0, 1],
        "synced": [0, 0, 1],
        "micro_step": [0, 1, 0],
        "windows": [1, 1, 2],
        "period": [2, 2, 2],
        "syncs": [0, 0, 1],
        "live_replicas": [2, 2, 1],
    }
