"""Bytes from one process to another. This is the only use of JAX's experimental API.

Three things about it shape this file and the depot:

- A pull from a peer that has stopped never ends. So nothing here waits, and the caller polls.
- A server sends in one thread and receives in another, and a peer that stops in mid-message blocks
  either. So each pair of replicas has a server of its own at both ends.
- XLA ends the process if a peer dies in the middle of their handshake. So a replica connects only
  to an outlet that has just been opened for it, and keeps that connection.
"""

import datetime
from typing import Any

import jax
import numpy as np
from jax.experimental import transfer

_SMALLEST_CHUNK, _MOST_CHUNKS = 2**18, 64
_FRAME = 2**22  # A server buffers eight.
_FIX = "Pass an IPv4 address of this machine that the other replicas can reach, without a port."


class Link:
    def __init__(self, listen: str) -> None:
        if not isinstance(listen, str) or listen in ("", "0.0.0.0"):
            raise ValueError(f"listen={listen!r} names no one address. {_FIX}")
        try:
            self._device = jax.local_devices(backend="cpu")[0]
        except RuntimeError as error:
            raise RuntimeError(
                "Messages pass through JAX's CPU backend, which is off. Add it, as in "
                "JAX_PLATFORMS=cuda,cpu."
            ) from error
        self._listen, self.sharding = listen, jax.device_put(np.uint8(0), self._device).sharding
        self.start_server()  # A wrong address fails here, and not in the first round.

    def start_server(self) -> Any:
        address = f"{self._listen}:0"
        try:
            return transfer.start_transfer_server(
                self._device.client, address, [address], transfer_size=_FRAME
            )
        except jax.errors.JaxRuntimeError as error:
            raise OSError(f"Cannot listen on {self._listen!r}. {_FIX} {error}") from None

    def prepare(self, data: bytes) -> list[jax.Array]:
        """Cuts `data` into arrays, which serve any number of offers."""
        flat = np.frombuffer(data, np.uint8)
        return [jax.device_put(flat[part], self.sharding) for part in _cut_chunks(len(flat))]


class Outlet:
    """The holder's end of a channel."""

    def __init__(self, link: Link) -> None:
        self._server = link.start_server()
        self.address: str = self._server.address()

    def offer(self, ticket: int, chunks: list[jax.Array], seconds: float) -> None:
        """Offers the chunks for one pull. If none comes in time, their memory is freed."""
        end = datetime.datetime.now() + datetime.timedelta(seconds=seconds)
        self._server.await_pull(ticket, chunks, timeout=end)


class Pull:
    """One download. Its chunks tell a slow link from a dead one."""

    def __init__(self, chunks: list[Any]) -> None:
        self._chunks, self.chunks = chunks, len(chunks)

    def count_arrived(self) -> int:
        return sum(chunk.is_ready() for chunk in self._chunks)

    def read(self) -> bytes:
        """Returns the bytes that arrived, or none if the peer broke off."""
        try:
            return b"".join(np.asarray(chunk).data for chunk in self._chunks)
        except jax.errors.JaxRuntimeError:
            return b""


class Inlet:
    """The receiver's end."""

    def __init__(self, link: Link, address: str) -> None:
        self.address, self._sharding, self._server = address, link.sharding, link.start_server()
        self._connection = self._server.connect(address)

    def pull(self, ticket: int, size: int) -> Pull:
        shapes = [
            jax.ShapeDtypeStruct((part.stop - part.start,), np.uint8, sharding=self._sharding)
            for part in _cut_chunks(size)
        ]
        return Pull(self._connection.pull(ticket, shapes))


def _cut_chunks(size: int) -> list[slice]:
    step = max(_SMALLEST_CHUNK, -(-size // _MOST_CHUNKS))
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
