"""A mixture of experts in plain JAX, as in GShard: a router, a capacity and a balance loss.

The balance loss is a product of two means over the micro-batch, so it couples the rows.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from benchmarks.window.attention import Attend, count_flops
from benchmarks.window.model import Batch, Model, Size, draw_params, draw_text
from benchmarks.window.models.llama import rms_norm

EXPERTS, CHOSEN, SLACK = 8, 2, 1.25


def build(size: Size, attend: Attend, mesh: Mesh) -> Model:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, jax.Array]:
        projected = rms_norm(x, w["attention_norm"]) @ w["qkv"]
        q, k, v = jnp.split(projected.reshape(*x.shape[:2], -1, size.head), 3, axis=2)
        x += attend(q, k, v, is_causal=True).reshape(x.shape) @ w["out"]
        normed = rms_norm(x, w["mlp_norm"])
        dispatch, combine, imbalance = _route(normed, w["router"])
        taken = jnp.einsum("btec,btd->ebcd", dispatch, normed)
        gate, up = (jnp.einsum("ebcd,edh->ebch", taken, w[name]) for name in ("gate", "up"))
        answers = jnp.einsum("ebch,ehd->ebcd", jax.nn.silu(gate) * up, w["down"])
        return x + jnp.einsum("btec,ebcd->btd", combine, answers), imbalance

    def loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        params = optax.tree.cast(params, jnp.bfloat16)
        x, imbalances = jax.lax.scan(layer, params["table"][batch["inputs"]], params["layers"])
        logits = (rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses.mean() + 0.01 * imbalances.mean()

    depth, width = size.layers, size.width
    layers = dict.fromkeys(("attention_norm", "mlp_norm"), (depth, width))
    layers |= {"qkv": (depth, width, 3 * width), "out": (depth, width, width)}
    layers |= dict.fromkeys(("gate", "up"), (depth, EXPERTS, width, size.hidden))
    layers |= {"down": (depth, EXPERTS, size.hidden, width), "router": (depth, width, EXPERTS)}
    tables = {"table": (size.vocabulary, width), "head": (width, size.vocabulary)}
    return Model(
        functools.partial(draw_params, shapes=tables | {"layers": layers, "norm": (width,)}),
        loss,
        functools.partial(draw_text, size),
        count_flops(size, size.length, size.length, is_causal=True),
    )


def _route(x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives each token a seat at its experts, if its row has one left there."""
    rows, length, _ = x.shape
    capacity = math.ceil(SLACK * CHOSEN * length / EXPERTS)
    probabilities = jax.nn.softmax(x.astype(jnp.float32) @ router.astype(jnp.float32))
    _, choices = jax.lax.top_k(probabilities, CHOSEN)
    is_chosen = jax.nn.one_hot(choices, EXPERTS, dtype=jnp.int32).sum(2)
    seats = jnp.cumsum(is_chosen, axis=1) * is_chosen - 1
    dispatch = jax.nn.one_hot(seats, capacity, dtype=x.dtype)
    shares = is_chosen.sum((0, 1)) / (rows * length * CHOSEN)
    imbalance = EXPERTS * jnp.sum(shares * probabilities.mean((0, 1)))
    return dispatch, dispatch * probabilities[..., None].astype(x.dtype), imbalance
