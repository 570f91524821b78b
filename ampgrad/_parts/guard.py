"""What a guard is: a part that looks at each step before it is taken, and may have it skipped."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes
from ampgrad._base.trees import Leaves, Tree
from ampgrad._parts.checks import Check, Checks


class Evidence(NamedTuple):
    """What a guard sees of a step. Replicas that reduce their gradients all see the same."""

    grads: Leaves  # Unscaled, and in at least fp32.
    grad_norm: Callable[[], jax.Array]  # Over all shards. It is computed only if it is asked for.
    value: Any  # The loss, or `None`.
    check: Check  # Whether the step is finite. It passes all if nothing has asked for the check.
    model_axes: axes.Axes  # Those over which the model is split by hand.


class Guard(abc.ABC):
    """The settings of a guard. Its state is declared with `slots.declare`."""

    state_type: ClassVar[type]
    # The finite check, if this guard owns it. No other guard is shown a step that fails it.
    checks: Checks | None = None

    @abc.abstractmethod
    def init(self, params: Tree) -> Any:
        """Returns the first state, with `None` as its `inner_state`."""

    @abc.abstractmethod
    def judge(self, state: Any, evidence: Evidence) -> tuple[Any, Any]:
        """Returns whether the step may be taken, and the state with that step counted.

        The caller sets the state's `applied`. It discards the rest if the step had no weight, or a
        guard further out has skipped it.
        """

    def refuse_slips(self, state: Any, grads: Tree, params: Tree) -> None:  # noqa: B027
        """Raises an error if a call's own arguments show that the guard is misused."""


class Verdict(NamedTuple):
    applies: Any  # Whether the step is taken.
    states: list[Any]  # Of the guards, each without its `inner_state`.
    evidence: Evidence


def judge(
    guards: Sequence[Guard], states: Sequence[Any], evidence: Evidence, has_weight: Any
) -> Verdict:
    """Asks each guard in turn, from the outside in."""
    applies, judged = has_weight & evidence.check.is_sound, []
    for guard, old in zip(guards, states, strict=True):
        counts = has_weight if guard.checks else applies
        passes, new = guard.judge(old, evidence)
        applies &= passes
        new = new if counts is True else optax.tree.where(counts, new, old)
        judged.append(new._replace(applied=jnp.asarray(applies)))
    return Verdict(applies, judged, evidence)


def agree(verdict: Verdict, has_weight: Any, names: axes.Axes) -> Verdict:
    """Has the replicas along `names` all step, if some have weight and none of those would skip."""
    is_idle = jnp.logical_not(has_weight)
    all_pass, all_idle = axes.holds_everywhere(
        jnp.stack([verdict.applies | is_idle, is_idle]), names
    )
    applies = all_pass & ~all_idle
    return Verdict(applies, [x._replace(applied=applies) for x in verdict.states], verdict.evidence)
