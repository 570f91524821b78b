"""Reading an optimizer state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base.trees import Tree
from ampgrad._state import (
    AccumulateState,
    LocalSGDState,
    LossScaleState,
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
}


def metrics(opt_state: Any) -> Metrics:
    """Returns the counters and flags of every wrapper in `opt_state`, inside or outside `jit`.

    A loss scale gives `loss_scale`, `skipped_steps`, `consecutive_skips`, `finite` and `applied`;
    `accumulate` gives `micro_step`, `windows` and `applied`; local SGD gives `period`, `syncs`,
    `live_replicas` and `synced`. Of two nested wrappers alike, the outer is reported.

    Of wrappers side by side, as under `optax.partition`, the worst figure is reported: a flag is
    true if it is for all; the skips, `micro_step` and `period` are the highest, and the rest the
    lowest.

    `finite` (no overflow was found), `applied` (the optimizer ran) and `synced` describe the last
    call. Gradients are checked when their window closes, so `finite` is true in mid-window.

    Args:
        opt_state: The optimizer state, or the `nnx.Optimizer` or `TrainState` that holds it.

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
    elif isinstance(state, LocalSGDState):
        own = {
            "period": field("period"),
            "syncs": field("syncs"),
            "live_replicas": field("replicas") - field("lost_replicas"),
            "synced": (field("steps_since_sync") == 0) & (field("syncs") > 0),
        }
    elif isinstance(state, AccumulateState):
        own = {name: field(name) for name in ("micro_step", "windows", "applied")}
        # Inner wrappers do not run in mid-window, so their flags are from an earlier call.
        if "finite" in inner:
            own["finite"] = inner["finite"] | ~own["applied"]
        if "synced" in inner:
            own["synced"] = inner["synced"] & (own["micro_step"] == 0)
        if "applied" in inner:
            own["applied"] = own["applied"] & inner["applied"]
    else:
        own = {}
    return inner | own


def inner_state(opt_state: Any) -> Tree:
    """Returns the state that your own optimizer would have without the wrappers.

    Args:
        opt_state: The optimizer state, or the `nnx.Optimizer` or `TrainState` that holds it.

    Examples:
        >>> import ampgrad, optax
        >>> opt_state = ampgrad.mixed_precision(optax.scale_by_adam(), every=4).init(1.0)
        >>> type(ampgrad.inner_state(opt_state)).__name__
        'ScaleByAdamState'
    """
    return without_wrappers(optimizer_state(opt_state))
