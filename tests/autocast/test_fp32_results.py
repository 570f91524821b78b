"""Matmuls with fp16 operands whose results are not rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import ampgrad
from tests.autocast.oracles import Case, find, flops, normal, run
from tests.support import make_mesh

X, W = normal(0, 8, 16), normal(1, 16, 16, scale=0.25)
LARGE = np.full((2, 2), 300, np.float32)  # Its square is 180,000.
FP16 = jnp.dtype("float16")
WIDE = {"preferred_element_type": jnp.float32}


def test_attention_whose_scores_overflow_before_they_are_scaled():
    def attention(q, v):
        return jax.nn.dot_product_attention(q, q, v).mean()

    q = np.full((1, 2, 1, 64), 40, np.float32)
    v = np.ones_like(q) * np.float32([1, 2])[:, None, None]
    step = jax.value_and_grad(ampgrad.autocast(attention, FP16), (0, 1))
    value, (by_q, by_v) = run(step, q, v)
    assert value == 1.5
    np.testing.assert_allclose(by_q, run(jax.grad(attention), q, v), rtol=1e-3)
    np.testing.assert_array_equal(by_v, 1 / 128)
    assert set(flops(step, q, v)) == {2}


@pytest.mark.parametrize(
    "square",
    [
        lambda x: jnp.matmul(x, x, **WIDE),
        lambda x: jnp.einsum("ij,jk->ki", x, x, **WIDE),
        lambda x: lax.conv(x[..., None], x[..., None], (1,), "SAME", **WIDE),
        lambda x: lax.ragged_dot(x, x[None], np.int32([2]), **WIDE),
    ],
    ids=["matmul", "einsum", "convolution", "ragged"],
)
def test_a_result_asked_for_in_fp32(square):
    def both_passes(x):
        result, pullback = jax.vjp(ampgrad.autocast(square, FP16), x)
        return result, *pullback(jnp.ones_like(result))

    result, gradient = run(both_passes, LARGE)
    np.testing.assert_array_equal(result, 180_000)
    np.testing.assert_array_equal(gradient, 1200)
    assert set(flops(both_passes, LARGE)) == {2}


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda h: h + LARGE, 180_300),
        (lambda h: jnp.sqrt(h), 180_000**0.5),
        (lambda h: h.mean(0), 180_000),
        (lambda h: h / (LARGE * LARGE), 2),
        (lambda h: jnp.tanh(h / jnp.sqrt(1e12)), np.tanh(0.18)),
        (lambda h: (h * 2**-16) @ np.eye(2, dtype=np.float32), 180_000 / 2**16),
    ],
    ids=["bias", "root", "mean", "cosine", "computed scale", "scale between matmuls"],
)
def test_fp16_does_not_round_a_result_that_is_brought_into_range(use, expected):
    actual = run(ampgrad.autocast(lambda x: use(x @ x), FP16), LARGE)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "between",
    [
        lambda h: jax.nn.gelu(h + W[0], approximate=False),
        lambda h: jax.nn.softmax(jnp.where(X > 0, h, -1e9)),
        lambda h: jax.nn.standardize(X + h),
        lambda h: jnp.where(X > 0, h / 0.9, 0),
        lambda h: jax.nn.silu(X) * h,
    ],
    ids=["bias and gelu", "softmax", "residual and norm", "dropout", "gate"],
)
def test_ordinary_layers_keep_16_bit_results(between, dtype):
    def loss(w, x):
        return jax.nn.logsumexp(between(x @ w) @ w)

    matmuls = find("dot_general", jax.value_and_grad(ampgrad.autocast(loss, dtype)), W, X)
    assert [eqn.outvars[0].aval.dtype for eqn in matmuls] == [dtype] * 5


def test_bf16_has_the_range_to_round_every_result():
    mixed = ampgrad.autocast(lambda x: jnp.matmul(x, x, **WIDE))
    assert [eqn.outvars[0].aval.dtype for eqn in find("dot_general", mixed, LARGE)] == ["bfloat16"]
    np.testing.assert_allclose(run(mixed, LARGE), 180_000, rtol=2**-8)


def scaled(w, x):
    return jax.nn.softmax(jnp.tanh(x @ w) @ w / 4)


@pytest.mark.parametrize(
    "fn",
    [
        jax.checkpoint(scaled, policy=jax.checkpoint_policies.dots_saveable),
        lambda w, x: jax.shard_map(
            scaled, mesh=make_mesh((4,), ("d",)), in_specs=(P(), P("d")), out_specs=P("d")
        )(w, x),
    ],
    ids=["checkpoint", "shard_map"],
)
def test_the_backward_pass_stays_in_16_bits_and_repeats_no_matmul(fn):
    Case(lambda w, x: jnp.sum(fn(w, x) * x), W, X).check(FP16)


def test_a_linear_function_can_be_transposed():
    (actual,) = jax.linear_transpose(ampgrad.autocast(lambda x: x @ W, FP16), X)(X)
    np.testing.assert_allclose(actual, X @ W.T, atol=0.01)


def test_a_custom_rule_gives_the_same_result_as_its_function():
    square = jax.custom_jvp(lambda x: x @ x)
    square.defjvp(lambda xs, ts: (xs[0] @ xs[0], lax.map(lambda t: t @ xs[0], ts[0][None])[0]))
    step = jax.value_and_grad(ampgrad.autocast(lambda x: square(x).sum(), FP16))
    assert run(step, LARGE)[0] == 4 * 180_000
    assert set(flops(step, LARGE)) == {2}
