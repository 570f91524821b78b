"""Chooses cases and contenders from the command line, and has them estimated or timed."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.report import Result
from benchmarks.window import contenders, estimates, timings
from benchmarks.window.cases import CASES, SIZES, Case
from benchmarks.window.programs import Setup


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the whole window").add_argument
    add("--cases", choices=CASES, nargs="+", help="default: all")
    add("--contenders", choices=contenders.NAMES, nargs="+", help="default: each case's usual ones")
    add("--size", choices=["full", *SIZES], help="default: full, but small if timed on a CPU")
    add("--kernels", type=int, default=0, help="list this many of the dearest, by estimate")
    add("--dump", type=Path, help="a folder for the text of each estimated program")
    add("--minutes", type=float, default=9, help="time only the cases that fit in (default: 9)")


def check_flags(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if flags.rounds < 2:
        parser.error("--rounds must be at least 2")
    if flags.kernels < 0:
        parser.error("--kernels must not be negative")
    if flags.timed and (flags.kernels or flags.dump):
        parser.error("--kernels and --dump belong to the estimates, so leave out --timed")


def claim_devices() -> list[Any]:
    """Starts JAX with more than its usual 75% of a card, which the largest case needs."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.94")
    devices = jax.devices()
    print(f"Timed with JAX {jax.__version__} on {len(devices)} × {devices[0].device_kind}")
    return devices


def estimate(flags: argparse.Namespace, h100s: list[Any]) -> list[Result]:
    results = []
    for title, case in _choose(flags.cases, flags.size or "full").items():
        names = flags.contenders or contenders.choose_usual(case)
        results += estimates.measure(title, case, names, h100s, flags.kernels, flags.dump)
    return results


def time_chosen(flags: argparse.Namespace) -> list[Result]:
    return time_cases(flags.rounds, flags.cases, flags.contenders, flags.size, flags.minutes)


def time_cases(
    rounds: int,
    titles: list[str] | None = None,
    names: list[str] | None = None,
    size: str | None = None,
    minutes: float = float("inf"),
) -> list[Result]:
    deadline, devices = time.monotonic() + 60 * minutes, jax.devices()
    size = size or ("small" if devices[0].platform == "cpu" else "full")
    attend, results, longest = timings.choose_attention(devices[0]), [], 0.0
    for title, case in _choose(titles, size).items():
        start = time.monotonic()
        if case.devices > len(devices):
            print(f"\n{title} is left out: it needs {case.devices} devices.")
        elif start + longest > deadline:
            print(f"\n{title} is left out for time. Name it in --cases, or raise --minutes.")
        else:
            setup = Setup(case, attend, devices)
            results += timings.measure(title, setup, names or contenders.choose_usual(case), rounds)
            longest = max(longest, time.monotonic() - start)
    return results


def _choose(titles: list[str] | None, size: str) -> dict[str, Case]:
    if size == "full":
        return {title: CASES[title] for title in titles or CASES}
    titles = titles or [title for title in CASES if title != "1B-long"]  # It would repeat 1B.
    return {
        f"{x}, {size}": CASES[x]._replace(size=SIZES[size], target=None, fp8_target=None)
        for x in titles
    }
