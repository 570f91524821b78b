"""The step of a window whose replicas each keep a share of the state (ZeRO-1)."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, trees
from ampgrad._base.owners import find_owners
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._forms import shares
from ampgrad._parts.window.state import AccumulateState, Window
from ampgrad._parts.window.tracking import Figures
from ampgrad._sharding import partition
from ampgrad._sharding.partition import Slice
from ampgrad._state.nesting import make_settings_error
from ampgrad._step.plan import Batch, Plan, Result, Stepped

TakeStep = Callable[[Plan, Batch, Leaves, Tree], Stepped]


class Split(NamedTuple):
    """The axis along which each array is split. Both are empty without `shard_state`."""

    state: dict[Name, int]  # Inside the window.
    params: dict[Name, int]  # And their gradients.


def find_split(
    part: Window, state: AccumulateState, params: Leaves, summed: Collection[Name]
) -> Split:
    """Splits each of the `summed` params as its largest array of state is."""
    if not (split := _read_split(part, state)):
        return Split({}, {})
    leaves, owned = trees.name_leaves(state.inner_state), find_owners(state.inner_state, params)
    alike = [
        name
        for name in split
        if owned.get(name) in summed and leaves[name].ndim == jnp.ndim(params[owned[name]])
    ]
    alike.sort(key=lambda name: leaves[name].size)
    return Split(split, {owned[name]: split[name] for name in alike})


def map_over_shares(take_step: TakeStep, split: Split) -> TakeStep:
    """Makes `take_step` run on this replica's shares, and gather the result.

    With masters, the replicas gather 16-bit params even where updates are asked for.
    """

    def step_on_shares(plan: Plan, batch: Batch, params: Leaves, state: Tree) -> Stepped:
        own = plan._replace(writes_params=plan.writes_params or plan.stack.masters is not None)

        def apply(grads: Leaves, params: Leaves, state: Tree) -> tuple[Leaves, Tree, Tree]:
            result, state, seen = take_step(own, batch._replace(grads=grads), params, state)
            values = result.values
            if own.writes_params:
                values = {
                    name: x.astype(jnp.result_type(params[name])) for name, x in values.items()
                }
            # The compiler drops a norm that is not tracked.
            norms = (seen.grad_norm(), seen.update_norm()) if plan.stack.track else ()
            return values, state, (result.statistics, seen.applies, norms)

        values, state, (statistics, applies, norms) = _run(
            plan.stack.reduced_over, apply, batch.grads, params, state, *split
        )
        if own.writes_params and not plan.writes_params:
            values = {n: dtypes.step_to(dtypes.widen(x), params[n]) for n, x in values.items()}
        figures = Figures(applies, lambda: norms[0], lambda: norms[1])
        return Stepped(Result(values, statistics), state, figures)

    return step_on_shares if split.state else take_step


def _read_split(part: Window, state: AccumulateState) -> dict[Name, int]:
    """Returns the axis of each split leaf inside the window. Refuses a state that does not fit."""
    if part.shards_state != (state.shards is not None):
        raise make_settings_error(f"with shard_state={not part.shards_state}")
    if not part.shards_state:
        return {}
    leaves, count = trees.name_leaves(state), axes.get_size(part.reduction.axis_names)
    (record,) = shares.find_records(leaves)
    if (shape := leaves[record.flags].shape) != (count,):
        raise ValueError(
            f"This state has {f'{shape[0]} shares' if shape else 'not been split'}, but there are "
            f"{count} replicas. Pass a whole state through ampgrad.replicate, or call init() where "
            "the axis is bound, as in jax.pmap(tx.init, axis_name=...)."
        )
    return {name[1:]: axis for name, axis in record.read_axes(leaves, 0).items() if count > 1}


def _run(
    names: axes.Axes,
    apply: Callable[[Leaves, Leaves, Tree], tuple[Leaves, Tree, Tree]],
    grads: Leaves,
    params: Leaves,
    state: Tree,
    split: dict[Name, int],
    scattered: dict[Name, int],
) -> tuple[Leaves, Tree, Tree]:
    """Runs `apply(grads, params, state)`, which gives params or updates, a state and whole arrays.

    The gradients and the state are shares, along the axes in `scattered` and `split`.
    """
    own = {
        name: Slice(partition.resplit(names, Slice(params[name]), axis), axis)
        for name, axis in scattered.items()
    }
    grads = {name: Slice(grad, scattered.get(name)) for name, grad in grads.items()}
    leaves = {name: Slice(x, split.get(name)) for name, x in trees.name_leaves(state).items()}

    def apply_to_whole(grads: Leaves, own: Leaves, leaves: Leaves) -> tuple[Leaves, Leaves, Tree]:
        with collectives.UNBUNDLED(True):
            new, stepped, others = apply(grads, params | own, trees.replace_leaves(state, leaves))
        return new, trees.name_leaves(stepped), others

    new, leaves, others = partition.run(names, apply_to_whole, grads, own, leaves)
    leaves = {name: partition.resplit(names, x, split.get(name)) for name, x in leaves.items()}
    with jax.named_scope("gather_params"):
        new, others = jax.tree.map(
            lambda x: partition.resplit(names, x, None), (new, others), is_leaf=partition.is_slice
        )
    return new, trees.replace_leaves(state, leaves), others
