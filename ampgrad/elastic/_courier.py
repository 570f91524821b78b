"""The thread that speaks for a replica while it trains.

The training thread leaves a `Post`, and gets a `View` back. Neither is ever changed, and neither
holds an array that a step could donate.
"""

import contextlib
import threading
import time
from typing import NamedTuple

from ampgrad.elastic import _depot
from ampgrad.elastic._depot import Depot
from ampgrad.elastic._message import Message
from ampgrad.elastic._records import SNAPSHOT, Decision, Item, Ledger, Member, Origin, read_pulse
from ampgrad.elastic._referee import Referee
from ampgrad.elastic._replica import Sent, get_message
from ampgrad.elastic._roster import Roster
from ampgrad.elastic._transfer import Link

# Seconds between looks at the store: after a change, at most in an open round, and otherwise.
_QUICKEST, _IN_A_ROUND, _IDLE = 0.001, 0.005, 0.025
_PERIODS_PREFETCHED = 8
# The most that is kept of past rounds: in periods, and in the bytes of a snapshot.
_KEPT, _KEPT_AFTER_A_SNAPSHOT = (8, 1), (256, 2)
_FEWEST_KEPT = 2  # Rounds.


class Rules(NamedTuple):
    replica: int
    quorum: int
    grace: float
    timeout: float
    lockstep: bool
    fragments: int
    snapshot_size: int


class Post(NamedTuple):
    sender: int
    generation: int = -1
    received: int = 0
    seeks: int | None = None  # The earliest round whose state will do, if it needs one.
    anchor: int = 0  # The checksum of its own state, while it seeks or after `finish`.
    pending: tuple[Sent, ...] = ()
    sizes: tuple[int, ...] = ()  # Of each fragment's message, once it trains.
    snapshot: Message | None = None
    frozen: int = 0  # The checksum of its frozen params.
    has_saved: bool = False
    is_catching_up: bool = False
    is_done: bool = False  # It has shared its last step, and may still follow the others' rounds.
    has_finished: bool = False

    @property
    def origin(self) -> Origin:
        return Origin(self.received, self.anchor, self.sender, self.frozen)


class View(NamedTuple):
    post: Post | None = None  # That which it answers.
    members: tuple[Member, ...] = ()
    generation: int = -1  # The latest.
    is_origin: bool = False  # Whether that begins with this replica's state, and has not moved on.
    is_setback: bool = False  # Whether the generation before had got further.
    origin: Origin | None = None
    end: Origin | None = None
    has_missed_end: bool = False  # Whether a run that it has seen alive has ended at a later round.
    snapshot: Message | None = None
    decisions: dict[int, Decision] = {}  # noqa: RUF012
    first: int = 0  # The store has removed the rounds before this.
    held: dict[Item, Message] = {}  # noqa: RUF012
    lost: frozenset[int] = frozenset()  # Rounds of which it cannot get every message.
    is_asked: bool = False  # For a snapshot.
    trouble: str = ""

    @property
    def peers(self) -> list[Member]:
        """Those in the latest generation, this replica included."""
        return [x for x in self.members if x.generation == self.generation]


class Courier:
    def __init__(self, roster: Roster, link: Link, rules: Rules) -> None:
        self._roster, self._rules = roster, rules
        self._depot, self._referee = Depot(link, rules.grace), Referee(rules.quorum, rules.grace)
        self._ledger = Ledger(run="")
        self._setback: int | None = None
        self._has_seen_run = False  # Otherwise an end in the ledger is that of an earlier use.
        self._decisions: dict[int, Decision] = {}
        self._post: Post | None = None
        self._view, self._error, self._pulse = View(), None, 0
        self._woken, self._looked, self._is_open = threading.Event(), threading.Event(), True
        self._thread = threading.Thread(
            target=self._serve_until_closed, name="ampgrad courier", daemon=True
        )
        self._thread.start()

    def tell(self, post: Post) -> None:
        self._post = post
        self._woken.set()

    def note_step(self) -> None:
        self._pulse = read_pulse(self._rules.grace)

    def get_view(self) -> View:
        if self._error:
            raise RuntimeError(
                f"Replica {self._rules.replica} cannot go on. {self._error}"
            ) from self._error
        return self._view

    def await_view(self) -> View:
        self._looked.wait(_IDLE)
        self._looked.clear()
        return self.get_view()

    def close(self) -> None:
        self._is_open = False
        self._woken.set()
        self._thread.join()

    def _serve_until_closed(self) -> None:
        """Leaves the run in this thread too, where Ctrl-C cannot cut that short."""
        try:
            self._loop()
        except Exception as error:
            self._error = error
        with contextlib.closing(self._depot), contextlib.suppress(OSError):
            self._roster.close()
        self._view, self._post = View(), None

    def _loop(self) -> None:
        pause = _IDLE
        while self._is_open:
            self._woken.clear()
            post, began = self._post, time.monotonic()
            try:
                view = self._look(post) if post else self._view
            except OSError as error:  # The store may come back.
                view = self._view._replace(post=None, trouble=str(error))
            has_changed = view.members != self._view.members
            self._view = view
            self._looked.set()
            longest = _IN_A_ROUND if post and (post.pending or post.seeks is not None) else _IDLE
            pause = _QUICKEST if has_changed else min(1.5 * pause, longest)
            # A large or distant store gets longer pauses.
            self._woken.wait(max(pause, 0 if has_changed else min(time.monotonic() - began, 1)))

    def _look(self, post: Post) -> View:
        """Reads the store, moves messages, and publishes this replica's record and proposals.

        The order of the reads matters: a decision implies that its holders are listed.
        """
        ledger = self._follow_ledger()
        is_in = post.seeks is None and post.generation == ledger.generation
        decided = self._take_decisions(post) if is_in else []
        others = self._roster.list_others()
        peers = [x for x in others if x.generation == ledger.generation]
        self._has_seen_run |= post.generation >= 0 or any(not x.is_seeking for x in peers)
        if decided:
            self._referee.note(decided[-1], peers)

        self._depot.held |= {(x.round, post.sender): get_message(x) for x in post.pending if is_in}
        wanted = self._list_wanted(post, peers) if is_in or post.seeks is not None else {}
        self._depot.fetch(wanted, peers)
        oldest = self._find_oldest_needed(post, others)
        self._forget(post, oldest)
        is_asked = self._depot.serve_snapshot(post.sender if is_in else None, post.snapshot)
        own = self._make_record(post, is_awaited=any(x.is_done for x in others))
        self._roster.publish(own)

        is_origin = post.seeks is not None and self._found_or_match(post, others)
        is_ending = is_in and post.has_finished and ledger.end is None
        if is_ending:
            self._propose(ledger._replace(end=post.origin))
        elif is_in:
            self._propose_round(post, sorted([*peers, own]), oldest)
        return View(
            post=None if is_ending else post,
            members=tuple(sorted([*others, own])),
            generation=ledger.generation,
            is_origin=is_origin,
            is_setback=self._setback == ledger.generation,
            origin=ledger.origin,
            end=ledger.end,
            has_missed_end=self._has_missed_end(post),
            snapshot=self._depot.held.get(self._name_snapshot(post)),
            decisions=dict(self._decisions),
            first=ledger.first,
            held=dict(self._depot.held),
            lost=frozenset(item[0] for item in wanted if self._is_lost(item, peers)),
            is_asked=is_asked,
        )

    def _follow_ledger(self) -> Ledger:
        ledger = self._roster.read_ledger()
        if ledger.generation != self._ledger.generation:
            self._decisions = {}
            self._depot.empty()
        self._ledger = ledger
        return ledger

    def _has_missed_end(self, post: Post) -> bool:
        end = self._ledger.end
        return end is not None and self._has_seen_run and end.round > post.received

    def _take_decisions(self, post: Post) -> list[Decision]:
        """Reads ahead in the decided rounds, and returns those that are new."""
        self._decisions = {at: x for at, x in self._decisions.items() if at >= post.received}
        ledger, start = self._ledger, post.received + len(self._decisions)
        if start < ledger.first:
            return []
        stop = min(ledger.head, post.received + _PERIODS_PREFETCHED * self._rules.fragments + 1)
        new = {at: ledger.decisions[at - ledger.first] for at in range(start, stop)}
        self._decisions |= new
        return list(new.values())

    def _name_snapshot(self, post: Post) -> Item:
        """Names the snapshot that it seeks. In another generation, any not behind it will do."""
        if post.seeks is None:
            return -1, SNAPSHOT
        is_own = post.generation == self._ledger.generation
        return post.seeks if is_own else post.received, SNAPSHOT

    def _list_wanted(self, post: Post, peers: list[Member]) -> dict[Item, int]:
        if post.seeks is not None:
            return {self._name_snapshot(post): self._rules.snapshot_size}
        if not post.sizes or post.has_finished:
            return {}
        head = post.received + len(self._decisions)
        items = [(at, sender) for at, x in self._decisions.items() for sender in x.senders]
        items += [(offer[0], x.sender) for x in peers for offer in x.offers if offer[0] >= head]
        # While this replica stalls, it stores no more than another would keep for it.
        kept = self._count_kept(post, len(peers), is_catching_up=post.is_catching_up)
        stop = post.received + max(kept, self._rules.fragments + 1)
        return {item: post.sizes[item[0] % len(post.sizes)] for item in items if item[0] < stop}

    def _is_lost(self, item: Item, peers: list[Member]) -> bool:
        """Whether nobody has `item`, or its holder has stalled while another is past its round."""
        if item in self._depot.held or item[0] not in self._decisions:
            return False
        is_past = _depot.rank_holders((item[0] + 1, SNAPSHOT), peers)
        return not _depot.rank_holders(item, peers) or bool(self._depot.failures[item] and is_past)

    def _count_kept(self, post: Post, others: int, *, is_catching_up: bool) -> int:
        """Returns the most rounds that are kept for a replica that is behind.

        They stay while a replay is smaller than a snapshot. A replica that has just fetched a
        snapshot gets more, or it might never catch up.
        """
        per_snapshot = self._rules.snapshot_size // (others * max(post.sizes, default=0) + 1)
        periods, snapshots = _KEPT_AFTER_A_SNAPSHOT if is_catching_up else _KEPT
        return max(min(periods * self._rules.fragments, snapshots * per_snapshot), _FEWEST_KEPT)

    def _find_oldest_needed(self, post: Post, others: list[Member]) -> int:
        """Returns the first round that this replica needs, or that one behind it may replay."""
        oldest = post.received
        for other in others:
            kept = self._count_kept(post, len(others), is_catching_up=other.is_catching_up)
            needed = 0 if other.is_seeking else other.received
            oldest = min(oldest, max(needed, post.received - kept))
        return oldest

    def _forget(self, post: Post, oldest: int) -> None:
        self._depot.held = {
            item: message
            for item, message in self._depot.held.items()
            if (item == self._name_snapshot(post) if item[1] == SNAPSHOT else item[0] >= oldest)
        }

    def _make_record(self, post: Post, *, is_awaited: bool) -> Member:
        headers = [get_message(sent).header for sent in post.pending]
        return Member(
            sender=post.sender,
            name=self._roster.name,
            address=self._depot.address,
            generation=post.generation,
            is_seeking=post.seeks is not None,
            is_training=bool(post.sizes) and not post.has_finished,
            is_catching_up=post.is_catching_up,
            has_saved=post.has_saved,
            received=post.received,
            sent=post.received + len(post.pending),
            offers=tuple((x.round, x.anchor, x.steps) for x in headers),
            holds=tuple(sorted(item for item in self._depot.held if item[1] != SNAPSHOT)),
            unreached=self._depot.unreached,
            progress=self._depot.progress,
            is_done=post.is_done or post.has_finished,
            pulse=max(self._pulse, self._depot.pulse) if is_awaited else 0,
            end=post.origin if post.has_finished else (),
        )

    def _propose(self, changed: Ledger) -> None:
        self._roster.propose(changed)
        self._woken.set()

    def _propose_round(self, post: Post, peers: list[Member], oldest: int) -> None:
        head = self._ledger.head
        if any(sent.round == head for sent in post.pending) and (
            decision := self._referee.propose(head, peers, post.sender)
        ):
            # Beside quick rounds, one that has finished might never get its own write in.
            end = self._ledger.end or next((Origin(*x.end) for x in peers if x.end), None)
            self._propose(self._ledger.add_decision(decision, oldest)._replace(end=end))

    def _found_or_match(self, post: Post, others: list[Member]) -> bool:
        """Whether the latest generation begins with this replica's state. It may propose one."""
        ledger = self._ledger
        origin, is_own = ledger.origin, post.generation == ledger.generation
        is_match = origin and (origin.round, origin.anchor) == (post.received, post.anchor)
        if is_match and not (ledger.end or ledger.decisions):
            return True

        def leads_on(other: Member) -> bool:
            if other.is_seeking or other.generation != ledger.generation:
                is_newer = (other.received, other.has_saved) > (post.received, post.has_saved)
                return is_newer or (origin is not None and origin.founder == other.sender)
            return (other.sent if is_own else other.received) >= post.received

        is_needless = self._name_snapshot(post) in self._depot.held or any(map(leads_on, others))
        has_quorum = len(others) + 1 >= self._rules.quorum
        if has_quorum and not (is_needless or self._has_missed_end(post)):
            if ledger.head > post.received:
                self._setback = ledger.generation + 1
            self._propose(ledger.begin_generation(post.origin))
        return False
