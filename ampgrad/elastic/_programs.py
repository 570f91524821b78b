"""What a replica computes when it sends a fragment, receives one, or starts again."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad import _compact
from ampgrad._api.transformation import apply_gradients, transformation_of
from ampgrad._base import axes, counters, dtypes, finite, memory, noise, norms, trees
from ampgrad._base.trees import Leaves, Tree
from ampgrad._comm import collectives
from ampgrad._parts.sync import constants, heal, how, resting, skips, vote
from ampgrad._parts.sync.what import cut, pasted
from ampgrad._state import ROUNDS, LocalSGDState, with_layer
from ampgrad._step.between import Between, Now
from ampgrad._step.stack import Stack
from ampgrad._step.trainable import trained_params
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
    """Of a round, as this replica sees it."""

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
        self.options = self.state.options
        self.anchors = trees.by_name(self.options["anchor"])
        self.residuals = _compact.stored(self.options.get("residual"))

    def held(self, index: int) -> tuple[Leaves, Leaves, Tree]:
        """A fragment's whole anchors and residuals, and its outer state."""
        fragment, outer = self.shared.fragments[index], self.options.get("outer")
        anchors = {name: self.anchors[name] for name in fragment}
        residuals = {name: x for name, x in self.residuals.items() if name in fragment}
        return memory.fetched((anchors, residuals, outer and outer[index]))

    @functools.cached_property
    def changes(self) -> Leaves:
        return constants.changes(
            memory.fetched(self.anchors), {n: self.local[n] for n in self.anchors}
        )

    def has_sound_local_params(self) -> jax.Array:
        local = [finite.without_inf(x) for n, x in self.local.items() if n not in self.anchors]
        return collectives.all_finite(local)

    def is_live(self) -> jax.Array:
        return collectives.all_finite(self.changes) & self.has_sound_local_params()


def send(
    stack: Stack, index: int, now: Now, rows: axes.Axes, mean_weight: jax.Array
) -> tuple[Now, Outgoing]:
    view = _View(stack, now)
    merge, fragment = view.sync.merge, view.shared.fragments[index]
    anchors, residuals, outer_state = view.held(index)
    deltas, residuals = cut(fragment, view.changes), cut(fragment, _compact.load(residuals))
    own, pieces, is_live = cut(fragment, view.local), cut(fragment, anchors), view.is_live()
    still = [
        resting.is_at(own[name], pieces[name]) & jnp.all(residuals.get(name, 0) == 0)
        for name in sorted(fragment)
    ]
    still = axes.everywhere(jnp.array(still, bool) | ~is_live, rows)
    weight = view.options["applied_weight"][index] if merge.rules.weighted else jnp.float32(1)
    if rows:
        deltas, is_live, weight = _of_all_rows(stack, deltas, is_live, weight, rows)
    rejects = merge.rules.outlier_factor is not None
    change = norms.plain_norm(deltas, ()) if rejects else jnp.float32(0)
    is_live &= finite.each(change)

    factor = jnp.where(mean_weight > 0, weight / jnp.where(mean_weight > 0, mean_weight, 1), 1)
    fed = vote.Vote(is_live, factor=factor).weighed(deltas)
    if merge.codec:
        feedback = jnp.float32(merge.codec.error_feedback)
        fed |= {name: fed[name] + feedback * x for name, x in residuals.items()}
    parts, misses = _coding.encoded(merge.codec, trees.zero_unless(is_live, fed))
    ballot = vote.Ballot(is_live, weight, jnp.where(is_live, change, 0))
    state = trees.typed_like(_clock.after_sending(view.sync, index, view.state), view.state)
    outgoing = Outgoing(parts, still, ballot, factor, _checksum((pieces, outer_state)), misses)
    return (now[0], with_layer(now[1], state)), outgoing


def _of_all_rows(
    stack: Stack, deltas: Leaves, is_live: jax.Array, weight: jax.Array, rows: axes.Axes
) -> tuple[Leaves, jax.Array, jax.Array]:
    rules = stack.syncs[0].merge.rules._replace(outlier_factor=None)
    voted = vote.cast(rules, {}, is_live, weight, None, rows, ())
    deltas, live = collectives.live_mean(voted.weighed(deltas), is_live, rows)
    if rules.weighted:
        weight = axes.total(jnp.where(is_live, weight, 0), rows)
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
    """Also returns whether the replica must be healed."""
    view = _View(stack, now)
    merge, fragment, options = view.sync.merge, view.shared.fragments[index], dict(view.options)
    anchors, residuals, outer_state = view.held(index)
    before = cut(fragment, jax.tree.map(dtypes.widened, anchors)), _compact.unpacked(outer_state)
    still = {name: seen.still[place] for place, name in enumerate(sorted(fragment))}
    means, missed = _coding.finished(
        merge.codec, before[0], total, misses, seen.rank, seen.replicas, seen.gain
    )
    ratio = seen.replicas, jnp.maximum(seen.senders, 1)
    means = {n: x * ratio[0].astype(x.dtype) / ratio[1].astype(x.dtype) for n, x in means.items()}
    means = resting.blanked(still, means)

    context = _context(view, seen.steps - 1)
    has_mean = (seen.senders > 0) & collectives.all_finite(means)
    blank = resting.blanked(still, before[0]), before[1]
    after = how.stepped(merge, context, blank, blank[0], means, has_mean, context.anchor_rounded)
    after = resting.put_back(still, before[0], after[0]), after[1]
    new_anchors, outer_state = how.stored(merge, context, fragment, anchors, outer_state, after)
    options["anchor"] = trees.replaced(options["anchor"], new_anchors)
    if "outer" in options:
        options["outer"] = (*options["outer"][:index], outer_state, *options["outer"][index + 1 :])
    if missed:
        whole = _compact.load(residuals)
        old = cut(fragment, whole)
        was_sent = {name: seen.counts & (seen.senders > 0) & ~still[name] for name in missed}
        new = {name: jnp.where(was_sent[name], x, old[name]) for name, x in missed.items()}
        residuals = _compact.store(
            residuals, pasted(fragment, whole, new), seen.steps - 1, signed=residuals
        )
        options["residual"] = _compact.with_stored(options["residual"], residuals)

    own = {name: view.local[name] for name in fragment}
    mix = None if merge.mix is None else jnp.where(seen.mixes, merge.mix, 0)
    moved = how.arrive(merge._replace(mix=mix), fragment, context, new_anchors, own)
    pieces = cut(fragment, own), cut(fragment, anchors)
    stays = {
        name: ~(((seen.counted > 0) | seen.was_delayed) & seen.moves)
        | (still[name] & (seen.counts | resting.is_at(pieces[0][name], pieces[1][name])))
        for name in fragment
    }
    targets = resting.put_back(stays, own, moved)

    is_live = view.is_live()
    options[ROUNDS] = counters.incremented(options[ROUNDS])
    options["broken_replicas"] = axes.total((~is_live).astype(jnp.int32), rows)
    if "usual_change" in options:
        options["usual_change"] = options["usual_change"].at[index].set(seen.usual_change)
    if "anchor_rounded" in options and index == len(view.shared.fragments) - 1:
        options["anchor_rounded"] = jnp.array(False)
    state = view.state._replace(options=options, replicas=seen.replicas)
    state = skips.with_lost(state, seen.replicas - seen.counted)
    must_heal = jnp.array(False)
    if merge.rules.heals:
        is_sound = is_live & heal.is_sound(memory.fetched(heal.copied(state.inner_state)))
        is_sound = axes.everywhere(is_sound, rows) & (seen.counts | (seen.rank < 0))
        must_heal = ~is_sound & axes.everywhere(view.has_sound_local_params(), rows)
    return view.stored(state, targets, {}, seen.moves, False), must_heal


def restart(stack: Stack, now: Now, _: axes.Axes, heals: jax.Array) -> tuple[Now, None]:
    """Gives up the steps that the replica has not shared."""
    view = _View(stack, now)
    options = dict(view.options, broken_replicas=counters.zero())
    if "applied_weight" in options:
        options["applied_weight"] = jnp.zeros_like(options["applied_weight"])
    if "healed" in options:
        options["healed"] = counters.incremented(options["healed"], heals)
    usable = jax.tree.map(heal.usable, memory.fetched(heal.copied(view.state.inner_state)))
    inner = trees.replaced(view.state.inner_state, usable)
    state = view.state._replace(options=options, inner_state=inner)
    return view.stored(state, _anchored(view), {}, True, True), None


def settle(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, None]:
    """Makes the params the shared model."""
    view = _View(stack, now)
    return view.stored(view.state, _anchored(view), {}, True, False), None


def flush(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, None]:
    return apply_gradients(transformation_of(stack), None, now[1], now[0], flush=True), None


def is_settled(stack: Stack, now: Now, rows: axes.Axes) -> tuple[Now, jax.Array]:
    """Whether the params are the shared model, as nearly as they can hold it."""
    view = _View(stack, now)
    anchors = memory.fetched(view.anchors)
    shares = resting.precision(stack.masters and stack.masters.storage, view.leaves.params)
    coarse = {name: view.local[name] for name in anchors if name in shares}
    flags = [resting.is_at(view.local[n], x) for n, x in anchors.items() if n not in shares]
    is_near = jnp.array([*flags, resting.are_near(coarse, anchors, shares)]).all()
    return now, axes.everywhere(is_near, rows)


def rewind(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, jax.Array]:
    """Also returns a checksum of all that the replicas share."""
    view = _View(stack, now)
    state = trees.typed_like(_clock.rewound(view.sync, view.state), view.state)
    shared = memory.fetched((view.anchors, view.options.get("outer")))
    return (now[0], with_layer(now[1], state)), _checksum(shared)


def frozen(stack: Stack, now: Now, _: axes.Axes) -> tuple[Now, jax.Array]:
    """A checksum of what `trainable` leaves out, which never travels."""
    trained = trees.by_name(trained_params(stack.trainable, now[0]))
    params = trees.by_name(now[0])
    return now, _checksum(
        [x for n, x in params.items() if n not in trained and dtypes.is_inexact(x)]
    )


def shared_leaves(stack: Stack, now: Now) -> Leaves:
    """What a newcomer takes from a live replica, by its name in the local SGD's state."""
    view = _View(stack, now)
    keys = {ROUNDS, "sent", "anchor", "anchor_rounded", "outer", "usual_change"}
    options = {key: x for key, x in view.options.items() if key in keys}
    inner = view.state.inner_state
    local = heal.of_local_params(inner, view.shared.params, set(view.anchors))
    copied = {("inner_state", *n): x for n, x in heal.copied(inner).items() if n not in local}
    own: LocalSGDState = view.state._replace(options=options, inner_state=None)
    return trees.by_name(own) | copied


def _anchored(view: _View) -> Leaves:
    """A frozen param keeps the bits that a narrow anchor lacks."""
    return {
        name: optax.tree.where(
            resting.is_at(view.local[name], x), view.local[name], dtypes.widened(x)
        )
        for name, x in memory.fetched(view.anchors).items()
    }


def _context(view: _View, completed_steps: jax.Array) -> how.Context:
    return how.Context(
        is_live=jnp.array(True),
        completed_steps=completed_steps,
        anchor_tree=view.options["anchor"],
        anchors_differ=False,
        anchor_rounded=view.options.get("anchor_rounded", False),
        model_axes=(),
        narrow=view.shared.narrow_dtypes,
        precision={},
        checks_result=view.stack.checks_result,
        is_applied=True,
        all_axes=(),
        after=(),
    )


def _checksum(tree: Tree) -> jax.Array:
    """Two sums of integers, which no sharding can round differently."""

    def words(leaf: jax.Array) -> list[jax.Array]:
        if not dtypes.is_inexact(leaf):
            return [(jax.random.key_data(leaf) if dtypes.is_key(leaf) else leaf).astype(jnp.uint32)]
        parts = dtypes.real_parts(dtypes.widened(leaf))
        return [lax.bitcast_convert_type(x, jnp.uint32) for x in parts]

    def sums(place: int, x: jax.Array) -> jax.Array:
        salts = (noise.bits(x.shape, jnp.uint32(2 * place + half)) for half in range(2))
        return jnp.stack([noise.mixed(x ^ salt).sum(dtype=jnp.uint32) for salt in salts])

    arrays = [x for leaf in jax.tree.leaves(tree) for x in words(leaf)]
    return sum((sums(*entry) for entry in enumerate(arrays)), jnp.zeros(2, jnp.uint32))
