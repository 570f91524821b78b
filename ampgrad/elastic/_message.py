"""The bytes that travel: a header, and arrays end to end.

They hold no shapes or types. The receiver knows those, and the header proves that they are equal.
"""

import bisect
import itertools
import struct
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from ampgrad._base.trees import Tree

# Raise this with any change to a message, or to what replicas write in their store.
PROTOCOL = 3

NO_SENDER = 2**64 - 1  # That of a snapshot.
_HEADER, _CRC = struct.Struct("<4Qq3f2B10x"), struct.Struct("<I")
# Arrays up to this size are joined, since each part takes time to send. A larger one is not copied,
# and XLA's CPU backend reads it in place too, if it has the wider alignment.
_LARGEST_COPIED, _ALIGNMENT, _WIDER_ALIGNMENT = 2**16, 16, 64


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
    parts: list[memoryview]  # All its bytes. A part may be a view of an array, and splits none.

    def unpack(self, like: Tree) -> Tree:
        shapes, structure = jax.tree.flatten(like)
        starts = list(itertools.accumulate(map(len, self.parts[:-1]), initial=0))
        arrays = []
        for shape, (offset, _) in zip(shapes, _lay_out(shapes)[1:], strict=True):
            at = bisect.bisect_right(starts, offset) - 1
            flat = np.frombuffer(self.parts[at], shape.dtype, shape.size, offset - starts[at])
            arrays.append(flat.reshape(shape.shape))
        return structure.unflatten(arrays)

    def to_bytes(self) -> bytes:
        """Adds a CRC, for a user's transport, which may not notice damage as ours does."""
        crc = 0
        for part in self.parts:
            crc = zlib.crc32(part, crc)
        return b"".join([*self.parts, _CRC.pack(crc)])


def pack(header: Header, tree: Tree) -> Message:
    """On a CPU, the parts are views of JAX's buffers. A step does not overwrite one in view."""
    arrays = jax.tree.leaves(jax.device_get(tree))
    pieces: list[Any] = [_HEADER.pack(*header)]
    gaps = (start - end for (_, end), (start, _) in itertools.pairwise(_lay_out(arrays)))
    for gap, array in zip(gaps, arrays, strict=True):
        pieces += [bytes(gap), np.ravel(array).view(np.uint8)]
    parts = []
    for is_large, run in itertools.groupby(pieces, lambda x: len(x) > _LARGEST_COPIED):
        alike = list(run)
        parts += alike if is_large else [b"".join(alike)]
    return Message(header, [memoryview(part) for part in parts if len(part)])


def allocate(size: int) -> memoryview:
    """Returns room for a message that is about to arrive."""
    room = np.empty(size + _WIDER_ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _WIDER_ALIGNMENT :][:size].data


def read(data: memoryview) -> Message:
    return Message(Header(*_HEADER.unpack_from(data)), [data])


def from_bytes(data: Any) -> Message | None:
    """Undoes `to_bytes`. Returns `None` if `data` was cut short or damaged."""
    view = memoryview(data).cast("B")
    body, crc = view[: -_CRC.size], view[-_CRC.size :]
    is_whole = len(body) >= _HEADER.size and _CRC.unpack(crc) == (zlib.crc32(body),)
    return read(body) if is_whole else None


def count_bytes(like: Tree) -> int:
    return _lay_out(jax.tree.leaves(like))[-1][1]


def _lay_out(shapes: list[Any]) -> list[tuple[int, int]]:
    """Returns where the header and each array start and end."""
    spans = [(0, _HEADER.size)]
    for shape in shapes:
        size, end = shape.size * shape.dtype.itemsize, spans[-1][1]
        start = end + -end % (_WIDER_ALIGNMENT if size > _LARGEST_COPIED else _ALIGNMENT)
        spans.append((start, start + size))
    return spans
