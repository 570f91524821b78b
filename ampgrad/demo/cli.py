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

from ampgrad.demo import DemoError, cluster, display, elastic_fleet, elastic_replica
from ampgrad.demo.data import Corpus
from ampgrad.demo.flags import parse_flags
from ampgrad.demo.history import History, name_new_folder
from ampgrad.demo.model import LanguageModel
from ampgrad.demo.run_folder import RunFolder, open_run_folder
from ampgrad.demo.settings import Settings
from ampgrad.demo.text import make_printable, read_bundled_text, read_text
from ampgrad.demo.training import State, Trainer

_STEPS_PER_WAIT = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the demo with these flags, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not speak UTF-8.
        sys.stdout.reconfigure(errors="replace")
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what we report in one line.
    errors = display.make_console(stderr=True)
    try:
        flags = parse_flags(argv)
        if flags.elastic and not flags.join:
            argv = sys.argv[1:] if argv is None else argv
            elastic_fleet.supervise(flags, argv, display.make_console())
            return 0
        if not flags.join:
            cluster.join(always=flags.cluster)
        errors.quiet = jax.process_index() > 0
        _run(flags, display.make_console(), errors)
    except DemoError as error:
        errors.print(f"error: {make_printable(str(error))}")
        return 2
    except KeyboardInterrupt as interrupt:
        errors.print(str(interrupt) or "Interrupted.")
        return 130
    return 0


def _run(flags: argparse.Namespace, console: Console, errors: Console) -> None:
    """Builds the trainer, resumes it if there is a checkpoint, trains, and prints the result."""
    model = LanguageModel()
    settings = Settings(**{name: getattr(flags, name) for name in Settings._fields})
    with cluster.fail_together():
        corpus = Corpus(read_text(flags.text) if flags.text else read_bundled_text(), model.context)
        trainer = Trainer(settings, model, corpus, flags.replica if flags.join else 0)
    record = settings._asdict() | {"text": f"sha256:{corpus.digest[:16]}"}
    if flags.join:
        return elastic_replica.train(flags, trainer, record, console)
    path = flags.checkpoint
    cluster.require_same(
        record | {"steps": flags.steps, "save-every": flags.save_every, "checkpoint": bool(path)}
    )
    with open_run_folder(path, record) if path else contextlib.nullcontext() as folder:
        initial = trainer.init_state()
        state, completed = folder.restore(initial) if folder else (initial, 0)
        display.show_start(console, trainer, state, str(flags.text or "Python's reference"))
        if completed:
            console.print(f"Resumed at step {completed}")
        loss_before = trainer.measure_loss(initial)
        history = History(
            (path or name_new_folder()) if jax.process_index() == 0 else None,
            completed,
            warn=lambda message: errors.print(f"warning: {make_printable(message)}"),
        )
        try:
            if completed < flags.steps:
                state = _train(flags, console, trainer, folder, history, state, completed)
        finally:  # The plot of a run that failed shows how it did.
            plot = history.draw(display.format_title(trainer))
    display.show_result(console, trainer, state, loss_before, plot)


def _train(
    flags: argparse.Namespace,
    console: Console,
    trainer: Trainer,
    folder: RunFolder | None,
    history: History,
    state: State,
    completed: int,
) -> State:
    """Trains from step `completed` to the last, logging and saving, and returns the state."""
    with (
        _defer_interrupt() as stop,
        display.show_progress(console, completed, flags.steps) as show,
    ):
        pending = []
        for step in range(completed + 1, flags.steps + 1):
            state, report = trainer.step(state, step - 1)
            pending.append(report)
            saves = step == flags.steps or bool(folder and step % flags.save_every == 0)
            # Several processes must wait at the same steps, so they learn of a stop only there.
            stops_now = stop.is_set() and jax.process_count() == 1
            if not (saves or stops_now or step % _STEPS_PER_WAIT == 0):
                continue

            steps, pending = trainer.read(pending, step), []
            history.extend(steps)  # Before the save, so that the log never has a gap.
            for numbers in steps:
                show(numbers)
            trainer.check_health(state)
            # Read once: a stop must follow a save.
            stopping = cluster.holds_anywhere(stop.is_set())
            if folder and (stopping or saves):
                folder.save(state, step)
            if stopping:
                advice = "Run the same command to resume." if folder else "No checkpoint was saved."
                raise KeyboardInterrupt(f"Interrupted at step {step}. {advice}")
    return state


@contextlib.contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into an event, which it yields. The second interrupts at once.

    Steps that have started must end first, since their state is donated.
    """
    requested = threading.Event()

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, request)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, previous)
