"""A natural slip with micro-batches or the loss scale gives the right number, or an error."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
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


LOOKUPS = {
    "one-hot labels": (jnp.eye(8), lambda y, table: table[y.argmax(-1)]),
    "float labels": (1.0 * LABELS, lambda y, table: table[y.astype(int)]),
    "row by row": (LABELS, lambda y, table: jax.lax.map(lambda i: table[i], y)),
    "pairs": (LABELS, lambda y, table: table[y, y]),
    "schedule": (LABELS, lambda y, table: jnp.cumprod(table, 0)[y]),
}


@pytest.mark.parametrize("way", LOOKUPS)
def test_a_table_as_long_as_the_batch_is_refused_however_it_is_read(way):
    labels, look_up = LOOKUPS[way]
    with pytest.raises(ValueError, match=r"args\[2\] would be cut .* args\[1\] indexes it"):
        in_parts(lambda p, *batch: p * look_up(*batch).mean())(1.0, labels, jnp.ones((8, 8)))


def test_arrays_with_entries_of_their_own_may_differ_in_length_and_index_each_other():
    nodes, edges = jnp.arange(4.0), jnp.array([0, 1, 1, 1, 0, 0])
    loss, _ = in_parts(class_weighted, in_axes=(0, 0))(1.0, edges, nodes)
    assert_close(loss, np.mean([0, 1, 1, 3, 2, 2]))


@pytest.mark.slow
def test_rows_may_be_picked_from_and_sorted():
    def loss(p, scores, labels):
        picked = (p * scores)[jnp.arange(len(labels)), labels]
        picked += scores[np.arange(len(labels)), labels]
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["folded", "seeded"])
@pytest.mark.parametrize("sampler", [jax.random.bernoulli, jax.random.poisson])
def test_a_shared_step_does_not_share_the_masks(kind, sampler):
    key = jax.random.key(0)

    def loss(p, rows, step):
        mask = sampler(KEYS[kind](key, step), rows / 2)
        return p * mask.mean(), mask

    differentiate = jax.jit(in_parts(loss, 4, has_aux=True, in_axes=(0, None)))
    (_, masks), _ = differentiate(1.0, jnp.ones((4, 64)), 7)
    assert len(np.unique(masks, axis=0)) == 4


@pytest.mark.slow
def test_linen_dropout_from_the_closure_in_pieces():
    key = jax.random.key(0)

    def encode(p, rows):
        return nn.Dropout(0.5, deterministic=False).apply({}, p * rows, rngs={"dropout": key})

    pieced, p, rows = ampgrad.in_pieces(encode, 4), jnp.ones(64), jnp.ones((4, 64))
    masks, pull_back = jax.vjp(lambda p: pieced(p, rows), p)
    assert len(np.unique(masks, axis=0)) == 4
    assert_close(pull_back(rows)[0], masks.sum(0))


@pytest.mark.parametrize("place", ["seed", "model", "in_axes", "shared seed"])
@pytest.mark.parametrize("launch", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_fixed_projection_stays_the_same_for_all(place, launch):
    def loss(params, rows, key):
        key = jax.random.key(key) if place == "shared seed" else key
        key = {"seed": jax.random.key(1), "model": params[1]}.get(place, key)
        return jnp.mean((rows @ jax.random.normal(key, (3, 5)) * params[0]) ** 2)

    shared = jnp.int32(3) if place == "shared seed" else jax.random.key(3)
    args = (2.0, jax.random.key(2)), normal(0, 8, 3), shared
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


def distance(p):
    return ((p - 3) ** 2).astype(jnp.float32)


def launched(fn, is_jitted):
    return jax.jit(fn) if is_jitted else fn


@pytest.mark.parametrize("jitted", ["nothing", "step", "gradient", "each"])
def test_a_function_that_was_made_outside_the_step_is_refused(jitted):
    tx, p = ampgrad.mixed_precision(optax.sgd(0.25)), jnp.float16(0)
    state = tx.init(p)
    grad_fn = launched(ampgrad.value_and_grad(distance, state), jitted in ("gradient", "each"))
    apply = launched(functools.partial(ampgrad.apply_gradients, tx), jitted == "each")
    step = launched(lambda p, state: apply(grad_fn(p)[1], state, p), jitted == "step")
    with pytest.raises(ValueError, match=r"earlier opt_state.* inside the step"):
        step(*step(p, state))


@pytest.mark.parametrize("way", ["ours", "by hand"])
def test_a_step_that_reads_the_scale_from_its_closure_is_refused(way):
    tx, p = ampgrad.mixed_precision(SGD), jnp.float16(0)
    first = tx.init(p)

    def step(p, state):
        if way == "ours":
            grad = ampgrad.value_and_grad(distance, first)(p)[1]
        else:
            scaled = jax.grad(lambda p: ampgrad.scale_loss(distance(p), first))(p)
            grad = ampgrad.unscale(scaled, first)
        return ampgrad.apply_gradients(tx, grad / 2, state, p)

    with pytest.raises(ValueError, match="earlier opt_state"):
        jax.jit(step)(p, first)


def scanned(every):
    """Two calls of a function that was made before their loop."""
    tx, p = ampgrad.mixed_precision(optax.sgd(0.5), every=every, initial_scale=8), jnp.float16(0)

    def run(p, state):
        grad_fn = ampgrad.value_and_grad(distance, state)

        def step(_, carry):
            return ampgrad.apply_gradients(tx, grad_fn(carry[0])[1], carry[1], carry[0])

        return jax.lax.fori_loop(0, 2, step, (p, state))[0]

    return jax.jit(run)(p, tx.init(p))


def test_a_compiled_loop_may_keep_the_scale_for_a_window_but_not_for_several_steps():
    assert scanned(every=2) == 3
    with pytest.raises(ValueError, match="earlier opt_state"):
        scanned(every=1)


@pytest.mark.parametrize("microbatches", [None, 2])
def test_a_loss_is_not_scaled_twice(microbatches):
    with pytest.raises(ValueError, match="scale it again"):
        in_parts(lambda p, x: ampgrad.scale_loss(p * x.sum(), STATE), microbatches)(1.0, LABELS)


@pytest.mark.parametrize("jitted", ["nothing", "gradient", "update", "each"])
def test_a_function_that_is_made_anew_for_each_step_trains(jitted):
    tx, p = ampgrad.mixed_precision(optax.sgd(0.5), initial_scale=2**14), jnp.float16(0)
    state = tx.init(p)
    apply = launched(functools.partial(ampgrad.apply_gradients, tx), jitted in ("update", "each"))
    for _ in range(2):
        _, grad = launched(ampgrad.value_and_grad(distance, state), jitted in ("gradient", "each"))(
            p
        )
        p, state = apply(grad, state, p)
    assert (p, ampgrad.metrics(state)["skipped_steps"]) == (3, 1)


def test_a_function_that_is_kept_but_not_called_again_does_no_harm():
    tx, p = ampgrad.mixed_precision(optax.sgd(0.5), initial_scale=2**14), jnp.float16(0)
    state = tx.init(p)
    differentiate = jax.jit(lambda p, state: ampgrad.value_and_grad(distance, state)(p)[1])
    grad, kept = differentiate(p, state), ampgrad.value_and_grad(distance, state)
    assert kept(p)[0] == 9
    for _ in range(2):
        p, state = ampgrad.apply_gradients(tx, grad, state, p)
        grad = differentiate(p, state)
    assert p == 3


@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, "dynamic"), (jnp.float16, 8)])
def test_a_scale_that_cannot_do_harm_may_be_kept(dtype, scale):
    tx, p = ampgrad.mixed_precision(optax.sgd(0.5), loss_scale=scale), dtype(0)
    grad_fn = ampgrad.value_and_grad(distance, tx.init(p))
    step = jax.jit(lambda p, state: ampgrad.apply_gradients(tx, grad_fn(p)[1], state, p))
    assert step(p, tx.init(p))[0] == 3


def tiny(w):
    return 1e-8 * jnp.sum(w @ w)


def by_hand(w, scaled_by, unscaled_by):
    grads = jax.grad(lambda w: ampgrad.scale_loss(ampgrad.autocast(tiny, "float16")(w), scaled_by))(
        w
    )
    return ampgrad.unscale(grads, unscaled_by) if unscaled_by else grads


MISSES = {
    "is float16": lambda w, state: jax.grad(tiny)(w.astype(jnp.float16)),
    "autocast's float16": lambda w, state: jax.grad(ampgrad.autocast(tiny, jnp.float16))(w),
    "not unscaled": lambda w, state: by_hand(w, state, None),
    "unscaled already": lambda w, state: ampgrad.unscale(
        ampgrad.value_and_grad(tiny, state)(w)[1], state
    ),
}
RIGHT = {
    "ours": lambda w, state: ampgrad.value_and_grad(ampgrad.autocast(tiny, "float16"), state)(w)[1],
    "by hand": lambda w, state: by_hand(w, state, state),
    "beside JAX's": lambda w, state: (
        RIGHT["ours"](w, state),
        MISSES["autocast's float16"](w, state),
    )[0],
    "bf16": lambda w, state: jax.grad(ampgrad.autocast(tiny))(w),
}


def step_with(differentiate, is_jitted):
    tx, w = ampgrad.mixed_precision(optax.adam(0.1, eps=1e-15)), jnp.ones((2, 2))

    def step(w, state):
        return ampgrad.apply_gradients(tx, differentiate(w, state), state, w)[0]

    return launched(step, is_jitted)(w, tx.init(w))


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("cause", MISSES)
def test_gradients_that_missed_the_scale_are_refused(cause, is_jitted):
    with pytest.raises((TypeError, ValueError), match=cause):
        step_with(MISSES[cause], is_jitted)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_so_are_those_of_params_that_autocast_closes_over(is_jitted):
    def loss(w):
        return ampgrad.autocast(lambda x: tiny(x @ w), jnp.float16)(2 * w)

    with pytest.raises(ValueError, match="autocast's float16"):
        step_with(lambda w, _: jax.grad(loss)(w), is_jitted)


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("way", RIGHT)
def test_gradients_that_did_not_miss_it_step(way, is_jitted):
    assert_close(step_with(RIGHT[way], is_jitted), np.full((2, 2), 0.9), 1e-5)


def test_a_loss_that_is_scaled_by_one_state_and_unscaled_by_another_is_refused():
    with pytest.raises(ValueError, match="earlier opt_state"):
        step_with(lambda w, state: by_hand(w, STATE, state), is_jitted=True)
