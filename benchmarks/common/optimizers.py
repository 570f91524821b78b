"""The inner optimizers, and the rates that they are tuned over."""

from typing import Any

import optax

RATES = tuple(round(0.001 * 2.0**power, 9) for power in range(-6, 7))
SGD_RATES = tuple(0.1 * 2.0**power for power in range(-6, 5))


def make_adamw(rate: Any, steps: int | None = None) -> optax.GradientTransformation:
    """Makes clipped AdamW. Its rate is constant, or given `steps`, warms up and decays."""
    return _clip(optax.adamw(rate if steps is None else make_cosine(rate, steps), b2=0.95))


def make_sgd(rate: Any) -> optax.GradientTransformation:
    """Makes clipped SGD with momentum. `rate` may be a schedule."""
    return _clip(optax.sgd(rate, momentum=0.9))


def _clip(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def make_cosine(rate: Any, steps: int) -> optax.Schedule:
    """Makes a warm-up to `rate`, and a cosine decay, over `steps` updates."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(steps // 16, 1), steps)
    return lambda step: rate * shape(step)
