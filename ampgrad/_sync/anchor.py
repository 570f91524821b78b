"""The anchor: the copy of the shared params that the replicas last agreed on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, finite, gate, trees
from ampgrad._base.trees import Leaves
from ampgrad._comm import collectives
from ampgrad._state import slots
from ampgrad._sync import constants
from ampgrad._sync.state import LocalSGDState


def take(
    state: LocalSGDState,
    params: Callable[[], Leaves],
    dtype: Any,
    names: axes.Axes,
    model_axes: axes.Axes,
) -> tuple[LocalSGDState, Any]:
    """Takes the anchor on a state's first step, so that weights may be loaded after `init`.

    Also returns a flag that is always true, for the optimizer to wait for. Otherwise XLA would copy
    the old params on every step, in case the anchor still had to read them.
    """
    if state.anchor is None:
        return state, True

    def copy(carry: tuple[dict[str, Any], jax.Array]) -> tuple[dict[str, Any], jax.Array]:
        leaves, old = params(), trees.name_leaves(carry[0]["anchor"])
        wide = {name: dtypes.widen(leaves[name]) for name in old}
        bundles = enumerate(collectives.bundle_leaves(wide))
        tamed = {(str(index),): constants.tame(x) for index, x in bundles}
        anchors = {name: cast(x, old[name].dtype) for name, x in wide.items()}
        # Any other infinity must not pass for a constant. One NaN leaves the replica out.
        is_sound = constants.are_sound(wide, {}, names, model_axes)
        if filled := [name for name, x in anchors.items() if x.size]:
            smallest = min(filled, key=lambda name: anchors[name].size)
            anchors[smallest] += finite.make_nan_unless(is_sound, anchors[smallest].dtype)
        taken = carry[0] | {
            "anchor": trees.replace_leaves(carry[0]["anchor"], anchors),
            "anchors_differ": collectives.differ(tamed, names, model_axes, counts_broken=True),
        }
        if state.anchor_rounded is not None:
            taken["anchor_rounded"] = ~axes.holds_everywhere(
                fits_in(dtype, wide), (*names, *model_axes)
            )
        return taken, jnp.array(True)

    own = {name: getattr(state, name) for name in ("anchor", "anchors_differ", "anchor_rounded")}
    taken, is_taken = gate.branch(state.replicas == 0, copy, (own, state.replicas > 0))
    return slots.put(state, **taken), is_taken


def cast(param: Any, dtype: Any) -> jax.Array:
    """Casts a param to the anchor's dtype. A mask of fp32's `finfo.min` must not become -inf."""
    if jnp.finfo(dtype).bits < 32:
        param = dtypes.keep_inf(param, dtypes.saturate(param, dtype))
    return jnp.asarray(param, dtype)


def fits_in(dtype: Any, leaves: Leaves) -> jax.Array:
    """Whether an anchor of this dtype holds all of `leaves` exactly."""
    singles = (jnp.asarray(x) for x in leaves.values() if dtypes.is_single(x))
    flags = (dtypes.keep_inf(x, dtypes.round_to(x, dtype)) == x for x in singles)
    return jnp.array([flag.all() for flag in flags], bool).all()
