"""The settings of directly nested wrappers, side by side.

A stack has one place for each kind of part, so the order in which they were written is lost, and
they always run as window, masters, average, syncs, loss scale, spikes, optimizer. Their states nest
in that order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad._base import axes, dtypes, memory, trees
from ampgrad._base.trees import Tree
from ampgrad._leaves import hidden_statistics_error, statistics_in, without_statistics
from ampgrad._parts import average, loss_scale, masters, optimizer, spikes, tracking, window
from ampgrad._parts.average import Average
from ampgrad._parts.loss_scale import LossScale
from ampgrad._parts.masters import Masters
from ampgrad._parts.spikes import Spikes
from ampgrad._parts.sync import settings as sync_settings
from ampgrad._parts.sync.settings import Sync
from ampgrad._parts.window import Window
from ampgrad._sharding import placement, unreduced
from ampgrad._state import (
    WRAPPER_NAMES,
    AccumulateState,
    AverageState,
    LocalSGDState,
    LossScaleState,
    MasterWeightsState,
    SpikeState,
    all_states,
    outermost_states,
)
from ampgrad._step import sharded
from ampgrad._step.trainable import trained_params

Part = Window | Masters | Average | Sync | LossScale | Spikes

# The parts of which a stack has at most one, with their field in it and their state.
_SINGLE: dict[type, tuple[str, type]] = {
    Masters: ("masters", MasterWeightsState),
    Average: ("average", AverageState),
    LossScale: ("scale", LossScaleState),
    Spikes: ("spikes", SpikeState),
}

# (outer, inner): what would go wrong. Other orders give the right numbers.
_HARMFUL_ORDERS = {
    (LocalSGDState, AccumulateState): "the period would count micro-batches",
    (LocalSGDState, MasterWeightsState): "a sync would discard the masters' precision",
    (LossScaleState, AccumulateState): "an overflow would drop a micro-batch, not its window",
    (LossScaleState, LocalSGDState): "a replica that overflows would miss a sync and hang the rest",
    (SpikeState, AccumulateState): "a spike would drop a micro-batch, not its window",
    (SpikeState, LocalSGDState): "a replica with a spike would miss a sync and hang the rest",
    (SpikeState, LossScaleState): "an overflow would pass for a spike, and not lower the scale",
    (AverageState, AccumulateState): "the average would count micro-batches",
    (AverageState, MasterWeightsState): "the rounded params would be averaged, not the masters",
    (AverageState, LossScaleState): "the average would count skipped steps",
    (AverageState, SpikeState): "the average would count skipped steps",
    (LocalSGDState, AverageState): "the average would miss the syncs",
}
_ONLY_ONCE = [kind for _, kind in _SINGLE.values()]


class Layers(NamedTuple):
    """The states inside the window, each still with its `inner_state`."""

    masters: Any
    average: Any
    syncs: list[LocalSGDState]
    scale: Any
    spikes: Any
    optimizer: Tree

    def fetched(self) -> "Layers":
        """With what every step reads on the device. A sync fetches its own copies."""

        def own(state: Any) -> Any:
            return state and memory.fetched(state._replace(inner_state=None))

        optimizer = memory.fetched(self.optimizer)
        return self._replace(
            masters=own(self.masters), average=own(self.average), optimizer=optimizer
        )


class Stack(NamedTuple):
    optimizer: optax.GradientTransformationExtraArgs
    window: Window | None = None
    masters: Masters | None = None
    average: Average | None = None
    syncs: tuple[Sync, ...] = ()  # The outermost first.
    scale: LossScale | None = None
    spikes: Spikes | None = None

    @property
    def state_types(self) -> list[type]:
        """From the outermost to the innermost."""
        parts = [
            (self.window, AccumulateState),
            (self.masters, MasterWeightsState),
            (self.average, AverageState),
            *((sync, LocalSGDState) for sync in self.syncs),
            (self.scale, LossScaleState),
            (self.spikes, SpikeState),
        ]
        return [kind for part, kind in parts if part]

    @property
    def track(self) -> tuple[str, ...]:
        return self.window.track if self.window else ()

    @property
    def trainable(self) -> Any:
        return self.window.trainable if self.window else None

    @property
    def reduced_over(self) -> axes.Axes:
        """The bound axes along which the optimizer's gradients, and so its skips, are equal."""
        return self.window.reduction.axis_names if self.window else ()

    @property
    def model_axes(self) -> axes.Axes:
        """The axes over which the model is split by hand."""
        return self.scale.model_axes if self.scale else ()

    @property
    def norm_axes(self) -> axes.Axes:
        """The same, or those of a loss scale that this stack is hidden in."""
        return self.model_axes or axes.SKIP_TOGETHER.value or ()

    @property
    def synced_and_model_axes(self) -> axes.Axes:
        synced = (axis for sync in self.syncs for axis in sync.axis_names)
        return tuple(dict.fromkeys([*synced, *self.model_axes]))

    @property
    def within_replica(self) -> axes.Axes:
        """The axes that one replica of local SGD spans: those of its model and of its data."""
        return tuple(dict.fromkeys([*self.model_axes, *self.reduced_over]))

    @property
    def checks_result(self) -> bool:
        return self.scale is not None and self.scale.checks_result

    @property
    def reads_updates(self) -> bool:
        """Whether anything comes between the optimizer and the rounding of the masters."""
        return bool(self.syncs or self.average or self.checks_result or "update_norm" in self.track)

    def outermost_sync(self) -> Sync:
        if not self.syncs:
            raise ValueError(
                "tx has no local SGD outermost. Pass what local_sgd, diloco or the like returned, "
                "with any optax.chain inside it."
            )
        return self.syncs[0]

    def detached(self) -> "Stack":
        """With the outermost local SGD's syncs left to `ampgrad.elastic`."""
        return self._replace(syncs=(self.syncs[0].detached(), *self.syncs[1:]))

    def layers(self, state: Tree) -> Layers:
        """Takes apart the state inside the window."""

        def peel(part: Part | None) -> Any:
            nonlocal state
            own, state = (state, state.inner_state) if part else (None, state)
            return own

        outer = peel(self.masters), peel(self.average), list(map(peel, self.syncs))
        return Layers(*outer, peel(self.scale), peel(self.spikes), state)


def add(stack: Stack, part: Part) -> Stack:
    """`stack`, wrapped in one more part."""
    if isinstance(part, Window):
        return stack._replace(window=window.merge(part, stack.window) if stack.window else part)
    if isinstance(part, Sync):
        return stack._replace(syncs=(part, *stack.syncs))
    field, kind = _SINGLE[type(part)]
    if getattr(stack, field):
        raise _duplicate_error(kind)
    change: Any = {field: part}
    return stack._replace(**change)


def init(stack: Stack, params: Tree) -> Tree:
    """Builds the state from the inside out."""
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "optax.lookahead takes the gradient of only its fast params, and updates both. Put "
            "the wrapper inside it, around the fast optimizer, with every=1 and no master weights."
        )
    params = jax.tree.map(concrete, trained_params(stack.trainable, params))
    statistics = statistics_in(params)
    trained = without_statistics(params)
    full = jax.tree.map(dtypes.widened, trained) if stack.masters else trained

    state = optimizer.init(stack.optimizer, full)
    _refuse_hidden_harm(stack, state)
    if statistics and outermost_states(state):
        raise hidden_statistics_error()
    if stack.spikes:
        state = spikes.init(stack.spikes, state)
    if stack.scale:
        state = loss_scale.init(stack.scale, params, state)
    for sync in reversed(stack.syncs):
        state = sync_settings.init(sync, full, state)
    if stack.average:
        has_copies = stack.masters and stack.masters.storage == "float32"
        narrow = {name for name, x in trees.by_name(trained).items() if dtypes.is_narrow(x)}
        state = average.init(full, narrow if has_copies else (), state)
    if stack.masters:
        state = masters.init(stack.masters, trained, state)
    if stack.window:
        state = _init_window(stack.window, trained, trees.selected(params, statistics), state)
        if stack.window.shards_state:
            sharded.refuse_syncs(stack.reduced_over, stack.synced_and_model_axes)
            state = sharded.init(stack.reduced_over, state)
    return placement.placed_with(params, state)


def _init_window(part: Window, params: Tree, statistics: Tree, inner_state: Tree) -> Tree:
    riders = {}
    if "noise_scale" in part.track:
        if not (part.keeps_sums or part.reduction.has_replicas):
            raise ValueError(
                "track has 'noise_scale', which compares the gradients within a window, but with "
                "every=1 and no axis_name there is only one. Pass every=k, and make one call for "
                "each micro-batch in place of value_and_grad(..., microbatches=k)."
            )
        riders[tracking.NOISE_SUMS] = tracking.initial_noise_sums()
    state = window.init(part, params, statistics, riders, inner_state)
    return state._replace(options=state.options | tracking.initial_options(part.track))


def concrete(leaf: Any) -> Any:
    """Zeros stand in for abstract params. Masters then adopt the real ones as an outside edit."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return unreduced.plain(jnp.asarray(leaf)) if dtypes.is_inexact(leaf) else leaf


def _refuse_hidden_harm(stack: Stack, optimizer_state: Tree) -> None:
    """Constructors cannot see through a foreign transformation, but its state shows the order."""
    for outer in stack.state_types:
        for inner in all_states(optimizer_state):
            kinds = outer, type(inner)
            if kinds[0] is kinds[1] and kinds[0] in _ONLY_ONCE:
                raise _duplicate_error(kinds[0])
            if kinds in _HARMFUL_ORDERS:
                outer_name, inner_name = (WRAPPER_NAMES[kind] for kind in kinds)
                raise ValueError(
                    f"{inner_name} is hidden inside {outer_name} by another transformation, so "
                    f"{_HARMFUL_ORDERS[kinds]}. The right order, from the outside, is accumulate, "
                    "master_weights, average_params, local_sgd, loss scale, skip_spikes. Nest them "
                    "directly, and put optax.chain and the like innermost."
                )


def _duplicate_error(kind: type) -> ValueError:
    included = "; mixed_precision includes both master weights and a loss scale"
    return ValueError(
        f"`inner` already contains {WRAPPER_NAMES[kind]}, and only one may apply. Remove one"
        f"{included if kind in (MasterWeightsState, LossScaleState) else ''}."
    )
