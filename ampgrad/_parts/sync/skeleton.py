"""What every form of local SGD does, with its when, what and how left open."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import arguments, axes, counters, dtypes, finite, gate, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, compressed
from ampgrad._leaves import LeafTable
from ampgrad._parts.sync import how, moments, resting, what
from ampgrad._parts.sync.how import Merge
from ampgrad._parts.sync.what import Fragment
from ampgrad._parts.sync.when import AdaptivePeriod, Events, GivenPeriod, SyncStep, Timetable
from ampgrad._state import LocalSGDState, all_states, other_settings_error


class Sync(NamedTuple):
    when: GivenPeriod | AdaptivePeriod
    warmup_steps: Any
    timetable: Timetable
    mask: Any
    sync_state: dict[str, Any]
    merge: Merge

    @property
    def axis_names(self) -> axes.Axes:
        return self.merge.axis_names

    @property
    def keeps_anchor(self) -> bool:
        return self.merge.outer is not None or self.merge.codec is not None or self.timetable.delays


class Shared(NamedTuple):
    """What travels, as far as tracing tells."""

    params: Leaves  # All of them, shared or not. Only their shapes and dtypes are read.
    fragments: list[Fragment]
    statistics: list[Name]
    model_axes: axes.Axes


class LocalStep(NamedTuple):
    """What a sync needs to know of the step before it."""

    is_applied: Any
    has_weight: Any
    value: Any
    without_gradient: set[Name]
    writes_params: bool
    checks_result: bool
    all_axes: axes.Axes  # Of every sync and of the model, along which a decision must be equal.


def init(sync: Sync, params: Tree, inner_state: Tree) -> LocalSGDState:
    shared = what.shared_part(sync.mask, params)
    fragments = _fragments(sync, trees.by_name(shared))
    period, options = sync.when.initial()
    options |= sync.timetable.initial_options()
    if sync.keeps_anchor:
        options["anchor"] = jax.tree.map(lambda param: jnp.copy(dtypes.widened(param)), shared)
        options["anchors_differ"] = jnp.array(False)
    if sync.merge.outer is not None:
        options["outer"] = tuple(
            how.initial_outer_state(sync.merge.outer, fragment, options["anchor"])
            for fragment in fragments
        )
    if sync.merge.keeps_residual:
        options["residual"] = compressed.zero_residuals(shared)

    _refuse_inner_anchor(inner_state)
    for field in sync.sync_state:  # A wrong name fails here, not in the step.
        moments.fragments_of(field, inner_state, trees.by_name(params), fragments)
    return LocalSGDState(
        steps=counters.zero(),
        steps_since_sync=counters.zero(),
        syncs=counters.zero(),
        period=period,
        lost_replicas=counters.zero(),
        replicas=counters.zero(),
        options=options,
        inner_state=inner_state,
    )


def find_shared(
    sync: Sync, state: LocalSGDState, leaves: LeafTable, params: Leaves, model_axes: axes.Axes
) -> Shared:
    tree = leaves.tree(params)
    own = trees.by_name(what.shared_part(sync.mask, tree))
    if "anchor" in state.options:  # A frozen leaf may have been `None` at `init`.
        unknown = leaves.frozen - trees.by_name(state.options["anchor"]).keys()
        own = {name: x for name, x in own.items() if name not in unknown}
    _require_own_options(sync, state.options, own)
    statistics = what.shared_statistics(sync.mask, tree, leaves.statistics)
    return Shared(trees.by_name(tree), _fragments(sync, own), statistics, model_axes)


def take_anchor(
    sync: Sync, shared: Shared, state: LocalSGDState, params: Callable[[], Leaves]
) -> tuple[LocalSGDState, Any]:
    """On this state's first step, so that weights may be loaded after `init`.

    The flag is always true.
    """
    if "anchor" not in state.options:
        return state, True

    def take(carry: tuple[Tree, jax.Array, jax.Array]) -> tuple[Tree, jax.Array, jax.Array]:
        leaves = params()
        wide = {name: dtypes.widened(leaves[name]) for name in trees.by_name(carry[0])}
        differ = collectives.differ(wide, sync.axis_names, shared.model_axes)
        return trees.replaced(carry[0], wide), differ, jnp.array(True)

    carry = state.options["anchor"], state.options["anchors_differ"], state.replicas > 0
    anchor, differ, is_taken = gate.branch(state.replicas == 0, take, carry)
    options = state.options | {"anchor": anchor, "anchors_differ": differ}
    return state._replace(options=options), is_taken


def schedule(
    sync: Sync, state: LocalSGDState, extra_args: dict[str, Any]
) -> tuple[Events, LocalSGDState]:
    given = extra_args.get("sync")
    is_forced = False if given is None else arguments.scalar_argument("sync", given, bool)
    is_full = (state.steps < sync.warmup_steps) | is_forced
    position, period = counters.incremented(state.steps_since_sync), sync.when.current(state)
    events, options = sync.timetable.events(state.options, position, period, is_full)
    return events._replace(is_forced=is_forced), state._replace(options=options)


def exchange(
    sync: Sync,
    shared: Shared,
    events: Events,
    step: LocalStep,
    params: Leaves,
    state: LocalSGDState,
) -> tuple[Leaves, LocalSGDState]:
    """Takes the trained params after the local step, and returns the shared ones."""
    names = {name for fragment in shared.fragments for name in fragment}
    own = {name: x for name, x in params.items() if name in names}
    # A local leaf may hold inf on purpose, as an attention mask does, but not NaN.
    local = {name: finite.without_inf(x) for name, x in params.items() if name not in names}
    frozen = {name: x for name, x in own.items() if name in step.without_gradient}
    trained = {name: x for name, x in own.items() if name not in frozen}
    is_live = collectives.all_finite(trained | local, shared.model_axes)

    # A leaf with no gradient in this call takes part only if an earlier call has moved it.
    anchors = trees.by_name(state.options.get("anchor"))
    still = resting.still_leaves(frozen, anchors, is_live, sync.axis_names, step.all_axes)
    if still:
        own, state = resting.blanked(still, own), _anchored(state, resting.blanked(still, anchors))
        is_live &= collectives.all_finite([own[name] for name in still], shared.model_axes)
    context = how.Context(
        is_live=is_live,
        completed_steps=state.steps,
        anchor_tree=state.options.get("anchor"),
        anchors_differ=state.options.get("anchors_differ"),
        model_axes=shared.model_axes,
        narrow={name: x.dtype for name, x in shared.params.items() if dtypes.is_narrow(x)},
        writes_params=step.writes_params,
        checks_result=step.checks_result,
        is_applied=step.is_applied,
        all_axes=step.all_axes,
    )
    own, state = how.exchange(sync.merge, events, shared.fragments, context, own, state)
    if still:
        moved = trees.by_name(state.options.get("anchor"))
        state = _anchored(state, resting.put_back(still, anchors, moved))
        own = resting.put_back(still, params, own)

    inner = state.inner_state
    for field, syncs in sync.sync_state.items():
        due = events.sends & (state.syncs % syncs == syncs - 1)
        fragments = moments.fragments_of(field, inner, shared.params, shared.fragments)
        inner = moments.average(inner, fragments, due, is_live, sync.axis_names, shared.model_axes)
    return own, state._replace(inner_state=inner)


def share_statistics(sync: Sync, shared: Shared, events: Events, statistics: Leaves) -> Leaves:
    """FP8 statistics are finite on every replica, and have a maximum rather than a mean."""
    if not shared.statistics:
        return statistics
    largest = functools.partial(collectives.largest, names=sync.axis_names)
    sent = {name: statistics[name] for name in shared.statistics}
    return statistics | gate.branch(events.ends_period, largest, sent)


def advance(sync: Sync, state: LocalSGDState, events: Events, step: LocalStep) -> LocalSGDState:
    due = events.ends_period
    stepped = state._replace(
        steps=counters.incremented(state.steps),
        steps_since_sync=jnp.where(due, 0, counters.incremented(state.steps_since_sync)),
        syncs=counters.incremented(state.syncs, due),
        replicas=jnp.full_like(state.replicas, axes.size(sync.axis_names)),
    )
    adapts = due & (state.steps >= sync.warmup_steps)
    seen = SyncStep(sync.axis_names, state.steps, adapts, step.value, step.has_weight)
    return sync.when.adapted(stepped, seen)


def _anchored(state: LocalSGDState, anchors: Leaves) -> LocalSGDState:
    if not anchors:
        return state
    replaced = trees.replaced(state.options["anchor"], anchors)
    return state._replace(options=state.options | {"anchor": replaced})


def _fragments(sync: Sync, shared: Leaves) -> list[Fragment]:
    shapes = {name: jnp.shape(x) for name, x in shared.items()}
    return what.divided(shapes, sync.timetable.fragments)


def _require_own_options(sync: Sync, options: dict[str, Any], shared: Leaves) -> None:
    anchored = trees.by_name(options["anchor"]) if "anchor" in options else shared
    fragments = len(options["sent"]) if "sent" in options else 1
    fits = {
        "outer, codec or delay": ("anchor" in options) == sync.keeps_anchor,
        "mask": anchored.keys() == shared.keys(),
        "outer": ("outer" in options) == (sync.merge.outer is not None),
        "error feedback": ("residual" in options) == sync.merge.keeps_residual,
        "fragments": fragments == sync.timetable.fragments,
        "delay": ("wait" in options) == sync.timetable.delays,
    }
    if others := "; ".join(setting for setting, is_same in fits.items() if not is_same):
        raise other_settings_error(f"by a local SGD with other settings ({others})")


def _refuse_inner_anchor(inner_state: Tree) -> None:
    for state in all_states(inner_state):
        if isinstance(state, LocalSGDState) and "anchor" in state.options:
            raise ValueError(
                "A local_sgd with `outer`, `codec` or `delay` is inside another local_sgd, whose "
                "syncs it would take for the replicas' own progress. Give these to the outer one."
            )
