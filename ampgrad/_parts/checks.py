"""The finite check. A step that fails it is skipped, and counts as an overflow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dataflow, dtypes, finite
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives

Update = Callable[[Leaves, Tree], tuple[Leaves, Tree]]


class Checks(NamedTuple):
    """The settings of the check."""

    model_axes: axes.Axes  # Those over which the model is split by hand, and skips as one.
    covers_result: bool  # Whether the new params and state are checked too.


class Check(NamedTuple):
    is_sound: Any = True
    by_leaf: Callable[[], dict[Name, jax.Array]] = dict  # The same for each, on this shard alone.


def check_gradients(
    grads: Leaves, statistics: Leaves, update: Update, state: Tree, model_axes: axes.Axes
) -> Check:
    """Checks that the gradients which `update` reads have a finite squared norm.

    A larger one would overflow in Adam's second moment, or in a clip.
    """
    is_sound = finite.is_norm_finite(collectives.bundle_leaves(grads))
    read = _select_read(update, grads, state) if is_traced(is_sound) or not is_sound else grads
    # Around an optimizer that reads nothing, a loss scale can only be meant as a watchdog.
    if 0 < len(read) < len(grads):
        grads, is_sound = read, finite.is_norm_finite(collectives.bundle_leaves(read))
    if statistics:
        is_sound &= finite.is_all_finite(collectives.bundle_leaves(statistics))

    def check_each() -> dict[Name, jax.Array]:
        proposed = {name: finite.is_all_finite(x) for name, x in statistics.items()}
        return proposed | {name: finite.is_norm_finite(x) for name, x in grads.items()}

    return Check(axes.holds_everywhere(is_sound, model_axes), check_each)


def check_result(
    check: Check, params: Leaves, updates: Leaves, old: Tree, new: Tree, model_axes: axes.Axes
) -> Check:
    """Adds to `check` whether the params and the optimizer's state stay finite."""

    def move(param: Any, update: jax.Array) -> jax.Array:
        if param is None:
            return update
        param = jnp.asarray(param)
        target = dtypes.widen(param).astype(update.dtype) + update
        if dtypes.is_narrow(param):  # XLA may skip a cast, so the overflow is made by hand.
            largest = float(jnp.finfo(param.dtype).max)
            target = target * jnp.where(jnp.abs(target) > largest, 2.0**127, 1)
        return finite.clear_old_faults(param.astype(update.dtype), target)

    targets = {name: move(params[name], update) for name, update in updates.items()}
    checked = targets, jax.tree.map(finite.clear_old_faults, old, new)
    is_sound = check.is_sound & finite.is_all_finite(collectives.bundle_leaves(checked), model_axes)

    def check_each() -> dict[Name, jax.Array]:
        flags = check.by_leaf()
        return flags | {n: flags.get(n, True) & finite.is_all_finite(x) for n, x in targets.items()}

    return Check(is_sound, check_each)


def _select_read(update: Update, grads: Leaves, state: Tree) -> Leaves:
    """Returns the gradients that `update` reads. Checking a frozen one would have it computed."""
    if (jaxpr := dataflow.try_trace(update, grads, state)) is None:
        return grads
    # The arguments start with one for each gradient, in the order of their names.
    flags = dataflow.flag_needed(jaxpr, [True] * len(jaxpr.outvars))
    is_read = dict(zip(sorted(grads), flags, strict=False))
    return {name: grad for name, grad in grads.items() if is_read[name]}
