"""Makes one replica out of several, by the rule for each kind of leaf.

`unreplicate`, `adopt` and `restore` all merge here. Leaves go by their names without Flax's boxes,
and `states` tells where the wrappers are among them.
"""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ampgrad._base import blocks, dtypes, memory, names, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.derivatives import differentiate_as
from ampgrad._base.trees import Leaves, Name
from ampgrad._forms import compact
from ampgrad._fp8 import is_statistic
from ampgrad._parts.storage import STORAGES, identify_storage
from ampgrad._replicas import roles
from ampgrad._sharding.layout import read_spec
from ampgrad._state import finding
from ampgrad._state.finding import Wrappers
from ampgrad._state.slots import Merge, Option, Slot

Live = Any  # A flag for each replica that counts. Outside `jit`, `None` if all do.
Rule = Callable[[jax.Array, Live], jax.Array]  # For a leaf with a replica axis.


def merge_leaves(
    leaves: Leaves, states: Wrappers, *, mean: bool = True, put: Callable[[Any], Any] | None = None
) -> Leaves:
    """Merges arrays along their common leading axis. `put` takes each result as it comes."""
    slots = {name: slot for name, (_, slot) in finding.find_slots(leaves, states).items()}
    shared = roles.find_shared_sums(leaves, states)
    model = dict.fromkeys(roles.find_model(leaves, states) if mean else ())
    live, results = _flag_live(leaves, model), {}

    def merge(fn: Callable[..., Any], group: Collection[Name], live: Live, *static: Any) -> None:
        held = [leaves[name] for name in group]
        new = _compile(fn, static, tuple(map(choose_sharding, held)))(live, *memory.fetch(held))
        for name, old, x in zip(group, held, new, strict=True):
            results[name] = put(x) if put else memory.store_like(old, x)

    if mean:
        for kept, params in roles.match_masters(leaves, states).items():
            merge(_average_master, (kept, *params), live)
        for pair in compact.pair_codes(leaves).items():
            merge(_average_codes, pair, live)
    for name, leaf in leaves.items():
        if name in results:
            continue
        slot = slots.get(name, Slot())
        rule = _take_largest if is_statistic(name, leaves) else _choose_rule(name, slot)
        rule = rule if dtypes.is_inexact(leaf) and (mean or name in shared) else _take_first
        # In a window, NaN is an overflow, which must still drop the window. And `live` has already
        # judged the model.
        is_judged = rule is not _take_first and slot.merge is not Merge.SUM and name not in model
        merge(_apply_rule, [name], None if name in shared else live, rule, is_judged)
    return results


def _choose_rule(name: Name, slot: Slot) -> Rule:
    if isinstance(slot, Option) and name[-1] == slot.signed_flag:
        return _average_size
    return _take_smallest if slot.merge is Merge.SMALLEST else _average


def find_differing_local(leaves: Leaves, states: Wrappers, local: set[Name]) -> Name | None:
    """Returns a leaf that `mask` keeps local and that a mean would ruin, or if traced might."""
    found = (local & leaves.keys()) - roles.find_window_sums(leaves, states)
    for name in sorted(found, key=lambda name: (names.is_under(name, *states), name)):
        if dtypes.is_inexact(leaves[name]):
            is_alike = _compute_flags(_is_alike, leaves[name])
            if is_traced(is_alike) or not is_alike:
                return name
    return None


def choose_sharding(leaf: Any, spec: tuple[Any, ...] | None = None) -> NamedSharding | None:
    """Returns the sharding of `leaf` without its replica axis, or by `spec` on the same mesh.

    Left to itself, the compiler may scatter a result to where no process can read it all.
    """
    sharding = None if is_traced(leaf) else getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    spec = read_spec(leaf)[1:] if spec is None else spec
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def _flag_live(leaves: Leaves, model: Collection[Name]) -> Live:
    """Flags the replicas whose model did not blow up."""
    flags = [_compute_flags(_flag_sound, leaves[name]) for name in model]
    arrays = leaves.values()
    if not any(map(is_traced, [*arrays, *flags])) and len(set(map(_get_devices, arrays))) > 1:
        flags = jax.device_get(flags)  # Arrays on different devices can meet only on the host.
    return functools.reduce(operator.and_, flags) if flags else None


def _get_devices(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return getattr(sharding, "mesh", sharding)


def _compute_flags(fn: Callable[[jax.Array], jax.Array], leaf: Any) -> jax.Array:
    return _compile(fn, (), choose_sharding(leaf, ()))(memory.fetch_leaf(leaf))


@functools.lru_cache(maxsize=256)
def _compile(fn: Callable[..., Any], static: tuple[Any, ...], sharding: Any) -> Callable[..., Any]:
    """Compiles `fn`, so that it also takes 64-bit NumPy arrays and cannot deadlock a CPU."""
    compiled = jax.jit(functools.partial(fn, *static), out_shardings=sharding)

    def run(*args: Any) -> Any:
        if any(map(_is_wide, args)) and not any(map(is_traced, args)):
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                return jax.device_get(compiled(*args))
        results = compiled(*args)
        if jax.default_backend() != "cpu" or any(map(is_traced, jax.tree.leaves(results))):
            return results
        # CPU devices can deadlock when many programs are queued behind a collective.
        return jax.block_until_ready(results)

    return run


def _is_wide(leaf: Any) -> bool:
    """Whether JAX would narrow it to 32 bits."""
    return isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype


def _flag_sound(leaf: jax.Array) -> jax.Array:
    """Flags the replicas that are finite. What none has finite is a constant, as in a mask."""
    finite, is_nan = jnp.isfinite(leaf), jnp.isnan(leaf)
    is_constant = (~is_nan & ~finite.any(0, keepdims=True)) | is_nan.all(0, keepdims=True)
    return (finite | is_constant).all(tuple(range(1, leaf.ndim)))


def _is_alike(leaf: jax.Array) -> jax.Array:
    first = _take_first(leaf, np.ones(len(leaf), bool))[None]
    return ((leaf == first) | ((leaf != leaf) & (first != first))).all()


def _flag_counted(live: Live, leaf: jax.Array, is_judged: bool = True) -> Live:
    """Flags the live replicas that are sound in `leaf`. If none is left, the fault must show."""
    live = jnp.ones(len(leaf), bool) if live is None else live
    sound = live & _flag_sound(leaf) if is_judged else live
    return sound | (~sound.any() & (live | ~live.any()))


def _apply_rule(rule: Rule, is_judged: bool, live: Live, leaf: jax.Array) -> tuple[jax.Array]:
    return (rule(leaf, _flag_counted(live, leaf, is_judged)),)


def _average_codes(live: Live, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, ...]:
    form, values = blocks.get_format(codes, scales), blocks.decode(codes, scales)
    mean = _average(values, _flag_counted(live, values))
    new = blocks.encode(mean, form._replace(block=form.block[1:]), None)
    is_alike = _is_alike(values)  # Coding them again might change their bits.
    pairs = zip((codes, scales), new, strict=True)
    return tuple(
        jnp.where(is_alike, _take_first(old, _flag_counted(None, old, False)), x)
        for old, x in pairs
    )


def _average_master(live: Live, kept: jax.Array, *params: jax.Array) -> tuple[jax.Array, ...]:
    """Averages a master, and rounds the result to its new param.

    The mean of the params is not the rounded mean of the masters, and would pass for an edit.

    Some of `params` may be other copies, such as a teacher. An fp32 master knows its own param, and
    does not depend on it. Any other belongs to the first whose replicas differ, if one does.
    """
    storage, is_whole = STORAGES[identify_storage(kept)], identify_storage(kept) == "float32"
    new_kept, new_params, is_free = _average(kept, _flag_counted(live, kept)), [], jnp.array(True)
    for param in params:
        masters = storage.join(param, trees.shard_like(kept, param))  # Shares were gathered.
        counted = _flag_counted(live, masters)
        master = _average(masters, counted)
        keep = storage.keep(master, param.dtype, _take_first(kept, counted))
        rounded = dtypes.keep_inf(master, storage.round(master, param.dtype, keep))
        rounded = rounded.astype(param.dtype)
        if not is_whole:
            is_own = is_free & ~_is_alike(param)
            rounded = jnp.where(is_own, rounded, _average(param, counted))
            new_kept, is_free = jnp.where(is_own, keep, new_kept), is_free & ~is_own
        new_params.append(rounded)
    return new_kept, *new_params


def _select_live(leaf: jax.Array, live: Live, otherwise: Any) -> jax.Array:
    wide = dtypes.widen(leaf) if dtypes.is_inexact(leaf) else leaf.astype(jnp.float32)
    return jnp.where(jnp.expand_dims(live, range(1, leaf.ndim)), wide, otherwise)


def _average(leaf: jax.Array, live: Live) -> jax.Array:
    """Averages the live replicas. A value on which they agree keeps its bits."""
    shrink = 2.0 ** -(len(leaf) - 1).bit_length()  # Exact, and the sum cannot overflow.
    total = (_select_live(leaf, live, 0) * shrink).sum(0)
    mean = total / (live.sum().astype(total.dtype) * shrink)
    first = _take_first(leaf, live)
    agree = ~((leaf != first[None]) & jnp.expand_dims(live, range(1, leaf.ndim))).any(0)
    if not dtypes.is_inexact(leaf):  # A remainder.
        return jnp.where(agree, first, jnp.round(mean).astype(leaf.dtype))
    mean = mean.astype(leaf.dtype)
    return differentiate_as(jnp.where(agree, first, mean), mean)


def _average_size(leaf: jax.Array, live: Live) -> jax.Array:
    """Averages the size of a sum whose sign is a flag, and keeps the first replica's sign."""
    return jnp.copysign(_average(jnp.abs(leaf), live), _take_first(leaf, live))


def _take_largest(leaf: jax.Array, live: Live) -> jax.Array:
    return _select_live(leaf, live, -np.inf).max(0).astype(leaf.dtype)


def _take_smallest(leaf: jax.Array, live: Live) -> jax.Array:
    return _select_live(leaf, live, np.inf).min(0).astype(leaf.dtype)


def _take_first(leaf: jax.Array, live: Live) -> jax.Array:
    """Returns the first live replica's values.

    A gather moves only those. A slice at a traced index would move those of all.
    """
    spec, index = read_spec(leaf), jnp.argmax(live, keepdims=True)
    if not any(spec):
        return leaf[index][0]
    result = NamedSharding(jax.typeof(leaf).sharding.mesh, PartitionSpec(None, *spec[1:]))
    return leaf.at[index].get(out_sharding=result)[0]
