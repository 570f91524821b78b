import argparse
import os
import sys
import time
from pathlib import Path

import jax

from benchmarks.accelerators import compilers
from benchmarks.report import Result, print_results
from benchmarks.window import contenders, estimates, timings
from benchmarks.window.cases import CASES, SIZES, Case
from benchmarks.window.programs import Setup


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.window", description="Exits with 1 if a target is missed."
    )
    add = parser.add_argument
    add("--cases", choices=CASES, nargs="+", help="default: all")
    add("--contenders", choices=contenders.NAMES, nargs="+", help="default: each case's usual ones")
    add("--size", choices=["full", *SIZES], help="default: full, but small if timed on a CPU")
    add("--kernels", type=int, default=0, help="list this many of the dearest, by estimate")
    add("--dump", type=Path, help="a folder for the text of each estimated program")
    add("--timed", action="store_true", help="time on the attached device, and estimate nothing")
    add("--rounds", type=int, default=5, help="timed rounds (default: 5)")
    add("--minutes", type=float, default=10, help="leave out cases to end in time (default: 10)")
    flags = parser.parse_args()
    if flags.rounds < 2:
        parser.error("--rounds must be at least 2")
    if flags.timed and (flags.kernels or flags.dump):
        parser.error("--kernels and --dump belong to the estimates, so leave out --timed")
    results = _time(flags) if flags.timed else _estimate(flags, parser)
    print_results(results)
    return int(any(result.missed for result in results))


def _estimate(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> list[Result]:
    try:
        devices = compilers.h100s()
    except ModuleNotFoundError as error:
        parser.error(f"{error.name} is missing. Run `make accelerators`, which installs it")
    print(f"Estimated by the H100's compiler of JAX {jax.__version__}")
    results = []
    for title, case in _choose(flags.cases, flags.size or "full").items():
        names = flags.contenders or contenders.usual_for(case)
        results += estimates.measure(title, case, names, devices, flags.kernels, flags.dump)
    return results


def _time(flags: argparse.Namespace) -> list[Result]:
    deadline = time.monotonic() + 60 * flags.minutes
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.94")  # 8B needs more than JAX's 75%.
    devices = jax.devices()
    print(f"Timed with JAX {jax.__version__} on {len(devices)} × {devices[0].device_kind}")
    size = flags.size or ("small" if devices[0].platform == "cpu" else "full")
    attend, results, longest = timings.choose_attention(devices[0]), [], 0.0
    for title, case in _choose(flags.cases, size).items():
        start = time.monotonic()
        if case.devices > len(devices):
            print(f"\n{title} is left out: it needs {case.devices} devices.")
        elif start + 1.5 * longest > deadline:
            print(f"\n{title} is left out for time. Name it in --cases, or raise --minutes.")
        else:
            names = flags.contenders or contenders.usual_for(case)
            results += timings.measure(title, Setup(case, attend, devices), names, flags.rounds)
            longest = max(longest, time.monotonic() - start)
    return results


def _choose(titles: list[str] | None, size: str) -> dict[str, Case]:
    if size == "full":
        return {title: CASES[title] for title in titles or CASES}
    titles = titles or [title for title in CASES if title != "1B-long"]  # It would repeat 1B.
    return {f"{x}, {size}": CASES[x]._replace(size=SIZES[size], target=None) for x in titles}


if __name__ == "__main__":
    sys.exit(main())
