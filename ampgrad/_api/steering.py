"""Wrappers that guard a long run against spikes, and keep an average of its params."""

import math

import optax

from ampgrad._api.transformation import wrap
from ampgrad._base import arguments
from ampgrad._base.arguments import Scalar, Schedule
from ampgrad._parts.average import Average
from ampgrad._parts.spikes import Spikes

_LONGEST_WINDOW = 2**20  # Every step reads and writes the whole history.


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
    sigmas = arguments.number("sigmas", sigmas, lambda x: 0 < x < math.inf, "a number above 0")
    window = arguments.static_integer("window", window, minimum=2, maximum=_LONGEST_WINDOW)
    return wrap(inner, Spikes(sigmas, window))


def average_params(
    inner: optax.GradientTransformation, decay: Scalar | Schedule
) -> optax.GradientTransformationExtraArgs:
    """Keeps a moving average of the params in fp32, which `averaged_params` returns.

    The average starts at the params that the first step sees, so you may load weights after
    `init`. It moves once after each applied step or sync: never in mid-window, and never on a
    skipped step. With master weights it averages the masters. Training is not affected.

    If you edit the params after a step, as with a pruning mask, the edited values are averaged. For
    that it keeps a second fp32 copy of each param that has no fp32 master.

    Args:
        inner: Any Optax transformation.
        decay: The share of the old average that each step keeps, from 0 to 1. A schedule receives
            the number of steps that have been averaged.

    Returns:
        The wrapped transformation. Its `update` needs `params`.

    References:
        Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.

    Examples:
        >>> import ampgrad, optax
        >>> tx = ampgrad.average_params(optax.sgd(1.0), decay=0.75)
        >>> param, opt_state = ampgrad.apply_gradients(tx, 4.0, tx.init(8.0), 8.0)
        >>> print(param, ampgrad.averaged_params(opt_state))
        4.0 7.0
    """
    if not callable(decay):
        expected = "a number from 0 to 1, such as 0.999, or a schedule"
        decay = arguments.number("decay", decay, lambda x: 0 <= x <= 1, expected)
    return wrap(inner, Average(decay))
