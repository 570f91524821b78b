"""Small models, put together from the things that users do with weights, layers and logits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

WIDTH, DEPTH, CLASSES = 4, 2, 29


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


@jax.custom_vjp
def pull_to_zero(x):
    """Adds a gradient of its own, whatever the cotangent."""
    return x


pull_to_zero.defvjp(lambda x: (x, x), lambda x, g: (g + 0.01 * x,))


@jax.custom_jvp
def rounded(x):
    return jnp.round(4 * x) / 4


rounded.defjvp(lambda x, t: (rounded(*x), t[0]))


def recur(x, w):
    def cell(hidden, row):
        return (jnp.tanh(hidden @ w + row),) * 2

    return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def route(x, w):
    experts = jnp.stack([w, w.T, 2 * w])[jnp.argmax(x[..., :3], -1)]
    return jnp.einsum("btd,btde->bte", x, experts)


def drop(x, key):
    return x * jax.random.bernoulli(key, 0.7, x.shape)


def as_rbg(key):
    return jax.random.wrap_key_data(jnp.tile(jax.random.key_data(key), 2), impl="rbg")


def convolve(x, w):
    kernel = jnp.stack([w, -w.T])
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


# Each takes the activations, its own weight, the model's other params and a key.
LAYERS = {
    "dense": lambda x, w, p, key: x @ w,
    "bias": lambda x, w, p, key: x @ w + p["bias"] + w[0],
    "shared": lambda x, w, p, key: x @ p["shared"] @ w @ p["shared"].T,
    "twice": lambda x, w, p, key: jnp.tanh(x @ w) @ w.T,
    "scaled": lambda x, w, p, key: x @ (w * p["bias"] / 2 - 1),
    "masked": lambda x, w, p, key: x @ jnp.where(np.tri(WIDTH, dtype=bool), w, 0),
    "normalised": lambda x, w, p, key: x @ (w / jnp.linalg.norm(w, axis=0)),
    "lora": lambda x, w, p, key: x @ (lax.stop_gradient(w) + w[:, :1] @ p["shared"][:1]),
    "halves": lambda x, w, p, key: jnp.concatenate([x @ y for y in jnp.split(w, 2, 1)][::-1], -1),
    "heads": lambda x, w, p, key: jnp.einsum("btd,hdk->btkh", x, w.reshape(2, -1, 2)).reshape(
        x.shape
    ),
    "quantised": lambda x, w, p, key: x @ rounded(w),
    "clipped weight": lambda x, w, p, key: x @ clip_gradient(w),
    "clipped cotangent": lambda x, w, p, key: clip_gradient(x @ w),
    "own gradient": lambda x, w, p, key: pull_to_zero(x @ pull_to_zero(w)),
    "from the data": lambda x, w, p, key: x @ (w * x.mean()),
    "noisy weight": lambda x, w, p, key: x @ drop(w, key),
    "batch norm": lambda x, w, p, key: (x - x.mean((0, 1))) @ w,
    "attention": lambda x, w, p, key: jax.nn.softmax(x @ w @ x.swapaxes(1, 2)) @ x,
    "branch": lambda x, w, p, key: lax.cond(x[0, 0, 0] > 0, lambda: x @ w, lambda: x * w[0]),
    "shared branch": lambda x, w, p, key: lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: -x @ w.T),
    "dropout": lambda x, w, p, key: drop(x @ w, key),
    "rbg dropout": lambda x, w, p, key: drop(x @ w, as_rbg(key)),
    "convolution": lambda x, w, p, key: convolve(x, w),
    "recurrent": lambda x, w, p, key: recur(x, w + p["shared"]),
    "positions": lambda x, w, p, key: x @ w + p["table"][np.arange(x.shape[1]) % 3],
    "experts": lambda x, w, p, key: route(x, w),
}


def scanned(layer, x, stack, **settings):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack, **settings)[0]


def indexed(layer, x, stack):
    return lax.fori_loop(0, DEPTH, lambda index, x: layer(x, stack[index]), x)


def scan_both_ways(layer, x, stack):
    return lax.scan(lambda x, w: (layer(layer(x, w[0]), w[1]), None), x, (stack, stack))[0]


STACKS = {
    "scanned": scanned,
    "recomputed": lambda layer, x, w: scanned(jax.checkpoint(layer), x, w, reverse=True),
    "other axis": lambda layer, x, w: scanned(
        layer, x, jnp.moveaxis(w.reshape(WIDTH, DEPTH, -1), 1, 0)
    ),
    "unrolled": lambda layer, x, w: layer(layer(x, w[0]), w[1]),
    "unrolled and recomputed": lambda layer, x, w: functools.reduce(jax.checkpoint(layer), w, x),
    "indexed": indexed,
    "two passes": lambda layer, x, w: scanned(layer, scanned(layer, x, w), w),
    "two slices": scan_both_ways,
    "nested": lambda layer, x, w: scanned(functools.partial(scanned, layer), x, w[:, None]),
    "looped": lambda layer, x, w: lax.fori_loop(0, 2, lambda _, x: scanned(layer, x, w), x),
}

by_labels = optax.softmax_cross_entropy_with_integer_labels


def picked(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def numbered(logits, labels):
    rows = jax.nn.log_softmax(logits.reshape(-1, CLASSES))
    return -rows[jnp.arange(len(rows)), labels.ravel()].mean()


def mapped(logits, labels):
    rows = jax.nn.log_softmax(logits.reshape(-1, CLASSES))
    return -jax.vmap(lambda row, label: rows[row, label])(
        jnp.arange(len(rows)), labels.ravel()
    ).mean()


def masked(logits, labels):
    mask = labels % 3 > 0
    return (mask * picked(logits, labels)).sum() / jnp.maximum(mask.sum(), 1)


def hot(labels):
    return jax.nn.one_hot(labels, CLASSES)


CHUNKED_LOSSES = {
    "labels": lambda z, y: by_labels(z, y).mean(),
    "smoothed": lambda z, y: optax.softmax_cross_entropy(
        z, optax.smooth_labels(hot(y), 0.1)
    ).mean(),
    "safe": lambda z, y: optax.safe_softmax_cross_entropy(z, hot(y)).mean(),
    "sigmoid": lambda z, y: optax.sigmoid_binary_cross_entropy(z, hot(y)).mean(),
    "one-hot": lambda z, y: -(hot(y) * jax.nn.log_softmax(z)).sum() / y.size,
    "masked": masked,
    "numbered": numbered,
    "flat": lambda z, y: by_labels(z.reshape(-1, CLASSES), y.ravel()).mean(),
    "shifted": lambda z, y: by_labels(z[:, :-1], y[:, 1:]).mean(),
    "shifted and flat": lambda z, y: numbered(z[:, 1:], y[:, :-1]),
    "soft cap": lambda z, y: by_labels(3 * jnp.tanh(z / 3), y).mean(),
    "z-loss": lambda z, y: (picked(z, y) + 0.1 * jax.nn.logsumexp(z, -1) ** 2).mean(),
    "classes first": lambda z, y: by_labels(z.transpose(2, 0, 1), y, axis=0).mean(),
    "perplexity": lambda z, y: jnp.exp(by_labels(z, y).mean() / 4),
    "hardest row": lambda z, y: by_labels(z, y).max(),
    "softmax of all": lambda z, y: -(hot(y) * jax.nn.log_softmax(z, (0, 1, 2))).mean(),
    "centred": lambda z, y: by_labels(z - z.mean((0, 1)), y).mean(),
    "banned class": lambda z, y: by_labels(z.at[..., 0].set(-9.0), y).mean(),
    "mapped": mapped,
    "clipped": lambda z, y: by_labels(clip_gradient(z), y).mean(),
    "recomputed": jax.checkpoint(lambda z, y: by_labels(z, y).mean()),
}
OTHER_LOSSES = {
    "neighbours": lambda z, y: by_labels(z[:, 1:] + z[:, :-1] + z[::-1, 1:], y[:, 1:]).mean(),
    "running": lambda z, y: by_labels(z.cumsum(1).cumsum(0), y).mean(),
    "strided": lambda z, y: by_labels(z[:, ::2], y[:, ::2]).mean(),
    "rows reversed": lambda z, y: (
        -z.reshape(-1, CLASSES)[jnp.arange(y.size)[::-1], y.ravel()].mean()
    ),
    "by position": lambda z, y: by_labels(z * lax.broadcasted_iota(z.dtype, z.shape, 1), y).mean(),
}
LOSSES = CHUNKED_LOSSES | OTHER_LOSSES

HEADS = {
    "own": lambda x, p: x @ p["head"],
    "tied": lambda x, p: x @ p["table"].T,
    "with bias": lambda x, p: x @ p["head"] + p["head"][0],
    "table first": lambda x, p: jax.vmap(jax.vmap(lambda row: p["table"] @ row))(x),
    "adapted": lambda x, p: x @ p["head"] + x @ p["shared"] @ p["table"].T,
    "flat": lambda x, p: (x.reshape(-1, WIDTH) @ p["head"]).reshape(*x.shape[:2], -1),
    "normalised": lambda x, p: x @ (p["head"] / jnp.linalg.norm(p["head"], axis=0)),
}
AUX = {
    "none": lambda z, y: None,
    "accuracy": lambda z, y: (z.max(-1), z.max(), (z.argmax(-1) == y).sum()),
    "logits": lambda z, y: z,
}


class Model(NamedTuple):
    layers: tuple[str, ...] = ("dense",)
    stack: str = "scanned"
    head: str = "own"
    loss: str = "labels"
    aux: str = "none"
    decays: bool = False

    def __call__(self, params, batch, key):
        def layer(x, w):
            for name in self.layers:
                x = x + jnp.tanh(LAYERS[name](x, w, params, key)) / 2
            return x

        x = params["table"][batch["inputs"]] * batch["gain"][..., None].astype(
            params["table"].dtype
        )
        x = STACKS[self.stack](layer, x, params["stack"])
        logits = HEADS[self.head](x, params).astype(jnp.float32)
        loss = LOSSES[self.loss](logits, batch["labels"])
        decay = sum((x.astype(jnp.float32) ** 2).mean() for x in params.values() if self.decays)
        return loss + decay, AUX[self.aux](logits, batch["labels"])


def make_params(seed=0):
    shapes = {
        "table": (CLASSES, WIDTH),
        "head": (WIDTH, CLASSES),
        "stack": (DEPTH, WIDTH, WIDTH),
        "shared": (WIDTH, WIDTH),
        "bias": (WIDTH,),
    }
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}


def make_batch(rows, length, seed=0):
    """`gain` is where a NaN can get in."""
    inputs, labels = np.random.default_rng(seed).integers(0, CLASSES, (2, rows, length), np.int32)
    return {"inputs": inputs, "labels": labels, "gain": np.ones((rows, length), np.float32)}
