"""What an owner does with the matrices that it has been dealt."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampgrad._base import axes, tiling
from ampgrad._jaxpr.ops import Value
from ampgrad._matrices.dealing import count_at_once
from ampgrad._matrices.jobs import Job

Arrays = list[Any]


def step_in_loop(
    jobs: Sequence[Job], traced: frozenset[Hashable], shared: list[Arrays], stacks: list[Arrays]
) -> list[Arrays]:
    """Steps an owner's matrices a few at a time. A result takes the place of an input like it.

    The jobs were `traced` with values that vary over these mesh axes, and not yet over the owners'.
    """
    leaves, structure = jax.tree.flatten(stacks)
    varying, count = frozenset().union(*map(axes.get_varying, leaves)) - traced, len(leaves[0])
    most = min(count_at_once(job) if job.can_be_mapped else 1 for job in jobs)
    size = tiling.find_divisor(count, most)

    def step(entries: Arrays) -> Arrays:
        hands = zip(jobs, shared, structure.unflatten(entries), strict=True)
        return [x for hand in hands for x in _step_one(*hand, varying)]

    buffers, homes, free = [*leaves], [], [*range(len(leaves))]
    for output in (x for job in jobs for x in job.nest.program.outputs):
        zeros = _make_zeros((count, *output.shape), output, varying)
        alike = [i for i in free if jax.typeof(leaves[i]) == jax.typeof(zeros)]
        homes.append(free.pop(free.index(alike[0])) if alike else len(buffers))
        buffers += [] if alike else [zeros]

    def step_some(buffers: Arrays, start: jax.Array) -> tuple[Arrays, None]:
        some = [lax.dynamic_slice_in_dim(x, start, size) for x in buffers[: len(leaves)]]
        results = jax.vmap(step)(some) if size > 1 else step([x[0] for x in some])
        for home, result in zip(homes, results, strict=True):
            buffers[home] = lax.dynamic_update_index_in_dim(buffers[home], result, start, 0)
        return buffers, None

    buffers, _ = lax.scan(step_some, buffers, jnp.arange(0, count, size))
    results = (buffers[home] for home in homes)
    return [[next(results) for _ in job.nest.program.outputs] for job in jobs]


def _step_one(job: Job, shared: Arrays, entries: Arrays, varying: frozenset[Hashable]) -> Arrays:
    *own, is_real = entries
    arrays = [y if x is None else x for x, y in zip(own, shared, strict=True)]
    if is_real is None:
        return job.run(arrays, varying)
    zeros = [_make_zeros(x.shape, x, varying) for x in job.nest.program.outputs]
    return lax.cond(is_real, lambda: job.run(arrays, varying), lambda: zeros)


def _make_zeros(shape: tuple[int, ...], like: Value, varying: frozenset[Hashable]) -> jax.Array:
    return axes.vary(jnp.zeros(shape, like.dtype), varying | like.aval.mat.varying)
