"""Starts the replicas of `--elastic`, shows them, and starts again any that is killed."""

import argparse
import contextlib
import os
import selectors
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ampgrad.demo import DemoError
from ampgrad.demo.run_folder import RECORD

_STEP_LINES_PER_LOG = 10
_SECONDS_TO_FINISH = 30  # Once one has. A replica that came back too late never does.
# On one accelerator, the first process would take all the memory.
_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}
_LINE_BY_LINE = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


class _Replica:
    def __init__(
        self, number: int, command: list[str], cache: str, selector: selectors.BaseSelector
    ) -> None:
        self.number, self._command, self._selector = number, command, selector
        # So that one which starts again has nothing to compile.
        self._cache = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self.deaths, self.line, self.lines, self._rest = 0, "starting", 0, b""
        self._start()

    def _start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            env=self._cache | os.environ | _ON_THE_CPU | _LINE_BY_LINE,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that Ctrl-C reaches only this program.
        )
        self._output = self._selector.register(self.process.stdout or 0, selectors.EVENT_READ, self)

    def read(self) -> list[str]:
        """What it has printed, or else how it ended."""
        if data := os.read(self._output.fd, 2**16):
            *lines, self._rest = (self._rest + data).split(b"\n")
            return [line.decode(errors="replace") for line in lines if line]
        self._selector.unregister(self._output.fd)
        self.process.communicate()
        if self.process.returncode > 0:
            raise DemoError(f"Replica {self.number}: {self.line.removeprefix('error: ')}")
        if self.process.returncode == 0:
            return []
        self.deaths, self._rest = self.deaths + 1, b""
        self._start()
        return [f"was killed, and starts again as process {self.process.pid}"]

    def end(self) -> None:
        with self.process:
            self.process.kill()


def supervise(flags: argparse.Namespace, argv: Sequence[str], console: Console) -> None:
    if sys.platform == "win32":
        raise DemoError("--elastic needs Linux or macOS. On Windows, use WSL.")
    if flags.checkpoint and (flags.checkpoint / RECORD).exists():
        raise DemoError(f"{flags.checkpoint} holds a run without --elastic. Pass a new folder.")
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(tempfile.TemporaryDirectory(prefix="ampgrad-"))
        selector = stack.enter_context(selectors.SelectSelector())  # It takes any kind of input.
        replicas = []
        for number in range(flags.replicas):
            own = ["--join", address, "--replica", str(number)]
            if flags.checkpoint:
                own += ["--checkpoint", str(flags.checkpoint / f"replica-{number}")]
            command = [sys.executable, "-m", "ampgrad.demo", *argv, *own]
            replicas.append(_Replica(number, command, f"{address}/compiled", selector))
            stack.callback(replicas[-1].end)
        stack.enter_context(_single_keys(selector))
        processes = ", ".join(str(x.process.pid) for x in replicas)
        console.print(
            f"Replicas 0 to {flags.replicas - 1} are the processes {processes}. Press one's number "
            "to kill it, and watch it rejoin."
        )
        live = Live(console=console, get_renderable=lambda: _table(replicas))
        with live if console.is_interactive else contextlib.nullcontext():
            every = max(flags.steps * flags.fragments // flags.period // _STEP_LINES_PER_LOG, 1)
            _watch(replicas, selector, console, every)


def _watch(
    replicas: list[_Replica], selector: selectors.BaseSelector, console: Console, every: int
) -> None:
    last_chance = float("inf")
    while any(x.process.returncode is None for x in replicas) and time.monotonic() < last_chance:
        for key, _ in selector.select(0.5):
            if (replica := key.data) is None:
                _press(key.fd, replicas, selector)
                continue
            for line in replica.read():
                is_step = line.startswith("step ")
                is_routine = is_step and replica.line.startswith("step ") and replica.lines % every
                replica.line, replica.lines = line, replica.lines + is_step
                if not (is_routine or (is_step and console.is_interactive)):
                    console.print(f"{replica.number}: {line}")
            if replica.process.returncode == 0:
                last_chance = min(last_chance, time.monotonic() + _SECONDS_TO_FINISH)


def _press(keyboard: int, replicas: list[_Replica], selector: selectors.BaseSelector) -> None:
    if not (keys := os.read(keyboard, 64)):
        selector.unregister(keyboard)
    for replica in replicas:
        if str(replica.number).encode() in keys:
            replica.process.kill()


def _table(replicas: list[_Replica]) -> Table:
    table = Table("Replica", "Kills", "Now", box=None)
    for x in replicas:
        style = "green" if x.line.startswith(("step ", "Held-out")) else "yellow"
        table.add_row(str(x.number), str(x.deaths), Text(x.line, style))
    return table


@contextlib.contextmanager
def _single_keys(selector: selectors.BaseSelector) -> Iterator[None]:
    """A job in the background must leave the terminal alone, or it is stopped."""
    import termios
    import tty

    is_in_background = os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp()
    if not is_in_background:
        selector.register(0, selectors.EVENT_READ)
    if is_in_background or not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
