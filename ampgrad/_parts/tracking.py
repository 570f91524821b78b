"""Numbers of the last closed window, kept for logging in the `options` of its state."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ampgrad._base import axes, finite, norms, trees
from ampgrad._base.trees import Leaves, Name
from ampgrad._comm import collectives
from ampgrad._state import (
    TRACKED,
    NoiseEstimate,
    NoiseSums,
    WindowSums,
    other_settings_error,
    unboxed,
)

NAMES = "value", "weight", "grad_norm", "update_norm", "noise_scale"
NOISE_SUMS = "noise_sums"
_NOISE_DECAY = 0.99

Options = dict[str, Any]


class Closed(NamedTuple):
    """What a window's step showed. A norm is computed only if it is asked for."""

    applies: Any
    grad_norm: Callable[[], jax.Array]
    update_norm: Callable[[], jax.Array]


def initial_options(track: Collection[str]) -> Options:
    return {
        TRACKED + name: NoiseEstimate(_zero(), _zero()) if name == "noise_scale" else _zero()
        for name in track
    }


def initial_noise_sums() -> NoiseSums:
    return NoiseSums(_zero(), _zero(), _zero())


def require_own_options(track: Collection[str], options: Options) -> None:
    kept = [key.removeprefix(TRACKED) for key in options if key.startswith(TRACKED)]
    if set(kept) != set(track):
        raise other_settings_error(f"with track={tuple(kept)}, not {tuple(track)}")


def norm(leaves: Leaves, model_axes: axes.Axes) -> jax.Array:
    """In the bundles of the overflow check, so that XLA takes both in one pass."""
    return norms.norm(_bundled(leaves, model_axes), model_axes)


def update_norm(updates: Leaves, targets: Leaves, model_axes: axes.Axes) -> jax.Array:
    """Reading the `targets` too makes XLA sum where it writes them, and not store the updates."""

    def tied(name: Name, update: jax.Array) -> jax.Array:
        target = trees.typed_like(targets[name], update)
        return jnp.where(jnp.isnan(target) & (update != 0), target, update)

    tied_updates = {name: tied(name, x) if name in targets else x for name, x in updates.items()}
    return norms.plain_norm(_bundled(tied_updates, model_axes), model_axes)


def noise_terms(grads: Leaves, weight: jax.Array, model_axes: axes.Axes) -> NoiseSums:
    """Of one call. Stacked gradients have a weight, and so a term, for each row."""
    if weight.ndim and grads:
        own = jax.vmap(lambda row: norms.norm(row, model_axes))(grads)
    else:
        own = norm(grads, model_axes)
    weight = lax.stop_gradient(weight).astype(jnp.float32)
    counts = weight != 0
    return NoiseSums(jnp.where(counts, weight * own * own, 0), counts.astype(jnp.float32), weight)


def record(
    track: Collection[str],
    options: Options,
    sums: WindowSums,
    noise: NoiseSums | None,
    is_mean: bool,
    closed: Closed,
) -> Options:
    """A window with no weight has no loss and no gradient, so those of the one before stay."""
    weight = sums.weight_sum.astype(jnp.float32)
    divisor = jnp.where(weight != 0, weight, 1)

    def figure(name: str, old: Any) -> Any:
        if name == "weight":
            return weight
        if name == "update_norm":
            return closed.update_norm()
        if name == "noise_scale" and noise:
            mean_norm = closed.grad_norm() if is_mean else closed.grad_norm() / divisor
            return _smoothed(old, noise, weight, mean_norm, closed.applies)
        new = closed.grad_norm() if name == "grad_norm" else sums.value_sum / _divisor(sums)
        return jnp.where(weight != 0, new.astype(jnp.float32), old)

    return options | {TRACKED + name: figure(name, options[TRACKED + name]) for name in track}


def report(options: Options) -> dict[str, jax.Array]:
    return {
        key.removeprefix(TRACKED): _noise_scale(x) if isinstance(x, NoiseEstimate) else unboxed(x)
        for key, x in options.items()
        if key.startswith(TRACKED)
    }


def _smoothed(
    old: NoiseEstimate, sums: NoiseSums, weight: jax.Array, mean_norm: jax.Array, applies: Any
) -> NoiseEstimate:
    """A gradient over weight w has the expected squared norm `signal + noise / w`.

    That holds for each micro-batch and for their mean, which gives two equations.
    """
    square, weight = mean_norm * mean_norm, lax.stop_gradient(weight)
    noise = (sums.square_sum - weight * square) / jnp.maximum(sums.batches - 1, 1)
    signal = square - noise / jnp.where(weight != 0, weight, 1)
    # The sums lack some of the window if tracking began in the middle of it.
    is_whole = jnp.abs(sums.weight_sum - weight) <= 1e-4 * weight
    counts = applies & is_whole & (sums.batches > 1) & finite.each(noise) & finite.each(signal)
    new = optax.incremental_update(NoiseEstimate(noise, signal), old, 1 - _NOISE_DECAY)
    return optax.tree.where(counts, new, old)


def _noise_scale(estimate: NoiseEstimate) -> jax.Array:
    """0 before there is an estimate, and inf while the noise hides the signal."""
    noise, signal = (jnp.maximum(unboxed(x), 0) for x in estimate)
    return noise / jnp.where(noise > 0, signal, 1)


def _bundled(leaves: Leaves, model_axes: axes.Axes) -> Any:
    """Unless only their values tell which leaves are split, which a bundle would hide."""
    return collectives.bundles(leaves) if axes.tracked(model_axes) >= {*model_axes} else leaves


def _divisor(sums: WindowSums) -> jax.Array:
    return jnp.where(sums.weight_sum != 0, sums.value_weight_sum, 1)


def _zero() -> jax.Array:
    return jnp.zeros((), jnp.float32)
