"""The window's part of `benchmarks.accelerators`, with no need for the other parts' packages."""

import argparse
import sys

import jax

from benchmarks.accelerators import compilers
from benchmarks.report import print_results
from benchmarks.window import command


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.window", description="Exits with 1 if a target is missed."
    )
    parser.add_argument("--timed", action="store_true", help="time on the attached GPU, TPU or CPU")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds (default: 5)")
    command.add_flags(parser)
    command.check_flags(flags := parser.parse_args(), parser)
    if flags.timed:
        command.claim_devices()
        results = command.time_chosen(flags)
    else:
        try:
            devices = compilers.make_h100s()
        except ModuleNotFoundError as error:
            parser.error(f"{error.name} is missing. Run `make accelerators`, which installs it")
        print(f"Estimated by the compiler of JAX {jax.__version__} for H100")
        results = command.estimate(flags, devices)
    print_results(results)
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
