"""Starts replicas, signals them, and collects what they print."""

import collections
import contextlib
import itertools
import json
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ampgrad.demo.launcher import Launcher
from benchmarks.common import users
from benchmarks.elastic.replica import Job

_ROOT = Path(__file__).parents[2]
_CACHE = _ROOT / "build" / "compile-cache" / "elastic-user"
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
    def __init__(self, job: Job, prefix: Sequence[str], launcher: Launcher) -> None:
        self.job, self._prefix, self._launcher = job, prefix, launcher
        self.events: list[Event] = []
        self.processes: list[subprocess.Popen[str]] = []  # By number. None is used twice.

    def start(self, **changes: Any) -> int:
        """Starts a replica whose job differs by `changes`, and returns its number."""
        number = len(self.processes)
        job = json.dumps(self.job._replace(number=number, **changes))
        process = self._launcher.start(["-m", "benchmarks.elastic.replica", job], self._prefix)
        self.processes.append(process)

        def read() -> None:
            for line in process.stdout or ():
                self.events.append(Event(number, **json.loads(line)))

        (reader := threading.Thread(target=read)).start()
        # These run in reverse, so that the reader ends before the launcher closes its pipe.
        self._launcher.callback(reader.join)
        self._launcher.callback(process.kill)
        return number

    def signal(self, number: int, kind: signal.Signals) -> float:
        self.processes[number].send_signal(kind)
        return time.monotonic()

    def require_no_failure(self) -> None:
        for number, process in enumerate(self.processes):
            if process.poll() not in (None, 0, -signal.SIGKILL):
                raise RuntimeError(f"Replica {number} failed.")

    def require_progress(self) -> None:
        self.require_no_failure()
        if self.events and time.monotonic() > self.events[-1].time + _HANG_SECONDS:
            raise TimeoutError("The replicas hang.")

    def count_steps(self) -> int:
        """Returns the run's clock, as lately reported."""
        return max((x.steps for x in self.events[-16:]), default=0)

    def wait_for(self, matches: Callable[[Event], bool], after: float = 0) -> Event:
        """Waits for a matching event. Raises if a replica fails, or all are silent for minutes."""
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

    def wait_for_round(self, *numbers: int, after: float = 0) -> Event:
        return self.wait_for(lambda x: set(numbers) <= set(x.members), after)

    def list_rounds(self) -> list[Event]:
        """Lists the first report of each round, in order."""
        first = {x.round: x for x in reversed(self.events[:]) if x.kind == "round"}
        return [first[round] for round in sorted(first)]

    def count_rounds_before(self, moment: float) -> int:
        return max((x.round for x in self.list_rounds() if x.time <= moment), default=0)

    def measure_usual_round(self) -> float:
        times = [x.time for x in self.list_rounds()]
        return statistics.median(b - a for a, b in itertools.pairwise(times))

    def count_disagreements(self) -> int:
        """Counts the rounds after which two replicas had different anchors."""
        anchors = collections.defaultdict(set)
        for event in self.events[:]:
            anchors[event.round].add(event.anchor)
        return sum(len(found) > 1 for round, found in anchors.items() if round)


@contextlib.contextmanager
def open_fleet(job: Job, prefix: Sequence[str] = ()) -> Iterator[Fleet]:
    launcher = Launcher(users.give_folder(_CACHE), cwd=_ROOT, stdout=subprocess.PIPE)
    with tempfile.TemporaryDirectory() as folder, launcher:
        job = job._replace(address=job.address or users.give_folder(folder))
        yield Fleet(job, [*prefix, *users.AS_A_USER], launcher)
