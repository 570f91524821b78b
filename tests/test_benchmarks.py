"""The benchmarks run, at a tiny size. Each checks that its contenders train alike."""

import math

import jax
import jax.numpy as jnp
import pytest

import ampgrad
from benchmarks import compile_time, link, optimizer_work, soak, steps, storage
from benchmarks.accelerators import estimates, rows, timings
from benchmarks.accelerators.program import Program
from benchmarks.accelerators.transformer import Transformer
from benchmarks.report import Result
from tests.support import make_mesh


@pytest.mark.parametrize(
    ("benchmark", "size"),
    [
        (optimizer_work.window, {"side": 8}),
        (optimizer_work.single_step, {"side": 8}),
        (storage.costs, {"side": 8}),
        (compile_time.over_bare, {"leaves": 2}),
    ],
)
def test_benchmark_runs(benchmark, size, monkeypatch):
    monkeypatch.setattr(optimizer_work, "LEAVES", 2)
    results = benchmark(2, **size)
    assert results
    assert all(0 < result.measured < math.inf for result in results)


def test_the_accelerators_rows_run_on_any_device():
    results = timings.measure(jax.devices()[:2], 2, side=8, model=Transformer(8, 1, 256, 4))
    assert len(results) == 25
    assert all(0 < result.measured < math.inf for result in results)


def test_the_demos_step_is_estimated():
    table = rows.demo()
    found = estimates.estimate(table, table.rows["the demo"], jax.devices(), opens=False)
    assert found.peak > 2 + 4 + 8  # The params, their masters and Adam's moments.


def test_a_programs_cost_counts_trips_gates_and_reductions():
    def step(x, limit):
        x, _ = jax.lax.scan(lambda x, _: (jax.lax.psum(x, "r"), None), x, length=3)
        return jax.lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, -c[1]), (0, x))[1]

    mapped = ampgrad.per_replica(step, make_mesh(names=("r",)), "r", in_axes=(0, None))
    program = Program(jax.jit(mapped).lower(jnp.ones((4, 2**20)), 1).compile().as_text())
    shut, opened = program.cost(gates_open=False), program.cost(gates_open=True)
    assert (shut["waits"], opened["waits"], shut["reduced"]) == (1, 2, 3 * 2**22)
    assert opened["moved"] - shut["moved"] == pytest.approx(2 * 2**22, abs=100)


def test_a_contender_that_does_less_work_is_caught():
    states = {"first": (jnp.ones(2),), "idle": (jnp.zeros(2),)}
    with pytest.raises(RuntimeError, match="idle"):
        steps.require_same_params(states, jnp.zeros(2), 0.05)


def test_targets_are_judged_without_rounding():
    assert Result("", 4.0001, at_most=4).missed
    assert Result("", 6.999, at_least=7).missed
    assert not Result("", 7, at_least=7).missed


def test_a_short_soak_ends_sound():
    assert not any(result.missed for result in soak.million_calls(1, calls=20_000))


def test_without_namespaces_the_link_says_so_and_still_runs_both_ends(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("PATH", "")
    code = "import os, sys; open(os.path.join(sys.argv[1], os.environ['JAX_PROCESS_ID']), 'x')"
    link.run_on_both_ends(["-c", code, str(tmp_path)])
    assert "not shaped" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
