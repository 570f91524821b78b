"""bf16 sums, 24-bit masters, and local SGD's lean copies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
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
    make_mesh,
    normal,
    run_replicas,
    stacked,
    stepped,
)

BF16 = {"accumulator_dtype": jnp.bfloat16}


@IN_BOTH_WAYS
def test_a_window_of_a_thousand_is_unbiased(direct):
    tx, zeros = ampgrad.accumulate(SGD, 1000, **BF16), jnp.zeros(4096)

    def call(_, carry):
        return stepped(tx, carry[0], zeros + 0.3, carry[1], direct=direct)

    params, state = jax.lax.fori_loop(0, 1000, call, (zeros, tx.init(zeros)))
    assert state.sums.gradient_sum.dtype == jnp.bfloat16
    assert float(params.mean()) == pytest.approx(-0.3, rel=0.002)  # Nearest rounding gives -0.128.
    assert 0 < float(params.std()) < 0.02


def test_a_thousand_microbatches_are_unbiased():
    params = jnp.zeros(4096, jnp.bfloat16)
    state = ampgrad.static_loss_scale(SGD, 1).init(params)
    differentiate = ampgrad.value_and_grad(
        lambda p, x: (p * x).astype(jnp.float32).sum(), state, microbatches=1000, **BF16
    )
    _, grads = differentiate(params, jnp.full(1000, 0.375, jnp.bfloat16))
    assert grads.dtype == jnp.float32
    assert float(grads.mean()) == pytest.approx(0.375, rel=0.002)
    assert 0 < float(grads.std()) < 0.02


def test_a_sum_that_shard_map_has_reduced_stays_equal_on_all_replicas():
    def gradient(params, rows):
        state = ampgrad.static_loss_scale(SGD, 1).init(params)
        return ampgrad.value_and_grad(lambda p, x: (p * x).sum(), state, microbatches=2, **BF16)(
            params, rows
        )[1]

    specs = {"in_specs": (jax.P(), jax.P(AXIS)), "out_specs": jax.P()}
    rows = normal(0, 8, 3)
    grads = jax.jit(jax.shard_map(gradient, mesh=make_mesh(), **specs))(jnp.ones(3), rows)
    assert_close(grads, rows.sum(0) / 2, atol=0.03)


def test_bf16_sums_keep_weights_overflows_and_replicas():
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, **BF16)
    grads = [[1.0, INF, 1.0, NAN], [1.0, 1.0, 256.0, 4.0]]
    weight = [[1.0, 1.0, 1.0, 0.0], [1.0, 1.0, 1.0, 0.0]]
    result = run_replicas(tx, jnp.zeros(2), grads, launcher="vmap", weight=weight)
    np.testing.assert_array_equal(result.params, [[0, 0, 0, -128.5]] * 2)  # That is no bf16.


def test_a_state_or_a_dtype_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match="accumulator_dtype=float32"):
        ampgrad.accumulate(SGD, 2, **BF16).update(1.0, ampgrad.accumulate(SGD, 2).init(1.0))
    for dtype in jnp.float16, "bf16", None, 16:
        with pytest.raises(ValueError, match="accumulator_dtype"):
            ampgrad.accumulate(SGD, 2, accumulator_dtype=dtype)


def test_remainder8_is_one_of_the_two_nearest_24_bit_floats():
    tx = ampgrad.master_weights(SGD, storage="remainder8")
    start, grad = jnp.asarray(normal(0, 4096), jnp.bfloat16), normal(1, 4096) / 1024
    exact = np.asarray(start, np.float32) - grad
    spacing = 2.0 ** (np.floor(np.log2(np.abs(np.float64(exact)))) - 15)
    params, state = stepped(tx, start, grad, direct=True)
    masters = np.asarray(ampgrad.master_params(state, params))
    assert state.masters.dtype == jnp.int8
    assert np.all(masters % spacing == 0)
    assert np.all(np.abs(masters - exact) < spacing)
    assert_close(params, masters, rtol=2**-8, atol=0)


@pytest.mark.parametrize("other", ["float32", "remainder"])
def test_masters_move_to_24_bits_and_back(other):
    old, new = (ampgrad.master_weights(SGD, storage=x) for x in (other, "remainder8"))
    start = jnp.asarray(normal(0, 4096), jnp.bfloat16)
    params, state = stepped(old, start, normal(1, 4096) / 64, direct=True)
    lean = ampgrad.adopt(new.init(params), state)
    masters = ampgrad.master_params(lean, params)
    assert_close(masters, ampgrad.master_params(state, params), rtol=2**-15, atol=0)
    back = ampgrad.master_params(ampgrad.adopt(old.init(params), lean), params)
    assert_close(back, masters, rtol=2**-23, atol=0)


START = jnp.asarray(normal(0, 64, 256) / 16, jnp.bfloat16).astype(jnp.float32)
PARAMS = stacked({"w": START, "frozen": jnp.ones(2)}, 2)
LEAN = {"state_bits": 8, "anchor_dtype": jnp.bfloat16}


def diloco(**settings):
    return ampgrad.diloco(optax.sgd(0.05), AXIS, 2, codec=ampgrad.quantize(4), **settings)


def trained(tx, calls=8, params=PARAMS, state=None):
    grads = {"w": normal(1, 2, calls, 64, 256), "frozen": None}
    return run_replicas(tx, params, grads, state, "vmap")


@pytest.mark.parametrize("settings", [{}, {"fragments": 2, "delay": 1, "mix": 0.5}])
@pytest.mark.exhaustive
def test_diloco_with_lean_copies_follows_the_full_one(settings):
    lean, full = trained(diloco(**settings, **LEAN)), trained(diloco(**settings))
    ours, exact = (
        ampgrad.anchor_params(x.state, at(x.params, slice(None), -1)) for x in (lean, full)
    )
    assert_same_bits(ours["w"][0], ours["w"][1])
    assert np.linalg.norm(ours["w"] - exact["w"]) < 0.12 * np.linalg.norm(exact["w"] - PARAMS["w"])
    parts = ampgrad.memory_report(diloco(**settings, **LEAN), at(PARAMS, 0)).parts
    held = [parts[x] / 64 / 256 for x in ("anchor", "outer optimizer", "error feedback")]
    assert_close(held, [2, 1 + 2 / 32, 1 + 2 / 32], atol=0.002)  # Blocks leave room for 8 shards.


@pytest.mark.slow
def test_a_bf16_anchor_does_not_round_a_frozen_leaf():
    result = trained(diloco(**LEAN), params=PARAMS | {"frozen": jnp.full((2, 2), 1.001)})
    np.testing.assert_array_equal(result.params["frozen"], np.float32(1.001))


@pytest.mark.slow
def test_a_bf16_anchor_takes_steps_below_its_ulp():
    tx = ampgrad.local_sgd(SGD, AXIS, 1, outer=SGD, anchor_dtype=jnp.bfloat16)
    result = run_replicas(
        tx, jnp.ones((2, 4096)), np.full((2, 100, 4096), 1e-4, np.float32), launcher="vmap"
    )
    assert result.params[0, -1].mean() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.slow
def test_what_a_first_anchor_loses_is_not_taken_for_progress():
    tx, params = ampgrad.diloco(SGD, AXIS, 1, anchor_dtype=jnp.bfloat16), jnp.full((2, 64), 1.003)
    grads = np.zeros((2, 21, 64), np.float32)
    grads[:, -1] = 0.25
    result = run_replicas(tx, params, grads, launcher="vmap")
    assert_close(result.params[:, :-1], 1.003, atol=2**-7)
    assert_close(result.params[:, -1], 1.003 - 0.7 * 1.9 * 0.25, atol=2**-6)


@pytest.mark.slow
def test_lean_copies_move_to_full_ones_and_other_fragments(tmp_path):
    lean = trained(diloco(**LEAN), 4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", lean.state)
    full = ampgrad.restore(tmp_path / "run", jax.vmap(diloco().init)(PARAMS))
    assert all(np.abs(x["w"]).max() > 0 for x in (full.options["residual"], full.options["anchor"]))
    cut = ampgrad.adopt(jax.vmap(diloco(fragments=2, **LEAN).init)(PARAMS), full)
    back = ampgrad.adopt(jax.vmap(diloco().init)(PARAMS), cut)
    assert_close(back, full, rtol=0, atol=2e-3)
    with pytest.raises(ValueError, match="state_bits; anchor_dtype"):
        trained(diloco(), 1, state=lean.state)
