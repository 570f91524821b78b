import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    INF,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    make_mesh,
    make_step,
    run,
    trace_cases,
)

SCALED_ADAMW = ampgrad.dynamic_loss_scale(optax.adamw(optax.linear_schedule(0.1, 0.0, 5)))


def replay(tx, case, state=None, **extra_args):
    grads = np.where(case["inputs"]["found_inf"], INF, 0.5)
    result = run(tx, 0.0, grads, state, **extra_args)
    applied = ~np.bool_(case["inputs"]["found_inf"]) & np.bool_(extra_args.get("weight", 1))
    assert_close(result.params, -0.5 * np.cumsum(applied))
    return result.metrics["loss_scale"]


def paddle_scale(config, **bounds):
    return ampgrad.dynamic_loss_scale(
        SGD,
        growth_interval=config["incr_every_n_steps"],
        growth_factor=config["incr_ratio"],
        backoff_factor=config["decr_ratio"],
        backoff_after=config["decr_every_n_nan_or_inf"],
        max_scale=None,
        **bounds,
    )


@trace_cases("loss_scale_paddle")
def test_paddle_static_trace(trace, case):
    tx = ampgrad.accumulate(paddle_scale(case["config"], min_scale=1), 1)
    # Through the state, because one case starts below its floor, which is refused as a setting.
    scale = jnp.float32(case["config"]["init_loss_scaling"])
    state = optax.tree.set(tx.init(0.0), loss_scale=scale)
    # Paddle's stop_update freezes the scale, as an empty window does.
    weight = 1 - np.array(case["inputs"].get("stop_update", [0] * len(case["expected"]["scale"])))
    assert_close(
        replay(tx, case, state, weight=weight), case["expected"]["scale"], trace["rtol"], 0
    )


@trace_cases("loss_scale_paddle_eager")
def test_paddle_eager_trace_until_it_overflows(trace, case):
    config = case["config"]
    tx = paddle_scale(config, initial_scale=config["init_loss_scaling"], min_scale=None)
    scales, expected = replay(tx, case), np.float32(case["expected"]["scale"])
    finite = np.isfinite(expected)
    assert_close(scales[finite], expected[finite], trace["rtol"], 0)
    assert np.isfinite(scales).all()


@trace_cases("loss_scale_torch")
def test_pytorch_trace(trace, case):
    config = dict(case["config"])
    tx = ampgrad.dynamic_loss_scale(
        SGD, initial_scale=config.pop("init_scale"), min_scale=None, max_scale=None, **config
    )
    assert_close(replay(tx, case), case["expected"]["scale"], trace["rtol"], 0)


@trace_cases("loss_scale_flax")
def test_flax_trace_which_grows_one_step_later(trace, case):
    config = case["config"]
    tx = ampgrad.dynamic_loss_scale(
        SGD,
        initial_scale=config["scale"],
        growth_interval=config["growth_interval"] + 1,
        growth_factor=config["growth_factor"],
        backoff_factor=config["backoff_factor"],
        min_scale=config["minimum_scale"],
        max_scale=np.finfo(np.float32).max,
    )
    assert_close(replay(tx, case), case["expected"]["scale"], trace["rtol"], 0)


def train(tx, param, slopes):
    """Descends on `slope * param`, with real scaled gradients."""

    def body(carry, slope):
        _, grad = ampgrad.value_and_grad(lambda p: slope * p.astype(jnp.float32), carry[1])(
            carry[0]
        )
        return make_step(tx)(*carry, grad), None

    return jax.lax.scan(body, (param, tx.init(param)), jnp.array(slopes))[0]


@pytest.mark.parametrize(("max_scale", "ceiling"), [(2**32, 2.0**32), (None, 2.0**127)])
def test_scale_stops_at_its_ceiling_and_params_still_move(max_scale, ceiling):
    tx = ampgrad.dynamic_loss_scale(SGD, growth_interval=1, max_scale=max_scale)
    param, state = train(tx, jnp.float32(0), [0.0] * 300 + [0.5] * 2)
    assert (param, ampgrad.metrics(state)["loss_scale"]) == (-1, ceiling)


@pytest.mark.parametrize(("min_scale", "floor"), [(1, 1.0), (None, 2.0**-126)])
def test_500_nan_steps_change_nothing(min_scale, floor):
    tx = ampgrad.dynamic_loss_scale(optax.adam(0.25), min_scale=min_scale)
    param, state = train(tx, jnp.float16(1), [NAN] * 500)
    report = ampgrad.metrics(state)
    assert (param, optax.tree.get(state, "count")) == (1, 0)
    assert (report["loss_scale"], report["consecutive_skips"]) == (floor, 500)
    assert run(tx, param, [2.0], state).params[0] == 0.75


@pytest.mark.parametrize("floor", [128, 0.25])
def test_floor_survives_jit(floor):
    tx = ampgrad.dynamic_loss_scale(SGD, min_scale=floor)
    assert run(tx, 0.0, [INF] * 40).metrics["loss_scale"][-1] == floor


@pytest.mark.parametrize("scale", [2**15, np.int64(2**15), np.float64(2**15), jnp.float16(2**15)])
def test_any_kind_of_initial_scale_runs_in_fp32(scale):
    tx = ampgrad.dynamic_loss_scale(SGD, initial_scale=scale, growth_interval=1)
    scales = run(tx, 0.0, [1.0, 1.0, INF]).metrics["loss_scale"]
    assert_same_bits(scales, np.float32([2**16, 2**17, 2**16]))


@pytest.mark.parametrize("bad", [INF, -INF, NAN])
def test_a_skipped_step_leaves_no_trace_in_adamw(bad):
    tx, params = SCALED_ADAMW, {"a": jnp.ones(2), "b": 1.0}
    skipped = run(tx, params, {"a": [[1.0, 2.0], [3.0, bad], [5.0, 6.0]], "b": [1.0, 2.0, 3.0]})
    clean = run(tx, params, {"a": [[1.0, 2.0], [5.0, 6.0]], "b": [1.0, 3.0]})
    assert_same_bits(at(skipped.params, -1), at(clean.params, -1))
    assert_same_bits(ampgrad.inner_state(skipped.state), ampgrad.inner_state(clean.state))


@pytest.mark.parametrize("size", [3, 10_000])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_the_check_is_exact(size, dtype):
    grads = np.full((3, size), 1.8e19 / size**0.5, dtype)  # Their squared norm just fits fp32.
    grads[1, -1], grads[2, 0] = INF, NAN
    tx = ampgrad.static_loss_scale(optax.set_to_zero(), 1)
    assert run(tx, jnp.zeros(size, dtype), grads).metrics["finite"].tolist() == [True, False, False]


def test_a_clip_before_the_wrapper_cannot_hide_an_overflow():
    tx = optax.chain(optax.clip(1.0), ampgrad.dynamic_loss_scale(SGD))
    param, state = train(tx, jnp.float16(1), [100.0])
    assert (param, ampgrad.metrics(state)["skipped_steps"]) == (1, 1)


def test_a_static_scale_follows_its_setting_after_a_restore():
    saved = ampgrad.static_loss_scale(SGD, 4).init(0.0)
    result = run(ampgrad.static_loss_scale(SGD, 64), 0.0, [1.0, INF], saved)
    assert result.metrics["loss_scale"].tolist() == [64, 64]


@pytest.mark.slow
def test_model_shards_skip_together():
    tx = ampgrad.mixed_precision(SGD, every=2, model_axis_name="model", initial_scale=8)
    params = jnp.zeros(4, jnp.float16)
    state = tx.init(params)
    specs = jax.tree.map(lambda x: jax.P("model") if x.ndim else jax.P(), (params, state))
    mesh = make_mesh(names=("model",))
    step = jax.shard_map(make_step(tx), mesh=mesh, in_specs=(*specs, specs[0]), out_specs=specs)
    for grads in [1, INF, 1, 1], [1, 1, 1, 1], [1, 2, 3, 4], [1, 2, 3, 4]:
        params, state = jax.jit(step)(params, state, jnp.float32(grads))
    assert params.tolist() == [-1, -2, -3, -4]
    assert ampgrad.metrics(state)["loss_scale"] == 4


@pytest.mark.parametrize("hysteresis", [1, 2, 3])
def test_hysteresis_counts_overflows_until_the_scale_grows(hysteresis):
    overflows = np.random.default_rng(0).random(200) < 0.25
    scale, allowance, clean, expected = 2.0**15, hysteresis, 0, []
    for overflow in overflows:
        allowance, clean = allowance - overflow, 0 if overflow else clean + 1
        if overflow and allowance <= 0:
            scale = max(scale / 2, 1)
        if clean == 4:
            scale, allowance, clean = scale * 2, hysteresis, 0
        expected.append(scale)
    tx = ampgrad.mixed_precision(SGD, hysteresis=hysteresis, growth_interval=4)
    assert replay(tx, {"inputs": {"found_inf": overflows}}).tolist() == expected


def test_hysteresis_needs_a_dynamic_scale_with_no_other_rule():
    with pytest.raises(ValueError, match="two rules"):
        ampgrad.dynamic_loss_scale(SGD, hysteresis=2, backoff_after=2)
    with pytest.raises(ValueError, match="hysteresis=0"):
        ampgrad.dynamic_loss_scale(SGD, hysteresis=0)
    with pytest.raises(TypeError, match="hysteresis would have no effect"):
        ampgrad.mixed_precision(SGD, loss_scale=8, hysteresis=2)
