"""Lean state trains as fp32 state does, also where rounding is most likely to tell."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad

exhaustive = pytest.mark.exhaustive


def trained(tx, params, gradient, steps):
    def step(index, carry):
        return ampgrad.apply_gradients(tx, gradient(index), carry[1], carry[0])

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))


def moved(tx, shape, gradient, steps):
    return -np.asarray(jax.jit(lambda x: trained(tx, x, gradient, steps)[0])(jnp.zeros(shape)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "shape", "tokens"),
    [
        (8, (1024, 64), 0),
        pytest.param(4, (3, 256, 24), 1, marks=exhaustive),
        pytest.param(4, (512, 33), 0, marks=exhaustive),
        pytest.param(4, (32, 2048), 1, marks=exhaustive),
        pytest.param(8, (64, 256), 1, marks=exhaustive),
        pytest.param(8, (8192,), 0, marks=exhaustive),
    ],
)
def test_a_frequent_token_does_not_starve_its_neighbours(bits, shape, tokens):
    is_loud = np.indices(shape)[tokens] % 64 == 0
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), shape)
    grads = jnp.where(is_loud, 1, 1e-3) * signs
    tx = ampgrad.compact_state(optax.adam(0.01), bits)
    distances = moved(tx, shape, lambda _: grads, 100) * signs
    for part in is_loud, ~is_loud:
        assert distances[part].mean() == pytest.approx(1, rel=0.03 if bits == 8 else 0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        optax.adam(1e-3),
        pytest.param(optax.inject_hyperparams(optax.adamw)(1e-3, weight_decay=0), marks=exhaustive),
        pytest.param(optax.apply_if_finite(optax.sgd(1e-3, 0.9), 3), marks=exhaustive),
    ],
)
def test_a_momentum_that_is_never_negative_dies(inner):
    def gradient(step):
        return jnp.ones(4096).at[1::2].set(step == 0)

    lean, exact = (
        moved(tx, 4096, gradient, 1000)[1::2].mean()
        for tx in (ampgrad.compact_state(inner, 4), inner)
    )
    assert lean == pytest.approx(exact, rel=0.1)


@exhaustive
def test_only_first_moments_may_fall_to_zero():
    def squares(update):
        return optax.GradientTransformation(jnp.zeros_like, lambda g, v, _=None: (g, update(g, v)))

    optimizers = [
        (optax.chain(ampgrad.clip_by_global_norm(1.0), optax.adamw(0.1)), [True, False]),
        (optax.inject_hyperparams(optax.adam)(0.1), [True, False]),
        (optax.yogi(0.1), [True, False]),
        (optax.adabelief(0.1), [True, False]),
        (optax.adamax(0.1), [True, False]),
        (optax.sgd(0.1, 0.9), [True]),
        (optax.rmsprop(0.1), [False]),
        (optax.adagrad(0.1, 0), [False]),
        (squares(lambda g, v: v + 0.1 * g * g), [False]),
        (squares(lambda g, v: v + g**2.0), [False]),
    ]
    grads = jnp.ones((2, 4096)).at[:, 1::2].set(1e-4)
    for index, (inner, falls) in enumerate(optimizers):
        tx = ampgrad.compact_state(inner, 4)
        _, state = jax.jit(tx.update)(grads, tx.init(grads), grads)
        moments = [x for x in jax.tree.leaves(ampgrad.inner_state(state)) if x.shape == grads.shape]
        assert [bool((x == 0).any()) for x in moments] == falls, index


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=exhaustive)])
def test_a_huge_gradient_leaves_the_params_finite(bits):
    def gradient(step):
        return jnp.ones(4096).at[5].set(jnp.where(step == 3, 1e21, 1))

    distances = moved(ampgrad.compact_state(optax.adam(0.01), bits), 4096, gradient, 1000)
    assert distances[5] == pytest.approx(0.03, rel=0.3)  # As in fp32, it stops for good.
    assert (np.abs(distances) < 20).all()
    assert distances[6 if bits == 8 else 128 :][:122].mean() == pytest.approx(10, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        optax.lion(1e-3),
        pytest.param(optax.signum(1e-3, 0.99), marks=exhaustive),
        pytest.param(optax.amsgrad(1e-3), marks=exhaustive),
        pytest.param(optax.contrib.muon(1e-3), marks=exhaustive),
    ],
    ids=["lion", "signum", "amsgrad", "muon"],
)
def test_an_optimizer_that_magnifies_noise_keeps_its_pace_when_asked_for_4_bits(inner):
    def gradient(step):
        return 0.1 + jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (64, 64))

    lean, exact = (
        moved(tx, (64, 64), gradient, 300) for tx in (ampgrad.compact_state(inner, 4), inner)
    )
    assert np.linalg.norm(lean - exact) < 0.1 * np.linalg.norm(exact)
