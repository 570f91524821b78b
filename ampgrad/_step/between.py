"""The outermost local SGD of a stack, seen between two steps."""

import dataclasses
import itertools
from typing import Any

from ampgrad._base import dtypes, trees
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._leaves import classify
from ampgrad._parts import masters, window
from ampgrad._parts.sync import skeleton
from ampgrad._state import LocalSGDState, layer
from ampgrad._step.commit import Moved, commit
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
        self._old = stack.layers(now[1].inner_state if stack.window else now[1]).fetched()
        self._params = leaves.params | dict.fromkeys(leaves.statistics)
        self._kept = (
            masters.stored(stack.masters, self._old.masters, leaves) if stack.masters else {}
        )
        self.full = masters.join(self._params, self._kept)
        self.state: LocalSGDState = layer(now[1], LocalSGDState)
        self.shared = skeleton.find_shared(
            self.sync, self.state, leaves, self.full, stack.model_axes
        )
        names = sorted({*leaves.trained, *itertools.chain(*self.shared.fragments)})
        self.local = {name: dtypes.widened(self.full[name]) for name in names}

    def stored(
        self,
        state: LocalSGDState,
        targets: Leaves,
        statistics: Leaves,
        has_moved: Any,
        is_healed: Any,
    ) -> Now:
        """As if the last step had ended at `targets`, which are in full precision."""
        stack, (params, before) = self.stack, self.now
        moved = Moved(targets, {}, {}, statistics, has_moved, is_healed)
        values, whole = commit(
            stack,
            self._old,
            self._params,
            self._kept,
            moved,
            state,
            writes_params=True,
            amends=True,
        )
        if stack.window:
            whole = window.forget_if_healed(
                stack.window, before._replace(inner_state=whole), before
            )
        return trees.typed_like((trees.replaced(params, values | statistics), whole), self.now)
