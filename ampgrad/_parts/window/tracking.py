"""The figures of the last closed window that `track` asks for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad._base import axes, finite, norms, trees
from ampgrad._base.trees import Leaves, Name
from ampgrad._comm import collectives
from ampgrad._parts.window.state import AccumulateState, NoiseEstimate, NoiseSums, Window
from ampgrad._parts.window.sums import Reduced
from ampgrad._parts.window.tally import Tally, add_term
from ampgrad._state import slots

_NOISE_DECAY = 0.99


class Figures(NamedTuple):
    """What a window's step showed. A norm is computed only if it is asked for."""

    applies: Any
    grad_norm: Callable[[], jax.Array]
    update_norm: Callable[[], jax.Array]


def measure_gradients(grads: Leaves, model_axes: axes.Axes) -> jax.Array:
    """Returns their norm. It uses the overflow check's bundles, so XLA takes both in one pass."""
    return norms.measure(_bundle(grads, model_axes), model_axes)


def measure_updates(updates: Leaves, targets: Leaves, model_axes: axes.Axes) -> jax.Array:
    """Returns their norm. Reading the `targets` too keeps XLA from storing the updates."""

    def tie(name: Name, update: jax.Array) -> jax.Array:
        target = trees.cast_like(targets[name], update)
        return jnp.where(jnp.isnan(target) & (update != 0), target, update)

    tied = {name: tie(name, x) if name in targets else x for name, x in updates.items()}
    return norms.measure_plainly(_bundle(tied, model_axes), model_axes)


def count_noise(
    window: Window, state: AccumulateState, tally: Tally, grads: Leaves, model_axes: axes.Axes
) -> Tally:
    """Adds this call to the noise sums. Stacked gradients have a term for each row."""
    weight = jnp.ones(window.reduction.rows, jnp.float32) if tally.weight is None else tally.weight
    if weight.ndim and grads:
        norm = jax.vmap(lambda row: norms.measure(row, model_axes))(grads)
    else:
        norm = measure_gradients(grads, model_axes)
    weight = lax.stop_gradient(weight).astype(jnp.float32)
    counts = weight != 0
    sums = NoiseSums(jnp.where(counts, weight * norm * norm, 0), counts.astype(jnp.float32), weight)
    sums = window.reduction.place_rows(sums)
    if state.noise_sums is not None:
        sums = jax.tree.map(
            lambda x, old: add_term(x, old, tally.continues), sums, state.noise_sums
        )
    return tally._replace(noise_sums=sums)


def record(
    window: Window, state: AccumulateState, closed: Reduced, figures: Figures
) -> AccumulateState:
    """Stores the figures. A window with no weight leaves the loss and gradient of the last."""
    weight = closed.sums.weight_sum.astype(jnp.float32)

    def compute(name: str, old: Any) -> Any:
        if name == "weight":
            return weight
        if name == "update_norm":
            return figures.update_norm()
        if name == "noise_scale" and closed.noise_sums:
            norm = figures.grad_norm()
            mean_norm = norm if window.average else norm / jnp.where(weight != 0, weight, 1)
            return _smooth(old, closed.noise_sums, weight, mean_norm, figures.applies)
        new = figures.grad_norm() if name == "grad_norm" else closed.sums.compute_mean_value()
        return jnp.where(weight != 0, new.astype(jnp.float32), old)

    return slots.put(state, **{f"tracked_{n}": compute(n, x) for n, x in state.tracked.items()})


def _smooth(
    old: NoiseEstimate, sums: NoiseSums, weight: jax.Array, mean_norm: jax.Array, applies: Any
) -> NoiseEstimate:
    """Moves the estimate toward this window's noise and signal.

    A gradient over weight w has the expected squared norm `signal + noise / w`. That holds for each
    micro-batch and for their mean, which gives two equations.
    """
    square, weight = mean_norm * mean_norm, lax.stop_gradient(weight)
    noise = (sums.square_sum - weight * square) / jnp.maximum(sums.batches - 1, 1)
    signal = square - noise / jnp.where(weight != 0, weight, 1)
    # The sums lack some of the window if tracking began in the middle of it.
    is_whole = jnp.abs(sums.weight_sum - weight) <= 1e-4 * weight
    counts = (
        applies & is_whole & (sums.batches > 1) & finite.is_finite(noise) & finite.is_finite(signal)
    )
    new = optax.incremental_update(NoiseEstimate(noise, signal), old, 1 - _NOISE_DECAY)
    return optax.tree.where(counts, new, old)


def _bundle(leaves: Leaves, model_axes: axes.Axes) -> Any:
    """Joins small leaves, unless only their values tell which are split, which that would hide."""
    return (
        collectives.bundle_leaves(leaves)
        if axes.find_tracked(model_axes) >= {*model_axes}
        else leaves
    )
