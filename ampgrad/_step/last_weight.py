"""The weight of the batch that a state last took, for a state whose fields do not show it."""

from typing import Any

import jax

from ampgrad._base.notes import Notes
from ampgrad._base.trees import Tree

_WEIGHTS = Notes()  # By a state's first array.


def record(before: Tree, after: Tree, weight: Any, has_batch: bool) -> None:
    known = (1 if weight is None else weight) if has_batch else _WEIGHTS.get(_first(before))
    _WEIGHTS.add(_first(after), known)


def recall(state: Tree) -> Any:
    """`None` if the call was in another compiled function."""
    return _WEIGHTS.get(_first(state))


def _first(state: Tree) -> Any:
    return next(iter(jax.tree.leaves(state)), None)
