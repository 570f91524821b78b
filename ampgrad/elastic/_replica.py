"""One replica's part in its rounds, on the host: it runs the programs and reads the messages."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ampgrad._base import trees
from ampgrad._base.trees import Tree
from ampgrad._state.nesting import get_layer, replace_layer
from ampgrad._step import stack as stacks
from ampgrad._step.between import Now
from ampgrad._step.stack import Stack
from ampgrad._step.transformation import to_stack
from ampgrad._sync import vote
from ampgrad._sync.periods import GivenPeriod
from ampgrad._sync.state import LocalSGDState, is_detached
from ampgrad.elastic import _clock, _coding, _description, _message, _placing, _programs
from ampgrad.elastic._clock import Reading
from ampgrad.elastic._message import Header, Message
from ampgrad.elastic._placing import Program

_FEWEST_BALLOTS = 64  # The vote is compiled once for any number up to this.


@dataclasses.dataclass(frozen=True, eq=False)
class Sent:
    """What `Halves.send` returns. Keep it until `Halves.receive`.

    Attributes:
        round: The number of rounds before this one. Each round syncs one fragment.
        delay: The steps to take before receiving it.
    """

    round: int
    delay: int
    _reading: Reading = dataclasses.field(repr=False)
    _settings: int = dataclasses.field(repr=False)
    _sender: int = dataclasses.field(repr=False)
    _is_idle: bool = dataclasses.field(repr=False)
    _outgoing: _programs.Outgoing = dataclasses.field(repr=False)

    @functools.cached_property
    def message(self) -> bytes:
        """For every other replica. The first use waits for the device, in any thread."""
        return self._packed.to_bytes()

    @functools.cached_property
    def _packed(self) -> Message:
        out = self._outgoing
        ballot, factor, anchor = jax.device_get((out.ballot, out.factor, out.anchor))
        names = self._settings, self._sender, self.round, _to_int(anchor), self._reading.steps
        flags = bool(ballot.is_live) and not self._is_idle, self._is_idle
        header = Header(*names, ballot.weight, factor, ballot.change, *flags)
        return _message.pack(header, (out.parts, out.still))


def get_message(sent: Sent) -> Message:
    return sent._packed


def get_arrival(sent: Sent) -> int:
    return sent._reading.steps + sent.delay


class Replica:
    def __init__(self, tx: Any, params: Tree) -> None:
        self._given = _check_stack(to_stack(tx, "tx"))
        self._stack = stack = self._given.detach()
        sync = stack.syncs[0]
        self.fragments, self._rules = sync.timetable.fragments, sync.method.rules
        shapes = jax.tree.map(_to_abstract, params)
        now = shapes, jax.eval_shape(self.init, shapes)
        self._shared = jax.eval_shape(functools.partial(_programs.select_snapshot, stack), now)
        self._structure, self._shapes = jax.tree.structure(now), jax.tree.leaves(shapes)
        self.description = _description.describe(stack, now, self._shared)
        self._settings = _description.digest(self.description)
        self.snapshot_size = _message.count_bytes(self._shared)

        def make_program(fn: Any, *static: Any) -> Program:
            return Program(functools.partial(fn, stack, *static))

        self._send = [make_program(_programs.send, index) for index in range(self.fragments)]
        self._receive = [make_program(_programs.receive, index) for index in range(self.fragments)]
        self._restart, self._rewind = (
            make_program(_programs.restart),
            make_program(_programs.rewind),
        )
        self._settle, self._skip = make_program(_programs.settle), Program(_clock.skip_to)
        self._add = jax.jit(functools.partial(_coding.add, sync.method.codec), donate_argnums=0)
        self._decide = jax.jit(lambda all, usual: vote.decide(self._rules, all, all, usual))
        self.counters = _clock.make_reader(sync)

    def init(self, params: Tree) -> Tree:
        return stacks.init(self._stack, params)

    def check(self, params: Tree, opt_state: Tree) -> Now:
        now = params, opt_state
        if jax.tree.structure(now) != self._structure:
            states = jax.tree.leaves(opt_state, is_leaf=is_detached)
            raise ValueError(
                "The params or the state do not have the structure that they had at first. Pass "
                "the params and then the state."
                if any(map(is_detached, states))
                else "opt_state is not that of a separate replica, so its steps sync by "
                "themselves. Take it from run.start() or Halves.init(), not from tx.init(). To "
                "carry a state over, use ampgrad.adopt."
            )
        if not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(now)):
            raise ValueError(
                "This replica spans several processes, which ampgrad.elastic does not support. "
                "Make each process a replica, without jax.distributed.initialize."
            )
        rows = np.shape(get_layer(opt_state, LocalSGDState).steps)
        if rows and self._stack.model_axes:
            raise ValueError(
                "With `model_axes`, the rows of a replicated state may be shards, which must not "
                "be averaged. Split the model with jax.shard_map or jax.jit instead."
            )
        for (path, x), first in zip(jax.tree.leaves_with_path(params), self._shapes, strict=True):
            if np.shape(x) != rows + first.shape:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {np.shape(x)}, not "
                    f"{rows + first.shape}. Begin with one replica's params, and then replicate "
                    "both them and the state, or neither."
                )
            if (dtype := _to_abstract(x).dtype) != first.dtype:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} is {dtype}, but was {first.dtype} at "
                    "first. Cast the params before you pass them to join or Halves."
                )
        return now

    def read(self, now: Now) -> Reading:
        return Reading.from_counters(self.counters(now[1]))

    def send(
        self,
        now: Now,
        reading: Reading,
        sender: int,
        mean_weight: float = 0,
        *,
        is_idle: bool = False,
    ) -> tuple[Now, Sent]:
        send = self._send[reading.sent % self.fragments]
        now, outgoing = send(now, np.float32(mean_weight if self._rules.weighted else 0))
        return now, Sent(
            reading.sent, reading.delay, reading, self._settings, sender, is_idle, outgoing
        )

    def receive(
        self, now: Now, sent: Sent, messages: Iterable[Message], *, moves: bool = True
    ) -> tuple[Now, bool]:
        """Takes in a round's messages, and also returns whether the replica was healed.

        Without `moves`, only the anchor steps.
        """
        index, own = sent.round % self.fragments, sent._outgoing
        chosen = self._select_round(get_message(sent).header, messages)
        chosen = [x for x in chosen if not x.header.is_idle] or chosen
        headers = [message.header for message in chosen]
        with _placing.use_mesh_of(now):
            voted = self._vote(now, index, headers)
            total, still = None, np.ones(own.still.shape, bool)
            gains = [
                factor / header.factor if header.factor else 1
                for header, factor in zip(headers, voted.factor, strict=False)
            ]
            for message, counts, gain in zip(chosen, voted.counts, gains, strict=False):
                if counts:
                    parts, flags = message.unpack((own.parts, own.still))
                    total = self._add(total, parts, np.float32(gain), np.int32(len(chosen)))
                    still &= flags
            if total is None:
                zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), own.parts)
                total = self._add(None, zeros, np.float32(0), np.int32(1))

        senders = [header.sender for header in headers]
        rank = senders.index(sent._sender) if sent._sender in senders and not sent._is_idle else -1
        outcome = _programs.Outcome(
            steps=np.int32(max(header.steps for header in headers)),
            replicas=np.int32(len(chosen)),
            counted=np.int32(voted.counted),
            senders=np.int32(voted.counted if voted.has_weight else 0),
            still=still & bool(voted.counted),
            usual_change=np.float32(voted.usual_change or 0),
            rank=np.int32(rank),
            counts=np.bool_(rank >= 0 and voted.counts[rank]),
            gain=np.float32(gains[rank]),
            mixes=np.bool_(rank >= 0 and not sent._reading.is_full),
            was_delayed=np.bool_(sent.delay),
            moves=np.bool_(moves),
        )
        now, must_heal = self._receive[index](now, total, own.misses, outcome)
        if self._rules.heals and must_heal:
            return self._restart(now, np.True_)[0], True
        return now, False

    def _select_round(self, own: Header, messages: Iterable[Message]) -> list[Message]:
        """Returns one message from each sender, in an order that is the same on all replicas."""
        chosen: dict[int, Message] = {}
        for message in messages:
            header = message.header
            self._require_own_settings(header, f"Sender {header.sender}")
            if header.round != own.round or header.sender == _message.NO_SENDER:
                continue
            if header.anchor != own.anchor:
                raise ValueError(
                    f"Sender {header.sender} has another anchor in round {own.round}. Start all "
                    "replicas from the same params, and give them the same messages in each "
                    "round. To repair one, pass another's snapshot to catch_up."
                )
            first = chosen.setdefault(header.sender, message)
            if first is not message and first.parts != message.parts:
                raise ValueError(
                    f"Two different messages of round {own.round} have sender={header.sender}. "
                    "Give each replica a number of its own."
                )
        if not chosen:
            raise ValueError(
                f"No message is whole and from round {own.round}. Pass those of all replicas that "
                "count in it, this one's own included."
            )
        return [chosen[sender] for sender in sorted(chosen)]

    def _require_own_settings(self, header: Header, source: str) -> None:
        if header.settings != self._settings:
            raise ValueError(
                f"{source} has another model or other settings. Build all replicas from the same "
                "tx and params, on the same version of JAX."
            )

    def _vote(self, now: Now, index: int, headers: list[Header]) -> vote.Vote:
        size = -(-len(headers) // _FEWEST_BALLOTS) * _FEWEST_BALLOTS
        figures = np.zeros((3, size), np.float32)
        figures[:, : len(headers)] = np.transpose(
            [(x.is_live, x.weight, x.change) for x in headers]
        )
        usual = get_layer(now[1], LocalSGDState).usual_change
        usual = None if usual is None else np.ravel(jax.device_get(usual))[index]
        everyone = vote.Ballot(*jax.device_put((figures[0] > 0, *figures[1:])))
        voted = jax.device_get(self._decide(everyone, usual))
        return voted._replace(factor=np.ones(size) if voted.factor is None else voted.factor)

    def skip_to(self, now: Now, steps: int) -> Now:
        return self._skip(now, np.int32(steps))[0]

    def flush(self, now: Now) -> Now | None:
        """Applies the open window. Returns `None` if that takes several axes or more arguments."""
        stack = self._given
        if not (stack.window and np.any(now[1].micro_step)):
            return now
        inner = (name for sync in stack.syncs[1:] for name in sync.axis_names)
        names = (*stack.within_replica, *inner)[:1] or _placing.ROWS
        with contextlib.suppress(NameError, TypeError):
            return Program(functools.partial(_programs.flush, stack), names)(now)[0]
        return None

    def is_settled(self, now: Now) -> bool:
        return bool(Program(functools.partial(_programs.is_settled, self._stack))(now)[1])

    def settle(self, now: Now) -> Now:
        return self._settle(now)[0]

    def rewind(self, now: Now) -> tuple[Now, int]:
        """Makes unreceived rounds due again. Also returns a checksum of the shared state."""
        now, checksum = self._rewind(now)
        return now, _to_int(checksum)

    def hash_frozen(self, now: Now) -> int:
        return _to_int(Program(functools.partial(_programs.hash_frozen, self._stack))(now)[1])

    def take_snapshot(self, now: Now) -> Message:
        now, anchor = self.rewind(now)
        reading, leaves = self.read(now), trees.name_leaves(get_layer(now[1], LocalSGDState))
        arrays = _placing.fetch_first_row(now, {name: leaves[name] for name in self._shared})
        header = Header(self._settings, _message.NO_SENDER, reading.received, anchor, reading.steps)
        return _message.pack(header, arrays)

    def catch_up(self, now: Now, snapshot: Message) -> Now:
        self._require_own_settings(snapshot.header, "The snapshot")
        state = get_layer(now[1], LocalSGDState)
        old = trees.name_leaves(state)
        new = {
            name: _placing.place_like(np.broadcast_to(x, np.shape(old[name])), old[name])
            for name, x in snapshot.unpack(self._shared).items()
        }
        return self._restart(
            (now[0], replace_layer(now[1], trees.replace_leaves(state, new))), np.False_
        )[0]

    def warm_up(self, now: Now) -> list[int]:
        """Compiles what a round needs before anyone waits for it. Returns the messages' sizes."""
        sizes, reading = [], self.read(now)
        for index in range(self.fragments):
            after, sent = self.send(now, reading._replace(sent=index), 0)
            own = get_message(sent)
            other = own._replace(header=own.header._replace(sender=1))
            jax.block_until_ready(self.receive(after, sent, [own, other]))
            sizes.append(sum(map(len, own.parts)))
        jax.block_until_ready((self.skip_to(now, 0), self.rewind(now)))
        return sizes


def _to_int(checksum: Any) -> int:
    return int.from_bytes(np.asarray(checksum).tobytes(), "little")


def _to_abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        raise TypeError(
            f"params holds a {type(leaf).__name__}. Pass a tree of arrays, such as "
            "nnx.state(model, nnx.Param) or eqx.filter(model, eqx.is_array)."
        )
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(leaf.shape, dtype)


def _check_stack(stack: Stack) -> Stack:
    sync = stack.get_outermost_sync()
    refused = {
        "adaptive_local_sgd": (not isinstance(sync.when, GivenPeriod), "Give local_sgd a period"),
        "eager=True": (sync.method.is_eager, "Hide the transfer with `delay`"),
        "sync_state": (sync.sync_state, "Remove it; a newcomer still gets the moments"),
        "shard_state=True": (stack.window and stack.window.shards_state, "Shard with jax.jit"),
    }
    for setting, (is_on, fix) in refused.items():
        if is_on:
            raise ValueError(f"{setting} needs all replicas in one program. {fix}.")
    return stack
