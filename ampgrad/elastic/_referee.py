"""When a round can go ahead, and with whom. Any replica may propose that."""

import collections
import time

from ampgrad.elastic._records import Decision, Member

# The rest of the grace time is for agreeing, and for applying the round.
_FRACTION_OF_GRACE = 0.9


class Referee:
    def __init__(self, quorum: int, grace: float) -> None:
        self._quorum, self._patience = quorum, _FRACTION_OF_GRACE * grace
        self._last_change: tuple[object, float] = None, 0.0
        self._left_behind: set[tuple[int, int]] = set()

    def propose(self, round: int, members: list[Member], own: int) -> Decision | None:
        """Returns a round's members, or `None` while it must wait.

        It names only replicas that hold one another's messages, so any of them may then die.
        """
        senders = [x for x in members if x.offer(round)]
        seen = round, [(x.sender, x.progress) for x in senders]
        if seen != self._last_change[0]:
            self._last_change = seen, time.monotonic()
        complete = _select_complete(round, senders, own)
        if len(complete) < self._quorum:
            return None
        awaited = [
            x
            for x in members
            if x not in complete and x.is_training and (x.sender, x.sent) not in self._left_behind
        ]
        if awaited and time.monotonic() < self._last_change[1] + self._patience:
            return None
        offers = {x.sender: offer for x in complete if (offer := x.offer(round))}
        anchors = collections.Counter(anchor for _, anchor, _ in offers.values())
        ((anchor, _),) = anchors.most_common(1)
        chosen = {sender: offer for sender, offer in offers.items() if offer[1] == anchor}
        return Decision(sorted(chosen), anchor, max(steps for *_, steps in chosen.values()))

    def note(self, decision: Decision, members: list[Member]) -> None:
        """Notes who missed a round. Nobody waits for them again until they have sent something."""
        self._left_behind = {
            (x.sender, x.sent)
            for x in members
            if x.is_training and x.sender not in decision.senders
        }


def _select_complete(round: int, senders: list[Member], own: int) -> list[Member]:
    """Drops the replica with the most gaps, until all hold the messages of all."""
    held = {x.sender: {sender for at, sender in x.holds if at == round} for x in senders}
    while held:
        gaps = collections.Counter(
            end for x in held for other in held if other not in held[x] for end in (x, other)
        )
        if not gaps:
            break
        del held[max(gaps, key=lambda x: (gaps[x], len(held.keys() - held[x]), x != own))]
    return [x for x in senders if x.sender in held]
