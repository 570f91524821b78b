"""A store for the replicas of one machine. The kernel tells who is alive, by their file locks."""

import contextlib
import fcntl
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO

_LOCKS: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _close_locks() -> None:
    """Closes the locks in a forked worker, such as a data loader's.

    It would otherwise keep a dead replica's lock.
    """
    for lock in _LOCKS:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


class FolderStore:
    def __init__(self, folder: Path, name: str) -> None:
        self._keys, self._members = folder / "keys", folder / "members"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._keys.mkdir(exist_ok=True)
        self._members.mkdir(exist_ok=True)
        self._record = self._members / f"{name}.json"
        self._lock = self._record.with_suffix(".lock").open("x")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        _LOCKS.add(self._lock)

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._keys / key).read_bytes()
        return None

    def create(self, key: str, value: bytes) -> None:
        """Writes a key unless it exists. A link is made whole or not at all, and replaces none."""
        with tempfile.NamedTemporaryFile(dir=self._keys, prefix=".", buffering=0) as draft:
            draft.write(value)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, self._keys / key)

    def publish(self, record: bytes) -> None:
        draft = self._record.with_suffix(".draft")
        draft.write_bytes(record)
        draft.replace(self._record)

    def list_records(self) -> list[bytes]:
        found = []
        for name in os.listdir(self._members):
            if name.endswith(".json"):
                path = self._members / name
                with contextlib.suppress(FileNotFoundError):
                    if _is_locked(path.with_suffix(".lock")):
                        found.append(path.read_bytes())
                    else:
                        _remove(path)
        return found

    def close(self) -> None:
        _remove(self._record)
        self._lock.close()


def _is_locked(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _remove(record: Path) -> None:
    for suffix in ".json", ".lock", ".draft":
        record.with_suffix(suffix).unlink(missing_ok=True)
