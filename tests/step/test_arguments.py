"""Bad settings and bad calls are named; unusual good ones work."""

import functools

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
    make_mesh,
    run,
    run_replicas,
    stacked,
    stepped,
)

accumulate = functools.partial(ampgrad.accumulate, inner=SGD, every=2)
dynamic = functools.partial(ampgrad.dynamic_loss_scale, inner=SGD)
static = functools.partial(ampgrad.static_loss_scale, inner=SGD, scale=1)
mixed = functools.partial(ampgrad.mixed_precision, inner=SGD)
local = functools.partial(ampgrad.local_sgd, inner=SGD, axis_name=AXIS, period=2)
adaptive = functools.partial(
    ampgrad.adaptive_local_sgd, inner=SGD, axis_name=AXIS, initial_period=2
)

SCALED = ampgrad.mixed_precision(SGD).init(1.0)

BAD_SETTINGS = [
    (accumulate, "every", [0, -2, 2.5, True, "2", None, 2**31, np.array([2]), jnp.int32(0)]),
    (accumulate, "inner", [optax.sgd, None]),
    (accumulate, "average", ["no"]),
    (accumulate, "axis_name", [0, ("a", "a")]),
    (dynamic, "initial_scale", [0, -1.0, INF, NAN, 1e39, "big", 0.5, 2.0**40]),
    (dynamic, "growth_interval", [0, 1.5]),
    (dynamic, "growth_factor", [0.5, INF]),
    (dynamic, "backoff_factor", [0, 2]),
    (dynamic, "backoff_after", [0]),
    (dynamic, "min_scale", [0, 2.0**33]),
    (dynamic, "max_scale", [0.5]),
    (dynamic, "model_axis_name", [1]),
    (static, "scale", [0, None]),
    (mixed, "loss_scale", ["static", 0, None]),
    (mixed, "storage", ["float64"]),
    (mixed, "check", ["update", None]),
    (mixed, "average", [0]),
    (ampgrad.clip_by_global_norm, "max_norm", [-1.0, NAN, "1"]),
    (functools.partial(ampgrad.skip_spikes, SGD), "window", [1, 2**20 + 1, 10**9]),
    (local, "period", [0, 1.5]),
    (local, "warmup_steps", [-1]),
    (local, "axis_name", [None, ()]),
    (local, "mask", ["experts", 1]),
    (adaptive, "initial_period", [0]),
    (adaptive, "learning_rate", [0, "fast"]),
    (adaptive, "min_period", [0, 17]),
    (adaptive, "rule", ["torch"]),
]


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [(make, name, value) for make, name, values in BAD_SETTINGS for value in values],
)
def test_a_bad_setting_is_named_with_its_value(make, name, value):
    with pytest.raises((ValueError, TypeError)) as error:
        make(**{name: value})
    assert f"{name}={value!r}" in str(error.value)


def test_settings_of_a_dynamic_scale_are_refused_beside_a_static_one():
    with pytest.raises(TypeError, match="growth_interval"):
        mixed(loss_scale=1, growth_interval=10)


@pytest.mark.parametrize("every", [np.int8(2), np.uint64(2), np.array(2), jnp.int32(2)])
def test_array_integers_are_integers(every):
    assert run(accumulate(every=every), 0.0, [1.0, 3.0]).params.tolist() == [0, -2]


@pytest.mark.parametrize("every", [1, 2])
def test_traced_settings_keep_the_state_structure(every):
    tx = optax.inject_hyperparams(ampgrad.mixed_precision)(inner=SGD, every=every)
    assert run(tx, 0.0, [1.0, 3.0]).params[-1] == -4 / every


def test_every_scale_setting_can_be_traced():
    tx = optax.inject_hyperparams(ampgrad.dynamic_loss_scale)(SGD, growth_interval=1)
    assert run(tx, 0.0, [1.0, INF]).metrics["loss_scale"].tolist() == [2**16, 2**15]


@pytest.mark.parametrize("factory", [ampgrad.local_sgd, ampgrad.adaptive_local_sgd])
def test_a_period_can_be_traced(factory):
    tx = optax.inject_hyperparams(factory)(SGD, AXIS, 2)
    result = run_replicas(tx, [0.0, 0.0], [[1.0, 1.0], [3.0, 3.0]], value=jnp.ones((2, 2)))
    assert_close(result.params, [[-1, -4], [-3, -4]])


@pytest.mark.parametrize(
    ("tx", "change", "message"),
    [
        (mixed(), {"params": None}, "needs the params"),
        (local(), {"params": None}, "needs the params"),
        (local(), {}, "per_replica"),
        (mixed(axis_name=AXIS), {}, "per_replica"),
        (mixed(), {"state": {"micro_step": 0}}, "is a dict"),
        (mixed(), {"state": stacked(mixed().init(jnp.ones(2)))}, "replica axis"),
        (mixed(), {"updates": jnp.ones((4, 2))}, r"shape \(4, 2\)"),
        (mixed(), {"weight": jnp.ones(8)}, r"`weight` has shape \(8,\)"),
        (mixed(), {"value": jnp.ones(8)}, r"`value` has shape \(8,\)"),
        (mixed(), {"weight": -1}, "weight=-1"),
        (accumulate(), {"flush": jnp.ones(8)}, r"`flush` has shape \(8,\)"),
        (accumulate(), {"updates": jnp.ones(1), "params": None}, "no accumulator of that shape"),
        (accumulate(), {"state": accumulate(every=1).init(jnp.ones(2))}, "made with every=1"),
    ],
)
def test_a_bad_call_says_what_to_do(tx, change, message):
    params = jnp.ones(2)
    call = {"updates": params, "state": tx.init(params), "params": params} | change
    with pytest.raises((ValueError, TypeError, NameError), match=message):
        tx.update(**call)


def test_a_schedule_must_return_one_number():
    tx = accumulate(every=lambda _: jnp.ones(2))
    with pytest.raises(ValueError, match="schedule returned shape"):
        jax.jit(tx.update)(1.0, tx.init(1.0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ampgrad.mixed_precision(SGD, evry=4), "mixed_precision .* `evry`.* `every`"),
        (lambda: ampgrad.mixed_precision(SGD, loss_scale=1, evry=4), "Did you mean `every`"),
        (lambda: ampgrad.mixed_precision(SGD, init_scale=4), "Did you mean `initial_scale`"),
        (
            lambda: ampgrad.mixed_precision(SGD, xyz=4),
            "It has accumulator_dtype, average, axis_name",
        ),
        (lambda: ampgrad.diloco(SGD, AXIS, outer_momentun=0), "diloco .* `outer_momentum`"),
        (lambda: ampgrad.slowmo(SGD, AXIS, fragment=2), "slowmo .* `fragments`"),
        (lambda: ampgrad.diloco(SGD, AXIS, outer_lr=1), "`outer_learning_rate`"),
        (lambda: ampgrad.value_and_grad(SCALED, abs), "fun is a .*, not a function"),
        (lambda: ampgrad.value_and_grad(abs, SCALED, using=jax.grad)(1.0), "using=grad does not"),
        (lambda: ampgrad.accumulate(SGD, 1, axis_name=make_mesh()), "is not an axis name"),
        (lambda: ampgrad.diloco(SGD, AXIS, outer=SGD), "Pass yours to local_sgd"),
        (
            lambda: ampgrad.value_and_grad(
                abs, ampgrad.mixed_precision(SGD).init(1.0), microbatch=2
            ),
            "Did you mean `microbatches`",
        ),
    ],
)
def test_the_error_blames_the_argument_that_is_wrong(make, message):
    with pytest.raises(TypeError, match=message):
        make()


@pytest.mark.parametrize("direct", [False, True])
def test_gradients_of_another_structure_are_named(direct):
    with pytest.raises(ValueError, match="grads does not have the structure of params"):
        stepped(mixed(), {"w": 1.0}, (0.5, {"w": 1.0}), direct=direct)


def test_mixed_precision_sums_a_window_without_averaging():
    tx = ampgrad.mixed_precision(SGD, every=2, average=False)
    assert run(tx, 1.0, [1.0, 3.0]).params.tolist() == [1, -3]
