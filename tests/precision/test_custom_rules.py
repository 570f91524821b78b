"""Whatever a custom rule does with its cotangent, the loss scale does not show in the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.support import SGD, assert_close, normal

RULES = {
    "adds": lambda g, x: g + x / 4,
    "replaces": lambda g, x: jnp.full_like(g, 3),
    "clips": lambda g, x: jnp.clip(g, -0.01, 0.01),
    "clips by norm": lambda g, x: g / jnp.maximum(1, 20 * jnp.linalg.norm(g.astype(float))),
    "normalises": lambda g, x: g / (jnp.abs(g).max() + 0.01),
    "thresholds": lambda g, x: jnp.where(jnp.abs(g) > 0.02, g, 0),
    "signs": lambda g, x: jnp.sign(g),
    "squashes": lambda g, x: jnp.tanh(20 * g),
    "rounds": lambda g, x: (g * 64).astype(int) / 64,
    "reverses": lambda g, x: -g,
}
WITHOUT_FP16 = {
    "iterates": lambda g, x: jax.lax.while_loop(
        lambda carry: carry[0] < 3, lambda carry: (carry[0] + 1, carry[1] / 2 + x), (0, g)
    )[1],
    "calls back": lambda g, x: jax.pure_callback(lambda g: g + 1, g, g, vmap_method="sequential"),
    "multiplies": lambda g, x: jnp.cumprod(g, 1),
}


def with_rule(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(g, x).astype(g.dtype),))
    return identity


def over_devices(layer, x, ws):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "rows")
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
    return jax.shard_map(layer, mesh=mesh, **specs)(x, ws[0])


PLACES = {
    "plain": lambda layer, x, ws: layer(x, ws[0]),
    "scan": lambda layer, x, ws: jax.lax.scan(
        lambda x, w: (jax.checkpoint(layer)(x, w), None), x, ws
    )[0],
    "cond": lambda layer, x, ws: jax.lax.cond(x.sum() < 99, layer, lambda x, w: x, x, ws[0]),
    "shard_map": over_devices,
}


@pytest.mark.quick_cases("adds", "clips by norm")
@pytest.mark.parametrize(
    ("rule", "place", "dtype", "microbatches"),
    [
        *((rule, "plain", jnp.float16, None) for rule in RULES),
        *((rule, "plain", jnp.float32, 2) for rule in WITHOUT_FP16),
        *(("adds", place, jnp.float32, 2) for place in PLACES),
        *(("clips", place, jnp.float16, 2) for place in PLACES),
        *(("normalises", place, jnp.float32, None) for place in PLACES),
    ],
)
def test_the_gradient_is_that_of_the_unscaled_loss(rule, place, dtype, microbatches):
    identity = with_rule((RULES | WITHOUT_FP16)[rule])

    def loss(ws, x):
        y = PLACES[place](lambda x, w: jnp.tanh(identity(x @ w)), x, ws)
        return jnp.mean(y.astype(jnp.float32) ** 2)

    ws, x = (normal(0, 2, 3, 3) / 2).astype(dtype), normal(1, 8, 3).astype(dtype)
    parts = np.split(x, microbatches or 1)
    expected = np.mean([jax.jit(jax.grad(loss))(ws, part) for part in parts], 0, np.float32)
    step = jax.jit(
        lambda state: ampgrad.value_and_grad(loss, state, microbatches=microbatches)(ws, x)
    )
    _, grads = step(ampgrad.static_loss_scale(SGD, 512).init(ws))
    assert_close(
        grads, expected, atol=np.abs(expected).max() * (1e-2 if dtype == jnp.float16 else 1e-5)
    )


@pytest.mark.parametrize("rule", [lambda g, x: g + 3, lambda g, x: np.float32(3)])
@pytest.mark.parametrize("branches", [False, True])
def test_a_gradient_of_3_stays_3_outside_jit(rule, branches):
    def loss(p):
        return 0 * with_rule(rule)(p) if not branches or p > 0 else p

    p = jnp.float32(1)
    assert ampgrad.value_and_grad(loss, ampgrad.mixed_precision(SGD).init(p))(p)[1] == 3


@pytest.mark.slow
def test_a_balance_term_beside_a_quantized_backward_pass():
    def quantized(g, x):
        step = 2 ** (jnp.ceil(jnp.log2(jnp.abs(g).max())) - 6)
        return jnp.clip(jnp.round(g / step), -127, 127).astype(jnp.int8) * step

    def loss(p):
        return jnp.sum(with_rule(quantized)(with_rule(RULES["adds"])(p)) ** 2)

    p = jnp.asarray(normal(0, 16))
    _, grads = ampgrad.value_and_grad(loss, ampgrad.mixed_precision(SGD).init(p))(p)
    assert_close(grads, jax.grad(loss)(p))
