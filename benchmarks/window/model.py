"""What the contenders need to know of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Batch = dict[str, jax.Array]


class Size(NamedTuple):
    width: int
    layers: int
    hidden: int
    vocabulary: int
    length: int
    rows: int = 1  # Of one micro-batch, on each device.
    head: int = 128  # The width of one attention head.


class Model(NamedTuple):
    init: Callable[[jax.Array], Any]  # Gives fp32 params.
    loss: Callable[[Any, Batch, jax.Array], jax.Array]  # The key is for dropout.
    batch: Callable[[jax.Array, int], Batch]  # Gives that many random rows.
    attention_flops: float  # Of one row, through all layers and passes.
    weight: Callable[[Batch, jax.Array], jax.Array] | None = None
    dtype: Any = jnp.bfloat16  # Of the params that the model is best given.
    needs_autocast: bool = False  # Whether it is written for fp32.


def draw_text(size: Size, key: jax.Array, rows: int) -> Batch:
    tokens = jax.random.randint(key, (rows, size.length + 1), 0, size.vocabulary)
    return {"inputs": tokens[:, :-1], "labels": tokens[:, 1:]}


def draw_padded_text(size: Size, key: jax.Array, rows: int) -> Batch:
    lengths = jax.random.randint(jax.random.fold_in(key, 1), (rows, 1), 1, size.length + 1)
    return draw_text(size, key, rows) | {"mask": jnp.arange(size.length) < lengths}


def count_tokens(batch: Batch, key: jax.Array) -> jax.Array:
    return batch["mask"].sum()


def draw_params(key: jax.Array, shapes: Any) -> Any:
    """Draws params whose shapes are tuples. A norm's gain starts at 1."""
    named, structure = jax.tree.flatten_with_path(shapes, is_leaf=lambda x: isinstance(x, tuple))
    return structure.unflatten(
        jnp.ones(shape) if "norm" in path[-1].key else 0.02 * jax.random.normal(own, shape)
        for (path, shape), own in zip(named, jax.random.split(key, len(named)), strict=True)
    )
