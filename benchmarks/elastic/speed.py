"""What a slow link, a slow replica and the call itself cost.

A period is 64 steps. `tc` limits the loopback that all three replicas share, so that a sync takes
about as long as a period's compute.
"""

import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks import link
from benchmarks.elastic.fleet import open_fleet
from benchmarks.elastic.replica import Job
from benchmarks.report import Result, print_table

_JOB = Job(period=64, quorum=3, grace=30)


def _measure_speed(job: Job, periods: int, prefix: Sequence[str] = (), **last: Any) -> float:
    """Measures the first two replicas' steps per second. `last` changes the third."""
    with open_fleet(job, prefix) as fleet:
        for changes in {}, {}, last:
            fleet.start(**changes)
        speeds = []
        for number in range(2):
            first, final = (
                fleet.wait_for(lambda x, n=number, at=at: x.replica == n and x.round >= at)
                for at in (2 * job.fragments, (2 + periods) * job.fragments)
            )
            speeds.append((final.taken - first.taken) / (final.time - first.time))
        return statistics.mean(speeds)


def time_slow_replica(rounds: int) -> list[Result]:
    slow: Any = {"step_seconds": 2 * _JOB.step_seconds}
    calm = _measure_speed(_JOB, rounds)
    shares = {
        "default": _measure_speed(_JOB, rounds, **slow) / calm,
        "lockstep": _measure_speed(_JOB._replace(lockstep=True), rounds, **slow) / calm,
    }
    return [
        Result("Elastic: share of time in steps, with no delay", calm * _JOB.step_seconds),
        Result("Elastic: share of speed beside a half-speed replica", shares["default"], 0.975),
        Result("Elastic: the same in lockstep", shares["lockstep"]),
    ]


def time_slow_link(rounds: int) -> list[Result]:
    """Times replicas that share a loopback on which a sync takes a period's compute."""
    params = optax.tree.size(jax.eval_shape(lambda: LanguageModel(_JOB.width).init(0)))
    compute = _JOB.period * _JOB.step_seconds
    rate = 3 * 2 * 32 * params / compute / link.GOODPUT_WITH_ACKS
    jobs = {
        "No delay": _JOB,
        "delay=63": _JOB._replace(delay=63),
        "fragments=4, delay=48": _JOB._replace(fragments=4, delay=48),
    }
    with contextlib.ExitStack() as stack:
        try:
            prefix = stack.enter_context(link.open_slow_loopback(rate))
        except (OSError, subprocess.CalledProcessError):
            print("Network namespaces or tc are not permitted here, so there is no slow link.")
            return []
        speeds = {
            name: (_measure_speed(job, rounds), _measure_speed(job, rounds, prefix))
            for name, job in jobs.items()
        }
    best = max(fast for fast, _ in speeds.values())
    print_table(
        f"Three replicas on {rate / 1e6:.1f} Mbit/s; a period computes for {compute:.2f} s",
        (
            "Settings",
            "Steps/s with no limit",
            "On the slow link",
            "Share of the best with no limit",
        ),
        ([name, f"{a:.1f}", f"{b:.1f}", f"{b / best:.0%}"] for name, (a, b) in speeds.items()),
    )
    sync = _JOB.period / speeds["No delay"][1] - compute
    return [
        Result("Elastic, slow link: a sync's time over a period's compute", sync / compute, 1),
        Result(
            "Elastic, slow link: share of speed", max(x for _, x in speeds.values()) / best, 0.985
        ),
    ]


def time_between_syncs(rounds: int, calls: int = 2000) -> list[Result]:
    """Measures the host's time in `exchange`, beside a step on 100 leaves."""
    tx = ampgrad.diloco(optax.adamw(1e-3), "replica", 10**9)
    params = [jnp.ones(8) for _ in range(100)]
    step = jax.jit(lambda params, state: ampgrad.apply_gradients(tx, params, state, params))
    with tempfile.TemporaryDirectory() as folder, ampgrad.elastic.join(folder, tx, params) as run:
        now, seconds = run.start(), []
        for _ in range(calls):
            now = jax.block_until_ready(step(*now))
            start = time.perf_counter()
            now = run.exchange(*now)
            seconds.append(time.perf_counter() - start)
    return [
        Result(
            "Elastic: µs in exchange between syncs", 1e6 * statistics.median(seconds), decimals=0
        )
    ]
