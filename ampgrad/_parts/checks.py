"""Whether a step is sound. One that is not is skipped, and counts as an overflow."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dataflow, dtypes, finite
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives

# The named scope of work on the gradients that cannot overflow, although it takes their norm.
SAFE_SCOPE = "ampgrad_overflow_safe"
_OVERFLOWING = {"square", "integer_pow", "reduce_sum", "dot_general"}

Update = Callable[[Leaves, Tree], tuple[Leaves, Tree]]


class Verdict(NamedTuple):
    is_sound: Any
    by_leaf: Callable[[], dict[Name, jax.Array]]  # The same for each, on this shard alone.


def of_gradients(
    grads: Leaves, statistics: Leaves, update: Update, state: Tree, model_axes: axes.Axes
) -> Verdict:
    """Checks the gradients that `update` reads, as strictly as it needs."""
    check, is_sound = finite.in_norm, finite.in_norm(collectives.bundles(grads))
    if is_traced(is_sound) or not is_sound:
        read, is_fragile = _as_used(update, grads, state)
        if not is_fragile or 0 < len(read) < len(grads):
            # Around an optimizer that reads nothing, a loss scale can only be meant as a watchdog.
            check, grads = finite.in_norm if is_fragile else finite.throughout, read or grads
            is_sound = check(collectives.bundles(grads))
    if statistics:
        is_sound &= finite.throughout(collectives.bundles(statistics))

    def by_leaf() -> dict[Name, jax.Array]:
        proposed = {name: finite.throughout(x) for name, x in statistics.items()}
        return proposed | {name: check(x) for name, x in grads.items()}

    return Verdict(axes.everywhere(is_sound, model_axes), by_leaf)


def of_result(
    verdict: Verdict, params: Leaves, updates: Leaves, old: Tree, new: Tree, model_axes: axes.Axes
) -> Verdict:
    """Adds to `verdict` whether the params and the optimizer's state stay finite."""

    def moved(param: Any, update: jax.Array) -> jax.Array:
        if param is None:
            return update
        param = jnp.asarray(param)
        target = dtypes.widened(param).astype(update.dtype) + update
        if dtypes.is_narrow(param):  # XLA may skip a cast, so the overflow is made by hand.
            largest = float(jnp.finfo(param.dtype).max)
            target = target * jnp.where(jnp.abs(target) > largest, 2.0**127, 1)
        return finite.newly_broken(param.astype(update.dtype), target)

    targets = {name: moved(params[name], update) for name, update in updates.items()}
    checked = targets, jax.tree.map(finite.newly_broken, old, new)
    is_sound = verdict.is_sound & finite.throughout(collectives.bundles(checked), model_axes)

    def by_leaf() -> dict[Name, jax.Array]:
        flags = verdict.by_leaf()
        return flags | {n: flags.get(n, True) & finite.throughout(x) for n, x in targets.items()}

    return Verdict(is_sound, by_leaf)


def _as_used(update: Update, grads: Leaves, state: Tree) -> tuple[Leaves, bool]:
    """The gradients that are read, and whether one whose square overflows would do harm."""
    if (jaxpr := dataflow.jaxpr_of(update, grads, state)) is None:
        return grads, True
    # Arguments and results both start with one for each gradient, in the order of their names.
    is_read = dict(
        zip(sorted(grads), dataflow.needed(jaxpr, [True] * len(jaxpr.outvars)), strict=False)
    )
    equations, follows = dataflow.following(jaxpr, [True] * len(grads), outside=SAFE_SCOPE)
    remembered = itertools.compress(jax.tree.leaves(state), follows[len(grads) :])
    overflows = any(eqn.primitive.name in _OVERFLOWING for eqn in equations)
    is_fragile = overflows or any(map(dtypes.is_inexact, remembered))
    return {name: grad for name, grad in grads.items() if is_read[name]}, is_fragile
