"""The time to trace and compile a step, over that of the bare optimizer launched the same way."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ampgrad
from benchmarks import steps
from benchmarks.report import Result, print_table
from benchmarks.steps import CLIPPED_ADAMW, WINDOW

AXIS = "replica"
_INNER = ampgrad.mixed_precision(CLIPPED_ADAMW)
_STREAMING: Any = {"codec": ampgrad.quantize(4), "fragments": 4, "delay": 1, "mix": 0.5}
# Each with whether it has replicas, and its limit.
STEPS = {
    f"window of {WINDOW}": (ampgrad.mixed_precision(CLIPPED_ADAMW, every=WINDOW), False, 1.5),
    "8-bit state": (ampgrad.mixed_precision(ampgrad.compact_state(CLIPPED_ADAMW)), False, 2.5),
    "local SGD": (ampgrad.local_sgd(_INNER, AXIS, 8), True, 3),
    "4-bit streaming DiLoCo": (ampgrad.diloco(_INNER, AXIS, 8, **_STREAMING), True, 3.5),
}


def _time(tx: Any, leaves: int, replicas: int) -> float:
    params = [jax.ShapeDtypeStruct((64, 64), jnp.float32)] * leaves
    step, args = steps.step_directly(tx), ((params, jax.eval_shape(tx.init, params)), params)
    if replicas:
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:replicas]), (AXIS,))
        step, args = ampgrad.per_replica(step, mesh, AXIS), ampgrad.replicate(args, mesh, AXIS)
    jax.clear_caches()
    start = time.process_time()
    jax.jit(step, donate_argnums=0).lower(*args).compile()
    return time.process_time() - start


def _measure_ratios(
    names: Iterable[str], leaves: int, replicas: int, repeats: int
) -> dict[str, float]:
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for _ in range(repeats):
        bare = {False: _time(CLIPPED_ADAMW, leaves, 0)}
        bare[True] = _time(CLIPPED_ADAMW, leaves, replicas)
        for name, pairs in samples.items():
            tx, has_replicas, _ = STEPS[name]
            pairs.append((_time(tx, leaves, replicas * has_replicas), bare[has_replicas]))
    print_table(
        f"Tracing and compiling {leaves:,} leaves; syncs are under per_replica on {replicas}",
        ("Step", "Seconds", "The bare optimizer's"),
        ([name, *(f"{x:.1f}" for x in np.median(pairs, 0))] for name, pairs in samples.items()),
    )
    return {name: statistics.median(a / b for a, b in pairs) for name, pairs in samples.items()}


def compare_with_bare(rounds: int, leaves: int = 300) -> list[Result]:
    """Counts the seconds of all cores, so that the result does not depend on their number."""
    ratios = _measure_ratios(STEPS, leaves, 2, max(rounds // 5, 1))
    return [
        Result(f"Compile time, {name}: over the bare optimizer's", ratio, at_most=STEPS[name][2])
        for name, ratio in ratios.items()
    ]


def measure_growth(rounds: int, few: int = 100, many: int = 3000) -> list[Result]:
    """Measures how the ratio grows, since XLA's own time is more than linear in the leaves."""
    names = [name for name in STEPS if "state" not in name]  # That one would take an hour.
    small = _measure_ratios(names, few, 1, max(rounds // 5, 1))
    large = _measure_ratios(names, many, 1, 1)
    return [
        Result(
            f"Compile time, {name}: growth over the bare optimizer's",
            large[name] / small[name],
            at_most=1,
        )
        for name in names
    ]
