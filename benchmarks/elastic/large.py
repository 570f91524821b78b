"""Large messages between two replicas on loopback: their memory and their speed. Needs glibc."""

import collections
import contextlib
import functools
import itertools
import json
import operator
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ampgrad.demo.launcher import Launcher
from benchmarks.common import users
from benchmarks.elastic import bare
from benchmarks.report import Result, print_table

_MB = 10**6
_TRANSPORTS, _CHUNKS = ("ZeroMQ", "GRPC"), (2**18, 2**19, 2**20, 2**21)
# Whatever is freed is then used again, as the bare transports' buffers are.
_ALL_IN_RESERVE = ":".join(
    f"glibc.malloc.{x}" for x in ("mmap_max=0", "arena_max=1", f"trim_threshold={2**40}")
)
# Whatever is freed then leaves the process, so its peak counts only what is alive.
_NO_RESERVES = "glibc.malloc.mmap_threshold=65536"

# Has all ends call one of their methods at once. Returns what each did, or else its seconds.
Command = Callable[..., list[Any]]


@contextlib.contextmanager
def open_ends(
    replicas: int, size: int, malloc: str = "", *, is_padded: bool = False
) -> Iterator[Command]:
    launcher = Launcher(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with tempfile.TemporaryDirectory() as folder, launcher:
        bare.make_keys(Path(users.give_folder(folder)))
        jobs = (json.dumps([folder, n, replicas, size, is_padded]) for n in range(replicas))
        program = "-m", "benchmarks.elastic.large_replica"
        ends = [launcher.start([*program, x], users.AS_A_USER, GLIBC_TUNABLES=malloc) for x in jobs]

        def command(*call: Any) -> list[Any]:
            for end in ends:
                print(json.dumps(call), file=end.stdin, flush=True)
            lines = [end.stdout.readline() for end in ends if end.stdout]
            if not all(lines):
                raise RuntimeError("A replica failed.")
            return list(map(json.loads, lines))

        yield command


def _time_round(command: Command) -> float:
    command("step")
    return max(command("exchange"))


def measure_extra_memory(size: int, rounds: int = 4) -> float:
    """Returns what a peer adds to a replica's peak, in messages. Raises if the mean is wrong."""
    peaks = []
    for replicas in 1, 2:
        with open_ends(replicas, size, _NO_RESERVES) as command:
            before = command("reset_peak")
            for _ in range(rounds):
                _time_round(command)
            peaks.append(max(map(operator.sub, command("read_peak"), before)))
            expected = rounds * (replicas + 1) / 2
            if (found := command("find_range")) != [[expected] * 2] * replicas:
                raise RuntimeError(f"The params range over {found}, and should all be {expected}.")
    return (peaks[1] - peaks[0]) / size


def measure_sizes(_: int) -> list[Result]:
    return [
        Result(
            f"Elastic, {x} MB: a peer's memory, in messages", measure_extra_memory(x * _MB), None, 2
        )
        for x in (4, 256, 1000)
    ]


def time_throughput(rounds: int, size: int = 256 * _MB) -> list[Result]:
    """Times rounds, and in turn with them each bare transport at several sizes of chunk.

    New pages can cost more than the transfer, on a virtual machine that gives idle ones back to its
    host. So a round is timed with and without them.
    """
    seconds = collections.defaultdict(list)
    with (
        open_ends(2, size, _ALL_IN_RESERVE, is_padded=True) as padded,
        open_ends(2, size, is_padded=True) as in_new_pages,
        open_ends(2, size) as whole,
    ):
        contenders = {
            "A round": lambda: _time_round(padded),
            "The same in new pages": lambda: _time_round(in_new_pages),
            "And with the arithmetic of a model that large": lambda: _time_round(whole),
        }
        for name in _TRANSPORTS:
            padded("connect", name, padded("listen", name))
            for chunk in _CHUNKS:
                swap = functools.partial(padded, "swap", name, chunk)
                contenders[f"{name}, chunks of {chunk // 1024} KiB"] = lambda x=swap: max(x())
        for _, (name, run) in itertools.product(range(rounds), contenders.items()):
            seconds[name].append(run())
    rates = {name: size / _MB / statistics.median(x) for name, x in seconds.items()}
    print_table(
        f"{size // _MB} MB each way",
        ("Contender", "MB/s each way: median"),
        ([name, f"{rate:.0f}"] for name, rate in rates.items()),
    )
    own, other = (max(x for n, x in rates.items() if n.startswith(name)) for name in _TRANSPORTS)
    alone, with_pages, with_arithmetic, *_ = rates.values()
    return [
        Result("Elastic: a round's throughput over bare ZeroMQ's", alone / own, 0.8),
        Result("Elastic: the same in new pages", with_pages / own),
        Result("Elastic: and with its arithmetic on the CPU", with_arithmetic / own),
        Result("Elastic: bare ZeroMQ's throughput over bare gRPC's", own / other),
    ]
