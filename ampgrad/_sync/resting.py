"""What has not trained since its last sync, and so must not be moved by the next.

No state records that, so it is read from the counters and from the values themselves.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, trees
from ampgrad._base.trees import Leaves, Name
from ampgrad._comm import collectives
from ampgrad._sync import constants
from ampgrad._sync.timetable import Events

_TINY = float(jnp.finfo(jnp.float16).smallest_normal)


class Idle(NamedTuple):
    """Whether a fragment rests in a forced sync. If that is wrong, it loses only its outer step."""

    is_idle: Any = False  # It is plainly averaged, so momentum alone does not move it.
    has_just_left: Any = False  # Its anchor is ahead of its params, which is no progress.


def detect_idle(
    events: Events,
    index: int,
    params: Leaves,
    anchors: Leaves,
    tolerances: dict[Name, float],
    is_applied: Any,
    is_live: jax.Array,
    all_axes: axes.Axes,
) -> Idle:
    """Finds out whether no live replica has trained this fragment since it was last sent."""
    if events.is_forced is False:
        return Idle()
    rounding = {name: 4 * float(jnp.finfo(anchors[name].dtype).eps) for name in params}
    at_anchor = are_near(params, anchors, rounding | tolerances)
    rests = jnp.logical_not(is_applied) & (events.just_sent[index] | at_anchor)
    is_idle = events.is_forced & axes.holds_everywhere(rests | ~is_live, all_axes)
    return Idle(is_idle, is_idle & events.just_left[index])


def find_tolerances(storage: str | None, params: Leaves) -> dict[Name, float]:
    """Returns the fraction by which each 16-bit param may miss its anchor, given its `storage`."""
    if storage in ("float32", "remainder"):
        return {}
    gaps = {
        name: float(jnp.finfo(x.dtype).eps) for name, x in params.items() if dtypes.is_narrow(x)
    }
    return {n: {None: x / 2, "stochastic": x}.get(storage, x * x) for n, x in gaps.items()}


def are_near(params: Leaves, anchors: Leaves, tolerances: dict[Name, float]) -> jax.Array:
    """Whether each is within its tolerance of its anchor. Tiny fp16 values are evenly spaced."""
    sizes = {n: jnp.maximum(jnp.abs(dtypes.widen(anchors[n])), _TINY) for n in params}
    changes = constants.compute_changes(anchors, params)
    flags = [(jnp.abs(x) <= tolerances[name] * sizes[name]).all() for name, x in changes.items()]
    return jnp.array(flags, bool).all()


def flag_still(
    params: Leaves, anchors: Leaves, is_live: jax.Array, names: axes.Axes, all_axes: axes.Axes
) -> dict[Name, jax.Array]:
    """Flags each param that is equal on all live replicas, and to its anchor if it has one."""
    if not params:
        return {}
    flags = collectives.are_equal(list(params.values()), is_live, names)
    if anchors:
        flags &= jnp.stack([is_at(x, anchors[name]) | ~is_live for name, x in params.items()])
    return dict(zip(params, axes.holds_everywhere(flags, all_axes), strict=True))


def is_at(param: jax.Array, anchor: jax.Array) -> jax.Array:
    """Whether a param equals its anchor, once it is rounded to the anchor's dtype."""
    if dtypes.is_narrow(anchor):
        param = dtypes.keep_inf(param, dtypes.round_to(param, anchor.dtype))
    return (param == dtypes.widen(anchor)).all()


def blank(still: dict[Name, jax.Array], leaves: Leaves) -> Leaves:
    """Puts zeros in place of the frozen leaves, which may be infinite on purpose."""
    return leaves | {n: trees.zero_unless(~still[n], x) for n, x in leaves.items() if n in still}


def put_back(still: dict[Name, jax.Array], old: Leaves, new: Leaves) -> Leaves:
    """Returns `new`, with the old values of the leaves that `still` flags."""
    kept = {
        n: jnp.where(still[n], jnp.asarray(old[n], x.dtype), x)
        for n, x in new.items()
        if n in still
    }
    return new | kept
