"""What the H100's compiler says of each window. Nothing runs, so none of this is a timing."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import ampgrad
from benchmarks.accelerators import roofline
from benchmarks.common.program import read_peak, read_program
from benchmarks.report import Result, print_table
from benchmarks.steps import WINDOW
from benchmarks.window import attention
from benchmarks.window.cases import Case
from benchmarks.window.contenders import AMPGRAD, AUTOCAST, FP8, INT8, MICROBATCH, ONE_BATCH, PLAIN
from benchmarks.window.programs import Compiled, Setup, count_device_bytes

CARD = 80 * 2**30


class Estimate(NamedTuple):
    """Of one window, on each device."""

    ms: float
    network_ms: float
    peak_gb: float
    sent: float  # Bytes per param.
    timeline: roofline.Timeline  # Without attention's arithmetic.
    tracing_seconds: float
    compiling_seconds: float

    @property
    def seconds_to_start(self) -> float:
        return self.tracing_seconds + self.compiling_seconds


def measure(
    title: str, case: Case, names: list[str], devices: list[Any], kernels: int, dump: Path | None
) -> list[Result]:
    """Lists the dearest `kernels` of each program, and writes its text into the folder `dump`."""
    setup, found = Setup(case, attention.stand_in, devices), {}
    for name in names:
        if count_device_bytes(state := setup.abstract_state(name)) > CARD:
            continue
        compiled = setup.compile_afresh(name, state)
        found[name] = estimate(setup, compiled)
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / f"{title}.{name}.hlo").write_text(compiled.step.as_text())
        if kernels:
            _print_kernels(f"{title}, {name}", found[name].timeline, kernels)
    _print(f"H100, estimated: {title}, with {setup.params / 1e9:.2f}B params", case, names, found)
    asked = {name: _count_asked_flops(setup, name) for name in found if name in (FP8, INT8)}
    results = judge(case, found) + judge_eight_bits(case, found, asked)
    return [x._replace(name=f"{title}: {x.name}") for x in results]


def estimate(setup: Setup, compiled: Compiled) -> Estimate:
    program = read_program(compiled.step)
    near, far = (roofline.estimate(program, link) for link in (roofline.NVLINK, roofline.NETWORK))
    attending = WINDOW * setup.case.size.rows * setup.model.attention_flops / attention.FUSED_FLOPS
    ms, network_ms = (1000 * (timeline.seconds() + attending) for timeline in (near, far))
    peak_gb = read_peak(compiled.step) / 1e9
    return Estimate(ms, network_ms, peak_gb, near.sent / setup.params, near, *compiled[1:])


def judge(case: Case, found: dict[str, Estimate]) -> list[Result]:
    """Judges what can be judged from the contenders that were chosen."""
    target, limits = case.target, []
    if not (ours := found.get(case.contender)):
        return []
    if target:
        limits += [("ms", ours.ms, target.ms), ("peak, GB", ours.peak_gb, target.peak_gb)]
    if target and target.network_ms:
        limits.append(("ms at 25 GB/s", ours.network_ms, target.network_ms))
        limits.append(("bytes sent per param", ours.sent, target.sent))
    if ONE_BATCH in found:
        ratio = ours.ms / found[ONE_BATCH].ms
        limits.append(("time over one large batch's", ratio, None if target else 1.1))
    if plain := found.get(PLAIN):
        if AMPGRAD in found:
            ratio = found[AMPGRAD].peak_gb / plain.peak_gb
            limits.append(("the default's peak over the plain loop's", ratio, 1))
        ratio = ours.seconds_to_start / plain.seconds_to_start
        limits.append(("tracing and compiling over the plain loop's", ratio, 1.5))
    return [Result(name, figure, at_most=limit, decimals=3) for name, figure, limit in limits]


def judge_eight_bits(
    case: Case, found: dict[str, Estimate], asked: dict[str, float]
) -> list[Result]:
    """Judges those in `asked`, which holds the FLOPs that each traced in 8 bits.

    XLA falls back to a wide matmul in silence, so the compiled program must have as many.
    """
    results = []
    for name, flops in asked.items():
        ours, target = found[name], case.fp8_target if name == FP8 else None
        lost = 100 * (1 - case.devices * ours.timeline.eight_bit_flops / flops) if flops else 100
        limits: list[tuple[str, float, float | None]] = [("% of its FLOPs left wide", lost, 0.1)]
        if target:
            limits += [("ms", ours.ms, target.ms), ("peak, GB", ours.peak_gb, target.peak_gb)]
        if wide := found.get(case.contender):
            # int8 is meant for other hardware.
            limits.append(("time over bf16's", ours.ms / wide.ms, 1 if name == FP8 else None))
        if MICROBATCH in found:
            limits.append((f"time over {MICROBATCH}'s", ours.ms / found[MICROBATCH].ms, None))
        if AUTOCAST in found:
            ratio = ours.seconds_to_start / found[AUTOCAST].seconds_to_start
            limits.append(("tracing and compiling over autocast's", ratio, 2))
        results += [Result(f"{name}, {x}", y, at_most=z, decimals=3) for x, y, z in limits]
    return results


def _count_asked_flops(setup: Setup, name: str) -> float:
    step, state = setup.method(name).step, setup.abstract_state(name)
    report = ampgrad.autocast_report(step, state, setup.abstract_inputs())
    return report.eight_bit_share * report.matmul_flops


def _print(title: str, case: Case, names: list[str], found: dict[str, Estimate]) -> None:
    columns = {
        "ms": lambda x: f"{x.ms:.0f}",
        "Peak, GB": lambda x: f"{x.peak_gb:.2f}" + " (does not fit)" * (x.peak_gb * 1e9 > CARD),
        "ms in matmuls": lambda x: f"{1000 * x.timeline.seconds('matmul'):.0f}",
        "In other kernels": lambda x: f"{1000 * x.timeline.seconds('memory'):.0f}",
        "TFLOP": lambda x: f"{x.timeline.flops / 1e12:.0f}",
        "In 8 bits": lambda x: f"{x.timeline.eight_bit_flops / x.timeline.flops:.0%}",
        "Seconds to trace": lambda x: f"{x.tracing_seconds:.1f}",
        "To compile": lambda x: f"{x.compiling_seconds:.1f}",
    }
    if case.devices > 1:
        columns["ms waiting"] = lambda x: f"{1000 * x.timeline.seconds('waiting'):.0f}"
        columns["Bytes sent per param"] = lambda x: f"{x.sent:.1f}"
        columns["ms at 25 GB/s"] = lambda x: f"{x.network_ms:.0f}"
    no_fit = ["", "its state does not fit", *[""] * (len(columns) - 2)]
    rows = (
        [name, *([cell(found[name]) for cell in columns.values()] if name in found else no_fit)]
        for name in names
    )
    print_table(title, ("Contender", *columns), rows)


def _print_kernels(title: str, timeline: roofline.Timeline, count: int) -> None:
    def row(entry: roofline.Entry) -> list[str]:
        shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", entry.op.shape)
        source = "".join(re.findall(r'op_name="(.*?)"', entry.op.attributes))
        cost = f"{1000 * entry.seconds:.1f}", str(entry.calls), f"{entry.sent / 1e9:.2f}"
        return [*cost, entry.kind, entry.name, shape[:70], source[-70:]]

    def dearness(entry: roofline.Entry) -> float:
        return max(entry.seconds, entry.sent / roofline.NVLINK)

    header = "ms", "Calls", "GB sent", "Kind", "Instruction", "Results", "Source"
    dearest = sorted(timeline.entries, key=dearness, reverse=True)[:count]
    print_table(f"The dearest kernels, estimated: {title}", header, map(row, dearest))
