"""A store for the replicas of one machine. The kernel tells who is alive, by their file locks."""

import contextlib
import fcntl
import os
import re
import weakref
from pathlib import Path
from typing import IO

from ampgrad.elastic import _files
from ampgrad.elastic._store import StoreLostError

_LEDGER = re.compile(r"ledger-(\d+)")
_LOCKS: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _close_locks() -> None:
    """Closes the locks in a forked worker, such as a data loader's.

    It would otherwise keep a dead replica's lock.
    """
    for lock in _LOCKS:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


class FolderStore:
    """Each version of the ledger is a file that can be created only once, and the highest holds.

    A lock around one file would not do, because a replica may be stopped while it has the lock.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._keys, self._members = folder / "keys", folder / "members"
        _files.make_private_folder(self._keys)
        _files.make_private_folder(self._members)
        self._version, self._ledger = 0, None
        self._lock_path = self._members / f"{name}.lock"
        # It gets its name once it is locked, or another replica would remove it as a dead one's.
        draft = self._lock_path.with_suffix(".draft")
        self._lock = draft.open("x")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        _LOCKS.add(self._lock)
        draft.rename(self._lock_path)

    def agree_on_settings(self, own: bytes) -> bytes:
        _files.create_once(self._keys / "settings", own)
        return (self._keys / "settings").read_bytes()

    def read_ledger(self) -> bytes | None:
        self._require_own_lock()
        # A stalled replica may create a version again that was removed. So what was read counts
        # only if it is still the highest afterwards.
        while (highest := self._find_highest_version()) != self._version:
            with contextlib.suppress(FileNotFoundError):
                self._ledger = (self._keys / f"ledger-{highest}").read_bytes() if highest else None
                self._version = highest
        return self._ledger

    def replace_ledger(self, value: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another has removed the draft as outdated.
            _files.create_once(self._keys / f"ledger-{self._version + 1}", value)
        # The version before stays, so that a listing made meanwhile finds one of the two.
        for name in os.listdir(self._keys):
            if (found := _LEDGER.match(name)) and int(found[1]) < self._version:
                (self._keys / name).unlink(missing_ok=True)

    def publish(self, record: bytes) -> None:
        draft = self._lock_path.with_suffix(".draft")
        draft.write_bytes(record)
        draft.replace(draft.with_suffix(".record"))

    def list_records(self) -> list[bytes]:
        self._require_own_lock()
        found, names = [], os.listdir(self._members)  # A glob would hide errors.
        for lock in (self._members / name for name in names if name.endswith(".lock")):
            with contextlib.suppress(FileNotFoundError):
                if _is_locked(lock):
                    found.append(lock.with_suffix(".record").read_bytes())
                else:
                    _remove(lock)
        self._require_own_lock()
        return found

    def close(self) -> None:
        with contextlib.closing(self._lock), contextlib.suppress(NotADirectoryError):
            _remove(self._lock_path)

    def _find_highest_version(self) -> int:
        try:
            names = os.listdir(self._keys)
        except FileNotFoundError:
            return 0
        return max((int(x[1]) for x in map(_LEDGER.fullmatch, names) if x), default=0)

    def _require_own_lock(self) -> None:
        """Raises if the lock is gone, since the others would no longer see this replica."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self._lock_path.stat(), os.fstat(self._lock.fileno())):
                return
        raise StoreLostError("deleted, moved or replaced")


def _is_locked(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _remove(lock: Path) -> None:
    for suffix in ".record", ".draft", ".lock":
        lock.with_suffix(suffix).unlink(missing_ok=True)
