"""The sync of one fragment, in two halves with a transfer between them.

`propose` gives a replica's change since the anchor. Something carries the changes, and makes their
mean. `absorb` steps the anchor by that mean, and `arrive` then moves the params to the anchor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, dtypes, finite, noise, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._forms import compact
from ampgrad._state import slots
from ampgrad._sync import constants, eager, outer, resting
from ampgrad._sync.fragments import Fragment, cut, paste
from ampgrad._sync.settings import Method, Shared
from ampgrad._sync.state import LocalSGDState


class Held(NamedTuple):
    """What a fragment's sync changes. Each leaf is whole, also where it has only a piece of it."""

    anchors: Leaves
    residuals: dict[Name, compact.Stored]
    late: Leaves  # With eager updates, the others' terms of the last mean.
    outer_state: Tree
    usual_change: jax.Array | None


class Holdings:
    """Deals a state out by fragment, and gathers it again."""

    def __init__(self, state: LocalSGDState, fragments: list[Fragment]) -> None:
        self._fragments, absent = fragments, [None] * len(fragments)
        self._anchors, self._late = trees.name_leaves(state.anchor), trees.name_leaves(state.late)
        self._residuals = compact.get_stored(state.residual)
        self._outer = list(state.outer or absent)
        self._usual: list[Any] = list(absent if state.usual_change is None else state.usual_change)

    def __getitem__(self, index: int) -> Held:
        leaves = self._anchors, self._residuals, self._late
        anchors, residuals, late = (select(self._fragments[index], x) for x in leaves)
        return Held(anchors, residuals, late, self._outer[index], self._usual[index])

    def __setitem__(self, index: int, held: Held) -> None:
        self._anchors |= held.anchors
        self._residuals |= held.residuals
        self._late |= held.late
        self._outer[index], self._usual[index] = held.outer_state, held.usual_change

    def store_in(self, state: LocalSGDState) -> LocalSGDState:
        return slots.put(
            state,
            anchor=trees.replace_leaves(state.anchor, self._anchors),
            residual=compact.replace_stored(state.residual, self._residuals),
            late=trees.replace_leaves(state.late, self._late),
            outer=tuple(self._outer),
            usual_change=None if state.usual_change is None else jnp.stack(self._usual),
        )


class Mean(NamedTuple):
    """What a transfer brings back. Its leaves are the fragment's pieces."""

    changes: Leaves
    exists: Any  # False if no replica counted, or the mean is not finite.
    residuals: Leaves  # What this replica's codes missed.
    usual_change: Any
    late: Leaves
    is_idle: Any = False  # Nobody has trained, so momentum alone must not move the anchor.
    is_forced: Any = False


class Halves:
    """One fragment's sync. `still` tells, for each leaf that may be frozen, whether it is."""

    def __init__(
        self,
        method: Method,
        shared: Shared,
        state: LocalSGDState,
        index: int,
        held: Held,
        still: dict[Name, jax.Array],
    ) -> None:
        self._method, self._shared, self._state = method, shared, state
        self._held, self._still = held, still
        self._whole_residuals = compact.load(held.residuals)
        self._whole_anchors = jax.tree.map(dtypes.widen, resting.blank(still, held.anchors))
        self.fragment = shared.fragments[index]
        self.anchors = cut(self.fragment, self._whole_anchors)
        self.residuals = cut(self.fragment, self._whole_residuals)
        # Replicas that started apart have no common anchor yet, and average as in plain local SGD.
        cannot_meet = method.sends_only_changes or state.rounds is not None
        self.restarts = False if cannot_meet else state.anchors_differ
        is_anchored = self.restarts is False or ~self.restarts
        self._starts = trees.zero_unless(is_anchored, self.anchors)

    def cut_params(self, params: Leaves) -> Leaves:
        """Returns the fragment's pieces of the params, placed as their anchors are."""
        own = select(self.fragment, params)
        anchors = self._held.anchors
        return cut(self.fragment, {n: trees.shard_like(x, anchors[n]) for n, x in own.items()})

    def propose(self, pieces: Leaves, is_ahead: Any = False) -> Leaves:
        """Returns this replica's change. An anchor that `is_ahead` of its params shows none."""
        if is_ahead is not False:
            pieces = {n: jnp.where(is_ahead, self.anchors[n], x) for n, x in pieces.items()}
        return constants.compute_changes(self._starts, pieces)

    def absorb(self, mean: Mean) -> Held:
        """Steps the anchors by the mean. All replicas are at the same step, and so round alike."""
        held, step = self._held, self._state.steps
        new = self._step_anchors(mean)
        if mean.late:
            new = eager.reunite(mean.is_forced, new, self._method.axis_names)
        signed = set()
        if self._method.outer is not None and self._method.compaction:
            signed = compact.find_signed(lambda x, own: self._step_outer(x, new[0], own), *new)
        whole = paste(self.fragment, self._whole_anchors, new[0])
        anchors = noise.store_all(held.anchors, whole, step)
        coded = compact.store(
            compact.get_stored(held.outer_state), trees.name_leaves(new[1]), step, signed
        )
        residuals = paste(self.fragment, self._whole_residuals, mean.residuals)
        return Held(
            resting.put_back(self._still, held.anchors, anchors),
            compact.store(held.residuals, residuals, step, signed=held.residuals),
            paste(self.fragment, held.late, mean.late),
            compact.replace_stored(held.outer_state, coded),
            None
            if held.usual_change is None
            else jnp.where(self.restarts, held.usual_change, mean.usual_change),
        )

    def _step_anchors(self, mean: Mean) -> tuple[Leaves, Tree]:
        """Returns the pieces of the anchors and the outer state, after the mean change."""
        before = self.anchors, compact.unpack_all(self._held.outer_state)
        new = {name: self._starts[name] - x for name, x in mean.changes.items()}, before[1]
        new = plain = trees.cast_like(new, before)
        exists = mean.exists
        if self._method.outer is not None:
            bounded = jax.tree.map(jax.jit(finite.clear_inf), self.anchors)
            anchors, state = self._step_outer(mean.changes, bounded, before[1])
            anchors = jax.tree.map(jax.jit(dtypes.keep_inf), self.anchors, anchors)
            new = trees.cast_like((anchors, state), before)
            is_plain = self.restarts | mean.is_idle
            if self._state.anchor_rounded is not None:  # What a first anchor lost is no progress.
                is_plain |= self._state.anchor_rounded
            if is_plain is not False:
                new = optax.tree.where(is_plain, plain, new)
            if self._shared.checks_result:
                exists &= collectives.are_finite(jax.tree.map(finite.clear_old_faults, before, new))
        return optax.tree.where(axes.holds_everywhere(exists, self._shared.model_axes), new, before)

    def _step_outer(self, changes: Leaves, anchors: Leaves, state: Tree) -> tuple[Leaves, Tree]:
        seen = self._state.anchor, self._state.steps, self._shared.model_axes
        return outer.step(self._method.outer, changes, anchors, state, *seen)


def arrive(shared: Shared, fragment: Fragment, goals: Leaves, mix: Any, params: Leaves) -> Leaves:
    """Moves the fragment's pieces of the params to `goals`, or with `mix` part of the way."""

    def move(name: Name, own: jax.Array) -> jax.Array:
        new = trees.shard_like(dtypes.widen(goals[name]), own)
        if mix is not None:
            new = _mix(new, own, jnp.asarray(mix, new.dtype))
        if dtypes.is_narrow(param := shared.params[name]):  # Or a tie could round either way.
            new = dtypes.keep_inf(new, dtypes.round_to(new, param.dtype))
        return new

    pieces = {name: move(name, own) for name, own in cut(fragment, params).items()}
    return paste(fragment, params, pieces)


def end_first_period(method: Method, state: LocalSGDState, ends_period: Any) -> LocalSGDState:
    """Clears the flags that hold only until all fragments have been synced once."""
    flags = {"anchor_rounded": state.anchor_rounded}
    if not method.sends_only_changes:
        flags["anchors_differ"] = state.anchors_differ
    return slots.put(state, **jax.tree.map(lambda x: x & jnp.logical_not(ends_period), flags))


def select(fragment: Fragment, leaves: dict[Name, Any]) -> dict[Name, Any]:
    """Returns the whole leaves of which the fragment has a piece."""
    return {name: leaves[name] for name in fragment if name in leaves}


@jax.jit
def _mix(goal: jax.Array, own: jax.Array, mix: jax.Array) -> jax.Array:
    """Goes a fraction `mix` of the way from `goal` back to `own`, where both are finite."""
    mixes = (mix != 0) & finite.is_finite(own) & finite.is_finite(goal)
    return goal + mix * (jnp.where(mixes, own, 0) - jnp.where(mixes, goal, 0))
