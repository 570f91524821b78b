import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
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
)

SETTINGS = {"threshold": 2.0, "decay": 0.9, "warmup_steps": 5}
CLIP = ampgrad.zclip(**SETTINGS)
CLIPPED_SGD = optax.chain(CLIP, SGD)
GRADS = normal(0, 40, 6)
GRADS[[2, 10, 11, 30]] *= np.float32([[2], [30], [4], [1e4]])


def expected(grads, threshold=2.0, decay=0.9, warmup_steps=5):
    first, results, mean, variance = [], [], 0, 0
    for grad in np.float64(grads):
        norm = kept = np.linalg.norm(grad)
        if len(first) < warmup_steps:
            first.append(norm)
            mean, variance = np.mean(first), np.var(first)
        else:
            if (z := (norm - mean) / variance**0.5) > threshold:
                kept = mean + threshold**2 * variance**0.5 / z
            mean = decay * mean + (1 - decay) * kept
            variance = decay * variance + (1 - decay) * (kept - mean) ** 2
        results.append(grad * kept / norm)
    return np.array(results)


def clipped(grads, clip=CLIP):
    return jax.lax.scan(lambda state, grad: clip.update(grad, state)[::-1], clip.init(None), grads)


compiled = jax.jit(clipped, static_argnums=1)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e30])
def test_it_matches_numpy_at_any_size(size):
    grads = GRADS * np.float32(size)
    state, results = compiled(grads)
    assert_close(results, expected(grads), rtol=2e-5, atol=0)
    assert state.clipped_steps == (results != grads).any(1).sum() >= 3


def test_its_settings_may_be_traced_and_default_to_the_papers():
    results = compiled(GRADS, optax.inject_hyperparams(ampgrad.zclip)())[1]
    assert_close(results, expected(GRADS, 2.5, 0.97, 25), rtol=2e-5)


@pytest.mark.parametrize("bad", [0.0, INF, NAN])
def test_zero_and_non_finite_gradients_pass_and_leave_no_trace(bad):
    grads, rows = GRADS.copy(), [0, 1, 3, 4, 5, 6, 20]
    grads[rows] = bad
    results = np.asarray(compiled(grads)[1])
    np.testing.assert_array_equal(results[rows], grads[rows])
    assert_close(np.delete(results, rows, 0), expected(np.delete(grads, rows, 0)), rtol=2e-5)


def test_a_norm_beyond_fp32_is_clipped_and_spoils_no_warm_up():
    grads = GRADS.copy()
    grads[[0, 20]] = 3e38
    assert_close(compiled(grads)[1][1:], expected(grads[1:]), rtol=2e-5)


def test_after_equal_norms_a_spike_is_cut_to_them():
    grads = np.ones_like(GRADS)
    grads[20] = 1000
    with jax.debug_nans(), jax.debug_infs():
        assert_close(compiled(grads)[1], np.ones_like(grads))


def test_fp16_gradients_keep_their_dtype():
    grads = np.float16(GRADS[:12] * 100)
    results = compiled(grads)[1]
    assert results.dtype == jnp.float16
    assert_close(results, expected(grads), rtol=2e-3)


@pytest.mark.slow
def test_its_derivative_matches_a_finite_difference():
    grads, direction = GRADS[:12], normal(1, 12, 6)
    derivative = jax.jit(jax.grad(lambda grads: clipped(grads)[1].sum()))(grads)
    above, below = (expected(grads + step * np.float64(direction)).sum() for step in (1e-6, -1e-6))
    assert_close(np.vdot(derivative, direction), (above - below) / 2e-6, rtol=1e-4)


def test_inside_the_wrappers_it_sees_each_sound_window_once():
    grads = GRADS.copy()
    grads[6] = INF
    result = run(ampgrad.mixed_precision(CLIPPED_SGD, every=2), np.zeros(6, np.float32), grads)
    windows = np.delete(grads.reshape(20, 2, 6).mean(1), 3, 0)
    assert_close(result.params[-1], -expected(windows).sum(0), atol=1e-4)


def test_the_norm_covers_all_shards():
    tx = ampgrad.mixed_precision(CLIPPED_SGD, model_axis_name=AXIS)
    shards = np.stack(np.split(GRADS, 2, axis=1))
    result = run_replicas(tx, jnp.zeros((2, 3)), shards, launcher="shard_map")
    assert_close(result.params[:, -1].ravel(), -expected(GRADS).sum(0), atol=1e-4)


@pytest.mark.slow
def test_local_replicas_keep_their_own_statistics_through_a_checkpoint(tmp_path):
    grads = np.stack([GRADS, 3 * GRADS])
    result = run_replicas(ampgrad.local_sgd(CLIPPED_SGD, AXIS, 4), jnp.zeros((2, 6)), grads)
    assert_close(result.params[0, -1], -2 * expected(GRADS).sum(0), atol=1e-4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", result.state)

    assert_same_bits(ampgrad.restore(tmp_path / "run", result.state), result.state)
    merged = ampgrad.restore(tmp_path / "run", at(result.state, slice(1)), resize=True)
    alone = compiled(GRADS)[0]
    doubled = alone._replace(norm_mean=2 * alone.norm_mean, norm_deviation=2 * alone.norm_deviation)
    assert_close(at(merged.inner_state[0], 0), doubled, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"), [("threshold", 0), ("threshold", NAN), ("decay", 1), ("warmup_steps", 1)]
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name}={value} is out of range"):
        ampgrad.zclip(**{name: value})
