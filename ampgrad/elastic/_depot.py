"""The messages that a replica holds. It fetches those that it lacks, and serves those asked of it.

Any holder will do, so a message outlives its sender, and a late replica can replay the rounds that
it missed.
"""

import collections
import dataclasses
import json
import time
from concurrent.futures import Future

from ampgrad.elastic._message import Message
from ampgrad.elastic._records import SNAPSHOT, Item, Member, read_pulse
from ampgrad.elastic._transfer import Answer, Download, Line, Link

_MOST_DOUBLINGS = 6
_RETRIES_AWAITED = 2


@dataclasses.dataclass
class _Channel:
    """From one holder. Its downloads queue up, so they progress, or fail, together."""

    line: Line
    downloads: dict[Item, Download] = dataclasses.field(default_factory=dict)
    arrived: int = 0  # The bytes of its open downloads, at the last look.
    changed: float = 0


class Depot:
    def __init__(self, link: Link, grace: float) -> None:
        self._link, self._grace, self.address = link, grace, link.address
        self.held: dict[Item, Message] = {}
        self.failures: collections.Counter[Item] = collections.Counter()
        self.progress = self.pulse = 0  # When a round's bytes last arrived, and when any did.
        # Both by the name of the other replica.
        self._channels: dict[str, _Channel] = {}
        self._silences: dict[str, tuple[float, float]] = {}  # From when to when it was awaited.
        # Each has the donor that was meant, the earliest round that will do, and the answer.
        self._snapshots_asked: collections.deque[tuple[int, int, Answer]] = collections.deque()
        link.serve(self._find)

    @property
    def unreached(self) -> tuple[str, ...]:
        """The names of the replicas that were lately asked for something, and long sent nothing."""
        return tuple(
            x for x, (start, end) in self._silences.items() if end - start > self._grace / 2
        )

    def empty(self) -> None:
        self.held = {}
        self.failures.clear()
        for name in list(self._channels):
            self._channels.pop(name).line.close()

    def close(self) -> None:
        self.empty()
        self._link.close()

    def fetch(self, sizes: dict[Item, int], peers: list[Member]) -> None:
        """Advances the downloads of the items in `sizes`, and ends all others."""
        self.failures = collections.Counter({x: n for x, n in self.failures.items() if x in sizes})
        present = {x.name for x in peers}
        lately = time.monotonic() - self._grace
        self._silences = {x: span for x, span in self._silences.items() if span[1] > lately}
        for name, channel in list(self._channels.items()):
            works = self._collect(name, channel) and name in present
            if not works:
                self.failures.update(channel.downloads.keys())
            if not works or channel.downloads.keys() - sizes.keys():
                self._channels.pop(name).line.close()
        asked = {item for channel in self._channels.values() for item in channel.downloads}
        for item in sorted(sizes.keys() - self.held.keys() - asked):
            if known := rank_holders(item, peers):
                self._ask(known[self.failures[item] % len(known)], item, sizes[item])

    def _ask(self, holder: Member, item: Item, size: int) -> None:
        if holder.name not in self._channels:
            self._channels[holder.name] = _Channel(self._link.connect(holder.address))
        channel = self._channels[holder.name]
        if not channel.downloads:
            channel.changed = time.monotonic()
        request = json.dumps([holder.sender, *item]).encode()
        channel.downloads[item] = channel.line.fetch(request, size)

    def _collect(self, name: str, channel: _Channel) -> bool:
        """Takes in what has arrived, and returns whether the channel still works."""
        downloads, arrived, has_moved, now = channel.downloads, 0, False, time.monotonic()
        failures = min((self.failures[item] for item in downloads), default=0)
        has_messages = any(sender != SNAPSHOT for _, sender in downloads)
        for item, download in list(downloads.items()):
            if download.has_failed:
                return False
            if download.message:
                self.held[item] = download.message
            elif not download.is_absent:
                arrived += download.arrived
                continue
            has_moved = True
            del downloads[item]
        if has_moved or arrived > channel.arrived:
            channel.arrived, channel.changed, self.pulse = arrived, now, read_pulse(self._grace)
            self._silences.pop(name, None)
            # A snapshot must not hold up a round, and neither must one failure after another.
            if has_messages and failures < _RETRIES_AWAITED:
                self.progress = self.pulse
        elif downloads:
            self._silences[name] = self._silences.get(name, [now])[0], now
        patience = self._grace * 2 ** min(failures, _MOST_DOUBLINGS)
        return not downloads or now < channel.changed + patience

    def _find(self, request: bytes) -> Answer:
        """Answers a request, in the link's thread. A snapshot must wait until one is taken."""
        holder, round, sender = json.loads(request)
        answer: Answer = Future()
        if sender == SNAPSHOT:
            self._snapshots_asked.append((holder, round, answer))
        else:
            answer.set_result(self.held.get((round, sender)))
        return answer

    def serve_snapshot(self, donor: int | None, snapshot: Message | None) -> bool:
        """Gives `snapshot` to those who asked `donor` for one. Returns whether any still wait."""
        for _ in range(len(self._snapshots_asked)):
            holder, round, answer = asked = self._snapshots_asked.popleft()
            if holder != donor:
                answer.set_result(None)
            elif snapshot and snapshot.header.round >= round:
                answer.set_result(snapshot)
            else:
                self._snapshots_asked.append(asked)
        return bool(self._snapshots_asked)


def rank_holders(item: Item, members: list[Member]) -> list[Member]:
    """Returns who has `item`, the best first: a message's sender, or the furthest replica."""
    if item[1] == SNAPSHOT:
        donors = (x for x in members if not x.is_seeking and x.received >= item[0])
        return sorted(donors, key=lambda x: (not x.is_training, -x.sent))
    return sorted((x for x in members if item in x.holds), key=lambda x: x.sender != item[1])
