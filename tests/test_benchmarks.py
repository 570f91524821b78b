"""The benchmarks run, at a tiny size. Each checks that its contenders train alike."""

import hashlib
import math

import jax
import jax.numpy as jnp
import pytest

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import (
    compile_time,
    eight_bit_loss,
    few_bytes,
    link,
    muon,
    optimizer_work,
    period,
    soak,
    steps,
    storage,
    tasks,
)
from benchmarks.accelerators import estimates, rows, timings
from benchmarks.accelerators.transformer import Transformer
from benchmarks.common import texts
from benchmarks.common.program import Program
from benchmarks.report import Result
from tests.support import make_mesh


@pytest.mark.slow
@pytest.mark.parametrize(
    ("benchmark", "size"),
    [
        (optimizer_work.time_window, {"side": 8}),
        (optimizer_work.time_single_step, {"side": 8}),
        (storage.measure_costs, {"side": 8}),
        pytest.param(muon.time_on_cpus, {"width": 16, "depth": 4}, marks=pytest.mark.exhaustive),
        pytest.param(compile_time.compare_with_bare, {"leaves": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_benchmark_runs(benchmark, size, monkeypatch):
    monkeypatch.setattr(optimizer_work, "LEAVES", 2)
    results = benchmark(2, **size)
    assert results
    assert all(0 < result.measured < math.inf for result in results)


@pytest.mark.exhaustive
def test_the_accelerators_rows_run_on_any_device():
    results = timings.measure(jax.devices()[:2], 2, side=8, model=Transformer(8, 1, 256, 4))
    assert len(results) == 27
    assert all(0 < result.measured < math.inf for result in results)


@pytest.mark.exhaustive
def test_the_demos_step_is_estimated():
    table = rows.make_demo_table()
    found = estimates.estimate(table, table.rows["the demo"], jax.devices(), opens=False)
    assert found.peak > 2 + 4 + 8  # The params, their masters and Adam's moments.


def test_a_programs_cost_counts_trips_gates_and_reductions():
    def step(x, limit):
        x, _ = jax.lax.scan(lambda x, _: (jax.lax.psum(x, "r"), None), x, length=3)
        return jax.lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, -c[1]), (0, x))[1]

    mapped = ampgrad.per_replica(step, make_mesh(names=("r",)), "r", in_axes=(0, None))
    program = Program(jax.jit(mapped).lower(jnp.ones((4, 2**20)), 1).compile().as_text())
    shut, opened = program.count_cost(gates_open=False), program.count_cost(gates_open=True)
    assert (shut["waits"], opened["waits"], shut["reduced"]) == (1, 2, 3 * 2**22)
    assert opened["moved"] - shut["moved"] == pytest.approx(2 * 2**22, abs=100)


def parse_entry(lines):
    body = "".join(f"  {line}\n" for line in lines)
    return Program(f"ENTRY %main () -> f32[] {{\n{body}}}")


def test_a_collective_overlaps_only_if_a_scan_lies_between_its_start_and_end():
    lines = [
        "%a = (f32[3], f32[3]) all-reduce-start(%x)",
        '%w = f32[1] while(%x), body=%b, backend_config={"known_trip_count":{"n":"5"}}',
        "%d = f32[3] all-reduce-done(%a)",
        "%a.1 = (f32[1], f32[1]) all-reduce-start(%x)",
        "%d.1 = f32[1] all-reduce-done(%a.1)",
    ]
    for order, expected in ([0, 1, 2, 3, 4], (0.75, 5)), ([0, 2, 1, 3, 4], (0, 0)):
        assert parse_entry(lines[index] for index in order).measure_overlap() == expected


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        (
            [
                "%x = u8[100]{0} parameter(0)",
                "%start = (u8[100]{0}, u8[400]{0}) all-gather-start(%x), dimensions={0}",
                "%done = u8[400]{0} all-gather-done(%start)",
            ],
            300,
        ),
        (["%x = s4[4,200]{1,0} parameter(0)", "%y = s4[4,200]{1,0} all-to-all(%x)"], 300),
        (
            [
                "%a = f8e5m2[392]{0} parameter(0)",
                "%b = pred[4]{0} parameter(1)",
                "%c = f32[] parameter(2)",
                "%y = (f8e5m2[392]{0}, pred[4]{0}, f32[]) all-reduce(%a, %b, %c)",
            ],
            600,
        ),
    ],
)
def test_bytes_are_counted_in_the_forms_of_accelerators_and_other_codecs(lines, sent):
    assert parse_entry(lines).count_sent(4) == sent


def test_the_texts_are_those_that_the_figures_come_from():
    digests = [hashlib.sha256(texts.read(name).encode()).hexdigest() for name in texts.NAMES]
    assert digests == [
        "468d0e325a0d64457b7ad8279413e2a33038071b9b0530f8c1efe1621f438783",
        "b5bb57d637a700f50d8c7309e7340f40a333fdf2cba89d3f1da81c1b74ee8952",
    ]


def test_a_contender_that_does_less_work_is_caught():
    states = {"first": (jnp.ones(2),), "idle": (jnp.zeros(2),)}
    with pytest.raises(RuntimeError, match="idle"):
        steps.require_same_params(states, jnp.zeros(2), 0.05)


def test_targets_are_judged_without_rounding():
    assert Result("", 4.0001, at_most=4).missed
    assert Result("", 6.999, at_least=7).missed
    assert not Result("", 7, at_least=7).missed
    assert Result("", math.nan, at_most=1).missed


@pytest.mark.exhaustive
def test_the_comparison_of_bytes_runs():
    task = tasks.prepare_from_scratch(LanguageModel(16, 1, 4), 16, 0.01, held_out=8)
    fewer, lost = few_bytes.compare(task, [few_bytes.make_sparse(2, 4, 64, 200, 0.9)], 2)
    assert 100 < fewer.measured < 4 * 32 / ampgrad.sparsify(1 / 64).bits_per_value
    assert 0 < lost.measured < 50


@pytest.mark.exhaustive
def test_the_comparison_of_8_bit_losses_runs_and_needs_a_narrowed_matmul():
    def compare(width):
        model = LanguageModel(width=width, layers=1, context=4)
        return eight_bit_loss.compare([tasks.prepare_from_scratch(model, 2, 1e-3, 2, 8)], 5)

    assert all(0 < abs(result.measured - 1) < 0.01 for result in compare(256))
    with pytest.raises(RuntimeError, match="no matmul runs in fp8"):
        compare(32)


@pytest.mark.exhaustive
def test_a_race_counts_its_steps_and_a_last_sync():
    task = tasks.prepare_from_scratch(LanguageModel(16, 1, 4), 128, 0.01, held_out=8)
    race, setting = period.Race(task, 5.0, period.fix_period), {"rate": 0.01, "period": 48}
    assert race.time(1000, setting, 0) == 64 + 2 * 1000
    assert race.time(1000, setting | {"period": 32}, 0) == 64 + 2 * 1000
    assert race.time(1000, setting | {"rate": 0.0}, 0) == math.inf


@pytest.mark.slow
def test_a_short_soak_ends_sound():
    assert not any(result.missed for result in soak.run(1, calls=20_000))


def test_without_namespaces_the_link_says_so_and_still_runs_both_ends(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("PATH", "")
    code = "import os, sys; open(os.path.join(sys.argv[1], os.environ['JAX_PROCESS_ID']), 'x')"
    link.run_on_both_ends(["-c", code, str(tmp_path)])
    assert "not shaped" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
