"""Times the windows on attached devices.

It needs only JAX, Flax and Optax, and leaves out the cases that would take it past nine minutes.
All models recompute their layers and use cuDNN's attention. A single round can be a tenth slower
than the median. The manual's figures use cuBLAS in place of Triton, which sped up both ampgrad and
its peers on the first model.
"""

import concurrent.futures
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common.program import read_peak
from benchmarks.common.shardings import get_shardings
from benchmarks.measure import Contender, compare_times, race
from benchmarks.report import Result, format_milliseconds, print_table
from benchmarks.window.attention import Attend, attend_with
from benchmarks.window.cases import Case
from benchmarks.window.contenders import FP8, INT8, MICROBATCH, ONE_BATCH, PLAIN
from benchmarks.window.programs import Setup, count_device_bytes

NOISE = 1.05  # Two runs of one program can differ by this much.
ROUNDS_ALONE = 5  # Without turns to take, on a card whose times hardly vary.
LOSS_TOLERANCE = 0.05  # A relative one. Rounding differs, and a few steps magnify that.


def choose_attention(device: Any) -> Attend:
    if device.platform == "gpu":
        fused, x = attend_with("cudnn"), jnp.ones((1, 128, 2, 64))
        try:
            jax.grad(lambda x: fused(x, x, x, is_causal=True).sum())(x).block_until_ready()
        except (RuntimeError, ValueError) as error:
            print(f"Attention is XLA's own, since cuDNN's fails here: {error}")
        else:
            return fused
    return attend_with("xla")


def measure(title: str, setup: Setup, names: list[str], rounds: int) -> list[Result]:
    states, timed = {name: setup.abstract_state(name) for name in names}, {}
    steps = _compile_those_that_fit(setup, states)
    inputs = jax.device_put(setup.draw_inputs(setup.key), get_shardings(setup.abstract_inputs()))
    # A card holds one state at a time. The CPU holds them all, and its noise calls for turns.
    on_cpu = setup.mesh.devices[0].platform == "cpu"
    for heat in [list(steps)] if on_cpu else [[name] for name in steps]:
        with _run_if_it_fits():
            timed |= _race(setup, {name: steps[name] for name in heat}, states, inputs, rounds)

    def row(name: str) -> list[str]:
        if name not in timed:
            return [name, "out of memory", "", ""]
        peak, loss = read_peak(steps[name]) / 1e9, timed[name].state
        return [name, format_milliseconds(timed[name], 1), f"{peak:.3f}", f"{loss:.3f}"]

    header = "Contender", "ms per window: median (quartiles)", "Peak as assigned, GB", "Last loss"
    print_table(f"Timed: {title}, with {setup.params / 1e6:.1f}M params", header, map(row, names))
    results = _judge(setup.case, names, timed, on_cpu) + _judge_eight_bits(setup.case, timed)
    return [x._replace(name=f"{title}: {x.name}") for x in results]


def _compile_those_that_fit(setup: Setup, states: dict[str, Any]) -> dict[str, Any]:
    """Compiles all at once, since that takes longer than the timing does."""
    limit = (setup.mesh.devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    steps = {}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {
            name: pool.submit(setup.compile, setup.lower(name, state))
            for name, state in states.items()
            if count_device_bytes(state) < limit
        }
        for name, job in jobs.items():
            with _run_if_it_fits():
                steps[name] = job.result()
    return {name: step for name, step in steps.items() if read_peak(step) < limit}


def _race(
    setup: Setup, steps: dict[str, Any], states: dict[str, Any], inputs: Any, rounds: int
) -> dict[str, Contender]:
    """Times the steps in turns, and keeps only the loss of each state."""
    contenders = {}
    for name, step in steps.items():
        init = jax.jit(setup.method(name).init, out_shardings=get_shardings(states[name]))
        contenders[name] = Contender([step], init(setup.key), inputs)
    race(contenders, rounds if len(contenders) > 1 else min(rounds, ROUNDS_ALONE))
    for contender in contenders.values():
        contender.state = float(contender.state[-1])
    return contenders


@contextlib.contextmanager
def _run_if_it_fits() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise


def _judge(case: Case, names: list[str], timed: dict[str, Contender], on_cpu: bool) -> list[Result]:
    name = case.contender
    if name not in timed:
        is_alone = name in names and PLAIN in timed  # The plain loop fits, and ampgrad does not.
        return [Result("time over plain", math.inf, at_most=NOISE)] if is_alone else []
    limits = {PLAIN: NOISE, MICROBATCH: None, ONE_BATCH: None if on_cpu or case.target else 1.1}
    results = [
        Result(f"time over {peer}", compare_times(timed[name], timed[peer]), at_most=limit)
        for peer, limit in limits.items()
        if peer in timed
    ]
    if PLAIN in timed:  # A time means nothing unless both train alike.
        results.append(_compare_losses("last loss, off plain's by", timed[name], timed[PLAIN]))
    return results


def _judge_eight_bits(case: Case, timed: dict[str, Contender]) -> list[Result]:
    """Their times have no target, since a device may lack such matmuls."""
    results = []
    for name, peer in itertools.product((FP8, INT8), (case.contender, MICROBATCH)):
        if name in timed and peer in timed:
            ours, other = timed[name], timed[peer]
            results.append(Result(f"{name}, time over {peer}", compare_times(ours, other)))
            if peer != MICROBATCH:
                results.append(_compare_losses(f"{name}, last loss off by", ours, other))
    return results


def _compare_losses(name: str, ours: Contender, peer: Contender) -> Result:
    return Result(name, abs(ours.state / peer.state - 1), None, LOSS_TOLERANCE, decimals=4)
