"""How a sync is applied: what each fragment's replicas send, and what they do with the result."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad import _compact
from ampgrad._base import axes, dtypes, finite, gate, noise, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, compressed
from ampgrad._comm.codecs import Codec
from ampgrad._comm.compressed import Exchanged
from ampgrad._compact import Compaction, Stored
from ampgrad._parts.sync import constants, eager, outer, resting, skips, vote
from ampgrad._parts.sync.what import Fragment, cut, pasted
from ampgrad._parts.sync.when import Events
from ampgrad._state import LocalSGDState


class Merge(NamedTuple):
    axis_names: axes.Axes
    outer: optax.GradientTransformationExtraArgs | None
    codec: Codec | None
    mix: Any  # None if it is known to be 0.
    compaction: Compaction | None  # Of the outer state and the residuals.
    anchor_dtype: Any
    rules: vote.Rules
    is_eager: bool

    @property
    def sends_only_changes(self) -> bool:
        """Then replicas that started apart cannot meet."""
        return self.codec is not None or self.is_eager

    @property
    def keeps_residual(self) -> bool:
        return self.codec is not None and self.codec.keeps_residual


class Context(NamedTuple):
    """What a sync only reads."""

    is_live: jax.Array
    completed_steps: jax.Array
    anchor_tree: Tree  # For its structure, in which the outer optimizer sees a fragment.
    anchors_differ: Any
    anchor_rounded: Any  # What a first anchor lost is no progress, so momentum must not see it.
    model_axes: axes.Axes
    narrow: dict[Name, Any]  # The dtype of each 16-bit param that has no master.
    precision: dict[Name, float]  # Of each param that cannot hold its anchor exactly.
    checks_result: bool
    is_applied: Any  # This replica's step.
    all_axes: axes.Axes
    after: compressed.Flags


class _Held(NamedTuple):
    """What sending changes. Each leaf is whole, also where the fragment has only a piece of it."""

    anchors: Leaves
    residuals: dict[Name, Stored]
    late: Leaves  # With eager updates, the others' share of the last mean.
    outer_state: Tree
    live: jax.Array
    usual_change: jax.Array | None
    is_left_out: jax.Array | None  # Of any fragment in this call. None unless guarded.


def exchange(
    merge: Merge,
    events: Events,
    fragments: list[Fragment],
    context: Context,
    params: Leaves,
    state: LocalSGDState,
) -> tuple[Leaves, LocalSGDState, Any]:
    """The shared params and the state after the events, and whether this replica was left out."""
    params, options, replicas = dict(params), dict(state.options), axes.size(merge.axis_names)
    live = (replicas - jnp.maximum(state.lost_replicas, 0)).astype(jnp.float32)
    anchors, late = (trees.by_name(options.get(key)) for key in ("anchor", "late"))
    residuals = _compact.stored(options.get("residual"))
    outer_states, weights, usual = (
        list(options.get(key, [None] * len(fragments)))
        for key in ("outer", "applied_weight", "usual_change")
    )
    is_left_out = jnp.array(False) if merge.rules.is_guarded else None
    if merge.mix is not None:
        merge = merge._replace(mix=jnp.where(events.is_full, 0, merge.mix))

    for index, fragment in enumerate(fragments):
        is_only_event = len(fragments) == 1 and events.arrives is None
        sends = is_only_event or events.sends[index]
        own = _part(fragment, params)
        held = _Held(
            anchors=_part(fragment, anchors),
            residuals=_part(fragment, residuals),
            late=_part(fragment, late),
            outer_state=outer_states[index],
            live=live,
            usual_change=usual[index],
            is_left_out=is_left_out,
        )
        if not held.anchors:
            average = functools.partial(_average, merge, fragment, context, weights[index])
            own, live = gate.branch(sends, average, (own, live))
        else:
            send = functools.partial(
                _send, merge, events, index, fragment, context, weights[index], own
            )
            held = gate.branch(sends, send, held)
            has_mean = merge.is_eager or held.live > 0
            applies = _both(_both(sends, events.at_once[index]), has_mean)
            applies |= False if events.arrives is None else events.arrives[index]
            move = functools.partial(arrive, merge, fragment, context, held.anchors)
            own = gate.branch(applies, move, own)
            anchors, residuals = anchors | held.anchors, residuals | held.residuals
            late, outer_states[index], live = late | held.late, held.outer_state, held.live
            usual[index], is_left_out = held.usual_change, held.is_left_out
        params |= own

    updated = {
        "anchor": lambda old: trees.replaced(old, anchors),
        "residual": lambda old: _compact.with_stored(old, residuals),
        "late": lambda old: trees.replaced(old, late),
        "outer": lambda _: tuple(outer_states),
        "applied_weight": lambda old: jnp.where(events.sends, 0, old),
        "usual_change": lambda _: jnp.stack(usual),
        "anchors_differ": lambda old: (
            old if merge.sends_only_changes else old & ~events.ends_period
        ),
        "anchor_rounded": lambda old: old & ~events.ends_period,
    }
    options |= {key: update(options[key]) for key, update in updated.items() if key in options}
    state = skips.with_lost(state._replace(options=options), replicas - live.astype(jnp.int32))
    return params, state, is_left_out


def _both(first: Any, second: Any) -> Any:
    """If `first` is known to be false, nothing waits for the collective behind `second`."""
    return first & second if is_traced(first) or first else False


def _part(fragment: Fragment, leaves: Leaves) -> Leaves:
    return {name: leaves[name] for name in fragment if name in leaves}


def _average(
    merge: Merge, fragment: Fragment, context: Context, weight: Any, carry: tuple[Leaves, jax.Array]
) -> tuple[Leaves, jax.Array]:
    """The plain form, which has no anchor."""
    own, names = cut(fragment, carry[0]), merge.axis_names
    if not own and merge.rules.is_guarded:  # An empty fragment must not hide who was left out.
        return carry
    voted = vote.cast(merge.rules, {}, context.is_live, weight, None, names, context.model_axes)
    means, _, live, _ = _mean(merge, voted, own, {}, voted.counts, ())
    return _move_to(merge, fragment, context, means, carry[0]), live


def _send(
    merge: Merge,
    events: Events,
    index: int,
    fragment: Fragment,
    context: Context,
    weight: Any,
    params: Leaves,
    held: _Held,
) -> _Held:
    """Steps the fragment's anchors by the replicas' mean change."""
    names, model_axes = merge.axis_names, context.model_axes
    params = {name: trees.sharded_like(x, held.anchors[name]) for name, x in params.items()}
    whole_residuals = _compact.load(held.residuals)
    anchors, own = cut(fragment, jax.tree.map(dtypes.widened, held.anchors)), cut(fragment, params)
    idle = resting.idle_fragment(
        events,
        index,
        own,
        anchors,
        context.precision,
        context.is_applied,
        context.is_live,
        context.all_axes,
    )
    if idle.has_just_left is not False:
        own = {name: jnp.where(idle.has_just_left, anchors[name], x) for name, x in own.items()}
    # Replicas that started apart have no common anchor yet, and average as in plain local SGD.
    restarts = False if merge.sends_only_changes else context.anchors_differ
    starts = anchors if restarts is False else trees.zero_unless(~restarts, anchors)
    deltas = constants.changes(starts, own)

    judged = deltas if restarts is False else jax.tree.map(finite.without_inf, deltas)
    voted = vote.cast(
        merge.rules, judged, context.is_live, weight, held.usual_change, names, model_axes
    )
    sends, residuals = voted.counts & (voted.has_weight | restarts), cut(fragment, whole_residuals)
    means, residuals, live, is_finite = _mean(merge, voted, deltas, residuals, sends, context.after)
    means |= {n: jnp.zeros_like(x) for n, x in anchors.items() if n not in means}  # Frozen.
    has_mean, late = (live > 0) & is_finite, {}
    if merge.is_eager:
        share = trees.zero_unless(
            sends, eager.share(voted.weighed(deltas), anchors, voted.counted, names)
        )
        means = trees.zero_unless(axes.everywhere(has_mean, model_axes), means)
        has_mean = jnp.asarray(voted.has_weight | events.is_full)
        pending = cut(fragment, held.late)
        if idle.is_idle is not False:
            idle = idle._replace(
                is_idle=idle.is_idle & eager.is_delivered(pending, context.all_axes)
            )
        means, late = eager.split(pending, share, means, has_mean, events.is_full)

    before = anchors, _compact.unpacked(held.outer_state)
    is_plain = restarts | idle.is_idle | context.anchor_rounded
    after = stepped(merge, context, before, starts, means, has_mean, is_plain)
    after = eager.reunited(events.is_forced, after, names) if late else after

    step = context.completed_steps
    anchors, outer_state = stored(merge, context, fragment, held.anchors, held.outer_state, after)
    return _Held(
        anchors,
        _compact.store(
            held.residuals,
            pasted(fragment, whole_residuals, residuals),
            step,
            signed=held.residuals,
        ),
        pasted(fragment, held.late, late),
        outer_state,
        live if voted.counted is None else voted.counted,
        optax.tree.where(restarts, held.usual_change, voted.usual_change),
        None if held.is_left_out is None else held.is_left_out | ~voted.counts,
    )


def stepped(
    merge: Merge,
    context: Context,
    before: tuple[Leaves, Tree],
    starts: Leaves,
    means: Leaves,
    has_mean: jax.Array,
    is_plain: Any,
) -> tuple[Leaves, Tree]:
    """A fragment's pieces of the anchors and its outer state, after the mean change."""
    new = {name: starts[name] - mean for name, mean in means.items()}, before[1]
    new = plain = trees.typed_like(new, before)
    if merge.outer is not None:
        seen = context.anchor_tree, context.completed_steps, context.model_axes
        bounded = jax.tree.map(jax.jit(finite.without_inf), before[0])
        anchors, state = outer.step(merge.outer, means, bounded, before[1], *seen)
        new = trees.typed_like(
            (jax.tree.map(jax.jit(dtypes.unless_inf), before[0], anchors), state), before
        )
        if is_plain is not False:
            new = optax.tree.where(is_plain, plain, new)
        if context.checks_result:
            has_mean &= collectives.all_finite(jax.tree.map(finite.newly_broken, before, new))
    return optax.tree.where(axes.everywhere(has_mean, context.model_axes), new, before)


def stored(
    merge: Merge,
    context: Context,
    fragment: Fragment,
    anchors: Leaves,
    outer_state: Tree,
    new: tuple[Leaves, Tree],
) -> tuple[Leaves, Tree]:
    """Writes the result of `stepped`. All replicas are at the same step, and so round alike."""
    step, signed = context.completed_steps, set()
    if merge.outer is not None and merge.compaction:
        seen = context.anchor_tree, step, context.model_axes
        signed = _compact.signed_leaves(
            lambda means, state: outer.step(merge.outer, means, new[0], state, *seen), *new
        )
    whole = pasted(fragment, jax.tree.map(dtypes.widened, anchors), new[0])
    coded = _compact.store(_compact.stored(outer_state), trees.by_name(new[1]), step, signed)
    return (
        {name: noise.stored_like(anchors[name], x, name, step) for name, x in whole.items()},
        _compact.with_stored(outer_state, coded),
    )


def _mean(
    merge: Merge,
    voted: vote.Vote,
    values: Leaves,
    residuals: Leaves,
    sends: jax.Array,
    after: compressed.Flags,
) -> Exchanged:
    """Without a codec nothing overflows on the way, so any inf in the mean is a constant."""
    names = merge.axis_names
    exchange = functools.partial(compressed.exchange, average=True, after=after)
    if merge.codec:
        return exchange(voted.weighed(values), residuals, sends, merge.codec, names)
    values = voted.weighed(constants.shrunk(values, names))
    if after:
        means, _, live, _ = exchange(values, {}, sends, None, names)
    else:
        means, live = collectives.live_mean(values, sends, names)
    return Exchanged(constants.regrown(means, names), residuals, live, jnp.array(True))


def arrive(
    merge: Merge, fragment: Fragment, context: Context, anchors: Leaves, params: Leaves
) -> Leaves:
    return _move_to(merge, fragment, context, cut(fragment, anchors), params)


def _move_to(
    merge: Merge, fragment: Fragment, context: Context, shared: Leaves, params: Leaves
) -> Leaves:
    """Moves the fragment's params to the shared values, or with `mix` part of the way."""

    def moved(name: Name, own: jax.Array) -> jax.Array:
        new = trees.sharded_like(dtypes.widened(shared[name]), own)
        if merge.mix is not None:
            new = _mixed(new, own, jnp.asarray(merge.mix, new.dtype))
        if name in context.narrow:  # Or a tie could round either way.
            new = dtypes.unless_inf(new, dtypes.rounded(new, context.narrow[name]))
        return new

    parts = {name: moved(name, own) for name, own in cut(fragment, params).items()}
    return pasted(fragment, params, parts)


@jax.jit
def _mixed(shared: jax.Array, own: jax.Array, mix: jax.Array) -> jax.Array:
    """A value that is not finite has no share to keep."""
    mixes = (mix != 0) & finite.each(own) & finite.each(shared)
    return shared + mix * (jnp.where(mixes, own, 0) - jnp.where(mixes, shared, 0))
