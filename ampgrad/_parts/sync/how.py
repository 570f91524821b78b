"""How a sync is applied: what each fragment's replicas send, and what they do with the result."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, dtypes, finite, fresh, gate, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, compressed
from ampgrad._comm.codecs import Codec
from ampgrad._parts.sync import resting
from ampgrad._parts.sync.what import Fragment, cut, pasted
from ampgrad._parts.sync.when import Events
from ampgrad._sharding import annotations, placement
from ampgrad._state import LocalSGDState, other_settings_error


class Merge(NamedTuple):
    axis_names: axes.Axes
    outer: optax.GradientTransformationExtraArgs | None
    codec: Codec | None
    mix: Any  # None if it is known to be 0.

    @property
    def keeps_residual(self) -> bool:
        return self.codec is not None and self.codec.keeps_residual


class Context(NamedTuple):
    """What a sync only reads."""

    is_live: jax.Array
    completed_steps: jax.Array
    anchor_tree: Tree  # For its structure, in which the outer optimizer sees a fragment.
    anchors_differ: Any
    model_axes: axes.Axes
    narrow: dict[Name, Any]  # The dtype of each 16-bit param that has no master.
    writes_params: bool
    checks_result: bool
    is_applied: Any  # This replica's step.
    all_axes: axes.Axes


class _Held(NamedTuple):
    """What sending changes. Each leaf is whole, also where the fragment has only a piece of it."""

    anchors: Leaves
    residuals: Leaves
    outer_state: Tree
    live: jax.Array


def initial_outer_state(outer: Any, fragment: Fragment, anchor_tree: Tree) -> Tree:
    pieces = trees.selected(anchor_tree, cut(fragment, trees.by_name(anchor_tree)))
    state = placement.tied(pieces, fresh.initial_state(outer, pieces))
    if len(_sealed(state)) < len(jax.tree.leaves(state)):
        raise ValueError(
            "Two params have paths that read alike when joined by dots, as 'a.b' and 'b' within "
            "'a' do, so they would share their state of `outer`. Rename one."
        )
    return annotations.flattened(state, anchor_tree, _key)


def exchange(
    merge: Merge,
    events: Events,
    fragments: list[Fragment],
    context: Context,
    params: Leaves,
    state: LocalSGDState,
) -> tuple[Leaves, LocalSGDState]:
    """The shared params and the state after this step's events."""
    params, options, replicas = dict(params), dict(state.options), axes.size(merge.axis_names)
    live = (replicas - state.lost_replicas).astype(jnp.float32)
    anchors, residuals = (trees.by_name(options.get(key)) for key in ("anchor", "residual"))
    outer_states = list(options.get("outer", [None] * len(fragments)))
    if merge.mix is not None:
        merge = merge._replace(mix=jnp.where(events.is_full, 0, merge.mix))

    for index, fragment in enumerate(fragments):
        is_only_event = len(fragments) == 1 and events.arrives is None
        sends = is_only_event or events.sends[index]
        own = _part(fragment, params)
        held = _Held(
            _part(fragment, anchors), _part(fragment, residuals), outer_states[index], live
        )
        if not held.anchors:
            average = functools.partial(_average, merge, fragment, context)
            own, live = gate.branch(sends, average, (own, live))
        else:
            send = functools.partial(_send, merge, events, index, fragment, context, own)
            held = gate.branch(sends, send, held)
            applies = sends & events.at_once[index] & (held.live > 0)
            applies |= False if events.arrives is None else events.arrives[index]
            arrive = functools.partial(_arrive, merge, fragment, context, held.anchors)
            own = gate.branch(applies, arrive, own)
            anchors |= held.anchors
            residuals |= held.residuals
            outer_states[index], live = held.outer_state, held.live
        params |= own

    for key, leaves in ("anchor", anchors), ("residual", residuals):
        if key in options:
            options[key] = trees.replaced(options[key], leaves)
    if "outer" in options:
        options["outer"] = tuple(outer_states)
    if "anchor" in options and not merge.codec:
        options["anchors_differ"] &= ~events.ends_period
    return params, state._replace(options=options, lost_replicas=replicas - live.astype(jnp.int32))


def _part(fragment: Fragment, leaves: Leaves) -> Leaves:
    return {name: leaves[name] for name in fragment if name in leaves}


def _average(
    merge: Merge, fragment: Fragment, context: Context, carry: tuple[Leaves, jax.Array]
) -> tuple[Leaves, jax.Array]:
    """The plain form, which has no anchor."""
    means, live = collectives.live_mean(cut(fragment, carry[0]), context.is_live, merge.axis_names)
    return _move_to(merge, fragment, context, means, carry[0]), live


def _send(
    merge: Merge,
    events: Events,
    index: int,
    fragment: Fragment,
    context: Context,
    params: Leaves,
    held: _Held,
) -> _Held:
    """Steps the fragment's anchors by the replicas' mean change."""
    params = {name: trees.sharded_like(x, held.anchors[name]) for name, x in params.items()}
    anchors, own = cut(fragment, held.anchors), cut(fragment, params)
    idle = resting.idle_fragment(
        events, index, own, anchors, context.is_applied, context.is_live, context.all_axes
    )
    if idle.has_just_left is not False:
        own = {name: jnp.where(idle.has_just_left, anchors[name], x) for name, x in own.items()}
    # Replicas that started apart have no common anchor yet, and average as in plain local SGD.
    restarts = False if merge.codec else context.anchors_differ
    starts = anchors if merge.codec else {n: jnp.where(restarts, 0, x) for n, x in anchors.items()}
    deltas = {name: starts[name] - param for name, param in own.items()}

    residuals = cut(fragment, held.residuals)
    if merge.codec:
        sent = compressed.exchange(
            deltas, residuals, context.is_live, merge.codec, merge.axis_names, average=True
        )
        means, residuals, live, is_finite = sent
    else:
        means, live = collectives.live_mean(deltas, context.is_live, merge.axis_names)
        is_finite = collectives.all_finite(means)
    means |= {n: jnp.zeros_like(x) for n, x in anchors.items() if n not in means}  # Frozen.

    before = anchors, held.outer_state
    stepped = {name: starts[name] - mean for name, mean in means.items()}, held.outer_state
    stepped = plain = trees.typed_like(stepped, before)
    if merge.outer is not None:
        stepped = trees.typed_like(_outer_step(merge.outer, context, means, *before), before)
        if (is_plain := restarts | idle.is_idle) is not False:
            stepped = optax.tree.where(is_plain, plain, stepped)
        if context.checks_result:
            is_finite &= collectives.all_finite(jax.tree.map(finite.newly_broken, before, stepped))
    is_sound = (live > 0) & axes.everywhere(is_finite, context.model_axes)
    anchors, outer_state = optax.tree.where(is_sound, stepped, before)
    return _Held(
        pasted(fragment, held.anchors, anchors),
        pasted(fragment, held.residuals, residuals),
        outer_state,
        live,
    )


def _outer_step(
    outer: Any, context: Context, deltas: Leaves, anchors: Leaves, state: Tree
) -> tuple[Leaves, Tree]:
    delta_tree = trees.selected(context.anchor_tree, deltas)
    anchor_tree = trees.selected(context.anchor_tree, anchors)
    with jax.named_scope("outer_optimizer"), axes.split_over(context.model_axes or None):
        updates, stepped = outer.update(
            delta_tree,
            _unsealed(state, jax.eval_shape(outer.init, anchor_tree)),
            anchor_tree,
            completed_steps=context.completed_steps,
        )
    moved = trees.by_name(optax.apply_updates(anchor_tree, updates))
    stepped = trees.replaced(state, trees.by_name(_sealed(stepped)))  # It may hold annotations.
    return moved, trees.typed_like(stepped, state)


def _arrive(
    merge: Merge, fragment: Fragment, context: Context, anchors: Leaves, params: Leaves
) -> Leaves:
    return _move_to(merge, fragment, context, cut(fragment, anchors), params)


def _move_to(
    merge: Merge, fragment: Fragment, context: Context, shared: Leaves, params: Leaves
) -> Leaves:
    """Moves the fragment's params to the shared values, or with `mix` part of the way."""

    def moved(name: Name, own: jax.Array) -> jax.Array:
        new = trees.sharded_like(shared[name], own)
        if merge.mix is not None:
            mixed = new + jnp.asarray(merge.mix, new.dtype) * (own - new)
            new = jnp.where(merge.mix == 0, new, mixed)
        if name in context.narrow:  # Or a tie could round either way.
            new = dtypes.rounded(new, context.narrow[name])
        # No update can repair a value that is not finite, so writing it does not either.
        return jnp.where(finite.each(own), new, own) if context.writes_params else new

    parts = {name: moved(name, own) for name, own in cut(fragment, params).items()}
    return pasted(fragment, params, parts)


def _key(name: Name) -> str:
    return ".".join(("outer", *name))


def _sealed(state: Tree) -> dict[str, Any]:
    """Flat, so that `optax.tree.get` finds only the inner optimizer's `count` or `trace`."""
    return {_key(name): leaf for name, leaf in trees.by_name(state).items()}


def _unsealed(sealed: dict[str, Any], like: Tree) -> Tree:
    if sealed.keys() != _sealed(like).keys():
        raise other_settings_error("with another `outer`")
    return jax.tree.map_with_path(lambda path, _: sealed[_key(trees.leaf_name(path))], like)
