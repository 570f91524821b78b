"""The rule by which a saved run moves to another number of replicas.

Neighbouring replicas form as many equal groups as both counts allow. Each group is merged, and
every new replica of that group starts from the result.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad import _wrappers
from ampgrad._base import dtypes, names
from ampgrad._base.trees import Leaves, Name
from ampgrad._leaves import is_statistic
from ampgrad._parts.storage import STORAGES, storage_of
from ampgrad._replicas.merging import sound_replicas
from ampgrad._state import (
    TRACKED,
    AccumulateState,
    LocalSGDState,
    LossScaleState,
    MasterWeightsState,
)
from ampgrad._wrappers import Wrappers

_SUMS = "window", "residual", "maxima", "noise_sums"


class Resize(NamedTuple):
    before: int
    after: int
    leaves: frozenset[Name]  # Those with this axis.

    @property
    def groups(self) -> int:
        return math.gcd(self.before, self.after)

    def grouped(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(self.groups, self.before // self.groups, *leaf.shape[1:])

    def spread(self, merged: np.ndarray) -> np.ndarray:
        return np.repeat(merged, self.after // self.groups, axis=0)


def planned(saved: Leaves, wanted: Leaves, states: Wrappers) -> Resize | None:
    """The change of replica count, if that explains every shape that differs."""
    if saved.keys() != wanted.keys():
        return None
    shapes = {name: (np.shape(saved[name]), np.shape(wanted[name])) for name in wanted}
    changed = {name: pair for name, pair in shapes.items() if pair[0] != pair[1]}
    counts = {(old[:1], new[:1]) for old, new in changed.values()}
    if len(counts) != 1 or any(old[1:] != new[1:] for old, new in changed.values()):
        return None
    before, after = counts.pop()
    if not (any(before) and any(after)):
        return None

    # A model that merely has fewer rows somewhere must not pass for one with fewer replicas.
    stacks = [(*state, "options", f"stacked_{key}") for state in states for key in _SUMS]
    if counters := {name for state in states for name in _counters(wanted, state, states)}:
        rows = {name for name in wanted if names.is_under(name, *stacks)}
        is_replica_axis = not counters.isdisjoint(changed) or changed.keys() == rows
    else:
        is_replica_axis = all(name in changed for name, (shape, _) in shapes.items() if shape)
    return Resize(before[0], after[0], frozenset(changed)) if is_replica_axis else None


def resized(saved: Leaves, plan: Resize, states: Wrappers, known_as: Mapping[Name, Name]) -> Leaves:
    """Takes and returns arrays on the host. `known_as` has the leaves' names without Flax boxes."""

    def of_kind(kind: type) -> list[Name]:
        return [state for state in states if states[state] is kind]

    windows = [(*state, "options") for state in of_kind(AccumulateState)]
    local_sgds = [s for s in of_kind(LocalSGDState) if _counters(plan.leaves, s, states)]
    # Under local SGD each replica applies a window of its own. Otherwise they add up to one.
    own = [window for window in windows if any(names.is_under(s, window[:-1]) for s in local_sgds)]
    in_windows = {name for name in plan.leaves if names.is_under(name, *windows)}
    tracked = {name for name in in_windows if any(key.startswith(TRACKED) for key in name)}
    sums = in_windows - tracked
    scales = {
        name
        for state in of_kind(LossScaleState)
        for name in _wrappers.counter_names(saved, state, "loss_scale")
    }
    plain = set(known_as.values())
    statistics = {name for name in plan.leaves if is_statistic(known_as[name], plain)}
    live = _live_replicas([saved[name] for name in plan.leaves - in_windows], plan)

    def rule(name: Name) -> Callable[[np.ndarray], np.ndarray]:
        if dtypes.is_key(saved[name]):
            return lambda keys: _streams(keys, plan)
        if name in statistics:
            return lambda leaf: plan.spread(plan.grouped(leaf).max(1))
        if name in sums and not names.is_under(name, *own):
            share = plan.after // plan.groups
            return lambda leaf: plan.spread(plan.grouped(leaf).sum(1) / share).astype(leaf.dtype)
        if name in scales:
            return lambda leaf: plan.spread(plan.grouped(leaf).min(1))
        return lambda leaf: plan.spread(_merged(plan.grouped(leaf), live))

    with np.errstate(invalid="ignore", over="ignore"):  # Non-finite values are data here.
        result = saved | {name: rule(name)(saved[name]) for name in plan.leaves}
        for param, kept in _masters_of(saved, plan, states, known_as).items():
            result[param], result[kept] = _merged_masters(saved[param], saved[kept], plan, live)
    return result


def _merged_masters(param: Any, kept: Any, plan: Resize, live: np.ndarray) -> tuple[Any, Any]:
    """The mean of the params is not the rounded mean of the masters, and would pass for an edit."""
    storage = STORAGES[storage_of(kept)]
    masters = plan.grouped(np.asarray(storage.joined(jnp.asarray(param), kept)))
    master = jnp.asarray(plan.spread(_merged(masters, live)))
    kept = storage.kept(master, param.dtype, kept)
    rounded = jnp.where(jnp.isinf(master), master, storage.rounded(master, param.dtype, kept))
    return np.asarray(rounded.astype(param.dtype)), np.asarray(kept)


def _counters(leaves: Collection[Name], state: Name, states: Wrappers) -> set[Name]:
    fields = _wrappers.counters(states[state])
    return {name for field in fields for name in _wrappers.counter_names(leaves, state, field)}


def _live_replicas(leaves: list[Any], plan: Resize) -> np.ndarray:
    """Which replicas count in each group: those that did not blow up, or all if none is left."""
    live = np.ones(plan.before, bool)
    for leaf in filter(dtypes.is_inexact, leaves):
        live &= sound_replicas(leaf)
    live = plan.grouped(live)
    return live | ~live.any(1, keepdims=True)


def _merged(groups: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The mean of each group's live replicas; for integers and flags, the first of those."""
    merged = []
    for group, is_live in zip(groups, live, strict=True):
        members = group[is_live]
        if dtypes.is_inexact(members):
            wide = members.astype(np.complex128 if np.iscomplexobj(members) else np.float64)
            mean = wide.mean(0).astype(members.dtype)
            merged.append(np.where((members == members[0]).all(0), members[0], mean))
        else:
            merged.append(members[0])
    return np.stack(merged)


def _streams(keys: Any, plan: Resize) -> Any:
    """Replicas that shared a key still do. Otherwise each gets a stream that none has used."""
    data = np.asarray(jax.random.key_data(keys))
    firsts = keys[plan.spread(plan.grouped(np.arange(plan.before))[:, 0])]
    if (data == data[0]).all():
        return firsts
    # Flax folds a count that rises from 0 into these keys, so stay far away from it.
    salts = np.uint32(2**32 - 1) - np.arange(plan.after, dtype=np.uint32)
    return jax.vmap(jnp.vectorize(jax.random.fold_in))(firsts, salts)


def _masters_of(
    saved: Leaves, plan: Resize, states: Wrappers, known_as: Mapping[Name, Name]
) -> dict[Name, Name]:
    """What each 16-bit param's master keeps, where structure and values leave no doubt."""
    stored_as = {known_as[name]: name for name in plan.leaves}
    narrow = {
        plain: name
        for plain, name in stored_as.items()
        if dtypes.is_narrow(saved[name]) and not names.is_under(name, *states)
    }
    subtrees = {name[:length] for name in narrow for length in range(len(name) + 1)}

    found = {}
    for state in (state for state in states if states[state] is MasterWeightsState):
        masters = names.under(stored_as, (*state, "masters"))
        storages = {storage_of(saved[name]) for name in masters.values()}
        # The params are a subtree with a 16-bit leaf for each master.
        candidates = [
            {narrow[root + param]: kept for param, kept in masters.items()}
            for root in subtrees
            if all(
                root + param in narrow and saved[narrow[root + param]].shape == saved[kept].shape
                for param, kept in masters.items()
            )
        ]
        if storages == {"float32"}:  # An average of the weights may have the same structure.
            pairs = (pair for candidate in candidates for pair in candidate.items())
            found |= {param: kept for param, kept in pairs if _rounds_to(saved[kept], saved[param])}
        elif "stochastic" not in storages and len(candidates) == 1:
            found |= candidates[0]
    return found


def _rounds_to(master: np.ndarray, param: np.ndarray) -> bool:
    rounded = dtypes.rounded(jnp.asarray(master), param.dtype)
    return np.array_equal(rounded, param.astype(np.float32), equal_nan=True)
