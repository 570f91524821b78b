"""One replica of a run that others may join and leave. It prints a line for each round."""

import argparse
import contextlib
import logging
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from rich.console import Console

import ampgrad
from ampgrad.demo import DemoError
from ampgrad.demo.run_folder import RunFolder, open_run_folder
from ampgrad.demo.settings import AXIS
from ampgrad.demo.training import Report, State, Trainer

_GRACE, _LONGEST_WAIT = 10, 600  # In seconds.


def train(
    flags: argparse.Namespace, trainer: Trainer, record: dict[str, Any], console: Console
) -> None:
    """Joins the run at --join, trains until the last step, and prints the held-out loss."""
    with contextlib.ExitStack() as stack, _explain_errors(), _show_log(console):
        path = flags.checkpoint
        folder = stack.enter_context(open_run_folder(path, record)) if path else None
        run = stack.enter_context(
            ampgrad.elastic.join(
                flags.join,
                trainer.tx,
                trainer.init_params(),
                min_replicas=flags.min_replicas,
                grace=_GRACE,
                replica=flags.replica,
                listen=flags.listen,
                secret=flags.secret,
                timeout=_LONGEST_WAIT,
            )
        )
        initial = ampgrad.replicate(_pack_state(*run.initial()), trainer.mesh, AXIS)
        loss_before = trainer.measure_loss(initial)
        state, saved = folder.restore(initial) if folder else (initial, 0)
        if saved:
            state = _pack_state(*run.start((state["params"], state["opt_state"])))
        else:
            state = ampgrad.replicate(_pack_state(*run.start()), trainer.mesh, AXIS)
        while run.steps < flags.steps:
            state, report = trainer.step(state, run.steps)
            rounds = run.rounds
            state = _pack_state(*run.exchange(state["params"], state["opt_state"]))
            if run.rounds != rounds:
                console.print(_format_status(run, state, report, flags.steps))
                trainer.check_health(state)
            if run.steps >= saved + flags.save_every and run.steps < flags.steps:
                saved = _save(folder, state, run.steps, saved)
        state = _pack_state(*run.finish(state["params"], state["opt_state"]))
        _save(folder, state, run.steps, saved)
    console.print(
        f"Held-out loss: {loss_before:.3f} before, {trainer.measure_loss(state):.3f} after  "
        f"anchor {_hash_anchor(state)}"
    )


def _pack_state(params: Any, opt_state: Any) -> State:
    return {"params": params, "opt_state": opt_state}


def _save(folder: RunFolder | None, state: State, step: int, saved: int) -> int:
    """Saves `state` if there is a folder and `step` is past the last `saved`. Returns `step`."""
    if folder and step > saved:
        folder.save(state, step)
    return step


def _format_status(run: "ampgrad.elastic.Run", state: State, report: Report, total: int) -> str:
    return (
        f"step {run.steps}/{total}  loss {np.mean(jax.device_get(report['value'])):.3f}  round "
        f"{run.rounds} of {','.join(map(str, run.members))}  anchor {_hash_anchor(state)}"
    )


def _hash_anchor(state: State) -> str:
    """Returns a checksum of the anchor, by which a reader sees that the replicas agree."""
    anchors = jax.tree.leaves(_anchors(state["opt_state"], state["params"]))
    return f"{zlib.crc32(b''.join(np.asarray(x)[0].tobytes() for x in anchors)):08x}"


_anchors = jax.jit(ampgrad.anchor_params)


@contextlib.contextmanager
def _show_log(console: Console) -> Iterator[None]:
    """Prints the elastic run's log on `console` within the block."""
    log, handler = logging.getLogger("ampgrad.elastic"), logging.StreamHandler(console.file)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False  # Orbax gives the root logger a handler.
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


@contextlib.contextmanager
def _explain_errors() -> Iterator[None]:
    """Turns the errors of an elastic run into a `DemoError` of one line."""
    try:
        yield
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        raise DemoError(str(error).partition("\n")[0]) from None
