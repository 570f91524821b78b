"""Regions that stay in fp32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ampgrad
from tests.autocast.oracles import MATMULS, Case, find, flops, normal, operand_dtypes, run
from tests.autocast.test_nested import NESTED

X, W = normal(0, 8, 16), normal(1, 16, 16, scale=0.25)
ONE_MATMUL = 2 * 8 * 16 * 16
HIGHEST = (lax.Precision.HIGHEST,) * 2


def overflowing(w, x):
    return (1e5 * x) @ w / 1e5


def with_block(w, x):
    with ampgrad.keep_fp32():
        return overflowing(w, x)


MARKED = {
    "with": with_block,
    "decorator": ampgrad.keep_fp32()(overflowing),
    "bare decorator around jit": ampgrad.keep_fp32(jax.jit(overflowing)),
    "inside jit and vmap": jax.jit(jax.vmap(with_block, (None, 0))),
    "inside scan": lambda w, x: lax.map(lambda x: with_block(w, x), x[None]),
    "around scan": ampgrad.keep_fp32(lambda w, x: lax.map(lambda x: overflowing(w, x), x[None])),
}


@pytest.mark.parametrize("name", MARKED)
def test_marked_regions(name):
    def loss(w, x):
        return jnp.mean((MARKED[name](w, x @ w) @ w) ** 2)

    Case(loss, W, X, fp32_flops=3 * ONE_MATMUL).check(jnp.dtype("float16"))


def test_the_mark_survives_a_gradient_inside():
    fn = ampgrad.autocast(jax.value_and_grad(lambda w: with_block(w, X @ w).std()))
    assert flops(fn, W) == {2: 2 * ONE_MATMUL, 4: 3 * ONE_MATMUL}


def test_a_marked_function_gives_the_bits_of_fp32(dtype):
    def fn(w, x):
        return jax.nn.softmax(x @ w) @ w

    mixed = ampgrad.autocast(ampgrad.keep_fp32(fn), dtype)
    np.testing.assert_array_equal(run(mixed, W, X), run(fn, W, X))


def precisions(fn, *args):
    matmuls = [eqn for name in MATMULS for eqn in find(name, fn, *args)]
    return [eqn.params["precision"] for eqn in matmuls]


KEPT = {
    **{name: NESTED[name] for name in ("scan", "switch", "checkpoint", "custom_jvp", "shard_map")},
    "custom_vjp": NESTED["custom_vjp with a matmul only backward"],
    "convolution": lambda w, x: lax.conv(x[..., None], w[..., None], (1,), "SAME"),
}


@pytest.mark.parametrize("name", KEPT)
def test_matmuls_in_a_region_ask_for_fp32_in_both_passes(name):
    mixed = ampgrad.autocast(ampgrad.keep_fp32(lambda w, x: KEPT[name](w, x).sum()))
    assert set(precisions(jax.value_and_grad(mixed, (0, 1)), W, X)) == {HIGHEST}


def test_every_way_to_stay_in_fp32_asks_for_it():
    head = jax.named_scope("head")(jnp.matmul)
    for mixed, x in (
        (ampgrad.autocast(head, fp32_scopes="head"), X),
        (ampgrad.autocast(head, fp32_ops="dot_general"), X),
        (ampgrad.autocast(head), X[:, :1]),
    ):
        assert precisions(mixed, x, W[: x.shape[1]]) == [HIGHEST]


def test_a_region_keeps_a_precision_that_is_named_and_asks_for_none_without_autocast():
    named = ampgrad.keep_fp32(lambda x, w: jnp.matmul(x, w, precision="high"))
    assert precisions(ampgrad.autocast(named), X, W) == [(lax.Precision.HIGH,) * 2]
    assert precisions(ampgrad.keep_fp32(jnp.matmul), X, W) == [None]


def test_a_jitted_function_can_run_both_ways():
    matmul = jax.jit(lambda w, x: x @ w)
    fn = ampgrad.autocast(lambda w, x: matmul(w, ampgrad.keep_fp32(matmul)(w, matmul(w, x))))
    assert [d.itemsize for d in operand_dtypes("dot_general", fn, W, X)] == [2, 4, 2]


def test_an_outer_autocast_respects_an_inner_ones_scopes():
    head = jax.named_scope("head")(jnp.matmul)
    inner = ampgrad.autocast(lambda w, x: head(x @ w, w), "float16", fp32_scopes="head")
    outer = ampgrad.autocast(lambda w, x: inner(w, x) @ w, "bfloat16")
    assert operand_dtypes("dot_general", outer, W, X) == [jnp.float16, jnp.float32, jnp.bfloat16]


def test_only_functions_can_be_marked():
    with pytest.raises(TypeError, match="fn='head'"):
        ampgrad.keep_fp32("head")
