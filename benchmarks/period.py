"""Time to a loss with the measured rule, untuned, over that with the best fixed period.

The training is real and the time is modelled: a step takes 1, and a sync the link's cost. The model
that is judged is the replicas' mean, which takes one last sync unless there has just been one.

Four replicas train 30k params to a held-out loss of 2.0 at a constant rate. The fixed period and
both sides' rates are tuned on one seed, and times are the mean of three others. On the slowest
link, most of the gap is the first sync, which the rule needs in order to measure one.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.common.formats import format_range
from benchmarks.common.optimizers import make_adamw
from benchmarks.common.training import AXIS, Loop
from benchmarks.common.tuning import TUNING_SEED, Setting, describe, tune
from benchmarks.report import Result, print_table

REPLICAS = 4
COSTS = 10, 100, 1000
FIRST_PERIOD = 8
EVALUATE_EVERY = 64
RATES = 0.001, 0.002, 0.003, 0.005, 0.008, 0.012
PERIODS = tuple(2**power for power in range(2, 16))


def fix_period(setting: Setting) -> Any:
    return ampgrad.local_sgd(make_adamw(setting["rate"]), AXIS, setting["period"])


def measure_period(setting: Setting) -> Any:
    inner, cost = make_adamw(setting["rate"]), setting["cost"]
    return ampgrad.adaptive_local_sgd(inner, AXIS, FIRST_PERIOD, rule="measured", sync_cost=cost)


class Race:
    def __init__(self, task: tasks.Task, target: float, make: Callable[[Setting], Any]) -> None:
        self._task, self._target, self._loop = task, target, Loop(task.loss, make, REPLICAS)
        self._counts = functools.cache(self._count_steps_and_syncs)

    def time(self, cost: float, setting: Setting, seed: int) -> float:
        steps, syncs = self._counts(seed, **setting)
        return steps + cost * syncs

    def _count_steps_and_syncs(self, seed: int, **setting: Any) -> tuple[float, float]:
        task = self._task
        stretches = self._loop.train(
            task.init(seed), task.deal(seed, REPLICAS), setting, EVALUATE_EVERY
        )
        for index, ((params, _), metrics) in enumerate(stretches, 1):
            if task.evaluate(_average(params)) <= self._target:
                last = {name: x[0, -1] for name, x in metrics.items()}
                return index * EVALUATE_EVERY, int(last["syncs"] + ~last["synced"])
        return math.inf, 0


@jax.jit
def _average(params: Any) -> Any:
    return jax.tree.map(lambda x: x.mean(0), params)


def time_to_loss(rounds: int, target: float = 2.0, most_steps: int = 24576) -> list[Result]:
    task = tasks.prepare_from_scratch(LanguageModel(32, 1, 16), most_steps, 0.003, held_out=1024)
    races = {make: Race(task, target, make) for make in (fix_period, measure_period)}
    rows, results = [], []
    for cost in COSTS:
        near = min(PERIODS, key=lambda period: abs(math.log(period / (8 * cost))))
        entries: Any = [
            (
                "fixed",
                fix_period,
                {"period": PERIODS, "rate": RATES},
                {"period": near, "rate": task.rate},
            ),
            ("measured", measure_period, {"rate": RATES}, {"cost": cost, "rate": task.rate}),
        ]
        means = []
        for name, make, grid, start in entries:
            time = functools.partial(races[make].time, cost)
            setting, trials = tune(grid, start, lambda x, _, time=time: time(x, TUNING_SEED))
            times = [time(setting, seed + 1) for seed in range(max(rounds // 5, 1))]
            means.append(np.mean(times))
            tried = f"{describe(setting)} ({trials} tried)"
            rows.append([str(cost), name, tried, format_range(times, ",.0f")])
            print(*rows[-1], sep=" | ", file=sys.stderr)
        ratio = means[1] / means[0]
        results.append(Result(f"Period, cost {cost}: measured over best fixed", ratio, at_most=1.1))
    header = "A sync, in steps", "Period", "Setting", "Time, in steps"
    print_table(f"To a held-out loss of {target}, on {REPLICAS} replicas", header, rows)
    return results
