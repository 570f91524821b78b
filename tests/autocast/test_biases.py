"""The bias add between a matmul and GELU or tanh, whose gradient arrives in 16 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import ampgrad
from tests.autocast.oracles import Case, errors, find, normal, run
from tests.support import AXIS, make_mesh

X = normal(0, 8, 16)
PARAMS = normal(1, 16, 16, scale=0.25), normal(2, 16), normal(3, 16, 16, scale=0.25)


def layer(params, x, activation=jax.nn.gelu):
    first, bias, second = params
    return activation(x @ first + bias) @ second


def loss(params, x, layer=layer):
    return jnp.mean(layer(params, x) ** 2)


def rounded_gradients(fn, **settings):
    """The dtypes of the arrays that the compiler is made to store for a bias."""
    step = jax.grad(ampgrad.autocast(functools.partial(loss, layer=fn), **settings))
    return [eqn.invars[0].aval.dtype for eqn in find("optimization_barrier", step, PARAMS, X)]


def with_activation(activation):
    return functools.partial(layer, activation=activation)


ROUNDED = {
    "gelu": layer,
    "exact gelu": with_activation(functools.partial(jax.nn.gelu, approximate=False)),
    "tanh": with_activation(jnp.tanh),
    "checkpoint": jax.checkpoint(layer),
    "scan": lambda params, x: lax.map(lambda x: layer(params, x), x.reshape(2, 4, 16)),
    "vmap": jax.vmap(layer, (None, 0)),
}
UNCHANGED = {
    "relu": with_activation(jax.nn.relu),
    "silu": with_activation(jax.nn.silu),
    "residual": lambda p, x: (y := x @ p[0] + p[1]) + jnp.tanh(y) @ p[2],
    "norm": with_activation(lambda x: jax.nn.standardize(jnp.tanh(x))),
    "fp32 activation": with_activation(ampgrad.keep_fp32(jnp.tanh)),
    "fp32 matmul": lambda p, x: ampgrad.keep_fp32(jnp.matmul)(jnp.tanh(x @ p[0] + p[1]), p[2]),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_the_gradient_is_stored_in_16_bits(name):
    assert rounded_gradients(ROUNDED[name]) == [jnp.bfloat16]
    Case(functools.partial(loss, layer=ROUNDED[name]), PARAMS, X).check(jnp.dtype("bfloat16"))


@pytest.mark.parametrize("name", UNCHANGED)
def test_other_adds_are_left_alone(name):
    assert not rounded_gradients(UNCHANGED[name])


def test_the_settings_apply():
    assert rounded_gradients(layer, dtype=jnp.float16, recompute=False) == [jnp.float16]
    assert not rounded_gradients(layer, fp32_ops="add")


def test_the_bias_itself_is_never_rounded():
    """In fp16 these biases would be infinite, and the result NaN."""
    params = PARAMS[0], np.full(16, -1e9, np.float32), PARAMS[2]
    fn = with_activation(lambda x: jnp.tanh(x * 1e-9))
    assert rounded_gradients(fn)
    actual = run(ampgrad.autocast(fn, jnp.float16), params, X)
    np.testing.assert_allclose(actual, fn(params, X), atol=2e-3)


def test_the_gradient_is_summed_in_fp32(dtype):
    """Each row adds exactly 1. A 16-bit sum stalls at 256 or 2,048, and cannot hold the total."""
    rows, eye = 70_001, np.eye(2, dtype=np.float32)
    mixed = ampgrad.autocast(lambda b, x: layer((eye, b, eye), x, jnp.tanh).sum(), dtype)
    args = np.zeros(2, np.float32), np.zeros((rows, 2), np.float32)
    assert find("optimization_barrier", jax.grad(mixed), *args)
    assert run(jax.grad(mixed), *args).tolist() == [rows, rows]


def sharded(fn):
    specs = {"in_specs": (jax.P(), jax.P(AXIS)), "out_specs": jax.P()}
    return jax.shard_map(lambda *args: lax.pmean(fn(*args), AXIS), mesh=make_mesh(), **specs)


TRANSFORMS = {
    "jvp": lambda fn: lambda p, x: jax.jvp(lambda p: fn(p, x), (p,), (p,)),
    "second derivative": lambda fn: jax.value_and_grad(
        lambda p, x: jnp.sum(jax.grad(fn)(p, x)[1] ** 2)
    ),
    "vmap": lambda fn: lambda p, x: jax.vmap(jax.value_and_grad(fn), (None, 0))(p, x[None]),
    "shard_map": lambda fn: jax.value_and_grad(sharded(fn)),
    "autocast": lambda fn: jax.value_and_grad(fn if fn is loss else ampgrad.autocast(fn)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_other_transformations(name):
    actual, expected = (
        run(TRANSFORMS[name](fn), PARAMS, X) for fn in (ampgrad.autocast(loss, jnp.float16), loss)
    )
    assert max(errors(actual, expected)) < 5e-3


def test_on_an_explicit_mesh():
    expected = run(jax.value_and_grad(loss), PARAMS, X)
    with jax.set_mesh(make_mesh(axis_type=AxisType.Explicit)):
        step = jax.value_and_grad(ampgrad.autocast(loss, jnp.float16))
        actual = run(step, PARAMS, jax.device_put(X, jax.P(AXIS)))
    assert max(errors(actual, expected)) < 5e-3
