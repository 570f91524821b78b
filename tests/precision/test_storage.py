"""The lean storages of master weights."""

import functools

import flax.serialization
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
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    make_mesh,
    make_step,
    normal,
    run,
    run_replicas,
    stacked,
)

BF16, FP16 = jnp.bfloat16, jnp.float16
STOCHASTIC = ampgrad.master_weights(SGD, storage="stochastic")
LEAN = ["remainder", "kahan", "stochastic"]
SCALED = {storage: ampgrad.mixed_precision(SGD, storage=storage) for storage in LEAN}
on_every_storage = pytest.mark.parametrize(
    ("storage", "dtype"),
    [*((storage, BF16) for storage in LEAN), ("kahan", FP16), ("stochastic", FP16)],
)


def masters(result):
    return ampgrad.master_params(result.state, at(result.params, -1))


@pytest.mark.parametrize(("storage", "size"), [("remainder", 2), ("kahan", 2), ("stochastic", 0)])
def test_extra_bytes_per_param(storage, size):
    state = ampgrad.master_weights(SGD, storage=storage).init(
        [jnp.ones(1000, BF16), jnp.ones(1000)]
    )
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 1000 == size


@pytest.mark.slow
@pytest.mark.parametrize("inner", [SGD, optax.adamw(1e-2)], ids=["sgd", "adamw"])
@pytest.mark.quick_cases("adamw")
def test_a_remainder_gives_the_bits_of_fp32_storage(inner):
    sizes = np.float32(10.0 ** np.linspace(-12, 12, 30_000))
    params, grads = (normal(0, 30_000) * sizes).astype(BF16), normal(1, 20, 30_000) * sizes / 4
    lean, full = (
        run(ampgrad.mixed_precision(inner, every=2, storage=storage), params, grads)
        for storage in ("remainder", "float32")
    )
    assert_same_bits(masters(lean), masters(full))
    assert (lean.params != full.params).mean() < 1e-3  # Only ties round differently.


def test_a_remainder_follows_fp32_storage_through_a_collapse():
    params = normal(0, 5000).astype(BF16)
    grads = [
        params.astype(np.float32) * (1 - np.float32(1e-6) * normal(1, 5000)),
        normal(2, 5000) / 1e9,
    ]
    lean, full = (
        run(ampgrad.master_weights(SGD, storage=storage), params, np.stack(grads))
        for storage in ("remainder", "float32")
    )
    assert_same_bits(masters(lean), masters(full))


@pytest.mark.parametrize(("dtype", "unit"), [(BF16, 1), (FP16, 1), (FP16, 2**-12)])
def test_kahan_adds_up_steps_below_half_an_ulp(dtype, unit):
    tx = ampgrad.master_weights(SGD, storage="kahan")
    result = run(tx, dtype(unit), np.full(1000, 1e-4 * unit, np.float32))
    assert abs(result.params[-1].astype(float) / unit - 0.9) < jnp.finfo(dtype).eps
    assert_close(masters(result) / unit, 0.9, atol=1e-3)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_compensation_next_to_a_tie_survives(dtype):
    eps = float(jnp.finfo(dtype).eps)
    tx, step = ampgrad.master_weights(SGD, storage="kahan"), eps / 2 - 2**-23
    result = run(tx, dtype(1 + eps), [-step, 0.0])  # The even neighbour lies across the tie.
    assert result.params.tolist() == [1 + eps] * 2
    assert_close(masters(result), 1 + eps + step, rtol=0, atol=eps**2)


@pytest.mark.parametrize(
    ("dtype", "start", "ulp"),
    [(BF16, 1.0, 2**-7), (BF16, -3.0, -(2**-6)), (FP16, 1.0, 2**-10), (FP16, -(2**-20), -(2**-24))],
)
@pytest.mark.parametrize("share", [0.01, 0.3])
def test_stochastic_rounding_is_unbiased(dtype, start, ulp, share):
    params = jnp.full((200, 250), start, dtype)
    result = run(STOCHASTIC, params, np.full((40, 200, 250), -share * ulp, np.float32))
    ups = np.diff(result.params.astype(float), axis=0, prepend=start) / ulp
    assert set(np.unique(ups)) == {0, 1}
    # Independent draws make the sums along each axis binomial.
    for axis, draws in enumerate(ups.shape):
        sums, variance = ups.sum(axis), draws * share * (1 - share)
        assert sums.mean() == pytest.approx(draws * share, abs=4 * np.sqrt(variance / sums.size))
        assert sums.var() == pytest.approx(variance, rel=0.08)


@pytest.mark.slow
def test_stochastic_rounding_is_seeded_resumable_and_independent_between_leaves():
    params, grads = (jnp.ones(200, BF16),) * 2, (np.full((6, 200), 1e-3, np.float32),) * 2
    tx, other = (ampgrad.mixed_precision(SGD, storage="stochastic", seed=seed) for seed in (1, 2))
    whole, first = run(tx, params, grads), run(tx, params, at(grads, slice(3)))
    state = flax.serialization.from_bytes(
        other.init(params), flax.serialization.to_bytes(first.state)
    )
    rest = run(tx, at(first.params, -1), at(grads, slice(3, 6)), state)
    assert_same_bits(rest.params, at(whole.params, slice(3, 6)))
    assert (whole.params[0] != whole.params[1]).any()
    assert (whole.params[0] != run(other, params, grads).params[0]).any()


@functools.cache
def after_a_sync(storage, dtype):
    grads = normal(1, 4, 8, 3000) / 1000
    grads[2, 1, 0] = INF  # One replica skips alone.
    tx = ampgrad.diloco(ampgrad.mixed_precision(SGD, every=2, storage=storage), AXIS, 2)
    result = run_replicas(tx, stacked(normal(0, 3000).astype(dtype)), grads)
    return result.params[:, -1], ampgrad.master_params(result.state, result.params[:, -1])


@pytest.mark.slow
@on_every_storage
@pytest.mark.quick_cases("kahan-bfloat16", "stochastic-float16")
def test_replicas_agree_after_a_sync_and_follow_fp32_storage(storage, dtype):
    params, full = after_a_sync(storage, dtype)
    assert (params == params[0]).all()
    assert (full == full[0]).all()
    tolerance = {"remainder": 0, "kahan": 1e-4, "stochastic": 6 * float(jnp.finfo(dtype).eps)}[
        storage
    ]
    assert_close(full, after_a_sync("float32", dtype)[1], tolerance, tolerance)


@pytest.mark.slow
@on_every_storage
@pytest.mark.quick_cases("kahan-float16", "remainder-bfloat16", "stochastic-bfloat16")
def test_an_edit_wins_and_a_skip_changes_nothing(storage, dtype):
    tx = SCALED[storage]
    assert run(tx, dtype(7), [0.5], tx.init(dtype(1))).params[-1] == 6.5

    trained = run(tx, jnp.full(500, 1000, dtype), normal(0, 1, 500))
    skipped = run(tx, trained.params[-1], np.full((1, 500), NAN), trained.state)
    assert_same_bits((skipped.params, masters(skipped)), (trained.params, masters(trained)))

    edited = jnp.resize(jnp.array([0, 1e-3, -2, 7, -INF], dtype), 500)
    result = run(tx, edited, np.zeros((1, 500)), trained.state)
    assert_same_bits(result.params[-1], edited)
    assert_close(
        masters(result), edited.astype(float), rtol=float(jnp.finfo(dtype).eps) / 2, atol=0
    )


@on_every_storage
def test_a_param_saturates_and_nan_shows(storage, dtype):
    largest = float(jnp.finfo(dtype).max)
    tx = ampgrad.master_weights(SGD, storage=storage)
    params = run(tx, jnp.array([largest, -largest, 1], dtype), [[-largest, largest, NAN]]).params[0]
    np.testing.assert_array_equal(params.astype(float), [largest, -largest, NAN])


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("storage", LEAN)
@pytest.mark.quick_cases("stochastic-auto", "kahan-explicit")
def test_sharding_changes_no_bit_and_gathers_nothing(storage, axis_type):
    tx, grads = SCALED[storage], normal(1, 2, 8, 6) / 100
    expected = run(tx, normal(0, 8, 6).astype(BF16), grads)
    rows = jax.NamedSharding(make_mesh(axis_type=axis_type), jax.P(AXIS))
    params, grads = jax.device_put((normal(0, 8, 6).astype(BF16), list(grads)), rows)
    state = params, tx.init(params)
    step = jax.jit(make_step(tx)).lower(*state, grads[0]).compile()
    params, state = step(*step(*state, grads[0]), grads[1])
    assert_same_bits(ampgrad.master_params(state, params), masters(expected))
    assert {op.size for op in collectives(step)} == {1}  # Only the overflow check.


def test_a_dtype_or_state_that_a_storage_cannot_serve_is_named():
    remainder = ampgrad.master_weights(SGD, storage="remainder")
    with pytest.raises(
        ValueError, match=r"needs bfloat16 params, but params\['w'\] is float16.*'kahan'"
    ):
        remainder.init({"w": FP16(1)})
    with pytest.raises(ValueError, match=r"is float8_e4m3fn\. Cast it, or pass storage='float32'"):
        ampgrad.master_weights(SGD, storage="kahan").init(jnp.float8_e4m3fn(1))
    with pytest.raises(ValueError, match="made with storage='float32', not 'remainder'"):
        remainder.update(1.0, ampgrad.master_weights(SGD).init(BF16(1)), BF16(1))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA drops the barriers too early")
@pytest.mark.parametrize("storage", LEAN)
def test_no_temporary_undoes_the_saving(storage):
    tx = ampgrad.mixed_precision(optax.adamw(0.1), every=2, storage=storage)
    params, grads = [jnp.ones((128, 128), BF16)] * 2, [jnp.ones((128, 128))] * 2
    step = jax.jit(make_step(tx), donate_argnums=(0, 1)).lower(params, tx.init(params), grads)
    assert step.compile().memory_analysis().temp_size_in_bytes < 128 * 128
