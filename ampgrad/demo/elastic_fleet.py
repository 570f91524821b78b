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
from ampgrad.demo.launcher import Launcher
from ampgrad.demo.run_folder import RECORD

_STEP_LINES_PER_LOG = 10
_SECONDS_TO_FINISH = 30  # Once one has. A replica that came back too late never does.


class _Replica:
    def __init__(
        self,
        number: int,
        arguments: list[str],
        launcher: Launcher,
        selector: selectors.BaseSelector,
    ) -> None:
        self.number, self._arguments = number, arguments
        self._launcher, self._selector = launcher, selector
        self.deaths, self.line, self.lines, self._rest = 0, "starting", 0, b""
        self._start()

    def _start(self) -> None:
        self.process = self._launcher.start(self._arguments)
        self._output = self._selector.register(self.process.stdout or 0, selectors.EVENT_READ, self)

    def read(self) -> list[str]:
        """Reads the lines that it has printed. If it was killed, starts it again and says so."""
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


def supervise(flags: argparse.Namespace, argv: Sequence[str], console: Console) -> None:
    if sys.platform == "win32":
        raise DemoError("--elastic needs Linux or macOS. On Windows, use WSL.")
    if flags.checkpoint and (flags.checkpoint / RECORD).exists():
        raise DemoError(f"{flags.checkpoint} holds a run without --elastic. Pass a new folder.")
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(tempfile.TemporaryDirectory(prefix="ampgrad-"))
        selector = stack.enter_context(selectors.SelectSelector())  # It takes any kind of input.
        launcher = Launcher(
            f"{address}/compiled",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that Ctrl-C reaches only this program.
        )
        stack.enter_context(launcher)
        replicas = []
        for number in range(flags.replicas):
            own = ["--join", address, "--replica", str(number)]
            if flags.checkpoint:
                own += ["--checkpoint", str(flags.checkpoint / f"replica-{number}")]
            arguments = ["-m", "ampgrad.demo", *argv, *own]
            replicas.append(_Replica(number, arguments, launcher, selector))
        stack.enter_context(_read_single_keys(selector))
        processes = ", ".join(str(x.process.pid) for x in replicas)
        console.print(
            f"Replicas 0 to {flags.replicas - 1} are the processes {processes}. Press one's number "
            "to kill it, and watch it rejoin."
        )
        live = Live(console=console, get_renderable=lambda: _draw_table(replicas))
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


def _draw_table(replicas: list[_Replica]) -> Table:
    table = Table("Replica", "Kills", "Now", box=None)
    for x in replicas:
        style = "green" if x.line.startswith(("step ", "Held-out")) else "yellow"
        table.add_row(str(x.number), str(x.deaths), Text(x.line, style))
    return table


@contextlib.contextmanager
def _read_single_keys(selector: selectors.BaseSelector) -> Iterator[None]:
    """Passes keys to `selector` as they are pressed. A background job would be stopped for it."""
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
