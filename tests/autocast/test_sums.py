"""Under autocast, no sum is made in 16 bits, whoever takes the gradient."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import ampgrad
from tests.autocast.oracles import find, narrow_sums, operand_dtypes, run
from tests.support import SGD, make_mesh
from tests.window.test_sums import USERS, USES, looked_up, mean

TOKENS = np.zeros(USES, np.int32)


def spread(w, tokens):
    return tokens.astype(w.dtype)[:, None] + 1


def in_shards(fn, **settings):
    def loss(w, tokens):
        specs = {"in_specs": (P(), P("d")), "out_specs": P("d")}
        mapped = jax.shard_map(fn, mesh=make_mesh((4,), ("d",)), **specs, **settings)
        return mean(mapped(w, tokens))

    return loss


@jax.custom_vjp
def with_a_rule(w, tokens):
    return w[tokens]


with_a_rule.defvjp(
    lambda w, tokens: (w[tokens], tokens),
    lambda tokens, ct: (jnp.zeros((3, 1), ct.dtype).at[tokens].add(ct), None),
)


def with_tangents(w, tokens):
    lookup = jax.custom_jvp(lambda w: (w @ jnp.ones((1, 2), w.dtype))[TOKENS])
    lookup.defjvp(lambda ws, ts: (lookup(*ws), (ts[0] @ jnp.ones((1, 2), w.dtype))[TOKENS]))
    return mean(lookup(w))


def pooled(w, tokens):
    row = jnp.pad(w[0], 511)
    return mean(lax.reduce_window(row, -np.inf, lax.max, (512,), (1,), "VALID"))


# The gradient of each is 1 at w[0, 0].
GRADIENTS = USERS | {
    "take_along_axis": lambda w, t: mean(jnp.take_along_axis(w, t[:, None], 0)),
    "rows of a product": lambda w, t: mean((w @ w[:1])[t]) / 2,
    "gain": lambda w, t: mean(spread(w, t) * w[0]),
    "divisor": lambda w, t: -mean(spread(w, t) / w[0]),
    "floor": lambda w, t: mean(jnp.maximum(spread(w, t) - 1, w[0])),
    "where": lambda w, t: mean(jnp.where(t == 0, w[0], 0)),
    "broadcast": lambda w, t: mean(jnp.broadcast_to(w[0], t.shape)),
    "tile": lambda w, t: mean(jnp.tile(w[0], len(t))),
    "repeat": lambda w, t: mean(jnp.repeat(w[0], len(t))),
    "padding": lambda w, t: mean(lax.pad(w[0], w[0, 0], [(len(t) - 1, 0, 0)])),
    "ties": lambda w, t: mean(jnp.max(spread(w, t) * w[0])),
    "pooling": pooled,
    "python loop": lambda w, t: (
        sum(mean(w[0] * (1 if i == 8 else 2**-10)) for i in range(17)) - mean(w[0]) / 64
    ),
    "one-hot": lambda w, t: mean(
        jax.nn.one_hot(t, 3, dtype=w.dtype) @ w @ lax.stop_gradient(w[:1])
    ),
    "custom_vjp": lambda w, t: mean(with_a_rule(w, t)),
    "custom_jvp": with_tangents,
    "shards": in_shards(lambda w, t: w[t]),
    "unchecked shards": in_shards(lambda w, t: w[t], check_vma=False),
}


def assert_no_narrow_sum(fn, *args):
    assert not narrow_sums(jax.make_jaxpr(fn)(*args).jaxpr)
    for name in "scatter-add", "psum", "psum_invariant", "reduce_scatter", "cumsum":
        assert all(x.itemsize == 4 for x in operand_dtypes(name, fn, *args)), name


@pytest.mark.quick_cases("embedding", "gain", "carried", "python loop", "unchecked shards")
@pytest.mark.parametrize("params", ["stored", "cast inside"])
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_of_many_terms(name, params, dtype):
    step = jax.grad(ampgrad.autocast(lambda w, t: GRADIENTS[name](w.astype(dtype), t), dtype))
    w = np.ones((3, 1), dtype if params == "stored" else np.float32)
    assert_no_narrow_sum(step, w, TOKENS)
    assert run(step, w, TOKENS).tolist() == [[1], [0], [0]]


def by_scale_loss(loss):
    state = ampgrad.static_loss_scale(SGD, 8).init(1.0)
    scaled = jax.grad(lambda *args: ampgrad.scale_loss(loss(*args), state))
    return lambda *args: ampgrad.unscale(scaled(*args), state)


def linen_embedding():
    params = {"params": {"embedding": jnp.ones((3, 1))}}
    return params, lambda params, tokens: linen.Embed(3, 1).apply(params, tokens).mean()


def nnx_embedding():
    return nnx.Embed(3, 1, rngs=nnx.Rngs(0)), lambda model, tokens: model(tokens).mean()


def equinox_embedding():
    model = eqx.nn.Embedding(weight=jnp.ones((3, 1)))
    return model, lambda model, tokens: jax.vmap(model)(tokens).mean()


@pytest.mark.quick_cases("linen_embedding")
@pytest.mark.parametrize("is_compiled", [True, False], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("build", "grad"),
    [
        (linen_embedding, jax.grad),
        (linen_embedding, by_scale_loss),
        (nnx_embedding, nnx.grad),
        (equinox_embedding, eqx.filter_grad),
    ],
)
def test_the_embedding_of_each_library(build, grad, is_compiled, dtype):
    model, loss = build()
    step = grad(ampgrad.autocast(loss, dtype))
    step = (
        jax.jit(lambda *args: grad(ampgrad.autocast(loss, dtype))(*args)) if is_compiled else step
    )
    (table,) = jax.tree.leaves(step(ampgrad.cast_params(model, dtype), TOKENS))
    assert table.tolist() == [[1], [0], [0]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, token: w[token],
        lambda w, token: spread(w, token[None])[0] + w[0],
        lambda w, token: spread(w, token[None])[0] * w[0],
        lambda w, token: jnp.concatenate([spread(w, token[None])[0], 2 * w[0]]),
    ],
    ids=["lookup", "bias", "gain", "class token"],
)
def test_a_weight_that_an_outer_vmap_repeats(fn, dtype):
    mapped = jax.vmap(jax.jit(ampgrad.autocast(fn, dtype)), (None, 0))
    step, w = jax.grad(lambda w: mean(mapped(w, TOKENS))), np.ones((3, 1), dtype)
    assert_no_narrow_sum(step, w)
    assert run(step, w).tolist() == [[1], [0], [0]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["embedding", "gain"])
def test_other_derivatives(name, dtype):
    def derivatives(loss, w):
        curvature = jax.grad(lambda w: jax.grad(lambda w: loss(w, TOKENS) ** 2)(w)[0, 0])
        return jax.jvp(lambda w: loss(w, TOKENS), (w,), (w,))[1], curvature(w).astype(jnp.float32)

    w, loss = np.ones((3, 1), dtype), GRADIENTS[name]
    actual = run(lambda w: derivatives(ampgrad.autocast(loss, dtype), w), w)
    expected = run(lambda w: derivatives(loss, w), np.float32(w))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_a_lookup_can_be_transposed(dtype):
    w = np.ones((3, 1), dtype)
    pullback = jax.linear_transpose(ampgrad.autocast(lambda w: looked_up(w, TOKENS[:4]), dtype), w)
    assert pullback(1.0)[0][0, 0] == 1


def total(x, add=jnp.add):
    return lax.scan(lambda total, term: (add(total, term), None), jnp.zeros_like(x[0]), x)[0]


def attended(x):
    """The sum is read by a matmul on every trip, as linear attention's state is."""

    def advance(state, row):
        state += row
        return state, state @ jnp.ones((2, 2), x.dtype) @ x[:2]

    return lax.scan(advance, jnp.zeros_like(x[0]), x)[1][-1] / 4


# Each adds up the rows.
SUMS = {
    "scan": total,
    "checkpoint in a scan": lambda x: total(x, jax.checkpoint(jnp.add)),
    "branch in a scan": lambda x: total(
        x, lambda a, b: lax.cond(b[0] > 0, jnp.add, lambda a, _: a, a, b)
    ),
    "nested scans": lambda x: total(x.reshape(-1, 1, 2), lambda a, b: a + total(b))[0],
    "history of a scan": lambda x: lax.scan(lambda a, b: (a + b, a + b), x[0] * 0, x)[1][-1],
    "while": lambda x: lax.fori_loop(0, jnp.int32(len(x)) + 0, lambda i, a: a + x[i], 0 * x[0]),
    "decay": lambda x: total(x, lambda a, b: a * b + b),
    "fed back": lambda x: total(x, lambda a, b: a + jnp.tanh(a @ (0 * x[:2])) + b),
    "read by a matmul": attended,
    "cumsum": lambda x: jnp.cumsum(x, 0)[-1],
    "segment_sum": lambda x: jax.ops.segment_sum(x, TOKENS[: len(x)], 1)[0],
    "subtraction": lambda x: -jnp.zeros_like(x[:1]).at[TOKENS[: len(x)]].subtract(x)[0],
    "pooling": lambda x: linen.avg_pool(x, (len(x),))[0] * len(x),
    "lax.reduce": lambda x: lax.reduce(x, np.zeros((), x.dtype), lax.add, [0]),
}


@pytest.mark.quick_cases("checkpoint in a scan", "while")
@pytest.mark.parametrize("name", SUMS)
def test_a_forward_sum(name, dtype):
    rows = 4096 if dtype == jnp.float16 and name != "pooling" else 512  # A window is slow.
    mixed, ones = ampgrad.autocast(SUMS[name], dtype), np.ones((rows, 2), dtype)
    result = run(mixed, ones)
    assert (result.dtype, result.tolist()) == (dtype, [rows, rows])
    if name not in ("while", "decay", "fed back", "read by a matmul"):
        np.testing.assert_array_equal(run(jax.grad(lambda x: mean(mixed(x))), ones), 0.5)


def test_a_sum_in_python(dtype):
    terms = np.array([2 / jnp.finfo(dtype).eps, *[1] * 8], dtype)
    assert run(ampgrad.autocast(sum, dtype), terms) == np.float32(terms).sum()


def test_a_residual_stream_is_carried_in_16_bits(dtype):
    def layers(x, stack):
        return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stack)[0]

    args = np.ones((2, 4), dtype), np.ones((3, 4, 4), dtype)
    (scan,) = find("scan", ampgrad.autocast(layers, dtype), *args)
    assert [x.aval.dtype for x in scan.outvars] == [dtype]


@pytest.mark.parametrize("is_cast", [False, True])
def test_a_collective_sums_in_fp32_unless_its_operand_is_cast_for_it(is_cast, dtype):
    mixed = ampgrad.autocast(in_shards(lambda w, x: x + lax.psum(x.astype(dtype), "d")), dtype)
    x = np.ones(4, np.float32 if is_cast else dtype)
    assert operand_dtypes("psum_invariant", mixed, 0.0, x) == [dtype if is_cast else np.float32]


def test_a_mask_beyond_fp16_leaves_an_empty_row_finite():
    mixed = ampgrad.autocast(lambda x, w: jax.nn.softmax(jnp.where(x > 1, x, -1e9)) @ w, "float16")
    np.testing.assert_array_equal(run(mixed, *np.ones((2, 2, 2), np.float16)), 1)
