"""A natural slip in calling or nesting a wrapper gives the right number, or an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    launch,
    stepped,
)

MOMENTUM = optax.sgd(1.0, momentum=0.5)
WINDOW = ampgrad.mixed_precision(SGD, every=2)


def scaled_by(name):
    def update(updates, state, params=None, **extra_args):
        return optax.tree.scale(extra_args.get(name, 1), updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((name, "weight") for name in ("weights", "wieght", "Weight", "weight_", "sample_weight")),
        *((name, "flush") for name in ("flsuh", "do_flush", "flush_window")),
        *((name, "sync") for name in ("synch", "synchronize")),
        ("values", "value"),
    ],
)
@IN_BOTH_WAYS
@pytest.mark.quick_cases("weights", "do_flush")
def test_a_near_miss_is_refused(name, meant, direct):
    with pytest.raises(TypeError, match=f"`{name}`. Did you mean `{meant}`"):
        stepped(WINDOW, 0.0, 1.0, direct=direct, **{name: 9})


@pytest.mark.parametrize("tx", [WINDOW, optax.chain(optax.clip(1), WINDOW), SGD])
@pytest.mark.quick_cases("tx2")
def test_a_near_miss_is_refused_through_flax(tx):
    state = ampgrad.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx)
    with pytest.raises(TypeError, match="Did you mean `weight`"):
        jax.jit(lambda x: state.apply_gradients(grads={"w": 1.0}, weights=x))(9)
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = ampgrad.Optimizer(model, tx, wrt=nnx.Param)
    for method in optimizer.apply_gradients, *([] if tx is SGD else [optimizer.update]):
        with pytest.raises(TypeError, match="Did you mean `weight`"):
            method(model, nnx.state(model), weights=9)


@pytest.mark.parametrize(
    "tx",
    [
        ampgrad.mixed_precision(optax.chain(scaled_by("weights"), SGD)),
        optax.chain(scaled_by("weights"), ampgrad.mixed_precision(SGD)),
        ampgrad.accumulate(optax.chain(scaled_by("weights"), ampgrad.master_weights(SGD)), 1),
    ],
)
@IN_BOTH_WAYS
def test_an_argument_that_the_optimizer_takes_is_no_near_miss(tx, direct):
    step = jax.jit(functools.partial(stepped, tx, direct=direct))
    assert step(0.0, 1.0, weights=3.0, weight_decay=0.1, step=4)[0] == -3


@pytest.mark.parametrize(
    "wrap",
    [
        ampgrad.master_weights,
        ampgrad.dynamic_loss_scale,
        ampgrad.skip_spikes,
        functools.partial(ampgrad.average_params, decay=0.5),
        lambda tx: optax.chain(ampgrad.master_weights(tx)),
    ],
)
@IN_BOTH_WAYS
@pytest.mark.quick_cases("master_weights", "dynamic_loss_scale")
def test_a_weight_of_0_changes_nothing_without_a_window(wrap, direct):
    tx, params = wrap(MOMENTUM), jnp.ones(2, jnp.bfloat16)
    step = jax.jit(functools.partial(stepped, tx, direct=direct))
    params, before = step(params, jnp.ones(2), tx.init(params), weight=3)
    assert params.tolist() == [0, 0]
    for grad in NAN, 1.0:
        after, state = step(params, jnp.full(2, grad), before, weight=0)
        assert_same_bits((after, ampgrad.inner_state(state)), (params, ampgrad.inner_state(before)))
        assert not ampgrad.metrics(state).get("skipped_steps")


@pytest.mark.parametrize("tx", [MOMENTUM, ampgrad.compact_state(MOMENTUM)])
def test_nor_with_any_optimizer_through_apply_gradients(tx):
    before = stepped(tx, jnp.ones(2), jnp.ones(2), direct=True, weight=2)
    step = functools.partial(stepped, tx, before[0], jnp.full(2, NAN), before[1], direct=True)
    assert_same_bits(step(weight=0), before)
    assert_same_bits(jax.jit(step)(weight=0), before)


def test_a_replica_with_no_weight_still_joins_the_sync():
    tx = ampgrad.local_sgd(SGD, AXIS, 1)
    step = launch(lambda grad, weight: stepped(tx, 0.0, grad, weight=weight)[0], 2, "vmap")
    assert step(jnp.array([2.0, 100.0]), jnp.array([1, 0])).tolist() == [-1, -1]


def test_multi_steps_does_not_swallow_a_weight():
    tx = ampgrad.master_weights(optax.MultiSteps(SGD, 2))
    with pytest.raises(ValueError, match="MultiSteps would ignore `weight`"):
        stepped(tx, 0.0, 1.0, weight=9)


def trained(tx, params, calls, direct=True):
    def call(carry, _):
        return stepped(tx, carry[0], jnp.ones(2), carry[1], direct=direct), None

    return jax.lax.scan(call, (params, tx.init(params)), length=calls)[0]


RATE = optax.scale_by_learning_rate(1e-3)
DIRECTION = ampgrad.mixed_precision(optax.scale_by_adam())
HALF = jnp.ones(2, jnp.bfloat16)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(DIRECTION, RATE),
        optax.chain(optax.clip(0.5), DIRECTION, optax.identity(), RATE),
        optax.named_chain(("direction", DIRECTION), ("rate", RATE)),
    ],
)
def test_a_later_link_reaches_the_masters_or_is_refused(tx):
    params, state = trained(tx, HALF, 100)
    assert_close(ampgrad.master_params(state, params), 0.9, atol=1e-5)
    with pytest.raises(ValueError, match="miss their masters"):
        trained(tx, HALF, 1, direct=False)


def test_a_later_link_steps_once_for_each_window():
    later = optax.add_decayed_weights(0.5), optax.scale_by_schedule(lambda n: -0.5 / (n + 1))
    tx = optax.chain(ampgrad.accumulate(optax.identity(), 3), *later)
    assert_close(trained(tx, jnp.ones(2), 7)[0], 0.25 - 0.25 * (1 + 0.125))
    with pytest.raises(ValueError, match="mid-window"):
        trained(tx, jnp.ones(2), 1, direct=False)


@pytest.mark.parametrize(
    ("tx", "harm"),
    [
        (optax.masked(optax.chain(DIRECTION, RATE), True), "masters"),
        (optax.chain(optax.chain(DIRECTION), RATE), "masters"),
        (optax.contrib.schedule_free(WINDOW, 1.0), "schedule_free .* masters"),
        (optax.contrib.mechanize(ampgrad.accumulate(SGD, 2)), "mid-window"),
        (optax.chain(ampgrad.master_weights(optax.identity()), optax.adam(0.1)), "masters"),
        (optax.chain(optax.chain(ampgrad.average_params(SGD, 0.5)), RATE), "average"),
        (optax.chain(optax.chain(ampgrad.local_sgd(SGD, AXIS, 2)), RATE), "replicas equal"),
    ],
)
def test_a_later_link_that_cannot_move_inside_is_refused(tx, harm):
    with pytest.raises(ValueError, match=harm):
        trained(tx, HALF, 1)


@pytest.mark.parametrize(
    ("tx", "params", "expected"),
    [
        (optax.chain(ampgrad.mixed_precision(optax.identity(), every=2), RATE), jnp.ones(2), 0.999),
        (optax.chain(WINDOW, optax.identity()), HALF, 0),
        (optax.chain(WINDOW, optax.freeze(True)), HALF, 1),
    ],
)
def test_a_harmless_later_link_passes(tx, params, expected):
    assert_close(trained(tx, params, 2, direct=False)[0], expected)


def test_hyperparams_are_not_rounded_to_the_params_dtype():
    def make(b2):
        return ampgrad.mixed_precision(optax.adam(0.125, b2=b2))

    with pytest.raises(ValueError, match="rounds `b2` to bfloat16"):
        optax.inject_hyperparams(make)(0.999).init(HALF)
    optax.inject_hyperparams(make)(0.5).init(HALF)
    tx = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(0.999)
    assert_close(trained(tx, HALF, 1)[0], 0.875)


def test_inject_hyperparams_does_not_take_over_a_wrappers_schedule():
    rule = ampgrad.quadratic_sync_rule(0.1, 0.2)
    for factory in functools.partial(ampgrad.local_sgd, SGD, AXIS), lambda period: WINDOW:
        with pytest.raises(ValueError, match="static_args='period'"):
            optax.inject_hyperparams(factory)(period=rule).init(0.0)
    with pytest.raises(ValueError, match="static_args='every'"):
        optax.inject_hyperparams(ampgrad.accumulate)(SGD, lambda n: n + 1).init(0.0)
    optax.inject_hyperparams(ampgrad.accumulate, "every")(SGD, lambda n: n + 1).init(0.0)


@pytest.mark.slow
def test_an_open_window_survives_being_saved_from_pmap_with_no_replica_axis():
    tx = ampgrad.accumulate(optax.chain(optax.add_decayed_weights(1), SGD), 2, axis_name=AXIS)

    @functools.partial(jax.pmap, axis_name=AXIS, in_axes=(None, None, 0, 0), out_axes=None)
    def step(params, state, grad, weight):
        return stepped(tx, params, {"w": grad, "frozen": None}, state, weight=weight, direct=True)

    params = {"w": 0.0, "frozen": 1.0}
    saved = jax.device_get(step(params, tx.init(params), np.float32([0, 12]), np.int32([1, 3])))
    params, _ = step(*saved, np.float32([6, 6]), np.int32([2, 2]))
    assert params == {"w": -60 / 8, "frozen": 1}


def test_local_sgd_refuses_a_state_that_pmap_does_not_map():
    tx = ampgrad.local_sgd(SGD, AXIS, 2)
    with pytest.raises(ValueError, match="in_axes=None"):
        jax.pmap(tx.update, AXIS, in_axes=(0, None, 0))(jnp.ones(2), tx.init(0.0), jnp.ones(2))


@pytest.mark.parametrize("launcher", ["pmap", "vmap", "per_replica"])
@pytest.mark.quick_cases("pmap")
def test_a_leaf_that_is_not_split_counts_once_in_a_norm(launcher):
    inner = optax.chain(ampgrad.clip_by_global_norm(1.0), SGD)
    tx = ampgrad.mixed_precision(inner, model_axis_name=AXIS, track="grad_norm")

    def shard(grads):
        params, state = stepped(tx, optax.tree.zeros_like(grads), grads)
        return params, ampgrad.metrics(state)["grad_norm"]

    grads = {"split": jnp.array([[1.0, -2.0], [-1.0, 2.0]]), "whole": jnp.full(2, 6**0.5)}
    assert_close(launch(shard, 2, launcher)(grads), (optax.tree.scale(-1 / 4, grads), 4))
