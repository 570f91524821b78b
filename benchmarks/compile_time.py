"""How tracing and compiling a step grows with the number of leaves."""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp

import ampgrad
from benchmarks import steps
from benchmarks.report import Result, print_table
from benchmarks.steps import CLIPPED_ADAMW, WINDOW


def _seconds(tx: Any, leaves: int) -> float:
    params = [jnp.zeros((64, 64))] * leaves
    step, state = steps.given_gradients(tx, params)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(step, donate_argnums=0).lower(state, params).compile()
    return time.perf_counter() - start


def growth(rounds: int, few: int = 100, many: int = 1000) -> list[Result]:
    optimizers = {
        "ampgrad": ampgrad.mixed_precision(CLIPPED_ADAMW, every=WINDOW),
        "plain Optax": CLIPPED_ADAMW,
        "MultiSteps(apply_if_finite)": steps.multi_steps(steps.if_finite(CLIPPED_ADAMW)),
    }
    samples: dict[tuple[str, int], list[float]] = {}
    for _ in range(max(rounds // 5, 1)):
        for name, tx in optimizers.items():
            for leaves in few, many:
                samples.setdefault((name, leaves), []).append(_seconds(tx, leaves))
    seconds = {key: statistics.median(values) for key, values in samples.items()}
    factors = {name: seconds[name, many] / seconds[name, few] for name in optimizers}
    print_table(
        "Tracing and compiling, clip + AdamW",
        ("Contender", f"{few} leaves, s", f"{many:,} leaves, s", "Growth"),
        (
            [name, *(f"{x:.1f}" for x in (seconds[name, few], seconds[name, many], factor))]
            for name, factor in factors.items()
        ),
    )
    relative = factors["ampgrad"] / factors["plain Optax"]
    return [Result("Compile time: growth over plain Optax's", relative, at_most=1)]
