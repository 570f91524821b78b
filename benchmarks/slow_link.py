"""Time to a fixed held-out loss, for two processes on a slow link.

Each method is tuned on an open link, by the time that the cost model predicts. Training is
deterministic, so the open link also shows how many micro-batches each seed needs. Exactly those
are then timed on the slow link, with no evaluation in between.

`tc`, which needs root, limits the link so that an all-reduce per micro-batch takes 93.4% of the
time. It adds no latency.
"""

import functools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import multihost_utils

import ampgrad
from ampgrad.demo import cluster
from ampgrad.demo.model import LanguageModel
from benchmarks import link, replica_methods
from benchmarks.common import texts
from benchmarks.common.formats import format_range
from benchmarks.common.tuning import TUNING_SEED, Setting, describe, tune
from benchmarks.replica_training import Training
from benchmarks.report import Result, print_table

TARGET_LOSS = 2.2
COMMUNICATION_SHARE = 0.93  # Of an all-reduce per micro-batch. It decides the link's rate.
EVALUATE_EVERY = 16
MOST_MICRO_BATCHES = 4096
PERIODS = (4, 8, 16, 32, 64, 128, 256)


def time_to_loss(rounds: int) -> list[Result]:
    results, seeds = [], str(max(rounds // 5, 1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        for text in texts.NAMES:
            link.run_on_both_ends(["-m", __name__, str(path), text, seeds])
            found = json.loads(path.read_text())
            results += [Result(f"Slow link, {text}: {name}", *rest) for name, *rest in found]
    return results


class Timing(NamedTuple):
    micro_batches: int
    seconds: float
    predicted_seconds: float
    bytes_sent: float


class Contest(NamedTuple):
    training: Training
    step_seconds: float
    bits_per_second: float

    def make_cost_model(self, bits: float) -> ampgrad.CostModel:
        return ampgrad.CostModel(
            params=self.training.params,
            replicas=2,
            bits_per_second=link.GOODPUT * self.bits_per_second,
            step_seconds=self.step_seconds,
            bits_per_param=bits,
        )

    def predict_seconds(self) -> float:
        training, grid = self.training, self.training.method.grid
        exchanges = training.count_exchanges() + ("period" in grid and "outer rate" not in grid)
        period = max(training.micro_batches / max(exchanges, 1), 1)
        speed = self.make_cost_model(training.method.bits).steps_per_second(period)
        return training.micro_batches / speed

    def train_to_target(self, setting: Setting, limit: float, seed: int = TUNING_SEED) -> float:
        """Returns the predicted time, or inf if that would be over `limit`."""
        training = self.training
        training.start(setting, seed)
        while training.micro_batches < MOST_MICRO_BATCHES:
            training.advance(EVALUATE_EVERY)
            if self.predict_seconds() >= limit:
                break
            if training.evaluate(training.fetch_shared_params()) <= TARGET_LOSS:
                return self.predict_seconds()
        return math.inf

    def time_run(self, setting: Setting, seed: int) -> Timing:
        training = self.training
        predicted = self.train_to_target(setting, math.inf, seed)
        needed = training.micro_batches
        training.start(setting, seed)
        link.limit(self.bits_per_second)
        multihost_utils.sync_global_devices("start")
        start, sent = time.perf_counter(), link.count_sent()
        training.advance(needed)
        params = training.fetch_shared_params()
        seconds = time.perf_counter() - start
        multihost_utils.sync_global_devices("end")
        timing = Timing(needed, seconds, predicted, link.count_sent() - sent)
        link.limit(1e11)
        if not training.evaluate(params) <= TARGET_LOSS:
            raise RuntimeError(f"{training.method.name} did not reach a loss of {TARGET_LOSS}.")
        return timing


def _time_step(training: Training) -> float:
    """Times a step with no sync. Both processes get the same figure, since they branch on it."""
    training.start(training.method.start | {"period": 10**6}, TUNING_SEED)
    samples = []
    for _ in range(6):
        start = time.perf_counter()
        training.advance(50)
        samples.append((time.perf_counter() - start) / 50)
    return float(multihost_utils.process_allgather(statistics.median(samples[1:])).max())


def _run_contest(text: str, seeds: int) -> list[Result]:
    methods = [
        replica_methods.reduce_each_micro_batch((1, 2, 4)),
        replica_methods.reduce_each_window((2, 4, 8, 16, 32)),
        replica_methods.make_local_sgd(PERIODS),
        replica_methods.make_adaptive_local_sgd(PERIODS),
        replica_methods.make_diloco(PERIODS),
        replica_methods.make_diloco(PERIODS[:-2], bits=4),
        replica_methods.make_diloco(PERIODS[:-2], bits=4, fragments=4),
    ]
    trainings = [Training(method, LanguageModel(), text, held_out=128) for method in methods]
    step = _time_step(trainings[2])
    sync = step * COMMUNICATION_SHARE / (1 - COMMUNICATION_SHARE)
    rate = 32 * trainings[0].params / sync / link.GOODPUT

    rows, runs = [], []
    for training in trainings:
        contest = Contest(training, step, rate)
        setting, trials = tune(training.method.grid, training.method.start, contest.train_to_target)
        runs.append(list(map(functools.partial(contest.time_run, setting), range(1, seeds + 1))))
        tried = f"{describe(setting)} ({trials} tried)"
        rows.append([training.method.name, tried, *_format_row(runs[-1], runs[0])])
        print(*rows[-1], sep=" | ", file=sys.stderr if jax.process_index() == 0 else sys.stdout)
    shaping = f"{rate / 1e6:.0f} Mbit/s" if link.is_shaped() else "NOT SHAPED"
    print_table(
        f"{text}, to a loss of {TARGET_LOSS}; link {shaping}; {1000 * step:.1f} ms a micro-batch",
        (
            "Method",
            "Setting",
            "Micro-batches",
            "MB sent",
            "Micro-batches/s",
            "Predicted",
            "Seconds",
            "Times sooner, predicted",
        ),
        rows,
    )
    print(f"\nCostModel.period(): {Contest(trainings[0], step, rate).make_cost_model(32).period()}")
    return _judge(runs, step)


def _sum(timings: list[Timing], field: str) -> float:
    return sum(getattr(timing, field) for timing in timings)


def _format_row(timings: list[Timing], baseline: list[Timing]) -> list[str]:
    """Formats a method's runs. Its last column rests on counts alone, and on no machine's speed."""
    pairs = zip(baseline, timings, strict=True)
    steps, seconds, predicted, sent = (_sum(timings, field) for field in Timing._fields)
    return [
        f"{steps / len(timings):.0f}",
        f"{sent / len(timings) / 1e6:.1f}",
        f"{steps / seconds:.1f}",
        f"{steps / predicted:.1f}",
        format_range([timing.seconds for timing in timings], ".1f"),
        format_range([a.predicted_seconds / b.predicted_seconds for a, b in pairs], ".1f"),
    ]


def _judge(runs: list[list[Timing]], step_seconds: float) -> list[Result]:
    seconds = [_sum(timings, "seconds") for timings in runs]
    share = 1 - step_seconds * _sum(runs[0], "micro_batches") / seconds[0]
    errors = [abs(_sum(each, "predicted_seconds") / _sum(each, "seconds") - 1) for each in runs]
    results = [
        Result("the first method's share of time in communication", share, 0.9, 0.95, 3),
        Result("times sooner, best of the first four", seconds[0] / min(seconds[:4]), 5),
        Result("times sooner, best of all", seconds[0] / min(seconds), 5),
        Result("the cost model's largest relative error", max(errors), at_most=0.25),
    ]
    # The targets are for a slow link.
    return results if link.is_shaped() else [Result(*result[:2]) for result in results[:3]]


if __name__ == "__main__":
    if sys.platform == "linux":  # A core each, as if on two hosts.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["JAX_PROCESS_ID"]) % len(cores)]})
    cluster.join()
    found = _run_contest(sys.argv[2], int(sys.argv[3]))
    if jax.process_index() == 0:
        Path(sys.argv[1]).write_text(json.dumps(found))
