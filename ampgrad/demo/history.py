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


def name_new_folder() -> Path:
    """Returns a folder for a run without --checkpoint, unique by its time and its process."""
    return Path("build", "demo", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


class History:
    """Keeps the numbers of a run's steps, and writes them to the log in its folder.

    A log that cannot be written is no reason to stop training. It is tried again later.
    """

    def __init__(self, folder: Path | None, completed: int, warn: Callable[[str], None]) -> None:
        """Reads the first `completed` steps from the log. Without a `folder` it keeps nothing."""
        self._folder, self._name, self._warn = folder, LOG, warn
        self._stamp: tuple[int, int] | None = None  # Of the log, if this run left it complete.
        self._has_warned = False
        self._steps = self._read(folder, completed) if folder else []

    def extend(self, steps: Sequence[Numbers]) -> None:
        """Adds `steps` to the log, which is written anew unless it is as this run left it."""
        if not (folder := self._folder):
            return
        self._steps += steps
        log, stamp, self._stamp = folder / self._name, self._stamp, None
        with self._warn_on_failure():
            if log.exists() and _read_stamp(log) == stamp:
                with log.open("a", encoding="utf-8") as file:
                    file.writelines(map(_format_line, steps))
            else:  # It has steps past the checkpoint, or lacks some, or has been saved since.
                self._read(folder, steps[0].step - 1)
                log, draft = folder / self._name, folder / "metrics.draft"
                folder.mkdir(parents=True, exist_ok=True)
                draft.write_text(_HEADER + "".join(map(_format_line, self._steps)), "utf-8")
                draft.replace(log)
            self._stamp = _read_stamp(log)

    def draw(self, title: str) -> Path | None:
        """Saves the plot of all steps and returns its path, or `None` if none was made."""
        if not (self._folder and self._steps):
            return None
        if not importlib.util.find_spec("matplotlib"):
            self._warn("Skipped the plot, which needs Matplotlib: pip install 'ampgrad[plot]'.")
            return None
        with self._warn_on_failure():
            plot.draw_figure(self._steps, title).savefig(self._folder / PLOT)
            return self._folder / PLOT
        return None

    def _read(self, folder: Path, completed: int) -> list[Numbers]:
        """Returns the first `completed` steps of the log.

        A log that holds anything but the demo's numbers is never written over. The run moves on to
        the next numbered name.
        """
        for number in itertools.count(2):
            log = folder / self._name
            try:
                return read_log(log, completed) if os.path.isfile(log) else []
            except (OSError, ValueError, csv.Error):
                self._name = f"metrics-{number}.csv"
                self._warn(f"{log} is not as the demo wrote it. The log goes on in {self._name}.")
        return []

    @contextlib.contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        """Turns the first `OSError` of a run into a warning, and ignores later ones."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._warn(f"Cannot keep the log and the plot in {self._folder}: {error.strerror}.")
            self._has_warned = True


def read_log(path: Path, completed: int) -> list[Numbers]:
    """Returns the first `completed` steps of a log, or raises if it is not in the form written."""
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


def _read_stamp(path: Path) -> tuple[int, int]:
    """Returns a file's size and time of change, which show whether someone has saved it since."""
    return path.stat().st_size, path.stat().st_mtime_ns


def _format_line(numbers: Numbers) -> str:
    """Returns a step's line of the log. Ten digits hold any counter, loss scale or fp32 number."""
    return ",".join("" if x is None else f"{x:.10g}" for x in numbers) + "\n"
