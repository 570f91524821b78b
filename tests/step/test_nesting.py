"""Wrappers run in one order, however they are written."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    INF,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    launch,
    make_step,
    normal,
    run,
    run_replicas,
)

KINDS = {
    "accumulate": lambda tx: ampgrad.accumulate(tx, 2),
    "master_weights": ampgrad.master_weights,
    "local_sgd": lambda tx: ampgrad.local_sgd(tx, AXIS, 2),
    "loss_scale": lambda tx: ampgrad.dynamic_loss_scale(tx, initial_scale=8),
}
MOMENTUM = optax.sgd(0.1, momentum=0.9)
PARAMS = normal(0, 2, 5).astype(jnp.bfloat16)
GRADS = normal(1, 2, 12, 5)
GRADS[0, 2, 1] = INF  # In a window that syncs.
WEIGHTS = np.array([[1, 9, 1, 1, 2, 0, 1, 1, 3, 1, 1, 1], [1, 1, 4, 1, 1, 1, 0, 0, 1, 1, 2, 5]])


def nested(order, inner):
    return functools.reduce(lambda tx, kind: KINDS[kind](tx), reversed(order), inner)


def hidden(tx):
    return optax.chain(optax.identity(), tx)


@functools.cache
def program_and_state(order):
    tx = nested(order, MOMENTUM)
    state = jax.vmap(tx.init)(PARAMS)
    step = jax.jit(launch(make_step(tx), 2))
    return step.lower(PARAMS, state, GRADS[:, 0], weight=WEIGHTS[:, 0]).as_text(), state


@pytest.mark.slow
def test_the_stack_matches_numpy():
    masters, momentum = PARAMS.astype(np.float64), np.zeros((2, 5))
    for window in range(6):
        calls = slice(2 * window, 2 * window + 2)
        for replica in range(2):
            weights, grads = WEIGHTS[replica, calls], GRADS[replica, calls]
            if weights.sum() and np.isfinite(grads).all():
                momentum[replica] = 0.9 * momentum[replica] + weights @ grads / weights.sum()
                masters[replica] -= 0.1 * momentum[replica]
        if window % 2:
            masters[:] = masters.mean(0)
    result = run_replicas(nested(KINDS, MOMENTUM), PARAMS, GRADS, weight=WEIGHTS)
    assert_close(ampgrad.master_params(result.state, result.params[:, -1]), masters)
    assert result.metrics["loss_scale"][:, -1].tolist() == [4, 8]


@pytest.mark.parametrize("order", list(itertools.permutations(KINDS))[1:], ids="-".join)
def test_every_order_gives_the_same_program_and_so_the_same_bits(order):
    (program, state), expected = program_and_state(order), program_and_state(tuple(KINDS))
    assert program == expected[0]
    assert_same_bits(state, expected[1])


@pytest.mark.parametrize(
    "tx",
    [
        ampgrad.accumulate(ampgrad.mixed_precision(SGD), 2),
        ampgrad.mixed_precision(ampgrad.accumulate(SGD, 2)),
        ampgrad.accumulate(hidden(ampgrad.mixed_precision(SGD)), 2),
        ampgrad.master_weights(hidden(ampgrad.accumulate(SGD, 2))),
    ],
)
def test_no_layer_swallows_weight(tx):
    result = run(tx, 0.0, [1.0, 3.0, NAN, NAN], weight=[1, 9, 0, 0])
    assert_close(result.params, [0, -2.8, -2.8, -2.8])
    assert result.metrics["applied"].tolist() == [False, True, False, False]


def test_merged_windows_keep_the_sum_and_the_axis():
    summing = functools.partial(ampgrad.accumulate, every=2, average=False)
    reducing = functools.partial(ampgrad.mixed_precision, axis_name=AXIS)
    for tx in summing(reducing(SGD)), reducing(summing(SGD)):
        assert run_replicas(tx, [0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]]).params[0, -1] == -10


@pytest.mark.parametrize("kind", ["accumulate", "master_weights", "loss_scale"])
def test_duplicates_are_refused(kind):
    with pytest.raises(ValueError, match=kind):
        nested((kind, "local_sgd", kind), SGD)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("local_sgd", "accumulate"),
        ("local_sgd", "master_weights"),
        ("loss_scale", "accumulate"),
        ("loss_scale", "local_sgd"),
    ],
)
def test_a_hidden_harmful_order_is_refused(outer, inner):
    tx = KINDS[outer](hidden(KINDS[inner](SGD)))
    with pytest.raises(ValueError, match=f"{inner} is hidden inside .*{outer}.*right order"):
        tx.init(jnp.ones(2))


def test_a_hidden_second_scale_is_refused():
    with pytest.raises(ValueError, match="only one"):
        ampgrad.static_loss_scale(hidden(ampgrad.dynamic_loss_scale(SGD)), 1).init(1.0)


@pytest.mark.parametrize("outer", ["accumulate", "loss_scale"])
def test_hidden_masters_see_the_16_bit_params(outer):
    tx = KINDS[outer](hidden(ampgrad.master_weights(SGD)))
    result = run(tx, jnp.bfloat16(1), [2.0**-12] * 2)
    steps = 1 if outer == "accumulate" else 2
    assert ampgrad.master_params(result.state, result.params[-1]) == 1 - steps * 2.0**-12


SYNCED = ampgrad.local_sgd(SGD, AXIS, 2)


@pytest.mark.parametrize("outer", [lambda tx: ampgrad.accumulate(tx, 1), ampgrad.master_weights])
@pytest.mark.parametrize(
    "inner",
    [
        optax.partition({"all": SYNCED}, "all"),
        optax.flatten(SYNCED),
        optax.GradientTransformation(SYNCED.init, lambda *args: SYNCED.update(*args)),
    ],
    ids=["partition", "flatten", "drops_arguments"],
)
def test_a_hidden_sync_runs_unless_a_weight_could_make_it_miss_a_step(outer, inner):
    grads = [[1.0, 1.0], [3.0, 3.0]]
    assert run_replicas(outer(inner), [0.0, 0.0], grads).params.tolist() == [[-1, -4], [-3, -4]]
    with pytest.raises(ValueError, match=r"local_sgd is hidden inside .* Nest the wrappers"):
        run_replicas(outer(inner), [0.0, 0.0], grads, weight=[[1, 1], [0, 1]])


@pytest.mark.parametrize("settings", [{"every": 2}, {"every": 1, "axis_name": AXIS}])
def test_a_hidden_window_that_must_see_every_call_is_refused_beside_a_weight(settings):
    tx = ampgrad.accumulate(hidden(ampgrad.accumulate(SGD, **settings)), 1)
    with pytest.raises(ValueError, match="accumulate is hidden inside another wrapper"):
        run_replicas(tx, [0.0, 0.0], [[1.0], [1.0]], weight=[[1], [0]])


def test_a_weight_of_zero_that_is_known_does_not_slip_past_a_hidden_sync():
    tx = ampgrad.master_weights(hidden(SYNCED))
    step = launch(lambda x: tx.update(x, tx.init(x), x, weight=0), 2)
    with pytest.raises(ValueError, match="local_sgd is hidden inside"):
        step(jnp.ones(2))


def test_the_mask_that_the_error_suggests_syncs_beside_an_empty_window():
    synced = ampgrad.local_sgd(optax.sgd(1.0, 0.5), AXIS, 2, mask={"shared": True, "own": False})
    params, grads = (
        dict.fromkeys(("shared", "own"), x) for x in (jnp.zeros(2), [[1, NAN], [1.0, 1]])
    )
    result = run_replicas(ampgrad.accumulate(synced, 1), params, grads, weight=[[1, 0], [1, 1]])
    assert result.params["own"][:, -1].tolist() == [-1, -2.5]
    assert result.params["shared"][:, -1].tolist() == [-1.75, -1.75]


@pytest.mark.parametrize(
    "inner",
    [
        optax.partition(
            {"a": ampgrad.master_weights(SGD), "b": optax.scale_by_adam()}, {"a": "a", "b": "b"}
        ),
        optax.chain(optax.scale_by_adam(), ampgrad.dynamic_loss_scale(SGD)),
    ],
)
def test_an_optimizer_beside_a_hidden_wrapper_still_gets_fp32(inner):
    result = run(
        ampgrad.accumulate(inner, 1),
        dict.fromkeys("ab", jnp.float16(1)),
        dict.fromkeys("ab", (1e-4 * np.ones(1))),
    )
    assert_close(optax.tree.get(result.state, "nu")["b"], 1e-11, rtol=1e-4, atol=0)


def test_masters_behind_a_restructuring_transformation_are_kept():
    tx = ampgrad.accumulate(optax.flatten(ampgrad.master_weights(SGD)), 1)
    masters = optax.tree.get(tx.init({"w": jnp.ones((2, 3), jnp.float16)}), "masters")
    assert (masters.shape, masters.dtype) == ((6,), jnp.float32)
