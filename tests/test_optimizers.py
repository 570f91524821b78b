"""One contract for every optimizer of `optax` and `optax.contrib`.

Wrapped, it follows its plain run on the whole window, or it is refused with the reason.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    NAN,
    assert_close,
    assert_same_bits,
    launch,
    normal,
    stacked,
    stepped,
)

SGD = optax.sgd(0.05, momentum=0.5)
# For the arguments that have no default, or one that would make the test blind.
ARGUMENTS = {
    "learning_rate": 0.05,
    "key": 0,
    "base_optimizer": optax.sgd(0.05),
    **dict.fromkeys(["inner", "optimizer", "fast_optimizer", "opt"], SGD),
    "adv_optimizer": optax.chain(optax.contrib.normalize(), optax.sgd(0.01)),
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1,
    "min_dim_size_to_factor": 2,
    "rank": 2,
    "sync_period": 2,
    "slow_step_size": 0.5,
    "every_k_schedule": 2,
    "max_consecutive_errors": 3,
}


def made(factory, **settings):
    names = inspect.signature(factory).parameters
    return factory(**{name: ARGUMENTS[name] for name in names if name in ARGUMENTS} | settings)


def makes_an_optimizer(name, function):
    """The `scale_by` parts run within the optimizers that are made of them."""
    if not inspect.isfunction(function) or name.startswith(("_", "scale_by")):
        return False
    is_whole = function.__module__.startswith(("optax._src.alias", "optax.contrib"))
    return is_whole and "GradientTransformation" in str(
        inspect.signature(function).return_annotation
    )


OPTIMIZERS = {
    name: functools.partial(made, function)
    for module in (optax, optax.contrib)
    for name, function in vars(module).items()
    if makes_an_optimizer(name, function)
} | {
    "lookahead": lambda: made(optax.lookahead),
    "MultiSteps": lambda: made(optax.MultiSteps).gradient_transformation(),
    "apply_if_finite": lambda: made(optax.apply_if_finite),
    "flatten": lambda: optax.flatten(optax.adam(0.05)),
    "opaque_sam": lambda: made(optax.contrib.sam, opaque_mode=True),
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
}
REFUSED = {
    "dpsgd": "cannot be summed before they are clipped",
    "differentially_private_aggregate": "cannot be summed before they are clipped",
    "lookahead": "only its fast params",
}
ONE_CALL = "opaque_sam", "sophia"  # They evaluate the model again, on this call's batch.

PARAMS = {"w": normal(0, 4, 3).astype(jnp.bfloat16), "b": normal(1, 3)}
ROWS = normal(2, 4, 2, 5, 4)  # Windows, calls, rows, features.
WEIGHTS = np.float32([1, 3])
DROPPED = 1  # This window overflows, so the plain run never sees it.


def loss_of_call(params, rows):
    return jnp.mean((rows @ params["w"] + params["b"] - 1) ** 2)


def loss_of_window(params, window):
    return jax.vmap(loss_of_call, (None, 0))(params, window) @ WEIGHTS / WEIGHTS.sum()


def asked_for(name, loss, grads):
    """The extra arguments that some optimizers need beside `value`."""
    search = {"value_fn": lambda params: loss(params), "grad": grads}
    sam = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
    asked = {"lbfgs": search, "backtracking": search, "opaque_sam": sam, "sophia": {"obj_fn": loss}}
    return asked.get(name, {})


def plain_run(name):
    def step(carry, window):
        loss = functools.partial(loss_of_window, window=window)
        value, grads = jax.value_and_grad(loss)(carry[0])
        extra_args = asked_for(name, loss, grads) | ({} if "sam" in name else {"value": value})
        return stepped(inner, carry[0], grads, carry[1], **extra_args), None

    inner = optax.with_extra_args_support(OPTIMIZERS[name]())
    params = optax.tree.cast(PARAMS, jnp.float32)
    return jax.lax.scan(step, (params, inner.init(params)), np.delete(ROWS, DROPPED, 0))[0]


def wrapped_run(name, direct):
    check = "gradient" if direct else "result"
    tx = ampgrad.mixed_precision(OPTIMIZERS[name](), every=2, check=check)

    def call(carry, index):
        (params, state), window = carry, jnp.asarray(ROWS)[index // 2]
        full = ampgrad.master_params(state, params)
        value, grads = jax.value_and_grad(loss_of_call)(full, window[index % 2])
        grads["b"] += jnp.where(index == 2 * DROPPED, NAN, 0)
        extra_args = {"value": value, "weight": jnp.asarray(WEIGHTS)[index % 2], "flush": False}
        loss = functools.partial(loss_of_window, window=window)
        extra_args |= asked_for(name, loss, jax.grad(loss)(full))
        return stepped(tx, params, grads, state, direct=direct, **extra_args), None

    return jax.lax.scan(call, (PARAMS, tx.init(PARAMS)), jnp.arange(8))[0]


def data_parallel_run(name, launcher):
    """Each of two replicas has one call's rows, and functions that know only those."""
    tx = ampgrad.mixed_precision(OPTIMIZERS[name](), axis_name=AXIS)

    def train(windows, weight):
        def step(carry, rows):
            loss = functools.partial(loss_of_call, rows=rows)
            own = jax.lax.pcast(carry[0], AXIS, to="varying") if "shard" in launcher else carry[0]
            value, grads = jax.value_and_grad(loss)(own)
            extra_args = asked_for(name, loss, grads) | {"value": value, "weight": weight}
            return stepped(tx, carry[0], grads, carry[1], direct=True, **extra_args), None

        return jax.lax.scan(step, (params, tx.init(params)), windows)[0][0]

    params = optax.tree.cast(PARAMS, jnp.float32)
    return launch(train, 2, launcher)(np.delete(ROWS, DROPPED, 0).swapaxes(0, 1), WEIGHTS)


def test_the_search_finds_them():
    assert {"adamw", "lbfgs", "muon", "schedule_free_adamw", *REFUSED} <= OPTIMIZERS.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize(
    ("index", "name"), list(enumerate(sorted(OPTIMIZERS.keys() - {*REFUSED, *ONE_CALL})))
)
@pytest.mark.quick_cases("adamw", "adafactor", "lbfgs", "muon", "schedule_free_adamw")
def test_it_follows_its_plain_run_on_the_whole_window(index, name):
    expected, _ = plain_run(name)
    params, state = wrapped_run(name, direct=index % 2 == 0)
    masters = ampgrad.master_params(state, params)
    start = optax.tree.cast(PARAMS, jnp.float32)
    moved, expected = optax.tree.sub(masters, start), optax.tree.sub(expected, start)
    distance = optax.tree.norm(expected)
    assert distance > 0
    assert_close(moved, expected, rtol=0, atol=1e-3 * distance + 3e-7)
    assert_same_bits(params, optax.tree.cast_like(masters, params))
    assert ampgrad.metrics(state)["skipped_steps"] == 1


@pytest.mark.parametrize(("name", "reason"), REFUSED.items())
def test_or_it_is_refused_with_the_reason(name, reason):
    tx = ampgrad.mixed_precision(OPTIMIZERS[name](), every=2)
    params = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    per_example = jax.vmap(jax.grad(loss_of_call), (None, 0))(PARAMS, ROWS[0, 0])
    with pytest.raises(ValueError, match=reason):
        stepped(tx, params, per_example)


def test_lookahead_works_around_a_loss_scale():
    tx = made(optax.lookahead, fast_optimizer=ampgrad.dynamic_loss_scale(optax.sgd(1.0)))
    params, state = stepped(tx, optax.LookaheadParams.init_synced(jnp.float32(1)), 1.0)
    assert stepped(tx, params, NAN, state)[0] == (0.5, 0.5)


@pytest.mark.slow
def test_a_line_search_on_one_calls_gradient_is_refused():
    tx, grad = ampgrad.accumulate(optax.lbfgs(), 2), jnp.ones(())
    with pytest.raises(ValueError, match="that of the whole window"):
        stepped(tx, grad, grad, flush=True, value=1.0, grad=grad, value_fn=lambda x: x * x)


@pytest.mark.parametrize("name", ONE_CALL)
def test_a_function_that_knows_one_call_is_refused_in_a_window(name):
    with pytest.raises(ValueError, match="microbatches=k"):
        wrapped_run(name, direct=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ONE_CALL, "lbfgs", "backtracking"])
@pytest.mark.parametrize("launcher", ["per_replica", "pmap", "vmap", "shard_map"])
@pytest.mark.quick_cases("per_replica-backtracking")
def test_each_replicas_own_function_gives_the_whole_batchs_step(name, launcher):
    expected = stacked(plain_run(name)[0], 2)
    assert_close(data_parallel_run(name, launcher), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("averaged", [False, True])
def test_sam_keeps_replicas_equal(averaged):
    sam = optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.0), opaque_mode=True)
    tx = ampgrad.accumulate(sam, 1, axis_name=AXIS)

    def step(target):
        def grad_fn(param, _):
            return jax.lax.pmean(param - target, AXIS) if averaged else param - target

        return stepped(tx, 0.0, -target, grad_fn=grad_fn)[0]

    assert launch(step, launcher="vmap")(jnp.array([1.0, 2, 3, 6])).tolist() == [1.5] * 4


def test_the_same_arguments_are_ignored_by_an_optimizer_that_does_not_search():
    tx, grad = ampgrad.accumulate(optax.sgd(1.0), 2), jnp.ones(())
    assert stepped(tx, 1.0, grad, flush=True, value=1.0, grad=grad, value_fn=jnp.square)[0] == 0
