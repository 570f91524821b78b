"""An encoder and a decoder in Linen, with one table for both and for the logits.

The loss has smoothed labels and a mask. Targets are half as long as sources.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from benchmarks.window.attention import Attend, count_flops
from benchmarks.window.model import Batch, Model, Size, count_tokens, draw_padded_text, draw_text
from benchmarks.window.models.blocks import stack_blocks


class Translator(nn.Module):
    size: Size
    attend: Attend

    @nn.compact
    def __call__(self, source: jax.Array, target: jax.Array) -> jax.Array:
        size = self.size
        table = nn.Embed(size.vocabulary, size.width, dtype=jnp.bfloat16)
        positions = nn.Embed(size.length, size.width, dtype=jnp.bfloat16)

        def run_half(tokens: jax.Array, memory: jax.Array | None) -> jax.Array:
            x = table(tokens) + positions(jnp.arange(tokens.shape[1]))
            blocks = stack_blocks(size.layers)(size, self.attend, is_causal=memory is not None)
            return nn.LayerNorm(dtype=jnp.bfloat16)(blocks(x, memory)[0])

        return table.attend(run_half(target, run_half(source, None))).astype(jnp.float32)


def build(size: Size, attend: Attend, mesh: Mesh) -> Model:
    translator, long, short = Translator(size, attend), size.length, size.length // 2

    def draw(key: jax.Array, rows: int) -> Batch:
        source = draw_text(size, jax.random.fold_in(key, 2), rows)["inputs"]
        return draw_padded_text(size._replace(length=short), key, rows) | {"source": source}

    def init(key: jax.Array) -> Any:
        batch = draw(key, 1)
        return translator.init(key, batch["source"], batch["inputs"])

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        logits: Any = translator.apply(params, batch["source"], batch["inputs"])
        targets = optax.smooth_labels(jax.nn.one_hot(batch["labels"], size.vocabulary), 0.1)
        return optax.softmax_cross_entropy(logits, targets).mean(where=batch["mask"])

    attentions = (long, long, False), (short, short, True), (short, long, False)
    return Model(init, loss, draw, sum(count_flops(size, *x) for x in attentions), count_tokens)
