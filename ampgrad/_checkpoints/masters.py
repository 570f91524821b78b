"""Carries a master over into another storage."""

from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, names
from ampgrad._base.trees import Name
from ampgrad._parts.storage import STORAGES, identify_storage, to_ulps
from ampgrad._state.errors import CarryError, require_alike

_REMAINDERS = {"remainder", "remainder8"}


def carry_master(name: Name, kept: Any, fresh: Any | None) -> Any:
    """Returns what to keep beside one 16-bit param. `fresh` is `None` if the new state has none."""
    old, shown = identify_storage(kept), names.show(name)
    if fresh is None and old == "stochastic":
        return None
    if fresh is None or (new := identify_storage(fresh)) == "stochastic" != old:
        problem = f"plain_state holds a master of {shown}, which opt_state has no place for"
        raise CarryError(problem, "Keep master weights with a storage that holds them", "masters")
    if old == "stochastic" != new:
        return fresh  # The param was its own master.
    require_alike({name: kept}, {name: fresh})
    if (converted := _convert(kept, fresh)) is None:
        problem = f"The master of {shown} cannot move from storage={old!r} straight to {new!r}"
        raise CarryError(problem, "Adopt it into a state with storage='float32' first", "masters")
    return converted


def _convert(kept: jax.Array, fresh: jax.Array) -> jax.Array | None:
    """Returns `kept` in the storage of `fresh`, or `None` if that takes the param.

    Neither of two lean storages holds the param.
    """
    old, new = identify_storage(kept), identify_storage(fresh)
    if kept.dtype == fresh.dtype:
        return kept
    if {old, new} == _REMAINDERS:
        return _to_remainder(fresh, to_ulps(jnp.asarray(kept)))
    if "float32" not in (old, new):
        return None

    lean = fresh if old == "float32" else kept
    dtype = jnp.bfloat16 if identify_storage(lean) in _REMAINDERS else lean.dtype
    wide = jnp.asarray(kept) if old == "float32" else jnp.asarray(fresh)
    param = jnp.where(jnp.isinf(wide), wide, dtypes.round_to(wide, dtype)).astype(dtype)
    master, storage = STORAGES[old].join(param, jnp.asarray(kept)), STORAGES[new]
    if new == "remainder8":
        ulps = dtypes.to_bits(master) - dtypes.to_bits(dtypes.widen(param))
        return _to_remainder(fresh, ulps)
    # The storages round a tie differently. One fp32 ulp toward the param settles it.
    survives = storage.join(param, storage.keep(master, dtype, fresh)) == master
    master = jnp.where(survives, master, jnp.nextafter(master, dtypes.widen(param)))
    return storage.keep(master, dtype, fresh)


def _to_remainder(fresh: jax.Array, ulps: jax.Array) -> jax.Array:
    """Returns the nearest remainder that does not round the master on to another param."""
    limits, unit = jnp.iinfo(fresh.dtype), to_ulps(jnp.ones((), fresh.dtype))
    return jnp.clip(jnp.round(ulps / unit), limits.min, limits.max).astype(fresh.dtype)
