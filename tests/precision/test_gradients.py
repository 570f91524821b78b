import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import INF, SGD, assert_close, normal


def state_with(scale):
    return ampgrad.static_loss_scale(SGD, scale).init(0.0)


def test_a_gradient_below_fp16_range_comes_back_in_fp32():
    def loss(param):
        return 1e-8 * param.astype(jnp.float32)

    assert jax.grad(loss)(jnp.float16(1)) == 0
    value, grad = ampgrad.value_and_grad(loss, state_with(2**15))(jnp.float16(1))
    assert (value, grad.dtype) == (np.float32(1e-8), jnp.float32)
    assert_close(grad, 1e-8, rtol=1e-3, atol=0)


def test_loss_and_aux_are_returned_untouched_even_if_the_scaled_loss_overflows():
    def loss(x, y, *, shift):
        return x * y + shift, {"note": y}

    differentiate = ampgrad.value_and_grad(loss, state_with(2**20), has_aux=True, argnums=(0, 1))
    assert differentiate(2.0, 3.0, shift=2.0**120) == ((2.0**120, {"note": 3}), (3, 2))


@pytest.mark.parametrize("scale", [2.0**-100, 3.0, 2.0**64, 2.0**65, 2.0**127, 3e38])
def test_unscale_is_right_across_fp32s_range(scale):
    grads = np.clip(normal(0, 1000), -1, 1)
    assert_close(jax.jit(ampgrad.unscale)(grads * np.float32(scale), state_with(scale)), grads)


def test_unscale_turns_inf_into_nan_and_leaves_other_leaves_alone():
    others = {"int": 3, "float0": np.zeros(2, jax.dtypes.float0), "none": None}
    grads = {"half": jnp.float16([INF, -INF, 1]), "huge": 3e38, "complex": 1j} | others
    unscaled = ampgrad.unscale(grads, state_with(0.5))
    np.testing.assert_array_equal(unscaled["half"], np.float32([np.nan, np.nan, 2]), strict=True)
    assert jnp.isnan(unscaled["huge"])
    assert unscaled["complex"] == 2j
    assert all(unscaled[name] is leaf for name, leaf in others.items())


def test_an_fp16_loss_is_scaled_in_fp32():
    assert ampgrad.scale_loss(jnp.float16(8), state_with(2**15)) == 2**18


def test_the_smallest_of_several_scales_is_used():
    parts = {"a": ampgrad.static_loss_scale(SGD, 64), "b": ampgrad.static_loss_scale(SGD, 4)}
    state = optax.partition(parts, {"a": "a", "b": "b"}).init({"a": 0.0, "b": 0.0})
    assert ampgrad.scale_loss(1.0, state) == 4


@pytest.mark.parametrize("use", [ampgrad.value_and_grad, ampgrad.scale_loss, ampgrad.unscale])
def test_a_state_without_a_scale_is_refused(use):
    with pytest.raises(ValueError, match="no loss scale"):
        use(jnp.sum, ampgrad.accumulate(SGD, 2).init(0.0))


@pytest.mark.parametrize(("fun", "has_aux"), [(lambda p: (p, p), False), (lambda p: p, True)])
def test_a_wrong_has_aux_is_named(fun, has_aux):
    with pytest.raises(TypeError, match="has_aux"):
        ampgrad.value_and_grad(fun, state_with(2), has_aux=has_aux)(1.0)


def test_composes_with_optax_microbatch():
    def summed(param, rows):
        return ampgrad.value_and_grad(lambda p: (p * rows).sum(), state_with(8))(param)

    in_pieces = optax.microbatch(summed, argnums=1, microbatch_size=2)
    assert in_pieces(2.0, jnp.arange(4.0)) == (12, 6)
