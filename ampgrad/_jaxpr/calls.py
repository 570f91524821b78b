"""Traces one call. Arguments stay as they are, so none has to be declared static."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ampgrad._base.arguments import is_traced
from ampgrad._base.models import Crossing, get_nnx, list_nnx_objects, watch_objects


class Call(NamedTuple):
    """A traced call: its jaxpr, and the way back from that jaxpr's outputs to a result."""

    jaxpr: Any  # Its inputs are the leaves of the arguments that `is_input` chose.
    finish: Callable[[Sequence[Any]], Any]  # From the jaxpr's outputs to the call's result.


def trace_call(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    crossing: Crossing,
    is_input: Callable[[Any], bool],
    prepare: Callable[[Any], Any] = lambda leaf: leaf,
) -> Call:
    """Traces `fn(*args, **kwargs)`, with the leaves that `is_input` picks as the jaxpr's inputs.

    Call it, and then `finish`, within `crossing.open()`. `fn` works on copies of the NNX objects,
    and `finish` writes their changes back. Within the trace, `prepare` is applied to each leaf of
    the arguments.
    """
    given = args, list(kwargs.values())  # As a dict in a tree, the keywords would be sorted.
    inputs, input_tree = jax.tree.flatten(crossing.pack(given))
    outputs: list[Any] = []
    output_tree: Any = None
    changed: list[bool] = []

    def call(*stand_ins: Any) -> list[Any]:
        nonlocal output_tree
        leaves = _replace_chosen(inputs, is_input, stand_ins)
        args, values = crossing.unpack(input_tree.unflatten(map(prepare, leaves)), inside=True)
        objects = list_nnx_objects((args, values))
        watchers = list(map(watch_objects, objects))
        result = fn(*args, **dict(zip(kwargs, values, strict=True)))
        changed.extend(has_changed() for has_changed in watchers)
        packed = crossing.pack((list(itertools.compress(objects, changed)), result))
        leaves, output_tree = jax.tree.flatten(packed)
        outputs.extend(None if is_traced(leaf) else leaf for leaf in leaves)
        return list(filter(is_traced, leaves))

    def finish(arrays: Sequence[Any]) -> Any:
        _require_writable(list(itertools.compress(list_nnx_objects(given), changed)))
        leaves = _replace_chosen(outputs, lambda leaf: leaf is None, arrays)
        return crossing.unpack(output_tree.unflatten(leaves))[1]

    call.__name__ = call.__qualname__ = getattr(fn, "__name__", "fn")  # For JAX's error messages.
    return Call(jax.make_jaxpr(call)(*filter(is_input, inputs)), finish)


def _replace_chosen(
    leaves: list[Any], chosen: Callable[[Any], bool], new: Sequence[Any]
) -> list[Any]:
    """Returns `leaves`, with the items of `new` in place of the `chosen` ones, in order."""
    remaining = iter(new)
    return [next(remaining) if chosen(leaf) else leaf for leaf in leaves]


def _require_writable(objects: list[Any]) -> None:
    """Raises Flax's own error if one of the NNX `objects` belongs to an outer trace.

    Merging would raise it too, but only after it had emptied the object.
    """
    nnx = get_nnx()
    for _, node in nnx.iter_graph(objects) if objects else ():
        if isinstance(node, nnx.Variable):
            node.set_raw_value(node.get_raw_value())
