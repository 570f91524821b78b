"""No gradient is summed in 16 bits, where 256 + 1 is 256."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ampgrad
from tests.support import AXIS, SGD, assert_close, make_mesh
from tests.window.models import Model, make_batch, make_params
from tests.window.oracle import STATE, compile_noted, plain_loop, window

USES = 8192
WAYS = pytest.mark.parametrize(
    "settings",
    [{}, *({"microbatches": 4, "together": size} for size in ("auto", 2, 1, None))],
    ids=["alone", "auto", "2", "1", "None"],
)
DTYPES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def mean(x):
    return x.astype(jnp.float32).mean()


def looked_up(w, tokens):
    return mean(w[tokens])


def looped(w, tokens):
    return mean(lax.scan(lambda _, x: (None, w[0] * (x + 1).astype(w.dtype)), None, tokens)[1])


def carried(w, tokens):
    """As `nnx.scan` does with a model in its carry."""
    body = jax.checkpoint(lambda w, x: (w, jnp.sin(w[0] - 1) * (x + 1).astype(w.dtype)))
    return mean(lax.scan(body, w, tokens)[1])


def in_a_shard_map(w, tokens):
    mapped = jax.shard_map(looked_up, mesh=make_mesh((1,)), in_specs=jax.P(), out_specs=jax.P())
    return mapped(w, tokens)


# The gradient of each is 1 at w[0, 0].
USERS = {
    "embedding": looked_up,
    "take": lambda w, tokens: mean(jnp.take(w * 2, tokens, axis=0)) / 2,
    "bias": lambda w, tokens: mean(tokens.astype(w.dtype) + w[0]),
    "loop": looped,
    "nested loops": lambda w, t: mean(lax.map(lambda x: looped(w, x), t.reshape(-1, 2))),
    "carried": carried,
    "changed first": lambda w, tokens: looped(jnp.exp(w - 1), tokens),
    "lookup in a loop": lambda w, t: mean(lax.map(lambda x: w[x], t)),
    "recomputed": jax.checkpoint(looked_up),
    "branch": lambda w, t: lax.cond(t[0] == 0, looped, looked_up, w, t),
    "shard_map": in_a_shard_map,
}


@WAYS
@DTYPES
@pytest.mark.parametrize("user", USERS)
def test_a_weight_that_is_used_many_times(user, dtype, settings):
    differentiate = jax.jit(ampgrad.value_and_grad(USERS[user], STATE, **settings))
    _, grad = differentiate(np.ones((3, 1), dtype), np.zeros(USES, np.int32))
    assert_close(grad, np.float32([[1], [0], [0]]))


@pytest.mark.parametrize("count", [None, 4])
def test_a_loss_with_side_effects_is_summed_in_fp32_too(count):
    def loss(w, tokens):
        return jax.debug.callback(lambda: None) or looped(w, tokens)

    args = np.ones((3, 1), jnp.bfloat16), np.zeros(USES, np.int32)
    assert jax.jit(window(loss, count))(*args)[1][0, 0] == 1


@WAYS
def test_a_weight_that_python_reuses(settings):
    def loss(w, x):
        return sum(mean(w * x) * (1 if index == 5 else 2**-9) for index in range(9))

    differentiate = jax.jit(ampgrad.value_and_grad(loss, STATE, **settings))
    assert differentiate(jnp.bfloat16(1), np.ones(4, jnp.bfloat16))[1] == 1 + 2**-6


@DTYPES
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_linen_embed_with_cast_params_and_autocast(wrap, dtype):
    embed, tokens = nn.Embed(3, 1), np.zeros(USES, np.int32)
    params = ampgrad.cast_params({"params": {"embedding": jnp.ones((3, 1))}}, dtype)
    loss = ampgrad.autocast(lambda p, tokens: embed.apply(p, tokens).mean(), dtype)
    differentiate = ampgrad.value_and_grad(loss, ampgrad.mixed_precision(SGD).init(params))
    assert wrap(differentiate)(params, tokens)[1]["params"]["embedding"][0, 0] == 1


@pytest.mark.slow
def test_outside_jit_a_loss_may_branch_on_its_values():
    def loss(w, tokens):
        return looked_up(w, tokens) * (2 if w.sum() > 0 and tokens.max() == 0 else 3)

    w, tokens = jnp.ones((3, 1), jnp.bfloat16), jnp.zeros(USES, jnp.int32)
    differentiate = ampgrad.value_and_grad(loss, STATE)
    assert differentiate(w, tokens)[1][0, 0] == 2
    assert jax.grad(lambda w: differentiate(w, tokens[:2])[0])(w)[0, 0] == 2


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_without_micro_batches_the_loss_gets_its_arguments_as_they_are(wrap):
    def loss(w, batch, seen, names):
        first, second = batch.values()
        seen.append(names["a"])
        return w * (first - second)

    def step(w, seen):
        return window(loss, None)(w, {"z": 5.0, "a": 2.0}, seen, {0: "x", "a": "y"})

    seen = []
    assert wrap(lambda w: step(w, seen))(jnp.bfloat16(1)) == (3, 3)
    assert seen == ["y"]


def test_outside_jit_an_inner_jit_runs_on_every_call():
    counter = jax.new_ref(jnp.float32(0))

    @jax.jit
    def count():
        counter[...] += 1
        return counter[...]

    differentiate = window(lambda w: w * count(), None)
    assert [differentiate(jnp.bfloat16(1))[1] for _ in range(3)] == [1, 2, 3]


def test_each_replica_sums_in_fp32():
    mesh, w = make_mesh(), jnp.ones((3, 1), jnp.bfloat16)
    mapped = ampgrad.per_replica(window(looked_up, None), mesh, AXIS, in_axes=(None, 0))
    assert_close(jax.jit(mapped)(w, np.zeros((4, USES), np.int32))[1][:, 0, 0], np.ones(4))


def test_fp16_matmuls_add_up_past_its_range(platform):
    def loss(w, x):
        return (x @ w).astype(jnp.float32).sum()

    x = np.full((8, 2), 10_000, np.float16)  # Each micro-batch's scaled gradient is 40,000.
    _, grad = jax.jit(window(loss, 8, together=8))(np.zeros((2, 2), np.float16), x)
    assert_close(grad, np.full((2, 2), 10_000))


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@DTYPES
@pytest.mark.parametrize("together", [4, 2, 1])
@pytest.mark.parametrize("stack", ["recomputed", "unrolled", "two passes"])
@pytest.mark.quick_cases("recomputed-4-bfloat16", "unrolled-1-float16")
def test_a_16_bit_model_is_as_near_to_fp32_as_the_plain_loop(stack, together, dtype):
    model, key = Model(("bias", "shared", "heads"), stack, "tied"), jax.random.key(0)
    params, batch = jax.tree.map(lambda x: x.astype(dtype), make_params()), make_batch(16, 9)
    differentiate = window(model, 4, together=together, has_aux=True)
    compiled, notes = compile_noted(differentiate, params, batch, key)
    exact = plain_loop(model, jax.tree.map(np.float32, params), batch, 4, key)
    assert "chunks" in notes
    ours, plain = compiled(params, batch, key), plain_loop(model, params, batch, 4, key)
    errors = [optax.tree.norm(optax.tree.sub(x[1], exact[1])) for x in (ours, plain)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize(("dtype", "error"), [(jnp.bfloat16, 2**-9), (jnp.float32, 0)])
def test_a_complete_gradient_is_rounded_only_to_its_params_dtype(dtype, error):
    def loss(w, x):
        return (x @ w.astype(x.dtype)).astype(jnp.float32).sum()

    x = np.repeat([[1], [2**-9]], 256, 1).astype(jnp.bfloat16)
    _, grad = jax.jit(window(loss, 2, together=2))(np.zeros((256, 256), dtype), x)
    assert_close(grad, np.full((256, 256), 0.5 + 2**-10), 0, error)
