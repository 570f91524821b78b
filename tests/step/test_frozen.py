"""Leaves that have no gradient, or whose gradient the optimizer does not read."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    INF,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    launch,
    normal,
    run,
    run_replicas,
    stacked,
    stepped,
)


@IN_BOTH_WAYS
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_leaf_without_a_gradient_keeps_its_moments(dtype, every, direct):
    tx = ampgrad.mixed_precision(optax.adamw(0.1, weight_decay=0.5), every=every)
    step = jax.jit(functools.partial(stepped, tx, direct=direct, flush=True))
    params = {"w": dtype(1), "mu": {"w": dtype(1)}}
    before, state = step(params, {"w": 1.0, "mu": {"w": 1.0}})
    master = ampgrad.master_params(state, before)["w"]
    after, state = step(before, {"w": None, "mu": {"w": 1.0}}, state)
    assert_same_bits((after["w"], ampgrad.master_params(state, after)["w"]), (before["w"], master))
    adam = ampgrad.inner_state(state)[0]
    assert_close((adam.mu, adam.nu["w"]), ({"w": 0.1, "mu": {"w": 0.19}}, 0.001))


def test_a_gradient_earlier_in_the_window_still_moves_the_moments():
    tx, params = ampgrad.accumulate(optax.adam(0.1), 2), {"w": 1.0, "b": 1.0}
    params, state = stepped(tx, params, {"w": 4.0, "b": 1.0})
    _, state = stepped(tx, params, {"w": None, "b": 1.0}, state)
    assert_close(optax.tree.get(state, "mu"), {"w": 0.2, "b": 0.1})


FROZEN = {"trained": False, "frozen": True}
FREEZING = {
    "partition": optax.partition({False: optax.sgd(0.25), True: optax.set_to_zero()}, FROZEN),
    "freeze": optax.chain(optax.freeze(FROZEN), optax.clip_by_global_norm(9), optax.sgd(0.25)),
}
PARAMS, GRADS = {"trained": 1.0, "frozen": 1.0}, {"trained": [1.0, 1.0], "frozen": [NAN, NAN]}


@pytest.mark.parametrize("inner", FREEZING.values(), ids=FREEZING)
def test_a_nan_that_the_optimizer_never_reads_skips_nothing(inner):
    expected = run(inner, PARAMS, GRADS).params
    assert expected["trained"].tolist() == [0.75, 0.5]
    assert_close(run(ampgrad.mixed_precision(inner), PARAMS, GRADS).params, expected)
    eagerly, _ = stepped(ampgrad.mixed_precision(inner), PARAMS, {"trained": 1.0, "frozen": NAN})
    assert eagerly == {"trained": 0.75, "frozen": 1}


def test_a_nan_that_a_clip_reads_first_is_still_an_overflow():
    inner = optax.chain(optax.clip_by_global_norm(9), FREEZING["partition"])
    assert run(ampgrad.mixed_precision(inner), PARAMS, GRADS).metrics["skipped_steps"][-1] == 2


def test_an_unread_nan_does_not_cost_a_replica_its_say_in_a_codec():
    tx = ampgrad.mixed_precision(FREEZING["partition"], axis_name=AXIS, codec="bf16")
    grads = {"trained": [[1.0], [3.0]], "frozen": [[NAN], [1.0]]}
    assert run_replicas(tx, stacked(PARAMS, 2), grads).params["trained"].tolist() == [[0.5]] * 2


def test_per_example_gradients_are_refused_with_a_recipe_that_works():
    per_example = np.float32([[10, 0], [-10, 0.5]])
    tx = ampgrad.accumulate(optax.contrib.dpsgd(1.0, 1.0, 0.0, key=0), 2)
    with pytest.raises(ValueError, match="differentially_private_aggregate in front"):
        run(tx, 0.0, per_example)
    aggregate = optax.contrib.differentially_private_aggregate(1.0, 0.0, key=0)
    tx = optax.chain(aggregate, ampgrad.accumulate(optax.sgd(1.0), 2))
    params, state = stepped(tx, 0.0, per_example[0])
    assert stepped(tx, params, per_example[1], state)[0] == -0.125


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize(("method", "expected"), [("local_sgd", -2), ("diloco", -2.66)])
def test_a_leaf_that_rests_in_the_syncing_call_is_synced(method, expected, direct):
    tx = getattr(ampgrad, method)(optax.sgd(1.0, momentum=0.5), AXIS, 2)

    def train(grad):
        params, state = stepped(tx, {"w": 0.0}, {"w": grad}, direct=direct)
        return stepped(tx, params, {"w": None}, state, direct=direct)[0]

    assert_close(launch(train, 2, "vmap")(jnp.array([1.0, 3.0])), {"w": np.full(2, expected)})


def test_a_leaf_that_the_optimizer_was_not_initialised_on_is_never_sent():
    tx, trained = ampgrad.local_sgd(optax.adam(0.1), AXIS, 2), {"base": None, "lora": jnp.ones(3)}

    def step(base):
        return stepped(tx, trained | {"base": base}, trained, tx.init(trained), direct=True)

    compiled = jax.jit(launch(step, 2)).lower(jnp.ones((2, 1000))).compile()
    assert 0 < sum(op.size for op in collectives(compiled)) < 20


def test_a_codec_keeps_the_residual_of_a_leaf_without_a_gradient():
    tx = ampgrad.accumulate(optax.sgd(1.0), 1, axis_name=AXIS, codec=ampgrad.quantize(8))
    result = run_replicas(tx, stacked(PARAMS, 2), {"trained": [[1.0], [1.0]], "frozen": None})
    assert_close(at(result.params, 0, 0), {"trained": 0, "frozen": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_initialised", "every", "direct"),
    [(True, 1, False), (True, 2, True), (False, 1, True), (False, 2, False)],
)
@pytest.mark.parametrize("outer", [None, optax.chain(optax.add_decayed_weights(0.1), SGD)])
def test_a_leaf_that_never_trained_keeps_its_bits_in_a_sync(outer, is_initialised, every, direct):
    tx = ampgrad.local_sgd(ampgrad.accumulate(SGD, every), AXIS, 1, outer=outer)
    params = {"w": jnp.zeros(()), "frozen": jnp.asarray(normal(0, 64)).at[0].set(-INF)}

    def train(grad):
        state = tx.init(params if is_initialised else params | {"frozen": None})
        return stepped(tx, params, {"w": grad, "frozen": None}, state, direct=direct, flush=True)[0]

    trained = launch(train, 3, "vmap")(jnp.array([1.0, 2.0, 3.0]))
    assert_same_bits(trained, stacked(params | {"w": jnp.float32(-2)}, 3))


@pytest.mark.slow
def test_a_resting_leaf_that_starts_apart_gets_a_common_anchor():
    tx, params = ampgrad.diloco(SGD, AXIS, 1), {"trained": [0.0, 0.0], "frozen": [1.0, 3.0]}
    result = run_replicas(tx, params, {"trained": [[1.0]] * 2, "frozen": None}, launcher="vmap")
    assert result.state.options["anchor"]["frozen"].tolist() == [2, 2]
