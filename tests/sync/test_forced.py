"""`sync=True` on a call that trains nothing, as at the end of an epoch."""

import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.support import AXIS, NAN, SGD, assert_close, run_replicas, stacked

INNER = ampgrad.mixed_precision(SGD)


def ending(tx, weights, dtype=jnp.float32):
    """The last call is forced. Gradients are 1."""
    weights = np.broadcast_to(weights, (2, np.shape(weights)[-1]))
    forced = stacked(np.arange(weights.shape[1]) == weights.shape[1] - 1, 2)
    grads = jnp.ones((*weights.shape, 2))
    result = run_replicas(
        tx, jnp.zeros((2, 2), dtype), grads, launcher="vmap", weight=weights, sync=forced
    )
    assert result.metrics["synced"][:, -1].all()
    return result.params[0, -1]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"delay": 1}, {"codec": ampgrad.quantize(8)}])
def test_momentum_alone_does_not_move_the_model(settings):
    tx = ampgrad.diloco(INNER, AXIS, 2, **settings)
    assert_close(ending(tx, [1, 1, 0]), np.full(2, -2.66))


@pytest.mark.slow
def test_what_mixing_has_left_is_plainly_averaged():
    tx = ampgrad.diloco(INNER, AXIS, 2, mix=0.5)
    assert_close(ending(tx, [1, 1, 0]), np.full(2, (-2 - 2.66) / 2))


@pytest.mark.slow
def test_nor_after_more_padding():
    assert_close(ending(ampgrad.diloco(INNER, AXIS, 2), [1, 1, 0, 0]), np.full(2, -2.66))


@pytest.mark.slow
def test_nor_where_params_cannot_hold_the_anchor():
    tx = ampgrad.diloco(ampgrad.accumulate(SGD, 1), AXIS, 2)
    assert (ending(tx, [1, 1, 0], jnp.bfloat16) == jnp.bfloat16(-2.66)).all()


@pytest.mark.slow
@pytest.mark.parametrize("storage", [None, "remainder8", "kahan", "stochastic"])
@pytest.mark.quick_cases("None")
def test_nor_there_after_more_padding(storage):
    inner = ampgrad.accumulate(SGD, 1)
    tx = ampgrad.diloco(
        ampgrad.master_weights(inner, storage=storage) if storage else inner, AXIS, 4
    )
    assert_close(ending(tx, [1, 1, 1, 1, 0, 0], jnp.bfloat16), np.full(2, -5.32), atol=0.04)


def nesterov(*deltas):
    anchor = speed = 0
    for delta in deltas:
        speed = 0.9 * speed + delta
        anchor -= 0.7 * (delta + 0.9 * speed)
    return anchor


@pytest.mark.parametrize(
    ("weights", "delta"), [([[1, 1, 0], [1, 1, 1]], 0.5), ([1, 1, 1, 0], 1)], ids=["one", "earlier"]
)
def test_any_progress_takes_its_outer_step(weights, delta):
    assert_close(ending(ampgrad.diloco(INNER, AXIS, 2), weights), np.full(2, nesterov(2, delta)))


@pytest.mark.slow
def test_only_the_fragment_that_has_trained_since_it_was_sent_steps():
    tx = ampgrad.diloco(INNER, AXIS, 2, fragments=2)
    assert_close(ending(tx, [1, 1, 0]), np.array([nesterov(1, 1), nesterov(2)]))


@pytest.mark.slow
def test_a_fragment_that_has_just_left_takes_no_second_step():
    tx = ampgrad.diloco(INNER, AXIS, 2, fragments=2, delay=1)
    assert_close(ending(tx, [1, 0]), np.full(2, nesterov(1)))


@pytest.mark.slow
def test_progress_counts_beside_a_huge_value():
    tx, params = ampgrad.diloco(INNER, AXIS, 8), stacked(np.float32([0, -1e9]), 2)
    weight = np.float32([[1, 0]] * 2)
    result = run_replicas(tx, params, jnp.ones((2, 2, 2)), weight=weight, sync=1 - weight)
    assert_close(result.params[0, -1, 0], nesterov(1))


def forced_after_a_sync(params):
    tx = ampgrad.diloco(INNER, AXIS, 1)
    state = run_replicas(tx, jnp.zeros(2), jnp.ones((2, 1)), launcher="vmap").state
    ones = jnp.ones((2, 1))
    return run_replicas(tx, params, ones, state, "vmap", weight=0 * ones, sync=ones)


@pytest.mark.slow
def test_an_edit_since_the_sync_is_kept():
    assert_close(forced_after_a_sync([7.0, 7.0]).params[0], 7)


@pytest.mark.slow
def test_a_lost_replica_is_still_noticed():
    result = forced_after_a_sync([nesterov(1), NAN])
    assert_close(result.params[0], nesterov(1))
    assert result.metrics["live_replicas"].tolist() == [[1], [1]]
