"""Keeps a model's statistics, such as BatchNorm's, in step with its optimizer."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp

from ampgrad._base import arguments, axes, dtypes, finite, gate, model_statistics, trees
from ampgrad._base.arguments import AxisName
from ampgrad._base.trees import Tree
from ampgrad._diagnostics.metrics import collect
from ampgrad._state.nesting import (
    StateOrHolder,
    find_outermost_states,
    find_states,
    get_opt_state,
    is_wrapper_state,
    unbox,
    walk_states,
)
from ampgrad._state.slots import Place, get_kind
from ampgrad._step import last_weight
from ampgrad._step.skipping import passed_optaxs_check
from ampgrad._sync import constants
from ampgrad._sync.state import is_detached

if TYPE_CHECKING:
    from flax import nnx

ModelState = TypeVar("ModelState")
IS_LOOKED_AFTER = contextvars.ContextVar("IS_LOOKED_AFTER", default=False)  # By a block around.


def update_model_state(
    old: ModelState,
    new: ModelState,
    opt_state: StateOrHolder,
    axis_name: AxisName | None = None,
    *,
    weight: jax.typing.ArrayLike | None = None,
) -> ModelState:
    """Returns the model state to keep after a micro-batch. Call it after the optimizer's update.

    That is `old` if the batch had no weight, was not finite, or closed a window that the optimizer
    skipped, and otherwise `new`. Random streams, which are keys and any `uint32`, always advance.
    With `axis_name`, the floats are also averaged at each sync of local SGD, or without local SGD
    at the end of each window.

    For NNX, use `updating_model_state`.

    Args:
        old: The state before the forward pass, such as Linen's `batch_stats`.
        new: The state that the forward pass returned.
        opt_state: The optimizer state after the update, or the `TrainState` that holds it.
        axis_name: The replica axis or axes, as given to the optimizer; of two nested `local_sgd`,
            the outer one's.
        weight: The micro-batch's weight. It is needed only if the step ran in another compiled
            function, and the state cannot show a weight of 0: that of an optimizer with no window,
            loss scale or `skip_spikes`, or one replica's own under `axis_name` with `every=1`.

    Returns:
        A tree like `new`, to pass to the next forward pass.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx = ampgrad.mixed_precision(optax.sgd(0.1))
        >>> _, opt_state = tx.update(jnp.inf, tx.init(1.0), 1.0)
        >>> old, new = {"mean": 1.0}, {"mean": 3.0}
        >>> print(ampgrad.update_model_state(old, new, opt_state)["mean"])
        1.0
    """
    names = arguments.parse_axes("axis_name", axis_name, optional=True)
    # The state is averaged whenever any branch of the optimizer syncs, or ends a window.
    report = collect(get_opt_state(opt_state), synced=jnp.logical_or, micro_step=jnp.minimum)
    if any(map(is_detached, walk_states(get_opt_state(opt_state)))):  # It stays in its process.
        names = tuple(filter(axes.is_bound, names))
        del report["synced"]
    _check_arguments(old, new, report, names)
    weight = _find_last_weight(opt_state) if weight is None else weight
    state = choose(old, new, opt_state, weight)
    if not names:
        return state
    floats = jax.tree.map(lambda x: jnp.asarray(x) if dtypes.is_inexact(x) else None, state)
    due = report["synced"] if "synced" in report else report.get("micro_step", 0) == 0
    with jax.named_scope("model_state"):
        floats = gate.branch(due, lambda floats: _average(floats, names), floats)
    return trees.fill_from(state, floats)


def choose(old: Tree, new: Tree, opt_state: Any, weight: Any) -> Tree:
    """Returns `new` if the batch that `opt_state` has just taken counts, and otherwise `old`."""
    with jax.named_scope("model_state"):
        counts = model_statistics.have_stayed_finite(new, old) & ~_was_refused(opt_state)
        if weight is not None:
            counts &= jnp.any(jnp.asarray(weight) != 0)
        return model_statistics.keep_if(counts, new, old)


@contextlib.contextmanager
def updating_model_state(
    model: "nnx.Module",
    optimizer: "nnx.Optimizer",
    axis_name: AxisName | None = None,
    *,
    only: "nnx.filterlib.Filter" = model_statistics.is_nnx_statistic,
    weight: jax.typing.ArrayLike | None = None,
) -> Iterator[None]:
    """`update_model_state` for NNX. Put the forward pass and `optimizer.update` in the block.

    Args:
        model: The NNX module, which is changed in place.
        optimizer: Its `nnx.Optimizer`.
        axis_name: As for `update_model_state`.
        only: An NNX filter for the variables to look after; by default, `nnx.BatchStat` and Qwix's
            statistics.
        weight: As for `update_model_state`.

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

    if get_opt_state(optimizer) is optimizer:
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, which would not show the update made in "
            "the block. Pass the nnx.Optimizer, or use update_model_state."
        )
    old = jax.tree.map(lambda x: x, nnx.state(model, only))  # New variables, with the old values.
    token = IS_LOOKED_AFTER.set(True)
    try:
        yield
    finally:
        IS_LOOKED_AFTER.reset(token)
    new = nnx.state(model, only)
    nnx.update(model, update_model_state(old, new, optimizer, axis_name, weight=weight))


def _check_arguments(old: Tree, new: Tree, report: dict[str, jax.Array], names: axes.Axes) -> None:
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
        {name: jnp.shape(leaf) for name, leaf in trees.name_leaves(tree).items()}
        for tree in (old, new)
    )
    if before != after:
        name = "/".join(min(before.items() ^ after.items())[0])
        raise ValueError(
            f"The old and new model state differ at {name!r}. Pass the same collection before and "
            "after the forward pass, such as state.batch_stats and mutated['batch_stats']."
        )


def _was_refused(opt_state: Any) -> jax.Array:
    """Whether the optimizer has refused the last batch.

    Gradients are judged when their window closes, but a `value` that is not finite shows at once.
    """
    state = get_opt_state(opt_state)
    report = collect(state)
    values = [unbox(x.sums.value_sum) for x in find_states(state, Place.WINDOW) if x.sums]
    is_refused = ~(finite.is_all_finite(values) & report.get("finite", True))
    is_refused |= (report.get("micro_step", 0) == 0) & jnp.logical_not(passed_optaxs_check(state))
    for guard in find_states(state, Place.GUARD):
        has_skipped = (unbox(getattr(guard, get_kind(guard).skips)) > 0) & ~unbox(guard.applied)
        is_refused |= has_skipped & (report.get("micro_step", 0) == 0)
    return is_refused


def _find_last_weight(opt_state: Any) -> Any:
    """Returns the last batch's weight, or `None` if nothing shows it.

    After a step in another compiled function, the state shows only whether there was any.
    """
    state = get_opt_state(opt_state)
    if (weight := last_weight.recall(next(iter(find_outermost_states(state)), state))) is not None:
        return weight
    if (window := next(iter(find_states(state, Place.WINDOW)), None)) is None:
        return collect(state).get("applied") if is_wrapper_state(state) else None
    if window.sums:
        return window.sums.last_had_weight
    return unbox(window.applied) | (unbox(window.windows) == 0)


def _average(state: Tree, names: axes.Axes) -> Tree:
    """Returns the mean of `state` over the replicas that hold no NaN."""
    is_live = finite.is_all_finite(jax.tree.map(finite.clear_inf, state))
    leaves = jax.tree.map(dtypes.widen, trees.name_leaves(state))
    return trees.replace_leaves(state, constants.average(leaves, is_live, names))
