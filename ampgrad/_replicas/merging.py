"""Makes one replica out of all, by the rule for each kind of leaf."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ampgrad import _compact
from ampgrad._base import blocks, dtypes, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Name, Tree
from ampgrad._leaves import statistics_in
from ampgrad._parts.storage import STORAGES, storage_of
from ampgrad._sharding.layout import spec_of
from ampgrad._state import (
    AccumulateState,
    LocalSGDState,
    LossScaleState,
    MasterWeightsState,
    all_states,
    outermost_states,
)

Live = Any  # A flag for each replica that counts, or `None` if all do.
Rule = Callable[[jax.Array, Live], jax.Array]  # For a leaf with a replica axis.


class Roles(NamedTuple):
    """What some arrays of the optimizer states are, by `id`. Packing hides the states' types."""

    state: set[int]
    sums: set[int]  # Of a window, where NaN is an overflow and not a lost replica.
    shares: set[int]  # Those sums that add up to one window over all replicas.
    scales: set[int]
    masters: dict[Name, list[Any]]  # What is kept beside the params of this name.

    @classmethod
    def of(cls, tree: Tree) -> "Roles":
        roles = cls(_ids(outermost_states(tree)), set(), set(), set(), {})
        for state in all_states(tree):
            if isinstance(state, AccumulateState):
                roles.sums.update(_ids(state.options))
                if not any(isinstance(inner, LocalSGDState) for inner in all_states(state)):
                    roles.shares.update(_ids(state.options))
            elif isinstance(state, LossScaleState):
                roles.scales.update(_ids(state.loss_scale))
            elif isinstance(state, MasterWeightsState):
                for name, kept in trees.by_name(state.masters).items():
                    if _has_values(kept) and storage_of(kept) != "stochastic":
                        roles.masters.setdefault(name, []).append(kept)
        return roles


def merged(tree: Tree, roles: Roles, mean: bool) -> Tree:
    """`tree`, whose arrays have a common leading axis, without that axis."""
    entries, structure = jax.tree.flatten_with_path(tree)
    named = [(trees.leaf_name(path), leaf) for path, leaf in entries]
    arrays = [(name, leaf) for name, leaf in named if _has_values(leaf)]
    statistics = statistics_in(tree)
    live = _live_replicas([leaf for _, leaf in arrays], roles) if mean else None
    mastered = _merged_masters(arrays, roles, live) if mean else {}
    mastered |= _merged_codes(dict(arrays), live) if mean else {}

    def single(name: Name, leaf: Any) -> Any:
        if not _has_values(leaf):
            return _abstract_single(leaf) if hasattr(leaf, "shape") else leaf
        if id(leaf) in mastered:
            return mastered[id(leaf)]
        if id(leaf) in roles.shares:
            rule = _largest if name in statistics else _mean
            return _applied(rule, leaf, None)
        if not (mean and dtypes.is_inexact(leaf)):
            return _applied(_first, leaf, live)
        if id(leaf) in roles.scales:
            return _applied(_smallest, leaf, live)
        return _applied(_largest if name in statistics else _mean, leaf, live)

    return structure.unflatten([single(name, leaf) for name, leaf in named])


def _ids(tree: Tree) -> set[int]:
    return set(map(id, jax.tree.leaves(tree)))


def _has_values(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and not isinstance(leaf, jax.ShapeDtypeStruct)


def _live_replicas(arrays: list[Any], roles: Roles) -> Live:
    """Those that did not blow up, or all if none is left."""
    flags = [
        _compiled(sound_replicas, _sharding(leaf, ()))(memory.on_device(leaf))
        for leaf in arrays
        if dtypes.is_inexact(leaf) and id(leaf) not in roles.sums
    ]
    if not flags:
        return None
    if not any(map(is_traced, arrays)) and len(set(map(_home, arrays))) > 1:
        flags = jax.device_get(flags)  # Arrays on different devices can meet only on the host.
    live = functools.reduce(operator.and_, flags)
    return live | ~live.any()


def _home(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return getattr(sharding, "mesh", sharding)


def sound_replicas(leaf: Any) -> Any:
    """For a JAX or NumPy array. What no replica has finite is a constant, as in a mask."""
    xp = leaf.__array_namespace__()
    finite, is_nan = xp.isfinite(leaf), xp.isnan(leaf)
    is_constant = (~is_nan & ~finite.any(0, keepdims=True)) | is_nan.all(0, keepdims=True)
    return (finite | is_constant).all(tuple(range(1, leaf.ndim)))


def _merged_masters(arrays: list[tuple[Name, Any]], roles: Roles, live: Live) -> dict[int, Any]:
    """The mean of the params is not the rounded mean of the masters, and would pass for an edit."""
    candidates: dict[Name | None, list[Any]] = {}
    for name, leaf in arrays:
        if dtypes.is_narrow(leaf) and id(leaf) not in roles.state:
            endings = (name[start:] for start in range(len(name) + 1))
            longest = next(filter(roles.masters.__contains__, endings), None)
            candidates.setdefault(longest, []).append(leaf)

    results = {}
    for name, (kept, *others) in roles.masters.items():
        params = [leaf for leaf in candidates.get(name, []) if leaf.shape == kept.shape]
        # An average of the weights may go by the same names. Only an fp32 copy knows its own param.
        if others or (len(params) > 1 and storage_of(kept) != "float32"):
            continue
        for param in params:
            merge = _compiled(_mean_master, (_sharding(param), _sharding(kept)))
            new_param, new_kept = merge(memory.on_device(param), memory.on_device(kept), live)
            results[id(param)] = memory.stored_like(param, new_param)
            if len(params) == 1:
                results[id(kept)] = memory.stored_like(kept, new_kept)
    return results


def _merged_codes(arrays: dict[Name, Any], live: Live) -> dict[int, Any]:
    results = {}
    for names in _compact.pairs(arrays).items():
        held = [arrays[name] for name in names]
        merge = _compiled(_mean_codes, tuple(map(_sharding, held)))
        new = merge(*map(memory.on_device, held), live)
        results |= {id(old): memory.stored_like(old, x) for old, x in zip(held, new, strict=True)}
    return results


def _mean_codes(codes: jax.Array, scales: jax.Array, live: Live) -> tuple[Any, Any]:
    form = blocks.format_of(codes, scales)
    mean = _mean(blocks.decode(codes, scales), live)
    return blocks.encode(mean, form._replace(block=form.block[1:]), None)


def _mean_master(param: jax.Array, kept: jax.Array, live: Live) -> tuple[Any, Any]:
    storage = STORAGES[storage_of(kept)]
    master = _mean(storage.joined(param, kept), live)
    kept = storage.kept(master, param.dtype, _first(kept, live))
    rounded = jnp.where(jnp.isinf(master), master, storage.rounded(master, param.dtype, kept))
    return rounded.astype(param.dtype), kept


def _applied(rule: Rule, leaf: Any, live: Live) -> jax.Array:
    return memory.stored_like(leaf, _compiled(rule, _sharding(leaf))(memory.on_device(leaf), live))


def _sharding(leaf: Any, spec: tuple[Any, ...] | None = None) -> NamedSharding | None:
    """Left to itself, the compiler may scatter a result to where no process can read it all."""
    sharding = None if is_traced(leaf) else getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    spec = spec_of(leaf)[1:] if spec is None else spec
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def _abstract_single(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = _sharding(leaf) or leaf.sharding
    single = jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype, sharding=sharding)
    return memory.stored_like(leaf, single)


@functools.lru_cache(maxsize=64)
def _compiled(fn: Callable[..., Any], sharding: Any) -> Callable[..., Any]:
    return jax.jit(fn, out_shardings=sharding)


def _of_live(leaf: jax.Array, live: Live, otherwise: float) -> jax.Array:
    if live is None:
        return dtypes.widened(leaf)
    return jnp.where(jnp.expand_dims(live, range(1, leaf.ndim)), dtypes.widened(leaf), otherwise)


def _mean(leaf: jax.Array, live: Live) -> jax.Array:
    total = _of_live(leaf, live, 0).sum(0)
    count = len(leaf) if live is None else live.sum().astype(total.dtype)
    return (total / count).astype(leaf.dtype)


def _largest(leaf: jax.Array, live: Live) -> jax.Array:
    return _of_live(leaf, live, -np.inf).max(0).astype(leaf.dtype)


def _smallest(leaf: jax.Array, live: Live) -> jax.Array:
    return _of_live(leaf, live, np.inf).min(0).astype(leaf.dtype)


def _first(leaf: jax.Array, live: Live) -> jax.Array:
    """A gather moves one replica's values. A slice at a traced index would move those of all."""
    spec = spec_of(leaf)
    index = jnp.zeros(1, jnp.int32) if live is None else jnp.argmax(live, keepdims=True)
    if not any(spec):
        return leaf[index][0]
    result = NamedSharding(jax.typeof(leaf).sharding.mesh, PartitionSpec(None, *spec[1:]))
    return leaf.at[index].get(out_sharding=result)[0]
