"""Which leaves made steps overflow."""

import collections

import jax.numpy as jnp

from ampgrad._base import trees
from ampgrad._base.arguments import is_traced
from ampgrad._guards.loss_scale import LossScaleState
from ampgrad._state.nesting import StateOrHolder, require_states


def overflow_counts(opt_state: StateOrHolder) -> dict[str, int]:
    """Returns how many steps each leaf made non-finite, by path, the most frequent first.

    Call it outside `jit`, on a loss scale made with `track_overflows=True`. Leaves that never
    overflowed are left out. Of several replicas, the highest count is given.

    Args:
        opt_state: The optimizer state, or the `nnx.Optimizer` or `TrainState` that holds it.

    Returns:
        The number of steps for each path, whose keys are joined by slashes.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.dynamic_loss_scale(optax.sgd(0.1), track_overflows=True)
        >>> grads = {"embed": 1.0, "head": {"w": jnp.inf}}
        >>> _, opt_state = tx.update(grads, tx.init(grads))
        >>> ampgrad.overflow_counts(opt_state)
        {'head/w': 1}
    """
    states = require_states(opt_state, LossScaleState, "loss scale")
    if all(state.overflows is None for state in states):
        raise ValueError(
            "This loss scale does not count overflows by leaf. Make it with track_overflows=True."
        )
    counts: collections.Counter[str] = collections.Counter()
    for state in states:
        counts.update(read_overflows(state))
    return dict(counts.most_common())


def read_overflows(state: LossScaleState) -> collections.Counter[str]:
    """Returns how often each leaf overflowed under one loss scale, for those that ever did."""
    counts: collections.Counter[str] = collections.Counter()
    for name, count in trees.name_leaves(state.overflows).items():
        if is_traced(count):
            raise TypeError("overflow_counts runs on the host. Call it outside jit.")
        counts["/".join(name)] = jnp.max(count).item()
    return +counts
