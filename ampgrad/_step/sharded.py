"""The step of a window whose replicas each keep a share of the state (ZeRO-1)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad import _shares
from ampgrad._base import axes, trees
from ampgrad._base.owners import owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._parts.window import Window
from ampgrad._sharding import partition
from ampgrad._sharding.partition import Slice
from ampgrad._state import AccumulateState, other_settings_error


def init(names: axes.Axes, state: AccumulateState) -> AccumulateState:
    """Splits the state if the axes are bound. Otherwise `replicate` will."""
    record = _shares.initial_record(names, state.inner_state)
    state = state._replace(options=state.options | {_shares.OPTION: record})
    try:
        count = axes.size(names)
    except NameError:
        return state
    leaves = trees.by_name(state)
    (record,) = _shares.records(leaves)
    new = {record.flags: jnp.arange(count) == lax.axis_index(names)}
    for name, axis in record.choose_axes(leaves, count).items():
        new[name] = partition.along(names, Slice(leaves[name]), axis)
        new[record.marks[name]] = jnp.zeros(axis + 1, bool)
    return trees.replaced(state, new)


def split_axes(part: Window, state: AccumulateState) -> dict[Name, int]:
    """Of the leaves inside the window. Refuses a state that does not fit."""
    if part.shards_state != (_shares.OPTION in state.options):
        raise other_settings_error(f"with shard_state={not part.shards_state}")
    if not part.shards_state:
        return {}
    leaves, count = trees.by_name(state), axes.size(part.reduction.axis_names)
    (record,) = _shares.records(leaves)
    if (shape := leaves[record.flags].shape) != (count,):
        raise ValueError(
            f"This state has {f'{shape[0]} shares' if shape else 'not been split'}, but there are "
            f"{count} replicas. Pass a whole state through ampgrad.replicate, or call init() where "
            "the axis is bound, as in jax.pmap(tx.init, axis_name=...)."
        )
    return {name[1:]: axis for name, axis in record.split_axes(leaves, 0).items() if count > 1}


def param_axes(split: dict[Name, int], state: Tree, params: Leaves) -> dict[Name, int]:
    """Each param is split as its largest array of state is."""
    if not split:
        return {}
    leaves, owned = trees.by_name(state), owners(state, params)
    alike = [
        name
        for name in split
        if name in owned and leaves[name].ndim == jnp.ndim(params[owned[name]])
    ]
    return {owned[name]: split[name] for name in sorted(alike, key=lambda name: leaves[name].size)}


def run(
    names: axes.Axes,
    apply: Callable[[Leaves, Leaves, Tree], tuple[Leaves, Tree, Tree]],
    grads: Leaves,
    params: Leaves,
    state: Tree,
    split: dict[Name, int],
    scattered: dict[Name, int],
) -> tuple[Leaves, Tree, Tree]:
    """`apply(grads, params, state)`, which returns params or updates, a state and whole arrays.

    The gradients and the state are shares, along the axes in `scattered` and `split`.
    """
    own = {
        name: Slice(partition.along(names, Slice(params[name]), axis), axis)
        for name, axis in scattered.items()
    }
    grads = {name: Slice(grad, scattered.get(name)) for name, grad in grads.items()}
    leaves = {name: Slice(x, split.get(name)) for name, x in trees.by_name(state).items()}

    def whole(grads: Leaves, own: Leaves, leaves: Leaves) -> tuple[Leaves, Leaves, Tree]:
        with collectives.UNBUNDLED(True):
            new, stepped, others = apply(grads, params | own, trees.replaced(state, leaves))
        return new, trees.by_name(stepped), others

    new, leaves, others = partition.run(names, whole, grads, own, leaves)
    leaves = {name: partition.along(names, x, split.get(name)) for name, x in leaves.items()}
    with jax.named_scope("gather_params"):
        new, others = jax.tree.map(
            lambda x: partition.along(names, x, None), (new, others), is_leaf=partition.is_slice
        )
    return new, trees.replaced(state, leaves), others


def refuse_syncs(names: axes.Axes, synced: axes.Axes) -> None:
    if both := [axis for axis in names if axis in synced]:
        raise ValueError(
            f"shard_state=True splits the state over {both[0]!r}, which local SGD or the model is "
            "also split over. Give accumulate or mixed_precision a data axis of its own."
        )
