"""Starts replicas, signals them, and collects what they print."""

import collections
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.elastic.replica import Job

_ROOT = Path(__file__).parents[2]
_HANG_SECONDS = 180


class Event(NamedTuple):
    replica: int
    kind: str
    time: float
    round: int = 0
    members: Sequence[int] = ()
    steps: int = 0
    taken: int = 0  # The steps that this process has run.
    anchor: int = 0
    loss: float = 0


class Fleet:
    def __init__(self, job: Job, prefix: Sequence[str]) -> None:
        self.job, self._prefix = job, prefix
        self.events: list[Event] = []
        self.processes: list[subprocess.Popen[str]] = []  # By number. None is used twice.
        self._readers: list[threading.Thread] = []

    def start(self, **changes: Any) -> int:
        number = len(self.processes)
        job = json.dumps(self.job._replace(number=number, **changes))
        cache = {"JAX_COMPILATION_CACHE_DIR": str(_ROOT / "build" / "compile-cache" / "elastic")}
        settings = {"JAX_PLATFORMS": "cpu", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        command = [*self._prefix, sys.executable, "-m", "benchmarks.elastic.replica", job]
        environment = cache | os.environ | settings
        self.processes.append(
            subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        )

        def read() -> None:
            for line in self.processes[number].stdout or ():
                self.events.append(Event(number, **json.loads(line)))

        self._readers.append(threading.Thread(target=read))
        self._readers[-1].start()
        return number

    def signal(self, number: int, kind: signal.Signals) -> float:
        self.processes[number].send_signal(kind)
        return time.monotonic()

    def require_no_failure(self) -> None:
        for number, process in enumerate(self.processes):
            if process.poll() not in (None, 0, -signal.SIGKILL):
                raise RuntimeError(f"Replica {number} failed.")

    def wait_for(self, matches: Callable[[Event], bool], after: float = 0) -> Event:
        """Raises if a replica fails, or if none prints anything for minutes."""
        began, seen = time.monotonic(), 0
        while True:
            while seen < len(self.events):
                event, seen = self.events[seen], seen + 1
                if event.time > after and matches(event):
                    return event
            self.require_no_failure()
            last = self.events[-1].time if self.events and self.job.steps < Job().steps else 0
            if time.monotonic() > max(began, last) + _HANG_SECONDS:
                raise TimeoutError("The replicas hang.")
            time.sleep(0.005)

    def round_with(self, *numbers: int, after: float = 0) -> Event:
        return self.wait_for(lambda x: set(numbers) <= set(x.members), after)

    def rounds(self) -> list[Event]:
        """The first report of each round, in order."""
        first = {x.round: x for x in reversed(self.events[:]) if x.kind == "round"}
        return [first[round] for round in sorted(first)]

    def rounds_before(self, moment: float) -> int:
        return max((x.round for x in self.rounds() if x.time <= moment), default=0)

    def usual_round(self) -> float:
        times = [x.time for x in self.rounds()]
        return statistics.median(b - a for a, b in itertools.pairwise(times))

    def disagreements(self) -> int:
        """Rounds after which two replicas had different anchors."""
        anchors = collections.defaultdict(set)
        for event in self.events[:]:
            anchors[event.round].add(event.anchor)
        return sum(len(found) > 1 for round, found in anchors.items() if round)

    def close(self) -> None:
        for process, reader in zip(self.processes, self._readers, strict=True):
            with process:
                process.kill()
                reader.join()


@contextlib.contextmanager
def fleet_of(job: Job, prefix: Sequence[str] = ()) -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory() as folder:
        job = job._replace(address=job.address or folder)
        with contextlib.closing(Fleet(job, prefix)) as fleet:
            yield fleet
