"""The settings of directly nested wrappers, side by side.

A stack has one place for each kind of part, so the order in which they were written is lost, and
they always run as window, masters, syncs, loss scale, optimizer. Their states nest in that order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, dtypes, trees
from ampgrad._base.trees import Tree
from ampgrad._leaves import hidden_statistics_error, statistics_in, without_statistics
from ampgrad._parts import loss_scale, masters, optimizer, window
from ampgrad._parts.loss_scale import LossScale
from ampgrad._parts.masters import Masters
from ampgrad._parts.sync import skeleton
from ampgrad._parts.sync.skeleton import Sync
from ampgrad._parts.window import Window
from ampgrad._sharding import placement, unreduced
from ampgrad._state import (
    WRAPPER_NAMES,
    AccumulateState,
    LocalSGDState,
    LossScaleState,
    MasterWeightsState,
    all_states,
    outermost_states,
)

Part = Window | Masters | Sync | LossScale

# (outer, inner): what would go wrong. Other orders give the right numbers.
_HARMFUL_ORDERS = {
    (LocalSGDState, AccumulateState): "the period would count micro-batches",
    (LocalSGDState, MasterWeightsState): "a sync would discard the masters' precision",
    (LossScaleState, AccumulateState): "an overflow would drop a micro-batch, not its window",
    (LossScaleState, LocalSGDState): "a replica that overflows would miss a sync and hang the rest",
}
_ONLY_ONCE = (MasterWeightsState, LossScaleState)


class Layers(NamedTuple):
    """The states inside the window, each still with its `inner_state`."""

    masters: Any
    syncs: list[LocalSGDState]
    scale: Any
    optimizer: Tree


class Stack(NamedTuple):
    optimizer: optax.GradientTransformationExtraArgs
    window: Window | None = None
    masters: Masters | None = None
    syncs: tuple[Sync, ...] = ()  # The outermost first.
    scale: LossScale | None = None

    @property
    def state_types(self) -> list[type]:
        """From the outermost to the innermost."""
        parts = [(self.window, AccumulateState), (self.masters, MasterWeightsState)]
        parts += [*((sync, LocalSGDState) for sync in self.syncs), (self.scale, LossScaleState)]
        return [kind for part, kind in parts if part]

    @property
    def reduced_over(self) -> axes.Axes:
        """The bound axes along which the optimizer's gradients, and so its skips, are equal."""
        return self.window.reduction.axis_names if self.window else ()

    @property
    def model_axes(self) -> axes.Axes:
        """The axes over which the model is split by hand."""
        return self.scale.model_axes if self.scale else ()

    @property
    def synced_and_model_axes(self) -> axes.Axes:
        synced = (axis for sync in self.syncs for axis in sync.axis_names)
        return tuple(dict.fromkeys([*synced, *self.model_axes]))

    @property
    def checks_result(self) -> bool:
        return self.scale is not None and self.scale.checks_result

    def layers(self, state: Tree) -> Layers:
        """Takes apart the state inside the window."""

        def peel(part: Part | None) -> Any:
            nonlocal state
            own, state = (state, state.inner_state) if part else (None, state)
            return own

        return Layers(peel(self.masters), list(map(peel, self.syncs)), peel(self.scale), state)


def add(stack: Stack, part: Part) -> Stack:
    """`stack`, wrapped in one more part."""
    if isinstance(part, Window):
        return stack._replace(window=window.merge(part, stack.window) if stack.window else part)
    if isinstance(part, Sync):
        return stack._replace(syncs=(part, *stack.syncs))
    if isinstance(part, Masters):
        if stack.masters:
            raise _duplicate_error(MasterWeightsState)
        return stack._replace(masters=part)
    if stack.scale:
        raise _duplicate_error(LossScaleState)
    return stack._replace(scale=part)


def init(stack: Stack, params: Tree) -> Tree:
    """Builds the state from the inside out."""
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "optax.lookahead takes the gradient of only its fast params, and updates both. Put "
            "the wrapper inside it, around the fast optimizer, with every=1 and no master weights."
        )
    params = jax.tree.map(_concrete, params)
    statistics = statistics_in(params)
    trained = without_statistics(params)
    full = jax.tree.map(dtypes.widened, trained) if stack.masters else trained

    state = optimizer.init(stack.optimizer, full)
    if statistics and outermost_states(state):
        raise hidden_statistics_error()
    if stack.scale:
        state = loss_scale.init(stack.scale, params, state)
    for sync in reversed(stack.syncs):
        state = skeleton.init(sync, full, state)
    if stack.masters:
        state = masters.init(stack.masters, trained, state)
    if stack.window:
        state = window.init(stack.window, trained, trees.selected(params, statistics), state)
    _refuse_hidden_harm(state)
    return placement.placed_with(params, state)


def _concrete(leaf: Any) -> Any:
    """Zeros stand in for abstract params. Masters then adopt the real ones as an outside edit."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return unreduced.plain(jnp.asarray(leaf)) if dtypes.is_inexact(leaf) else leaf


def _refuse_hidden_harm(state: Tree) -> None:
    """Constructors cannot see through a foreign transformation, but its state shows the order."""
    for outer in all_states(state):
        for inner in all_states(outer.inner_state):
            kinds = type(outer), type(inner)
            if kinds[0] is kinds[1] and kinds[0] in _ONLY_ONCE:
                raise _duplicate_error(kinds[0])
            if kinds in _HARMFUL_ORDERS:
                outer_name, inner_name = (WRAPPER_NAMES[kind] for kind in kinds)
                raise ValueError(
                    f"{inner_name} is hidden inside {outer_name} by another transformation, so "
                    f"{_HARMFUL_ORDERS[kinds]}. The right order, from the outside, is accumulate, "
                    "master_weights, local_sgd, loss scale. Nest them directly, and put "
                    "optax.chain and the like innermost."
                )


def _duplicate_error(kind: type) -> ValueError:
    return ValueError(
        f"`inner` already contains {WRAPPER_NAMES[kind]}, and only one may apply. Remove one; "
        "mixed_precision includes both master weights and a loss scale."
    )
