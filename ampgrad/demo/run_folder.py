"""A run's folder: `run.json` with its settings, its history, and a checkpoint per saved step."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

import ampgrad
from ampgrad.demo import DemoError, cluster, history
from ampgrad.demo.settings import Settings

FORMAT = 2
RECORD = "run.json"
_DRAFT = "run.json.draft"
_ELSEWHERE = "Pass --checkpoint a new folder."


class RunFolder:
    """The checkpoints of an open run folder."""

    def __init__(self, path: Path, manager: ocp.CheckpointManager) -> None:
        self._path, self._manager = path, manager

    def restore(self, initial: Any) -> tuple[Any, int]:
        """Returns the last saved state, placed like `initial`, and its step; or `initial` and 0."""
        step = self._manager.latest_step()
        if step is None:
            return initial, 0
        try:
            return ampgrad.restore(self._path / str(step), initial, resize=True), step
        except Exception as error:  # Orbax reports damage with many types.
            raise DemoError(
                f"Checkpoint {self._path / str(step)} is damaged ({type(error).__name__}). Move it "
                "away to resume from the one before."
            ) from error

    def save(self, state: Any, step: int) -> None:
        """Saves `state` as this step's checkpoint.

        Orbax writes to a temporary folder and renames it, so a kill loses only this save.
        """
        try:
            self._manager.save(step, args=ocp.args.StandardSave(state))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise DemoError(
                f"Cannot save step {step} in {self._path} ({type(error).__name__}). Check its free "
                "space and permissions; earlier checkpoints are intact."
            ) from error


@contextlib.contextmanager
def open_run_folder(path: Path, settings: dict[str, Any]) -> Iterator[RunFolder]:
    """Creates or opens a run's folder, and locks it for the block.

    It raises, and writes nothing, unless the folder is new or holds a run with the same `settings`.
    """
    with contextlib.ExitStack() as stack:
        with cluster.fail_together(), _explain_errors(path):
            if jax.process_index() == 0:
                made = [folder for folder in (path, *path.parents) if not folder.exists()]
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_lock(path))
                if not (path / RECORD).exists():
                    _require_empty(path)  # First, or a user's own plot.png would be undone.
                    stack.enter_context(_undo_on_failure(path, made))
                    _write_record(path, settings)
        with cluster.fail_together(), _explain_errors(path):
            if not (path / RECORD).exists():
                raise DemoError(f"{path} is not shared. Pass a folder that all processes see.")
            _require_same(path, settings)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        with _explain_errors(path):
            manager = stack.enter_context(ocp.CheckpointManager(path.resolve(), options=options))
        yield RunFolder(path, manager)


@contextlib.contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `DemoError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise DemoError(f"Cannot use {path}: {error.strerror}. {_ELSEWHERE}") from None


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Locks the folder, or raises if another run holds it: that one's saves would be deleted.

    The lock ends with its process, and leaves no file behind.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DemoError(f"Another run is using {path}. {_ELSEWHERE}") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _undo_on_failure(path: Path, made: list[Path]) -> Iterator[None]:
    """Removes a new run's files, and the folders `made` for it, if it fails before its first save.

    A record with no checkpoint would only refuse the corrected flags.
    """
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            own = history.LOG, history.PLOT, _DRAFT, RECORD
            if {entry.name for entry in path.iterdir()} <= set(own):
                for name in own:
                    (path / name).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()
        raise


def _require_empty(path: Path) -> None:
    if any(entry.name != _DRAFT for entry in path.iterdir()):
        raise DemoError(f"{path} holds other files, and no {RECORD}. {_ELSEWHERE}")


def _write_record(path: Path, settings: dict[str, Any]) -> None:
    """Writes `run.json`, through a draft, so that a kill cannot leave half of it."""
    draft = path / _DRAFT
    draft.write_text(json.dumps({"format": FORMAT, "settings": settings}, indent=2) + "\n")
    draft.replace(path / RECORD)


def _require_same(path: Path, settings: dict[str, Any]) -> None:
    """Raises unless the folder's record has a known format and these `settings`."""
    try:
        record = json.loads((path / RECORD).read_bytes())
        version, saved = record["format"], Settings._field_defaults | dict(record["settings"])
    except (ValueError, KeyError, TypeError):
        raise DemoError(f"{path / RECORD} is damaged, or not the demo's. {_ELSEWHERE}") from None
    if version not in range(1, FORMAT + 1):
        raise DemoError(f"{path} has format {version}, not {FORMAT}. Upgrade ampgrad to open it.")
    differences = [
        f"{name} {saved.get(name)}, not {value}"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if differences:
        raise DemoError(
            f"{path} was made with other settings: {'; '.join(differences)}. Use the same ones, or "
            "pass --checkpoint a new folder."
        )
