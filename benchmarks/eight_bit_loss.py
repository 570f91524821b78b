"""Held-out loss with 8-bit matmuls, over that of bf16 ones with the same seed and settings.

The codes are really made and multiplied. The held-out loss is computed without them.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.common import optimizers, texts
from benchmarks.common.formats import format_range
from benchmarks.common.training import Loop
from benchmarks.report import Result, print_table

FORMATS = "fp8", "int8"
TARGET = 1.005


def compare_from_scratch(rounds: int, steps: int = 600) -> list[Result]:
    model = LanguageModel(width=256)  # The least whose layers are narrowed.
    return compare(
        (tasks.prepare_from_scratch(model, steps, 2e-3, text=x) for x in texts.NAMES), rounds
    )


def compare_fine_tuning(rounds: int, steps: int = 48) -> list[Result]:
    """Trains all six blocks, since the first ones have the outliers and the noisiest gradients."""
    return compare((tasks.prepare_fine_tuning(steps, 6, x) for x in texts.NAMES), rounds)


def compare_on_llama(rounds: int, steps: int = 24) -> list[Result]:
    """A few of this model's features are far larger than the rest, which is hard on int8."""
    return compare((tasks.prepare_llama(steps, text) for text in texts.NAMES), rounds)


def compare(chosen: Iterable[tasks.Task], rounds: int) -> list[Result]:
    seeds = range(max(rounds // 5, 1))
    return [*itertools.chain(*(_compare_formats(task, seeds) for task in chosen))]


def _compare_formats(task: tasks.Task, seeds: range) -> list[Result]:
    wide, _ = _train(task, None, seeds)
    rows, results = [["bf16", "", format_range(wide), ""]], []
    for name in FORMATS:
        losses, share = _train(task, name, seeds)
        if not share:
            raise RuntimeError(f"{task.title}: no matmul runs in {name}, so nothing is compared.")
        ratios = losses / wide
        rows.append([name, f"{share:.0%}", format_range(losses), format_range(ratios - 1, "+.2%")])
        title = f"{task.title}, {name}: loss over bf16's"
        results.append(Result(title, ratios.mean(), at_most=TARGET, decimals=4))
    header = "Matmuls", "FLOPs in 8 bits", "Mean (range)", "Over bf16's"
    print_table(
        f"{task.title}: held-out loss, from {task.evaluate(task.init(0)):.3f}", header, rows
    )
    return results


def _train(task: tasks.Task, matmuls: Any, seeds: range) -> tuple[np.ndarray, float]:
    """Returns the held-out loss for each seed, and the forward pass's share of 8-bit FLOPs."""
    rate = optimizers.make_cosine(task.rate, task.steps)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))
    loop = Loop(ampgrad.autocast(task.loss, matmuls=matmuls), lambda _: tx)
    losses = [task.evaluate(task.train_alone(loop, x, {}, jnp.float32)[0]) for x in seeds]
    report = ampgrad.autocast_report(loop.loss, task.init(0), task.held_out[0], task.frozen)
    return np.array(losses), report.eight_bit_share
