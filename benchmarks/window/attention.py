"""Attention, or its stand-in where there is no card: cuDNN cannot compile without one.

Arrays are [rows, positions, heads, head width]. Keys and values may have fewer heads.
"""

from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.window.model import Size

FUSED_FLOPS = 400e12  # Each second. With the stand-in's bytes, that is cuDNN's time on an H100.


class Attend(Protocol):
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool) -> jax.Array: ...


def count_flops(size: Size, queries: int, keys: int, is_causal: bool) -> float:
    """Counts one row's FLOPs: two matmuls forward, two recomputed, and five backward."""
    return size.layers * 9 * 2 * queries * keys * size.width / (2 if is_causal else 1)


def attend_with(implementation: Literal["xla", "cudnn"]) -> Attend:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool) -> jax.Array:
        narrow = (x.astype(jnp.bfloat16) for x in (q, k, v))
        attended = jax.nn.dot_product_attention(
            *narrow, is_causal=is_causal, implementation=implementation
        )
        return attended.astype(q.dtype)

    return attend


def stand_in(q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool) -> jax.Array:
    """Moves and keeps what fused attention does, without its arithmetic."""
    return _opaque(*(x.astype(jnp.bfloat16) for x in (q, k, v))).astype(q.dtype)


def _blend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Mixes positions, as attention does, so that no contender can take them apart."""
    memory = jnp.flip(k + v, 1)
    memory = jnp.repeat(memory, q.shape[2] // k.shape[2], axis=2)
    if k.shape[1] != q.shape[1]:
        memory = memory.mean(1, keepdims=True)
    return q * memory


# The barriers keep XLA from fusing the stand-in with its neighbours, as a library call would.
@jax.custom_vjp
def _opaque(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return lax.optimization_barrier(_blend(*lax.optimization_barrier((q, k, v))))


def _forward(*operands: jax.Array) -> tuple[jax.Array, Any]:
    return _opaque(*operands), operands


def _backward(operands: Any, cotangent: jax.Array) -> Any:
    operands, cotangent = lax.optimization_barrier((operands, cotangent))
    _, pull_back = jax.vjp(_blend, *operands)
    return lax.optimization_barrier(pull_back(cotangent))


_opaque.defvjp(_forward, _backward)
