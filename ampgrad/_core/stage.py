"""How one wrapper calls the next."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp

from ampgrad._core import dtypes, trees
from ampgrad._core.axes import Axes
from ampgrad._core.fp8 import Statistics
from ampgrad._core.trees import Leaves, Tree


class Call(NamedTuple):
    """What one call of `update` hands inward, besides the state."""

    grads: Tree  # At least fp32. Leaves that are not trained are absent.
    params: Tree
    extra_args: dict[str, Any]
    # False when the optimizer must not run. It may differ between replicas, so it is passed to the
    # innermost stage and gates no collective on the way.
    active: Any = True
    reduced_over: Axes = ()  # The gradients, and so `active`, are equal along these axes.
    has_gradient: Tree = None  # Per leaf, False to hold it still; None if all have one.
    statistics: Statistics | None = None
    # Computes `params` anew. A gate that captured them would keep a whole fp32 copy in memory.
    recompute_params: Callable[[], Tree] | None = None

    @property
    def proposed_statistics(self) -> Leaves:
        return self.statistics.proposed if self.statistics else {}

    def params_in_gate(self) -> Tree:
        return self.recompute_params() if self.recompute_params else self.params


class Proposal(NamedTuple):
    """A stage's answer, shaped like the gradients.

    A sync proposes new params rather than updates: `p + (mean - p)` is not always `mean`, and
    masters must end a sync identical.
    """

    values: Tree
    is_target: Tree = None  # Per leaf, whether `values` holds the new param; None if none does.
    statistics: Leaves | None = None  # The FP8 statistics to keep.

    def updates(self, params: Tree) -> Tree:
        if self.is_target is None:
            return self.values
        return trees.map_present(
            lambda value, is_target, param: jnp.where(
                is_target, dtypes.step_to(value, param), value
            ),
            self.values,
            self.is_target,
            params,
        )

    def targets(self, params: Tree) -> Tree:
        moved = trees.map_present(lambda u, param: dtypes.widened(param) + u, self.values, params)
        if self.is_target is None:
            return moved
        return trees.map_present(
            lambda value, is_target, moved: jnp.where(is_target, value, moved),
            self.values,
            self.is_target,
            moved,
        )


class Stage(Protocol):
    def initial_state(self, params: Tree) -> Tree: ...

    def step(self, call: Call, state: Any) -> tuple[Proposal, Any]: ...
