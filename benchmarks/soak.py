"""A million calls with injected overflows, after which state and counters must be sound.

Two replicas run 4-bit DiLoCo, and the counters must equal those of a plain Python replay.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from benchmarks.common.training import AXIS, Loop
from benchmarks.report import Result, print_table

REPLICAS, WINDOW, PERIOD, GROWTH_INTERVAL = 2, 4, 5, 50
INITIAL_SCALE, MAX_SCALE = 2.0**8, 2.0**10  # Low enough that only the injected faults overflow.
TARGET = np.linspace(-1, 1, 8, dtype=np.float32)


def _draw_faults(calls: int) -> np.ndarray:
    """Draws a factor on each loss: single faults, and bursts that take the scale to its floor."""
    rng = np.random.default_rng(0)
    is_bad = rng.random((REPLICAS, calls)) < 0.002
    is_bad |= (np.arange(calls) + 5000 * np.arange(REPLICAS)[:, None]) % 20_000 // 200 == 7
    return np.where(is_bad, rng.choice([np.inf, np.nan, 1e30], is_bad.shape), 1).astype(np.float32)


def _replay(faults: np.ndarray) -> dict[str, Any]:
    skipped = (faults != 1).reshape(REPLICAS, -1, WINDOW).any(2)
    scales = []
    for windows in skipped:
        scale, clean = INITIAL_SCALE, 0
        for is_skipped in windows.tolist():
            scale, clean = (max(scale / 2, 1), 0) if is_skipped else (scale, clean + 1)
            if clean == GROWTH_INTERVAL:
                scale, clean = min(scale * 2, MAX_SCALE), 0
        scales.append(scale)
    return {
        "windows": skipped.shape[1],
        "micro_step": 0,
        "syncs": skipped.shape[1] // PERIOD,
        "live_replicas": REPLICAS,
        "skipped_steps": skipped.sum(1),
        "loss_scale": np.array(scales),
        "Adam's count": (~skipped).sum(1),
    }


def run(_: int, calls: int = 1_000_000) -> list[Result]:
    scale: Any = {"initial_scale": INITIAL_SCALE, "max_scale": MAX_SCALE}
    tx = ampgrad.mixed_precision(
        optax.adam(3e-3), every=WINDOW, growth_interval=GROWTH_INTERVAL, **scale
    )
    tx = ampgrad.diloco(tx, AXIS, PERIOD, outer_momentum=0.5, codec=ampgrad.quantize(4))

    def loss(params: jax.Array, fault: jax.Array, _: None) -> jax.Array:
        wide = params.astype(jnp.float32)
        return jnp.mean((wide - TARGET) ** 2) + (fault - 1) * wide[0]

    loop = Loop(loss, lambda _: tx, REPLICAS, direct=False, scales_loss=True)
    faults, start = _draw_faults(calls), time.perf_counter()
    initial = jnp.zeros(len(TARGET), jnp.float16)
    params, state = jax.device_get(loop.train_to_end(initial, faults.T, {}, 10_000))
    seconds = time.perf_counter() - start

    found = ampgrad.metrics(state) | {"Adam's count": optax.tree.get(state, "count")}
    expected = _replay(faults)
    print_table(
        f"After {calls:,} calls on {REPLICAS} replicas, in {seconds:.0f} s",
        ("Counter", "Found", "Expected"),
        ([name, str(found[name]), str(value)] for name, value in expected.items()),
    )
    wrong = sum(int((found[name] != value).any()) for name, value in expected.items())
    non_finite = sum(int((~np.isfinite(x)).sum()) for x in jax.tree.leaves((params, state)))
    return [
        Result("Soak: wrong counters", wrong, at_most=0, decimals=0),
        Result("Soak: non-finite values in the state", non_finite, at_most=0, decimals=0),
        Result(
            "Soak: distance from the optimum",
            float(np.abs(params - TARGET).max()),
            at_most=0.02,
            decimals=4,
        ),
    ]
