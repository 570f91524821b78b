import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    INF,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    normal,
    run,
    run_replicas,
    stepped,
)

CALM = [1.0, 1.25, 0.75, 1.0]


def far(series, window, sigmas):
    """The rule in NumPy."""
    first = max(min(64, window // 2) - 1, 2)
    recent = (series[max(step - window, 0) : step] for step in range(len(series)))
    return np.array(
        [
            len(before) >= first and x > before.mean() + sigmas * before.std()
            for x, before in zip(series, recent, strict=True)
        ]
    )


@pytest.mark.parametrize("window", [12, 128])
def test_skips_what_the_rule_skips(window, platform):
    grads, losses = normal(0, 300, 3) ** 3, np.exp(normal(1, 300))
    by_norm, by_loss = (far(x, window, 2.5) for x in (np.linalg.norm(grads, axis=1), losses))
    assert (by_norm & ~by_loss).any()
    assert (by_loss & ~by_norm).any()
    spikes, inner = by_norm | by_loss, optax.adamw(0.1)

    tx = ampgrad.mixed_precision(ampgrad.skip_spikes(inner, sigmas=2.5, window=window))
    result = run(tx, jnp.ones(3), grads, value=losses)
    assert result.metrics["applied"].tolist() == (~spikes).tolist()
    assert result.metrics["spikes"].tolist() == spikes.cumsum().tolist()
    assert_close(result.params[~spikes], run(inner, jnp.ones(3), grads[~spikes]).params, atol=1e-5)
    assert result.metrics["finite"].all()
    assert (result.metrics["loss_scale"] == 2**15).all()


def test_an_overflow_is_no_spike_and_blinds_nothing():
    tx = ampgrad.skip_spikes(ampgrad.dynamic_loss_scale(SGD, initial_scale=8), window=8)
    grads = [*CALM, INF, 1.0, 50.0]
    metrics = run(tx, 0.0, grads, value=[1.0] * 4 + [1e9, NAN, 1.0]).metrics
    assert metrics["applied"].tolist() == [True] * 4 + [False, True, False]
    last = at(metrics, -1)
    assert (last["spikes"], last["skipped_steps"], last["loss_scale"]) == (1, 1, 4)


def test_alone_it_skips_what_is_not_finite_and_what_is_huge():
    result = run(ampgrad.skip_spikes(SGD, window=8), 0.0, [NAN, *CALM, 1e38, 1.0])
    assert (result.params[-1], result.metrics["spikes"][-1]) == (-5, 2)


def test_a_lasting_shift_gets_through():
    grads = np.concatenate([1 + normal(0, 128) / 100, 10 + normal(1, 128) / 100])
    applied = run(ampgrad.skip_spikes(SGD), 0.0, grads).metrics["applied"]
    assert np.flatnonzero(~applied).tolist() == [128, 129, 130, 131]


def test_a_constant_is_never_a_spike():
    result = run(ampgrad.skip_spikes(SGD, window=7), 0.0, [0.1] * 20, value=[-0.3] * 20)
    assert result.metrics["applied"].all()


def test_a_spike_in_one_micro_batch_drops_the_window_on_all_replicas():
    tx = ampgrad.mixed_precision(ampgrad.skip_spikes(SGD, window=8), every=2, axis_name=AXIS)
    calm = np.repeat([*CALM, 1.0], 2)
    losses = np.stack([calm, calm])
    losses[1, 8] = 99
    result = run_replicas(tx, [0.0, 0.0], np.stack([calm, calm]), None, "shard_map", value=losses)
    assert result.params[:, -1].tolist() == [-4, -4]
    assert result.metrics["spikes"][:, -1].tolist() == [1, 1]


def test_shards_of_a_model_decide_together():
    tx = ampgrad.static_loss_scale(ampgrad.skip_spikes(SGD, window=8), 1, model_axis_name=AXIS)
    result = run_replicas(tx, [0.0, 0.0], [[*CALM, 1.0], [*CALM, 99.0]], launcher="shard_map")
    assert result.params[:, -1].tolist() == [-4, -4]


def test_a_replica_with_a_spike_still_joins_the_sync():
    tx = ampgrad.skip_spikes(ampgrad.local_sgd(SGD, AXIS, 5), window=8)
    result = run_replicas(tx, [0.0, 0.0], [[*CALM, 1.0], [*CALM, 99.0]], launcher="shard_map")
    assert result.params[:, -1].tolist() == [-4.5, -4.5]
    assert result.metrics["spikes"][:, -1].tolist() == [0, 1]


def test_a_window_with_no_weight_is_not_recorded():
    tx = ampgrad.accumulate(ampgrad.skip_spikes(SGD, window=8), 1)
    with_gap = run(tx, 0.0, [1.0, 99.0, 2.0], weight=[1, 0, 1]).state.inner_state
    assert_same_bits(with_gap, run(tx, 0.0, [1.0, 2.0], weight=[1, 1]).state.inner_state)


def test_bad_use_is_explained():
    with pytest.raises(ValueError, match="sigmas=0"):
        ampgrad.skip_spikes(SGD, sigmas=0)
    with pytest.raises(ValueError, match="window=1"):
        ampgrad.skip_spikes(SGD, window=1)
    with pytest.raises(ValueError, match="already contains skip_spikes"):
        ampgrad.skip_spikes(ampgrad.skip_spikes(SGD))
    with pytest.raises(ValueError, match="not lower the scale"):
        ampgrad.skip_spikes(optax.chain(ampgrad.dynamic_loss_scale(SGD))).init(0.0)
    with pytest.raises(ValueError, match="window=128, not 4"):
        stepped(ampgrad.skip_spikes(SGD, window=4), 0.0, 1.0, ampgrad.skip_spikes(SGD).init(0.0))
