"""Reading an optimizer state."""

from typing import Any

import jax
import optax

from ampgrad._base.trees import Tree
from ampgrad._forms import compact, shares
from ampgrad._state.nesting import (
    StateOrHolder,
    drop_wrappers,
    find_outermost_states,
    get_opt_state,
    unbox,
)
from ampgrad._state.slots import Combine, Metrics, get_kind, list_kinds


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
    return collect(get_opt_state(opt_state))


def collect(tree: Tree, **rules: Combine) -> Metrics:
    """Returns the metrics of `tree`. The `rules` overrule how two wrappers' figures become one."""
    rules = {key: rule for kind in list_kinds() for key, rule in kind.metrics.items()} | rules
    found: Metrics = {}
    for state in find_outermost_states(tree):
        for key, figure in _report(state, collect(state.inner_state, **rules)).items():
            found[key] = rules[key](found[key], figure) if key in found else figure
    return found


def _report(state: Any, inner: Metrics) -> Metrics:
    """Adds one wrapper's figures to those of the wrappers inside it."""
    kind = get_kind(state)
    own = {key: unbox(getattr(state, key)) for key in kind.metrics if key in state._fields}
    own |= kind.report(state, inner) if kind.report else {}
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
    return compact.unpack_all(drop_wrappers(shares.join(get_opt_state(opt_state))))
