"""The weighted sums of a window's gradients: adding to them, reducing them, and storing them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ampgrad._base import axes, counters, dtypes, noise, trees
from ampgrad._base.derivatives import differentiate_as
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._comm import collectives
from ampgrad._parts.window.reduction import NO_GRADIENT, WindowSums
from ampgrad._parts.window.state import AccumulateState, NoiseSums, Window
from ampgrad._parts.window.tally import Tally, add_term, align_rows, weigh
from ampgrad._state import slots
from ampgrad._state.nesting import find_skipping_states
from ampgrad._state.slots import get_kind


class Reduced(NamedTuple):
    """A closed window, over all replicas."""

    sums: WindowSums  # Its gradients' sum is what the optimizer gets.
    noise_sums: NoiseSums | None
    has_gradient: Leaves  # Which of the leaves that the closing call gave none had one earlier.
    residual: Tree


def begin(window: Window, tally: Tally, grads: Leaves) -> Leaves:
    """Returns the sums of a window of one call. Without replicas, wg / w would only add errors."""
    return grads if window.averages_locally else _weigh_all(window, tally, grads)


@jax.named_scope("accumulate")
def add(
    window: Window,
    state: AccumulateState,
    tally: Tally,
    totals: Leaves,
    grads: Leaves,
    names: set[Name],
) -> Leaves:
    """Adds this call to the sums in `names`.

    Without replicas the closing call also divides them, which saves a pass.
    """
    terms = _weigh_all(window, tally, {name: grads[name] for name in grads if name in names})
    new = {
        # An earlier call of the window may have had a gradient where this one has none.
        name: _mark_as_given(add_term(terms[name], total, tally.continues), tally.weight)
        if name in terms
        else trees.zero_unless(tally.continues if tally.has_batch else True, total)
        for name, total in jax.tree.map(dtypes.widen, totals).items()
        if name in names
    }
    if window.averages_locally:
        new = _divide(new, tally.sums.weight_sum, when=tally.closes)
    if window.dtype != jnp.float32:
        seed = noise.make_leaf_seed((), state.windows) + noise.make_leaf_seed((), window.seed)
        seed ^= state.micro_step.astype(seed.dtype)
        new = noise.store_all(totals, new, seed)
    return totals | new


def reduce(
    window: Window,
    state: AccumulateState,
    tally: Tally,
    totals: Leaves,
    resting: set[Name],
    like: Leaves,
    scattered: dict[Name, int],
) -> Reduced:
    """Adds up the replicas' windows. `resting` names the sums that this call did not add to.

    The sum of stacked gradients lands where `like` lies.
    """
    reduction = window.reduction
    flags = reduction.place_rows(
        {name: _is_given(window, totals[name]) for name in sorted(resting)}
    )
    packed: Any = tally.sums.value_sum, flags, tally.noise_sums  # One exchange carries them all.
    sums = tally.sums._replace(gradient_sum=jax.tree.map(dtypes.widen, totals), value_sum=packed)
    sums, residuals = reduction.add_up(sums, trees.name_leaves(state.residual), like, scattered)
    packed = sums.value_sum
    value_sum, flags, noise_sums = packed
    sums = sums._replace(value_sum=value_sum)
    if window.average and reduction.has_replicas:
        sums = sums._replace(gradient_sum=_divide(sums.gradient_sum, sums.weight_sum))
    has_gradient = {name: count > 0 for name, count in flags.items()}
    return Reduced(sums, noise_sums, has_gradient, trees.replace_leaves(state.residual, residuals))


def summarize(extra_args: dict[str, Any], sums: WindowSums) -> dict[str, Any]:
    """Returns the extra arguments, with `weight` and `value` as those of the whole window."""
    extra_args = dict(extra_args)
    if extra_args.get("weight") is not None:
        extra_args["weight"] = sums.weight_sum
    if extra_args.get("value") is not None:
        extra_args["value"] = sums.compute_mean_value()
    return extra_args


def keep_residual(closed: AccumulateState, residual: Tree) -> AccumulateState:
    """Stores what a codec missed, unless the window was dropped and must not follow the next."""
    if closed.residual is None:
        return closed
    # Local SGD has no flag of its own, so the window's tells of its skips.
    judges = [x if get_kind(x).is_guard else closed for x in find_skipping_states(closed)]
    if judges:
        is_kept = jnp.stack([judge.applied for judge in judges]).all()
        residual = optax.tree.where(is_kept, residual, closed.residual)
    return slots.put(closed, residual=residual)


def advance(state: AccumulateState, tally: Tally, totals: Leaves | None) -> AccumulateState:
    """Stores the sums, and moves the counters on by this call."""
    if totals is not None:
        sums = tally.sums.set_flag(tally.weight) if tally.has_batch else state.sums
        kept = trees.replace_leaves(state.sums.gradient_sum, totals)
        state = slots.put(state, sums=sums._replace(gradient_sum=kept))
    if tally.has_batch:
        maxima = trees.replace_leaves(state.maxima, tally.maxima)
        state = slots.put(state, maxima=maxima, noise_sums=tally.noise_sums)
    micro_step = counters.increment(state.micro_step, tally.has_batch)
    return state._replace(
        micro_step=jnp.where(tally.closes, 0, micro_step),
        windows=counters.increment(state.windows, tally.closes),
    )


def equalize(window: Window, state: AccumulateState, unmapped: axes.Axes) -> AccumulateState:
    """Gives each replica an equal part of the sums, where the caller keeps only one's state."""
    if not (names := tuple(axis for axis in window.reduction.axis_names if axis in unmapped)):
        return state
    sums = state.sums and state.sums.clear_flag()
    own = {"noise_sums": state.noise_sums, "residual": state.residual, "sums": sums}
    maxima = trees.replace_leaves(
        state.maxima, window.reduction.take_largest(trees.name_leaves(state.maxima))
    )
    totals = collectives.sum_over_replicas(jax.tree.map(dtypes.widen, own), names)

    def divide(total: jax.Array, old: jax.Array) -> jax.Array:
        part = (total / axes.get_size(names)).astype(old.dtype)
        return jnp.where((part == 0) & (old == 0), old, part)  # Which may be NO_GRADIENT.

    return slots.put(state, maxima=maxima, **jax.tree.map(divide, totals, own))


def _is_given(window: Window, total: jax.Array) -> jax.Array:
    """Whether a call has added to this sum, as a float for each row."""
    real = lax.stop_gradient(total).real
    is_given = (total != NO_GRADIENT) | (jnp.signbit(real) != np.signbit(NO_GRADIENT))
    return is_given.any(range(len(window.reduction.rows), total.ndim)).astype(jnp.float32)


def _mark_as_given(total: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Turns a zero of either sign positive, so that a sum of gradients is never NO_GRADIENT."""
    is_zero = total == 0 if weight is None else (total == 0) & (align_rows(weight, total) != 0)
    return differentiate_as(jnp.where(is_zero, 0, total), total)


def _weigh_all(window: Window, tally: Tally, grads: Leaves) -> Leaves:
    return window.reduction.place_rows({name: weigh(x, tally.weight) for name, x in grads.items()})


def _divide(tree: Tree, weight: jax.Array, when: Any = True) -> Tree:
    divisor = jnp.where(when & (weight != 0), weight, 1)
    return jax.tree.map(lambda x: x / divisor.astype(x.dtype), tree)
