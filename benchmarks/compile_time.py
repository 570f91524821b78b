"""The time to trace and compile a step, over that of the bare optimizer launched the same way."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ampgrad
from benchmarks import steps
from benchmarks.report import Result, print_table
from benchmarks.steps import CLIPPED_ADAMW, WINDOW

Clock = Callable[[], float]

AXIS = "replica"
_INNER = ampgrad.mixed_precision(CLIPPED_ADAMW)
_STREAMING: Any = {"codec": ampgrad.quantize(4), "fragments": 4, "delay": 1, "mix": 0.5}
# Each with whether it has replicas, and its limit.
STEPS = {
    f"window of {WINDOW}": (ampgrad.mixed_precision(CLIPPED_ADAMW, every=WINDOW), False, 2),
    "local SGD": (ampgrad.local_sgd(_INNER, AXIS, 8), True, 3),
    "4-bit streaming DiLoCo": (ampgrad.diloco(_INNER, AXIS, 8, **_STREAMING), True, 5),
}


def _time(tx: Any, leaves: int, replicas: int, clock: Clock) -> float:
    params = [jax.ShapeDtypeStruct((64, 64), jnp.float32)] * leaves
    step, args = steps.step_directly(tx), ((params, jax.eval_shape(tx.init, params)), params)
    if replicas:
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:replicas]), (AXIS,))
        step, args = ampgrad.per_replica(step, mesh, AXIS), ampgrad.replicate(args, mesh, AXIS)
    jax.clear_caches()
    start = clock()
    jax.jit(step, donate_argnums=0).lower(*args).compile()
    return clock() - start


def _measure_ratios(leaves: int, replicas: int, repeats: int, clock: Clock) -> dict[str, float]:
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in STEPS}
    for _ in range(repeats):
        bare = {False: _time(CLIPPED_ADAMW, leaves, 0, clock)}
        bare[True] = _time(CLIPPED_ADAMW, leaves, replicas, clock)
        for name, (tx, has_replicas, _) in STEPS.items():
            samples[name].append(
                (_time(tx, leaves, replicas * has_replicas, clock), bare[has_replicas])
            )
    print_table(
        f"Tracing and compiling {leaves:,} leaves; syncs are under per_replica on {replicas}",
        ("Step", "Seconds", "The bare optimizer's"),
        ([name, *(f"{x:.1f}" for x in np.median(pairs, 0))] for name, pairs in samples.items()),
    )
    return {name: statistics.median(a / b for a, b in pairs) for name, pairs in samples.items()}


def compare_with_bare(rounds: int, leaves: int = 100) -> list[Result]:
    return [
        Result(f"Compile time, {name}: over the bare optimizer's", ratio, at_most=STEPS[name][2])
        for name, ratio in _measure_ratios(
            leaves, 2, max(rounds // 3, 1), time.perf_counter
        ).items()
    ]


def measure_growth(rounds: int, few: int = 100, many: int = 3000) -> list[Result]:
    """Measures how the ratio grows, since XLA's own time is more than linear in the leaves."""
    clock = time.process_time  # The large runs are too long to repeat, and this clock is steadier.
    small, large = (
        _measure_ratios(few, 1, max(rounds // 5, 1), clock),
        _measure_ratios(many, 1, 1, clock),
    )
    return [
        Result(
            f"Compile time, {name}: growth over the bare optimizer's",
            large[name] / small[name],
            at_most=1,
        )
        for name in STEPS
    ]
