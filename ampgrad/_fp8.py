"""Flax's FP8 statistics, whose "gradient" is their next value.

They travel beside the gradients, so nothing unscales, averages, decays or compresses them, and the
user's optimizer sees `None`. Micro-batches and replicas combine them by their maximum.
"""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import axes, callers, dtypes, finite, gate, masks, model_statistics, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.notes import Notes
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives

_COLLECTION = "_overwrite_with_gradient"
_HISTORY = "amax_history"
_CHECKED = Notes()


def is_statistic(name: Name, names: Container[Name]) -> bool:
    """Whether the leaf `name`, in a tree that has `names`, is an FP8 statistic.

    Linen shows that by the collection. NNX hides it, so a history and its scale count too.
    """
    last = name[-1] if name else ""
    history = (*name[:-1], last.removesuffix("scale") + _HISTORY)
    is_scale = last.endswith("scale") and history in names
    return _COLLECTION in name or last.endswith(_HISTORY) or is_scale


def find_statistics(tree: Tree) -> Leaves:
    places = trees.list_places(tree)
    return {name: x for name, x in trees.name_leaves(tree).items() if is_statistic(name, places)}


def drop_statistics(tree: Tree) -> Tree:
    """Returns `tree` with `None` in place of each FP8 statistic."""
    statistics = find_statistics(tree)
    return trees.replace_leaves(tree, dict.fromkeys(statistics)) if statistics else tree


def choose(counts: Any, proposed: Leaves, old: Leaves) -> Leaves:
    """Returns the `proposed` statistics if their batch `counts`, and otherwise the `old` ones.

    A layer that saw no batch proposes 0, which as a scale would ruin it, so it keeps its own.
    """
    return {
        name: model_statistics.keep_if(counts & jnp.any(x != 0), x, old[name])
        for name, x in proposed.items()
    }


def step_to(statistic: jax.Array, param: Any) -> jax.Array:
    """Returns the update that assigns `statistic` to `param`.

    A scale may shrink too far for an update to reach, but the update never takes it to 0.
    """
    step = dtypes.step_to(statistic, param)
    return jnp.where((statistic > 0) & (step == -param), step * (1 - 2.0**-23), step)


def sync(
    statistics: Leaves, mask: Any, params: Tree, names: axes.Axes, is_due: Any, is_left_out: Any
) -> Leaves:
    """Gives the replicas the largest of each statistic that `mask` does not keep local.

    `params` has `None` in their places. `is_left_out` is `None` unless a sync may reject a replica.
    """
    whole = jax.tree.map_with_path(
        lambda path, x: statistics.get(trees.to_name(path), x), params, is_leaf=trees.is_none
    )
    entries = masks.read_entries("mask", mask, whole)
    sent = {n: x for n, x in statistics.items() if masks.find_entry(entries, n) is not False}

    def take_largest(own: Leaves) -> Leaves:
        counts = is_left_out is None or ~is_left_out | axes.holds_everywhere(is_left_out, names)
        return collectives.take_maximum(trees.zero_unless(counts, own), names)

    return statistics | gate.branch(is_due, take_largest, sent) if sent else statistics


def mark_as_checked(statistics: Leaves) -> None:
    """Notes that these statistics are safe to assign."""
    for statistic in statistics.values():
        _CHECKED.add(statistic, True)


def refuse_unchecked() -> None:
    """Refuses statistics that Flax's own `TrainState` would assign after a skipped step.

    It hides them from the optimizer, so only the calling frame shows them.
    """
    proposed = find_statistics(callers.find_train_state_grads())
    if all(map(_CHECKED.get, proposed.values())):
        return
    if any(map(is_traced, jax.tree.leaves(proposed))) or not finite.is_all_finite(proposed):
        raise ValueError(
            "Flax's TrainState assigns FP8 statistics even if the step is skipped, and "
            "these have not been checked for an overflow. Use ampgrad.TrainState, or take "
            "the gradients with ampgrad.value_and_grad in the same compiled function."
        )


def make_hidden_error() -> ValueError:
    return ValueError(
        "The params hold FP8 statistics, which cannot follow a wrapper that is inside another "
        "transformation. Nest the wrappers directly, with optax.chain or partition innermost."
    )
