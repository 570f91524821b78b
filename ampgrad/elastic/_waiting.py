"""What a replica waits for, and how it says so."""

import logging
import math
import time
from typing import NamedTuple

from ampgrad.elastic._courier import Post, Rules, View
from ampgrad.elastic._roster import get_replica

log = logging.getLogger("ampgrad.elastic")

_QUIET_SECONDS, _SECONDS_BETWEEN_REMINDERS = 1, 60


class Obstacle(NamedTuple):
    what: str
    is_urgent: bool = False  # Otherwise it is part of any round, until it outlasts the grace time.


def check_receiving(view: View, post: Post, quorum: int) -> Obstacle | None:
    """Returns what keeps the replica from receiving its next round, if anything."""
    round = post.received
    if view.generation != post.generation or round in view.lost or is_stranded(view, post, quorum):
        return None
    if decision := view.decisions.get(round):
        missing = [x for x in decision.senders if (round, x) not in view.held]
        return Obstacle(f"the messages of {_name_replicas(missing)}") if missing else None
    training = [x for x in view.peers if x.is_training]
    if len(training) < quorum:
        return Obstacle(f"a quorum: {len(training)} of min_replicas={quorum} are training", True)
    late = [x.sender for x in training if not x.offer(round)]
    return Obstacle(f"{_name_replicas(late)} to send round {round}" if late else f"round {round}")


def is_stranded(view: View, post: Post, quorum: int) -> bool:
    """Whether a round lacks its quorum because others have finished, so that waiting is futile."""
    is_open = view.generation == post.generation and post.received not in view.decisions
    return bool(view.end and is_open and sum(x.is_training for x in view.peers) < quorum)


def check_entering(view: View, post: Post, quorum: int) -> Obstacle | None:
    """Returns what keeps the replica from entering the latest generation, if anything."""
    if view.is_origin or view.snapshot:
        return None
    if donors := [x.sender for x in view.peers if not x.is_seeking]:
        return Obstacle(f"the state of {_name_replicas(donors)}")
    if view.end and post.generation == view.generation and view.end.round > post.received:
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


def _name_replicas(senders: list[int]) -> str:
    numbers = ", ".join(str(get_replica(sender)) for sender in senders)
    return f"replica{'s' * (len(senders) > 1)} {numbers}"
