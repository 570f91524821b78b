"""The end of whatever moves the params: a step, or a sync between two steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._parts import average, masters
from ampgrad._step.optimize import moved_by
from ampgrad._step.stack import Layers, Stack


class Moved(NamedTuple):
    """The params before the masters are rounded. A trained leaf has a target or an update."""

    targets: Leaves  # New params in full precision.
    updates: Leaves  # For `update`, those of the leaves that have no master.
    rounded: Leaves  # Some targets again as 16-bit params, which saves a pass after a sync's gate.
    statistics: Leaves
    has_moved: Any
    is_healed: Any = False


def commit(
    stack: Stack,
    old: Layers,
    params: Leaves,
    kept: Leaves,
    moved: Moved,
    nested: Tree,
    *,
    writes_params: bool,
    amends: bool = False,
) -> tuple[Leaves, Tree]:
    """The new params or the updates, and `nested` inside the states of the average and the masters.

    With `amends`, the move belongs to the step that has already ended at `params`.
    """
    if stack.average:
        full = masters.join(params, kept)
        new = _as_trained(moved.targets | moved_by(lambda: full, moved.updates), params, kept)
        follow = average.amend if amends else average.advance
        averaged = follow(stack.average, old.average, kept, full, new, moved.has_moved)
        nested = average.restarted(averaged, new, moved.is_healed)._replace(inner_state=nested)
        # The average has counted an edit of a resting leaf, so its fp32 master must take it too.
        resting = kept.keys() - moved.targets.keys()
        kept = kept | {name: full[name] for name in resting if kept[name].dtype == "float32"}
    replaced = masters.healed(moved.targets, params, moved.is_healed)
    values, kept = masters.store(moved.targets, replaced, kept, writes_params)
    return values | moved.rounded | moved.updates, with_masters(old, kept, nested)


def with_masters(old: Layers, kept: Leaves, nested: Tree) -> Tree:
    return nested if old.masters is None else masters.with_kept(old.masters, kept, nested)


def _as_trained(targets: Leaves, params: Leaves, kept: Leaves) -> Leaves:
    """What the weights become. Without an fp32 master they saturate, and with none they round."""

    def reach(name: Name, target: jax.Array, param: jax.Array) -> jax.Array:
        if name not in kept:
            return dtypes.unless_inf(target, dtypes.rounded(target, param.dtype))
        if kept[name].dtype == "float32":
            return target
        return jnp.where(dtypes.is_inf(param), target, dtypes.saturated(target, param.dtype))

    narrow = (name for name in targets if dtypes.is_narrow(params[name]))
    return targets | {name: reach(name, targets[name], params[name]) for name in narrow}
