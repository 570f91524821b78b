"""Time to a loss with the measured rule, untuned, over that with the best fixed period.

The training is real and the time is modelled: a step takes 1, and a sync the link's cost. The model
that is judged is the replicas' mean, which takes one last sync unless there has just been one.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import tasks
from benchmarks.report import Result, print_table
from benchmarks.rounds import AXIS
from notebooks.lab.formats import spread
from notebooks.lab.optimizers import adamw
from notebooks.lab.tuning import TUNING_SEED, Setting, described, tuned

REPLICAS = 4
COSTS = 10, 100, 1000
FIRST_PERIOD = 8
EVALUATE_EVERY = 64
RATES = 0.001, 0.002, 0.003, 0.005, 0.008, 0.012
PERIODS = tuple(2**power for power in range(2, 16))


def fixed(setting: Setting) -> Any:
    return ampgrad.local_sgd(adamw(setting["rate"]), AXIS, setting["period"])


def measured(setting: Setting) -> Any:
    inner, cost = adamw(setting["rate"]), setting["cost"]
    return ampgrad.adaptive_local_sgd(inner, AXIS, FIRST_PERIOD, rule="measured", sync_cost=cost)


class Race:
    def __init__(self, task: tasks.Task, target: float, make: Callable[[Setting], Any]) -> None:
        self._task, self._target, self._make = task, target, make
        self._batches = functools.cache(task.batches)
        self._advance = jax.jit(self._steps, donate_argnums=0)
        self._counts = functools.cache(self._steps_and_syncs)

    def time(self, cost: float, setting: Setting, seed: int) -> float:
        steps, syncs = self._counts(seed, **setting)
        return steps + cost * syncs

    def _steps_and_syncs(self, seed: int, **setting: Any) -> tuple[float, float]:
        params, rows = self._task.init(seed), self._batches(seed)
        state = params, self._make(setting).init(params)
        state = jax.tree.map(lambda x: jnp.stack([x] * REPLICAS), state)
        chunks = rows.reshape(
            -1, EVALUATE_EVERY, REPLICAS, rows.shape[1] // REPLICAS, rows.shape[2]
        )
        for index, chunk in enumerate(chunks, 1):
            state, mean = self._advance(state, chunk, setting)
            if self._task.held_out_loss(mean) <= self._target:
                report = ampgrad.metrics(state[1])
                return index * EVALUATE_EVERY, int(report["syncs"][0] + ~report["synced"][0])
        return math.inf, 0

    def _steps(self, state: Any, chunk: jax.Array, setting: Setting) -> Any:
        def step(state: Any, rows: jax.Array) -> Any:
            grads = jax.grad(self._task.loss)(state[0], rows, self._task.frozen)
            return ampgrad.apply_gradients(self._make(setting), grads, *state[::-1])

        everywhere = jax.vmap(step, axis_name=AXIS)
        state, _ = jax.lax.scan(lambda state, rows: (everywhere(state, rows), None), state, chunk)
        return state, jax.tree.map(lambda x: x.mean(0), state[0])


def time_to_loss(rounds: int, target: float = 2.0, most_steps: int = 24576) -> list[Result]:
    task = tasks.from_scratch(LanguageModel(32, 1, 16), most_steps, 0.003, held_out=1024)
    races = {make: Race(task, target, make) for make in (fixed, measured)}
    rows, results = [], []
    for cost in COSTS:
        near = min(PERIODS, key=lambda period: abs(math.log(period / (8 * cost))))
        entries: Any = [
            (fixed, {"period": PERIODS, "rate": RATES}, {"period": near, "rate": task.rate}),
            (measured, {"rate": RATES}, {"cost": cost, "rate": task.rate}),
        ]
        means = []
        for make, grid, start in entries:
            time = functools.partial(races[make].time, cost)
            setting, trials = tuned(grid, start, lambda x, _, time=time: time(x, TUNING_SEED))
            times = [time(setting, seed + 1) for seed in range(max(rounds // 5, 1))]
            means.append(np.mean(times))
            tried = f"{described(setting)} ({trials} tried)"
            rows.append([str(cost), make.__name__, tried, spread(times, ",.0f")])
            print(*rows[-1], sep=" | ", file=sys.stderr)
        ratio = means[1] / means[0]
        results.append(Result(f"Period, cost {cost}: measured over best fixed", ratio, at_most=1.1))
    header = "A sync, in steps", "Period", "Setting", "Time, in steps"
    print_table(f"To a held-out loss of {target}, on {REPLICAS} replicas", header, rows)
    return results
