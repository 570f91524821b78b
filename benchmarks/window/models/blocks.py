"""The transformer block that the Linen models share: layer norms, biases and GELU."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.window.attention import Attend
from benchmarks.window.model import Size


class Block(nn.Module):
    """Given a `memory`, it attends to that too. It returns what `nn.scan` wants."""

    size: Size
    attend: Attend
    is_causal: bool
    dropout: float = 0.0
    dtype: Any = jnp.bfloat16

    @nn.compact
    def __call__(self, x: jax.Array, memory: jax.Array | None = None) -> tuple[jax.Array, None]:
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        drop = nn.Dropout(self.dropout, deterministic=False)
        normed = norm()(x)
        x += drop(self._attention(normed, normed, self.is_causal))
        if memory is not None:
            x += drop(self._attention(norm()(x), memory, is_causal=False))
        hidden = nn.gelu(nn.Dense(self.size.hidden, dtype=self.dtype)(norm()(x)))
        return x + drop(nn.Dense(self.size.width, dtype=self.dtype)(hidden)), None

    @nn.nowrap
    def _attention(self, x: jax.Array, source: jax.Array, is_causal: bool) -> jax.Array:
        heads = self.size.width // self.size.head, self.size.head
        q, k, v = (nn.DenseGeneral(heads, dtype=self.dtype)(y) for y in (x, source, source))
        mix = nn.DenseGeneral(self.size.width, axis=(-2, -1), dtype=self.dtype)
        return mix(self.attend(q, k, v, is_causal))


def stack_blocks(layers: int, axis: int = 0) -> Any:
    """Stacks recomputed blocks in a scan, with their params stacked along `axis`."""
    return nn.scan(
        nn.remat(Block, prevent_cse=False),
        variable_axes={"params": axis},
        split_rngs={"params": True, "dropout": True},
        in_axes=nn.broadcast,  # pyright: ignore[reportArgumentType]
        length=layers,
    )
