"""The numbers of every step, in `metrics.csv`, and their plot beside it."""

import contextlib
import csv
import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ampgrad.demo import plot
from ampgrad.demo.training import Numbers

LOG, PLOT = "metrics.csv", "plot.png"
_HEADER = ",".join(Numbers._fields) + "\n"


def new_folder() -> Path:
    """For a run without --checkpoint. Runs that start in the same second get one each."""
    return Path("build", "demo", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


class History:
    """A log that cannot be written is no reason to stop training. It is tried again later."""

    def __init__(self, folder: Path | None, completed: int, warn: Callable[[str], None]) -> None:
        """It keeps nothing without a `folder`, and writes nothing before it gets a step."""
        self._folder, self._name, self._warn = folder, LOG, warn
        self._stamp: tuple[int, int] | None = None  # Of the log, if this run left it complete.
        self._has_warned = False
        self._steps = self._read(folder, completed) if folder else []

    def extend(self, steps: Sequence[Numbers]) -> None:
        if not (folder := self._folder):
            return
        self._steps += steps
        log, stamp, self._stamp = folder / self._name, self._stamp, None
        with self._guarded():
            if log.exists() and _stamp(log) == stamp:
                with log.open("a", encoding="utf-8") as file:
                    file.writelines(map(_line, steps))
            else:  # It has steps past the checkpoint, or lacks some, or has been saved since.
                self._read(folder, steps[0].step - 1)
                log, draft = folder / self._name, folder / "metrics.draft"
                folder.mkdir(parents=True, exist_ok=True)
                draft.write_text(_HEADER + "".join(map(_line, self._steps)), "utf-8")
                draft.replace(log)
            self._stamp = _stamp(log)

    def draw(self, title: str) -> Path | None:
        """Saves the plot of all steps and returns its path, or `None` if none was made."""
        if not (self._folder and self._steps):
            return None
        if not importlib.util.find_spec("matplotlib"):
            self._warn("Skipped the plot, which needs Matplotlib: pip install 'ampgrad[plot]'.")
            return None
        with self._guarded():
            plot.figure(self._steps, title).savefig(self._folder / PLOT)
            return self._folder / PLOT
        return None

    def _read(self, folder: Path, completed: int) -> list[Numbers]:
        """A log that holds anything but the demo's numbers is never written over."""
        for number in itertools.count(2):
            log = folder / self._name
            try:
                return read_log(log, completed) if os.path.isfile(log) else []
            except (OSError, ValueError, csv.Error):
                self._name = f"metrics-{number}.csv"
                self._warn(f"{log} is not as the demo wrote it. The log goes on in {self._name}.")
        return []

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._warn(f"Cannot keep the log and the plot in {self._folder}: {error.strerror}.")
            self._has_warned = True


def read_log(path: Path, completed: int) -> list[Numbers]:
    """The first `completed` steps. Raises if the columns or their numbers are not the demo's."""
    lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip(" ,;\t")]
    if not lines:
        return []
    dialect = csv.Sniffer().sniff(lines[0], ",;\t")
    header, *rows = ([cell.strip() for cell in row] for row in csv.reader(lines, dialect))
    if sorted(header) != sorted(Numbers._fields):
        raise ValueError(f"Unknown columns: {header}")
    if rows and len(rows[-1]) < len(header):  # A kill cut it short, so no checkpoint holds it.
        rows.pop()
    steps = []
    for row in rows:
        cells = dict(zip(header, row, strict=True))
        if (step := int(cells.pop("step"))) <= completed:
            numbers: dict = {name: float(cell) if cell else None for name, cell in cells.items()}
            steps.append(Numbers(step, **numbers))
    return sorted(steps, key=lambda numbers: numbers.step)


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _line(numbers: Numbers) -> str:
    """Ten digits hold any counter, any loss scale and any fp32 number."""
    return ",".join("" if x is None else f"{x:.10g}" for x in numbers) + "\n"
