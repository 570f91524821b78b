"""Unmodified models: near their fp32 runs, with every eligible matmul in 16 bits."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import ampgrad
from tests.autocast.oracles import Case, normal, run

VOCABULARY, WIDTH, HEADS, LENGTH = 32, 32, 2, 16
TOKENS, LABELS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 4, LENGTH), dtype=np.int32)
# The last row is all padding, so its attention has nothing to look at.
VALID = np.arange(LENGTH) < np.array([[16], [11], [5], [0]])
SCALE = 256.0


def filled(shapes):
    """Random params for a tree of shapes, which is much faster than compiling initialisers."""
    leaves, tree = jax.tree.flatten_with_path(shapes)

    def fill(seed, path, leaf):
        name = jax.tree_util.keystr(path).lower()
        if leaf.ndim == 1 or "bias" in name:
            is_gain = "norm" in name and "bias" not in name
            return is_gain + normal(seed, *leaf.shape, scale=0.1)
        return normal(seed, *leaf.shape, scale=1 if "embed" in name else WIDTH**-0.5)

    return tree.unflatten(fill(seed, *entry) for seed, entry in enumerate(leaves))


def masked_loss(logits):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS)
    return jnp.sum(losses * VALID) / VALID.sum()


def linen_case(module, loss, *args, **settings):
    params = filled(jax.eval_shape(module.init, jax.random.key(0), *args))
    return Case(lambda p, *xs: loss(module.apply(p, *xs)), params, *args, scale=SCALE, **settings)


class LinenTransformer(linen.Module):
    @linen.compact
    def __call__(self, tokens, valid):
        embed = linen.Embed(VOCABULARY, WIDTH)
        x, mask = embed(tokens), linen.make_attention_mask(valid, valid)
        for _ in range(2):
            x += linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm()(x), mask=mask)
            x += linen.Dense(WIDTH)(linen.gelu(linen.Dense(2 * WIDTH)(linen.LayerNorm()(x))))
        return embed.attend(linen.LayerNorm()(x)) / WIDTH**0.5


def linen_transformer():
    return linen_case(LinenTransformer(), masked_loss, TOKENS, VALID)


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.first_norm, self.second_norm = (nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.gate, self.up, self.down, self.head = (
            nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs) for _ in range(4)
        )

    def __call__(self, tokens, valid):
        x = self.embed(tokens)
        x = self.first_norm(x + self.attention(x, mask=nnx.make_attention_mask(valid, valid)))
        return self.head(self.second_norm(x + self.down(nnx.silu(self.gate(x)) * self.up(x))))


def nnx_transformer():
    graph, shapes = nnx.split(nnx.eval_shape(lambda: NnxTransformer(nnx.Rngs(0))))
    model = nnx.merge(graph, filled(shapes))
    return Case(lambda model, *xs: masked_loss(model(*xs)), model, TOKENS, VALID, scale=SCALE)


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=key)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, VOCABULARY, WIDTH, 1, jax.nn.softplus, key=key)

    def __call__(self, tokens, valid):
        x = jax.vmap(self.embed)(tokens)
        x += self.attention(x, x, x, mask=valid[:, None] & valid)
        return jax.vmap(self.mlp)(jax.vmap(self.norm)(x))


def equinox_transformer():
    model = eqx.filter_eval_shape(EquinoxTransformer, jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def loss(params, tokens, valid):
        return masked_loss(jax.vmap(eqx.combine(params, rest))(tokens, valid))

    return Case(loss, filled(shapes), TOKENS, VALID, scale=SCALE)


class ConvNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.BatchNorm(use_running_average=False)(linen.Conv(8, (3, 3))(x))
            x = linen.avg_pool(linen.relu(x), (2, 2), (2, 2))
        return linen.Dense(VOCABULARY)(x.mean((1, 2)))


def conv_net():
    images = normal(0, 16, 16, 16, 3)
    variables = filled(jax.eval_shape(ConvNet().init, jax.random.key(0), images))

    def loss(params, images):
        logits, _ = ConvNet().apply(variables | {"params": params}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS[0]).mean()

    return Case(loss, variables["params"], images, scale=SCALE)


def lstm():
    layers = linen.Embed(VOCABULARY, WIDTH), linen.RNN(linen.LSTMCell(WIDTH)), linen.Dense(32)
    return linen_case(linen.Sequential(layers), masked_loss, TOKENS)


def mixture_of_experts():
    experts, chosen = 4, 2
    # Each token's two best experts lead clearly: rounding may flip a near tie in any precision.
    x = normal(0, LABELS.size, WIDTH)
    x[:, :experts] = np.argsort(normal(1, LABELS.size, experts)) - 1.5
    params = {
        "router": np.eye(WIDTH, experts, dtype=np.float32) + normal(2, WIDTH, experts, scale=0.01),
        "up": normal(3, experts, WIDTH, WIDTH, scale=0.2),
        "down": normal(4, experts, WIDTH, VOCABULARY, scale=0.2),
    }

    def loss(params, x):
        probabilities = jax.nn.softmax(x @ params["router"])
        gates, choices = jax.lax.top_k(probabilities, chosen)
        order = jnp.argsort(choices.ravel())
        sizes = jnp.bincount(choices.ravel(), length=experts)
        hidden = jax.nn.gelu(jax.lax.ragged_dot(x[order // chosen], params["up"], sizes))
        outputs = jax.lax.ragged_dot(hidden, params["down"], sizes) * gates.ravel()[order, None]
        logits = jax.ops.segment_sum(outputs, order // chosen, len(x))
        balance = jnp.sum(probabilities.mean(0) * sizes / len(x))
        return masked_loss(logits.reshape(*LABELS.shape, -1)) + 0.01 * balance

    return Case(loss, params, x, scale=SCALE)


def rotary(angles_of, fp32_flops=0):
    params = [normal(seed, WIDTH, WIDTH, scale=0.25) for seed in range(3)]

    def loss(params, x, positions):
        angles = angles_of(positions, 1e4 ** -jnp.linspace(0, 1, WIDTH // 2))
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotated(x):
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)[:, :, None]

        q, k, v = (x @ w for w in params)
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v[:, :, None], is_causal=True)
        return masked_loss(mixed[:, :, 0])

    positions = np.arange(30_001, 30_001 + LENGTH, dtype=np.float32)
    x = normal(3, *TOKENS.shape, WIDTH)
    return Case(loss, params, x, positions, scale=SCALE, fp32_flops=fp32_flops)


def rotary_by_broadcast():
    return rotary(lambda positions, rates: positions[:, None] * rates)


def rotary_by_outer_product():
    return rotary(lambda positions, rates: positions[:, None] @ rates[None], LENGTH * WIDTH)


built = functools.cache(lambda build: build())


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        linen_transformer,
        nnx_transformer,
        equinox_transformer,
        conv_net,
        lstm,
        mixture_of_experts,
        rotary_by_broadcast,
        rotary_by_outer_product,
    ],
)
def test_model(build, dtype):
    built(build).check(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_exports_for_accelerators(platform, dtype):
    case = built(linen_transformer)
    step = jax.jit(jax.value_and_grad(ampgrad.autocast(case.loss, dtype)))
    module = jax.export.export(step, platforms=[platform])(*case.args).mlir_module()
    matmuls = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert len(matmuls) > 40
    assert not any("f32>" in line.rpartition("->")[0] for line in matmuls)
    # The head's logits are scaled down, so fp16 does not round them.
    assert sum("f32>" in line for line in matmuls) == (dtype == jnp.float16)


@pytest.mark.slow
def test_trains_with_mixed_precision_as_in_fp32(dtype):
    x, teacher = normal(0, 40, 32, 8), normal(1, 8, 4)
    params = [normal(2, 8, 16, scale=0.3), normal(3, 16, 4, scale=0.3)]

    def loss(params, x):
        # So small that fp16 gradients vanish without a loss scale.
        return 1e-7 * jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - x @ teacher) ** 2)

    def losses(loss):
        tx = ampgrad.mixed_precision(optax.adam(0.1, eps=1e-20), every=2)

        def step(carry, x):
            value, grads = ampgrad.value_and_grad(loss, carry[1])(carry[0], x)
            updates, opt_state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), opt_state), value

        return run(lambda: jax.lax.scan(step, (params, tx.init(params)), x)[1])

    expected = losses(loss)
    assert expected[-1] < expected[0] / 4
    np.testing.assert_allclose(losses(ampgrad.autocast(loss, dtype)), expected, rtol=0.05)
