"""Reading an optimizer state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ampgrad import _compact, _shares
from ampgrad._base import counters
from ampgrad._base.trees import Tree
from ampgrad._parts import tracking
from ampgrad._state import (
    AccumulateState,
    LocalSGDState,
    LossScaleState,
    SpikeState,
    StateOrHolder,
    optimizer_state,
    outermost_states,
    unboxed,
    without_wrappers,
)

Metrics = dict[str, jax.Array]
Rules = dict[str, Callable[[jax.Array, jax.Array], jax.Array]]

# How two wrappers side by side make one figure: that of the one which is worse off.
WORST: Rules = {
    **dict.fromkeys(("finite", "applied", "synced"), jnp.logical_and),
    **dict.fromkeys(("skipped_steps", "consecutive_skips", "micro_step", "period"), jnp.maximum),
    **dict.fromkeys(("loss_scale", "windows", "syncs", "live_replicas"), jnp.minimum),
    **dict.fromkeys(("spikes", "healed", "value", "weight", "noise_scale"), jnp.maximum),
    **dict.fromkeys(("sync_cost", "drift"), jnp.maximum),
    **dict.fromkeys(("grad_norm", "update_norm"), jnp.hypot),
}


def metrics(opt_state: StateOrHolder) -> dict[str, jax.Array]:
    """Returns the counters and flags of every wrapper in `opt_state`, inside or outside `jit`.

    A loss scale gives `loss_scale`, `skipped_steps`, `consecutive_skips`, `finite` and `applied`;
    `accumulate` gives `micro_step`, `windows`, `applied` and whatever is in its `track`;
    `skip_spikes` gives `spikes` and `applied`; local SGD gives `period`, `syncs`, `live_replicas`
    and `synced`, and with `heal=True` also `healed`, which counts the times that this replica was
    restored. The measured rule adds its last `sync_cost` and `drift`. Of two nested wrappers alike,
    the outer is reported.

    Of wrappers side by side, as under `optax.partition`, the worst figure is reported: a flag is
    true if it is for all; `loss_scale`, `windows`, `syncs` and `live_replicas` are the lowest; a
    norm covers all their params; and the rest are the highest.

    `finite` (no overflow was found), `applied` (the optimizer ran) and `synced` describe the last
    call. Gradients are checked when their window closes, so `finite` is true in mid-window. With no
    window, a call of weight 0 leaves it as it was.

    Args:
        opt_state: The optimizer state, or the `nnx.Optimizer` or `TrainState` that holds it.

    Returns:
        A flat dict of scalar arrays, with a leading axis if the state has replicas. They stay on
        the device, so nothing waits until you read one.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.dynamic_loss_scale(optax.sgd(0.1), initial_scale=8)
        >>> _, opt_state = tx.update(jnp.inf, tx.init(1.0))
        >>> report = ampgrad.metrics(opt_state)
        >>> float(report["loss_scale"]), bool(report["applied"])
        (4.0, False)
    """
    return combined(optimizer_state(opt_state), WORST)


def combined(tree: Tree, rules: Rules) -> Metrics:
    found: Metrics = {}
    for state in outermost_states(tree):
        for key, figure in _report(state, combined(state.inner_state, rules)).items():
            found[key] = rules[key](found[key], figure) if key in found else figure
    return found


def _report(state: Any, inner: Metrics) -> Metrics:
    def field(name: str) -> jax.Array:
        return unboxed(getattr(state, name))

    if isinstance(state, LossScaleState):
        names = "loss_scale", "skipped_steps", "consecutive_skips", "applied"
        own = {name: field(name) for name in names} | {"finite": field("consecutive_skips") == 0}
    elif isinstance(state, SpikeState):
        own = {name: field(name) for name in ("spikes", "applied")}
    elif isinstance(state, LocalSGDState):
        # `whole_round` has left this sync to its next call.
        is_owed = field("steps_since_sync") == counters.LARGEST_COUNT
        own = {
            "period": field("period"),
            "syncs": counters.incremented(field("syncs"), is_owed),
            "live_replicas": field("replicas") - jnp.maximum(field("lost_replicas"), 0),
            "synced": is_owed | ((field("steps_since_sync") == 0) & (field("syncs") > 0)),
        }
        own |= {"healed": unboxed(state.options["healed"])} if "healed" in state.options else {}
        if seen := state.options.get("measured"):
            own |= {"sync_cost": unboxed(seen.sync_cost), "drift": unboxed(seen.relative_drift)}
    elif isinstance(state, AccumulateState):
        own = {name: field(name) for name in ("micro_step", "windows", "applied")}
        own |= tracking.report(state.options)
        # Inner wrappers do not run in mid-window, so their flags are from an earlier call.
        if "finite" in inner:
            own["finite"] = inner["finite"] | ~own["applied"]
        if "synced" in inner:
            own["synced"] = inner["synced"] & (own["micro_step"] == 0)
    else:
        own = {}
    if "applied" in own and "applied" in inner:
        own["applied"] = own["applied"] & inner["applied"]
    return inner | own


def inner_state(opt_state: StateOrHolder) -> optax.OptState:
    """Returns the state that your own optimizer would have without the wrappers.

    Args:
        opt_state: The optimizer state, or the `nnx.Optimizer` or `TrainState` that holds it.

    Returns:
        `opt_state` with each wrapper's state replaced by the state inside it. What `compact_state`
        has coded is decoded, and what `shard_state` has split is joined.

    Examples:
        >>> import ampgrad, optax
        >>> opt_state = ampgrad.mixed_precision(optax.scale_by_adam(), every=4).init(1.0)
        >>> type(ampgrad.inner_state(opt_state)).__name__
        'ScaleByAdamState'
    """
    return _compact.unpacked(without_wrappers(_shares.joined(optimizer_state(opt_state))))
