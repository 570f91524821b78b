"""Turns models of any library into trees of arrays, and back.

Neither Flax nor Equinox is imported here: a program that holds their objects has done that.
"""

import contextlib
import dataclasses
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ampgrad._base import dtypes, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any
    cls: type  # Keeps 1, 1.0 and True apart in jit's cache.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Split:
    state: Any
    graphdef: Any = dataclasses.field(metadata={"static": True})


class Crossing:
    """Carries trees into a JAX transformation and out again, keeping changes to NNX objects.

    Within `open`, pack outside and unpack inside; then pack inside and unpack outside.
    """

    def __init__(self) -> None:
        self._tag: object | None = None

    def open(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context within which NNX carries changes back to the original objects."""
        if not (nnx := get_nnx()):
            return contextlib.nullcontext()
        self._tag = self._tag or object()
        return nnx.update_context(self._tag)

    def pack(self, tree: Tree) -> Tree:
        """Returns `tree` with only arrays and numbers as leaves.

        NNX keeps its shared references.
        """
        if nnx := get_nnx():
            with nnx.split_context(self._tag) as context:
                tree = jax.tree.map(
                    lambda node: (
                        _Split(*context.split(node)[::-1]) if is_nnx_object(node) else node
                    ),
                    tree,
                    is_leaf=_is_nnx,
                )
        return jax.tree.map(_wrap_statics, tree, is_leaf=_is_equinox_module)

    def unpack(self, tree: Tree, *, inside: bool = False) -> Tree:
        tree = _map_over(_Static, lambda node: node.value, tree)
        if not (nnx := get_nnx()):
            return tree
        with nnx.merge_context(self._tag, inside) as context:
            return _map_over(_Split, lambda node: context.merge(node.graphdef, node.state), tree)


def restore_flags(packed: Tree, before: Tree) -> Tree:
    """Undoes the packing of each Python boolean whose field held an array of flags `before`.

    Packing takes a boolean for a setting, but an optimizer may also assign one to its state.
    """
    fields = {
        name[-1]
        for name, leaf in trees.name_leaves(before).items()
        if name and name[-1].isidentifier() and dtypes.is_of(leaf, bool)
    }

    def as_array(path: jax.tree_util.KeyPath, node: Any) -> Any:
        is_flag = isinstance(node, _Static) and node.cls is bool
        is_state = is_flag and not fields.isdisjoint(trees.to_name(path)[-1:])
        return jnp.asarray(node.value) if is_state else node

    return jax.tree.map_with_path(as_array, packed, is_leaf=lambda node: isinstance(node, _Static))


def get_nnx() -> Any:
    """Returns the module `flax.nnx` if the program has imported it, and otherwise `None`."""
    return sys.modules.get("flax.nnx")


def allow_empty_variables(state: Tree) -> None:
    """Lets `nnx.eval_shape` pass a variable of the optimizer that holds no array.

    Under a mesh, Flax 0.12 asks for the shape of any variable that has no sharding. A param that
    needs no master leaves such a variable, and dropping it would change what checkpoints hold.
    `nnx.Optimizer` gives each variable its own class, and keeps no metadata called `sharding`, so
    only that class can answer. It is left alone until such a `state` is traced.
    """
    if not (nnx := get_nnx()) or hasattr(nnx.OptVariable, "sharding"):
        return
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    has_gaps = not all(map(jax.tree.leaves, nodes))

    def get_sharding(variable: Any) -> Any:
        value = variable.get_raw_value()
        return value.sharding if jax.tree.leaves(value) else jax.P()

    if has_gaps and any(map(is_traced, jax.tree.leaves(state))):
        nnx.OptVariable.sharding = property(get_sharding)


def list_nnx_objects(tree: Tree) -> list[Any]:
    return list(filter(is_nnx_object, jax.tree.leaves(tree, is_leaf=_is_nnx)))


def list_nnx_states(tree: Tree) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=_is_nnx)
    return [node for node in nodes if _is_nnx(node) and not is_nnx_object(node)]


def replace_nnx_objects(tree: Tree, objects: list[Any]) -> Tree:
    """Returns `tree` with `objects` in the places of those that `list_nnx_objects` finds."""
    remaining = iter(objects)
    return jax.tree.map(lambda x: next(remaining) if is_nnx_object(x) else x, tree, is_leaf=_is_nnx)


def watch_objects(objects: Any) -> Callable[[], bool]:
    """Returns a function that tells whether the NNX `objects` have changed since this call."""
    if not (nnx := get_nnx()):
        return lambda: False
    leaves, structure = jax.tree.flatten(nnx.split(objects))

    def has_changed() -> bool:
        new_leaves, new_structure = jax.tree.flatten(nnx.split(objects))
        return new_structure != structure or any(map(operator.is_not, new_leaves, leaves))

    return has_changed


def _is_nnx(node: Any) -> bool:
    """Whether `node` is an NNX object or an `nnx.State`.

    A state is a plain value, so the search for objects must stop there.
    """
    nnx = get_nnx()
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable | nnx.State)


def is_nnx_object(node: Any) -> bool:
    return _is_nnx(node) and not isinstance(node, get_nnx().State)


def is_equinox_state(node: Any) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.nn.State)


def _is_equinox_module(node: Any) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.Module)


def _wrap_statics(node: Any) -> Any:
    """Wraps what is no data in a `_Static`, so that a JAX transformation does not trace it."""
    if _is_equinox_module(node):  # Its numbers are settings, as under `eqx.filter_jit`.
        return jax.tree.map(lambda x: x if hasattr(x, "dtype") else _Static(x, type(x)), node)
    is_data = dtypes.get_dtype(node) is not None and not isinstance(node, bool)
    return node if is_data else _Static(node, type(node))


def _map_over(cls: type, fn: Callable[[Any], Any], tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: fn(node) if isinstance(node, cls) else node,
        tree,
        is_leaf=lambda node: isinstance(node, cls),
    )
