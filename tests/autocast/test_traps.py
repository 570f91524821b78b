"""Code that a plain cast to 16 bits gets wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ampgrad
from tests.autocast.oracles import Case, assert_near, narrow_sums, normal, run

X, W, V = normal(0, 8, 16), normal(1, 16, 16, scale=0.25), normal(2, 16, 16, scale=0.25)
MASK = np.tri(8, 16, -1, dtype=bool)  # Its first row is fully masked.
ONE_MATMUL = 2 * 8 * 16 * 16
LONG = 4096
ROW = abs(X[:1]) / 4  # Positive terms, so that no sum is a small difference of large numbers.
TRAPS = []


def trap(build):
    TRAPS.append(pytest.param(functools.cache(build), id=build.__name__))


def between_matmuls(fn, *args, **settings):
    """The result feeds a matmul, so nothing but the trap's own rule keeps it in fp32."""
    return Case(lambda w, *args: jnp.mean((fn(X @ w, *args) @ V + 1) ** 2), W, *args, **settings)


def long_sum(fn, *args):
    """Each of many rows adds the same amount to the gradient of one 16-bit row."""
    return Case(lambda w, *args: jnp.sum(fn(ROW @ w, *args) @ abs(V)), abs(W), *args)


@trap
def mask_of_the_smallest_float():
    return between_matmuls(lambda h: jax.nn.softmax(jnp.where(MASK, h, jnp.finfo(h.dtype).min)))


@trap
def mask_of_minus_a_billion():
    return between_matmuls(lambda h: jax.nn.softmax(jnp.where(MASK, h, -1e9)))


@trap
def mask_in_an_argument():
    bias = np.where(MASK, 0, -1e9).astype(np.float32)
    return between_matmuls(lambda h, bias: jax.nn.softmax(jnp.maximum(h + bias, bias)), bias)


@trap
def tiny_epsilon():
    def normalised(h):
        h = jnp.where(MASK, h, 0)
        return h / (jnp.abs(h).max(-1, keepdims=True) + 1e-8)

    return between_matmuls(normalised)


@trap
def large_literal():
    return between_matmuls(lambda h: (h + 4096.0) - 4096.0)


@trap
def comparison_with_an_inexact_literal():
    # Both dtypes round the threshold to 1, which the matmul returns exactly.
    def loss(w):
        h = jnp.eye(16) @ w
        return jnp.sum(jnp.where(h >= 1.0001, 0.0, h) @ V)

    return Case(loss, np.ones((16, 16), np.float32))


@trap
def positions_in_an_argument():
    positions = np.arange(30_001, 30_017, dtype=np.float32)
    return between_matmuls(lambda h, positions: (h + positions) - 30_009, positions)


@trap
def square():
    return between_matmuls(lambda h: (lambda big: big * big)(256 * h) / 256 / 256)


@trap
def product_before_a_sum():
    return Case(lambda w: jnp.mean((300 * X @ w) * (300 * X @ (w + 0.1))), W, scale=2**-4)


@trap
def squared_norm_as_an_inner_product():
    def loss(w):
        h = 100 * (X @ w).ravel()
        return h @ h

    return Case(loss, W, scale=2**-4, fp32_flops=3 * 2 * X.size)


@trap
def saturated_sigmoid():
    return Case(lambda w: -jnp.mean(jnp.log(1 - lax.logistic(X @ w + 8))), W)


@trap
def small_divisor():
    return between_matmuls(lambda h: 2**-10 / (h * 2**-12 + 2**-9))


@trap
def explicit_broadcast():
    return long_sum(lambda h: jnp.broadcast_to(h, (LONG, 16)))


@trap
def implicit_broadcast():
    return long_sum(lambda h, rows: rows @ V + h, normal(3, LONG, 16))


@trap
def tied_maximum():
    def loss(w):
        return jnp.sum(jnp.max(jnp.ones((LONG, 16)) @ w, axis=0, keepdims=True) @ abs(V))

    return Case(loss, abs(W))


@trap
def embedding():
    tokens = np.zeros(LONG, np.int32)
    return Case(lambda table, tokens: jnp.sum(table[tokens] @ V), W, tokens)


@trap
def embedding_that_is_a_product():
    return long_sum(lambda h, tokens: h[tokens], np.zeros(LONG, np.int32))


@trap
def random_draws():
    def noisy(h, key):
        return h * jax.random.bernoulli(key, 0.7, h.shape) + jax.random.normal(
            key, h.shape, h.dtype
        )

    return between_matmuls(noisy, jax.random.key(0))


@trap
def carry_of_a_long_scan():
    def loss(w):
        total, _ = lax.scan(lambda total, _: (total + X[:1] @ w, None), X[:1] @ w, length=LONG)
        return jnp.sum(total)

    return Case(loss, W)


@trap
def constant_of_a_long_scan():
    def loss(w):
        h = X[:1] @ w
        return jnp.sum(lax.map(lambda scale: (scale * h) @ V + h @ w, jnp.ones(LONG)))

    return Case(loss, W)


@trap
def highest_precision():
    def loss(w):
        h = jnp.matmul(1e5 * X, w, precision=lax.Precision.HIGHEST)
        return jnp.mean((h / 1e5 @ V) ** 2)

    return Case(loss, W, fp32_flops=2 * ONE_MATMUL)


@trap
def linear_algebra():
    def loss(w):
        h = X @ w
        gram = h @ h.T + 8 * jnp.eye(8)
        solved = jnp.linalg.solve(gram, h)
        return jnp.sum(solved**2) + jnp.linalg.slogdet(gram)[1] + jnp.linalg.cholesky(gram).sum()

    return Case(loss, W, fp32_flops=None)


@trap
def matmul_in_a_linear_solve():
    def loss(w):
        matrix = jnp.eye(16) + 0.1 * V @ V.T
        return jnp.sum(jax.scipy.sparse.linalg.cg(lambda x: x @ matrix, X @ w)[0] ** 2)

    return Case(loss, W, fp32_flops=None)


@trap
def fourier_transform_and_complex_numbers():
    return between_matmuls(lambda h: jnp.fft.irfft(jnp.fft.rfft(h)) + abs(lax.complex(h, -h)))


@trap
def bitcast():
    def with_sign_from_bits(h):
        return h * (1 + 2 * (lax.bitcast_convert_type(lax.stop_gradient(h) + 8, jnp.int32) >> 30))

    return between_matmuls(with_sign_from_bits)


@pytest.mark.parametrize("build", TRAPS)
def test_trap(build, dtype):
    build().check(dtype)


def test_a_broadcast_by_an_outer_vmap_sums_in_fp32(dtype):
    def row_loss(w, row):
        return jnp.sum((row @ V + ROW[0] @ w) @ abs(V))

    def gradient(loss):
        total = jax.value_and_grad(lambda w, rows: jax.vmap(loss, (None, 0))(w, rows).sum())
        assert not narrow_sums(jax.make_jaxpr(total)(W, X).jaxpr)
        return run(total, abs(W), normal(3, LONG, 16))

    assert_near(gradient(ampgrad.autocast(row_loss, dtype)), gradient(row_loss), dtype)


def test_an_index_mapped_by_an_outer_vmap_sums_in_fp32(dtype):
    def token_loss(w, token):
        return jnp.sum((X @ w)[token] ** 2)

    def gradient(loss):
        total = jax.value_and_grad(lambda w, tokens: jax.vmap(loss, (None, 0))(w, tokens).mean())
        return run(total, W, np.arange(LONG) % 2)

    assert_near(gradient(ampgrad.autocast(token_loss, dtype)), gradient(token_loss), dtype)


def test_a_bias_moved_to_16_bits_still_sums_its_gradient_in_fp32(dtype):
    rows = abs(normal(3, LONG, 16))
    case = Case(lambda bias, rows: jnp.sum((rows @ abs(W) + bias) @ abs(V)), ROW[0], rows)
    case.check(dtype, half_ops="add")


def test_the_gradient_of_a_weight_in_a_python_loop_sums_in_fp32(dtype):
    # Whichever end the sum starts from, 16 bits would drop the small terms.
    factors = [4 / float(jnp.finfo(dtype).eps), *[1.0] * 30, 4 / float(jnp.finfo(dtype).eps)]

    def loss(w):
        return sum(jnp.sum(jnp.full((2, 2), factor) @ w) for factor in factors)

    grad = run(jax.grad(ampgrad.autocast(loss, dtype)), np.zeros((2, 2), np.float32))
    np.testing.assert_array_equal(grad, np.float32(2 * sum(factors)).astype(dtype).astype(float))
