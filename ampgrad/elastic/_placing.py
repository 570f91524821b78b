"""Runs a program on a replica's state, however that lies on its devices.

A state from `ampgrad.replicate` has a row for each local device. The program then sees one row,
with `ROWS` bound. Explicit mesh axes become Auto ones, so that the compiler places what was sent.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from ampgrad._base import axes
from ampgrad._base.trees import Tree
from ampgrad._state.nesting import get_layer
from ampgrad._step.between import Now
from ampgrad._sync.state import LocalSGDState

ROWS = ("ampgrad_rows",)


def has_rows(opt_state: Tree) -> bool:
    return bool(np.shape(get_layer(opt_state, LocalSGDState).steps))


class Program:
    """A compiled `fn(now, rows, *args)`, which returns the new `now` and what all rows agree on."""

    def __init__(self, fn: Callable[..., tuple[Now, Any]], names: axes.Axes = ROWS) -> None:
        def find_changes(rows: axes.Axes, now: Now, args: Any) -> tuple[dict[int, jax.Array], Any]:
            """Runs `fn`, and returns only the changed leaves. Any other would be copied."""
            after, results = fn(now, rows, *args)
            pairs = enumerate(zip(jax.tree.leaves(now), jax.tree.leaves(after), strict=True))
            return {index: new for index, (old, new) in pairs if new is not old}, results

        def run(now: Now, args: Any) -> tuple[dict[int, jax.Array], Any]:
            if not has_rows(now[1]):
                return find_changes((), now, args)
            each = jax.vmap(lambda row: find_changes(names, row, args), axis_name=names[0])
            changed, results = each(now)
            return changed, jax.tree.map(lambda x: x[0], results)

        self._compiled = jax.jit(run)

    def __call__(self, now: Now, *args: Any) -> tuple[Now, Any]:
        leaves, structure = jax.tree.flatten(now)
        with use_mesh_of(now):
            changed, results = self._compiled(jax.tree.map(_move_to_auto_axes, now), args)
        for index, new in changed.items():
            leaves[index] = place_like(new, leaves[index])
        return structure.unflatten(leaves), results


def use_mesh_of(now: Now) -> contextlib.AbstractContextManager[Any]:
    """Sets the state's own mesh, over one that the user has set and whose axes may be Explicit."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(now))
    mesh = next((x.mesh for x in shardings if isinstance(x, NamedSharding)), None)
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(_to_auto(mesh))


def place_like(new: Any, old: Any) -> jax.Array:
    """Places `new` as `old` is placed, so that the user's step is not compiled again."""
    if getattr(old, "committed", False):
        return jax.device_put(new, old.sharding)
    return jax.device_put(np.asarray(new) if getattr(new, "committed", False) else new)


def fetch_first_row(now: Now, tree: Tree) -> Tree:
    """Copies `tree` to the host, and only its first row if the state has rows."""
    if not has_rows(now[1]):
        return jax.device_get(tree)
    with use_mesh_of(now):
        return jax.tree.map(lambda x: np.asarray(_move_to_auto_axes(x)[0]), tree)


def _to_auto(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _move_to_auto_axes(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes):
        return leaf
    return jax.device_put(leaf, sharding.update(mesh=_to_auto(sharding.mesh)))
