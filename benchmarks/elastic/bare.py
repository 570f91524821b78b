"""Two encrypted transports with nothing around them. Each end sends its bytes to the other."""

import concurrent.futures
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import trustme
import zmq

_HOST = "127.0.0.1"
_PEMS = "authority", "key", "certificate"


def make_keys(folder: Path) -> None:
    """Writes what both ends share."""
    (folder / "curve").write_bytes(zmq.curve_keypair()[1])
    authority = trustme.CA()
    issued = authority.issue_cert(_HOST)
    pems = authority.cert_pem, issued.private_key_pem, issued.cert_chain_pems[0]
    for name, pem in zip(_PEMS, pems, strict=True):
        pem.write_to_path(folder / name)


class ZeroMQ:
    """With CURVE. The bytes land in one buffer, which is used again."""

    def __init__(self, folder: Path, size: int) -> None:
        self._out, self._in = np.ones(size, np.uint8).data, np.zeros(size, np.uint8).data
        self._context, key = zmq.Context(os.cpu_count() or 1), (folder / "curve").read_bytes()
        self._server, self._client = (self._context.socket(x) for x in (zmq.PUSH, zmq.PULL))
        for socket in self._server, self._client:
            socket.curve_secretkey, socket.curve_publickey = key, zmq.curve_public(key)
        self._server.curve_server, self._server.sndhwm = True, 0
        self._client.curve_serverkey = zmq.curve_public(key)
        self.port = self._server.bind_to_random_port(f"tcp://{_HOST}")

    def connect(self, port: int) -> None:
        self._client.connect(f"tcp://{_HOST}:{port}")

    def swap(self, chunk: int) -> None:
        starts = range(0, len(self._out), chunk)
        for start in starts:
            self._server.send(self._out[start : start + chunk], copy=False)
        for start in starts:
            self._client.recv_into(self._in[start:])


class GRPC:
    """With TLS, and a certificate at both ends. It streams raw bytes, with no protobuf."""

    def __init__(self, folder: Path, size: int) -> None:
        import grpc  # It starts threads, which the other parts do without.

        self._out, self._in = np.ones(size, np.uint8).data, np.zeros(size, np.uint8).data
        authority, key, certificate = ((folder / x).read_bytes() for x in _PEMS)
        methods = {"fetch": grpc.unary_stream_rpc_method_handler(self._stream)}
        self._server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(1),
            [grpc.method_handlers_generic_handler("bare", methods)],
        )
        both = grpc.ssl_server_credentials([(key, certificate)], authority, True)
        self.port = self._server.add_secure_port(f"{_HOST}:0", both)
        self._server.start()
        credentials = grpc.ssl_channel_credentials(authority, key, certificate)
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._open = lambda port: grpc.secure_channel(f"{_HOST}:{port}", credentials, options)

    def connect(self, port: int) -> None:
        self._channel = self._open(port)

    def swap(self, chunk: int) -> None:
        start = 0
        for part in self._channel.unary_stream("/bare/fetch")(str(chunk).encode()):
            self._in[start : start + len(part)] = part
            start += len(part)

    def _stream(self, request: bytes, _: Any) -> Iterator[bytes]:
        chunk = int(request)
        return (bytes(self._out[x : x + chunk]) for x in range(0, len(self._out), chunk))
