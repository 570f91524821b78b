"""What a replica computes when it sends a fragment, receives one, or starts again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad._base import axes, counters, dtypes, finite, memory, noise, norms, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._state import slots
from ampgrad._step.between import Between, Now
from ampgrad._step.commit import Move
from ampgrad._step.stack import Stack
from ampgrad._step.trainable import select_trained
from ampgrad._step.transformation import apply_gradients, to_transformation
from ampgrad._sync import constants, halves, heal, resting, vote
from ampgrad._sync.fragments import cut
from ampgrad._sync.halves import Halves, Held, Holdings, Mean
from ampgrad.elastic import _clock, _coding
from ampgrad.elastic._coding import Parts


class Outgoing(NamedTuple):
    parts: Parts
    still: jax.Array  # For each leaf, whether it has nothing to send, as a frozen one never has.
    ballot: vote.Ballot
    factor: jax.Array  # What the changes were multiplied by.
    anchor: jax.Array  # A checksum.
    misses: list[jax.Array]  # Not sent.


class Outcome(NamedTuple):
    """The result of a round, as this replica sees it."""

    steps: Any
    replicas: Any
    counted: Any
    senders: Any  # Those counted, or none if none has weight.
    still: Any
    usual_change: Any
    rank: Any  # -1 if its own message was too late.
    counts: Any
    gain: Any  # What its own message was multiplied by.
    mixes: Any
    was_delayed: Any
    moves: Any  # Whether the params follow the anchor.


class _View(Between):
    def __init__(self, stack: Stack, now: Now) -> None:
        super().__init__(stack, set(), now)
        self.method = self.sync.method
        self.shared = self.shared._replace(model_axes=(), all_axes=())  # No axis is bound here.
        self.anchors = trees.name_leaves(self.state.anchor)
        self.holdings = Holdings(self.state, self.shared.fragments)

    def open(self, index: int, steps: Any, still: dict[Name, jax.Array]) -> tuple[Held, Halves]:
        """Fetches what a fragment holds, for its sync after so many completed `steps`."""
        held, state = memory.fetch(self.holdings[index]), self.state._replace(steps=steps)
        return held, Halves(self.method, self.shared, state, index, held, still)

    def has_sound_local_params(self) -> jax.Array:
        local = [finite.clear_inf(x) for n, x in self.local.items() if n not in self.anchors]
        return collectives.are_finite(local)

    def is_live(self) -> jax.Array:
        shared = {name: self.local[name] for name in self.anchors}
        changes = constants.compute_changes(memory.fetch(self.anchors), shared)
        return collectives.are_finite(changes) & self.has_sound_local_params()


def send(
    stack: Stack, index: int, now: Now, rows: axes.Axes, mean_weight: jax.Array
) -> tuple[Now, Outgoing]:
    """Codes one fragment's change, and marks it as sent."""
    view = _View(stack, now)
    method, is_live = view.method, view.is_live()
    held, sync = view.open(index, view.state.steps, {})
    fragment, residuals, own = sync.fragment, sync.residuals, sync.cut_params(view.local)
    deltas, pieces = sync.propose(own), cut(fragment, held.anchors)
    still = [
        resting.is_at(own[name], pieces[name]) & jnp.all(residuals.get(name, 0) == 0)
        for name in sorted(fragment)
    ]
    still = axes.holds_everywhere(jnp.array(still, bool) | ~is_live, rows)
    weight = view.state.applied_weight[index] if method.rules.weighted else jnp.float32(1)
    if rows:
        deltas, is_live, weight = _average_rows(stack, deltas, is_live, weight, rows)
    rejects = method.rules.outlier_factor is not None
    change = norms.measure_plainly(deltas, ()) if rejects else jnp.float32(0)
    is_live &= finite.is_finite(change)

    factor = jnp.where(mean_weight > 0, weight / jnp.where(mean_weight > 0, mean_weight, 1), 1)
    fed = vote.Vote(is_live, factor=factor).weigh(deltas)
    if method.codec:
        feedback = jnp.float32(method.codec.error_feedback)
        fed |= {name: fed[name] + feedback * x for name, x in residuals.items()}
    parts, misses = _coding.encode(method.codec, trees.zero_unless(is_live, fed))
    ballot = vote.Ballot(is_live, weight, jnp.where(is_live, change, 0))
    checksum = _hash((pieces, held.outer_state))
    now = view.replace_state(_clock.count_sending(view.sync, index, view.state))
    return now, Outgoing(parts, still, ballot, factor, checksum, misses)


def _average_rows(
    stack: Stack, deltas: Leaves, is_live: jax.Array, weight: jax.Array, rows: axes.Axes
) -> tuple[Leaves, jax.Array, jax.Array]:
    """Returns the change, the liveness and the weight of a replica's local rows as one."""
    rules = stack.syncs[0].method.rules._replace(outlier_factor=None)
    voted = vote.cast(rules, {}, is_live, weight, None, rows, ())
    deltas, live = collectives.average_live(voted.weigh(deltas), is_live, rows)
    if rules.weighted:
        weight = axes.psum(jnp.where(is_live, weight, 0), rows)
        # Rows that reduce their gradients each hold the weight of all.
        weight = weight / jnp.maximum(live, 1) if stack.reduced_over else weight
    return deltas, live > 0, weight


def receive(
    stack: Stack,
    index: int,
    now: Now,
    rows: axes.Axes,
    total: Parts,
    misses: list[jax.Array],
    seen: Outcome,
) -> tuple[Now, jax.Array]:
    """Takes in a round's mean. Also returns whether the replica must be healed."""
    view = _View(stack, now)
    method, fragment = view.method, view.shared.fragments[index]
    still = {name: seen.still[place] for place, name in enumerate(sorted(fragment))}
    held, sync = view.open(index, seen.steps - 1, still)
    view.holdings[index] = new = sync.absorb(_finish_mean(view, sync, total, misses, seen, still))

    own = halves.select(fragment, view.local)
    mix = None if method.mix is None else jnp.where(seen.mixes, method.mix, 0)
    moved = halves.arrive(view.shared, fragment, cut(fragment, new.anchors), mix, own)
    pieces = cut(fragment, own), cut(fragment, held.anchors)
    stays = {
        name: ~(((seen.counted > 0) | seen.was_delayed) & seen.moves)
        | (still[name] & (seen.counts | resting.is_at(pieces[0][name], pieces[1][name])))
        for name in fragment
    }
    targets = resting.put_back(stays, own, moved)

    is_live = view.is_live()
    state = slots.put(
        view.holdings.store_in(view.state),
        replicas=seen.replicas,
        rounds=counters.increment(view.state.rounds),
        broken_replicas=axes.psum((~is_live).astype(jnp.int32), rows),
    ).set_left_out(seen.replicas - seen.counted)
    state = halves.end_first_period(method, state, index == len(view.shared.fragments) - 1)
    must_heal = jnp.array(False)
    if method.rules.heals:
        is_sound = is_live & heal.is_sound(memory.fetch(heal.select_copied(state.inner_state)))
        is_sound = axes.holds_everywhere(is_sound, rows) & (seen.counts | (seen.rank < 0))
        must_heal = ~is_sound & axes.holds_everywhere(view.has_sound_local_params(), rows)
    return view.commit(Move(targets, {}, {}, {}, seen.moves), state), must_heal


def _finish_mean(
    view: _View, sync: Halves, total: Parts, misses: list[jax.Array], seen: Outcome, still: Leaves
) -> Mean:
    """Turns the sum of the messages into the mean that a mesh would have made."""
    means, missed = _coding.finish(
        view.method.codec, sync.anchors, total, misses, seen.rank, seen.replicas, seen.gain
    )
    ratio = seen.replicas, jnp.maximum(seen.senders, 1)
    means = {n: x * ratio[0].astype(x.dtype) / ratio[1].astype(x.dtype) for n, x in means.items()}
    means = resting.blank(still, means)
    was_sent = seen.counts & (seen.senders > 0)
    residuals = {
        n: jnp.where(was_sent & ~still[n], x, sync.residuals[n]) for n, x in missed.items()
    }
    exists = (seen.senders > 0) & collectives.are_finite(means)
    return Mean(means, exists, residuals, seen.usual_change, late={})


def restart(stack: Stack, now: Now, _: axes.Axes, heals: jax.Array) -> tuple[Now, None]:
    """Gives up the steps that the replica has not shared."""
    view = _View(stack, now)
    state = heal.count(view.state, heals)
    copied = memory.fetch(heal.select_copied(state.inner_state))
    state = slots.put(
        state,
        broken_replicas=counters.make_zero(),
        applied_weight=optax.tree.zeros_like(state.applied_weight),
        inner_state=trees.replace_leaves(state.inner_state, jax.tree.map(heal.make_usable, copied)),
    )
    return view.commit(Move(_read_anchors(view), {}, {}, {}, True, is_healed=True), state), None


def settle(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, None]:
    """Makes the params the shared model."""
    view = _View(stack, now)
    return view.commit(Move(_read_anchors(view), {}, {}, {}, True), view.state), None


def flush(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, None]:
    return apply_gradients(to_transformation(stack), None, now[1], now[0], flush=True), None


def is_settled(stack: Stack, now: Now, rows: axes.Axes) -> tuple[Now, jax.Array]:
    """Whether the params are the shared model, as nearly as they can hold it."""
    view = _View(stack, now)
    anchors = memory.fetch(view.anchors)
    tolerances = view.shared.tolerances
    coarse = {name: view.local[name] for name in anchors if name in tolerances}
    flags = [resting.is_at(view.local[n], x) for n, x in anchors.items() if n not in tolerances]
    is_near = jnp.array([*flags, resting.are_near(coarse, anchors, tolerances)]).all()
    return now, axes.holds_everywhere(is_near, rows)


def rewind(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, jax.Array]:
    """Makes unreceived rounds due again. Also returns a checksum of the shared state."""
    view = _View(stack, now)
    shared = memory.fetch((view.anchors, view.state.outer))
    return view.replace_state(_clock.rewind(view.sync, view.state)), _hash(shared)


def hash_frozen(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, jax.Array]:
    """Returns a checksum of what `trainable` leaves out, which never travels."""
    trained = trees.name_leaves(select_trained(stack.trainable, now[0]))
    params = trees.name_leaves(now[0])
    return now, _hash([x for n, x in params.items() if n not in trained and dtypes.is_inexact(x)])


def select_snapshot(stack: Stack, now: Now) -> Leaves:
    """Returns what a newcomer takes from a live replica, by its name in the local SGD's state."""
    view = _View(stack, now)
    inner = view.state.inner_state
    local, copied = heal.find_local(inner, view.shared), heal.select_copied(inner)
    options = "rounds", "sent", "anchor", "anchor_rounded", "outer", "usual_change"
    own = slots.keep_options(view.state._replace(inner_state=None), *options)
    return trees.name_leaves(own) | {
        (slots.INNER, *n): x for n, x in copied.items() if n not in local
    }


def _read_anchors(view: _View) -> Leaves:
    """Returns the anchors as params. A frozen param keeps the bits that a narrow anchor lacks."""
    return {
        name: optax.tree.where(
            resting.is_at(view.local[name], x), view.local[name], dtypes.widen(x)
        )
        for name, x in memory.fetch(view.anchors).items()
    }


def _hash(tree: Tree) -> jax.Array:
    """Returns a checksum of two integer sums, which no sharding can round differently."""

    def to_words(leaf: jax.Array) -> list[jax.Array]:
        if not dtypes.is_inexact(leaf):
            return [(jax.random.key_data(leaf) if dtypes.is_key(leaf) else leaf).astype(jnp.uint32)]
        parts = dtypes.split_complex(dtypes.widen(leaf))
        return [lax.bitcast_convert_type(x, jnp.uint32) for x in parts]

    def sum_salted(place: int, x: jax.Array) -> jax.Array:
        salts = (noise.draw_bits(x.shape, jnp.uint32(2 * place + half)) for half in range(2))
        return jnp.stack([noise.scramble(x ^ salt).sum(dtype=jnp.uint32) for salt in salts])

    arrays = [x for leaf in jax.tree.leaves(tree) for x in to_words(leaf)]
    return sum((sum_salted(*entry) for entry in enumerate(arrays)), jnp.zeros(2, jnp.uint32))
