import argparse
import sys

import jax

from benchmarks.accelerators import compilers, estimates, memory, overlap, timings
from benchmarks.report import print_results

_PARTS = {"speed": estimates.measure, "memory": memory.measure, "overlap": overlap.measure}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerators", description="Exits with 1 if a target is missed."
    )
    parser.add_argument("--timed", action="store_true", help="time the rows on the attached device")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds (default: 15)")
    parser.add_argument("--only", choices=_PARTS, help="one part of the estimates")
    flags = parser.parse_args()
    if flags.rounds < 2:
        parser.error("--rounds must be at least 2")
    if flags.timed:
        device = jax.devices()[0]
        if device.platform == "cpu":
            parser.error("JAX finds no GPU or TPU. For estimates, run `make accelerators`")
        print(f"Timed with JAX {jax.__version__} on {jax.device_count()} × {device.device_kind}")
        results = timings.measure(jax.devices(), flags.rounds)
    else:
        try:
            targets = compilers.available()
        except ModuleNotFoundError as error:
            parser.error(f"{error.name} is missing. Run `make accelerators`, which installs it")
        print(f"Estimated by the compilers of JAX {jax.__version__} for {', '.join(targets)}")
        results = []
        for name, devices in targets.items():
            for part in [flags.only] if flags.only else _PARTS:
                results += _PARTS[part](name, devices if part == "memory" else devices[:4])
    print_results(results)
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
