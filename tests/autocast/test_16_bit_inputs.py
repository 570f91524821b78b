"""Values that are in 16 bits as traced. The oracle is the same function of the inputs in fp32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import ampgrad
from tests.autocast.oracles import find, flops, normal, operand_dtypes, run
from tests.support import make_mesh

LARGE = np.full((2, 2), 300, np.float16)  # Its square is 180,000.


def assert_as_in_fp32(fn, x, **settings):
    def both_passes(fn):
        return lambda x: jax.value_and_grad(lambda x: fn(x).ravel()[0])(x)

    actual = run(both_passes(ampgrad.autocast(fn, jnp.float16, **settings)), x)
    expected = run(both_passes(fn), x.astype(np.float32))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == x.dtype
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours.astype(np.float32), theirs, rtol=4e-3)


def test_log_sum_exp_written_out():
    def fn(x, w):
        return jnp.log(jnp.sum(jnp.exp(x @ w)))

    x, w = np.ones((2, 4), np.float16), np.full((4, 4), 3, np.float16)
    step = jax.value_and_grad(ampgrad.autocast(fn, jnp.float16), 1)
    value, gradient = run(step, x, w)
    assert (value.dtype, value) == (np.float16, np.float16(12 + np.log(8)))
    np.testing.assert_array_equal(gradient, 0.25)
    assert set(flops(step, x, w)) == {2}


SENSITIVE = {
    "norm": jnp.linalg.norm,
    "rms norm": lambda x: x * lax.rsqrt(jnp.mean(x**2) + 1e-3) + x,
    "sum of products": lambda x: jnp.sqrt(jnp.sum(x * x.T)),
    "inner product": lambda x: jnp.sqrt(x[0] @ x[1]),
    "sum, then a division": lambda x: jnp.tile(x, 64).sum() / 1024,
    "standard deviation": lambda x: jnp.sqrt(jnp.var(jnp.stack([x, -x]))),
    "saturated sigmoid": lambda x: jnp.log(1 - lax.logistic(x / 36)),
    "through a custom rule": lambda x: jnp.log(jax.nn.softplus(jax.nn.relu(jnp.exp(x / 25)))),
    "in a loop": lambda x: lax.map(jnp.linalg.norm, x),
    "segments": lambda x: jnp.log(jax.ops.segment_sum(jnp.tile(x[0], 128), np.zeros(256, int), 1)),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_sensitive_operations_run_in_fp32(name):
    assert_as_in_fp32(SENSITIVE[name], LARGE)


@jax.custom_vjp
def square(x):
    return x @ x


square.defvjp(lambda x: (x @ x, x), lambda x, ct: (3 * ct @ x,))

REGIONS = {
    "matmul": lambda x: jnp.sqrt(x @ x),
    "softmax": lambda x: jax.nn.softmax(x @ x) + x,
    "scan": lambda x: jnp.sqrt(lax.scan(lambda h, _: (h @ x, None), x, length=1)[0]),
    "cond": lambda x: jnp.sqrt(lax.cond(x[0, 0] > 0, lambda x: x @ x, jnp.ones_like, x)),
    "checkpoint": lambda x: jax.checkpoint(jnp.sqrt)(x @ x),
    "custom_vjp": lambda x: jnp.sqrt(square(x)),
    "shard_map": lambda x: jnp.sqrt(
        jax.shard_map(
            lambda x: lax.psum(x.T @ x, "d"),
            mesh=make_mesh((2,), ("d",)),
            in_specs=P("d"),
            out_specs=P(),
        )(x)
    ),
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_widens_its_inputs(name):
    assert_as_in_fp32(ampgrad.keep_fp32(REGIONS[name]), LARGE)


@pytest.mark.parametrize("settings", [{"fp32_scopes": "gram"}, {"fp32_ops": "dot_general"}])
def test_scopes_and_moved_primitives_widen_their_inputs(settings):
    gram = jax.named_scope("gram")(jnp.matmul)
    assert_as_in_fp32(lambda x: jnp.sqrt(gram(x, x)), LARGE, **settings)


def test_bf16_sums_are_widened_too():
    ones = np.ones(1024, jnp.bfloat16)
    mixed = ampgrad.autocast(lambda x: jnp.cumsum(x)[-2] - 1000)
    assert run(mixed, ones) == 23


@pytest.mark.parametrize("wrap", [lambda fn: fn, ampgrad.keep_fp32])
def test_a_cast_of_an_fp32_value_still_rounds(wrap):
    def rounding_error(x):
        return x - jnp.sqrt(x * x).astype(jnp.float16).astype(jnp.float32)

    assert run(ampgrad.autocast(wrap(rounding_error)), np.float32([2049, 2049]))[0] == 1


def test_the_rest_of_a_16_bit_model_stays_in_16_bits(dtype):
    def fn(x, w, cache):
        for _ in range(2):
            normed = x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True))
            cache = lax.dynamic_update_slice(cache, normed, (0, 0))
            x = x + jax.nn.softmax(x @ cache.T) @ cache @ w
        return x

    args = [normal(0, *shape).astype(dtype) for shape in ((2, 8), (8, 8), (16, 8))]
    mixed = ampgrad.autocast(fn, dtype)
    for primitive in "add", "dynamic_update_slice", "dot_general":
        assert set(operand_dtypes(primitive, mixed, *args)) == {dtype}
    assert set(operand_dtypes("exp", mixed, *args)) == {np.dtype("float32")}
    pullback = jax.eval_shape(lambda *args: jax.vjp(mixed, *args)[1], *args)
    assert {x.dtype for x in jax.tree.leaves(pullback) if x.shape == (2, 16)} == {dtype}


def test_a_primitive_that_the_user_moved_is_not_widened():
    (exp,) = find("exp", ampgrad.autocast(jnp.exp, follow_ops="exp"), LARGE)
    assert exp.invars[0].aval.dtype == np.float16
