"""What a window's rewrites did and left alone, for `plan_window` to print."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class Notes:
    """What happened to one window: `lines` to print, and the facts that `plan_window` acts on."""

    count: int = 1  # Of micro-batches.
    rows: int = 1  # The most micro-batches that the batch can be cut into.
    lines: list[str] = dataclasses.field(default_factory=list)
    has_chunks: bool = False
    has_whole_logits: bool = False  # Whether some could not be cut into chunks.


_LISTENER: contextvars.ContextVar[list[Notes] | None] = contextvars.ContextVar(
    "notes", default=None
)


@contextlib.contextmanager
def collect() -> Iterator[list[Notes]]:
    """Gathers the notes of each window that is traced within."""
    windows: list[Notes] = []
    token = _LISTENER.set(windows)
    try:
        yield windows
    finally:
        _LISTENER.reset(token)


def publish(notes: Notes) -> None:
    """Hands `notes` to the innermost `collect`, if there is one."""
    if (windows := _LISTENER.get()) is not None:
        windows.append(notes)


class CannotRewrite(Exception):
    """A rewrite does not apply to this program. The message is the reason, as a clause."""
