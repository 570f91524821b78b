"""The weight of the batch that a state last took, for a state whose fields do not show it."""

from typing import Any

import jax

from ampgrad._base.notes import Notes
from ampgrad._base.trees import Tree

_WEIGHTS = Notes()  # By a state's first array.


def record(before: Tree, after: Tree, weight: Any, has_batch: bool) -> None:
    known = (1 if weight is None else weight) if has_batch else _WEIGHTS.get(_get_first(before))
    _WEIGHTS.add(_get_first(after), known)


def recall(state: Tree) -> Any:
    """Returns the weight of the last batch, or `None` if another compiled function took it."""
    return _WEIGHTS.get(_get_first(state))


def _get_first(state: Tree) -> Any:
    return next(iter(jax.tree.leaves(state)), None)
