import argparse
import os
import sys

import jax

from benchmarks import (
    autocast,
    compile_time,
    faults,
    few_bytes,
    lean_fall,
    lean_loss,
    optimizer_work,
    period,
    slow_link,
    soak,
    storage,
    transformer,
)
from benchmarks.elastic import faults as outages
from benchmarks.elastic import speed
from benchmarks.report import print_results
from benchmarks.window.command import time_cases

BENCHMARKS = {
    "window": optimizer_work.window,
    "single-step": optimizer_work.single_step,
    "transformer": transformer.whole_step,
    "whole-window": time_cases,
    "compile-time": compile_time.over_bare,
    "compile-growth": compile_time.growth,
    "storage": storage.costs,
    "storage-loss": storage.final_loss,
    "lean-scratch": lean_loss.from_scratch,
    "lean-fine-tuning": lean_loss.fine_tuning,
    "lean-low-rate": lean_fall.low_rate,
    "lean-zipf": lean_fall.zipf,
    "soak": soak.million_calls,
    "slow-link": slow_link.time_to_loss,
    "few-bytes": few_bytes.on_two_replicas,
    "few-bytes-four": few_bytes.on_four_replicas,
    "few-bytes-larger": few_bytes.with_a_larger_model,
    "few-bytes-fine-tuning": few_bytes.fine_tuning,
    "faults": faults.final_loss,
    "period": period.time_to_loss,
    "elastic-faults": outages.one_at_a_time,
    "elastic-storm": outages.fifty_faults,
    "elastic-link": speed.slow_link,
    "elastic-slow-replica": speed.slow_replica,
    "elastic-call": speed.between_syncs,
    "autocast": autocast.against_casting_by_hand,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Exits with 1 if a target is missed."
    )
    parser.add_argument("--only", choices=BENCHMARKS, nargs="+", default=list(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds (default: 15)")
    flags = parser.parse_args()
    if flags.rounds < 2:
        parser.error("--rounds must be at least 2")
    jax.config.update("jax_num_cpu_devices", 4)  # To compile steps for replicas.
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    results = [result for name in flags.only for result in BENCHMARKS[name](flags.rounds)]
    print_results(results)
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
