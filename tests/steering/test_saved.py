"""Tracked numbers, spike statistics and the average move to other settings and replica counts."""

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import ampgrad
from tests.support import AXIS, SGD, assert_close, run, run_replicas, stacked

TRACK = "grad_norm", "noise_scale"


@pytest.mark.slow
def test_a_plain_run_gains_every_option_in_mid_window():
    old = ampgrad.mixed_precision(optax.sgd(1.0, 0.5), every=2)
    inner = ampgrad.average_params(ampgrad.skip_spikes(optax.sgd(1.0, 0.5)), 0.5)
    new = ampgrad.mixed_precision(inner, every=2, track=TRACK)
    before = run(old, 0.0, [1.0, 3.0, 5.0])
    after = run(new, before.params[-1], [3.0], ampgrad.adopt(new.init(0.0), before.state))
    assert (after.params[0], ampgrad.averaged_params(after.state)) == (-7, -4.5)
    # Half a window tells nothing of the noise.
    assert (after.metrics["grad_norm"][0], after.metrics["noise_scale"][0]) == (4, 0)


def test_tracking_stops_without_a_word():
    old, new = ampgrad.accumulate(SGD, 2, track=TRACK), ampgrad.accumulate(SGD, 2)
    state = ampgrad.adopt(new.init(0.0), run(old, 0.0, [1.0, 3.0, 5.0]).state)
    assert run(new, 0.0, [3.0], state).params[0] == -4


@pytest.mark.parametrize("window", [4, 8])
def test_spike_statistics_move_to_another_window(window):
    old, new = ampgrad.skip_spikes(SGD, window=6), ampgrad.skip_spikes(SGD, window=window)
    state = ampgrad.adopt(new.init(0.0), run(old, 0.0, [500.0, 1.0, 2.0, 1.0, 2.0]).state)
    assert run(new, 0.0, [100.0], state).metrics["spikes"][0] == (window == 4)


def test_an_average_is_not_dropped_in_silence():
    old, new = ampgrad.average_params(SGD, 0.5), ampgrad.accumulate(SGD, 1)
    state = run(old, 0.0, [2.0]).state
    assert ampgrad.averaged_params(ampgrad.adopt(old.init(0.0), state)) == -1
    with pytest.raises(ValueError, match="average"):
        ampgrad.adopt(new.init(0.0), state)
    ampgrad.adopt(new.init(0.0), state, discard="average")


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [2, 8])
@pytest.mark.quick_cases("2")
def test_a_run_resumes_on_another_number_of_replicas(replicas, tmp_path):
    inner = ampgrad.average_params(ampgrad.skip_spikes(SGD, window=4), 0.5)
    tx = ampgrad.accumulate(inner, 2, axis_name=AXIS, track=TRACK)
    grads = 8 + np.arange(20.0).reshape(4, 5) % 3
    before = run_replicas(tx, jnp.zeros(4), grads, launcher="vmap")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", (before.params[:, -1], before.state))
    target = stacked((0.0, tx.init(0.0)), replicas)
    params, state = ampgrad.restore(tmp_path / "run", target, resize=True)
    for name in TRACK:
        assert_close(ampgrad.metrics(state)[name], before.metrics[name][0, -1])
    assert_close(ampgrad.averaged_params(state), ampgrad.averaged_params(before.state)[0])
    after = run_replicas(tx, params, jnp.full((replicas, 1), 1e3), state, "vmap")
    assert (after.metrics["spikes"] == 1).all()
