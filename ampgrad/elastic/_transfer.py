"""Bytes from one process to another, over ZeroMQ with CURVE encryption.

A replica asks a holder for an item, and gets its size and then its bytes, in chunks that tell a
slow link from a dead one. Both ends prove that they have the run's key before anything is sent.
Each socket has a thread, so no peer can hold up another.
"""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import zmq

# Its exit hook frees what is being sent. Loaded now, that runs after the hook which closes a run.
import zmq.utils.garbage
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from ampgrad.elastic import _message
from ampgrad.elastic._address import Host, format_endpoint
from ampgrad.elastic._message import Message
from ampgrad.elastic._secret import Secret

_SMALLEST_CHUNK, _LARGEST_CHUNK, _CHUNKS = 2**18, 2**20, 64
_CHUNKS_BUFFERED = 8
_LARGEST_REQUEST = 2**12  # Also enough for CURVE's handshake, and for what it adds to a chunk.
_ENCRYPTING_THREADS = 4
_POLL_MILLISECONDS = 10
# The kernel closes a connection to a machine that has been silent for this long.
_SILENT_SECONDS = 60

Answer = Future[Message | None]
Find = Callable[[bytes], Answer]  # Takes a request.


class Link:
    """This replica's port, and the source of its connections to others."""

    def __init__(self, listen: Host, secret: Secret) -> None:
        self._context = zmq.Context(_ENCRYPTING_THREADS)
        self._private_key = z85.encode(secret.transport_key)
        self._public_key = zmq.curve_public(self._private_key)
        self._threads: list[threading.Thread] = []
        self._doorman = ThreadAuthenticator(self._context)
        self._doorman.configure_curve_callback(credentials_provider=_OnlyKey(self._public_key))
        self._doorman.start()
        # A queued chunk is a view of its message, so the queue needs no limit, and drops nothing.
        self._port = self._open(zmq.ROUTER, curve_server=True, sndhwm=0)
        self._port.maxmsgsize, self._port.ipv6 = _LARGEST_REQUEST, listen.version == 6
        self._closing = threading.Event()
        try:
            self._port.bind(f"tcp://{format_endpoint(listen, '*')}")
        except zmq.ZMQError as error:
            self.close()
            raise OSError(
                f"Cannot listen on {listen}: {zmq.strerror(error.errno or 0)}. Pass as listen an "
                "IP address of this machine that the other replicas can reach."
            ) from None
        self.address = self._port.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def serve(self, find: Find) -> None:
        self._start(self._answer_requests, find)

    def connect(self, address: str) -> "Line":
        socket = self._open(zmq.DEALER, curve_serverkey=self._public_key, rcvhwm=_CHUNKS_BUFFERED)
        socket.maxmsgsize, socket.ipv6 = _LARGEST_CHUNK + _LARGEST_REQUEST, "[" in address
        socket.rcvtimeo = socket.sndtimeo = _POLL_MILLISECONDS
        socket.connect(f"tcp://{address}")
        line = Line(socket)
        self._start(line.fetch_in_turn)
        return line

    def close(self) -> None:
        """Ends all threads and sockets. Every line must have been closed."""
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._port.close()
        self._doorman.stop()
        self._context.term()

    def _open(self, kind: int, **options: Any) -> zmq.Socket:
        socket = self._context.socket(kind)
        keys = {"curve_secretkey": self._private_key, "curve_publickey": self._public_key}
        silence = {
            "tcp_keepalive": 1,
            "tcp_keepalive_idle": _SILENT_SECONDS // 2,
            "tcp_keepalive_intvl": _SILENT_SECONDS // 6,
            "tcp_maxrt": 1000 * _SILENT_SECONDS,
        }
        for name, value in ({"linger": 0} | keys | silence | options).items():
            setattr(socket, name, value)
        return socket

    def _start(self, work: Callable[..., None], *args: Any) -> None:
        thread = threading.Thread(target=work, args=args, name="ampgrad transfer", daemon=True)
        self._threads = [*(x for x in self._threads if x.is_alive()), thread]
        thread.start()

    def _answer_requests(self, find: Find) -> None:
        waiting: dict[bytes, Answer] = {}
        while not self._closing.is_set():
            if self._port.poll(_POLL_MILLISECONDS):
                peer, request, *_ = self._port.recv_multipart()
                waiting[peer] = find(request)
            for peer in [x for x, found in waiting.items() if found.done()]:
                self._send(peer, waiting.pop(peer).result())

    def _send(self, peer: bytes, message: Message | None) -> None:
        """Queues a message. ZeroMQ lets go of it once it is sent, or the connection has ended."""
        parts = message.parts if message else []
        size = sum(map(len, parts))
        self._port.send_multipart([peer, size.to_bytes(8)])
        step = min(max(size // _CHUNKS, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        for part in parts:
            for start in range(0, len(part), step):
                self._port.send_multipart([peer, part[start : start + step]], copy=False)


class _OnlyKey:
    """Tells ZeroMQ's authenticator to let in only those who have the run's key."""

    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


@dataclasses.dataclass
class Download:
    request: bytes
    size: int  # What the model implies. No more is ever stored.
    arrived: int = 0
    message: Message | None = None
    is_absent: bool = False  # The holder no longer has it.
    has_failed: bool = False


class Line:
    """A connection to one holder, which carries its downloads one after the other."""

    def __init__(self, socket: zmq.Socket) -> None:
        self._socket, self._is_open = socket, True
        self._downloads: queue.SimpleQueue[Download | None] = queue.SimpleQueue()

    def fetch(self, request: bytes, size: int) -> Download:
        self._downloads.put(download := Download(request, size))
        return download

    def close(self) -> None:
        self._is_open = False
        self._downloads.put(None)

    def fetch_in_turn(self) -> None:
        """Runs until the line is closed or a download fails, whose rest would spoil the next."""
        with self._socket:
            while self._is_open and self._carry(self._downloads.get()):
                pass

    def _carry(self, download: Download | None) -> bool:
        if download is None:
            return False
        self._retry(self._socket.send, download.request)
        self._retry(self._socket.recv_into, announced := bytearray(8))
        size = int.from_bytes(announced)
        if size == download.size:
            data = _message.allocate(size)
            while self._is_open and download.arrived < size:
                # It stores only what fits, and returns the whole chunk's size.
                download.arrived += self._retry(self._socket.recv_into, data[download.arrived :])
            download.message = _message.read(data) if download.arrived == size else None
        download.is_absent = not size
        download.has_failed = bool(size) and download.message is None
        return not download.has_failed

    def _retry(self, call: Callable[[Any], Any], data: Any) -> int:
        """Repeats a call on the socket until it succeeds. Returns 0 once the line is closed."""
        while self._is_open:
            with contextlib.suppress(zmq.Again):
                return call(data)
        return 0
