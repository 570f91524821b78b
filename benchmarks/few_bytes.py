"""Held-out loss against bytes sent, at equal tokens, beside data parallelism.

The schedule is a cosine. The inner and outer rates are tuned on each text. Bytes are counted in the
compiled step, with positions, scales and padding. From scratch, a model takes 4,096 steps of 512
bytes. Fine-tuning trains DistilGPT2's last two blocks for 48 steps.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.common import texts
from benchmarks.common.formats import format_range
from benchmarks.common.training import AXIS
from benchmarks.common.tuning import TUNING_SEED, Setting, describe, tune
from benchmarks.report import Result, print_table
from benchmarks.rounds import Rounds, Wrap

STEPS = 4096
MOST_LOST = {200: 1, 1000: 2}  # Percent of the loss, on so many times fewer bytes.
RATE_FACTORS = (0.25, 0.4, 0.6, 1, 1.6, 2.5, 4)
OUTER_RATES = (0.5, 0.7, 1.0, 1.3, 1.7, 2.2)


class Method(NamedTuple):
    name: str
    wrap: Wrap | None = None
    replicas: int = 1
    period: int = 16
    fewer_bytes: int = 1  # What it aims at.


def make_sparse(
    replicas: int, period: int, one_in: int, fewer_bytes: int, feedback: float
) -> Method:
    def wrap(inner: Any, setting: Setting) -> Any:
        settings = {"error_feedback": feedback, "outer_learning_rate": setting["outer rate"]}
        return ampgrad.sparse_loco(inner, AXIS, period, density=1 / one_in, **settings)

    name = f"{replicas} replicas, period {period}, density 1/{one_in}, feedback {feedback}"
    return Method(name, wrap, replicas, period, fewer_bytes)


def compare_on_two(rounds: int, steps: int = STEPS) -> list[Result]:
    methods = make_sparse(2, 4, 16, 200, 0.95), make_sparse(2, 8, 47, 1000, 0.98)
    return _compare_on_each_text(methods, rounds, steps)


def compare_on_four(rounds: int, steps: int = STEPS) -> list[Result]:
    """Compares sparser syncs than on two, since each replica sends its codes to three others."""
    methods = make_sparse(4, 4, 36, 200, 0.95), make_sparse(4, 16, 47, 1000, 0.98)
    return _compare_on_each_text(methods, rounds, steps)


def compare_larger(rounds: int, steps: int = STEPS) -> list[Result]:
    task = tasks.prepare_from_scratch(LanguageModel(width=128), steps, 0.003)
    return compare(task, [make_sparse(2, 8, 40, 1000, 0.98)], rounds)


def compare_fine_tuning(rounds: int, steps: int = 48) -> list[Result]:
    methods = make_sparse(2, 4, 13, 200, 0.95), make_sparse(2, 8, 38, 1000, 0.98)
    return compare(tasks.prepare_fine_tuning(steps), methods, rounds)


def _compare_on_each_text(methods: Sequence[Method], rounds: int, steps: int) -> list[Result]:
    each = (
        tasks.prepare_from_scratch(LanguageModel(), steps, 0.005, text=text) for text in texts.NAMES
    )
    return [result for task in each for result in compare(task, methods, rounds)]


def compare(task: tasks.Task, methods: Sequence[Method], rounds: int) -> list[Result]:
    """Tunes each method on one seed, and compares it with data parallelism on the others."""
    rates = [float(f"{task.rate * factor:.2g}") for factor in RATE_FACTORS]
    start, rows, results, baseline = {"rate": task.rate}, [], [], []
    for method in Method("Data parallelism"), *methods:
        run = Rounds(task, method.wrap, method.replicas, method.period)
        grid = {"rate": rates} | ({"outer rate": OUTER_RATES} if method.wrap else {})
        setting, trials = tune(grid, start, lambda x, _, run=run: run.measure_loss(x, TUNING_SEED))
        losses = [run.measure_loss(setting, seed + 1) for seed in range(max(rounds // 5, 1))]
        if not baseline:  # Each search starts from its rate, so that no method depends on another.
            start, baseline = {"outer rate": 1.3} | setting, losses
        lost = 100 * float(np.mean(losses) / np.mean(baseline) - 1)
        fewer = run.compare_bytes(setting) if method.wrap else 1
        shares = np.divide(losses, baseline) - 1
        figures = format_range(losses), format_range(shares, "+.2%"), f"{fewer:.0f}"
        rows.append([method.name, f"{describe(setting)} ({trials} tried)", *figures])
        print(*rows[-1], sep=" | ", file=sys.stderr)
        if method.wrap:
            name = f"{task.title}, {method.name}"
            results += [
                Result(f"{name}: times fewer bytes", fewer, at_least=method.fewer_bytes),
                Result(f"{name}: % of loss lost", lost, at_most=MOST_LOST[method.fewer_bytes]),
            ]
    header = "Method", "Setting", "Held-out loss", "Against the first", "Times fewer bytes"
    print_table(f"{task.title}, {task.steps:,} steps", header, rows)
    return results
