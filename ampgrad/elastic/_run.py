"""One replica's side of a run: when it sends, receives, waits and starts again."""

import atexit
import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import optax

from ampgrad._base.trees import Tree
from ampgrad._step.between import Now
from ampgrad.elastic import _records, _waiting
from ampgrad.elastic._clock import Pace, Reading
from ampgrad.elastic._courier import Courier, Post, Rules, View
from ampgrad.elastic._records import Member
from ampgrad.elastic._replica import Replica, Sent, get_arrival, get_message
from ampgrad.elastic._waiting import Obstacle, log

Params = TypeVar("Params")

_TOGETHER = "To end together, loop while run.steps is below the total"
_OTHER_BITS = (
    "has another anchor than the others. Its hardware may be faulty, or may round `outer` "
    "differently. Of two replicas, either may be the wrong one"
)


class Run:
    """One replica's place in a run, from `join`.

    The end of its `with` block tells the others that training is complete, so that they no longer
    wait for a quorum. To leave before that, call `close`, or let an exception end the block.
    """

    def __init__(self, replica: Replica, params: Tree, courier: Courier, rules: Rules) -> None:
        self._replica, self._courier, self._rules = replica, courier, rules
        self._params: Tree = params
        self._post, self._pace = Post(_records.draw_sender(rules.replica)), Pace()
        self._members: tuple[int, ...] = ()
        self._phase, self._stranded_at, self._attendance = "joined", -1, _waiting.Attendance(rules)
        # The rounds below `_owed` carry this replica's steps up to `_sent_at`, on the run's clock.
        self._owed, self._sent_at, self._was_hurried = 0, -1, False
        self._process = os.getpid()
        atexit.register(self.close)

    @property
    def steps(self) -> int:
        """The run's clock, in steps. It leaps when this replica is slower than others, or late.

        If not every call of `exchange` follows one step, as with `accumulate`, it may be one call
        late between syncs.
        """
        return self._pace.steps

    @property
    def rounds(self) -> int:
        """The rounds that this replica's anchor has taken in. Each syncs one fragment."""
        return self._post.received

    @property
    def members(self) -> tuple[int, ...]:
        """The numbers of the replicas that took part in the last round that this one received."""
        return self._members

    def initial(self) -> tuple[optax.Params, optax.OptState]:
        """A fresh state, as the target for restoring a checkpoint.

        Returns:
            The params that `join` was given, and a state for them.
        """
        self._require("initial", "joined")
        return self._params, self._replica.init(self._params)

    def start(
        self, saved: tuple[optax.Params, optax.OptState] | None = None
    ) -> tuple[optax.Params, optax.OptState]:
        """Waits for a quorum, and takes the newest state that any replica has.

        Args:
            saved: The params and the state from this replica's last checkpoint, if it has one.

        Returns:
            The params and the state to train on: fresh, as saved, or fetched from a live replica.
        """
        self._require("start", "joined")
        if not (saved is None or (isinstance(saved, tuple | list) and len(saved) == 2)):
            raise TypeError(f"saved is a {type(saved).__name__}. Pass (params, opt_state).")
        now = self._replica.check(*(self.initial() if saved is None else saved))
        frozen = self._replica.hash_frozen(now)
        self._post = self._post._replace(frozen=frozen, has_saved=bool(saved))
        now = self._seek(now, self._replica.read(now).received)
        self._params, self._phase = None, "training"
        # Compiling the first step may take long, and nobody can fetch this state meanwhile.
        self._linger(now, lambda _, x: x.is_seeking)
        return now

    def exchange(self, params: Params, opt_state: optax.OptState) -> tuple[Params, optax.OptState]:
        """Sends and receives whatever is due. Call it after every step.

        Between syncs it returns its arguments, and lets the device run one step ahead of the host.

        Args:
            params: The params after the step.
            opt_state: The state after the step.

        Returns:
            The params and the state to go on with.
        """
        self._require("exchange", "training")
        self._courier.note_step()
        self._was_hurried = False
        if self._post.sizes:
            self._pace.follow(self._replica.counters(opt_state))
            if not self._has_work():
                with self._attendance.between_steps():
                    return params, opt_state
        now = self._replica.check(params, opt_state)
        jax.block_until_ready(now)  # The step's time includes the device's.
        with self._attendance.between_steps():
            return self._advance(now, drains=False)

    def finish(self, params: Params, opt_state: optax.OptState) -> tuple[Params, optax.OptState]:
        """Ends the training: syncs what is left, so that all replicas return one model.

        It applies an open window, and syncs each fragment that has steps since it was last sent,
        with no delay and no mixing. While other replicas still step, it waits and takes in their
        rounds, for at most `timeout`.

        Args:
            params: The params after the last step.
            opt_state: The state after the last step.

        Returns:
            The shared model as the params, and the state.
        """
        self._require("finish", "training")
        now = self._flush(self._replica.check(params, opt_state))
        self._note_steps(self._replica.read(now))
        if self._replica.is_settled(now):
            self._owed = 0
        now = self._outlast(self._advance(now, drains=True))
        now, anchor = self._replica.rewind(now)
        self._tell(pending=())
        end = self._end(now, anchor).end
        if end and end.round != self.rounds:
            self._warn(
                f"ends after {self.rounds} rounds, and another after {end.round}. {_TOGETHER}"
            )
        elif end and end.anchor not in (0, anchor):
            self._warn(_OTHER_BITS)
        return self._replica.settle(now)

    def close(self) -> None:
        """Leaves the run as if this replica had died: the others go on, or wait for a new one."""
        # A forked worker that exits must not take its parent out of the run.
        if self._phase != "closed" and os.getpid() == self._process:
            self._phase = "closed"
            atexit.unregister(self.close)
            self._courier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self):
            if error is None and self._phase == "training" and os.getpid() == self._process:
                self._end(None, 0)

    def _require(self, method: str, phase: str) -> None:
        if self._phase != phase:
            why = {
                "joined": "before start()",
                "finished": "after finish()",
                "closed": "once closed",
            }
            raise RuntimeError(
                f"{method}() cannot be called {why.get(self._phase, 'after start()')}. Within the "
                "block of join(), call start() once, exchange() after each step, and then finish()."
            )

    def _tell(self, **changes: Any) -> None:
        self._post = self._post._replace(**changes)
        self._courier.tell(self._post)

    def _has_work(self) -> bool:
        view, post = self._courier.get_view(), self._post
        if _waiting.is_cut_off(view, post) or view.is_asked or post.snapshot is not None:
            return True
        if self._stranded_at == post.received:
            return not _waiting.is_stranded(view, post, self._rules.quorum)
        arrival = get_arrival(post.pending[0]) if post.pending else math.inf
        return self._pace.may_reach(arrival) or self._find_goal(view) is not None

    def _find_goal(self, view: View, *, drains: bool = False) -> int | None:
        """Returns the step at which others sent what this replica sends next, if it must follow."""
        round = self._post.received + len(self._post.pending)
        if decision := view.decisions.get(round):
            return decision.steps
        offers = (offer[2] for x in view.peers if (offer := x.offer(round)))
        return max(offers, default=None) if drains or not self._rules.lockstep else None

    def _note_steps(self, reading: Reading) -> None:
        """Notes that each fragment has something to send again, if there was a step."""
        if reading.steps != self._sent_at:
            self._owed, self._sent_at = reading.sent + self._rules.fragments, reading.steps

    def _flush(self, now: Now) -> Now:
        """Applies the open window, unless the others' last sync cut it short.

        Such a window is not worth another outer step.
        """
        flushed = now if self._was_hurried else self._replica.flush(now)
        if flushed is None:
            self._warn("cannot apply its open window, which stays in the state. Pass flush=True")
        return flushed or now

    def _advance(self, now: Now, *, drains: bool) -> Now:
        """Sends and receives all that is due.

        If it `drains`, the params stay, so that their steps beside a transfer are sent too.
        """
        reading = self._pace.set(self._replica.read(now), has_stepped=not drains)
        expected = self.rounds, self.rounds + len(self._post.pending)
        if (reading.received, reading.sent) != expected:
            raise ValueError(
                f"opt_state has sent {reading.sent} rounds and received {reading.received}, but "
                f"this replica {expected[1]} and {expected[0]}. Step on what exchange() returned. "
                "To go back to a checkpoint, join again and pass it to start()."
            )
        self._note_steps(reading)
        if not self._post.sizes:
            self._tell(sizes=tuple(self._replica.warm_up(now)))
        # However fast the others are, this one gets to step.
        hurries = math.inf if drains else self._rules.fragments
        while True:
            view = self._courier.get_view()
            pending, reading = self._post.pending, self._pace.reading
            if _waiting.is_cut_off(view, self._post):
                if view.generation == self._post.generation:
                    self._attendance.note_round(view, self._post, counts=False)
                with self._attendance.catching_up():
                    now = self._seek(now, self.rounds + 1)
                continue
            self._serve(now, view)
            goal = self._find_goal(view, drains=drains)
            is_behind = goal is not None and reading.sent in view.decisions
            is_due = reading.sent < self._owed if drains else reading.is_due
            sends = is_due or is_behind or (goal is not None and hurries > 0)
            must_wait = len(pending) == self._rules.fragments if sends else drains
            if pending and (must_wait or reading.steps >= get_arrival(pending[0])):
                view = self._wait(now, _waiting.check_receiving)
                if _waiting.is_stranded(view, self._post, self._rules.quorum):
                    if self._stranded_at != self.rounds:
                        self._warn(
                            f"no longer syncs, because the others have finished. {_TOGETHER}"
                        )
                    self._stranded_at = self.rounds
                    return now
                if not _waiting.is_cut_off(view, self._post):
                    now = self._receive(now, pending[0], view, moves=not drains)
            elif sends:
                hurries -= not is_behind
                now = self._send(now, reading, goal, is_idle=drains and not is_due)
            else:
                return now
            self._pace.set(self._replica.read(now))

    def _outlast(self, now: Now) -> Now:
        """Follows the rounds of those that still step, so that they keep their quorum."""
        self._tell(is_done=True)
        deadline = time.monotonic() + self._rules.timeout

        def is_over() -> bool:
            return bool(self._post.pending) or time.monotonic() > deadline

        def has_round(view: View) -> bool:
            is_cut_off = _waiting.is_cut_off(view, self._post)
            return is_cut_off or self._find_goal(view, drains=True) is not None

        def is_awaited(view: View, other: Member) -> bool:
            is_ahead = other in view.peers and other.sent > self.rounds
            return (is_ahead or not other.is_done) and not (is_over() or has_round(view))

        while has_round(self._linger(now, is_awaited)) and not is_over():
            now = self._advance(now, drains=True)
        return now

    def _send(self, now: Now, reading: Reading, goal: int | None, *, is_idle: bool) -> Now:
        if goal is not None and goal > reading.steps:
            now = self._replica.skip_to(now, goal)
            reading = self._replica.read(now)
            self._sent_at, self._was_hurried = reading.steps, True
        now, sent = self._replica.send(now, reading, self._post.sender, is_idle=is_idle)
        self._tell(pending=(*self._post.pending, sent))
        return now

    def _receive(self, now: Now, sent: Sent, view: View, *, moves: bool) -> Now:
        round, decision = sent.round, view.decisions[sent.round]
        has_other_bits = decision.anchor != get_message(sent).header.anchor
        counts = self._post.sender in decision.senders
        if has_other_bits:
            self._warn(_OTHER_BITS)
        elif not get_message(sent).header.is_idle:
            self._attendance.note_round(view, self._post, counts=counts)
        if has_other_bits:
            return self._seek(now, round + 1)
        if round in view.lost:
            with self._attendance.catching_up():
                return self._seek(now, round + 1)
        messages = [view.held[round, sender] for sender in decision.senders]
        now, is_healed = self._replica.receive(now, sent, messages, moves=moves)
        self._members = tuple(map(_records.get_replica, decision.senders))
        self._tell(
            received=round + 1,
            pending=self._post.pending[1:],
            is_catching_up=self._post.is_catching_up and not counts,
        )
        has_donor = decision.senders != [self._post.sender]
        return self._seek(now, round + 1) if is_healed and has_donor else now

    def _seek(self, now: Now, earliest: int) -> Now:
        """Enters the latest generation: with its own state if that begins it, or with another's."""
        now, anchor = self._replica.rewind(now)
        self._tell(
            sender=_records.draw_sender(self._rules.replica),
            seeks=earliest,
            anchor=anchor,
            received=self._replica.read(now).received,
            pending=(),
            snapshot=None,
            is_catching_up=bool(self._post.sizes),
        )
        view = self._wait(now, _waiting.check_entering)
        if view.origin and view.origin.frozen != self._post.frozen:
            self.close()
            raise ValueError(
                "The params that `trainable` freezes differ from the run's, and are never sent. "
                "Load the same frozen weights on every replica."
            )
        if view.snapshot and not view.is_origin:
            now = self._replica.catch_up(now, view.snapshot)
            self._owed, self._sent_at = 0, view.snapshot.header.steps
            if self._phase == "joined" and self._post.has_saved and not view.snapshot.header.round:
                self._warn("gives up its checkpoint for another replica's state of round 0")
        elif view.is_setback:
            self._warn(f"goes on from round {self.rounds}, since nobody has the run's later state")
        reading = self._pace.set(self._replica.read(now))
        self._owed = min(self._owed, reading.sent + self._rules.fragments)
        self._tell(generation=view.generation, seeks=None, received=reading.received)
        self._wait(now, lambda *_: None)
        how = "its own" if view.is_origin else "a fetched"
        log.info("Replica %d enters round %d with %s state.", self._rules.replica, self.rounds, how)
        return now

    def _serve(self, now: Now | None, view: View) -> None:
        if view.post is self._post and self._post.seeks is None:
            if self._post.snapshot is not None:
                self._tell(snapshot=None)
            elif view.is_asked and now is not None:
                self._tell(snapshot=self._replica.take_snapshot(now))

    def _wait(self, now: Now | None, find: Callable[[View, Post, int], Obstacle | None]) -> View:
        view, reporter = self._courier.get_view(), _waiting.Reporter(self._rules)
        while True:
            obstacle = Obstacle(f"its store: {view.trouble}", True) if view.trouble else None
            if view.post is self._post:
                if (obstacle := find(view, self._post, self._rules.quorum)) is None:
                    return view
                self._serve(now, view)
            reporter.note(obstacle)
            view = self._courier.await_view()

    def _linger(self, now: Now | None, needs: Callable[[View, Member], bool]) -> View:
        """Stays at hand for those that need it, until they stand still for the grace time."""
        view, seen, deadline = self._courier.get_view(), None, time.monotonic() + self._rules.grace
        while time.monotonic() < deadline:
            if view.post is self._post:
                needy = [
                    (x.sender, x.received, x.progress, x.pulse)
                    for x in view.members
                    if needs(view, x)
                ]
                if not needy:
                    break
                if needy != seen:
                    seen, deadline = needy, time.monotonic() + self._rules.grace
                self._serve(now, view)
            view = self._courier.await_view()
        return view

    def _end(self, now: Now | None, anchor: int) -> View:
        """Tells the others not to wait. Without `now`, it can give them only messages."""
        rounds, self._phase = self.rounds + len(self._post.pending), "finished"
        if self._post.pending:  # The others may need this one for their quorum.
            own = self._post.sender
            self._linger(now, lambda view, x: x.sender == own and rounds - 1 not in view.decisions)
        self._tell(anchor=anchor, has_finished=True)
        self._wait(now, lambda *_: None)  # Only the store can tell that this is still one run.

        def needs(_: View, other: Member) -> bool:
            if other.is_seeking:
                return now is not None
            return other.received < rounds and other.sender != self._post.sender

        return self._linger(now, needs)

    def _warn(self, what: str) -> None:
        log.warning("Replica %d %s.", self._rules.replica, what)
