"""The weight of the batch that a state last took, which its saved fields do not show."""

from typing import Any

import jax

from ampgrad._base import trees
from ampgrad._base.notes import Notes
from ampgrad._base.trees import Name, Tree

_WEIGHTS = Notes()  # By a state's first array.
_WEIGHTED: set[frozenset[Name]] = set()  # The layouts of states that were ever given a weight.


def record(before: Tree, after: Tree, weight: Any, has_batch: bool) -> None:
    if has_batch and weight is not None:
        _WEIGHTED.add(_layout(after))
    known = (1 if weight is None else weight) if has_batch else _WEIGHTS.get(_first(before))
    _WEIGHTS.add(_first(after), known)


def recall(state: Tree) -> Any:
    """`None` if it may have been 0, and the call was in another compiled function."""
    weight = _WEIGHTS.get(_first(state))
    return 1 if weight is None and _layout(state) not in _WEIGHTED else weight


def _first(state: Tree) -> Any:
    return next(iter(jax.tree.leaves(state)), None)


def _layout(state: Tree) -> frozenset[Name]:
    return frozenset(trees.by_name(state))
