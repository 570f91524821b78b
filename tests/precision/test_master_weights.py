import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import INF, SGD, assert_close, assert_same_bits, make_step, normal, run

TX = ampgrad.master_weights(SGD)
both_dtypes = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])


def test_steps_below_half_an_ulp_add_up():
    grads = np.full(1000, 1e-4, np.float32)
    result = run(TX, jnp.bfloat16(1), grads)
    masters = np.subtract.accumulate(np.float32([1, *grads]))[1:]
    assert_same_bits(result.params, masters.astype(jnp.bfloat16))
    assert_close(ampgrad.master_params(result.state, result.params[-1]), 0.9, atol=1e-4)


@both_dtypes
def test_params_are_the_rounded_fp32_run_at_every_magnitude(dtype):
    magnitudes = np.float32(10.0 ** np.linspace(-9, 4, 20_000))  # fp16 subnormals included.
    params, grads = (
        (normal(0, 20_000) * magnitudes).astype(dtype),
        normal(1, 6, 20_000) * magnitudes,
    )
    result, plain = run(TX, params, grads / 8), run(SGD, params.astype(np.float32), grads / 8)
    assert_same_bits(result.params, plain.params.astype(dtype))
    assert_same_bits(ampgrad.master_params(result.state, result.params[-1]), plain.params[-1])


@both_dtypes
def test_ties_round_to_even(dtype):
    lower = np.arange(1, 2**14, dtype=np.uint16)
    lower = lower[lower > 2**11] if dtype == jnp.bfloat16 else lower  # The CPU flushes subnormals.
    params, upper = lower.view(dtype), (lower + 1).view(dtype)
    ties = (params.astype(np.float32) + upper.astype(np.float32)) / 2
    result = run(TX, params, np.stack([params.astype(np.float32) - ties, 0 * ties]))
    assert_same_bits(result.params[-1], ties.astype(dtype))
    assert_same_bits(ampgrad.master_params(result.state, result.params[-1]), ties)


@both_dtypes
@pytest.mark.parametrize("shrink", [1e-3, 1e-4, 1e-6])
def test_a_param_that_collapses_keeps_its_master(dtype, shrink):
    params = normal(0, 5000).astype(dtype)
    wide = params.astype(np.float32)
    grads = np.stack([wide * (1 - np.float32(shrink) * normal(1, 5000)), 0 * wide])
    result = run(TX, params, grads)
    assert_same_bits(ampgrad.master_params(result.state, result.params[-1]), wide - grads[0])


def test_fp16_adam_with_tiny_gradients_matches_fp32():
    grads, adam = [[0.0, 1e-6]] * 5, optax.adam(1e-3)
    result = run(ampgrad.master_weights(adam), jnp.ones(2, jnp.float16), grads)
    expected = run(adam, jnp.ones(2), grads).params[-1]
    assert_close(ampgrad.master_params(result.state, result.params[-1]), expected)


@pytest.mark.parametrize("tx", [TX, ampgrad.mixed_precision(SGD, every=2)])
def test_weights_loaded_after_init_win(tx):
    state, sevens = tx.init(jnp.bfloat16(1)), jnp.bfloat16(7)
    assert ampgrad.master_params(state, sevens) == 7
    assert run(tx, sevens, [0.5], state, flush=[True]).params[-1] == 6.5


def test_an_edit_replaces_only_the_masters_it_touches():
    params = jnp.ones(2, jnp.bfloat16)
    params, state = make_step(TX)(params, TX.init(params), jnp.full(2, 2.0**-12))
    params, state = make_step(TX)(params.at[0].set(0), state, jnp.zeros(2))
    assert ampgrad.master_params(state, params).tolist() == [0, 1 - 2.0**-12]


@both_dtypes
def test_rounding_saturates(dtype):
    largest = float(jnp.finfo(dtype).max)
    result = run(TX, jnp.array([largest, -largest], dtype), [[-largest / 256, largest / 256]] * 2)
    assert result.params[-1].tolist() == [largest, -largest]


def test_an_infinite_param_such_as_a_mask_stays():
    assert run(TX, jnp.float16([-INF, 1]), [[0.0, 0.5]]).params[-1].tolist() == [-INF, 0.5]


def test_only_16_bit_leaves_get_a_copy():
    state = TX.init({"half": jnp.ones(3, jnp.float16), "single": jnp.ones(5), "int": jnp.arange(7)})
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(3,)]


def test_params_and_fresh_state_can_be_donated_together():
    tx = ampgrad.mixed_precision(optax.contrib.schedule_free_sgd(0.5))
    params = {"half": jnp.ones(2, jnp.float16), "single": jnp.ones(2)}
    step = jax.jit(make_step(tx), donate_argnums=(0, 1))
    params, _ = step(params, tx.init(params), optax.tree.ones_like(params, jnp.float32))
    assert params["half"].tolist() == params["single"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("at_init", "now", "message"),
    [
        (jnp.float16, jnp.float32, r"params\['w'\].*no longer 16-bit.*optax.apply_updates"),
        (jnp.float32, jnp.float16, r"params\['w'\].*no master.*before calling init"),
    ],
)
def test_a_changed_dtype_is_refused(at_init, now, message):
    with pytest.raises(ValueError, match=message):
        TX.update({"w": 1.0}, TX.init({"w": at_init(1)}), {"w": now(1)})


def test_master_params_gathers_partitions():
    tx = optax.partition({"a": TX, "b": TX, "c": SGD}, {name: name for name in "abc"})
    params = dict.fromkeys("abc", jnp.bfloat16(1))
    params, state = make_step(tx)(params, tx.init(params), {"a": 2**-12, "b": 2**-11, "c": 0.5})
    expected = {"a": 1 - 2**-12, "b": 1 - 2**-11, "c": 0.5}
    assert_same_bits(ampgrad.master_params(state, params), jax.tree.map(np.float32, expected))


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (SGD, {"w": jnp.float16(1)}, "no master weights"),
        (TX, {"params": {"w": jnp.float16(1)}}, "no leaf 'w'"),
        (TX, {"w": jnp.ones(4, jnp.float16)}, "both replicated or neither"),
    ],
)
def test_master_params_never_falls_back_to_rounded_params(tx, params, message):
    with pytest.raises(ValueError, match=message):
        ampgrad.master_params(tx.init({"w": jnp.float16(1)}), params)
