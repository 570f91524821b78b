"""The settings of directly nested wrappers, side by side.

A stack has one place for each kind of part, so the order in which they were written is lost. They
always run, and their states nest, in the order of `Place`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ampgrad import _fp8
from ampgrad._base import axes, dtypes, trees
from ampgrad._base.trees import Tree
from ampgrad._forms import shares
from ampgrad._parts import average, masters, optimizer
from ampgrad._parts.average import Average
from ampgrad._parts.checks import Checks
from ampgrad._parts.guard import Guard
from ampgrad._parts.masters import Masters
from ampgrad._parts.window import state as window
from ampgrad._parts.window.state import Window
from ampgrad._sharding import placement, unreduced
from ampgrad._state.nesting import find_outermost_states, nest, unnest
from ampgrad._state.slots import KINDS, Kind
from ampgrad._step import hidden
from ampgrad._step.trainable import select_trained
from ampgrad._sync import initial
from ampgrad._sync.settings import Sync
from ampgrad._sync.state import LocalSGDState

Part = Window | Masters | Average | Sync | Guard


class Layers(NamedTuple):
    """The states inside the window, each without its `inner_state`."""

    masters: Any
    average: Any
    syncs: list[LocalSGDState]
    guards: list[Any]
    optimizer: Tree


class Stack(NamedTuple):
    optimizer: optax.GradientTransformationExtraArgs
    window: Window | None = None
    masters: Masters | None = None
    average: Average | None = None
    syncs: tuple[Sync, ...] = ()  # The outermost first.
    guards: tuple[Guard, ...] = ()  # Likewise.

    @property
    def kinds(self) -> list[Kind]:
        """Those of its parts, from the outermost to the innermost."""
        parts = self.window, self.masters, self.average, *self.syncs, *self.guards
        return [KINDS[part.state_type] for part in parts if part]

    @property
    def track(self) -> tuple[str, ...]:
        return self.window.track if self.window else ()

    @property
    def trainable(self) -> Any:
        return self.window.trainable if self.window else None

    @property
    def checks(self) -> Checks | None:
        """The finite check, if a guard asks for it."""
        return next((guard.checks for guard in self.guards if guard.checks), None)

    @property
    def checks_result(self) -> bool:
        return self.checks is not None and self.checks.covers_result

    @property
    def reduced_over(self) -> axes.Axes:
        """The bound axes along which the optimizer's gradients, and so its skips, are equal."""
        return self.window.reduction.axis_names if self.window else ()

    @property
    def model_axes(self) -> axes.Axes:
        """The axes over which the model is split by hand."""
        return self.checks.model_axes if self.checks else ()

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
    def reads_updates(self) -> bool:
        """Whether anything comes between the optimizer and the rounding of the masters."""
        return bool(self.syncs or self.average or self.checks_result or "update_norm" in self.track)

    def get_outermost_sync(self) -> Sync:
        if not self.syncs:
            raise ValueError(
                "tx has no local SGD outermost. Pass what local_sgd, diloco or the like returned, "
                "with any optax.chain inside it."
            )
        return self.syncs[0]

    def detach(self) -> "Stack":
        """Leaves the outermost local SGD's syncs to `ampgrad.elastic`."""
        return self._replace(syncs=(self.syncs[0].detach(), *self.syncs[1:]))

    def unnest(self, state: Tree) -> Layers:
        """Takes apart the state inside the window."""
        states, optimizer = unnest(state, len(self.kinds) - bool(self.window))
        mastered, averaged = (states.pop(0) if x else None for x in (self.masters, self.average))
        syncs = len(self.syncs)
        return Layers(mastered, averaged, states[:syncs], states[syncs:], optimizer)


def add(stack: Stack, part: Part) -> Stack:
    """Wraps `stack` in one more part."""
    if isinstance(part, Window):
        return stack._replace(window=window.merge(part, stack.window) if stack.window else part)
    if isinstance(part, Sync):
        return stack._replace(syncs=(part, *stack.syncs))
    if (kind := KINDS[part.state_type]) in stack.kinds:
        raise hidden.make_duplicate_error(kind)
    if isinstance(part, Masters):
        return stack._replace(masters=part)
    if isinstance(part, Average):
        return stack._replace(average=part)
    guards = sorted((part, *stack.guards), key=lambda guard: KINDS[guard.state_type].order)
    return stack._replace(guards=tuple(guards))


def init(stack: Stack, params: Tree) -> Tree:
    """Builds the state from the inside out."""
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "optax.lookahead takes the gradient of only its fast params, and updates both. Put "
            "the wrapper inside it, around the fast optimizer, with every=1 and no master weights."
        )
    params = jax.tree.map(make_concrete, select_trained(stack.trainable, params))
    statistics, trained = _fp8.find_statistics(params), _fp8.drop_statistics(params)
    full = jax.tree.map(dtypes.widen, trained) if stack.masters else trained

    state = optimizer.init(stack.optimizer, full)
    hidden.refuse_harmful_order(stack.kinds, state)
    if statistics and find_outermost_states(state):
        raise _fp8.make_hidden_error()
    state = nest([guard.init(params) for guard in stack.guards], state)
    for sync in reversed(stack.syncs):
        state = initial.init(sync, full, state)
    if stack.average:
        has_copies = stack.masters and stack.masters.storage == "float32"
        narrow = {name for name, x in trees.name_leaves(trained).items() if dtypes.is_narrow(x)}
        state = average.init(full, narrow if has_copies else (), state)
    if stack.masters:
        state = masters.init(stack.masters, trained, state)
    if stack.window:
        state = window.init(stack.window, trained, trees.arrange_like(params, statistics), state)
        if stack.window.shards_state:
            state = shares.begin(stack.reduced_over, stack.synced_and_model_axes, state)
    return placement.place_state(params, state)


def make_concrete(leaf: Any) -> Any:
    """Puts zeros in place of an abstract param. Masters take the real one for an outside edit."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return unreduced.make_plain(jnp.asarray(leaf)) if dtypes.is_inexact(leaf) else leaf
