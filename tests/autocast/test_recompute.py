"""What the backward pass keeps, and what it computes again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.autocast.oracles import Case, find, normal

X, W = normal(0, 64, 16), normal(1, 16, 16, scale=0.25)


def saved(fn, *args):
    """The dtypes of the residuals as large as the activations."""
    pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args)
    return sorted(x.dtype.name for x in jax.tree.leaves(pullback) if x.size == X.size)


@pytest.mark.parametrize(
    "activation", [jax.nn.softmax, jax.nn.gelu, jax.nn.standardize, jax.nn.softplus, jax.nn.relu]
)
def test_an_fp32_stretch_saves_only_its_16_bit_input(activation, dtype):
    def fn(w, bias, x):
        return activation(x @ w + bias) @ w

    assert saved(ampgrad.autocast(fn, dtype), W, W[0], X) == [dtype.name] * 3
    assert "float32" in saved(ampgrad.autocast(fn, dtype, recompute=False), W, W[0], X)


def test_dropout_saves_its_mask_and_draws_once():
    def fn(w, x):
        keep = jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)
        return jnp.sum(jnp.where(keep, jax.nn.gelu(x @ w) / 0.9, 0) @ w)

    assert saved(ampgrad.autocast(fn), W, X) == ["bfloat16"] * 3 + ["bool"]
    assert len(find("random_bits", jax.grad(ampgrad.autocast(fn)), W, X)) == 1


def test_a_large_input_is_not_kept_to_spare_a_small_result():
    def fn(w, x):
        return jax.nn.softmax(x.mean(0)) @ w

    assert saved(ampgrad.autocast(fn), W, X) == []


@pytest.mark.slow
def test_layers_that_differ_in_one_detail_do_not_share_code(dtype):
    def with_slope(slope):
        function = jax.custom_jvp(jnp.sin)
        function.defjvps(lambda tangent, _, x: slope * tangent)
        return lambda x: jnp.exp(function(x))

    activations = [
        *(lambda x, c=c: jnp.exp(jnp.sin(x) * c) for c in (0.5, -1.0)),
        *(lambda x, axis=axis: jax.nn.standardize(x, axis) for axis in (0, 1)),
        lambda x: jnp.exp(jnp.sin(x) - jnp.cos(x)),
        lambda x: jnp.exp((lambda a, b: b - a)(jnp.sin(x), jnp.cos(x))),
        *map(with_slope, (1.0, 3.0)),
    ]

    def loss(weights, x):
        pairs = zip(activations, weights, strict=True)
        return sum(jnp.mean((activation(x @ w) @ W + x) ** 2) for activation, w in pairs)

    Case(loss, [W] * len(activations), X[:16]).check(dtype)


@pytest.mark.parametrize("kind", ["bool", "float16", "bfloat16", "float64", "complex64"])
def test_layers_that_share_code_keep_their_own_constants(kind):
    def layers(x):
        def layer(constant):
            scaled = jnp.where(constant, x, -x) if kind == "bool" else x * constant
            return jnp.sin(jnp.exp(jnp.sin(scaled)))

        return [layer(constant) for constant in np.array([0, 2], kind)]

    def with_tangents(fn):
        return jax.jit(lambda x: jax.jvp(fn, (x,), (x,)))

    with jax.enable_x64(kind == "float64"):
        x = jnp.linspace(0.25, 1, 8).astype("float32" if kind == "bool" else kind)
        actual, expected = with_tangents(ampgrad.autocast(layers))(x), with_tangents(layers)(x)
    np.testing.assert_allclose(np.array(actual, complex), np.array(expected, complex), atol=0.02)


def test_equal_layers_share_one_backward_function():
    def loss(w, x):
        for index in range(4):
            with jax.named_scope(f"layer{index}"):
                x = jax.nn.gelu(x @ w) @ w
        return x.sum()

    checkpoints = find("remat2", jax.grad(ampgrad.autocast(loss)), W, X)
    assert len(checkpoints) == 4
    assert len({id(eqn.params["jaxpr"]) for eqn in checkpoints}) == 1
