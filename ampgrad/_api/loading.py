"""Loading full-precision weights into the params and the optimizer's state."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ampgrad._api import copies
from ampgrad._api.export import find_masters
from ampgrad._base import dtypes, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._forms import shares
from ampgrad._parts import masters
from ampgrad._parts.average import AverageState
from ampgrad._parts.masters import MasterWeightsState
from ampgrad._parts.storage import STORAGES, identify_storage
from ampgrad._sharding import placement, processes
from ampgrad._state import slots
from ampgrad._state.nesting import (
    StateOrHolder,
    get_opt_state,
    is_wrapper_state,
    require_states,
    unbox,
)
from ampgrad._sync import anchor
from ampgrad._sync.fragments import Fragment, divide
from ampgrad._sync.outer import index_params
from ampgrad._sync.state import LocalSGDState, is_detached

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
    of `average_params` starts again from them. So do the copies of the params that Prodigy, DoG,
    the schedule-free optimizers and their like keep. All else stays: the moments, the counters, an
    open window and the history of `skip_spikes`.

    In an optimizer of your own, a copy of the params is known by its field's name, such as `z` or
    `init_params`, or by its values before the first step.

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
    require_states(opt_state, MasterWeightsState, "master weights")
    leaves = trees.name_leaves(get_opt_state(opt_state))
    if shares.find_whole_shapes(leaves, one_row=False):
        raise ValueError(
            "This state is split by shard_state. Load weights before it is replicated."
        )
    kept, old = find_masters(opt_state), trees.name_leaves(params)
    trees.require_all(kept, old, "a master")

    new, keeps = {}, {}
    for name, weight in _match_weights(old, full).items():
        if name in kept:
            masters.require_fit(f"params leaf {_show(name)}", kept[name], old[name])
            new[name], keeps[name] = _load_master(weight, old[name], kept[name])
        else:
            new[name] = _copy_like(weight, old[name])

    def read_master(name: Name) -> jax.Array:
        param = memory.fetch_leaf(new[name])
        return (
            masters.read_master(param, memory.fetch_leaf(keeps[name])) if name in keeps else param
        )

    loaded = {name: functools.partial(read_master, name) for name in new}
    state = _load_copies(get_opt_state(opt_state), old, kept, loaded)
    return trees.replace_leaves(params, new), _restart_wrappers(state, keeps, loaded)


def _match_weights(params: Leaves, full: Tree) -> Leaves:
    """Returns the weights in `full` by name, and refuses any that do not fit `params`.

    By name, a plain dict can fill an NNX state.
    """
    weights = trees.name_leaves(full)
    if not weights:
        raise ValueError("full holds no weights. Call set_master_params(opt_state, params, full).")
    fix = "Give it the structure of the params, with None for what it should leave as it is."
    skipped = trees.list_places(full) - weights.keys()
    for name, param in params.items():
        is_skipped = any(name[:depth] in skipped for depth in range(len(name) + 1))
        if name not in weights and not is_skipped and hasattr(param, "shape"):
            raise ValueError(f"full has no leaf {_show(name)}. {fix}")
    for name, weight in weights.items():
        if name not in params:
            raise ValueError(f"full has a leaf {_show(name)}, which params lacks. {fix}")
        _require_alike(_show(name), weight, params[name])
    return weights


def _require_alike(label: str, weight: Any, param: Any) -> None:
    if np.shape(weight) != np.shape(param):
        raise ValueError(
            f"full has shape {np.shape(weight)} at {label}, where params has {np.shape(param)}. "
            "Pass weights of the same model, and load them before ampgrad.replicate."
        )
    categories = jnp.floating, jnp.complexfloating
    differs = any(dtypes.is_of(weight, x) != dtypes.is_of(param, x) for x in categories)
    if differs or isinstance(weight, jax.ShapeDtypeStruct):
        raise ValueError(
            f"full has a {type(weight).__name__} of {dtypes.get_dtype(weight)} at {label}, where "
            f"params has {dtypes.get_dtype(param)}. Pass arrays, with floats for floating params."
        )


def _load_master(weight: Any, param: Any, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the new param for `weight`, and what to keep beside it.

    Stochastic storage too rounds to the nearest here.
    """
    is_counter = identify_storage(kept) == "stochastic"
    master = _copy_like(weight, memory.fetch_leaf(param if is_counter else kept), jnp.float32)
    rounded, keep = _split_master(
        master, master if is_counter else memory.fetch_leaf(kept), param.dtype
    )
    return _copy_like(rounded, param), kept if is_counter else _copy_like(keep, kept)


@functools.partial(jax.jit, static_argnames="dtype")
def _split_master(master: jax.Array, kept: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    storage = STORAGES[identify_storage(kept)]
    kept = storage.keep(master, dtype, kept)
    return dtypes.keep_inf(master, storage.round(master, dtype, kept)).astype(dtype), kept


def _load_copies(state: Tree, params: Leaves, kept: Leaves, loaded: Loaded) -> Tree:
    """Puts the `loaded` weights into the copies of the params that the user's optimizer keeps.

    Otherwise it would pull the params back to the old weights.
    """

    def has_values(name: Name, array: Any) -> bool:
        """Whether `array` equals the old master, or the old param, which `init` saw."""
        olds = [params[name], *([kept[name]] if name in kept else [])]
        return any(
            not (is_traced(x) or isinstance(x, jax.ShapeDtypeStruct))
            and np.shape(x) == array.shape
            and bool(jnp.array_equal(memory.fetch_leaf(array), dtypes.widen(memory.fetch_leaf(x))))
            for x in olds
        )

    leaves = trees.name_leaves(state)
    inner = jax.tree.map(_drop_own, state, is_leaf=is_wrapper_state)
    found, distances = copies.find(inner, params, has_values)
    new = {name: _copy_like(loaded[x](), leaves[name]) for name, x in found.items() if x in loaded}
    new |= {name: _make_zeros_like(leaves[name]) for name, x in distances.items() if x in loaded}
    return trees.replace_leaves(state, new)


def _drop_own(node: Any) -> Any:
    """Returns only what lies inside a wrapper's state, under the same name."""
    if not is_wrapper_state(node):
        return node
    return {slots.INNER: jax.tree.map(_drop_own, node.inner_state, is_leaf=is_wrapper_state)}


def _restart_wrappers(tree: Tree, keeps: Leaves, loaded: Loaded) -> Tree:
    """Returns `tree` with no copy of the old weights left in any wrapper's state."""

    def restart(state: Any) -> Any:
        if not is_wrapper_state(state):
            return state
        if isinstance(state, MasterWeightsState):
            state = state._replace(masters=trees.replace_leaves(state.masters, keeps))
        elif isinstance(state, AverageState):
            last = state.last_step
            last = last and last._replace(reached=_overwrite(last.reached, loaded))
            state = slots.put(state, average=_overwrite(state.average, loaded), last_step=last)
        elif isinstance(state, LocalSGDState) and state.anchor is not None:
            state = _load_anchor(state, loaded)
        return state._replace(inner_state=_restart_wrappers(state.inner_state, keeps, loaded))

    return jax.tree.map(restart, tree, is_leaf=is_wrapper_state)


def _load_anchor(state: LocalSGDState, loaded: Loaded) -> LocalSGDState:
    """Moves local SGD's anchor to the `loaded` weights.

    Otherwise the next sync would take the jump to them for the replicas' progress.
    """
    late = {
        name: _make_zeros_like(x)
        for name, x in trees.name_leaves(state.late).items()
        if name in loaded
    }
    anchors = trees.name_leaves(state.anchor)
    state = slots.put(
        state,
        anchor=_overwrite(state.anchor, loaded),
        late=trees.replace_leaves(state.late, late),  # These are changes to the old weights.
        outer=state.outer and _load_outer_copies(state, anchors, loaded),
    )
    if not is_detached(state) and anchors.keys() <= loaded.keys():
        # The next step then takes the anchor again, and notices if the replicas' weights differ.
        replicas, lost = jax.tree.map(_make_zeros_like, (state.replicas, state.lost_replicas))
        return state._replace(replicas=replicas, lost_replicas=lost)
    if state.anchor_rounded is None:
        return state
    weights = {name: loaded[name]() for name in anchors.keys() & loaded.keys()}
    is_rounded = ~anchor.fits_in(jnp.bfloat16, weights)
    flag = jax.tree.map(lambda x: _copy_like(x | is_rounded, x), state.anchor_rounded)
    return slots.put(state, anchor_rounded=flag)


def _load_outer_copies(state: LocalSGDState, anchors: Leaves, loaded: Loaded) -> Tree:
    """Returns the outer optimizer's state, with the `loaded` weights in its copies of the params.

    Each fragment's state holds only its pieces of the params.
    """
    lead, outer = unbox(state.steps).ndim, state.outer
    shapes = {name: x.shape[lead:] for name, x in anchors.items()}
    fragments = divide(shapes, len(outer), state.strided is not None)

    def restart(fragment: Fragment, own: Tree) -> Tree:
        new, find_owner = {}, index_params(fragment)
        for name, leaf in trees.name_leaves(own).items():
            param = find_owner(name[-1])
            if param is not None and param in loaded and copies.is_outer_copy(name[-1], param):
                new[name] = _copy_like(fragment[param].shift(lead).cut(loaded[param]()), leaf)
        return trees.replace_leaves(own, new)

    return tuple(map(restart, fragments, outer))


def _make_zeros_like(old: Any) -> Any:
    return _copy_like(np.zeros(old.shape, old.dtype), old)


def _overwrite(copy: Tree, loaded: Loaded) -> Tree:
    old = trees.name_leaves(copy)
    return trees.replace_leaves(
        copy, {n: _copy_like(loaded[n](), x) for n, x in old.items() if n in loaded}
    )


def _copy_like(new: Any, old: Any, dtype: Any = None) -> Any:
    """Copies `new` to where `old` lies, by default in its dtype. No device holds it whole."""
    if not hasattr(old, "shape"):
        return new
    dtype = dtype or jax.dtypes.canonicalize_dtype(old.dtype, allow_extended_dtype=True)
    if is_traced(new) or is_traced(old):
        new = trees.shard_like(memory.fetch_leaf(jnp.asarray(new, dtype)), old)
        return memory.store_like(old, placement.tie_to_param(memory.fetch_leaf(old), new))
    if isinstance(new, jax.Array):
        new = jnp.array(memory.fetch_leaf(new), dtype)
    else:
        new = np.array(new, dtype)
    sharding = getattr(old, "sharding", None) if getattr(old, "committed", True) else None
    return processes.place(new, sharding) if sharding else jnp.asarray(new)


def _show(name: Name) -> str:
    return repr("/".join(name))
