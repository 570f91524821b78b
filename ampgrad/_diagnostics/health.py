"""Turns the signs of a failing run into errors, on the host."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import arguments, dtypes
from ampgrad._diagnostics.overflows import read_overflows
from ampgrad._guards.loss_scale import LossScaleState
from ampgrad._parts.window.state import AccumulateState
from ampgrad._state.nesting import StateOrHolder, get_opt_state, unbox, walk_states
from ampgrad._sync.state import LocalSGDState

_MOST_NAMED = 5
_MOST_COMPARED = 4  # The smallest arrays, since they are copied to the host.


def check_health(opt_state: StateOrHolder, *, patience: int = 5) -> None:
    """Raises if the run can no longer make progress. Call it now and then, outside `jit`.

    It waits for the device, so do not call it on every step. Replicated states are fine.

    Args:
        opt_state: The optimizer state, or the `nnx.Optimizer` or `TrainState` that holds it.
        patience: How many skips in a row at the minimum scale count as stuck.

    Raises:
        RuntimeError: Steps keep being skipped at the minimum scale, a replica is not finite
            and was not healed, replicas with a codec started from different params, or state that
            differs between devices is typed as replicated.

    Warns:
        RuntimeWarning: A dynamic loss scale is at its maximum.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.static_loss_scale(optax.sgd(0.1), 1)
        >>> _, opt_state = tx.update(jnp.nan, tx.init(1.0))
        >>> ampgrad.check_health(opt_state, patience=1)
        Traceback (most recent call last):
        RuntimeError: The last 1 steps were skipped, and the loss scale is at its minimum, ...
    """
    patience = arguments.parse_integer("patience", patience, minimum=1)
    _check_mapping(get_opt_state(opt_state))
    scales = []
    for state in walk_states(get_opt_state(opt_state)):
        if isinstance(state, LossScaleState):
            _check_skips(state, patience)
            scales.append(state)
        elif isinstance(state, LocalSGDState):
            _check_replicas(state, patience)
    if scales:  # Only the smallest scales the loss, so the others may well grow to their maximum.
        _check_scaling(min(scales, key=lambda state: _read_max(state.loss_scale)))


def _check_mapping(opt_state: Any) -> None:
    """Refuses a state that is typed as replicated, but differs between devices.

    With `check_vma=False`, neither JAX nor the step can tell that such a state is wrong.
    """
    own = [
        state._replace(inner_state=None)
        if isinstance(state, AccumulateState)
        else state.inner_state
        for state in walk_states(opt_state)
        if isinstance(state, AccumulateState | LocalSGDState)
    ]
    arrays = [x for x in jax.tree.leaves(own) if isinstance(x, jax.Array) and dtypes.is_inexact(x)]
    shared = [x for x in arrays if not arguments.is_traced(x) and x.is_fully_replicated]
    for array in sorted(shared, key=lambda x: (x.ndim == 0, x.size))[:_MOST_COMPARED]:
        if len({np.asarray(shard.data).tobytes() for shard in array.addressable_shards}) > 1:
            raise RuntimeError(
                "The optimizer state differs between devices, but is typed as replicated, as by "
                "shard_map with check_vma=False. A checkpoint would hold only the first device's. "
                "Give the state a replica axis, with ampgrad.replicate."
            )


def _check_replicas(state: LocalSGDState, patience: int) -> None:
    skips = state.own_skips
    if stuck := _read_max((skips >= patience).sum()):
        raise RuntimeError(
            f"{stuck} of {_read_max(state.replicas)} replicas skipped their last steps, up to "
            f"{_read_max(skips)}, because the gradients were not finite. Likely causes: NaN or inf "
            "in the data or params, or too high a learning rate."
        )
    if lost := _read_max(
        state.left_out if state.broken_replicas is None else state.broken_replicas
    ):
        raise RuntimeError(
            f"{lost} of {_read_max(state.replicas)} replicas had non-finite params at the last "
            "sync and were left out. The likely cause is too high a learning rate. apply_gradients "
            "gives such a replica the shared params, and with heal=True a sound optimizer state "
            "too; no update can. If it lasts, restore a checkpoint."
        )
    if (
        state.anchors_differ is not None
        and _read_max(state.anchors_differ)
        and _read_max(state.syncs)
    ):
        raise RuntimeError(
            "The replicas started from different params. With a codec or eager=True only their "
            "changes travel, so they will never agree. Start all from the same params, with "
            "ampgrad.replicate."
        )


def _check_skips(state: LossScaleState, patience: int) -> None:
    if _read_max(state.skips_at_minimum) >= patience:
        raise RuntimeError(
            f"The last {_read_max(state.consecutive_skips)} steps were skipped, and the loss scale "
            "is at its minimum, so scaling is not what overflows. Likely causes: NaN or inf in "
            "the data or params, a forward pass that overflows fp16 (compute the loss in fp32, or "
            f"use bf16), or too high a learning rate. {_describe_overflows(state)}"
        )


def _check_scaling(state: LossScaleState) -> None:
    if _read_max(state.at_maximum):
        warnings.warn(
            f"The loss scale is at its maximum, {_read_max(state.loss_scale):g}. In fp16 that "
            "usually means that the loss is never scaled: use ampgrad.value_and_grad in place of "
            "jax.value_and_grad. bf16 and fp32 need no dynamic scale: pass loss_scale=1.",
            RuntimeWarning,
            stacklevel=3,
        )


def _describe_overflows(state: LossScaleState) -> str:
    if state.overflows is None:
        return "To see which leaves overflow, pass track_overflows=True."
    counts = read_overflows(state)
    named = ", ".join(f"{name} ({count})" for name, count in counts.most_common(_MOST_NAMED))
    more = f", and {len(counts) - _MOST_NAMED} more" if len(counts) > _MOST_NAMED else ""
    return f"Leaves that overflowed, and how often: {named}{more}."


def _read_max(field: Any) -> Any:
    """Returns the largest value over all replicas, as a Python number."""
    array = unbox(field)
    if arguments.is_traced(array):
        raise TypeError("check_health runs on the host. Call it outside jit, or log metrics().")
    return jnp.max(array).item()
