"""Keeps a model's statistics, such as BatchNorm's, in step with its optimizer."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import arguments, axes, dtypes, finite, gate, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.trees import Tree
from ampgrad._comm import collectives
from ampgrad._diagnostics.metrics import WORST, combined
from ampgrad._state import (
    AccumulateState,
    StateOrHolder,
    all_states,
    is_detached,
    optimizer_state,
    unboxed,
)

# The state is averaged whenever any branch of the optimizer syncs, or ends a window.
if TYPE_CHECKING:
    from flax import nnx

ModelState = TypeVar("ModelState")
_RULES = WORST | {"synced": jnp.logical_or, "micro_step": jnp.minimum}


def update_model_state(
    old: ModelState,
    new: ModelState,
    opt_state: StateOrHolder,
    axis_name: AxisName | None = None,
    *,
    weight: jax.typing.ArrayLike | None = None,
) -> ModelState:
    """Returns the model state to keep after a micro-batch. Call it after the optimizer's update.

    That is `old` if the batch had no weight, made the state non-finite, or was found by the
    optimizer to be so, and otherwise `new`. With `axis_name`, it is also averaged at each sync of
    local SGD, or without local SGD at the end of each window. Integers and PRNG keys always come
    from `new`.

    For NNX, use `updating_model_state`.

    Args:
        old: The state before the forward pass, such as Linen's `batch_stats`.
        new: The state that the forward pass returned.
        opt_state: The optimizer state after the update, or the `TrainState` that holds it.
        axis_name: The replica axis or axes, as given to the optimizer; of two nested `local_sgd`,
            the outer one's.
        weight: The micro-batch's weight, as given to the optimizer. Pass it if it may be 0:
            `opt_state` shows that only while the whole window has no weight.

    Returns:
        A tree like `new`, to pass to the next forward pass.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> opt_state = ampgrad.mixed_precision(optax.sgd(0.1), every=4).init(1.0)
        >>> old, new = {"mean": 1.0, "var": 2.0}, {"mean": 3.0, "var": jnp.inf}
        >>> print(ampgrad.update_model_state(old, new, opt_state)["mean"])
        1.0
    """
    names = arguments.axis_names("axis_name", axis_name, optional=True)
    report = combined(optimizer_state(opt_state), _RULES)
    if any(map(is_detached, all_states(optimizer_state(opt_state)))):  # It stays in its process.
        names = tuple(filter(axes.is_bound, names))
        del report["synced"]
    _check(old, new, report, names)
    old_floats, new_floats = (
        jax.tree.map(lambda x: jnp.asarray(x) if dtypes.is_inexact(x) else None, tree)
        for tree in (old, new)
    )
    with jax.named_scope("model_state"):
        changed = jax.tree.map(finite.newly_broken, old_floats, new_floats)
        is_sound = finite.throughout(changed) & _had_finite_loss(opt_state)
        is_sound &= report.get("finite", True)
        is_sound &= _had_weight(opt_state, 0) if weight is None else jnp.any(weight != 0)
        kept = optax.tree.where(is_sound, new_floats, old_floats)
        if names:
            due = report["synced"] if "synced" in report else report.get("micro_step", 0) == 0
            kept = gate.branch(due, lambda kept: _averaged(kept, names), kept)
    return trees.filled_from(new, kept)


def batch_statistics(path: Any, variable: Any) -> bool:
    """`nnx.BatchStat` as a filter, which can be a default without Flax being imported."""
    from flax import nnx

    return nnx.filterlib.to_predicate(nnx.BatchStat)(path, variable)


@contextlib.contextmanager
def updating_model_state(
    model: "nnx.Module",
    optimizer: "nnx.Optimizer",
    axis_name: AxisName | None = None,
    *,
    only: "nnx.filterlib.Filter" = batch_statistics,
    weight: jax.typing.ArrayLike | None = None,
) -> Iterator[None]:
    """`update_model_state` for NNX. Put the forward pass and `optimizer.update` in the block.

    Args:
        model: The NNX module, which is changed in place.
        optimizer: Its `nnx.Optimizer`.
        axis_name: As for `update_model_state`.
        only: An NNX filter for the variables to look after; by default, `nnx.BatchStat`.
        weight: The micro-batch's weight. The optimizer shows a weight of 0 by itself, unless it
            has no `accumulate`, or has `every=1` and other replicas that had weight.

    Returns:
        A context manager. When its block ends, `model` holds the state to keep.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, ampgrad.mixed_precision(optax.sgd(1)), wrt=nnx.Param)
        >>> with ampgrad.updating_model_state(model, optimizer):
        ...     grads = nnx.grad(lambda model: model(jnp.full((2, 1), jnp.nan)).sum())(model)
        ...     _ = optimizer.update(model, grads)
        >>> print(model.mean[...])
        [0.]
    """
    from flax import nnx

    if optimizer_state(optimizer) is optimizer:
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, which would not show the update made in "
            "the block. Pass the nnx.Optimizer, or use update_model_state."
        )
    old = jax.tree.map(lambda x: x, nnx.state(model, only))  # New variables, with the old values.
    earlier = _open_weight(optimizer)
    yield
    weight = _had_weight(optimizer, earlier) if weight is None else weight
    new = nnx.state(model, only)
    nnx.update(model, update_model_state(old, new, optimizer, axis_name, weight=weight))


def _check(old: Tree, new: Tree, report: dict[str, jax.Array], names: axes.Axes) -> None:
    if any(flag.ndim for flag in report.values()):
        raise ValueError(
            "The optimizer state still has a replica axis. Update the model state inside the "
            "step that ampgrad.per_replica maps."
        )
    if "synced" in report and not names:
        raise ValueError(
            "axis_name=None would let the model state drift apart under local SGD. Pass the "
            "axis name that local_sgd has."
        )
    before, after = (
        {name: jnp.shape(leaf) for name, leaf in trees.by_name(tree).items()} for tree in (old, new)
    )
    if before != after:
        name = "/".join(min(before.items() ^ after.items())[0])
        raise ValueError(
            f"The old and new model state differ at {name!r}. Pass the same collection before and "
            "after the forward pass, such as state.batch_stats and mutated['batch_stats']."
        )


def _had_finite_loss(opt_state: Any) -> jax.Array:
    """Gradients are checked when their window closes, but a `value` shows at once."""
    windows = [state.sums for state in _accumulators(opt_state) if state.sums]
    return finite.throughout([unboxed(window.value_sum) for window in windows])


def _open_weight(opt_state: Any) -> Any:
    """This replica's weight so far, in the window that the next call joins."""
    state = next(_accumulators(opt_state), None)
    if state is None or (sums := state.sums) is None:
        return 0
    return jnp.where(jnp.any(unboxed(state.micro_step) > 0), unboxed(sums.weight_sum), 0)


def _had_weight(opt_state: Any, earlier: Any) -> Any:
    """False where the state shows that the last call added nothing to the `earlier` weight."""
    if (state := next(_accumulators(opt_state), None)) is None:
        return True
    is_fresh = (unboxed(state.micro_step) == 0) & (unboxed(state.windows) == 0)
    if (sums := state.sums) is None:
        return is_fresh | unboxed(state.applied)
    return is_fresh | jnp.any(unboxed(sums.weight_sum) != earlier)


def _accumulators(opt_state: Any) -> Iterator[AccumulateState]:
    states = all_states(optimizer_state(opt_state))
    return (state for state in states if isinstance(state, AccumulateState))


def _averaged(state: Tree, names: axes.Axes) -> Tree:
    is_live = finite.throughout(jax.tree.map(finite.without_inf, state))
    return collectives.live_mean(state, is_live, names)[0]
