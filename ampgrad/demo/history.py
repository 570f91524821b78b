"""The numbers of every step, in `metrics.csv`, and their plot beside it."""

import contextlib
import csv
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
    """A log that cannot be written is no reason to stop training, so that only calls `warn`."""

    def __init__(self, folder: Path | None, completed: int, warn: Callable[[str], None]) -> None:
        """It keeps nothing without a `folder`, and writes nothing before it gets a step."""
        self._folder, self._warn = folder, warn
        self._steps: list[Numbers] = []
        self._is_written = False
        if not folder:
            return
        try:
            with self._guarded(), contextlib.suppress(FileNotFoundError):
                self._steps = [x for x in read_log(folder / LOG) if x.step <= completed]
        except (ValueError, TypeError, csv.Error):
            self._folder = None
            warn(
                f"{folder / LOG} is no longer as the demo wrote it, so it is left alone and this "
                "run is not logged. Move it out of the folder to start a new log."
            )

    def extend(self, steps: Sequence[Numbers]) -> None:
        if not self._folder:
            return
        self._steps += steps
        log = self._folder / LOG
        with self._guarded():
            if self._is_written:
                with log.open("a", encoding="utf-8") as file:
                    file.writelines(map(_line, steps))
            else:  # A killed run has logged steps past its checkpoint, which now run again.
                self._folder.mkdir(parents=True, exist_ok=True)
                draft = log.with_suffix(".draft")
                draft.write_text(_HEADER + "".join(map(_line, self._steps)), "utf-8")
                draft.replace(log)
                self._is_written = True

    def draw(self, title: str) -> Path | None:
        """Returns the plot's path, if there is one."""
        if self._folder and self._steps:
            with self._guarded():
                plot.figure(self._steps, title).savefig(self._folder / PLOT)
                return self._folder / PLOT
        return None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(f"Cannot keep the log and the plot in {self._folder}: {error.strerror}.")
            self._folder = None


def read_log(path: Path) -> Iterator[Numbers]:
    """Leaves out a last line that a kill cut short. Raises if the columns are not the demo's."""
    lines = path.read_text("utf-8-sig").split("\n")[:-1]
    header, *rows = filter(any, csv.reader(lines))
    if tuple(header) != Numbers._fields:
        raise ValueError(f"Unknown columns: {header}")
    for step, *cells in rows:
        numbers: list = [float(cell) if cell else None for cell in cells]
        yield Numbers(int(step), *numbers)


def _line(numbers: Numbers) -> str:
    """Ten digits hold any counter, any loss scale and any fp32 number."""
    return ",".join("" if x is None else f"{x:.10g}" for x in numbers) + "\n"
