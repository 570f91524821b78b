"""The messages that a replica holds. It fetches those that it lacks, and serves those asked of it.

A replica asks by putting a ticket and a channel in its record. The holder offers the item, and puts
the address of that channel's outlet in its own. Any holder will do, so a message outlives its
sender, and a late replica can replay the rounds that it missed.
"""

import collections
import dataclasses
import secrets
import time
from typing import Any

from ampgrad.elastic import _message
from ampgrad.elastic._message import Message
from ampgrad.elastic._roster import SNAPSHOT, Item, Member, Want
from ampgrad.elastic._transfer import Inlet, Link, Outlet, Pull

_GRACES_ON_OFFER = 4
_MOST_DOUBLINGS = 6
_RETRIES_AWAITED = 2


def _draw_token() -> int:
    return secrets.randbits(63)


@dataclasses.dataclass
class _Download:
    want: Want
    size: int
    pull: Pull | None = None
    arrived: int = 0


@dataclasses.dataclass
class _Channel:
    """From one holder. Its downloads queue up, so they progress, or fail, together."""

    token: int = dataclasses.field(default_factory=_draw_token)
    inlet: Inlet | None = None
    downloads: dict[Item, _Download] = dataclasses.field(default_factory=dict)
    changed: float = 0


class Depot:
    def __init__(self, link: Link, grace: float) -> None:
        self._link, self._grace = link, grace
        self.held: dict[Item, Message] = {}
        self.failures: collections.Counter[Item] = collections.Counter()
        self.progress = 0
        self._channels: dict[str, _Channel] = {}  # By the name of the other replica.
        self._outlets: dict[str, tuple[int, Outlet]] = {}
        self._served: set[int] = set()

    @property
    def wants(self) -> tuple[Want, ...]:
        channels = self._channels.values()
        return tuple(x.want for channel in channels for x in channel.downloads.values())

    @property
    def outlets(self) -> tuple[tuple[int, str], ...]:
        return tuple((token, outlet.address) for token, outlet in self._outlets.values())

    def empty(self) -> None:
        self.held = {}
        self.failures.clear()
        for channel in self._channels.values():
            channel.downloads.clear()

    def fetch(self, sizes: dict[Item, int], peers: list[Member]) -> None:
        """Advances the downloads of the items in `sizes`, and ends all others."""
        self.failures = collections.Counter({x: n for x, n in self.failures.items() if x in sizes})
        asked = {item for channel in self._channels.values() for item in channel.downloads}
        for item in sorted(sizes.keys() - self.held.keys() - asked):
            if known := rank_holders(item, peers):
                holder = known[self.failures[item] % len(known)]
                channel = self._channels.setdefault(holder.name, _Channel())
                if not channel.downloads:
                    channel.changed = time.monotonic()
                want = Want(_draw_token(), channel.token, holder.sender, *item)
                channel.downloads[item] = _Download(want, sizes[item])
        present = {x.name: x for x in peers}
        for name, channel in list(self._channels.items()):
            channel.downloads = {item: x for item, x in channel.downloads.items() if item in sizes}
            if name not in present or not self._advance(channel, present[name]):
                self.failures.update(channel.downloads.keys())
                del self._channels[name]

    def _advance(self, channel: _Channel, holder: Member) -> bool:
        """Returns whether the channel still works."""
        address = dict(holder.outlets).get(channel.token)
        if channel.inlet and channel.inlet.address != address:
            return False
        if address and not channel.inlet:
            channel.inlet = Inlet(self._link, address)
        for item, download in list(channel.downloads.items()):
            if channel.inlet and not download.pull:
                download.pull = channel.inlet.pull(download.want.ticket, download.size)
            if download.pull and (arrived := download.pull.count_arrived()) > download.arrived:
                download.arrived, channel.changed = arrived, time.monotonic()
                # A snapshot must not hold up a round, and neither must one failure after another.
                self.progress += item[1] != SNAPSHOT and self.failures[item] < _RETRIES_AWAITED
                if arrived == download.pull.chunks:
                    if (message := _message.parse(download.pull.read())) is None:
                        return False
                    self.held[item] = message
                    del channel.downloads[item]
            elif not download.arrived and (
                download.want.holder != holder.sender or not rank_holders(item, [holder])
            ):
                del channel.downloads[item]  # It will not come, so ask again.
        failures = min((self.failures[item] for item in channel.downloads), default=0)
        patience = self._grace * 2 ** min(failures, _MOST_DOUBLINGS)
        return not channel.downloads or time.monotonic() < channel.changed + patience

    def serve(self, own: int, others: list[Member], snapshot: Message | None) -> list[Want]:
        """Returns the wants that it could not meet."""
        wants = [(x.name, want) for x in others for want in x.wants if want.holder == own]
        self._served &= {want.ticket for _, want in wants}
        self._outlets = {x.name: self._outlets[x.name] for x in others if x.name in self._outlets}
        prepared: dict[int, Any] = {}
        for name, want in wants:
            message = self.held.get((want.round, want.sender))
            if want.sender == SNAPSHOT:
                message = snapshot if snapshot and snapshot.header.round >= want.round else None
            if message and want.ticket not in self._served:
                if name not in self._outlets or self._outlets[name][0] != want.channel:
                    self._outlets[name] = want.channel, Outlet(self._link)
                if id(message) not in prepared:
                    prepared[id(message)] = self._link.prepare(message.data)
                seconds = _GRACES_ON_OFFER * self._grace
                self._outlets[name][1].offer(want.ticket, prepared[id(message)], seconds)
                self._served.add(want.ticket)
        return [want for _, want in wants if want.ticket not in self._served]


def rank_holders(item: Item, members: list[Member]) -> list[Member]:
    """Returns who has `item`, the best first: a message's sender, or the furthest replica."""
    if item[1] == SNAPSHOT:
        donors = (x for x in members if not x.is_seeking and x.received >= item[0])
        return sorted(donors, key=lambda x: (not x.is_training, -x.sent))
    return sorted((x for x in members if item in x.holds), key=lambda x: x.sender != item[1])
