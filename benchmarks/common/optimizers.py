"""The inner optimizers, and the rates that they are tuned over."""

from typing import Any

import optax

RATES = tuple(round(0.001 * 2.0**power, 9) for power in range(-6, 7))
SGD_RATES = tuple(0.1 * 2.0**power for power in range(-6, 5))


def adamw(rate: Any, steps: int | None = None) -> optax.GradientTransformation:
    """Clipped. Given `steps`, the rate warms up and decays; otherwise it is constant."""
    return _clipped(optax.adamw(rate if steps is None else cosine(rate, steps), b2=0.95))


def sgd(rate: Any) -> optax.GradientTransformation:
    """Clipped, with momentum. `rate` may be a schedule."""
    return _clipped(optax.sgd(rate, momentum=0.9))


def _clipped(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def cosine(rate: Any, steps: int) -> optax.Schedule:
    """A warm-up to `rate`, and a cosine decay, over `steps` updates."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(steps // 16, 1), steps)
    return lambda step: rate * shape(step)
