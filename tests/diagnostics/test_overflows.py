import jax
import jax.numpy as jnp
import pytest

import ampgrad
from tests.support import AXIS, INF, NAN, SGD, launch, make_step, run, run_replicas, stacked

PARAMS = {"embed": 0.0, "head": {"w": 0.0, "b": 0.0}, "index": 1}


def test_overflows_are_counted_by_leaf_and_window():
    tx = ampgrad.mixed_precision(SGD, every=2, track_overflows=True)
    head = {"w": [INF, INF, 1, NAN, INF, 1], "b": [1.0] * 6}
    grads = {"embed": [1, 1, 1, INF, 1, 1], "head": head, "index": [0] * 6}
    state = run(tx, PARAMS, grads, weight=[1, 1, 1, 1, 0, 0]).state
    assert list(ampgrad.overflow_counts(state).items()) == [("head/w", 2), ("embed", 1)]


@pytest.mark.parametrize("codec", [None, "bf16"])
def test_check_health_names_them_over_replicas(codec):
    tx = ampgrad.mixed_precision(
        SGD, loss_scale=1, track_overflows=True, axis_name=AXIS, codec=codec
    )
    grads = {"a": jnp.ones((4, 5)), "b": jnp.ones((4, 5)).at[2].set(INF)}
    state = run_replicas(tx, stacked({"a": 0.0, "b": 0.0}), grads).state
    with pytest.raises(RuntimeError, match=r"how often: b \(5\)\.$"):
        ampgrad.check_health(state)


def test_hand_split_shards_agree_on_the_counts():
    tx = ampgrad.static_loss_scale(SGD, 1, model_axis_name=AXIS, track_overflows=True)
    params = {"a": 0.0, "b": 0.0}
    grads = {"a": jnp.ones(4), "b": jnp.array([1, INF, 1, 1])}
    _, state = launch(make_step(tx))(*stacked((params, tx.init(params))), grads)
    assert jax.tree.map(lambda x: x.tolist(), state.options) == {
        "overflows": {"a": [0] * 4, "b": [1] * 4}
    }


def test_without_tracking_there_is_no_state_and_the_errors_say_how_to_get_it():
    state = run(ampgrad.static_loss_scale(SGD, 1), 0.0, [NAN] * 5).state
    assert state.options == {}
    for read in ampgrad.overflow_counts, ampgrad.check_health:
        with pytest.raises((ValueError, RuntimeError), match="track_overflows=True"):
            read(state)
    with pytest.raises(ValueError, match="made without track_overflows"):
        ampgrad.static_loss_scale(SGD, 1, track_overflows=True).update(1.0, state)
