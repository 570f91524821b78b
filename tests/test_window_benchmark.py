"""The window's benchmark: its estimate against sums done by hand, and its contenders on a toy."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks.accelerators import roofline
from benchmarks.common.program import Program
from benchmarks.measure import Contender
from benchmarks.window import attention, contenders, estimates, timings
from benchmarks.window.cases import CASES, SIZES, Case
from benchmarks.window.model import Model, count_tokens
from benchmarks.window.programs import Setup

LOOP = """HloModule step

%add_to_slice (stack: f32[16,1000,1000], x: bf16[1000,1000], i: s32[]) -> f32[16,1000,1000] {
  %stack = f32[16,1000,1000]{2,1,0} parameter(0)
  %x = bf16[1000,1000]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %old = f32[1,1000,1000]{2,1,0} dynamic-slice(%stack, %i, %i, %i)
  %view = bf16[1,1000,1000]{2,1,0} bitcast(%x)
  %wide = f32[1,1000,1000]{2,1,0} convert(%view)
  %new = f32[1,1000,1000]{2,1,0} add(%old, %wide)
  ROOT %out = f32[16,1000,1000]{2,1,0} dynamic-update-slice(%stack, %new, %i, %i, %i)
}

%body (p: ()) -> () {
  %a = bf16[1000,9000]{1,0} parameter(0)
  %b = bf16[9000,1000]{1,0} parameter(1)
  %sums = f32[16,1000,1000]{2,1,0} parameter(2)
  %n = s32[] parameter(3)
  %gemm = (bf16[1000,1000]{1,0}, s8[4194304]{0}) custom-call(%a, %b), \
custom_call_target="__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"]}
  %product = bf16[1000,1000]{1,0} get-tuple-element(%gemm), index=0
  ROOT %added = f32[16,1000,1000]{2,1,0} fusion(%sums, %product, %n), calls=%add_to_slice
}

ENTRY %main (p: ()) -> () {
  ROOT %loop = () while(%p), body=%body, backend_config={"known_trip_count":{"n":"16"}}
}
"""
TRANSFERS = """HloModule step, num_partitions=8

ENTRY %main (p: ()) -> () {
  %part = bf16[1000000]{0} parameter(0)
  %x = f32[35000000]{0} parameter(1)
  %start = (bf16[1000000]{0}, bf16[8000000]{0}) all-gather-start(%part), dimensions={0}
  %beside = f32[35000000]{0} negate(%x)
  %whole = bf16[8000000]{0} all-gather-done(%start)
  ROOT %sum = bf16[1000000]{0} all-reduce(%part), replica_groups={{0,1},{2,3},{4,5},{6,7}}
}
"""


def test_a_matmul_is_bound_by_its_flops_and_an_update_in_place_by_its_slice():
    timeline = roofline.estimate(Program(LOOP))
    assert timeline.flops == 16 * 18e9
    assert timeline.seconds("matmul") == pytest.approx(16 * (3e-6 + 25e-6))
    assert timeline.seconds("memory") == pytest.approx(16 * (3e-6 + (4e6 + 2e6 + 4e6 + 4) / 2.8e12))


@pytest.mark.parametrize(
    ("link", "waiting"),
    [(roofline.NVLINK, 15e-6 + 2e6 / 360e9), (roofline.NETWORK, (575 - 103 + 95) * 1e-6)],
)
def test_a_kernel_hides_as_much_of_a_transfer_as_it_lasts(link, waiting):
    timeline = roofline.estimate(Program(TRANSFERS), link)
    assert timeline.sent == 7 * 2e6 + 2e6
    assert timeline.seconds("memory") == pytest.approx(103e-6)
    assert timeline.seconds("waiting") == pytest.approx(waiting)


def test_a_case_is_judged_by_its_own_target_or_else_by_its_peers():
    def missed(case, ms, peak_gb, seconds):
        peer = estimates.Estimate(280, 280, 25, 0, roofline.Timeline([]), 1, 9)
        ours = peer._replace(ms=ms, peak_gb=peak_gb, compiling_seconds=seconds)
        found = {"one-batch": peer, "plain": peer, "ampgrad": ours}
        return [result.missed for result in estimates.judge(CASES[case], found)]

    assert missed("1B", 291, 23, 9) == [True, False, False, False, False]
    assert missed("linen", 300, 25, 14) == [False] * 3
    assert missed("linen", 310, 25.1, 14.1) == [True] * 3


@pytest.mark.parametrize(("dtype", "is_missed"), [("f8e4m3fn", False), ("bf16", True)])
def test_a_matmul_that_the_compiler_left_wide_is_caught(dtype, is_missed):
    timeline = roofline.estimate(Program(LOOP.replace("%a = bf16", f"%a = {dtype}")))
    found = {"fp8": estimates.Estimate(1, 1, 1, 0, timeline, 1, 1)}
    (result,) = estimates.judge_eight_bits(CASES["linen"], found, {"fp8": 16 * 18e9})
    assert result.missed == is_missed


@pytest.mark.parametrize("title", [title for title in CASES if title not in ("1B-long", "8B-fsdp")])
def test_each_model_gives_a_loss(title):
    setup = Setup(CASES[title]._replace(size=SIZES["tiny"]), attention.stand_in, jax.devices())
    loss = jax.eval_shape(setup.model.loss, setup.shapes, *setup.abstract_inputs())
    assert (loss.shape, loss.dtype) == ((), jnp.float32)


def build_toy(size, attend, mesh):
    def draw(key, rows):
        labels = jnp.arange(4.0 * rows).reshape(rows, 4)
        return {"labels": labels, "mask": (labels % 4 == 0) | (labels > 40)}

    def loss(params, batch, key):
        return jnp.mean((params - batch["labels"]) ** 2, where=batch["mask"])

    return Model(lambda key: jnp.zeros(4), loss, draw, 0, count_tokens, jnp.float32)


@pytest.mark.slow
def test_all_contenders_train_alike_and_one_may_run_out_of_memory(monkeypatch, capsys):
    setup = Setup(Case(build_toy, SIZES["tiny"]), attention.stand_in, jax.devices())
    compile_step, calls = setup.compile, iter(range(9))

    def compile_or_fail(lowered):
        if next(calls) == 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return compile_step(lowered)

    timings.measure("toy", setup, contenders.choose_usual(setup.case), 2)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-7:]]
    losses = [float(row[-1].strip(" |")) for row in rows]
    assert losses == pytest.approx(losses[:1] * 7, rel=1e-5)

    monkeypatch.setattr(setup, "compile", compile_or_fail)
    monkeypatch.setattr(Contender, "run_round", lambda self: 1.0)
    timings.measure("toy", setup, ["scan", "one-batch"], 2)
    assert capsys.readouterr().out.count("out of memory") == 1


@pytest.mark.slow
def test_it_loads_with_only_jax_flax_and_optax():
    absent = "chex", "jmp", "qwix", "equinox", "notebooks", "matplotlib"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    command = [sys.executable, "-c", f"{code}; import benchmarks.window.__main__"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
