"""The outermost local SGD of a stack, seen between two steps."""

import dataclasses

from ampgrad._base import dtypes, trees
from ampgrad._base.trees import Name, Tree
from ampgrad._leaves import classify
from ampgrad._state.nesting import get_layer, replace_layer
from ampgrad._step import commit
from ampgrad._step.commit import Move
from ampgrad._step.stack import Stack
from ampgrad._step.syncing import Syncer
from ampgrad._step.trainable import select_trained
from ampgrad._sync import heal
from ampgrad._sync.state import LocalSGDState

Now = tuple[Tree, Tree]  # The params and the optimizer's whole state.


class Between:
    def __init__(self, stack: Stack, frozen: set[Name], now: Now) -> None:
        self.stack, self.sync, self.now = stack, stack.syncs[0], now
        trained = select_trained(stack.trainable, now[0])
        leaves = classify(trained, trained, ())
        moving = {name: x for name, x in leaves.trained.items() if name not in frozen}
        self.leaves = leaves = dataclasses.replace(leaves, trained=moving)
        inside = now[1].inner_state if stack.window else now[1]
        self._start = commit.take_apart(stack, leaves, leaves.params, inside)
        self.state: LocalSGDState = get_layer(now[1], LocalSGDState)
        self.syncer = Syncer.bind(self.sync, self._start, leaves, self.state)
        self.shared = self.syncer.shared
        names = sorted({*leaves.trained, *self.shared.names})
        # This replica's own params, in full precision.
        self.local = {name: dtypes.widen(self.shared.params[name]) for name in names}

    def replace_state(self, state: LocalSGDState) -> Now:
        """Stores a state, with the params as they are."""
        return self.now[0], replace_layer(self.now[1], trees.cast_like(state, self.state))

    def commit(self, move: Move, state: LocalSGDState) -> Now:
        """Stores a state and a move, as if the last step had ended where that leads."""
        params, before = self.now
        values, whole = commit.commit(self._start, move, state, writes_params=True, amends=True)
        if self.stack.window:
            whole = heal.reset_outside(before._replace(inner_state=whole), before)
        return trees.cast_like(
            (trees.replace_leaves(params, values | move.statistics), whole), self.now
        )
