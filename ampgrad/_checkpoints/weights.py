"""Picks a model's weights out of a saved run, with no optimizer to say what is where."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._base import dtypes, names, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._checkpoints import resize
from ampgrad._checkpoints.folders import Checkpoint
from ampgrad._forms import shares
from ampgrad._parts import average, masters
from ampgrad._parts.average import AverageState, LastStep
from ampgrad._parts.storage import identify_storage
from ampgrad._state import finding
from ampgrad._state.finding import Wrappers
from ampgrad._state.slots import Role

_ROLES = {"masters": Role.MASTERS, "average": Role.AVERAGE, "anchor": Role.ANCHOR}
KINDS = "params", *_ROLES
_RESTORE_ALL = "Restore the whole run, and call master_params, averaged_params or anchor_params."


class Source(NamedTuple):
    """The saved arrays that make one leaf of the target."""

    weight: Name
    kept: Name | None = None  # By its master.
    # The average of that weight, and the last step's part in it, which an edit since then amends.
    average: Name | None = None
    fraction: Name | None = None
    reached: Name | None = None

    @property
    def parts(self) -> list[Name]:
        return [part for part in self if part is not None]


Sources = dict[Name, Source]


class MisfitError(Exception):
    """Its arguments are the problem and the advice."""


def select(
    checkpoint: Checkpoint, target: Tree, wanted: Leaves, kind: str
) -> tuple[Sources, int | None]:
    """Returns the source of each wanted leaf, and the size of a replica axis that those lack."""
    saved, states = names.name_stored_leaves(checkpoint.stored), finding.find(checkpoint.stored)
    optimizers = finding.find_optimizers(saved, states)
    outside = {name: x for name, x in saved.items() if not names.is_under(name, *optimizers)}

    own = _match_names(saved, wanted, outside)
    _require_whole(
        outside,
        own.values(),
        trees.list_places(target) - trees.name_leaves(target).keys(),
        optimizers,
    )
    replicas = _count_replicas(saved, states, [(saved[own[name]], x) for name, x in wanted.items()])
    _require_alike(saved, own, wanted, replicas)
    if kind == "params":
        return {name: Source(x) for name, x in own.items()}, replicas

    if shares.find_whole_shapes(saved, one_row=False):
        raise MisfitError(f"shard_state has split its {kind} among the replicas", _RESTORE_ALL)
    better = _find_sources(saved, outside, states, kind, own)
    is_exact = kind == "masters" and not any(_is_narrow(saved[name]) for name in own.values())
    if not better and not is_exact:
        other = "only='masters' with resize=True" if kind == "anchor" else "only='params'"
        raise MisfitError(f"it holds no {kind} for these params", f"Pass {other}.")
    if kind == "anchor":  # Until the first step takes it, the masters are the shared model.
        counters = finding.find_numbers(saved, states, Role.REPLICAS)
        counts = checkpoint.read_on_host(counters.values())
        taken = [state for state, name in counters.items() if np.any(counts[name])]
        better = {name: x for name, x in better.items() if names.is_under(x.weight, *taken)}
        better = _find_sources(saved, outside, states, "masters", own) | better
    if kind == "average":
        full = _find_sources(saved, outside, states, "masters", own)
        better = {
            n: _add_last_step(x, full.get(n, Source(n)), saved, states) for n, x in better.items()
        }
    return {name: better.get(x, Source(x)) for name, x in own.items()}, replicas


def join(source: Source, read: Leaves) -> Any:
    """Computes one leaf from its source. It takes the large arrays out of `read` to free them."""
    own = {x: read[x] if x == source.fraction else read.pop(x) for x in set(source.parts)}
    weight, kept, stored, fraction, reached = (None if x is None else own[x] for x in source)
    result = weight if kept is None else masters.read_master(weight, jnp.asarray(kept))
    if stored is not None:
        last = {
            AverageState.last_step.key: LastStep(jnp.asarray(fraction), jnp.array(False), reached)
        }
        state = AverageState(jnp.array(0), jnp.array(0), jnp.asarray(stored), last, None)
        result = average.settle(state, {}, {(): result})[()]
    return result if isinstance(weight, jax.Array) else np.asarray(result)


def merge(leaves: Leaves, wanted: Leaves, known_as: dict[Name, Name], local: set[Name]) -> Leaves:
    """Returns the replicas' mean, on the host and in at least fp32, so that it is rounded once."""
    stacked = [name for name in wanted if np.shape(leaves[name]) != np.shape(wanted[name])]
    group = {
        known_as[n]: leaves[n].astype(np.float32) if dtypes.is_narrow(leaves[n]) else leaves[n]
        for n in stacked
    }
    single = resize.merge(group, {}, local)
    return leaves | {name: single[known_as[name]] for name in stacked}


def cast(name: Name, leaf: Any, like: Any) -> Any:
    if not (dtypes.is_inexact(like) and hasattr(like, "dtype")) or leaf.dtype == like.dtype:
        return leaf
    xp = leaf.__array_namespace__()
    with np.errstate(over="ignore"):
        result = leaf.astype(like.dtype)
    if xp.any(xp.isfinite(leaf) & ~xp.isfinite(result)):
        raise ValueError(
            f"{names.show(name)} holds values that overflow {like.dtype}. Give it a dtype of a "
            "wider range in the target."
        )
    return result


def _match_names(saved: Leaves, wanted: Leaves, outside: Leaves) -> dict[Name, Name]:
    """Returns the saved name of each wanted leaf."""
    if not wanted:
        raise MisfitError("the target holds no arrays", "Pass one such as {'params': params}.")
    own = {name: found for name in wanted if (found := names.find(name, saved)) is not None}
    if missing := [name for name in wanted if name not in own]:
        if roots := names.find_roots(outside, wanted):
            nested = "".join(f"{{{key!r}: " for key in roots[0]) + "target" + "}" * len(roots[0])
            advice = f"Nest the target as the run was saved: {nested}."
        else:
            keys = ", ".join(sorted({names.show(name[:1]) for name in saved}))
            advice = f"Build the target from the same model, under the saved keys: {keys}."
        found = [f"{names.show(name)} is in the target, but not saved" for name in missing]
        raise MisfitError(names.summarize(found), advice)
    return own


def _require_whole(
    saved: Leaves, taken: Collection[Name], skipped: set[Name], optimizers: set[Name]
) -> None:
    """Refuses a target that lacks a layer. It may leave out only what lies beside the model."""
    entered = {name[:depth] for name in taken for depth in range(len(name) + 1)}
    holders = {(), *(name[:depth] for name in optimizers for depth in range(len(name)))}
    found = []
    for name, leaf in saved.items():
        if name not in entered and _is_of(leaf, jnp.inexact) and not names.is_under(name, *skipped):
            fork = max((name[:i] for i in range(len(name)) if name[:i] in entered), key=len)
            if fork not in holders:
                found.append(f"{names.show(name)} is saved, but not in the target")
    if found:
        advice = "Build the target from the same model, with None for what it should leave out."
        raise MisfitError(names.summarize(found), advice)


def _count_replicas(saved: Leaves, states: Wrappers, pairs: list[tuple[Any, Any]]) -> int | None:
    """Returns the size of a saved replica axis that the target lacks, if there is one.

    Stacked layers must not pass for replicas, so the counters, or all arrays, need the axis.
    """
    counters = finding.find_counters(saved, states)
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
        leaf, shown = saved[own[name]], names.show(name)
        have, want = np.shape(leaf), np.shape(like)
        is_array = hasattr(like, "dtype") and getattr(leaf, "storage", None)
        is_cast = _is_of(leaf, jnp.floating) and _is_of(like, jnp.floating)
        if have != want and not (replicas and have == (replicas, *want)):
            found.append(f"{shown} is saved with shape {have}, not {want}")
        elif is_array and not is_cast and leaf.dtype != like.dtype:
            found.append(f"{shown} is saved as {leaf.dtype}, not {like.dtype}")
    if found:
        raise MisfitError(names.summarize(found), "Build the target from the same model.")


def _find_sources(
    saved: Leaves, outside: Leaves, states: Wrappers, kind: str, own: dict[Name, Name]
) -> Sources:
    """Returns the sources of one `kind`, by the saved names of the params that the target takes."""
    sources, taken = {}, set(own.values())
    for state, home in finding.find_role(states, _ROLES[kind]).items():
        kept = names.select_under(saved, home)
        roots = _find_param_roots(state, kept, outside, kind)
        pairs = [(names.find(root + name, outside), name) for root in roots for name in kept]
        for param, name in ((x, name) for x, name in pairs if x is not None and x in taken):
            if len(roots) > 1 or param in sources:
                problem = f"it does not show which optimizer trained {names.show(param)}"
                raise MisfitError(problem, _RESTORE_ALL)
            if kind != "masters":
                sources[param] = Source(home + name)
            else:
                is_seed = identify_storage(kept[name]) == "stochastic"
                sources[param] = Source(param, None if is_seed else home + name)
    return sources


def _add_last_step(plain: Source, full: Source, saved: Leaves, states: Wrappers) -> Source:
    """Adds to an average's source what amends its last step. `full` is the source of its param."""
    state, _ = finding.find_slots([plain.weight], states)[plain.weight]
    last = state + AverageState.last_step.path
    if (fraction := names.find((*last, "share"), saved)) is None:
        return plain
    reached = names.find((*last, "reached", *plain.weight[len(state) + 1 :]), saved) or full.kept
    return (
        full._replace(average=plain.weight, fraction=fraction, reached=reached)
        if reached
        else plain
    )


def _find_param_roots(state: Name, kept: Leaves, outside: Leaves, kind: str) -> list[Name]:
    """Returns where the params of `state` may be. A run can hold several models of one shape."""

    def fits(param: Any, copy: Any) -> bool:
        if kind != "masters":
            return param.shape == copy.shape
        return _is_narrow(param) and (
            param.shape == copy.shape or identify_storage(copy) == "stochastic"
        )

    roots = [
        root
        for root in names.find_roots(outside, kept)
        if all(fits(outside[names.find(root + n, outside) or ()], x) for n, x in kept.items())
    ]
    return names.choose_likeliest(roots, state)


def _is_of(saved: Any, kind: type) -> bool:
    """Whether a dtype is of this kind. Unlike `dtypes.is_of`, it takes Orbax's metadata too."""
    return getattr(saved, "dtype", None) is not None and jnp.issubdtype(saved.dtype, kind)


def _is_narrow(saved: Any) -> bool:
    return _is_of(saved, jnp.floating) and saved.dtype.itemsize < 4
