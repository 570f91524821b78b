"""Which replicas count in a sync, and how much.

They exchange three numbers each, and all then draw the same conclusion.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, finite, norms
from ampgrad._base.trees import Leaves

_MAJORITY_NEEDS = 3
_LARGEST = float(jnp.finfo(jnp.float32).max)


class Rules(NamedTuple):
    weighted: bool
    outlier_factor: Any  # None if no finite replica is left out.
    heals: bool

    @property
    def is_guarded(self) -> bool:
        return self.heals or self.outlier_factor is not None


class Ballot(NamedTuple):
    """The numbers that one replica brings to the vote, or with a leading axis those of all."""

    is_live: jax.Array
    weight: jax.Array
    change: jax.Array  # Its norm, or 0 if no outlier is looked for.


class Vote(NamedTuple):
    counts: jax.Array  # Whether this replica is in the mean.
    counted: Any = None  # How many are; None if there was no need to ask.
    factor: Any = None  # On this replica's change. It is 1 on average; None if it is for all.
    has_weight: Any = True  # Whether any has.
    usual_change: Any = None

    def weigh(self, leaves: Leaves) -> Leaves:
        if self.factor is None:
            return leaves
        return {
            name: dtypes.keep_inf(x, x * self.factor.astype(x.dtype)) for name, x in leaves.items()
        }


def cast(
    rules: Rules,
    changes: Leaves,
    is_live: jax.Array,
    weight: jax.Array | None,
    usual_change: jax.Array | None,
    names: axes.Axes,
    model_axes: axes.Axes,
) -> Vote:
    """Gathers the replicas' ballots, if any rule needs them, and returns the result."""
    rejects = rules.outlier_factor is not None
    if not (rules.weighted or rejects):
        return Vote(is_live)
    if rejects and (replicas := axes.get_size(names)) < _MAJORITY_NEEDS:
        raise ValueError(
            f"reject_outliers needs three replicas to tell which one is wild, but there are "
            f"{replicas}. Remove it; heal=True still restores a replica that is not finite."
        )
    change = norms.measure_plainly(changes, model_axes) if rejects else jnp.float32(0)
    is_live &= finite.is_finite(change)  # No sound change has a square that overflows.
    weight = jnp.ones((), jnp.float32) if weight is None else weight
    own = jnp.stack([is_live.astype(jnp.float32), weight, jnp.where(is_live, change, 0)])
    flags, weights, sizes = jnp.unstack(axes.stack_by_sum(own, names), axis=1)
    everyone = Ballot(flags > 0, weights, sizes)
    return decide(rules, everyone, Ballot(is_live, weight, change), usual_change)


def decide(rules: Rules, everyone: Ballot, own: Ballot, usual_change: Any) -> Vote:
    """Returns whether the `own` ballot counts and how much, given those of `everyone`."""
    counts, all_count = own.is_live, everyone.is_live
    if rules.outlier_factor is not None:
        limit, usual_change = _find_limit(rules.outlier_factor, everyone, usual_change)
        counts, all_count = counts & (own.change <= limit), all_count & (everyone.change <= limit)
    counted = all_count.sum(dtype=jnp.float32)
    if not rules.weighted:
        return Vote(counts, counted, usual_change=usual_change)
    mean = jnp.where(all_count, everyone.weight / jnp.maximum(counted, 1), 0).sum()
    factor = jnp.where(counts & (mean > 0), own.weight / jnp.where(mean > 0, mean, 1), 1)
    return Vote(counts, counted, factor, mean > 0, usual_change)


def _find_limit(factor: Any, everyone: Ballot, usual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the largest change that counts, and the next `usual` one.

    Replicas that stood still say nothing of how large a change is sound. If too few moved to
    outvote a wild one, the last median decides, and then grows, so that a lasting shift gets in.
    """
    has_moved = everyone.is_live & (everyone.change > 0) & (everyone.weight > 0)
    moved = has_moved.sum(dtype=jnp.int32)
    ordered = jnp.sort(jnp.where(has_moved, everyone.change, _LARGEST))
    median = ordered[jnp.maximum(moved - 1, 0) // 2] / 2 + ordered[moved // 2] / 2
    has_majority = moved >= _MAJORITY_NEEDS
    limit = factor * jnp.where(has_majority, median, usual)
    limit = jnp.where(limit > 0, limit, _LARGEST)
    return limit, jnp.where(moved > 0, jnp.minimum(median, limit), usual)
