"""Master weights: 16-bit params that are trained in more precision than they hold."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import counters, dtypes, gate, noise, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import LeafTable
from ampgrad._parts.storage import STORAGES, identify_storage
from ampgrad._state import slots
from ampgrad._state.nesting import find_states, make_settings_error
from ampgrad._state.slots import Like, Option, Place, Role, Slot

# Optax's states whose `count` is that of the steps. Another's may stand still.
_COUNTING = "ScaleBy", "Muon", "Factored", "Inject"


class MasterWeightsState(NamedTuple):
    # With None for each leaf that needs no master. By storage: an fp32 copy, an int16 or int8
    # remainder, a 16-bit compensation, or one uint32 that seeds the rounding.
    masters: Annotated[Tree, Slot(like=Like.PARAMS, label="masters", role=Role.MASTERS)]
    options: dict[str, Any]
    inner_state: Tree

    # With "remainder8" or "kahan", unless a state inside counts the steps.
    rounding_steps = Option("rounding_steps", starts_at=0)


slots.declare(
    MasterWeightsState, "master_weights", Place.MASTERS, discard="masters", title="master weights"
)


class Masters(NamedTuple):
    storage: str
    seed: Any

    state_type = MasterWeightsState


class Dither(NamedTuple):
    """What the random rounding of a step follows from."""

    seed: Any
    step: jax.Array


def init(masters: Masters, params: Tree, inner_state: Tree) -> MasterWeightsState:
    def make_master(path: jax.tree_util.KeyPath, param: Any) -> jax.Array | None:
        if not dtypes.is_narrow(param):
            return None
        _require_served(masters.storage, f"params{jax.tree_util.keystr(path)}", param)
        return STORAGES[masters.storage].init(param, trees.to_name(path), masters.seed)

    must_count = STORAGES[masters.storage].shorten and not _find_counters(inner_state)
    options = {MasterWeightsState.rounding_steps.key: counters.make_zero()} if must_count else {}
    return MasterWeightsState(jax.tree.map_with_path(make_master, params), options, inner_state)


def make_dither(masters: Masters | None, state: MasterWeightsState, inside: Tree) -> Dither | None:
    """Returns what seeds this step's rounding, or `None` if the storage needs nothing.

    `inside` holds the states within `state`.
    """
    if not (masters and STORAGES[masters.storage].shorten):
        return None
    if not (found := jax.tree.leaves(_find_counters(inside) or state.rounding_steps)):
        raise make_settings_error(f"without the count of steps that {masters.storage!r} needs")
    return Dither(masters.seed, functools.reduce(jnp.add, (x.astype(jnp.uint32) for x in found)))


def _find_counters(inside: Tree) -> list[Any]:
    """Returns the counters that advance with each step. Local SGD's is equal on all replicas."""
    if syncs := find_states(inside, Place.SYNC):
        return [syncs[0].steps]

    def is_counting(node: Any) -> bool:
        return type(node).__name__.startswith(_COUNTING) and "count" in getattr(node, "_fields", ())

    found = [x.count for x in jax.tree.leaves(inside, is_leaf=is_counting) if is_counting(x)]
    return [x for x in jax.tree.leaves(found) if not jnp.ndim(x)]


def advance(state: MasterWeightsState, kept: Leaves) -> MasterWeightsState:
    """Stores what is `kept` after a step, and counts that step."""
    steps = jax.tree.map(counters.increment, state.rounding_steps)
    return slots.put(state, masters=trees.replace_leaves(state.masters, kept), rounding_steps=steps)


def read_kept(masters: Masters, state: MasterWeightsState, leaves: LeafTable) -> Leaves:
    """Returns what is kept beside each 16-bit param.

    Refuses a state that does not fit the params.
    """
    kept = trees.name_leaves(state.masters)
    if others := set(map(identify_storage, kept.values())) - {masters.storage}:
        raise make_settings_error(f"with storage={others.pop()!r}, not {masters.storage!r}")
    trees.require_all(kept, leaves.params, "a master")
    for name, param in leaves.params.items():
        if name in kept:
            require_fit(leaves.show(name), kept[name], param)
        elif name in leaves.trained and dtypes.is_narrow(param):
            raise ValueError(
                f"{leaves.show(name)} is {param.dtype} but has no master, because it was wider "
                "at init(). Cast the params before calling init()."
            )
    return kept


def join(params: Leaves, kept: Leaves) -> Leaves:
    """Returns `params`, with the masters in place of those that have one."""
    return params | {name: read_master(params[name], kept[name]) for name in kept}


def read_master(param: Any, kept: jax.Array) -> jax.Array:
    """Returns a param's master, or the param itself where it was edited from outside."""
    return STORAGES[identify_storage(kept)].join(_place_beside(kept, jnp.asarray(param)), kept)


def _place_beside(kept: jax.Array, leaf: jax.Array) -> jax.Array:
    """Shards `leaf` like its master, which may lie apart from the param. The work is done there."""
    return trees.shard_like(leaf, kept)


@jax.named_scope("master_weights")
def shorten(targets: Leaves, params: Leaves, kept: Leaves, dither: Dither | None) -> Leaves:
    """Rounds the optimizer's `targets`, without bias, to what `store` can hold."""
    if dither is None:
        return targets
    seeds = noise.make_leaf_seeds((name for name in targets if name in kept), dither.seed)

    def shorten_one(name: Name, target: jax.Array) -> jax.Array:
        old = read_master(params[name], kept[name])
        round_off = STORAGES[identify_storage(kept[name])].shorten
        draws = noise.draw_evenly(target.shape, seeds[name], dither.step)
        return round_off(trees.cast_like(target, old), old, params[name].dtype, draws)  # pyright: ignore[reportOptionalCall]

    return targets | {name: shorten_one(name, x) for name, x in targets.items() if name in kept}


@jax.named_scope("master_weights")
def store(
    targets: Leaves, params: Leaves, kept: Leaves, writes_params: bool
) -> tuple[Leaves, Leaves]:
    """Returns the new params, or the updates that reach them, and what to keep beside them.

    A target that has no master is returned as it is.
    """
    if not (kept and targets):
        return targets, kept
    storage = STORAGES[identify_storage(next(iter(kept.values())))]
    staged = gate.stage if storage.is_staged else lambda tree: tree
    given = params
    params = {name: _place_beside(kept[name], params[name]) for name in targets if name in kept}
    new = {
        name: trees.cast_like(target, dtypes.widen(params[name]))
        for name, target in targets.items()
        if name in kept
    }
    new = staged(new)
    keeps = {name: storage.keep(x, params[name].dtype, kept[name]) for name, x in new.items()}
    if storage.needs_landing and not writes_params:
        keeps = {n: jnp.where(_can_land(new[n], params[n]), x, 0) for n, x in keeps.items()}
    keeps = staged(keeps)
    finish = _to_param if writes_params else dtypes.step_to
    results = {
        name: finish(storage.round(x, params[name].dtype, keeps[name]), params[name])
        for name, x in new.items()
    }
    results = {name: trees.shard_like(x, given[name]) for name, x in results.items()}
    return targets | results, kept | keeps


def count_skip(kept: Leaves, trained: Leaves, applied: Any) -> Leaves:
    """Counts a step whose `store` was left out, since stochastic rounding counts every step."""
    counters = {
        n: x for n, x in kept.items() if n in trained and identify_storage(x) == "stochastic"
    }
    return kept | {name: jnp.where(applied, x, x + 1) for name, x in counters.items()}


def round_early(targets: Leaves, params: Leaves, kept: Leaves) -> Leaves:
    """Returns the new params that depend on their master alone, and need not wait for a sync."""
    names = [name for name in targets if name in kept and identify_storage(kept[name]) == "float32"]
    return round_again(targets, {name: params[name] for name in names})


def round_again(targets: Leaves, params: Leaves) -> Leaves:
    """Rounds `targets` to the dtypes of `params`, for the names in `params`."""
    return {
        name: _to_param(dtypes.round_to(targets[name], x.dtype), x) for name, x in params.items()
    }


def _to_param(rounded: jax.Array, param: Any) -> jax.Array:
    """Casts a rounded master to its param's type. Rounding saturates, but an intended inf stays."""
    return dtypes.keep_inf(param, trees.shard_like(rounded.astype(param.dtype), param))


def _can_land(master: jax.Array, param: Any) -> jax.Array:
    """Whether an update reaches the rounded master. After a huge shrink it misses."""
    target = dtypes.round_to(master, param.dtype)
    reached = dtypes.widen(param) + dtypes.step_to(target, param)
    return dtypes.round_to(reached, param.dtype) == target


def require_fit(label: str, kept: jax.Array, param: Any) -> None:
    if not dtypes.is_narrow(param):
        raise ValueError(
            f"{label} has a master but is now {dtypes.get_dtype(param)}, no longer 16-bit. Use "
            "ampgrad.apply_gradients, or apply updates with optax.apply_updates, which casts; "
            "eqx.apply_updates does not. For Equinox: eqx.combine(optax.apply_updates(eqx.filter("
            "model, eqx.is_inexact_array), updates), model)."
        )
    storage = identify_storage(kept)
    _require_served(storage, label, param)
    if storage != "stochastic" and kept.shape != param.shape:
        raise ValueError(
            f"{label} has shape {param.shape}, but its master has shape {kept.shape}. Pass params "
            "and state of the same model, both replicated or neither."
        )


def _require_served(storage: str, label: str, param: Any) -> None:
    serves = STORAGES[storage].serves
    if serves and param.dtype.name not in serves:
        able = [
            name
            for name, other in STORAGES.items()
            if param.dtype.name in (other.serves or [param.dtype.name])
        ]
        raise ValueError(
            f"storage={storage!r} needs {' or '.join(serves)} params, but {label} is "
            f"{param.dtype}. Cast it, or pass storage={' or '.join(map(repr, able))}."
        )
