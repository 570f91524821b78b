"""The bytes that each device needs for the params and the optimizer's state."""

import collections
import dataclasses
import math
from typing import Any

import optax
from jax.sharding import NamedSharding

from ampgrad._api import contents
from ampgrad._base import trees
from ampgrad._base.tables import format_bytes, format_table
from ampgrad._base.trees import Leaves
from ampgrad._diagnostics import memory_notes
from ampgrad._forms import compact, shares
from ampgrad._sharding.layout import Layout, list_axes, read_spec
from ampgrad._state.slots import Like
from ampgrad._step.transformation import to_stack


@dataclasses.dataclass(frozen=True)
class MemoryReport:
    """What `memory_report` returns, in bytes on one device. Print it for a table.

    Attributes:
        params: The bytes of the params, frozen ones included.
        parts: The bytes of each part that the state has: `"masters"`, `"window sums"`, a codec's
            `"error feedback"`, the params' `"average"`, local SGD's `"anchor"` and
            `"outer optimizer"`, the inner `"optimizer"`, any history that a guard keeps,
            the `"tracked numbers"` of `track`, and the wrappers' `"counters"`.
        notes: What is printed below the table: the bits of each field of compact state, and what
            an optimizer that needs whole matrices sends between the devices.
    """

    params: int
    parts: dict[str, int]
    notes: tuple[str, ...] = ()

    @property
    def total(self) -> int:
        """The bytes of the whole state, without the params."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        both = self.params + self.total
        sizes = {"params": self.params, **self.parts, "State": self.total, "Params and state": both}
        rows = [[name, format_bytes(x), f"{x / max(both, 1):.0%}"] for name, x in sizes.items()]
        return "\n\n".join([format_table(["Part", "Per device", "Share"], rows), *self.notes])


def memory_report(tx: optax.GradientTransformation, params: optax.Params) -> MemoryReport:
    """Tells how much memory the params and each part of `tx.init(params)` take on one device.

    It reads only shapes, dtypes and shardings, so it can size a model that does not fit this
    machine, on a `jax.sharding.AbstractMesh` of devices that it does not have. State that has the
    shape of its param is taken to be sharded like it, as `init` leaves it. `shard_state` counts if
    the mesh of the params has its axis. Gradients, activations
    and the step's temporaries are not counted; `compile().memory_analysis()` tells those.

    Args:
        tx: Any Optax transformation.
        params: Arrays or `jax.ShapeDtypeStruct`s, with their shardings. With replicas, those of
            one replica, before `replicate`. For NNX, `nnx.state(model, nnx.Param)`.

    Returns:
        A `MemoryReport`, which prints as a table. Its `total` is the bytes of the state.

    Examples:
        >>> import ampgrad, jax, optax
        >>> mesh = jax.sharding.AbstractMesh((8,), ("model",))
        >>> sharding = jax.NamedSharding(mesh, jax.P("model"))
        >>> params = jax.ShapeDtypeStruct((80_000, 100_000), "bfloat16", sharding=sharding)
        >>> tx = ampgrad.mixed_precision(optax.adam(1e-3), every=4)
        >>> print(ampgrad.memory_report(tx, params))
        Part              Per device  Share
        params            2.00 GB     11%
        masters           4.00 GB     22%
        window sums       4.00 GB     22%
        optimizer         8.00 GB     44%
        counters          35 bytes    0%
        State             16.00 GB    89%
        Params and state  18.00 GB    100%
    """
    stack = to_stack(tx, "tx")
    window = stack.window
    arrays, state, entries = contents.describe(tx, params)
    leaves, count = trees.name_leaves(state), _count_shares(window, arrays)
    coded = {name for pair in compact.pair_codes(leaves).items() for name in pair}
    shared = {name for record in shares.find_records(leaves) for name in record.marks}
    parts: dict[str, int] = collections.Counter()
    for name, entry in entries.items():
        leaf, slot, owner = entry
        param = None if owner is None else arrays[owner]
        if entry.is_stacked:
            shape = _find_row_shape(leaf, param, window and window.reduction.stack)
        else:
            shape = _find_shard_shape(
                leaf, param, is_resized=slot.like is Like.PIECES or name in coded
            )
        is_split = name in shared and any(size % count == 0 for size in shape)
        parts[slot.label] += math.prod(shape) * leaf.dtype.itemsize // (count if is_split else 1)
    own = (math.prod(_divide_like(x.shape, x)) * x.dtype.itemsize for x in arrays.values())
    ordered = {x: parts[x] for x in contents.list_labels() if x in parts}
    notes = *memory_notes.list_bits(leaves), *memory_notes.explain_matrices(stack, params, arrays)
    return MemoryReport(sum(own), ordered, notes)


def _count_shares(window: Any, params: Leaves) -> int:
    """Returns into how many shares `shard_state` splits the state, if the params' mesh tells."""
    meshes = [x.sharding.mesh for x in params.values() if isinstance(x.sharding, NamedSharding)]
    if not (meshes and window and window.shards_state):
        return 1
    return math.prod(meshes[0].shape.get(axis, 1) for axis in window.reduction.axis_names)


def _find_shard_shape(leaf: Any, param: Any, *, is_resized: bool) -> tuple[int, ...]:
    """Returns the shape of `leaf` on one device.

    Tracing shows the sharding over Explicit axes. That over Auto axes comes from the param.
    """
    is_like = param is not None and (
        leaf.ndim == param.ndim if is_resized else leaf.shape == param.shape
    )
    shapes = _divide_like(leaf.shape, leaf), _divide_like(leaf.shape, param if is_like else None)
    return min(shapes, key=math.prod)


def _find_row_shape(rows: Any, param: Any, stack: Layout | None) -> tuple[int, ...]:
    """Returns the shape on one device of a stacked sum, of which each replica holds one row.

    A hidden wrapper's row is counted as not sharded.
    """
    if stack is None or param is None or rows.shape[1:] != param.shape:
        return rows.shape[1:]
    return stack.make_sharding(*stack.read_inner_spec(param)).shard_shape(param.shape)


def _divide_like(shape: tuple[int, ...], like: Any) -> tuple[int, ...]:
    """Returns `shape` on one device, if it is sharded as `like` is wherever that divides it."""
    if not isinstance(sharding := getattr(like, "sharding", None), NamedSharding):
        return shape

    def divide(size: int, entry: Any) -> int:
        shards = math.prod(sharding.mesh.shape.get(axis, 1) for axis in list_axes(entry))
        return size if size % shards else size // shards

    return tuple(map(divide, shape, read_spec(like)))
