"""Moves a stack of matrices between its shards and its owners, along one mesh axis at a time.

XLA cannot do that along several at once, as from FSDP with tensor parallelism, and would gather the
whole stack on every device.
"""

import functools
import itertools
import operator

import jax
from jax import lax

from ampgrad._sharding import layout, ties


def send(x: jax.Array, owned: jax.Array, axis: int) -> jax.Array:
    """Moves `x` to where `owned` lies, which may be split along the stack's `axis`."""
    return _travel(x, x, owned, axis, True)


def fetch(x: jax.Array, sharded: jax.Array, axis: int) -> jax.Array:
    """Moves `x`, which may be split along the stack's `axis`, back to where `sharded` lies."""
    return _travel(x, sharded, x, axis, False)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _travel(
    x: jax.Array, sharded: jax.Array, owned: jax.Array, axis: int, is_outward: bool
) -> jax.Array:
    mesh, goal = jax.typeof(x).sharding.mesh, owned if is_outward else sharded
    sizes = [n for name, n in mesh.shape.items() if n > 1 and name not in mesh.manual_axes]
    counts = [n for n in itertools.accumulate(sizes[:-1], operator.mul) if x.shape[axis] % n == 0]
    if not counts:
        return ties.move_like(x, goal)

    def move(x: jax.Array, sharded: jax.Array, owned: jax.Array) -> list[jax.Array]:
        stops = [sharded]
        for count in counts:
            both = _combine(stops[-1], _coarsen(owned, axis, count))
            # If the two split the stack over different mesh axes, `both` has lost that split.
            stops.append(_combine(stops[-1], both))
        for stop in [*stops[1:], owned] if is_outward else stops[::-1]:
            x = ties.move_like(x, stop)
        return [x]

    return layout.hide_explicit_axes(move, mesh, [goal])(x, sharded, owned)[0]


def _combine(sharded: jax.Array, coarse: jax.Array) -> jax.Array:
    """Returns an array that is sharded as both are.

    Where both claim one mesh axis, the compiler prefers the side with more shards, and then the
    stack. So mesh axes that share a side of a matrix leave it together. It follows a broadcast
    last, so that both claims arrive at once.
    """
    claims = (ties.fence(lax.broadcast(x, (2,)), lets_forward=True) for x in (sharded, coarse))
    return ties.fence(ties.tie(*claims), lets_forward=True)[0]


def _coarsen(x: jax.Array, axis: int, count: int) -> jax.Array:
    """Returns an array that is split only along `axis`, as `x` is, into at most `count` shards."""
    runs = ties.fence(x, lets_forward=True).reshape(
        *x.shape[:axis], count, -1, *x.shape[axis + 1 :]
    )
    spec = jax.P(*(jax.P.UNCONSTRAINED if i == axis else None for i in range(runs.ndim)))
    sharding = jax.NamedSharding(jax.typeof(x).sharding.mesh, spec)
    return lax.with_sharding_constraint(runs, sharding).reshape(x.shape)
