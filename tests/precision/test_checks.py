"""Which steps a loss scale skips, beyond those whose gradient is not finite."""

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
    run,
    run_replicas,
    stepped,
)

HUGE = jnp.full(128, 1e19)  # Each square is finite, and their sum is not.
OPTAX_CLIP, OUR_CLIP = optax.clip_by_global_norm(1.0), ampgrad.clip_by_global_norm(1.0)


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("inner", "grads"),
    [
        (optax.chain(OPTAX_CLIP, optax.sgd(1.0, momentum=0.9)), HUGE),
        (optax.chain(OPTAX_CLIP, SGD), HUGE),
        (optax.stateless(jax.jit(lambda grads, _: grads / jnp.linalg.norm(grads))), HUGE),
        (optax.chain(OUR_CLIP, SGD), HUGE),
        (SGD, HUGE),
        (optax.adam(0.1), jnp.float32(1e21)),
        (optax.adam(0.1), jnp.complex64(1e21j)),
    ],
)
def test_a_gradient_whose_norm_overflows_is_skipped(inner, grads, jit):
    tx, params = ampgrad.mixed_precision(inner, track_overflows=True), jnp.ones_like(grads)
    new, state = jit(functools.partial(stepped, tx))(params, grads)
    assert_same_bits((new, ampgrad.inner_state(state)), (params, inner.init(params)))
    report = ampgrad.metrics(state)
    assert (report["applied"], report["skipped_steps"], report["loss_scale"]) == (False, 1, 2**14)
    assert ampgrad.overflow_counts(state) == {"": 1}


def test_a_gradient_just_below_that_norm_is_applied():
    result = run(ampgrad.mixed_precision(SGD), jnp.ones(128), HUGE[None] / 8)
    assert_close(result.params[0], np.full(128, -1.25e18))


def test_float64_has_its_own_range():
    with jax.enable_x64():
        result = run(ampgrad.mixed_precision(optax.adam(0.1)), 1.0, [1e21, 1e160])
    assert result.metrics["applied"].tolist() == [True, False]


def test_a_codec_forgets_its_miss_on_a_skipped_window():
    tx = ampgrad.mixed_precision(
        optax.sgd(1.0, momentum=0.0), axis_name=AXIS, codec=ampgrad.quantize(4)
    )
    grads = np.float32([[[1e21, 3e20], [1, 1]], [[1, 1], [3, 3]]])
    assert_close(run_replicas(tx, jnp.zeros((2, 2)), grads).params[0], np.array([[0, 0], [-2, -2]]))


def opaque_sam():
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    return optax.contrib.sam(SGD, ascent, opaque_mode=True)


@IN_BOTH_WAYS
@pytest.mark.parametrize(
    ("inner", "param", "grad", "extra_args"),
    [
        (optax.normalize_by_update_norm(eps=0), jnp.bfloat16(1), 0.0, {}),
        (opaque_sam(), jnp.float32(1), 1.0, {"grad_fn": lambda params, _: params * NAN}),
        (optax.sgd(1e20), jnp.float32(3e38), -3e18, {}),
        # Only the state breaks.
        (optax.chain(optax.scale(1e30), optax.scale_by_rss()), jnp.float32(1), 1.0, {}),
    ],
    ids=["update", "sam", "param", "state"],
)
def test_checking_the_result_skips_a_step_that_breaks(inner, param, grad, extra_args, direct):
    tx = ampgrad.mixed_precision(inner, check="result")
    new, state = jax.jit(lambda: stepped(tx, param, grad, direct=direct, **extra_args))()
    assert new == ampgrad.master_params(state, new) == param
    assert_close(ampgrad.inner_state(state), inner.init(jnp.float32(param)))
    assert not ampgrad.metrics(state)["applied"]
    assert ampgrad.metrics(state)["skipped_steps"] == 1


def test_checking_the_result_sees_a_param_leave_fp16():
    tx = ampgrad.static_loss_scale(SGD, 1, check="result", track_overflows=True)
    params = {"near": jnp.float16(60000), "far": jnp.float16(0)}
    result = run(tx, params, {"near": [-10000.0, -32.0], "far": [1.0, 1.0]})
    assert result.params["near"].tolist() == [60000, 60032]
    assert ampgrad.overflow_counts(result.state) == {"near": 1}


def test_checking_the_result_lets_what_was_infinite_stay_so():
    inner = optax.chain(optax.contrib.reduce_on_plateau(accumulation_size=3), SGD)
    tx = ampgrad.static_loss_scale(inner, 1, check="result")
    result = run(tx, jnp.array([1.0, -INF]), [[1.0, 0.0]], value=[1.0])
    assert optax.tree.get(result.state, "best_value") == INF
    assert result.params.tolist() == [[0, -INF]]


@pytest.mark.slow
def test_shards_skip_a_broken_result_together_and_replicas_still_sync():
    inner = optax.normalize_by_update_norm(-1.0, eps=0)
    split = ampgrad.mixed_precision(inner, check="result", model_axis_name=AXIS)
    assert run_replicas(split, [1.0, 1.0], [[0.0], [2.0]]).params.tolist() == [[1], [1]]
    local = ampgrad.local_sgd(ampgrad.mixed_precision(inner, check="result"), AXIS, 1)
    assert run_replicas(local, [1.0, 1.0], [[0.0], [2.0]]).params.tolist() == [[0.5], [0.5]]


@pytest.mark.parametrize("honours_infs", [False, True])
@pytest.mark.parametrize("inner", [SGD, optax.adam(0.1)], ids=["sgd", "adam"])
def test_fast_math_does_not_fold_the_check_away(inner, honours_infs):
    tx, params = ampgrad.dynamic_loss_scale(inner), jnp.ones(64)
    options = {
        "xla_cpu_enable_fast_math": True,
        "xla_cpu_fast_math_honor_nans": False,
        "xla_cpu_fast_math_honor_infs": honours_infs,
        "xla_backend_optimization_level": 3,
    }

    @functools.partial(jax.jit, compiler_options=options)
    def is_applied(grads):
        grads = ampgrad.unscale(grads, tx.init(params))
        return ampgrad.metrics(stepped(tx, params, grads)[1])["applied"]

    assert [is_applied(params.at[7].set(x)) for x in (1, INF, NAN)] == [True, False, False]


@pytest.mark.slow
def test_checking_the_result_covers_the_outer_step():
    inner = ampgrad.mixed_precision(optax.sgd(1e10), check="result")
    tx = ampgrad.local_sgd(inner, AXIS, 1, outer=optax.adam(1.0))
    result = run_replicas(tx, [1.0, 1.0], [[1e11, 1e-10]] * 2, launcher="vmap")
    assert_close(result.params, np.array([[1, 0]] * 2), atol=1e-4)
