"""How much memory a run is seen to take."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

import jax
import psutil

T = TypeVar("T")
_INTERVAL = 0.01  # In seconds. A step keeps its temporaries until it ends, so this misses little.


def read_in_use() -> int:
    """Reads the accelerator's bytes in use, or on a CPU, those that the process has resident."""
    statistics = jax.devices()[0].memory_stats()
    return statistics["bytes_in_use"] if statistics else psutil.Process().memory_info().rss


def watch(work: Callable[[], T]) -> tuple[T, int]:
    """Runs `work`. Returns its result, and the most bytes that were in use while it ran."""
    is_done = threading.Event()

    def sample() -> int:
        most = read_in_use()
        while not is_done.wait(_INTERVAL):
            most = max(most, read_in_use())
        return most

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        peak = pool.submit(sample)
        try:
            result = jax.block_until_ready(work())
        finally:
            is_done.set()
    return result, peak.result()
