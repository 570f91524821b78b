"""The bytes that each device needs for the params and the optimizer's state."""

import collections
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from ampgrad._api.transformation import stack_of
from ampgrad._base import dtypes, trees
from ampgrad._base.owners import owners
from ampgrad._base.tables import table
from ampgrad._base.trees import Leaves, Name, Tree
from ampgrad._sharding.layout import Layout, spec_of
from ampgrad._state import TRACKED, is_wrapper_state

_OPTIMIZER, _COUNTERS, _OUTER = "optimizer", "counters", "outer optimizer"
_SPIKES, _TRACKED = "spike history", "tracked numbers"
# By a wrapper's field, or key of its options. Whatever else it holds is small.
_PARTS = {
    "masters": "masters",
    "window": "window sums",
    "maxima": "window sums",
    "residual": "error feedback",
    "average": "average",
    "anchor": "anchor",
    "outer": _OUTER,
    "recent_norms": _SPIKES,
    "recent_losses": _SPIKES,
    "noise_sums": _TRACKED,
}
_SMALL = _SPIKES, _TRACKED, _COUNTERS  # Whole on every device, whatever their shapes.
_ORDER = [*dict.fromkeys(x for x in _PARTS.values() if x not in _SMALL), _OPTIMIZER, *_SMALL]
_STACKED = "stacked_"


@dataclasses.dataclass(frozen=True)
class MemoryReport:
    """What `memory_report` returns, in bytes on one device. Print it for a table.

    Attributes:
        params: The bytes of the params, frozen ones included.
        parts: The bytes of each part that the state has: `"masters"`, `"window sums"`, a codec's
            `"error feedback"`, the params' `"average"`, local SGD's `"anchor"` and
            `"outer optimizer"`, the inner `"optimizer"`, the `"spike history"` of `skip_spikes`,
            the `"tracked numbers"` of `track`, and the wrappers' `"counters"`.
    """

    params: int
    parts: dict[str, int]

    @property
    def total(self) -> int:
        """The bytes of the whole state, without the params."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        both = self.params + self.total
        sizes = {"params": self.params, **self.parts, "State": self.total, "Params and state": both}
        rows = [[name, _readable(x), f"{x / max(both, 1):.0%}"] for name, x in sizes.items()]
        return table(["Part", "Per device", "Share"], rows)


def memory_report(tx: optax.GradientTransformation, params: optax.Params) -> MemoryReport:
    """Tells how much memory the params and each part of `tx.init(params)` take on one device.

    It reads only shapes, dtypes and shardings, so it can size a model that does not fit this
    machine, on a `jax.sharding.AbstractMesh` of devices that it does not have. State that has the
    shape of its param is taken to be sharded like it, as `init` leaves it. Gradients, activations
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
        counters          35 B        0%
        State             16.00 GB    89%
        Params and state  18.00 GB    100%
    """
    window = stack_of(tx, "tx").window
    arrays = {
        n: _abstract(x) for n, x in trees.by_name(params).items() if dtypes.dtype_of(x) is not None
    }
    if not arrays:
        raise ValueError("params holds no arrays. Call memory_report(tx, params).")
    state = jax.eval_shape(lambda arrays: tx.init(trees.replaced(params, arrays)), arrays)

    owned = {name: arrays[param] for name, param in owners(state, arrays).items()}
    places = _places(state, ())
    parts: dict[str, int] = collections.Counter()
    for name, leaf in trees.by_name(state).items():
        place = places[name]
        part = _part(place.removeprefix(_STACKED))
        param = _outer_owner(name, arrays) if part == _OUTER else owned.get(name)
        param = None if part in _SMALL else param
        if place.startswith(_STACKED):
            shape = _row_shape(leaf, param, window and window.reduction.stack)
        else:
            shape = _shard_shape(leaf, param, is_piece=part == _OUTER)
        parts[part] += math.prod(shape) * leaf.dtype.itemsize
    own = (math.prod(_divided(x.shape, x)) * x.dtype.itemsize for x in arrays.values())
    return MemoryReport(sum(own), {part: parts[part] for part in _ORDER if part in parts})


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, sharding.spec)  # Offloading changes no size.
    dtype = leaf.dtype if dtypes.is_key(leaf) else jnp.result_type(leaf)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=sharding)


def _places(tree: Tree, prefix: Name) -> dict[Name, str]:
    """For each leaf, the field or option of a wrapper that holds it; empty for the optimizer's."""
    found = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_wrapper_state):
        if not is_wrapper_state(node):
            found[prefix + trees.leaf_name(path)] = ""
            continue
        state = prefix + trees.path_name(path)
        for name in trees.by_name(node._replace(inner_state=None)):
            found[state + name] = name[1] if name[0] == "options" else name[0]
        found |= _places(node.inner_state, (*state, "inner_state"))
    return found


def _part(place: str) -> str:
    if place.startswith(TRACKED):
        return _TRACKED
    return _PARTS.get(place, _COUNTERS) if place else _OPTIMIZER


def _outer_owner(name: Name, params: Leaves) -> Any:
    """The outer optimizer's state is flat, with each leaf's path joined by dots."""
    owners = [param for param in params if name[-1].endswith(".".join(("", *param))) or not param]
    return params[max(owners, key=len)] if owners else None


def _shard_shape(leaf: Any, param: Any, *, is_piece: bool) -> tuple[int, ...]:
    """Tracing shows the sharding over Explicit axes. That over Auto axes comes from the param."""
    is_like = param is not None and (
        leaf.ndim == param.ndim if is_piece else leaf.shape == param.shape
    )
    shapes = _divided(leaf.shape, leaf), _divided(leaf.shape, param if is_like else None)
    return min(shapes, key=math.prod)


def _row_shape(rows: Any, param: Any, stack: Layout | None) -> tuple[int, ...]:
    """Each replica holds one row of a stacked sum. A hidden wrapper's is counted as not sharded."""
    if stack is None or param is None or rows.shape[1:] != param.shape:
        return rows.shape[1:]
    return stack.sharding(*stack.spec_within_replica(param)).shard_shape(param.shape)


def _divided(shape: tuple[int, ...], like: Any) -> tuple[int, ...]:
    """`shape` on one device, if it is sharded as `like` is wherever that divides it."""
    if not isinstance(sharding := getattr(like, "sharding", None), NamedSharding):
        return shape

    def divided(size: int, entry: Any) -> int:
        axes = entry if isinstance(entry, tuple) else (entry,)
        shards = math.prod(sharding.mesh.shape.get(axis, 1) for axis in axes)
        return size if size % shards else size // shards

    return tuple(map(divided, shape, spec_of(like)))


def _readable(size: int) -> str:
    for unit, bytes_ in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= bytes_:
            return f"{size / bytes_:.2f} {unit}"
    return f"{size} B"
