"""What a replica waits for, and how it says so."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from ampgrad.elastic._courier import Post, Rules, View
from ampgrad.elastic._records import Member, get_replica

log = logging.getLogger("ampgrad.elastic")

_QUIET_SECONDS, _SECONDS_BETWEEN_REMINDERS = 1, 60
_MISSES_EXPLAINED = 3  # A newcomer may miss two while it compiles.
_FETCHES_EXPLAINED = 2  # With no step in between.


class Obstacle(NamedTuple):
    what: str
    is_urgent: bool = False  # Otherwise it is part of any round, until it outlasts the grace time.


def check_receiving(view: View, post: Post, quorum: int) -> Obstacle | None:
    """Returns what keeps the replica from receiving its next round, if anything."""
    round = post.received
    if is_cut_off(view, post) or round in view.lost or is_stranded(view, post, quorum):
        return None
    if decision := view.decisions.get(round):
        missing = [x for x in decision.senders if (round, x) not in view.held]
        what = f"the messages of {_name_replicas(missing)}{_describe_silence(view, post)}"
        return Obstacle(what) if missing else None
    training = [x for x in view.peers if x.is_training]
    if len(training) < quorum:
        return Obstacle(f"a quorum: {len(training)} of min_replicas={quorum} are training", True)
    late = [x.sender for x in training if not x.offer(round)]
    what = f"{_name_replicas(late)} to send round {round}" if late else f"round {round}"
    return Obstacle(what + _describe_silence(view, post))


def is_cut_off(view: View, post: Post) -> bool:
    """Whether the store's rounds no longer lead on from this replica's state."""
    is_removed = post.received < view.first and post.received not in view.decisions
    return view.generation != post.generation or is_removed


def is_stranded(view: View, post: Post, quorum: int) -> bool:
    """Whether a round lacks its quorum because others have finished, so that waiting is futile."""
    is_open = not is_cut_off(view, post) and post.received not in view.decisions
    return bool(view.end and is_open and sum(x.is_training for x in view.peers) < quorum)


def check_entering(view: View, post: Post, quorum: int) -> Obstacle | None:
    """Returns what keeps the replica from entering the latest generation, if anything."""
    if view.is_origin or view.snapshot:
        return None
    if donors := [x.sender for x in view.peers if not x.is_seeking]:
        return Obstacle(f"the state of {_name_replicas(donors)}{_describe_silence(view, post)}")
    if view.end and view.has_missed_end:
        raise RuntimeError(
            f"The others finished at round {view.end.round} and left, while this replica was at "
            f"round {post.received}. Take the model from one of them."
        )
    if (present := len(view.members)) >= quorum:
        return Obstacle("the replica with the newest state")
    return Obstacle(f"a quorum: {present} of min_replicas={quorum} have joined", True)


class Reporter:
    """Logs what one wait is for, and ends it at the timeout."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._began = rules, time.monotonic()
        self._obstacle, self._speaks_at = Obstacle("its store"), math.inf

    def note(self, obstacle: Obstacle | None) -> None:
        """Takes the latest obstacle, or `None` if nothing new is known."""
        now, rules = time.monotonic(), self._rules
        if obstacle and obstacle != self._obstacle:
            self._obstacle = obstacle
            self._speaks_at = now + (_QUIET_SECONDS if obstacle.is_urgent else rules.grace)
        what = self._obstacle.what.rstrip(".")
        if now >= self._speaks_at:
            log.warning("Replica %d waits for %s.", rules.replica, what)
            self._speaks_at = now + _SECONDS_BETWEEN_REMINDERS
        if now > self._began + rules.timeout:
            raise TimeoutError(
                f"Replica {rules.replica} waited {rules.timeout:g} s for {what}. Start more "
                "replicas, or raise timeout."
            )


class Attendance:
    """Logs that a replica has missed a round, and why if it does so again and again."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._counted, self._has_stepped = rules, False, False
        self._began_step, self._step_seconds = time.monotonic(), 0.0
        self._misses, self._fetches, self._speaks_at = 0, 0, 0.0

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        self._step_seconds, self._has_stepped = time.monotonic() - self._began_step, True
        yield
        self._began_step = time.monotonic()

    @contextlib.contextmanager
    def catching_up(self) -> Iterator[None]:
        """Surrounds a fetch of the state, by a replica that is too far behind to replay."""
        began = time.monotonic()
        yield
        self._fetches += 1
        if self._fetches >= _FETCHES_EXPLAINED:
            self._explain(
                f". Fetching the state took {time.monotonic() - began:.3g} s, and by then the "
                "others are too far ahead again. Raise the period, or give it a faster link"
            )

    def note_round(self, view: View, post: Post, *, counts: bool) -> None:
        """Takes the round `post.received`. Those that it replays in one go are one miss."""
        rules = self._rules
        self._misses = 0 if counts else self._misses + self._has_stepped
        self._fetches = 0 if counts or self._has_stepped else self._fetches
        if self._counted and not counts:
            log.warning(
                "Replica %d missed round %d, so its last steps are lost. If it often does, raise "
                "grace.",
                rules.replica,
                post.received,
            )
        elif self._misses >= _MISSES_EXPLAINED and self._has_stepped:
            self._explain(
                _describe_silence(view, post)
                or f". It sends too late: its last step took {self._step_seconds:.3g} s, and "
                f"grace={rules.grace:g}. Raise grace on all replicas"
            )
        self._counted, self._has_stepped = counts, False

    def _explain(self, why: str) -> None:
        if (now := time.monotonic()) >= self._speaks_at:
            log.warning(
                "Replica %d is left out of round after round, so its steps are lost%s.",
                self._rules.replica,
                why,
            )
            self._speaks_at = now + _SECONDS_BETWEEN_REMINDERS


def _describe_silence(view: View, post: Post) -> str:
    """Returns sentences to append on who cannot reach whom, or none if all reach this replica."""
    pairs: list[tuple[Member, Member]] = [
        (asker, holder)
        for asker in view.members
        for holder in view.members
        if holder.name in asker.unreached and post.sender in (asker.sender, holder.sender)
    ]
    if not pairs:
        return ""
    asker, holder = pairs[0]
    return (
        f". Replica {get_replica(asker.sender)} gets no answer from replica "
        f"{get_replica(holder.sender)} at {holder.address}. Unless that one is stopped or busy, "
        "check its `listen` and any firewall"
    )


def _name_replicas(senders: list[int]) -> str:
    numbers = ", ".join(str(get_replica(sender)) for sender in senders)
    return f"replica{'s' * (len(senders) > 1)} {numbers}"
