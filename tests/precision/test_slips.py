"""A natural slip in a call with micro-batches gives the right number, or an error."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.support import SGD, assert_close, normal

STATE = ampgrad.static_loss_scale(SGD, 8).init(0.0)
LABELS = jnp.array([3, 2, 1, 0] * 2)


def in_parts(loss, count=2, **settings):
    return ampgrad.value_and_grad(loss, STATE, microbatches=count, **settings)


def class_weighted(p, labels, table):
    return p * table[labels].mean()


@pytest.mark.parametrize(("classes", "cause"), [(4, "has 8 rows and .* has 4"), (8, "indexes it")])
@pytest.mark.parametrize("way", ["positions", "keyword", "dict", "pieces"])
def test_a_table_is_not_cut_like_the_batch(classes, cause, way):
    table = 1.0 + jnp.arange(classes)
    calls = {
        "positions": lambda: in_parts(class_weighted)(1.0, LABELS, table),
        "keyword": lambda: in_parts(class_weighted, in_axes=(0,))(1.0, LABELS, table=table),
        "dict": lambda: in_parts(lambda p, x: class_weighted(p, **x), in_axes=(0,))(
            1.0, {"labels": LABELS, "table": table}
        ),
        "pieces": lambda: ampgrad.in_pieces(lambda p, i, t: jnp.take(t / 2, i), 2)(
            1.0, LABELS, table
        ),
    }
    with pytest.raises(ValueError, match=f"{cause}.* in_axes"):
        calls[way]()
    assert in_parts(class_weighted, in_axes=(0, None))(1.0, LABELS, table) == (2.5, 2.5)


def test_arrays_with_entries_of_their_own_may_differ_in_length_and_index_each_other():
    nodes, edges = jnp.arange(4.0), jnp.array([0, 1, 1, 1, 0, 0])
    loss, _ = in_parts(class_weighted, in_axes=(0, 0))(1.0, edges, nodes)
    assert_close(loss, np.mean([0, 1, 1, 3, 2, 2]))


def test_rows_may_be_picked_from_and_sorted():
    def loss(p, scores, labels):
        picked = (p * scores)[jnp.arange(len(labels)), labels]
        return picked.mean() + scores[jnp.argsort(labels)].mean()

    scores = jnp.asarray(normal(0, 8, 4))
    assert_close(in_parts(loss)(1.0, scores, LABELS), jax.value_and_grad(loss)(1.0, scores, LABELS))


KEYS = {
    "typed": lambda key, step: key,
    "folded": lambda key, step: jax.random.fold_in(key, step),
    "raw": lambda key, step: jax.random.key_data(key),
    "seeded": lambda key, step: jax.random.PRNGKey(step),
    "stacked": lambda key, step: jax.random.split(key, 3)[1],
}


@pytest.mark.quick_cases("typed", "raw")
@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("together", [None, 2])
@pytest.mark.parametrize("launch", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_key_in_the_closure_gives_each_micro_batch_its_own_mask(kind, together, launch):
    """The layer is recomputed, and the gradient shows that it draws the same mask again."""

    def step(p, rows, key, count):
        raw = jax.random.key_data(key)

        def loss(p, rows):
            own = raw if kind == "raw" else KEYS[kind](key, count)
            layer = jax.checkpoint(lambda p, key: jax.random.bernoulli(key, 0.5, rows.shape) * p)
            dropped = layer(p, own)
            return dropped.sum(), dropped

        return in_parts(loss, 4, has_aux=True, together=together)(p, rows)

    (_, masks), grad = launch(step)(jnp.ones(64), jnp.ones((4, 64)), jax.random.key(0), 7)
    assert len(np.unique(masks, axis=0)) == 4
    assert_close(grad, masks.mean((0, 1)))


def test_linen_dropout_from_the_closure_in_pieces():
    key = jax.random.key(0)

    def encode(p, rows):
        return nn.Dropout(0.5, deterministic=False).apply({}, p * rows, rngs={"dropout": key})

    pieced, p, rows = ampgrad.in_pieces(encode, 4), jnp.ones(64), jnp.ones((4, 64))
    masks, pull_back = jax.vjp(lambda p: pieced(p, rows), p)
    assert len(np.unique(masks, axis=0)) == 4
    assert_close(pull_back(rows)[0], masks.sum(0))


@pytest.mark.parametrize("place", ["seed", "model", "in_axes"])
@pytest.mark.parametrize("launch", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_fixed_projection_stays_the_same_for_all(place, launch):
    def loss(params, rows, key):
        key = {"seed": jax.random.key(1), "model": params[1], "in_axes": key}[place]
        return jnp.mean((rows @ jax.random.normal(key, (3, 5)) * params[0]) ** 2)

    args = (2.0, jax.random.key(2)), normal(0, 8, 3), jax.random.key(3)
    found, _ = launch(in_parts(loss, in_axes=(0, None), allow_int=True))(*args)
    assert_close(found, loss(*args))


def test_a_key_that_may_be_meant_either_way_is_refused():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match=r"shape \(\) .* closure.* as an argument"):
        in_parts(lambda p, rows: p * jax.random.normal(key) * rows.sum())(1.0, jnp.ones(4))


@pytest.mark.parametrize("place", ["state", "checkpoint"])
def test_a_key_that_cannot_be_split_is_refused(place):
    def loss(p, state, rows):
        def drop(p):
            key = state if place == "state" else jax.random.key(0)
            return jnp.sum(p * jax.random.bernoulli(key, 0.5, rows.shape))

        return jax.checkpoint(drop)(p), state

    with pytest.raises(ValueError, match=r"the same for each part.* as an argument"):
        in_parts(loss, has_state=True)(1.0, jax.random.key(0), jnp.ones(4))
