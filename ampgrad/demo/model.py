"""A byte-level transformer that computes in the dtype of its params."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

VOCABULARY = 256
HEAD_WIDTH = 16

Params = dict[str, Any]


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.attention_in = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention_out(_attend(self.attention_in(self.attention_norm(x))))
        return x + self.mlp_out(nnx.relu(self.mlp_in(self.mlp_norm(x))))


def _attend(projected: jax.Array) -> jax.Array:
    """Applies causal attention to the joined queries, keys and values, with its softmax in fp32."""
    rows, length, _ = projected.shape
    queries, keys, values = jnp.unstack(projected.reshape(rows, length, 3, -1, HEAD_WIDTH), axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries * HEAD_WIDTH**-0.5, keys).astype(jnp.float32)
    weights = nnx.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(values.dtype), values)
    return mixed.reshape(rows, length, -1)


class Transformer(nnx.Module):
    def __init__(self, width: int, layers: int, context: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        for embedding in self.tokens, self.positions:
            # It starts as fp32, and would promote every layer after it.
            setattr(embedding, "dtype", None)  # noqa: B010
        self.blocks = nnx.Dict({f"block{i}": Block(width, rngs) for i in range(layers)})
        self.norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns fp32 logits, so that the loss cannot overflow."""
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for index in range(len(self.blocks)):
            x = self.blocks[f"block{index}"](x)
        return self.head(self.norm(x)).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The transformer as functions of a plain dict of params, which is what checkpoints hold."""

    width: int = 64
    layers: int = 2
    context: int = 32

    def init(self, seed: int, dtype: Any = jnp.float32) -> Params:
        # The default generator takes seconds to compile on the CPU.
        module = self._build_module(jax.random.key(seed, impl="rbg"))
        return jax.tree.map(lambda x: x.astype(dtype), nnx.to_pure_dict(nnx.state(module)))

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        return nnx.merge(self._graph, params)(tokens)

    def loss(self, params: Params, rows: jax.Array) -> jax.Array:
        """Returns the mean cross-entropy of each next byte, in nats."""
        logits = self.logits(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    def sample(self, params: Params, prompt: jax.Array, seed: int, length: int) -> jax.Array:
        """Continues a prompt of `context` bytes, somewhat sharpened toward likely ones."""

        def extend(recent: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            token = jax.random.categorical(key, self.logits(params, recent[None])[0, -1] / 0.7)
            return jnp.append(recent[1:], token), token

        return jax.lax.scan(extend, prompt, jax.random.split(jax.random.key(seed), length))[1]

    def _build_module(self, key: jax.Array) -> Transformer:
        return Transformer(self.width, self.layers, self.context, nnx.Rngs(key))

    @functools.cached_property
    def _graph(self) -> Any:
        return nnx.graphdef(nnx.eval_shape(lambda: self._build_module(jax.random.key(0))))
