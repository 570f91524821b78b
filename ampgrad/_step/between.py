"""The outermost local SGD of a stack, seen between two steps."""

import dataclasses
import itertools
from typing import Any

from ampgrad._base import dtypes, memory, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import classify
from ampgrad._parts import average, masters, window
from ampgrad._parts.sync import skeleton
from ampgrad._state import AverageState, LocalSGDState, MasterWeightsState, layer, with_layer
from ampgrad._step.stack import Stack
from ampgrad._step.trainable import trained_params

Now = tuple[Tree, Tree]  # The params and the optimizer's whole state.


class Between:
    def __init__(self, stack: Stack, frozen: set[Name], now: Now) -> None:
        self.stack, self.sync, self.now = stack, stack.syncs[0], now
        trained = trained_params(stack.trainable, now[0])
        leaves = classify(trained, trained, ())
        moving = {name: x for name, x in leaves.trained.items() if name not in frozen}
        self.leaves = leaves = dataclasses.replace(leaves, trained=moving)
        self._kept: Leaves = {}
        if stack.masters:
            held = layer(now[1], MasterWeightsState)._replace(inner_state=None)
            self._kept = masters.stored(stack.masters, memory.fetched(held), leaves)
        self.full = masters.join(leaves.params | dict.fromkeys(leaves.statistics), self._kept)
        self.state: LocalSGDState = layer(now[1], LocalSGDState)
        self.shared = skeleton.find_shared(
            self.sync, self.state, leaves, self.full, stack.model_axes
        )
        names = sorted({*leaves.trained, *itertools.chain(*self.shared.fragments)})
        self.local = {name: dtypes.widened(self.full[name]) for name in names}

    def stored(
        self, state: LocalSGDState, targets: Leaves, statistics: Leaves, is_healed: Any
    ) -> Now:
        """As if the last step had ended at `targets`, which are in full precision."""
        stack, (params, before) = self.stack, self.now
        replaced = masters.healed(targets, self.leaves.params, is_healed)
        values, kept = masters.store(targets, replaced, self._kept, writes_params=True)
        whole = with_layer(before, state)
        if stack.masters:
            held = layer(whole, MasterWeightsState)
            whole = with_layer(whole, held._replace(masters=trees.replaced(held.masters, kept)))
        if stack.average:
            held = average.amended(stack.average, layer(whole, AverageState), self.local, targets)
            whole = with_layer(whole, average.restarted(held, targets, is_healed))
        if stack.window:
            whole = window.forget_if_healed(stack.window, whole, before)
        return trees.typed_like((trees.replaced(params, values | statistics), whole), self.now)
