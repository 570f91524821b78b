"""Folders that only their user can open, and files that are written whole or not at all."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """Makes the folder, or closes one that exists to other users."""
    for path in folder.parent, folder:  # Whoever can write in its parent could rename it.
        path.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(
            f"{folder} is a link or another user's, so it would not be private. Pass a new folder, "
            "and start all its replicas as one user."
        )
    folder.chmod(stat.S_IRWXU)


def create_once(path: Path, data: bytes) -> None:
    """Writes a private file, unless it exists. A link is made at once, and replaces nothing."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.") as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
