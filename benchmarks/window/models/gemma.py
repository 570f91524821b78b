"""Gemma in NNX: rotary positions, a large tied table, a soft cap, and `log_softmax` gathered."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from benchmarks.window.attention import Attend, count_flops
from benchmarks.window.model import Batch, Model, Size, draw_text

CAP = 30.0


class Layer(nnx.Module):
    def __init__(self, size: Size, attend: Attend, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, size.width, dtype=jnp.bfloat16, rngs=rngs)
        self.head, self.attend = size.head, attend
        self.before_attention, self.after_attention = norm(), norm()
        self.before_mlp, self.after_mlp = norm(), norm()
        self.q, self.out = linear(size.width, size.width), linear(size.width, size.width)
        self.kv = linear(size.width, size.width)
        self.gate, self.up = linear(size.width, size.hidden), linear(size.width, size.hidden)
        self.down = linear(size.hidden, size.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed, heads = self.before_attention(x), (*x.shape[:2], -1, self.head)
        q, (k, v) = self.q(normed).reshape(heads), jnp.split(self.kv(normed).reshape(heads), 2, 2)
        attended = self.attend(_rotate(q), _rotate(k), v, is_causal=True)
        x += self.after_attention(self.out(attended.reshape(x.shape)))
        normed = self.before_mlp(x)
        return x + self.after_mlp(self.down(nnx.gelu(self.gate(normed)) * self.up(normed)))


class Gemma(nnx.Module):
    def __init__(self, size: Size, attend: Attend, key: jax.Array) -> None:
        rngs = nnx.Rngs(key)
        self.table = nnx.Embed(size.vocabulary, size.width, dtype=jnp.bfloat16, rngs=rngs)
        make_layers = nnx.vmap(lambda key: Layer(size, attend, nnx.Rngs(key)))
        self.layers = make_layers(jax.random.split(rngs(), size.layers))
        self.norm = nnx.RMSNorm(size.width, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat(prevent_cse=False)
        def run_layers(x: jax.Array, layer: Layer) -> jax.Array:
            return layer(x)

        x = run_layers(self.table(tokens) * self.table.features**0.5, self.layers)
        logits = self.table.attend(self.norm(x)).astype(jnp.float32)
        return CAP * jnp.tanh(logits / CAP)


def build(size: Size, attend: Attend, mesh: Mesh) -> Model:
    graph = nnx.graphdef(nnx.eval_shape(lambda: Gemma(size, attend, jax.random.key(0))))

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(nnx.merge(graph, params)(batch["inputs"]))
        return -jnp.take_along_axis(log_probabilities, batch["labels"][..., None], -1).mean()

    return Model(
        lambda key: nnx.state(Gemma(size, attend, key)),
        loss,
        functools.partial(draw_text, size),
        count_flops(size, size.length, size.length, is_causal=True),
    )


def _rotate(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / 10_000 ** (jnp.arange(half) / half)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(rotated, -1).astype(x.dtype)
