"""What a forward pass computes beside the loss, and keeps only if its step counts."""

import collections
import contextlib
import re
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp

from ampgrad._base import axes, dtypes, finite
from ampgrad._base.models import get_nnx, list_nnx_objects, list_nnx_states
from ampgrad._base.notes import Notes
from ampgrad._base.trees import Tree

# Linen's collections and NNX's types of variable, in Flax and in Qwix.
COLLECTION = re.compile("(batch|quant)_?stats?", re.IGNORECASE)

_BEFORE = Notes()  # For an array of NNX statistics, what they were before the batch.
_ITSELF = object()  # A note that held its own array would keep it alive.


def keep_if(counts: Any, new: Tree, old: Tree) -> Tree:
    """Returns `new` if the batch `counts`, and otherwise `old`. Random streams always advance.

    Counters and flags go with the floats, since a moving average is debiased by its count.
    """

    def keep_leaf(new: Any, old: Any) -> Any:
        if new is old or dtypes.get_dtype(new) is None or _is_stream(new):
            return new
        # Statistics that are the same on all replicas must stay so.
        shared = tuple(sorted(axes.get_varying(counts) - axes.get_varying(new), key=repr))
        return jnp.where(axes.holds_everywhere(counts, shared), new, old)

    return jax.tree.map(keep_leaf, new, old)


def have_stayed_finite(new: Tree, old: Tree) -> jax.Array:
    """Whether every value that was finite in `old` still is in `new`."""
    return finite.is_all_finite(jax.tree.map(finite.clear_old_faults, old, new))


def is_nnx_statistic(path: Any, variable: Any) -> bool:
    """Whether an NNX variable holds statistics.

    It is an NNX filter that can be a default argument without Flax being imported.
    """
    return any(COLLECTION.fullmatch(cls.__name__) for cls in type(variable).__mro__)


class Watched:
    """NNX statistics, which a forward pass changes in place."""

    def __init__(self, variables: list[Any]) -> None:
        self.variables = variables

    @classmethod
    def from_objects(cls, trees: Iterable[Tree]) -> Self:
        """Finds the statistics of all NNX objects in `trees`."""
        objects = []
        for tree in trees:
            with contextlib.suppress(ValueError):  # JAX cannot flatten a dict of mixed keys.
                objects += list_nnx_objects(tree)
        nodes = get_nnx().iter_graph(objects) if objects else ()
        return cls([node for path, node in nodes if is_nnx_statistic(path, node)])

    def read(self) -> list[Tree]:
        return [variable.get_value() for variable in self.variables]

    def write(self, values: list[Tree], before: list[Tree]) -> None:
        """Assigns `values` to the variables, and notes that they were `before` until this batch."""
        for variable, value in zip(self.variables, values, strict=True):
            if value is not variable.get_value():
                variable.set_value(value)
        for now, was in zip(*map(jax.tree.leaves, (self.read(), before)), strict=True):
            _BEFORE.add(now, _ITSELF if was is now else was)


def split_statistics(given: Iterable[Tree], result: Tree) -> tuple[Watched, list[Tree]]:
    """Returns the statistics in the `nnx.State`s of `result`, and their values in those `given`."""
    old, new = _find_in_nnx_states(given), _find_in_nnx_states([result])

    def list_shapes(variables: list[Any]) -> Tree:
        return [jax.tree.map(jnp.shape, variable.get_value()) for variable in variables]

    paths = [x for x in new if len(old[x]) == 1 and list_shapes(old[x]) == list_shapes(new[x])]
    return Watched([new[x][0] for x in paths]), [old[x][0].get_value() for x in paths]


def _find_in_nnx_states(trees: Iterable[Tree]) -> dict[Any, list[Any]]:
    """Returns the variables of statistics in all `nnx.State`s of `trees`, by their paths."""
    found = collections.defaultdict(list)
    for tree in trees if (nnx := get_nnx()) else ():
        with contextlib.suppress(ValueError):  # JAX cannot flatten a dict of mixed keys.
            for state in list_nnx_states(tree):
                for path, node in nnx.to_flat_state(state):
                    if is_nnx_statistic(path, node):
                        found[path].append(node)
    return found


def recall_before_batch(values: Tree) -> Tree:
    """Returns the old values that `Watched.write` has noted for `values`, or else these."""
    return jax.tree.map(lambda x: x if (was := _BEFORE.get(x, _ITSELF)) is _ITSELF else was, values)


def are_noted(values: Tree) -> bool:
    """Whether `Watched.write` has noted an old value for each of `values`."""
    return all(_BEFORE.get(x) is not None for x in jax.tree.leaves(values))


def _is_stream(leaf: Any) -> bool:
    """Whether `leaf` is a key, a raw key, or NNX's count of the keys that it has drawn."""
    return dtypes.is_key(leaf) or dtypes.get_dtype(leaf) == jnp.uint32
