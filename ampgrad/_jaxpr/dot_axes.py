"""The axes of a `dot_general`'s operands, and how to lay a factor along them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Axes(NamedTuple):
    """An operand's axes."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]


def sort_axes(ndim: int, side: int, params: dict[str, Any]) -> Axes:
    contracted, batch = (tuple(map(int, x[side])) for x in params["dimension_numbers"])
    return Axes(batch, tuple(x for x in range(ndim) if x not in contracted + batch), contracted)


def measure_axes(shape: Sequence[int], side: int, params: dict[str, Any]) -> tuple[int, int, int]:
    """Returns an operand's lengths along its batch, its free and its contracted axes."""
    axes = sort_axes(len(shape), side, params)
    batch, free, contracted = (math.prod(shape[axis] for axis in own) for own in axes)
    return batch, free, contracted


def align(factor: Any, x: Any, side: int, params: dict[str, Any]) -> Any:
    """Turns a factor along the other operand's contraction into one for `x`."""
    own, other = sort_axes(x.ndim, side, params), sort_axes(factor.ndim, 1 - side, params)
    return place(factor, other.batch + other.contracted, own.batch + own.contracted, x)


def place(scale: Any, axes: Sequence[int], places: Sequence[int], target: Any) -> Any:
    """Returns `scale` as a factor for `target`, with its own `axes` at `places`."""
    order = [axis for _, axis in sorted(zip(places, axes, strict=True))]
    others = [axis for axis in range(scale.ndim) if axis not in axes]
    scale = scale.transpose(*order, *others).squeeze(range(len(order), scale.ndim))
    scale = jnp.expand_dims(scale, [axis for axis in range(target.ndim) if axis not in places])
    sharding = jax.typeof(target).sharding
    if not sharding.mesh.explicit_axes:
        return scale
    names = (sharding.spec.partitions[i] if i in places else None for i in range(target.ndim))
    return jax.reshard(scale, sharding.update(spec=jax.P(*names)))
