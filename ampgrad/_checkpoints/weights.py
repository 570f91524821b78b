"""Picks a model's weights out of a saved run, with no optimizer to say what is where."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad import _shares, _wrappers
from ampgrad._base import dtypes, names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._checkpoints.resize import Resize, resized
from ampgrad._parts import masters
from ampgrad._parts.storage import storage_of
from ampgrad._state import AverageState, MasterWeightsState
from ampgrad._wrappers import Wrappers

KINDS = "params", "masters", "average"
_HOLDERS = {"masters": MasterWeightsState, "average": AverageState}  # By their field.
_USUAL_KEYS = ("params",), ("model",)
_RESTORE_ALL = "Restore the whole run, and call master_params or averaged_params."

# For each leaf of the target, the saved array that fills it, or a param and what its master keeps.
Sources = dict[Name, tuple[Name, ...]]


class MisfitError(Exception):
    """Its arguments are the problem and the advice."""


def select(stored: Tree, target: Tree, wanted: Leaves, kind: str) -> tuple[Sources, int | None]:
    """Also returns the size of a replica axis that the target lacks."""
    saved, states = names.stored_leaves(stored), _wrappers.find(stored)
    optimizers = {*states, *(n[: n.index("opt_state") + 1] for n in saved if "opt_state" in n)}
    outside = {name: x for name, x in saved.items() if not names.is_under(name, *optimizers)}

    own = _own_names(saved, wanted, outside)
    _require_whole(
        outside, own.values(), trees.places(target) - trees.by_name(target).keys(), optimizers
    )
    replicas = _replicas(saved, states, [(saved[own[name]], x) for name, x in wanted.items()])
    _require_alike(saved, own, wanted, replicas)

    if kind != "params" and _shares.whole_shapes(saved, one_row=False):
        raise MisfitError(f"shard_state has split its {kind} among the replicas", _RESTORE_ALL)
    better = {} if kind == "params" else _sources_in_states(saved, outside, states, kind, own)
    is_exact = kind == "masters" and not any(_is_narrow(saved[name]) for name in own.values())
    if kind != "params" and not better and not is_exact:
        raise MisfitError(
            f"it holds no {kind} for these params",
            "Pass only='params'. If the optimizer's state was saved as another item, restore both.",
        )
    return {name: better.get(x, (x,)) for name, x in own.items()}, replicas


def join(weight: Any, kept: Any = None) -> Any:
    if kept is None:
        return weight
    master = masters.current(weight, jnp.asarray(kept))
    return master if isinstance(weight, jax.Array) else np.asarray(master)


def merge(leaves: Leaves, wanted: Leaves, replicas: int, known_as: dict[Name, Name]) -> Leaves:
    """The mean of the replicas, on the host. It is in at least fp32, so that it is rounded once."""
    stacked = {
        name: leaf.astype(np.float32) if dtypes.is_narrow(leaf) else leaf
        for name, leaf in leaves.items()
        if np.shape(leaf) != np.shape(wanted[name])
    }
    merged = resized(stacked, Resize(replicas, 1, frozenset(stacked)), {}, known_as)
    return leaves | {name: leaf[0] for name, leaf in merged.items()}


def cast(name: Name, leaf: Any, like: Any) -> Any:
    if not (dtypes.is_inexact(like) and hasattr(like, "dtype")) or leaf.dtype == like.dtype:
        return leaf
    xp = leaf.__array_namespace__()
    with np.errstate(over="ignore"):
        result = leaf.astype(like.dtype)
    if xp.any(xp.isfinite(leaf) & ~xp.isfinite(result)):
        raise ValueError(
            f"{names.shown(name)} holds values that overflow {like.dtype}. Give it a dtype of a "
            "wider range in the target."
        )
    return result


def _found(name: Name, leaves: Collection[Name]) -> Name | None:
    """Either side may have the leaf in a Flax variable."""
    unboxed = name[:-1] if name[-1:] == ("value",) else name
    return next((x for x in (name, (*name, "value"), unboxed) if x in leaves), None)


def _roots(leaves: Leaves, members: Collection[Name]) -> list[Name]:
    """The subtrees of `leaves` that have all `members`, the shallowest first."""
    subtrees = {name[:depth] for name in leaves for depth in range(len(name) + 1)}
    found = (x for x in subtrees if all(_found(x + name, leaves) is not None for name in members))
    return sorted(found, key=lambda root: (len(root), root))


def _own_names(saved: Leaves, wanted: Leaves, outside: Leaves) -> dict[Name, Name]:
    if not wanted:
        raise MisfitError("the target holds no arrays", "Pass one such as {'params': params}.")
    own = {name: found for name in wanted if (found := _found(name, saved)) is not None}
    if missing := [name for name in wanted if name not in own]:
        if roots := _roots(outside, wanted):
            nested = "".join(f"{{{key!r}: " for key in roots[0]) + "target" + "}" * len(roots[0])
            advice = f"Nest the target as the run was saved: {nested}."
        else:
            keys = ", ".join(sorted({names.shown(name[:1]) for name in saved}))
            advice = f"Build the target from the same model, under the saved keys: {keys}."
        found = [f"{names.shown(name)} is in the target, but not saved" for name in missing]
        raise MisfitError(names.summary(found), advice)
    return own


def _require_whole(
    saved: Leaves, taken: Collection[Name], skipped: set[Name], optimizers: set[Name]
) -> None:
    """A target may leave out what lies beside the model, but a missing layer is a mistake."""
    entered = {name[:depth] for name in taken for depth in range(len(name) + 1)}
    holders = {(), *(name[:depth] for name in optimizers for depth in range(len(name)))}
    found = []
    for name, leaf in saved.items():
        if name not in entered and _is_of(leaf, jnp.inexact) and not names.is_under(name, *skipped):
            fork = max((name[:i] for i in range(len(name)) if name[:i] in entered), key=len)
            if fork not in holders:
                found.append(f"{names.shown(name)} is saved, but not in the target")
    if found:
        advice = "Build the target from the same model, with None for what it should leave out."
        raise MisfitError(names.summary(found), advice)


def _replicas(saved: Leaves, states: Wrappers, pairs: list[tuple[Any, Any]]) -> int | None:
    """Stacked layers must not pass for replicas, so the counters, or all arrays, need the axis."""
    counters = [
        name
        for state, kind in states.items()
        for field in _wrappers.counters(kind)
        for name in _wrappers.counter_names(saved, state, field)
    ]
    arrays = [name for name, leaf in saved.items() if getattr(leaf, "storage", None)]
    sizes = {np.shape(saved[name])[:1] for name in counters or arrays}
    if len(sizes) != 1 or not (size := sizes.pop()):
        return None
    return size[0] if any(np.shape(x) == size + np.shape(like) for x, like in pairs) else None


def _require_alike(
    saved: Leaves, own: dict[Name, Name], wanted: Leaves, replicas: int | None
) -> None:
    found = []
    for name, like in wanted.items():
        leaf, shown = saved[own[name]], names.shown(name)
        have, want = np.shape(leaf), np.shape(like)
        is_array = hasattr(like, "dtype") and getattr(leaf, "storage", None)
        is_cast = _is_of(leaf, jnp.floating) and _is_of(like, jnp.floating)
        if have != ((replicas, *want) if replicas and have else want):
            found.append(f"{shown} is saved with shape {have}, not {want}")
        elif is_array and not is_cast and leaf.dtype != like.dtype:
            found.append(f"{shown} is saved as {leaf.dtype}, not {like.dtype}")
    if found:
        raise MisfitError(names.summary(found), "Build the target from the same model.")


def _sources_in_states(
    saved: Leaves, outside: Leaves, states: Wrappers, kind: str, own: dict[Name, Name]
) -> Sources:
    """By the saved name of each param that the target takes, and that has a master or average."""
    sources, taken = {}, set(own.values())
    for state in (state for state in states if states[state] is _HOLDERS[kind]):
        kept = names.under(saved, (*state, kind))
        roots = _params_roots(state, kept, outside, kind)
        pairs = [(_found(root + name, outside), name) for root in roots for name in kept]
        for param, name in ((x, name) for x, name in pairs if x is not None and x in taken):
            if len(roots) > 1 or param in sources:
                problem = f"it does not show which optimizer trained {names.shown(param)}"
                raise MisfitError(problem, _RESTORE_ALL)
            if kind == "average":
                sources[param] = ((*state, kind, *name),)
            else:
                is_seed = storage_of(kept[name]) == "stochastic"
                sources[param] = (param,) if is_seed else (param, (*state, kind, *name))
    return sources


def _params_roots(state: Name, kept: Leaves, outside: Leaves, kind: str) -> list[Name]:
    """Where the params of `state` may be. A run can hold several models of the same shapes."""

    def fits(param: Any, copy: Any) -> bool:
        if kind == "average":
            return param.shape == copy.shape
        return _is_narrow(param) and (param.shape == copy.shape or storage_of(copy) == "stochastic")

    def shared(root: Name) -> int:
        return max(depth for depth in range(len(root) + 1) if root[:depth] == state[:depth])

    roots = [
        root
        for root in _roots(outside, kept)
        if all(fits(outside[_found(root + name, outside) or ()], x) for name, x in kept.items())
    ]
    nearest = max(map(shared, roots), default=0)
    roots = [root for root in roots if shared(root) == nearest]
    return [root for root in roots if root[nearest:] in _USUAL_KEYS] or roots


def _is_of(saved: Any, kind: type) -> bool:
    """Unlike `dtypes.is_of`, for Orbax's metadata too."""
    return getattr(saved, "dtype", None) is not None and jnp.issubdtype(saved.dtype, kind)


def _is_narrow(saved: Any) -> bool:
    return _is_of(saved, jnp.floating) and saved.dtype.itemsize < 4
