"""Loading full-precision weights into the params and the optimizer's state."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad import _shares
from ampgrad._api.export import masters_in
from ampgrad._base import dtypes, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._parts import masters
from ampgrad._parts.storage import STORAGES, storage_of
from ampgrad._sharding import placement, processes
from ampgrad._state import (
    AverageState,
    LocalSGDState,
    MasterWeightsState,
    StateOrHolder,
    is_wrapper_state,
    optimizer_state,
    required_states,
)

Params = TypeVar("Params")
Loaded = dict[Name, Callable[[], jax.Array]]  # Each makes a master, for a part that needs it.


def set_master_params(
    opt_state: StateOrHolder, params: Params, full: optax.Params
) -> tuple[Params, optax.OptState]:
    """Loads fp32 weights, such as a pretrained model's, without rounding them to 16 bits.

    Each master becomes its weight, and each 16-bit param the rounded master. The storages
    `"float32"` and `"remainder"` keep every bit, `"remainder8"` 24 bits, `"kahan"` about twice the
    param's, and `"stochastic"` only the param. A leaf that has no master, because it is fp32 or
    frozen, is cast to its param's dtype. Every array keeps its sharding, and shares no memory with
    `full`.

    Local SGD continues from the new weights, which must be equal on all replicas, and the average
    of `average_params` starts again from them. All else stays: the optimizer's state, the counters,
    an open window and the history of `skip_spikes`. An optimizer that copies the params, as the
    schedule-free ones do, must therefore be initialised on the loaded weights, cast to 16 bits.

    Args:
        opt_state: A state that holds master weights, or the `nnx.Optimizer` or `TrainState`
            around it.
        params: The current params, which give the dtypes and shardings. They may be
            `jax.ShapeDtypeStruct`s. For NNX, `nnx.state(model, nnx.Param)`.
        full: The weights, as JAX or NumPy arrays with the names and shapes of the params. `None`
            in place of a leaf or subtree, such as a new adapter, leaves it as it is.

    Returns:
        The new params and the new optimizer state. For NNX, pass the first to `nnx.update(model,
        ...)`, and assign the second to `optimizer.opt_state`.

    Raises:
        ValueError: There are no master weights, or the names or shapes in the trees differ.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> params = {"w": jnp.zeros(1, jnp.bfloat16)}
        >>> opt_state = ampgrad.mixed_precision(optax.sgd(0.1)).init(params)
        >>> pretrained = {"w": jnp.array([1.001])}
        >>> params, opt_state = ampgrad.set_master_params(opt_state, params, pretrained)
        >>> print(params["w"], ampgrad.master_params(opt_state, params)["w"])
        [1] [1.001]
    """
    required_states(opt_state, MasterWeightsState, "master weights")
    leaves = trees.by_name(optimizer_state(opt_state))
    if _shares.whole_shapes(leaves, one_row=False):
        raise ValueError(
            "This state is split by shard_state. Load weights before it is replicated."
        )
    kept, old = masters_in(opt_state), trees.by_name(params)
    trees.require_all(kept, old, "a master")

    new, keeps = {}, {}
    for name, weight in _matched(old, full).items():
        if name in kept:
            masters.require_fit(f"params leaf {_shown(name)}", kept[name], old[name])
            new[name], keeps[name] = _with_master(weight, old[name], kept[name])
        else:
            new[name] = _like(weight, old[name])

    def master(name: Name) -> jax.Array:
        param = memory.on_device(new[name])
        return masters.current(param, memory.on_device(keeps[name])) if name in keeps else param

    loaded = {name: functools.partial(master, name) for name in new}
    return trees.replaced(params, new), _restarted(optimizer_state(opt_state), keeps, loaded)


def _matched(params: Leaves, full: Tree) -> Leaves:
    """The weights by name, so that a plain dict can fill an NNX state."""
    weights = trees.by_name(full)
    if not weights:
        raise ValueError("full holds no weights. Call set_master_params(opt_state, params, full).")
    fix = "Give it the structure of the params, with None for what it should leave as it is."
    skipped = trees.places(full) - weights.keys()
    for name, param in params.items():
        is_skipped = any(name[:depth] in skipped for depth in range(len(name) + 1))
        if name not in weights and not is_skipped and hasattr(param, "shape"):
            raise ValueError(f"full has no leaf {_shown(name)}. {fix}")
    for name, weight in weights.items():
        if name not in params:
            raise ValueError(f"full has a leaf {_shown(name)}, which params lacks. {fix}")
        _require_alike(_shown(name), weight, params[name])
    return weights


def _require_alike(label: str, weight: Any, param: Any) -> None:
    if np.shape(weight) != np.shape(param):
        raise ValueError(
            f"full has shape {np.shape(weight)} at {label}, where params has {np.shape(param)}. "
            "Pass weights of the same model, and load them before ampgrad.replicate."
        )
    kinds = jnp.floating, jnp.complexfloating
    differs = any(dtypes.is_of(weight, kind) != dtypes.is_of(param, kind) for kind in kinds)
    if differs or isinstance(weight, jax.ShapeDtypeStruct):
        raise ValueError(
            f"full has a {type(weight).__name__} of {dtypes.dtype_of(weight)} at {label}, where "
            f"params has {dtypes.dtype_of(param)}. Pass arrays, with floats for floating params."
        )


def _with_master(weight: Any, param: Any, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new param, and what to keep beside it. Stochastic storage too rounds to the nearest."""
    is_counter = storage_of(kept) == "stochastic"
    master = _like(weight, memory.on_device(param if is_counter else kept), jnp.float32)
    rounded, keep = _split(master, master if is_counter else memory.on_device(kept), param.dtype)
    return _like(rounded, param), kept if is_counter else _like(keep, kept)


@functools.partial(jax.jit, static_argnames="dtype")
def _split(master: jax.Array, kept: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    storage = STORAGES[storage_of(kept)]
    kept = storage.kept(master, dtype, kept)
    return dtypes.unless_inf(master, storage.rounded(master, dtype, kept)).astype(dtype), kept


def _restarted(tree: Tree, keeps: Leaves, loaded: Loaded) -> Tree:
    """Every wrapper's state in `tree`, with no copy of the old weights left in it."""

    def restarted(state: Any) -> Any:
        if not is_wrapper_state(state):
            return state
        if isinstance(state, MasterWeightsState):
            state = state._replace(masters=trees.replaced(state.masters, keeps))
        elif isinstance(state, AverageState):
            state = state._replace(average=_overwritten(state.average, loaded))
        elif isinstance(state, LocalSGDState) and "anchor" in state.options:
            state = _anchored(state, loaded)
        return state._replace(inner_state=_restarted(state.inner_state, keeps, loaded))

    return jax.tree.map(restarted, tree, is_leaf=is_wrapper_state)


def _anchored(state: LocalSGDState, loaded: Loaded) -> LocalSGDState:
    """Otherwise the next sync would take the jump to the new weights for the replicas' progress."""
    options = state.options | {"anchor": _overwritten(state.options["anchor"], loaded)}
    if late := trees.by_name(options.get("late")):  # These are changes to the old weights.
        zeros = {name: _like(np.zeros(x.shape), x) for name, x in late.items() if name in loaded}
        options["late"] = trees.replaced(options["late"], zeros)
    if trees.by_name(options["anchor"]).keys() - loaded.keys():
        return state._replace(options=options)
    # The next step then takes the anchor again, and notices if the replicas' weights differ.
    replicas, lost = jax.tree.map(lambda x: _like(x * 0, x), (state.replicas, state.lost_replicas))
    return state._replace(options=options, replicas=replicas, lost_replicas=lost)


def _overwritten(copy: Tree, loaded: Loaded) -> Tree:
    old = trees.by_name(copy)
    return trees.replaced(copy, {n: _like(loaded[n](), x) for n, x in old.items() if n in loaded})


def _like(new: Any, old: Any, dtype: Any = None) -> Any:
    """A copy of `new` where `old` lies, by default in its dtype. No device holds it whole."""
    if not hasattr(old, "shape"):
        return new
    dtype = dtype or jax.dtypes.canonicalize_dtype(old.dtype, allow_extended_dtype=True)
    if is_traced(new) or is_traced(old):
        new = trees.sharded_like(memory.on_device(jnp.asarray(new, dtype)), old)
        return memory.stored_like(old, placement.sharded_like(memory.on_device(old), new))
    if isinstance(new, jax.Array):
        new = jnp.array(memory.on_device(new), dtype)
    else:
        new = np.array(new, dtype)
    sharding = getattr(old, "sharding", None) if getattr(old, "committed", True) else None
    return processes.placed(new, sharding) if sharding else jnp.asarray(new)


def _shown(name: Name) -> str:
    return repr("/".join(name))
