"""The count of steps in a row that local SGD itself has skipped, for `check_health`.

It is kept as a negative `lost_replicas`, and gives way to any replicas that a sync has left out.
"""

from typing import Any

import jax.numpy as jnp

from ampgrad._base import counters
from ampgrad._state import LocalSGDState


def counted(state: LocalSGDState, is_sound: Any, has_weight: Any) -> LocalSGDState:
    if is_sound is True:
        return state
    lost = state.lost_replicas
    skips = jnp.where(is_sound, 0, counters.incremented(-lost))
    return state._replace(lost_replicas=jnp.where(has_weight & (lost <= 0), -skips, lost))


def with_lost(state: LocalSGDState, lost: Any) -> LocalSGDState:
    """After a sync that left out so many."""
    own = jnp.minimum(state.lost_replicas, 0)
    return state._replace(lost_replicas=jnp.where(lost > 0, lost, own))
