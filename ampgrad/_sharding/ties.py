"""Puts one array where another lies, on the Auto axes of a mesh, which no type shows.

The compiler spreads shardings through every elementwise operation, in both directions. A selection
between two arrays therefore ties them, and is removed once the shardings are chosen. A fence stops
the spreading, and is where an array moves.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from ampgrad._base import dtypes, memory, trees
from ampgrad._base.arguments import is_traced
from ampgrad._base.trees import Tree
from ampgrad._sharding.layout import find_hidden_axes

FENCE = Primitive("sharding_fence")


def is_hidden(x: Any) -> bool:
    """Whether `x` may be sharded in a way that only the compiler knows."""
    if not (is_traced(x) and x.ndim and x.size) or dtypes.is_key(x):
        return False
    return x.dtype != jax.dtypes.float0 and bool(find_hidden_axes(jax.typeof(x).sharding.mesh))


def fence(x: Any, *, lets_forward: bool = False) -> Any:
    """Returns `x`, which learns no sharding from its users, nor by default they from it."""
    return FENCE.bind(x, lets_forward=lets_forward) if is_hidden(x) else x


def tie(x: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `x`, for which the compiler then chooses the same sharding as for `like`."""
    # Behind a fence, the flag is unknown until the shardings are chosen.
    return jnp.where(FENCE.bind(jnp.array(False), lets_forward=False), like.real.astype(x.dtype), x)


def move_like(new: Tree, old: Tree) -> Tree:
    """Moves each leaf of `new` to where its namesake in `old` lies, on any kind of mesh."""
    if not any(map(_is_on_mesh, jax.tree.leaves(old))):
        return new
    homes = {name: x for name, x in trees.name_leaves(old).items() if _is_on_mesh(x)}
    moved = {
        name: _move(x, homes[name])
        for name, x in trees.name_leaves(new).items()
        if name in homes and x is not homes[name] and np.shape(x) == homes[name].shape
    }
    return trees.replace_leaves(new, moved)


def _is_on_mesh(x: Any) -> bool:
    mesh = jax.typeof(x).sharding.mesh if isinstance(x, jax.Array) and x.ndim else None
    return bool(mesh and (mesh.auto_axes or mesh.explicit_axes))


def _move(x: Any, like: jax.Array) -> jax.Array:
    if not (is_traced(like) or is_traced(x)):
        return x if memory.get_offload_kind(like) else jax.device_put(x, like.sharding)
    x = trees.shard_like(x, like)
    # A selection cannot read the host's memory.
    is_movable = is_hidden(x) and is_hidden(like) and not memory.get_offload_kind(x)
    return _move_hidden(x, memory.fetch_leaf(like)) if is_movable else x


@jax.jit  # So that leaves of one shape are traced once.
def _move_hidden(x: jax.Array, like: jax.Array) -> jax.Array:
    return tie(fence(x), like)


def _lower_fence(_: Any, x: Any, *, lets_forward: bool) -> list[Any]:
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return [x]
    directions = sdy.PropagationDirection
    return [sdy.propagation_barrier(x, directions.FORWARD if lets_forward else directions.NONE)]


FENCE.def_impl(lambda x, **_: x)
FENCE.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(FENCE, lambda cotangent, _, **__: [cotangent])
batching.defvectorized(FENCE)
mlir.register_lowering(FENCE, _lower_fence)
