"""A replica's access to its store. All that it writes there is sealed with the run's secret."""

import json
import secrets
import zlib
from pathlib import Path
from typing import Any

from cryptography.fernet import InvalidToken

from ampgrad.elastic._address import Cluster
from ampgrad.elastic._description import Description
from ampgrad.elastic._records import Ledger, Member
from ampgrad.elastic._secret import Secret
from ampgrad.elastic._store import Store, StoreLostError


class Roster:
    def __init__(self, place: Path | Cluster, secret: Secret, grace: float) -> None:
        self.name, self._cipher = secrets.token_hex(8), secret.store_cipher
        self._store = _open_store(place, self.name, grace)
        self._published: Member | None = None
        # What was last read, by its sealed bytes, which seldom change between two looks.
        self._members: dict[bytes, Member | None] = {}
        self._sealed_ledger: bytes | None = None
        self._ledger = Ledger(run="")

    def agree_on_settings(self, own: Description) -> Description:
        """Returns the settings of the first replica that came."""
        agreed = self._open("settings", self._store.agree_on_settings(self._seal("settings", own)))
        if agreed is None:
            raise PermissionError(
                "The run at this address has another secret. Pass its replicas' file as `secret`. "
                "If its store is damaged, or from another version of ampgrad, resume from the "
                "checkpoints at a new address."
            )
        return agreed

    def enter(self) -> None:
        """Reads the ledger for the first time, and begins it if there is none."""
        if self._store.read_ledger() is None:
            self._store.replace_ledger(self._seal("ledger", Ledger(run=secrets.token_hex(8))))
        self.read_ledger()

    def read_ledger(self) -> Ledger:
        """Returns the latest ledger, if it follows from those that this replica has seen."""
        if (sealed := self._store.read_ledger()) is None:
            raise StoreLostError("deleted")
        if sealed != self._sealed_ledger:
            if (fields := self._open("ledger", sealed)) is None:
                raise StoreLostError("damaged or replaced")
            ledger = Ledger.from_json(fields)
            if self._ledger.run not in ("", ledger.run):
                raise StoreLostError("replaced")
            if self._ledger.run and not ledger.follows(self._ledger):
                raise StoreLostError("replaced by an older copy")
            self._sealed_ledger, self._ledger = sealed, ledger
        return self._ledger

    def propose(self, changed: Ledger) -> None:
        """Offers a change of the ledger as last read. Only the next read shows whose holds."""
        changed = changed._replace(version=self._ledger.version + 1)
        self._store.replace_ledger(self._seal("ledger", changed))

    def publish(self, own: Member) -> None:
        if own != self._published:
            self._store.publish(self._seal(self._ledger.run, own))
            self._published = own

    def list_others(self) -> list[Member]:
        """Returns the other live replicas. A record that is not of this run is passed over."""
        records = self._store.list_records()
        self._members = {x: self._members.get(x) or self._open_member(x) for x in records}
        return sorted({x for x in self._members.values() if x and x.name != self.name})

    def close(self) -> None:
        self._store.close()

    def _open_member(self, record: bytes) -> Member | None:
        fields = self._open(self._ledger.run, record)
        return Member.from_json(fields) if fields else None

    def _seal(self, label: str, entry: Any) -> bytes:
        """Encrypts and signs `entry`. The label keeps it from being copied to another use."""
        return self._cipher.encrypt(zlib.compress(json.dumps([label, entry]).encode()))

    def _open(self, label: str, sealed: bytes) -> Any:
        """Returns what was sealed with this label and secret, or else `None`."""
        try:
            found, entry = json.loads(zlib.decompress(self._cipher.decrypt(sealed)))
        except InvalidToken:
            return None
        return entry if found == label else None


def _open_store(place: Path | Cluster, name: str, grace: float) -> Store:
    """Imports only the store that is used: a folder needs `fcntl`, and etcd its client."""
    if isinstance(place, Path):
        from ampgrad.elastic._folder_store import FolderStore

        return FolderStore(place, name)
    from ampgrad.elastic._etcd_store import EtcdStore

    return EtcdStore(place, name, grace)
