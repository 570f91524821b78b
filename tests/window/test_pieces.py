"""`in_pieces` against the whole batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import AXIS, ON_BOTH_MESHES, make_mesh, normal
from tests.window.oracle import STATE, assert_near, temporaries

PARAMS = {"up": normal(0, 5, 9), "down": normal(1, 9, 3)}
QUERIES, ANSWERS = normal(2, 2, 16, 5)


def encode(params, rows):
    return jnp.tanh(rows @ params["up"]) @ params["down"]


def contrast(encode):
    def loss(params, queries, answers):
        answers = encode(params, answers)
        if any(jax.typeof(answers).sharding.spec):
            answers = jax.reshard(answers, jax.P())
        scores = encode(params, queries) @ answers.T
        return optax.softmax_cross_entropy(scores, np.eye(len(scores), dtype=np.float32)).mean()

    return loss


@pytest.mark.parametrize("pieces", [1, 4, np.int64(16)])
def test_a_contrastive_loss_has_the_whole_batchs_gradient(pieces):
    ours = ampgrad.value_and_grad(contrast(ampgrad.in_pieces(encode, pieces)), STATE)
    expected = jax.jit(jax.value_and_grad(contrast(encode)))(PARAMS, QUERIES, ANSWERS)
    assert_near(jax.jit(ours)(PARAMS, QUERIES, ANSWERS), expected)


def test_it_keeps_one_pieces_activations():
    params, rows = {"up": normal(0, 4, 8192), "down": normal(1, 8192, 4)}, normal(2, 256, 4)

    def peak(encode):
        return temporaries(jax.jit(jax.grad(contrast(encode))).lower(params, rows, rows).compile())

    assert peak(ampgrad.in_pieces(encode, 16)) < peak(encode) / 8


def test_under_jax_grad_16_bit_params_are_summed_in_fp32():
    scale = ampgrad.in_pieces(lambda w, rows: w * rows, 1024)
    gradient = jax.grad(lambda w: scale(w, jnp.ones(1024, w.dtype)).astype(jnp.float32).sum())
    assert jax.jit(gradient)(jnp.bfloat16(1)) == 1024


def test_rows_may_lie_along_any_axis_of_the_batch_and_the_results():
    def fn(w, columns, gain, *, power):
        return {"columns": gain * (w @ columns) ** power, "rows": columns.T, "name": "text"}

    args = normal(0, 16, 5), QUERIES.T, normal(1, 16, 1)
    actual, expected = (
        f(*args, power=2) for f in (ampgrad.in_pieces(fn, 4, in_axes=(1, None)), fn)
    )
    assert actual.pop("name") == expected.pop("name")
    assert_near(actual, expected)


def test_each_piece_has_its_own_key_in_both_passes():
    drop = ampgrad.in_pieces(lambda w, rows, key: w * rows * jax.random.normal(key, rows.shape), 4)
    key = jax.random.key(0)
    noise = np.concatenate([jax.random.normal(x, (2,)) for x in jax.random.split(key, 4)])
    ours = jax.jit(jax.value_and_grad(lambda w: (drop(w, np.ones(8), key) ** 2).sum() / 2))
    assert_near(ours(1.0), ((noise**2).sum() / 2, (noise**2).sum()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nnx_dropout_advances_from_piece_to_piece(dtype):
    @nnx.jit
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(5, 3, param_dtype=dtype, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    def by_hand(model, rows):
        return jnp.concatenate([model(x) for x in jnp.split(rows, 4)])

    ours, plain, pieced = make(), make(), ampgrad.in_pieces(lambda model, rows: model(rows), 4)
    actual = nnx.jit(nnx.grad(contrast(pieced)))(ours, QUERIES, ANSWERS)
    expected = nnx.jit(nnx.grad(contrast(by_hand)))(plain, QUERIES, ANSWERS)
    assert_near(actual, expected, 1e-4 if dtype == jnp.float32 else 2e-2)
    assert ours.layers[1].rngs.count[...] == plain.layers[1].rngs.count[...] == 8


@pytest.mark.slow
def test_equinox_with_autocast():
    def fn(model, rows):
        return jax.vmap(model)(rows)

    model = eqx.nn.MLP(5, 3, 4, 1, key=jax.random.key(0))
    losses = (ampgrad.autocast(contrast(f), jnp.float16) for f in (ampgrad.in_pieces(fn, 4), fn))
    assert_near(
        *(eqx.filter_jit(eqx.filter_grad(f))(model, QUERIES, ANSWERS) for f in losses), 1e-2
    )


@ON_BOTH_MESHES
def test_a_sharded_batch(axis_type):
    with jax.set_mesh(make_mesh(axis_type=axis_type)):
        batch = jax.device_put((QUERIES, ANSWERS), jax.P(AXIS))
        actual = jax.device_get(
            jax.jit(jax.grad(contrast(ampgrad.in_pieces(encode, 2))))(PARAMS, *batch)
        )
    assert_near(actual, jax.jit(jax.grad(contrast(encode)))(PARAMS, QUERIES, ANSWERS))


@pytest.mark.parametrize(
    ("fn", "pieces", "message"),
    [
        (3, 2, "fn is a int"),
        (encode, 0, "pieces=0"),
        (encode, 3, r"args\[1\] has shape \(16, 5\).* 3 equal"),
        (lambda p, x: {"mean": encode(p, x).mean(0)}, 2, r"result\['mean'\] .* no one axis"),
        (lambda p, x: x @ x.T, 2, r"\(16, 16\) for the whole batch and \(8, 8\)"),
    ],
)
def test_mistakes_are_named(fn, pieces, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ampgrad.in_pieces(fn, pieces)(PARAMS, QUERIES)
