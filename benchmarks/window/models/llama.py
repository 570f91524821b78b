"""Llama in plain JAX: stacked layers, scanned and recomputed, with Optax's integer labels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from benchmarks.window.attention import Attend, count_flops
from benchmarks.window.model import Batch, Model, Size, draw_params, draw_text

GROUP = 4  # Query heads that share their keys and values.


def build(size: Size, attend: Attend, mesh: Mesh, *, is_tied: bool) -> Model:
    def split(x: jax.Array) -> jax.Array:
        """Under FSDP, this has the compiler gather the weights and not the activations."""
        by_rows = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
        return jax.lax.with_sharding_constraint(x, by_rows) if mesh.size > 1 else x

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        normed = rms_norm(x, w["attention_norm"])
        q, k, v = (split(normed @ w[name]).reshape(*x.shape[:2], -1, size.head) for name in "qkv")
        x += split(attend(q, k, v, is_causal=True).reshape(x.shape) @ w["out"])
        normed = rms_norm(x, w["mlp_norm"])
        gated = jax.nn.silu(split(normed @ w["gate"])) * split(normed @ w["up"])
        return x + split(gated @ w["down"]), None

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        params = optax.tree.cast(params, jnp.bfloat16)
        x, _ = jax.lax.scan(layer, split(params["table"][batch["inputs"]]), params["layers"])
        head = params["table" if is_tied else "head"]
        logits = split(rms_norm(x, params["norm"]) @ head.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    depth, width, table = size.layers, size.width, (size.vocabulary, size.width)
    layers = dict.fromkeys(("attention_norm", "mlp_norm"), (depth, width))
    layers |= dict.fromkeys(("q", "out"), (depth, width, width))
    layers |= dict.fromkeys(("k", "v"), (depth, width, width // GROUP))
    layers |= dict.fromkeys(("gate", "up"), (depth, width, size.hidden))
    layers |= {"down": (depth, size.hidden, width)}
    shapes = {"table": table, "layers": layers, "norm": (width,)}
    return Model(
        functools.partial(draw_params, shapes=shapes if is_tied else shapes | {"head": table}),
        loss,
        functools.partial(draw_text, size),
        count_flops(size, size.length, size.length, is_causal=True),
    )


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return gain * (x * jax.lax.rsqrt(mean_square + 1e-6)).astype(x.dtype)
