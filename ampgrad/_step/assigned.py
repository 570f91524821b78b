"""Refuses FP8 statistics that Flax's own `TrainState` would assign after a skipped step.

It hides them from the optimizer, so only the calling frame shows them.
"""

import jax

from ampgrad._base import callers, finite, model_statistics
from ampgrad._base.arguments import is_traced
from ampgrad._leaves import statistics_in


def refuse_unchecked() -> None:
    proposed = statistics_in(callers.train_state_grads())
    if model_statistics.are_chosen(proposed):
        return
    if any(map(is_traced, jax.tree.leaves(proposed))) or not finite.throughout(proposed):
        raise ValueError(
            "Flax's TrainState assigns FP8 statistics even if the step is skipped, and "
            "these have not been checked for an overflow. Use ampgrad.TrainState, or take "
            "the gradients with ampgrad.value_and_grad in the same compiled function."
        )
