import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.support import (
    AXIS,
    INF,
    LAUNCHERS,
    NAN,
    SGD,
    assert_all_gated,
    collectives,
    compile_replicated_step,
    run_replicas,
)

adaptive = functools.cache(ampgrad.adaptive_local_sgd)  # Equal settings then compile once.


def periods(losses, initial_period=4, inner=SGD, launcher="per_replica", weight=None, **settings):
    """The period after each call. `losses` is per call, or per replica and call."""
    losses = np.broadcast_to(np.float32(losses), (2, np.shape(losses)[-1]))
    tx = adaptive(inner, AXIS, initial_period, **{"rule": "adacomm"} | settings)
    extra_args = {"value": losses} | ({} if weight is None else {"weight": weight})
    result = run_replicas(tx, jnp.zeros(2), jnp.zeros(losses.shape), None, launcher, **extra_args)
    first, second = result.metrics["period"].tolist()
    assert first == second
    return first


@pytest.mark.parametrize(("rule", "expected"), [("paddle", 4), ("adacomm", 16)])
def test_the_rules_at_an_unchanged_loss(rule, expected):
    assert periods([0.3] * 16, 16, rule=rule, learning_rate=0.007)[-1] == expected


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica", "shard_map")
def test_the_period_follows_the_mean_loss(launcher):
    losses = [[10, 0, 0, 3, 0, 1], [22, 0, 0, 5, 0, 1]]  # Means 16, then 4 and 1 at the syncs.
    assert periods(losses, launcher=launcher) == [4, 4, 4, 2, 2, 1]


def test_a_falling_rate_lengthens_the_period_up_to_its_bound():
    def rate(steps):
        return jnp.array([1, 1 / 4, 1, 1, 1, 1e-36])[steps]

    assert periods([1] * 6, 2, learning_rate=rate, max_period=9) == [2, 4, 4, 4, 4, 9]


def test_the_period_stops_at_its_lower_bound():
    assert periods([1, 1, 1, 1e-9], min_period=3)[-1] == 3


@pytest.mark.parametrize("loss", [0, -1, NAN, INF])
def test_the_period_is_kept_where_the_rule_has_no_answer(loss):
    assert periods([4, 1, 1, loss, 1, 1, 1, 1]) == [4] * 7 + [2]


@pytest.mark.parametrize("loss", [0, -1, NAN])
def test_the_reference_is_the_first_usable_loss(loss):
    assert periods([loss, 4, 9, 1]) == [4, 4, 4, 2]


def test_the_reference_waits_for_a_positive_rate():
    def warm_up(steps):
        return jnp.minimum(steps, 1)

    assert periods([100, 4, 9, 1], learning_rate=warm_up) == [4, 4, 4, 2]


def test_a_replica_with_a_non_finite_loss_is_left_out():
    assert periods([[NAN, 0, 0, 1], [4, 0, 0, INF]])[-1] == 2


@pytest.mark.slow
def test_the_loss_is_the_windows_mean_and_an_empty_window_has_none():
    losses, weight = [[3, 5, 9, 9], [4, 4, 0, 2]], [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert periods(losses, 2, ampgrad.accumulate(SGD, 2), weight=weight) == [2, 2, 2, 1]


def test_the_loss_is_required():
    with pytest.raises(ValueError, match="value=loss"):
        run_replicas(ampgrad.adaptive_local_sgd(SGD, AXIS, 2), jnp.zeros(2), jnp.zeros((2, 1)))


def test_the_loss_too_travels_only_behind_a_gate():
    tx = ampgrad.adaptive_local_sgd(SGD, AXIS, 4)
    found = collectives(compile_replicated_step(tx, jnp.ones(100), value=1.0))
    assert_all_gated(found)
    assert sorted(sum(size for _, size in op.results) for op in found) == [2, 4 * 3, 101]


@pytest.mark.parametrize("wrap", [lambda tx: tx, ampgrad.mixed_precision], ids=["bare", "window"])
def test_the_sync_that_ends_a_run_needs_no_loss_and_keeps_the_period(wrap):
    tx = ampgrad.adaptive_local_sgd(wrap(SGD), AXIS, 9)

    def train(grad):
        params, state = ampgrad.apply_gradients(tx, grad, tx.init(0 * grad), 0 * grad, value=2.0)
        params, state = ampgrad.apply_gradients(tx, None, state, params, sync=True)
        return params, ampgrad.metrics(state)["period"]

    params, period = jax.vmap(train, axis_name=AXIS)(jnp.array([1.0, 3.0]))
    assert (params.tolist(), period.tolist()) == ([-2, -2], [9, 9])
