"""From about 4,096 values, the CPU sums with a library whose `maximum` drops NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import SGD

ONES = jnp.ones(8192)
pytestmark = pytest.mark.parametrize("spoiled", [slice(1), slice(None)], ids=["one", "all"])


def after_nan(tx, spoiled):
    return jax.jit(tx.update)(ONES.at[spoiled].set(np.nan), tx.init(ONES), ONES)


def test_the_tracked_norm_is_nan(spoiled):
    _, state = after_nan(ampgrad.mixed_precision(SGD, track="grad_norm"), spoiled)
    assert np.isnan(ampgrad.metrics(state)["grad_norm"])


def test_the_clip_gives_what_optax_does(spoiled):
    updates, _ = after_nan(ampgrad.clip_by_global_norm(1.0), spoiled)
    expected, _ = after_nan(optax.clip_by_global_norm(1.0), spoiled)
    np.testing.assert_array_equal(updates, expected)


def test_zclip_does_not_measure_the_step(spoiled):
    _, state = after_nan(ampgrad.zclip(), spoiled)
    assert (state.measured_steps, state.norm_mean) == (0, 0)


def test_skip_spikes_drops_the_step(spoiled):
    updates, state = after_nan(ampgrad.skip_spikes(SGD), spoiled)
    assert not ampgrad.metrics(state)["applied"]
    np.testing.assert_array_equal(updates, 0)
