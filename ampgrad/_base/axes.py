"""Named axes, and what `shard_map` records about them in an array's type."""

import contextlib
import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampgrad._base import dtypes

Axes = tuple[Hashable, ...]

# While an optimizer is traced inside a loss scale, the axes over which its shards skip together.
SKIP_TOGETHER: Any = jax.make_user_context(None)


def skip_together(model_axes: Axes | None) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the shards along `model_axes` are known to skip steps together."""
    return contextlib.nullcontext() if model_axes is None else SKIP_TOGETHER(model_axes)


def get_size(axes: Axes) -> int:
    """Returns the product of the sizes of `axes`, and explains the fix if one is not bound."""
    try:
        return math.prod(lax.axis_size(axis) for axis in axes)
    except NameError as error:
        names = axes[0] if len(axes) == 1 else axes
        raise NameError(
            f"Unbound axis name: the optimizer communicates over {names!r}. Run the step under "
            f"ampgrad.per_replica(step, mesh, {names!r}), or under jax.pmap, jax.vmap or "
            "jax.shard_map with that name. For a data-parallel axis under plain jit, accumulate "
            "and mixed_precision take mesh=mesh instead."
        ) from error


def is_bound(axis: Hashable) -> bool:
    with contextlib.suppress(NameError):
        return lax.axis_size(axis) > 0
    return False


def get_varying(x: Any) -> frozenset[Hashable]:
    """Returns the axes over which `x` may differ, or none wherever JAX does not track them."""
    return jax.typeof(x).mat.varying


def vary(x: jax.Array, axes: Iterable[Hashable]) -> jax.Array:
    """Returns `x`, typed as varying over `axes` too."""
    missing = tuple(axis for axis in axes if axis not in get_varying(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def find_tracked(axes: Axes) -> frozenset[Hashable]:
    """Returns those of `axes` for which JAX tracks what varies. All must be bound."""
    get_size(axes)
    return frozenset().union(*(get_varying(lax.axis_index(axis)) for axis in axes))


def psum(tree: Any, axes: Axes) -> Any:
    """Sums over `axes`. A value that is equal on all replicas counts once for each."""
    required = find_tracked(axes)
    return lax.psum(jax.tree.map(lambda x: vary(x, required), tree), axes)


def all_gather(x: Any, axes: Axes, **how: Any) -> jax.Array:
    """Runs `lax.all_gather`, with a result typed as equal on all replicas if JAX tracks that."""
    required = find_tracked(axes)
    return lax.all_gather(vary(x, required), axes, to="invarying" if required else "varying", **how)


def stack_by_sum(x: jax.Array, axes: Axes) -> jax.Array:
    """Stacks every replica's small `x`. It does so by a sum, so it works wherever `psum` does."""
    is_own = np.arange(get_size(axes), dtype=np.int32) == lax.axis_index(axes)
    return psum(jnp.where(is_own.reshape(-1, *[1] * x.ndim), x[None], 0), axes)


def holds_everywhere(flags: jax.Array, axes: Axes) -> jax.Array:
    """Whether each of `flags` is true on all replicas along `axes`."""
    return psum((~flags).astype("int32"), axes) == 0 if axes else flags


def require_local(grads: Any, axes: frozenset[Hashable]) -> None:
    """Refuses a gradient that JAX may have summed over `axes`: its type also fits a mean."""
    if not axes:
        return
    for path, grad in jax.tree.leaves_with_path(grads):
        if dtypes.is_inexact(grad) and np.size(grad) and (summed := axes - get_varying(grad)):
            names = ", ".join(sorted(map(repr, summed)))
            raise ValueError(
                f"grads{jax.tree_util.keystr(path)} does not vary over axis {names}. In "
                "jax.shard_map, JAX has already summed the gradient of replicated params, so "
                "each replica would be counted many times. Use ampgrad.per_replica, or "
                "differentiate with respect to jax.lax.pcast(params, axis_name, to='varying')."
            )
