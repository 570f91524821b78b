"""A store for the replicas of a cluster. A replica is alive while it renews its lease."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

try:
    from etcd3gw.client import Etcd3Client
    from etcd3gw.exceptions import Etcd3Exception
except ImportError as error:
    raise ImportError("An etcd address needs its client: pip install 'ampgrad[etcd]'.") from error

_SHORTEST_LEASE = 2  # In seconds. etcd grants none shorter.


class EtcdStore:
    def __init__(self, host: str, port: int, prefix: str, name: str, grace: float) -> None:
        self._seconds = max(math.ceil(grace), _SHORTEST_LEASE)
        self._client = Etcd3Client(host, port, timeout=self._seconds, api_path="/v3/")
        self._where, self._prefix, self._name = f"{host}:{port}", f"ampgrad/{prefix}/", name
        self._lease: Any = None
        self._record, self._renewed = b"", -math.inf

    def read(self, key: str) -> bytes | None:
        with self._explain_errors():
            values: Any = self._client.get(f"{self._prefix}keys/{key}")
        return values[0] if values else None

    def create(self, key: str, value: bytes) -> None:
        with self._explain_errors():
            self._client.create(f"{self._prefix}keys/{key}", value)

    def publish(self, record: bytes) -> None:
        self._record = record
        with self._explain_errors():
            self._renew()
            self._put()

    def list_records(self) -> list[bytes]:
        with self._explain_errors():
            if self._record and self._renew():
                self._put()
            return [value for value, _ in self._client.get_prefix(f"{self._prefix}members/")]

    def close(self) -> None:
        with contextlib.suppress(ConnectionError), self._explain_errors():
            if self._lease:
                self._lease.revoke()
        self._client.session.close()

    def _put(self) -> None:
        self._client.put(f"{self._prefix}members/{self._name}", self._record, self._lease)

    def _renew(self) -> bool:
        """Returns whether the lease is a new one, as after this process was stopped."""
        if (now := time.monotonic()) < self._renewed + self._seconds / 4:
            return False
        is_new = self._lease is None or self._lease.refresh() <= 0
        if is_new:
            self._lease = self._client.lease(self._seconds)
        self._renewed = now
        return is_new

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (Etcd3Exception, OSError) as error:
            self._lease, self._renewed = None, -math.inf
            raise ConnectionError(
                f"etcd does not answer at {self._where} ({type(error).__name__}). Start it, and "
                "check its --listen-client-urls."
            ) from error
