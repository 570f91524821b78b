"""The bytes that travel: a header, arrays end to end, and a CRC of both.

They hold no shapes or types. The receiver knows those, and the header proves that they are equal.
"""

import struct
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from ampgrad._base.trees import Tree

# Raise this with any change to a message, or to what replicas write in their store.
PROTOCOL = 3

NO_SENDER = 2**64 - 1  # That of a snapshot.
_HEADER, _CRC = struct.Struct("<4Qq3f2B2x"), struct.Struct("<I")


class Header(NamedTuple):
    settings: int
    sender: int
    round: int
    anchor: int
    steps: int
    weight: float = 0
    factor: float = 0
    change: float = 0
    is_live: bool = False
    is_idle: bool = False  # Its sender has finished, and only keeps the others company.


class Message(NamedTuple):
    header: Header
    data: Any  # All its bytes.

    def unpack(self, like: Tree) -> Tree:
        shapes, structure = jax.tree.flatten(like)
        arrays, offset = [], _HEADER.size
        for shape in shapes:
            flat = np.frombuffer(self.data, shape.dtype, shape.size, offset)
            arrays.append(flat.reshape(shape.shape))
            offset += _pad(flat.nbytes)
        return structure.unflatten(arrays)


def pack(header: Header, tree: Tree) -> Message:
    parts: list[Any] = [_HEADER.pack(*header)]
    for array in jax.tree.leaves(jax.device_get(tree)):
        parts += [np.ravel(array).view(np.uint8), bytes(_pad(array.nbytes) - array.nbytes)]
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return Message(header, b"".join([*parts, _CRC.pack(crc)]))


def parse(data: Any) -> Message | None:
    """Returns the message in `data`, or `None` if it was cut short or damaged."""
    view = memoryview(data).cast("B")
    body, crc = view[: -_CRC.size], view[-_CRC.size :]
    if len(body) < _HEADER.size or _CRC.unpack(crc) != (zlib.crc32(body),):
        return None
    return Message(Header(*_HEADER.unpack_from(body)), data)


def count_bytes(like: Tree) -> int:
    sizes = (_pad(x.size * x.dtype.itemsize) for x in jax.tree.leaves(like))
    return _HEADER.size + sum(sizes) + _CRC.size


def _pad(size: int) -> int:
    """Rounds a size up, so that each array is aligned."""
    return size + -size % 16
