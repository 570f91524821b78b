"""The storages of master weights: memory, time and final loss, beside fp32 and plain bf16.

The time is that of one step on 16.8M params. The loss is that of the demo's model after 1,000
steps, as the mean of three seeds.
"""

import statistics
from typing import Any

import jax
import jax.numpy as jnp
import optax

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import steps, tasks
from benchmarks.common.formats import format_range
from benchmarks.common.program import read_peak
from benchmarks.common.training import Loop
from benchmarks.measure import Contender, compare_times, race
from benchmarks.optimizer_work import draw_tree
from benchmarks.report import Result, print_table

LEAN = ("remainder", "kahan", "stochastic")
TRAINING_STEPS = 1000
# A rate at which many steps are below half a bf16 ulp, as late in a large run.
TRAINING_RATE = 3e-4


def _make_optimizers(inner: Any) -> dict[str, tuple[Any, Any]]:
    """Makes one for each storage. All have fp32 moments, so only the params differ."""
    plain = ampgrad.static_loss_scale(inner, 1)
    return {"fp32 params": (plain, jnp.float32), "plain bf16": (plain, jnp.bfloat16)} | {
        storage: (ampgrad.mixed_precision(inner, storage=storage, loss_scale=1), jnp.bfloat16)
        for storage in ("float32", *LEAN)
    }


def _train_each(seeds: int, length: int) -> dict[str, list[float]]:
    task = tasks.prepare_from_scratch(LanguageModel(), length, TRAINING_RATE, 8, 1024, "English")
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(task.rate))
    losses, evaluate = {}, jax.jit(task.loss)  # In the params' own dtype.
    for name, (tx, dtype) in _make_optimizers(inner).items():
        loop = Loop(task.loss, lambda _, tx=tx: tx)
        ends = [task.train_alone(loop, seed, {}, dtype)[0] for seed in range(seeds)]
        losses[name] = [float(evaluate(params, task.held_out[0], None)) for params in ends]
    return losses


def measure_costs(rounds: int, side: int = 1024) -> list[Result]:
    params, grads = draw_tree(0, side), draw_tree(1, side)
    size, contenders = optax.tree.size(params), {}
    for name, (tx, dtype) in _make_optimizers(steps.CLIPPED_ADAMW).items():
        step, state = steps.prepare_optimizer(tx, optax.tree.cast(params, dtype))
        contenders[name] = Contender.compile([step], state, grads)
    race(contenders, 4 * rounds)

    def row(name: str, contender: Contender) -> list[str]:
        state = sum(leaf.nbytes for leaf in jax.tree.leaves(contender.state))
        peak = read_peak(contender.programs[0])
        time = compare_times(contender, contenders["float32"])
        return [
            name,
            f"{state / size:.1f}",
            f"{peak / size:.1f}",
            f"{1000 * contender.median:.0f}",
            f"{time:.2f}",
        ]

    print_table(
        f"One step of clip + AdamW, {size:,} params",
        ("Storage", "Params and state, bytes/param", "Peak, with gradients", "ms", "Over float32"),
        (row(*entry) for entry in contenders.items()),
    )
    return [
        Result(
            f"Storage: time of {name} over float32's",
            compare_times(contenders[name], contenders["float32"]),
            at_most=1.15,
        )
        for name in LEAN
    ]


def measure_loss(rounds: int, length: int = TRAINING_STEPS) -> list[Result]:
    losses = _train_each(max(rounds // 5, 1), length)
    print_table(
        f"Held-out loss of the demo's model after {length} steps",
        ("Storage", "Mean (range)"),
        ([name, format_range(x)] for name, x in losses.items()),
    )
    reference = statistics.mean(losses["fp32 params"])
    return [
        Result(
            f"Storage: loss of {name} over fp32's",
            statistics.mean(losses[name]) / reference,
            decimals=3,
        )
        for name in ("plain bf16", *LEAN)
    ]
