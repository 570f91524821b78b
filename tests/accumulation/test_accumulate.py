import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    INF,
    LAUNCHERS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    collectives,
    compile_replicated_step,
    make_step,
    normal,
    recorder,
    replay_regression,
    run,
    run_replicas,
    trace_cases,
)


@trace_cases("gradient_merge_paddle")
@pytest.mark.quick_cases("sgd_k1_avg", "sgd_k3_avg", "sgd_k3_sum", "momentum_k3_avg")
def test_paddle_gradient_merge_trace(trace, case):
    config, inputs = case["config"], trace["inputs"]
    if config["optimizer"] == "adam":
        inner = optax.adam(config["lr"], config["b1"], config["b2"], config["eps"])
    else:
        inner = optax.sgd(config["lr"], config.get("momentum"), config.get("nesterov", False))
    if "clip_global_norm" in config:
        inner = optax.chain(optax.clip_by_global_norm(config["clip_global_norm"]), inner)
    tx = ampgrad.accumulate(inner, config["k_steps"], average=config["avg"])
    result = replay_regression(tx, *(jnp.array(inputs[name]) for name in ("init_params", "x", "y")))
    assert_close(result.params, case["expected"]["params"], trace["rtol"], trace["atol"])


@trace_cases("main_grad_paddle")
def test_paddle_main_gradient_trace(trace, case):
    dtype, (window,) = case["config"]["dtype"], case["config"]["clear_after"]
    tx = ampgrad.accumulate(optax.identity(), window, average=False)
    state = tx.init(jnp.zeros(5, dtype))
    for grad, expected in zip(case["inputs"]["grads"], case["expected"]["main_grad"], strict=True):
        flushed, _ = tx.update(jnp.array(grad, dtype), state, flush=True)
        assert_close(flushed, expected, trace["rtol"], trace["atol"])
        _, state = tx.update(jnp.array(grad, dtype), state)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [contextlib.nullcontext, jax.disable_jit])
def test_an_overflow_drops_its_window_and_backs_off_once(mode):
    with mode():
        result = run(ampgrad.mixed_precision(SGD, every=2), 0.0, [1.0, INF, 1.0, 1.0])
    assert result.params.tolist() == [0, 0, 0, -1]
    assert result.metrics["loss_scale"].tolist() == [2**15, 2**14, 2**14, 2**14]


def test_the_state_is_finite_after_a_dropped_window():
    state = run(ampgrad.mixed_precision(optax.adam(0.1), every=2), 0.0, [NAN, INF]).state
    assert all(np.isfinite(leaf) for leaf in jax.tree.leaves(state))


def test_bf16_params_without_masters_keep_the_states_dtypes():
    tx = ampgrad.accumulate(optax.adam(0.25, mu_dtype=jnp.bfloat16), 2)
    result = run(tx, jnp.bfloat16(1), [1.0] * 4)
    assert result.params.tolist() == [1, 0.75, 0.75, 0.5]
    assert optax.tree.get(result.state, "mu").dtype == jnp.bfloat16


def test_fp16_gradients_are_summed_in_fp32():
    result = run(ampgrad.accumulate(SGD, 8), jnp.float16(0), jnp.full(8, 40000, jnp.float16))
    assert result.params[-1] == -40000


def test_weighted_micro_batches_equal_one_batch():
    tokens, sizes = normal(0, 20), [3, 1, 9, 7]
    grads = [piece.mean() for piece in np.split(tokens, np.cumsum(sizes)[:-1])]
    result = run(ampgrad.accumulate(SGD, 4), 0.0, grads, weight=sizes)
    assert_close(result.params, [0, 0, 0, -tokens.mean()])


@pytest.mark.parametrize(
    ("every", "average", "expected"),
    [(2, True, [0, -2.8]), (2, False, [0, -28]), (1, True, [-1, -4]), (1, False, [-1, -28])],
)
def test_weight(every, average, expected):
    tx = ampgrad.accumulate(SGD, every, average=average)
    assert_close(run(tx, 0.0, [1.0, 3.0], weight=[1, 9]).params, expected)


def test_weight_zero_ignores_a_nan_micro_batch():
    tx = ampgrad.mixed_precision(optax.chain(recorder("value"), SGD), every=2)
    result = run(tx, 0.0, [NAN, 3.0], weight=[0, 2], value=[NAN, 5.0])
    assert result.params[-1] == -3
    assert ampgrad.inner_state(result.state)[0]["value"] == 5


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
def test_an_empty_window_touches_neither_optimizer_nor_scale(every, scaled):
    inner = optax.adamw(0.1, weight_decay=0.5)
    inner = ampgrad.dynamic_loss_scale(inner, growth_interval=1) if scaled else inner
    tx = ampgrad.accumulate(inner, every)
    result = run(tx, 1.0, [NAN] * every, weight=[0] * every)
    assert (result.params[-1], result.metrics["windows"][-1]) == (1, 1)
    assert_same_bits(result.state.inner_state, tx.init(1.0).inner_state)


def test_flush_closes_a_short_window_and_the_next_is_whole():
    flush = [False, True, False, False, False, False]
    result = run(ampgrad.accumulate(SGD, 4), 0.0, [1.0, 3.0, 1.0, 1.0, 1.0, 1.0], flush=flush)
    assert result.params.tolist() == [0, -2, -2, -2, -2, -3]


@pytest.mark.parametrize("every", [4, 1])
def test_resuming_with_a_shorter_window_closes_it_on_the_next_call(every):
    saved = run(ampgrad.accumulate(SGD, 8), 0.0, [1.0] * 5).state
    assert run(ampgrad.accumulate(SGD, every), 0.0, [7.0], saved).params[0] == -2


def test_value_reaches_inner_as_the_windows_mean():
    tx = ampgrad.accumulate(optax.chain(SGD, optax.contrib.reduce_on_plateau()), 2)
    state = run(tx, 0.0, [1.0, 1.0], value=[2.0, 6.0]).state
    assert optax.tree.get(state, "best_value") == 4


def test_value_is_averaged_over_the_calls_that_gave_one():
    tx = ampgrad.accumulate(recorder("value"), 3)
    state = tx.init(0.0)
    for extra_args in {"value": 2.0}, {}, {"value": 6.0, "weight": 3}:
        _, state = tx.update(1.0, state, **extra_args)
    assert ampgrad.inner_state(state)["value"] == 5


def test_a_leaf_may_lack_a_gradient_in_some_calls():
    tx = ampgrad.mixed_precision(optax.chain(optax.add_decayed_weights(0.5), SGD), every=2)
    params = {"w": jnp.float16(0)}
    state, step = tx.init(params), jax.jit(make_step(tx))
    for window, expected in (
        ((2.0, 2.0), -2),
        ((None, 4.0), -3),
        ((8.0, None), -5.5),
        ((None, None), -5.5),
    ):
        for grad in window:
            params, state = step(params, state, {"w": grad})
        assert params["w"] == ampgrad.master_params(state, params)["w"] == expected


@pytest.mark.parametrize(
    "schedule", [lambda windows: windows + 1, optax.linear_schedule(1, 11, 10)]
)
def test_a_schedule_counts_windows_skipped_ones_included(schedule):
    result = run(ampgrad.mixed_precision(SGD, every=schedule), 0.0, [INF] + [1.0] * 9)
    assert result.metrics["windows"].tolist() == [1, 1, 2, 2, 2, 3, 3, 3, 3, 4]


@pytest.mark.parametrize("length", [0, -3.0, NAN])
def test_a_schedule_never_gives_less_than_one(length):
    assert run(ampgrad.accumulate(SGD, lambda _: length), 0.0, [1.0, 1.0]).params.tolist() == [
        -1,
        -2,
    ]


def test_every_one_keeps_no_accumulator():
    state = ampgrad.mixed_precision(SGD).init(jnp.ones(100))
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 1


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.quick_cases("per_replica", "vmap")
def test_sums_run_over_micro_batches_and_replicas(launcher, every):
    grads, values = normal(0, 4, every, 3), normal(1, 4, every)
    weights = np.arange(4 * every).reshape(4, every)  # The first is 0.
    inner = optax.chain(recorder("value"), SGD)
    tx = ampgrad.mixed_precision(inner, every=every, axis_name=AXIS)
    result = run_replicas(
        tx, jnp.zeros((4, 3)), grads, None, launcher, weight=weights, value=values
    )
    mean = np.einsum("rc,rcp->p", weights, grads) / weights.sum()
    assert_close(result.params[:, -1], [-mean] * 4)
    assert_close(ampgrad.inner_state(result.state)[0]["value"], np.average(values, weights=weights))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("pmap", "shard_map")
def test_one_replicas_overflow_skips_the_window_on_all(launcher):
    grads = np.ones((4, 4), np.float32)
    grads[2, 0] = INF
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS)
    result = run_replicas(tx, jnp.zeros(4), grads, launcher=launcher)
    assert result.params.tolist() == [[0, 0, 0, -1]] * 4
    assert result.metrics["loss_scale"][:, -1].tolist() == [2**14] * 4


@pytest.mark.slow
def test_one_fp32_all_reduce_per_window():
    tx = ampgrad.mixed_precision(optax.adam(0.1), every=4, axis_name=AXIS)
    params = [jnp.ones(100, jnp.bfloat16), jnp.ones((20, 10), jnp.float16), jnp.ones(50)]
    (reduction,) = collectives(compile_replicated_step(tx, params, weight=1.0, value=1.0))
    assert (reduction.opcode, reduction.gated) == ("all-reduce", True)
    assert {dtype for dtype, _ in reduction.results} == {"f32"}
    assert reduction.size == 350 + 3  # With the sums of weights and values.
