"""The benchmark runs, and the figure that needs no clock meets its target."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from benchmarks import autocast as benchmark


@pytest.mark.parametrize("build", [benchmark.build_demo_model, benchmark.build_linen_model])
def test_the_benchmarks_transformers_save_little(build):
    model = build(256, 2)
    loss, args = model.loss(jnp.float32), (jax.eval_shape(model.init), np.zeros((8, 129), np.int32))
    mixed, plain = (benchmark.count_saved_bytes(fn, *args) for fn in (ampgrad.autocast(loss), loss))
    assert mixed <= 0.65 * plain


@pytest.mark.exhaustive
def test_it_runs_at_a_tiny_size(monkeypatch):
    monkeypatch.setattr(benchmark, "DEPTHS", (1, 2))
    batch = jnp.arange(18).reshape(2, 9)
    results = benchmark.time_steps("Demo", benchmark.build_demo_model(16, 0), batch, 2)
    results += benchmark.time_tracing(
        "Demo", lambda depth: benchmark.build_demo_model(16, depth), batch, 2
    )
    assert len(results) == 7
    assert all(0 < result.measured < math.inf for result in results)
