"""The start and the end of whatever moves the params: a step, or a sync between two steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, memory, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import LeafTable
from ampgrad._parts import average, masters
from ampgrad._state.nesting import nest
from ampgrad._step.stack import Layers, Stack
from ampgrad._sync import heal


class Start(NamedTuple):
    """The params and the states inside the window, before they move."""

    stack: Stack
    states: Layers
    params: Leaves  # With `None` for each FP8 statistic, so that no part takes it for a param.
    kept: Leaves  # What the masters keep beside them.

    def join_masters(self) -> Leaves:
        """Returns the params in full precision. A gate that captured those would hold a copy."""
        return masters.join(self.params, self.kept)

    def add_updates(self, updates: Leaves) -> Leaves:
        """Returns where `updates` lead, in full precision."""
        full = self.join_masters() if updates else {}
        return {n: jnp.asarray(dtypes.widen(full[n]), x.dtype) + x for n, x in updates.items()}


class Move(NamedTuple):
    """Where the params go. Each trained leaf has a target, an update or its final value."""

    targets: Leaves  # New params in full precision.
    updates: Leaves  # For `update`, those of the leaves that have no master.
    final: Leaves  # New params that were rounded within a gate, which saves a pass after it.
    statistics: Leaves  # The FP8 statistics to keep.
    has_moved: Any
    is_healed: Any = False
    kept: Leaves | None = None  # What the masters keep, if that too was stored within a gate.


def take_apart(stack: Stack, leaves: LeafTable, params: Leaves, state: Tree) -> Start:
    """Unnests the state inside the window, and fetches what every step reads of it."""
    own = stack.unnest(state)
    read: Any = memory.fetch((own.masters, own.average, own.optimizer))
    own = own._replace(masters=read[0], average=read[1], optimizer=read[2])
    kept = masters.read_kept(stack.masters, own.masters, leaves) if stack.masters else {}
    return Start(stack, own, params | dict.fromkeys(leaves.statistics), kept)


def commit(
    start: Start, move: Move, inner: Tree, *, writes_params: bool, amends: bool = False
) -> tuple[Leaves, Tree]:
    """Returns the new params or the updates, and `inner` within the states that follow them.

    With `amends`, the move belongs to the step that has already ended at `start`.
    """
    start, averaged = _follow(start, move, amends)
    values, kept = store(start, move, writes_params=writes_params)
    mastered = start.states.masters and masters.advance(start.states.masters, kept)
    return values, nest([mastered, averaged], inner)


def store(start: Start, move: Move, *, writes_params: bool) -> tuple[Leaves, Leaves]:
    """Rounds the targets. Returns the new params or the updates, and what the masters keep."""
    params = heal.clear_params(move.targets, start.params, move.is_healed)
    values, kept = masters.store(move.targets, params, start.kept, writes_params)
    return values | move.final | move.updates, kept | (move.kept or {})


def _follow(start: Start, move: Move, amends: bool) -> tuple[Start, Any]:
    """Moves the average, and returns its state, if there is one."""
    if not (part := start.stack.average):
        return start, None
    full, kept = start.join_masters(), start.kept
    new = _limit_to_storage(move.targets | start.add_updates(move.updates), start)
    follow = average.amend if amends else average.advance
    state = follow(part, start.states.average, kept, full, new, move.has_moved)
    # The average has counted an edit of a resting leaf, so its fp32 master must take it too.
    resting = {n: full[n] for n in kept.keys() - move.targets.keys() if kept[n].dtype == "float32"}
    return start._replace(kept=kept | resting), average.restart(state, new, move.is_healed)


def _limit_to_storage(targets: Leaves, start: Start) -> Leaves:
    """Returns what the weights become. With a lean master they saturate, and with none round."""

    def reach(name: Name, target: jax.Array, param: jax.Array) -> jax.Array:
        if name not in start.kept:
            return dtypes.keep_inf(target, dtypes.round_to(target, param.dtype))
        if start.kept[name].dtype == "float32":
            return target
        is_constant = trees.shard_like(dtypes.is_inf(param), target)
        return jnp.where(is_constant, target, dtypes.saturate(target, param.dtype))

    narrow = (name for name in targets if dtypes.is_narrow(start.params[name]))
    return targets | {name: reach(name, targets[name], start.params[name]) for name in narrow}
