"""The wrapper that keeps a moving average of the params."""

import optax

from ampgrad._base import arguments
from ampgrad._base.arguments import Scalar, Schedule
from ampgrad._parts.average import Average
from ampgrad._step.transformation import wrap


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
        decay = arguments.parse_number("decay", decay, lambda x: 0 <= x <= 1, expected)
    return wrap(inner, Average(decay))
