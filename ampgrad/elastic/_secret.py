"""A run's secret: its file, and the keys that come from it for the transport and the store."""

import base64
import os
import secrets
import stat
from pathlib import Path

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ampgrad.elastic import _files

HOW_TO_MAKE = "Make one with `python -m ampgrad.elastic FILE`, and copy that file to each machine."
_BYTES = 32
_LONGEST_FILE = 1024


class Secret:
    def __init__(self, value: bytes) -> None:
        def derive(purpose: bytes) -> bytes:
            return HKDF(hashes.SHA256(), _BYTES, salt=None, info=purpose).derive(value)

        self.transport_key = derive(b"ampgrad transport")
        self.store_cipher = Fernet(base64.urlsafe_b64encode(derive(b"ampgrad store")))


def make(path: Path) -> None:
    """Writes a new secret, unless the file exists."""
    _files.create_once(path, f"{secrets.token_hex(_BYTES)}\n".encode())


def read_or_make(folder: Path) -> Secret:
    """Returns the secret in a private folder. The first replica that comes makes it."""
    _files.make_private_folder(folder)
    make(folder / "secret")
    return read(folder / "secret", str(folder / "secret"))


def read(path: str | os.PathLike[str], name: str = "The file that `secret` names") -> Secret:
    """Reads a secret. An error does not show `path`, which may be the secret's text by mistake."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            mode, value = os.fstat(file.fileno()).st_mode, bytes.fromhex(file.read(_LONGEST_FILE))
    except OSError as error:
        raise type(error)(
            f"{name} cannot be read: {error.strerror}. Pass a secret's path. {HOW_TO_MAKE}"
        ) from None
    except ValueError:
        mode, value = 0, b""
    if len(value) != _BYTES:
        raise ValueError(
            f"{name} does not hold a secret, which is {2 * _BYTES} hexadecimal digits in UTF-8. "
            f"{HOW_TO_MAKE}"
        )
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        raise PermissionError(f"{name} is open to other users. Run `chmod 600` on it.")
    return Secret(value)
