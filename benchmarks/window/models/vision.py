"""A vision transformer in Linen, written for fp32 and run under `ampgrad.autocast`.

A `Size`'s length counts an image's patches, and its vocabulary the classes.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from benchmarks.window.attention import Attend, count_flops
from benchmarks.window.model import Batch, Model, Size
from benchmarks.window.models.blocks import stack_blocks

PATCH = 14


class VisionTransformer(nn.Module):
    size: Size
    attend: Attend

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        size = self.size
        x = nn.Conv(size.width, (PATCH, PATCH), strides=PATCH, padding="VALID")(images)
        x = x.reshape(len(x), -1, size.width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        blocks = stack_blocks(size.layers)(size, self.attend, is_causal=False, dtype=jnp.float32)
        return nn.Dense(size.vocabulary)(nn.LayerNorm()(blocks(x, None)[0]).mean(1))


def build(size: Size, attend: Attend, mesh: Mesh) -> Model:
    transformer, side = VisionTransformer(size, attend), math.isqrt(size.length)

    def draw(key: jax.Array, rows: int) -> Batch:
        images = jax.random.normal(key, (rows, side * PATCH, side * PATCH, 3))
        return {"images": images, "labels": jax.random.randint(key, (rows,), 0, size.vocabulary)}

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        logits: Any = transformer.apply(params, batch["images"])
        targets = jax.nn.one_hot(batch["labels"], size.vocabulary)
        return optax.softmax_cross_entropy(logits, targets).mean()

    return Model(
        lambda key: transformer.init(key, draw(key, 1)["images"]),
        loss,
        draw,
        count_flops(size, side**2, side**2, is_causal=False),
        dtype=jnp.float32,
        needs_autocast=True,
    )
