"""Skips a step whose gradient norm or loss is far above the recent ones."""

import dataclasses
import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ampgrad._base import arguments, axes, counters, finite
from ampgrad._base.arguments import Scalar
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.guard import Evidence, Guard
from ampgrad._state import slots
from ampgrad._state.nesting import make_settings_error
from ampgrad._state.slots import Heal, Like, Place, Slot
from ampgrad._step.transformation import wrap

_LATEST_START = 64
_LONGEST_WINDOW = 2**20  # Every step reads and writes the whole history.
_SMALLEST_SPREAD = 1e-6  # Of the largest recent number, so that rounding is no spike.

_Seen = Annotated[jax.Array, Slot(on_heal=Heal.COPY)]
_Recent = Annotated[jax.Array, Slot(like=Like.HISTORY, label="spike history", on_heal=Heal.COPY)]


def skip_spikes(
    inner: optax.GradientTransformation, *, sigmas: Scalar = 6.0, window: int = 128
) -> optax.GradientTransformationExtraArgs:
    """Skips a step whose gradient norm or loss is far above those of the recent steps.

    It watches the gradient norm before any clipping in `inner`, and also the loss if you pass
    `value=loss`. It starts at step 64, or at half of `window` if that is sooner. Under
    `accumulate` a step is a whole window, and replicas that reduce gradients decide alike.

    A skipped step changes nothing in `inner`, and `metrics` counts it under `spikes`. It does not
    lower the loss scale, and an overflow is left out of the statistics. A spike does enter them,
    so a lasting shift gets through after a few steps. If you split the model by hand, put a loss
    scale with `model_axis_name` around this, so that all shards decide together.

    Args:
        inner: Any Optax transformation.
        sigmas: How many standard deviations above the recent mean make a spike.
        window: How many recent steps give that mean and deviation, from 2 to 2**20.

    Returns:
        The wrapped transformation.

    References:
        Team OLMo, "2 OLMo 2 Furious", 2024, arXiv:2501.00656, on loss spikes. The rule is that of
        OLMo-core's and Levanter's skip-step optimizers.

    Examples:
        >>> import ampgrad, optax
        >>> tx = ampgrad.skip_spikes(optax.sgd(1.0), window=6)
        >>> opt_state = tx.init(0.0)
        >>> for grad in 1.0, 2.0, 100.0, 1.5:
        ...     update, opt_state = tx.update(grad, opt_state)
        ...     print(update, ampgrad.metrics(opt_state)["spikes"])
        -1.0 0
        -2.0 0
        -0.0 1
        -1.5 1
    """
    sigmas = arguments.parse_number(
        "sigmas", sigmas, lambda x: 0 < x < math.inf, "a number above 0"
    )
    window = arguments.parse_static_integer("window", window, minimum=2, maximum=_LONGEST_WINDOW)
    return wrap(inner, Spikes(sigmas, window))


class SpikeState(NamedTuple):
    spikes: jax.Array
    applied: jax.Array
    norms_seen: _Seen  # How many of the recent ones are filled.
    losses_seen: _Seen
    recent_norms: _Recent  # The newest first.
    recent_losses: _Recent
    options: dict[str, Any]
    inner_state: Tree


def _fit_history(old: Leaves, new: Leaves, _: list[str]) -> tuple[Leaves, Leaves]:
    """Keeps the newest numbers that another `window` has room for."""
    fitted, size = {}, np.shape(new[("recent_norms",)])[-1]
    for kind in "norms", "losses":
        recent = jnp.asarray(old[(f"recent_{kind}",)])[..., :size]
        padding = [(0, 0)] * (recent.ndim - 1) + [(0, size - recent.shape[-1])]
        fitted[(f"recent_{kind}",)] = jnp.pad(recent, padding)
        fitted[(f"{kind}_seen",)] = jnp.minimum(old[(f"{kind}_seen",)], size)
    return old | fitted, new


slots.declare(
    SpikeState,
    "skip_spikes",
    Place.GUARD,
    discard="spikes",
    convert=_fit_history,
    skips="spikes",
    skips_non_finite=True,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Spikes(Guard):
    sigmas: Any
    window: int

    state_type = SpikeState

    def init(self, params: Tree) -> SpikeState:
        return SpikeState(
            spikes=counters.make_zero(),
            applied=jnp.array(False),
            norms_seen=counters.make_zero(),
            losses_seen=counters.make_zero(),
            recent_norms=jnp.zeros(self.window, jnp.float32),
            recent_losses=jnp.zeros(self.window, jnp.float32),
            options={},
            inner_state=None,
        )

    def judge(self, state: SpikeState, evidence: Evidence) -> tuple[Any, SpikeState]:
        """Records a spike like any other step, which lets a lasting shift through."""
        if state.recent_norms.shape != (self.window,):
            raise make_settings_error(f"with window={len(state.recent_norms)}, not {self.window}")
        norm = evidence.grad_norm()
        is_finite = finite.is_finite(norm)
        is_spike = ~is_finite | self._is_far(norm, state.recent_norms, state.norms_seen)
        norms, seen = _record(norm, state.recent_norms, state.norms_seen, is_finite)
        state = state._replace(recent_norms=norms, norms_seen=seen)
        if evidence.value is not None:
            loss = _average_loss(evidence.value, norm, evidence.model_axes)
            has_loss, history = finite.is_finite(loss), (state.recent_losses, state.losses_seen)
            is_spike |= has_loss & self._is_far(loss, *history)
            losses, seen = _record(loss, *history, is_finite & has_loss)
            state = state._replace(recent_losses=losses, losses_seen=seen)
        return ~is_spike, state._replace(spikes=counters.increment(state.spikes, is_spike))

    def _is_far(self, number: jax.Array, recent: jax.Array, seen: jax.Array) -> jax.Array:
        """Whether `number` is `sigmas` deviations above the recent mean, once that is known."""
        is_seen = jnp.arange(self.window, dtype=jnp.int32) < seen
        count = jnp.clip(seen, 1, self.window).astype(jnp.float32)
        # In this unit no square overflows, and no reciprocal flushes to zero.
        unit = jnp.clip(jnp.abs(recent).max(), 2.0**-100, 2.0**100)
        recent = recent / unit
        mean = jnp.where(is_seen, recent, 0).sum() / count
        spread = jnp.sqrt(jnp.where(is_seen, jnp.square(recent - mean), 0).sum() / count)
        limit = mean + self.sigmas * jnp.maximum(spread, _SMALLEST_SPREAD)
        fewest = max(min(_LATEST_START, self.window // 2) - 1, 2)  # A deviation takes two numbers.
        return (seen >= fewest) & (number > limit * unit)


def _average_loss(value: Any, norm: jax.Array, model_axes: axes.Axes) -> jax.Array:
    """Averages the loss over the devices that have one gradient, so that they decide alike."""
    loss = lax.stop_gradient(arguments.parse_scalar("value", value, jnp.float32))
    shared = tuple(
        sorted({*model_axes, *(axes.get_varying(loss) - axes.get_varying(norm))}, key=repr)
    )
    return axes.psum(loss, shared) / axes.get_size(shared) if shared else loss


def _record(
    number: jax.Array, recent: jax.Array, seen: jax.Array, when: Any
) -> tuple[jax.Array, jax.Array]:
    """Pushes `number` onto a history, if `when` holds.

    Returns that, and how much of it is filled.
    """
    pushed = jnp.concatenate([number[None], recent[:-1]])
    return jnp.where(when, pushed, recent), counters.increment(seen, when & (seen < len(recent)))
