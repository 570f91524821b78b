"""GPT in Linen, with biases: scanned along the params' second axis as in MaxText, or unrolled."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from benchmarks.window.attention import Attend, count_flops
from benchmarks.window.model import Batch, Model, Size, count_tokens, draw_padded_text, draw_text
from benchmarks.window.models.blocks import Block, stack_blocks


class GPT(nn.Module):
    """The unrolled form has dropout and a tied table."""

    size: Size
    attend: Attend
    is_scanned: bool

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        size = self.size
        table = nn.Embed(size.vocabulary, size.width, dtype=jnp.bfloat16)
        positions = nn.Embed(size.length, size.width, dtype=jnp.bfloat16)
        x = table(tokens) + positions(jnp.arange(size.length))
        if self.is_scanned:
            x, _ = stack_blocks(size.layers, axis=1)(size, self.attend, is_causal=True)(x, None)
        else:
            for _ in range(size.layers):
                x, _ = nn.remat(Block)(size, self.attend, is_causal=True, dropout=0.1)(x)
        head = nn.Dense(size.vocabulary, dtype=jnp.bfloat16) if self.is_scanned else table.attend
        return head(nn.LayerNorm(dtype=jnp.bfloat16)(x)).astype(jnp.float32)


def build_scanned(size: Size, attend: Attend, mesh: Mesh) -> Model:
    """Builds a GPT whose loss has a one-hot product, a z-loss and a mask."""
    gpt = GPT(size, attend, is_scanned=True)

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        logits: Any = gpt.apply(params, batch["inputs"])
        targets = jax.nn.one_hot(batch["labels"], size.vocabulary)
        losses = -jnp.sum(targets * jax.nn.log_softmax(logits), axis=-1)
        losses += 1e-4 * jnp.square(jax.nn.logsumexp(logits, axis=-1))
        return jnp.sum(losses * batch["mask"]) / batch["mask"].sum()

    return _make_model(gpt, loss, draw_padded_text)._replace(weight=count_tokens)


def build_unrolled(size: Size, attend: Attend, mesh: Mesh) -> Model:
    gpt = GPT(size, attend, is_scanned=False)

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        logits: Any = gpt.apply(params, batch["inputs"], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    return _make_model(gpt, loss, draw_text)


def _make_model(gpt: GPT, loss: Any, draw: Any) -> Model:
    size = gpt.size
    return Model(
        lambda key: gpt.init(key, jnp.zeros((1, size.length), jnp.int32)),
        loss,
        functools.partial(draw, size),
        count_flops(size, size.length, size.length, is_causal=True),
    )
