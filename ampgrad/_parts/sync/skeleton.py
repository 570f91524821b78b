"""What every form of local SGD does, with its when, what and how left open."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, counters, dtypes, finite, gate, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives, compressed
from ampgrad._leaves import LeafTable
from ampgrad._parts.sync import constants, heal, how, moments, resting, settings, skips, vote, what
from ampgrad._parts.sync.measured import MeasuredPeriod
from ampgrad._parts.sync.settings import Sync
from ampgrad._parts.sync.what import Fragment
from ampgrad._parts.sync.when import Events, SyncStep
from ampgrad._state import LocalSGDState

# A key of `options` that is never saved. With it, a step leaves its syncs to `whole_round`.
IN_ROUND = "in_round"
# As `steps_since_sync`: the period has ended, and `whole_round` has yet to send its last fragment.
OWED = counters.LARGEST_COUNT


@jax.tree_util.register_static
class Round:
    """What is under `IN_ROUND`. The step leaves a note in it while it is traced."""

    def __init__(self) -> None:
        self.without_gradient: set[Name] = set()


class Shared(NamedTuple):
    """What travels, as far as tracing tells."""

    params: Leaves  # All of them, shared or not. Only their shapes and dtypes are read.
    fragments: list[Fragment]
    statistics: list[Name]
    model_axes: axes.Axes

    @property
    def narrow_dtypes(self) -> dict[Name, Any]:
        return {name: x.dtype for name, x in self.params.items() if dtypes.is_narrow(x)}


class LocalStep(NamedTuple):
    """What a sync needs to know of the step before it."""

    is_applied: Any
    has_weight: Any
    value: Any
    weight: Any
    without_gradient: set[Name]
    checks_result: bool
    all_axes: axes.Axes  # Of every sync and of the model, along which a decision must be equal.
    within: axes.Axes  # The axes inside a replica.
    is_sound: Any = True  # False if local SGD itself skipped it.
    precision: dict[Name, float] = {}  # noqa: RUF012 (as in `how.Context`)
    after: compressed.Flags = ()  # Of the steps that the transfer runs beside.


def find_shared(
    sync: Sync, state: LocalSGDState, leaves: LeafTable, params: Leaves, model_axes: axes.Axes
) -> Shared:
    tree = leaves.tree(params)
    own = trees.by_name(what.shared_part(sync.mask, tree))
    if "anchor" in state.options:  # A frozen leaf may have been `None` at `init`.
        unknown = leaves.frozen - trees.by_name(state.options["anchor"]).keys()
        own = {name: x for name, x in own.items() if name not in unknown}
    settings.require_own_options(sync, state.options, own)
    statistics = what.shared_statistics(sync.mask, tree, leaves.statistics)
    return Shared(trees.by_name(tree), settings.fragments_of(sync, own), statistics, model_axes)


def take_anchor(
    sync: Sync, shared: Shared, state: LocalSGDState, params: Callable[[], Leaves]
) -> tuple[LocalSGDState, Any]:
    """On this state's first step, so that weights may be loaded after `init`.

    The flag is always true.
    """
    if "anchor" not in state.options:
        return state, True

    def take(carry: tuple[dict[str, Tree], jax.Array]) -> tuple[dict[str, Tree], jax.Array]:
        leaves, old = params(), carry[0]["anchor"]
        wide = {name: dtypes.widened(leaves[name]) for name in trees.by_name(old)}
        kinds, bundles = trees.by_name(old), enumerate(collectives.bundles(wide))
        tamed = {(str(index),): constants.tamed(x) for index, x in bundles}
        anchors = {name: settings.as_anchor(x, kinds[name].dtype) for name, x in wide.items()}
        # Any other infinity must not pass for a constant. One NaN leaves the replica out.
        is_sound = constants.are_sound(wide, {}, sync.axis_names, shared.model_axes)
        for name in sorted(
            (n for n, x in anchors.items() if x.size), key=lambda n: anchors[n].size
        )[:1]:
            anchors[name] += finite.nan_unless(is_sound, anchors[name].dtype)
        taken = {
            "anchor": trees.replaced(old, anchors),
            "anchors_differ": collectives.differ(
                tamed, sync.axis_names, shared.model_axes, counts_broken=True
            ),
        }
        if "anchor_rounded" in carry[0]:
            is_exact = settings.fit_in(sync.merge.anchor_dtype, wide)
            names = *sync.axis_names, *shared.model_axes
            taken["anchor_rounded"] = ~axes.everywhere(is_exact, names)
        return taken, jnp.array(True)

    own = {key: x for key, x in state.options.items() if key.startswith("anchor")}
    taken, is_taken = gate.branch(state.replicas == 0, take, (own, state.replicas > 0))
    options = state.options | taken
    return state._replace(options=options), is_taken


def with_step(state: LocalSGDState, step: LocalStep) -> LocalSGDState:
    state = skips.counted(state, step.is_sound, step.has_weight)
    return state._replace(options=vote.with_step(state.options, step.is_applied, step.weight))


def _is_forced(extra_args: dict[str, Any]) -> Any:
    given = extra_args.get("sync")
    return False if given is None else arguments.scalar_argument("sync", given, bool)


def schedule(
    sync: Sync, state: LocalSGDState, extra_args: dict[str, Any]
) -> tuple[Events, LocalSGDState]:
    is_forced = _is_forced(extra_args)
    is_full = (state.steps < sync.warmup_steps) | is_forced
    position, period = counters.incremented(state.steps_since_sync), sync.when.current(state)
    events, options = sync.timetable.events(state.options, position, period, is_full)
    return events._replace(is_forced=is_forced), state._replace(options=options)


def schedule_owed(sync: Sync, state: LocalSGDState) -> tuple[Events, LocalSGDState]:
    """The sending that `whole_round` has left, if any, as the step before would have had it."""
    timetable, is_owed = sync.timetable, state.steps_since_sync == OWED
    never, options = jnp.zeros(timetable.fragments, bool), dict(state.options)
    sends = never.at[-1].set(is_owed)
    if "sent" in options:
        options["sent"] &= ~is_owed
    if not timetable.delays:
        return Events(sends, None, ~never, False, never, never), state._replace(options=options)
    options["wait"] = jnp.where(sends, timetable.delay, options["wait"])
    return Events(sends, never, never, False, never, never), state._replace(options=options)


def belatedly(state: LocalSGDState) -> LocalSGDState:
    """For an `exchange` that belongs to the step that has just ended."""
    return state._replace(steps=state.steps - 1)


def after_belated(state: LocalSGDState, ends_period: Any) -> LocalSGDState:
    return state._replace(
        steps=state.steps + 1,
        steps_since_sync=jnp.where(ends_period, 0, state.steps_since_sync),
        syncs=counters.incremented(state.syncs, ends_period),
    )


def exchange(
    sync: Sync,
    shared: Shared,
    events: Events,
    step: LocalStep,
    params: Leaves,
    state: LocalSGDState,
) -> tuple[Leaves, LocalSGDState, Any]:
    """From the trained params after the local step: the shared ones, the state, and who is out."""
    names = {name for fragment in shared.fragments for name in fragment}
    own = {name: x for name, x in params.items() if name in names}
    # A local leaf may hold inf on purpose, as an attention mask does, but not NaN.
    local = {name: finite.without_inf(x) for name, x in params.items() if name not in names}
    frozen = {name: x for name, x in own.items() if name in step.without_gradient}
    trained = {name: x for name, x in own.items() if name not in frozen}
    anchors = trees.by_name(state.options.get("anchor"))
    scope = sync.axis_names, shared.model_axes
    is_live = constants.are_sound(trained, anchors, *scope)
    is_live &= collectives.all_finite(local, shared.model_axes) if local else True

    # A leaf with no gradient in this call takes part only if an earlier call has moved it.
    still = resting.still_leaves(frozen, anchors, is_live, sync.axis_names, step.all_axes)
    if still:
        own, blank = resting.blanked(still, own), resting.blanked(still, anchors)
        state = _anchored(state, blank)
        is_live &= constants.are_sound({name: own[name] for name in still}, blank, *scope)
    context = how.Context(
        is_live=is_live,
        completed_steps=state.steps,
        anchor_tree=state.options.get("anchor"),
        anchors_differ=state.options.get("anchors_differ"),
        anchor_rounded=state.options.get("anchor_rounded", False),
        model_axes=shared.model_axes,
        narrow=shared.narrow_dtypes,
        precision=step.precision,
        checks_result=step.checks_result,
        is_applied=step.is_applied,
        all_axes=step.all_axes,
        after=step.after,
    )
    travel = functools.partial(how.exchange, sync.merge, events, shared.fragments)
    if isinstance(sync.when, MeasuredPeriod):
        travel = functools.partial(sync.when.watched, travel, sync.axis_names, step.within, events)
    own, state, is_left_out = travel(context, own, state)
    if still:
        moved = trees.by_name(state.options.get("anchor"))
        state = _anchored(state, resting.put_back(still, anchors, moved))
        own = resting.put_back(still, params, own)

    counts = is_live if is_left_out is None else is_live & ~is_left_out
    inner = state.inner_state
    for field, syncs in sync.sync_state.items():
        due = events.sends & (state.syncs % syncs == syncs - 1)
        fragments = moments.fragments_of(field, inner, shared.params, shared.fragments)
        inner = moments.average(
            inner, fragments, due, counts, state.steps, sync.axis_names, shared.model_axes
        )
    state = state._replace(inner_state=inner)
    if is_left_out is None:
        return own, state, None

    if sync.merge.rules.heals:
        own, state, is_healed = _heal(
            sync, shared, events, step, is_left_out, own, local, anchors, state
        )
        is_live |= is_healed
    broken = axes.total((~is_live).astype(jnp.int32), sync.axis_names)
    broken = jnp.where(events.sends.any(), broken, state.options["broken_replicas"])
    return own, state._replace(options=state.options | {"broken_replicas": broken}), is_left_out


def _heal(
    sync: Sync,
    shared: Shared,
    events: Events,
    step: LocalStep,
    is_left_out: jax.Array,
    params: Leaves,
    local: Leaves,
    old_anchors: Leaves,
    state: LocalSGDState,
) -> tuple[Leaves, LocalSGDState, jax.Array]:
    # Nobody else has this replica's local leaves, and changes alone cannot mend its anchor.
    unsent = local, old_anchors if sync.merge.sends_only_changes else {}
    can_heal = collectives.all_finite(jax.tree.map(finite.without_inf, unsent), shared.model_axes)
    names = {name for fragment in shared.fragments for name in fragment}
    kept = heal.of_local_params(state.inner_state, shared.params, names)
    scope = sync.axis_names, shared.model_axes, step.all_axes
    inner, is_healed = heal.restored(
        state.inner_state, kept, events.sends.any(), is_left_out, can_heal, *scope
    )
    # The others receive what is delayed only later, and so does this replica.
    at_once, goals = (events.sends & events.at_once).any(), trees.by_name(state.options["anchor"])
    if arguments.is_traced(at_once):
        goals = optax.tree.where(at_once, goals, old_anchors)
    elif not at_once:  # In a round, the steps must not wait for the transfer.
        goals = old_anchors
    params = {
        name: jnp.where(is_healed, trees.sharded_like(dtypes.widened(goals[name]), x), x)
        for name, x in params.items()
    }
    healed = counters.incremented(state.options["healed"], is_healed)
    state = state._replace(options=state.options | {"healed": healed}, inner_state=inner)
    return params, state, is_healed


def was_healed(before: LocalSGDState, after: LocalSGDState) -> Any:
    return "healed" in before.options and after.options["healed"] != before.options["healed"]


def share_statistics(
    sync: Sync, shared: Shared, events: Events, statistics: Leaves, is_left_out: Any
) -> Leaves:
    """FP8 statistics are finite on every replica, and have a maximum rather than a mean."""
    if not shared.statistics:
        return statistics

    def largest(own: Leaves) -> Leaves:
        if is_left_out is None:
            return collectives.largest(own, sync.axis_names)
        counts = ~is_left_out | axes.everywhere(is_left_out, sync.axis_names)
        return collectives.largest(trees.zero_unless(counts, own), sync.axis_names)

    is_due = events.ends_period if is_left_out is None else events.sends.any()
    sent = {name: statistics[name] for name in shared.statistics}
    return statistics | gate.branch(is_due, largest, sent)


def advance_alone(
    sync: Sync, state: LocalSGDState, extra_args: dict[str, Any], is_step: Any
) -> LocalSGDState:
    """For a call that leaves its syncs to another program. Forcing one makes all fragments due."""
    period = sync.when.current(state)
    position = counters.incremented(state.steps_since_sync, is_step)
    if sync.is_detached:  # They go in turn, so those that have left go again in the next period.
        sent = state.options["sent"].sum(dtype=jnp.int32) if "sent" in state.options else 0
        end = jnp.maximum(position, period + sync.timetable.due(jnp.int32(sent), period))
        has_any = (position > 0) | (sync.timetable.fragments > 1)
        position = jnp.where(_is_forced(extra_args) & has_any, end, position)
    else:
        position = jnp.where(position >= period, OWED, position)
    steps = counters.incremented(state.steps, is_step)
    return state._replace(steps=steps, steps_since_sync=position)


def advance(sync: Sync, state: LocalSGDState, events: Events, step: LocalStep) -> LocalSGDState:
    due, length = events.ends_period, counters.incremented(state.steps_since_sync)
    stepped = state._replace(
        steps=counters.incremented(state.steps),
        steps_since_sync=jnp.where(due, 0, length),
        syncs=counters.incremented(state.syncs, due),
        replicas=jnp.full_like(state.replicas, axes.size(sync.axis_names)),
    )
    adapts = due & (state.steps >= sync.warmup_steps)
    seen = SyncStep(
        axis_names=sync.axis_names,
        within=step.within,
        completed=state.steps,
        length=length,
        ends_period=adapts,
        is_forced=events.is_forced,
        value=step.value,
        has_weight=step.has_weight,
        is_applied=step.is_applied,
    )
    return sync.when.adapted(stepped, seen)


def _anchored(state: LocalSGDState, anchors: Leaves) -> LocalSGDState:
    if not anchors:
        return state
    replaced = trees.replaced(state.options["anchor"], anchors)
    return state._replace(options=state.options | {"anchor": replaced})
