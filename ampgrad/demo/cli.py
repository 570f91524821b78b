"""Runs the demo from start to end, and turns every failure that a user can cause into one line."""

import argparse
import contextlib
import io
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

import jax
from rich.console import Console

import ampgrad
from ampgrad.demo import DemoError, cluster, display
from ampgrad.demo.data import Corpus
from ampgrad.demo.flags import parse_flags
from ampgrad.demo.model import LanguageModel
from ampgrad.demo.run_folder import RunFolder, open_run_folder
from ampgrad.demo.settings import Settings
from ampgrad.demo.text import bundled_text, printable, read_text
from ampgrad.demo.training import State, Trainer

_STEPS_PER_HEALTH_CHECK = 25


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not speak UTF-8.
        sys.stdout.reconfigure(errors="replace")
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what we report in one line.
    errors = display.plain_console(stderr=True)
    try:
        flags = parse_flags(argv)
        cluster.join(always=flags.cluster)
        errors.quiet = jax.process_index() > 0
        _run(flags, display.plain_console())
    except DemoError as error:
        errors.print(f"error: {printable(str(error))}")
        return 2
    except KeyboardInterrupt as interrupt:
        errors.print(str(interrupt) or "Interrupted.")
        return 130
    return 0


def _run(flags: argparse.Namespace, console: Console) -> None:
    model = LanguageModel()
    settings = Settings(**{name: getattr(flags, name) for name in Settings._fields})
    with cluster.failing_together():
        corpus = Corpus(read_text(flags.text) if flags.text else bundled_text(), model.context)
        trainer = Trainer(settings, model, corpus)
    record = settings._asdict() | {"text": f"sha256:{corpus.digest[:16]}"}
    path = flags.checkpoint
    cluster.require_same(
        record | {"steps": flags.steps, "save-every": flags.save_every, "checkpoint": bool(path)}
    )
    with open_run_folder(path, record) if path else contextlib.nullcontext() as folder:
        initial = trainer.initial_state()
        state, completed = folder.restore(initial) if folder else (initial, 0)
        display.show_start(console, trainer, state, str(flags.text or "Python's reference"))
        if completed:
            console.print(f"Resumed at step {completed}")
        loss_before = trainer.held_out_loss(initial)
        if completed < flags.steps:
            state = _train(flags, console, trainer, folder, state, completed)
    display.show_result(console, trainer, state, loss_before)


def _train(
    flags: argparse.Namespace,
    console: Console,
    trainer: Trainer,
    folder: RunFolder | None,
    state: State,
    completed: int,
) -> State:
    with (
        _deferred_interrupt() as stop,
        display.progress_bar(console, completed, flags.steps) as show,
    ):
        for step in range(completed + 1, flags.steps + 1):
            state, status = trainer.step(state, step - 1)
            show(step, status)
            if step % _STEPS_PER_HEALTH_CHECK == 0:
                _check_health(state)
            stopping = cluster.anywhere(stop.is_set())  # Read once: a stop must follow a save.
            if folder and (stopping or step == flags.steps or step % flags.save_every == 0):
                folder.save(state, step)
            if stopping:
                advice = "Run the same command to resume." if folder else "Nothing was saved."
                raise KeyboardInterrupt(f"Interrupted at step {step}. {advice}")
    return state


def _check_health(state: State) -> None:
    try:
        ampgrad.check_health(state["opt_state"])
    except RuntimeError as error:
        raise DemoError(str(error)) from None


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C lets the step finish, since its old state is donated. The second stops."""
    requested = threading.Event()

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, request)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, previous)
