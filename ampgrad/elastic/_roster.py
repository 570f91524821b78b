"""What replicas tell one another through their store.

Each keeps a record of itself there, which ends with it. All that they must agree on is a key that
can be created only once, so the store decides whose proposal holds.
"""

import json
import os
import secrets
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from ampgrad.elastic._description import Description

Entry = TypeVar("Entry")
Item = tuple[int, int]  # A message: its round and its sender.
SNAPSHOT = -1  # In place of an item's sender. Its round is then the earliest that will do.

_ETCD_PORT = 2379


class Store(Protocol):
    def read(self, key: str) -> bytes | None: ...
    def create(self, key: str, value: bytes) -> None: ...
    def publish(self, record: bytes) -> None: ...
    def list_records(self) -> list[bytes]: ...
    def close(self) -> None: ...


class Want(NamedTuple):
    ticket: int
    channel: int
    holder: int
    round: int
    sender: int


class Member(NamedTuple):
    sender: int  # New whenever it enters again, so that an item never has two contents.
    name: str  # Of its record.
    generation: int = -1
    is_seeking: bool = True  # Whether its state is not, or no longer, that of the generation.
    is_training: bool = False  # Whether the others wait for it.
    is_catching_up: bool = False  # From a snapshot, in the middle of its training.
    has_saved: bool = False  # Whether it came with a checkpoint.
    received: int = 0  # Rounds.
    sent: int = 0
    offers: tuple[tuple[int, int, int], ...] = ()  # For its open rounds: round, anchor and steps.
    holds: tuple[Item, ...] = ()
    wants: tuple[Want, ...] = ()
    outlets: tuple[tuple[int, str], ...] = ()  # The address of each channel that it serves.
    progress: int = 0  # Rises while messages arrive.
    is_done: bool = False  # Whether it has shared its last step.
    pulse: int = 0  # Changes while it steps, if another is done and so waits for it.

    def offer(self, round: int) -> tuple[int, int, int] | None:
        return next((offer for offer in self.offers if offer[0] == round), None)


class Origin(NamedTuple):
    """The state with which a generation begins or ends. One begins where no live state leads on."""

    round: int
    anchor: int
    founder: int
    frozen: int


class Decision(NamedTuple):
    senders: list[int]
    anchor: int
    steps: int


def draw_sender(replica: int) -> int:
    return replica << 32 | secrets.randbits(32)


def get_replica(sender: int) -> int:
    return sender >> 32


class Roster:
    def __init__(self, address: str | os.PathLike[str], grace: float) -> None:
        self.name = secrets.token_hex(8)
        self._store, self._published = _open_store(os.fspath(address), self.name, grace), None

    def agree(self, key: str, entry: Any) -> None:
        self._store.create(key, json.dumps(entry).encode())

    def read_agreed(self, key: str, kind: type[Entry]) -> Entry | None:
        value = self._store.read(key)
        return None if value is None else kind(*_parse(value))

    def agree_on_settings(self, own: Description) -> Description:
        """Returns the settings of the first replica that came."""
        self.agree("settings", own)
        return _parse(self._store.read("settings") or b"")

    def publish(self, own: Member) -> None:
        if own != self._published:
            self._store.publish(json.dumps(own).encode())
            self._published = own

    def list_others(self) -> list[Member]:
        members = map(_parse_member, self._store.list_records())
        return sorted(x for x in members if x.name != self.name)

    def close(self) -> None:
        self._store.close()


def _parse(value: bytes) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        raise ValueError(
            "The run's store is damaged, as a folder can be by a power cut. It holds no weights, "
            "so resume from the checkpoints at a new address."
        ) from None


def _parse_member(record: bytes) -> Member:
    member = Member(*_parse(record))
    return member._replace(
        offers=tuple(map(tuple, member.offers)),  # pyright: ignore[reportArgumentType]
        holds=tuple(map(tuple, member.holds)),  # pyright: ignore[reportArgumentType]
        outlets=tuple(map(tuple, member.outlets)),  # pyright: ignore[reportArgumentType]
        wants=tuple(Want(*want) for want in member.wants),
    )


def _open_store(text: str, name: str, grace: float) -> Store:
    url = urllib.parse.urlsplit(text)
    if text and "://" not in text:
        from ampgrad.elastic._folder_store import FolderStore

        return FolderStore(Path(text).absolute(), name)
    if url.scheme == "etcd" and url.hostname and url.path.strip("/"):
        from ampgrad.elastic._etcd_store import EtcdStore

        return EtcdStore(url.hostname, url.port or _ETCD_PORT, url.path.strip("/"), name, grace)
    raise ValueError(
        f"address={text!r} is not supported. Pass a folder for the replicas of one machine, or "
        "etcd://host:port/name for those of several."
    )
