import argparse
import sys

import jax

from benchmarks import muon
from benchmarks.accelerators import compilers, estimates, memory, overlap, timings
from benchmarks.report import print_results
from benchmarks.window import command as window

_PARTS = {"speed": estimates.measure, "memory": memory.measure, "overlap": overlap.measure}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerators", description="Exits with 1 if a target is missed."
    )
    parser.add_argument("--timed", action="store_true", help="time the rows on the attached device")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds (default: 15)")
    parser.add_argument("--only", choices=["window", "muon", *_PARTS], help="one part")
    window.add_flags(parser)
    window.check_flags(flags := parser.parse_args(), parser)
    parts = [flags.only] if flags.only else ["window", "muon", *_PARTS]
    if flags.timed:
        if flags.only in ("memory", "overlap", "muon"):
            parser.error(f"--only {flags.only} is an estimate, so leave out --timed")
        devices = window.claim_devices()
        if devices[0].platform == "cpu" and parts != ["window"]:
            parser.error("JAX finds no GPU or TPU. For estimates, run `make accelerators`")
        results = window.time_chosen(flags) if "window" in parts else []
        results += timings.measure(devices, flags.rounds) if "speed" in parts else []
    else:
        try:
            targets = compilers.find_targets()
        except ModuleNotFoundError as error:
            parser.error(f"{error.name} is missing. Run `make accelerators`, which installs it")
        print(f"Estimated by the compilers of JAX {jax.__version__} for {', '.join(targets)}")
        results = window.estimate(flags, targets["H100"]) if "window" in parts else []
        results += muon.estimate(targets["H100"]) if "muon" in parts else []
        for name, devices in targets.items():
            for part in filter(_PARTS.__contains__, parts):
                results += _PARTS[part](name, devices if part == "memory" else devices[:4])
    print_results(results)
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
