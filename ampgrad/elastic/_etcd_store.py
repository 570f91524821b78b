"""A store for the replicas of a cluster. A replica is alive while it renews its lease."""

import base64
import contextlib
import math
import time
import urllib.parse
from typing import Any

from ampgrad.elastic._address import Cluster
from ampgrad.elastic._etcd_client import EtcdClient

_SHORTEST_LEASE, _LONGEST_LEASE = 2, 9 * 10**9  # In seconds. etcd grants no others.
_LONGEST_REQUEST = 10  # In seconds.


class EtcdStore:
    def __init__(self, cluster: Cluster, name: str, grace: float) -> None:
        if grace > _LONGEST_LEASE:
            raise ValueError(
                f"grace={grace:g} outlasts any lease of etcd. Pass {_LONGEST_LEASE:g} or less."
            )
        self._seconds = max(math.ceil(grace), _SHORTEST_LEASE)
        # A silent endpoint must be given up in time to renew the lease at the next.
        self._etcd = EtcdClient(cluster, min(self._seconds / 2, _LONGEST_REQUEST))
        # Quoted, the name is ASCII, as the client needs, and no run's keys lie among another's.
        prefix = f"ampgrad/{urllib.parse.quote(cluster.name, safe='')}"
        self._settings, self._ledger = f"{prefix}/settings", f"{prefix}/ledger"
        self._members, self._own = f"{prefix}/members/", f"{prefix}/members/{name}"
        self._lease: Any = None
        self._record, self._renewed, self._revision = b"", -math.inf, 0

    def agree_on_settings(self, own: bytes) -> bytes:
        self._etcd.ask(lambda etcd: etcd.create(self._settings, own))
        return b"".join(self._etcd.ask(lambda etcd: etcd.get(self._settings)))

    def read_ledger(self) -> bytes | None:
        found: Any = self._etcd.ask(lambda etcd: etcd.get(self._ledger, metadata=True))
        self._revision = found[0][1]["mod_revision"] if found else 0
        return found[0][0] if found else None

    def replace_ledger(self, value: bytes) -> None:
        key, text = (base64.b64encode(x).decode() for x in (self._ledger.encode(), value))
        unchanged = {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": self._revision}
        change = {"compare": [unchanged], "success": [{"request_put": {"key": key, "value": text}}]}
        self._etcd.ask(lambda etcd: etcd.transaction(change))

    def publish(self, record: bytes) -> None:
        self._renew()
        try:
            self._etcd.ask(lambda etcd: etcd.put(self._own, record, self._lease))
        except OSError:
            self._renewed = -math.inf  # The lease may have ended.
            raise
        self._record = record

    def list_records(self) -> list[bytes]:
        found = [x for x, _ in self._etcd.ask(lambda etcd: etcd.get_prefix(self._members))]
        if self._record in found:
            self._renew()
        elif self._record:  # Its lease has ended, as when this process was stopped.
            self._renewed = -math.inf
            self.publish(self._record)
        return found

    def close(self) -> None:
        with contextlib.closing(self._etcd), contextlib.suppress(OSError):
            if lease := self._lease:
                self._lease = None
                self._etcd.ask(lambda _: lease.revoke())

    def _renew(self) -> None:
        if (now := time.monotonic()) < self._renewed + self._seconds / 4:
            return
        if self._lease is None or self._etcd.ask(lambda _: self._lease.refresh()) <= 0:
            self._lease = self._etcd.ask(lambda etcd: etcd.lease(self._seconds))
        self._renewed = now
