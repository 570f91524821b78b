"""Traces one call. Arguments stay as they are, so none has to be declared static."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._autocast.module_scopes import module_scopes
from ampgrad._base.arguments import is_traced
from ampgrad._base.models import Crossing, loaded_nnx, nnx_objects, watched


class Trace(NamedTuple):
    jaxpr: Any  # Its inputs are the `ShapeDtypeStruct`s among the arguments.
    finish: Callable[[Sequence[Any]], Any]  # From the jaxpr's outputs to the call's result.
    module_names: set[str]  # Only gathered if there are scopes to find.


def trace(
    fn: Callable[..., Any], args: Any, kwargs: Any, crossing: Crossing, scopes: Sequence[str] = ()
) -> Trace:
    """Call it, and `finish`, within `crossing.opened()`.

    `fn` works on copies of the NNX objects, and `finish` writes their changes back.
    """
    fn, args, kwargs = _unbound(fn, args, kwargs)
    given = args, list(kwargs.values())  # As a dict in a tree, the keywords would be sorted.
    inputs, input_tree = jax.tree.flatten(crossing.pack(given))
    outputs: list[Any] = []
    output_tree: Any = None
    changed: list[bool] = []
    module_names: set[str] = set()

    def call(*stand_ins: Any) -> list[Any]:
        nonlocal output_tree
        leaves = map(_off_numpy, _replaced(inputs, _is_abstract, stand_ins))
        args, values = crossing.unpack(input_tree.unflatten(leaves), inside=True)
        objects = nnx_objects((args, values))
        watchers = list(map(watched, objects))
        with module_scopes(objects, scopes) as known:
            result = fn(*args, **dict(zip(kwargs, values, strict=True)))
        module_names.update(known)
        changed.extend(has_changed() for has_changed in watchers)
        packed = crossing.pack((list(itertools.compress(objects, changed)), result))
        leaves, output_tree = jax.tree.flatten(packed)
        outputs.extend(None if is_traced(leaf) else leaf for leaf in leaves)
        return list(filter(is_traced, leaves))

    def finish(arrays: Sequence[Any]) -> Any:
        _require_writable(list(itertools.compress(nnx_objects(given), changed)))
        leaves = _replaced(outputs, lambda leaf: leaf is None, arrays)
        return crossing.unpack(output_tree.unflatten(leaves))[1]

    call.__name__ = call.__qualname__ = getattr(fn, "__name__", "fn")  # For JAX's error messages.
    return Trace(jax.make_jaxpr(call)(*filter(_is_abstract, inputs)), finish, module_names)


def _unbound(fn: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    """Makes an argument of any NNX object that `fn` is, or is bound to."""
    if isinstance(fn, functools.partial):
        return _unbound(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if not (nnx := loaded_nnx()):
        return fn, args, kwargs
    if isinstance(fn, nnx.Pytree):
        return operator.call, (fn, *args), kwargs
    if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Pytree):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _off_numpy(leaf: Any) -> Any:
    """NumPy would multiply two of its own arrays outside the trace."""
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    return jnp.asarray(leaf) if is_numeric else leaf


def _replaced(leaves: list[Any], chosen: Callable[[Any], bool], new: Sequence[Any]) -> list[Any]:
    remaining = iter(new)
    return [next(remaining) if chosen(leaf) else leaf for leaf in leaves]


def _require_writable(objects: list[Any]) -> None:
    """Raises Flax's error for an object of an outer trace. Merging would empty the object first."""
    nnx = loaded_nnx()
    for _, node in nnx.iter_graph(objects) if objects else ():
        if isinstance(node, nnx.Variable):
            node.set_raw_value(node.get_raw_value())
