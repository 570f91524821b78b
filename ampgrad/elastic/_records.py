"""What replicas tell one another through their store.

Each keeps a record of itself there, which ends with it. All that they must agree on is in one
ledger. Of two that change the same version of it, the store lets only the first succeed.
"""

import secrets
import time
from typing import Any, NamedTuple

Item = tuple[int, int]  # A message: its round and its sender.
SNAPSHOT = -1  # In place of an item's sender. Its round is then the earliest that will do.
_PULSES_PER_GRACE = 32


class Member(NamedTuple):
    sender: int  # New whenever it enters again, so that an item never has two contents.
    name: str  # Of its record.
    address: str = ""  # At which it serves what it holds.
    generation: int = -1
    is_seeking: bool = True  # Whether its state is not, or no longer, that of the generation.
    is_training: bool = False  # Whether the others wait for it.
    is_catching_up: bool = False  # From a snapshot, in the middle of its training.
    has_saved: bool = False  # Whether it came with a checkpoint.
    received: int = 0  # Rounds.
    sent: int = 0
    offers: tuple[tuple[int, int, int], ...] = ()  # For its open rounds: round, anchor and steps.
    holds: tuple[Item, ...] = ()
    unreached: tuple[str, ...] = ()  # The names of those that do not answer it.
    progress: int = 0  # Changes while messages arrive.
    is_done: bool = False  # Whether it has shared its last step.
    pulse: int = 0  # Changes while it steps or downloads, if another is done and so waits for it.
    end: tuple[int, ...] = ()  # The `Origin` with which it has finished.

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Member":
        return cls(*_to_tuples(fields))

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


class Ledger(NamedTuple):
    """The latest generation, with those of its rounds that a replica may still replay."""

    run: str  # Drawn by the first replica. It tells this store from one that takes its place.
    version: int = 0
    generation: int = -1
    origin: Origin | None = None
    end: Origin | None = None
    first: int = 0  # The round of the first decision.
    decisions: tuple[Decision, ...] = ()

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Ledger":
        run, version, generation, origin, end, first, decisions = fields
        origin, end = (Origin(*x) if x else None for x in (origin, end))
        decisions = tuple(Decision(*x) for x in decisions)
        return cls(run, version, generation, origin, end, first, decisions)

    @property
    def head(self) -> int:
        """The round that is decided next."""
        return self.first + len(self.decisions)

    def follows(self, earlier: "Ledger") -> bool:
        """Whether it can have come from `earlier`, and not from a copy that is older still."""
        if self.generation == earlier.generation and self.origin != earlier.origin:
            return False
        is_further = (self.generation, self.head) >= (earlier.generation, earlier.head)
        return is_further and self.version > earlier.version

    def begin_generation(self, origin: Origin) -> "Ledger":
        return Ledger(self.run, self.version, self.generation + 1, origin, first=origin.round)

    def add_decision(self, decision: Decision, oldest: int) -> "Ledger":
        """Decides the next round, and removes those before `oldest`."""
        first = max(self.first, oldest)
        return self._replace(
            first=first, decisions=(*self.decisions[first - self.first :], decision)
        )


def read_pulse(grace: float) -> int:
    """Returns a coarse time, which shows activity in a record without a write for each event."""
    return int(time.monotonic() * _PULSES_PER_GRACE / grace)


def draw_sender(replica: int) -> int:
    return replica << 32 | secrets.randbits(32)


def get_replica(sender: int) -> int:
    return sender >> 32


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
