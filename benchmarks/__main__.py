import argparse
import os
import sys

import jax

from benchmarks import (
    autocast,
    compile_time,
    eight_bit_loss,
    faults,
    few_bytes,
    lean_fall,
    lean_loss,
    muon,
    optimizer_work,
    period,
    slow_link,
    soak,
    storage,
    transformer,
)
from benchmarks.elastic import faults as outages
from benchmarks.elastic import large, speed, storm
from benchmarks.report import print_results
from benchmarks.window.command import time_cases

BENCHMARKS = {
    "window": optimizer_work.time_window,
    "single-step": optimizer_work.time_single_step,
    "transformer": transformer.time_steps,
    "whole-window": time_cases,
    "muon": muon.time_on_cpus,
    "compile-time": compile_time.compare_with_bare,
    "compile-growth": compile_time.measure_growth,
    "storage": storage.measure_costs,
    "storage-loss": storage.measure_loss,
    "lean-scratch": lean_loss.compare_from_scratch,
    "lean-fine-tuning": lean_loss.compare_fine_tuning,
    "lean-low-rate": lean_fall.compare_low_rate,
    "lean-zipf": lean_fall.compare_zipf,
    "eight-bit-scratch": eight_bit_loss.compare_from_scratch,
    "eight-bit-fine-tuning": eight_bit_loss.compare_fine_tuning,
    "eight-bit-llama": eight_bit_loss.compare_on_llama,
    "soak": soak.run,
    "slow-link": slow_link.time_to_loss,
    "few-bytes": few_bytes.compare_on_two,
    "few-bytes-four": few_bytes.compare_on_four,
    "few-bytes-larger": few_bytes.compare_larger,
    "few-bytes-fine-tuning": few_bytes.compare_fine_tuning,
    "faults": faults.measure_loss,
    "period": period.time_to_loss,
    "elastic-faults": outages.time_each_fault,
    "elastic-storm": storm.measure_storms,
    "elastic-sizes": large.measure_sizes,
    "elastic-throughput": large.time_throughput,
    "elastic-link": speed.time_slow_link,
    "elastic-slow-replica": speed.time_slow_replica,
    "elastic-call": speed.time_between_syncs,
    "autocast": autocast.compare_with_casting_by_hand,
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
