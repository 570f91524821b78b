"""`track=`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    compile_replicated_step,
    make_mesh,
    normal,
    run,
    run_replicas,
    stepped,
)

ALL = "value", "weight", "grad_norm", "update_norm", "noise_scale"
CLIPPED = optax.chain(optax.clip_by_global_norm(0.25), optax.sgd(0.5))
# By replica, window and micro-batch.
GRADS, LOSSES = 1 + normal(0, 2, 3, 2, 5), normal(1, 2, 3, 2)
WEIGHTS = np.array([[[1, 3], [2, 0], [4, 4]], [[5, 2], [1, 1], [0, 7]]], np.float32)


def by_call(x):
    return x.reshape(2, 6, *x.shape[3:])


def expected_figures():
    """For each window, over both replicas."""
    found, noise, signal = [], 0, 0
    for window in range(3):
        g, w = GRADS[:, window].reshape(4, 5).astype(float), WEIGHTS[:, window].ravel()
        mean = w @ g / w.sum()
        trace = w @ ((g - mean) ** 2).sum(1) / (np.count_nonzero(w) - 1)
        noise, signal = 0.99 * noise + trace, 0.99 * signal + mean @ mean - trace / w.sum()
        value = w @ LOSSES[:, window].ravel() / w.sum()
        found.append((value, w.sum(), np.linalg.norm(mean), 0.125, noise / signal))
    return dict(zip(ALL, np.array(found).T, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["shard_map", "pmap"])
def test_figures_cover_the_window_on_all_replicas(launcher):
    tx = ampgrad.mixed_precision(CLIPPED, every=2, axis_name=AXIS, track=ALL)
    extra = {"weight": by_call(WEIGHTS), "value": by_call(LOSSES)}
    params = jnp.zeros((2, 5), jnp.bfloat16)
    metrics = run_replicas(tx, params, by_call(GRADS), None, launcher, **extra).metrics
    for name, figures in expected_figures().items():
        held_in_mid_window = np.repeat([0, *figures], 2)[1:-1]
        assert_close(metrics[name], np.stack([held_in_mid_window] * 2), rtol=1e-5)


@pytest.mark.slow
def test_stacked_gradients_under_plain_jit(platform):
    mesh = make_mesh((2,))
    tx = ampgrad.mixed_precision(CLIPPED, every=2, axis_name=AXIS, mesh=mesh, track=ALL)
    step = jax.jit(lambda *args, **extra: ampgrad.apply_gradients(tx, *args, **extra))
    params = jnp.zeros(5)
    state = tx.init(params)
    for call in range(6):
        grads, weight, value = (by_call(x)[:, call] for x in (GRADS, WEIGHTS, LOSSES))
        params, state = step(grads, state, params, weight=weight, value=value)
    figures = ampgrad.metrics(state)
    assert_close({name: figures[name] for name in ALL}, at(expected_figures(), -1), rtol=1e-5)


@pytest.mark.parametrize("average", [True, False])
def test_the_noise_scale_of_a_known_distribution(average):
    """32 values of variance 4 per example, about a mean whose squared norm is 8: 128 / 8."""
    sizes = np.tile(np.float32([2, 6, 3, 5]), 500)
    grads = 0.5 + 2 * normal(2, 2000, 32) / np.sqrt(sizes)[:, None]
    tx = ampgrad.accumulate(SGD, 4, average=average, track="noise_scale")
    found = run(tx, jnp.zeros(32), grads, weight=sizes).metrics["noise_scale"]
    assert found[400:].mean() == pytest.approx(16, rel=0.05)


def test_a_skipped_window_shows_its_norm_and_leaves_the_noise_scale_alone():
    tx = ampgrad.mixed_precision(SGD, every=2, track=ALL)
    grads, weight = [1.0, 3.0, NAN, 1.0, NAN, NAN], [1, 1, 1, 1, 0, 0]
    metrics = at(run(tx, 0.0, grads, weight=weight, value=grads).metrics, slice(1, None, 2))
    np.testing.assert_array_equal(metrics["grad_norm"], [2, NAN, NAN])
    assert metrics["update_norm"].tolist() == [2, 0, 0]
    assert metrics["weight"].tolist() == [2, 2, 0]
    assert_close(metrics["noise_scale"], np.full(3, 2 / 3))


def test_a_huge_gradient_has_a_finite_norm():
    tx = ampgrad.accumulate(optax.sgd(1e-30), 1, track=("grad_norm", "update_norm"))
    figures = ampgrad.metrics(stepped(tx, jnp.zeros(2), jnp.array([3e30, 4e30]))[1])
    assert_close((figures["grad_norm"], figures["update_norm"]), (5e30, 5))


def test_norms_cover_the_shards_of_a_model_split_by_hand():
    tx = ampgrad.mixed_precision(SGD, model_axis_name=AXIS, track=("grad_norm", "update_norm"))
    metrics = run_replicas(tx, [0.0, 0.0], [[3.0], [4.0]], launcher="shard_map").metrics
    assert metrics["grad_norm"].tolist() == metrics["update_norm"].tolist() == [[5], [5]]


def test_norms_cover_the_branches_of_a_partition():
    branches = {name: ampgrad.accumulate(SGD, 1, track="grad_norm") for name in "ab"}
    tx = optax.partition(branches, {"a": "a", "b": "b"})
    _, state = stepped(tx, {"a": 0.0, "b": 0.0}, {"a": 3.0, "b": 4.0})
    assert ampgrad.metrics(state)["grad_norm"] == 5


@IN_BOTH_WAYS
def test_tracking_does_not_change_the_training(direct):
    def trained(**track):
        tx = ampgrad.mixed_precision(optax.adam(0.1), every=2, **track)
        params, grads = jnp.ones(5, jnp.bfloat16), GRADS[0, 0, 0]
        step = jax.jit(lambda: stepped(tx, params, grads, direct=direct, flush=True, value=1.0))
        params, state = step()
        return params, state.inner_state

    assert_same_bits(trained(track=ALL), trained())


@pytest.mark.slow
def test_tracking_adds_no_collective():
    def count(track):
        tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, track=track)
        return len(collectives(compile_replicated_step(tx, jnp.ones(8), value=1.0)))

    assert count(ALL) == count(()) == 1


def test_bad_use_is_explained():
    with pytest.raises(ValueError, match=r"track='loss'.*'value'"):
        ampgrad.mixed_precision(SGD, track=["loss"])
    with pytest.raises(ValueError, match="Pass every=k"):
        ampgrad.mixed_precision(SGD, track="noise_scale").init(0.0)
    tx = ampgrad.accumulate(SGD, 2, track="value")
    with pytest.raises(ValueError, match="Pass value=loss"):
        stepped(tx, 0.0, 1.0)
    with pytest.raises(ValueError, match="adopt"):
        stepped(tx, 0.0, 1.0, ampgrad.accumulate(SGD, 2).init(0.0), value=1.0)
