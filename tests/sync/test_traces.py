"""Replays of Paddle's and PyTorch's local SGD."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import AXIS, assert_close, make_mesh, replay_regression, stacked, trace_cases

# Paddle casts NaN to an integer, or keeps a reference that is not positive.
DIFFERS_ON_PURPOSE = {
    "loss_always_negative",
    "loss_turns_negative",
    "loss_nan",
    "lr_turns_zero",
    "lr_starts_at_zero",
}


def replay(tx, trace, case, shape=(2,), axes=(AXIS,)):
    """Returns params by step and worker, and the first worker's metrics."""
    steps, workers = len(case["expected"]["params"]), math.prod(shape)
    x, y = (jnp.array(trace["inputs"][name])[:steps, :workers].swapaxes(0, 1) for name in "xy")
    offset = np.float32(case.get("inputs", {}).get("loss_offset", 0))
    train = ampgrad.per_replica(
        lambda *args: replay_regression(tx, *args, offset), make_mesh(shape, axes), axes
    )
    result = jax.device_get(
        train(stacked(jnp.array(trace["inputs"]["init_params"]), workers), x, y)
    )
    return result.params.swapaxes(0, 1), {key: rows[0] for key, rows in result.metrics.items()}


def assert_matches(trace, case, params, report):
    assert (np.flatnonzero(report["synced"]) + 1).tolist() == case["expected"]["sync_steps"]
    assert_close(params, case["expected"]["params"], trace["rtol"], trace["atol"])


def paddle_rate(case):
    return lambda steps: jnp.array(case["inputs"]["lr"])[steps]


def paddle_optimizer(case):
    config = case["config"]
    return optax.sgd(paddle_rate(case), config.get("momentum"), config.get("nesterov", False))


def paddle_adaptive(case):
    return ampgrad.adaptive_local_sgd(
        paddle_optimizer(case),
        AXIS,
        case["config"]["init_k_steps"],
        learning_rate=paddle_rate(case),
        warmup_steps=case["config"]["begin_step"],
    )


@trace_cases("local_sgd_paddle")
@pytest.mark.quick_cases("k4_begin5", "k5_begin3_momentum_lr_steps", "k1_begin1")
def test_paddle(trace, case):
    period, warmup = case["config"]["k_steps"], case["config"]["begin_step"]
    tx = ampgrad.local_sgd(paddle_optimizer(case), AXIS, period, warmup_steps=warmup)
    assert_matches(trace, case, *replay(tx, trace, case))


@trace_cases("adaptive_local_sgd_paddle", lambda case: case["name"] not in DIFFERS_ON_PURPOSE)
@pytest.mark.quick_cases("k4_begin0", "k3_begin2_lr_steps", "k2_begin1_hits_16")
def test_paddle_adaptive(trace, case):
    params, report = replay(paddle_adaptive(case), trace, case)
    assert report["period"].tolist() == case["expected"]["k_steps"]
    assert_matches(trace, case, params, report)


@trace_cases("adaptive_local_sgd_paddle", lambda case: case["name"] in DIFFERS_ON_PURPOSE)
def test_paddle_adaptive_until_its_rule_breaks_down(trace, case):
    params, report = replay(paddle_adaptive(case), trace, case)
    expected, rates = case["expected"], case["inputs"]["lr"]
    # Both first consult the rule at step 5.
    assert_close(params[:5], expected["params"][:5], trace["rtol"], trace["atol"])
    if case["name"] == "lr_starts_at_zero":
        progress = rates[1] / rates[4] * expected["avg_loss"][4] / expected["avg_loss"][1]
        assert report["period"][4] == math.ceil(math.sqrt(4 * progress))
    else:
        assert report["period"][4] == 4 != expected["k_steps"][4]


def with_pytorch_hook(config, axes):
    """PyTorch's hook averages gradients, not params, during its warm-up."""

    def update(grads, steps, params=None):
        warming_up = steps < config["start_localSGD_iter"]
        return jnp.where(warming_up, jax.lax.pmean(grads, axes), grads), steps + 1

    hook = optax.GradientTransformation(lambda _: 0, update)
    return optax.chain(hook, optax.sgd(config["lr"], config["momentum"]))


def first_sync_after(delay, period):
    return lambda steps: jnp.where(steps <= delay, delay + 1, period)


@trace_cases("local_sgd_torch", lambda case: case["config"]["averager"] == "periodic")
@pytest.mark.quick_cases("periodic_n2_p3_warmup2", "periodic_n4_p4_warmup0")
def test_pytorch_periodic(trace, case):
    config = case["config"]
    inner, period, warmup = (
        with_pytorch_hook(config, AXIS),
        config["period"],
        config["warmup_steps"],
    )
    if warmup:
        tx = ampgrad.local_sgd(inner, AXIS, first_sync_after(warmup, period))
    else:
        tx = ampgrad.local_sgd(inner, AXIS, period, warmup_steps=1)
    assert_matches(trace, case, *replay(tx, trace, case, (config["workers"],)))


@pytest.mark.slow
@trace_cases("local_sgd_torch", lambda case: case["config"]["averager"] == "hierarchical")
def test_pytorch_hierarchical(trace, case):
    config, axes = case["config"], ("slow", "fast")
    tx = with_pytorch_hook(config, axes)
    for (period, _), axis_name in zip(config["period_group_size"], ["fast", axes], strict=True):
        delay = math.ceil(config["warmup_steps"] / period) * period
        tx = ampgrad.local_sgd(tx, axis_name, first_sync_after(delay, period))
    assert_matches(trace, case, *replay(tx, trace, case, (2, 2), axes))
