"""Passes changes to NNX objects from one trip of a loop to the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import axes, models, trees
from ampgrad._base.trees import Leaves, Tree


class Objects:
    """The NNX objects in a tree. Make and use it within `crossing.open()`.

    A loop carries only the leaves that change, by name.
    """

    def __init__(self, crossing: models.Crossing, tree: Tree) -> None:
        self._crossing, self._packed = crossing, crossing.pack(models.list_nnx_objects(tree))
        self._leaves, self._structure = trees.name_leaves(self._packed), None

    def call(
        self,
        fn: Callable[[Tree], Any],
        tree: Tree,
        changed: Leaves,
        prepare: Callable[[Any], Any] = lambda leaf: leaf,
    ) -> tuple[Any, Leaves]:
        """Calls `fn` on `tree`, with copies of its objects that hold the `changed` leaves.

        `prepare` is applied to each leaf first. Returns the result, and all changes so far.
        """
        before = jax.tree.map(prepare, trees.replace_leaves(self._packed, changed))
        tree = jax.tree.map(prepare, tree, is_leaf=models.is_nnx_object)
        own = self._crossing.unpack(before, inside=True)
        result = fn(models.replace_nnx_objects(tree, own))
        after = self._crossing.pack(own)
        self._structure = jax.tree.structure(after)
        return result, changed | _find_changes(before, after)

    def write_back(self, changed: Leaves) -> None:
        """Writes the `changed` leaves into the user's own objects."""
        assert self._structure
        self._crossing.unpack(self._structure.unflatten((self._leaves | changed).values()))

    def settle(
        self,
        trip: Callable[..., Any],
        state: Tree,
        inputs: Any,
        varying: frozenset[Any] = frozenset(),
    ) -> tuple[Tree, Leaves, Any]:
        """Traces `trip` until the types of what a loop over it carries stop changing.

        `trip(state, changed, inputs)` returns a tuple that starts with the next state and changes.
        This returns the first state and changes, in the types with which they will leave the loop,
        and the types of a trip's results.
        """

        def widen_to(x: Any, like: Any) -> jax.Array:
            x = jnp.asarray(x)
            if x.dtype != like.dtype:  # A sum may start as the integer 0.
                with jax.numpy_dtype_promotion("standard"):
                    x = x.astype(jnp.result_type(x, like.dtype))
            return axes.vary(x, like.mat.varying | varying)

        carried: tuple[Tree, Leaves] = jax.tree.map(jnp.asarray, state), {}
        while True:
            types = trace_types(trip, *carried, inputs)
            changing = {name: self._leaves[name] for name in types[1]} | carried[1]
            wider = jax.tree.map(widen_to, (carried[0], changing), types[:2])
            new, old = ([*map(jax.typeof, jax.tree.leaves(x))] for x in (wider, carried))
            if new == old:
                return *carried, types
            carried = wider


def trace_types(fn: Callable[..., Any], *args: Any) -> Tree:
    """Returns the types of `fn(*args)`, with all that `jax.typeof` shows and not just shapes."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)


def _find_changes(before: Tree, after: Tree) -> Leaves:
    """Returns the leaves of `after` that are new objects, or raises if a name came or went."""
    old, new = trees.name_leaves(before), trees.name_leaves(after)
    if differing := sorted(old.keys() ^ new.keys()):
        raise ValueError(
            f"The function adds or removes the NNX variable {'/'.join(differing[0][2:])!r}, which "
            "a loop over parts of the batch cannot carry. Return it as an auxiliary output, after "
            "taking it out of the model with nnx.pop."
        )
    return {name: leaf for name, leaf in new.items() if leaf is not old[name]}
