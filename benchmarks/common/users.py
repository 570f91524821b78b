"""Runs a process as users do: not as root, and with 64 KB of locked memory."""

import os
from pathlib import Path

_NOBODY = 65534
_IS_ROOT = os.geteuid() == 0
# The process may still read every file, since the interpreter may be in root's home.
_LEAVE_ROOT = (
    f"setpriv --reuid={_NOBODY} --regid={_NOBODY} --clear-groups "
    "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
)

# The command that runs another so.
AS_A_USER = ["sh", "-c", f'ulimit -l 64 && exec {_LEAVE_ROOT * _IS_ROOT} "$@"', "sh"]


def give_folder(folder: str | Path) -> str:
    """Lets that user write in the folder, and makes it if need be."""
    os.makedirs(folder, exist_ok=True)
    if _IS_ROOT:
        os.chown(folder, _NOBODY, _NOBODY)
    return str(folder)
