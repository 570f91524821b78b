"""With default settings, a constant of -inf stops no sync, and a bad batch loses no replica."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    INF,
    LAUNCHERS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    normal,
    run_replicas,
    stacked,
)

GRADS = normal(0, 4, 8, 6)
LOWEST = np.finfo(np.float32).min
DECAYED = optax.chain(optax.add_decayed_weights(0.1), optax.clip_by_global_norm(9), optax.adam(0.5))
SETTINGS = {
    "plain": {},
    "weighted": {"weighted": True, "fragments": 2, "mix": 0.5},
    "outer": {"outer": DECAYED, "delay": 1, "mix": 0.5},
    "quantize": {"codec": ampgrad.quantize(4), "reject_outliers": 9, "heal": True},
    "sparsify": {"codec": ampgrad.sparsify(1 / 4, block_size=8), "outer": SGD},
    "eager": {"eager": True, "codec": "bf16"},
    "narrow": {"anchor_dtype": "bfloat16", "outer": optax.sgd(0.7, 0.9)},
}


@functools.cache  # So that each compiles once.
def local(period, inner=SGD, **settings):
    return ampgrad.local_sgd(inner, AXIS, period, **settings)


def trained(tx, params, grads, direct=True, launcher="vmap", **extra_args):
    return run_replicas(tx, params, grads, None, launcher, direct, **extra_args)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.quick_cases("outer")
def test_an_infinite_constant_syncs_as_if_it_were_zero(name):
    tx = ampgrad.local_sgd(optax.adamw(0.1), AXIS, 2, **SETTINGS[name])
    grads, ends = {"w": GRADS, "mask": np.zeros((4, 8, 3), np.float32)}, stacked(np.arange(8) == 7)
    weight = np.tile(np.float32([[0], [1], [2], [3]]), 8)

    def result(mask):
        params = stacked({"w": jnp.ones(6), "mask": jnp.float32(mask)})
        return trained(tx, params, grads, sync=ends, weight=weight)

    masked, plain = result([0, -INF, INF]), result([0, 0, 0])
    assert_close(masked.params["w"], plain.params["w"])
    assert (masked.params["mask"][..., 1:] == [-INF, INF]).all()
    assert_same_bits(masked.metrics, plain.metrics)
    ampgrad.check_health(masked.state)


@pytest.mark.parametrize(
    ("launcher", "storage", "direct"),
    list(
        zip(
            LAUNCHERS,
            [None, "float32", "remainder8", "kahan", "stochastic"],
            [1, 0, 1, 0, 1],
            strict=True,
        )
    ),
)
@pytest.mark.exhaustive
def test_a_16_bit_constant_stays_under_weight_decay(launcher, storage, direct):
    inner = optax.chain(optax.add_decayed_weights(1e-9), SGD)
    inner = ampgrad.master_weights(inner, storage=storage) if storage else inner
    params, grads = stacked(jnp.bfloat16([0, -INF])), np.zeros((4, 2, 2), np.float32)
    grads[..., 0] = [[1], [2], [3], [6]]
    result = trained(ampgrad.local_sgd(inner, AXIS, 2), params, grads, direct, launcher)
    assert result.params[:, -1].tolist() == [[-6, -INF]] * 4


@pytest.mark.parametrize("value", [-INF, LOWEST, -1e9])
@pytest.mark.parametrize("outer", [None, optax.sgd(0.5)], ids=["plain", "anchored"])
@pytest.mark.exhaustive
def test_replicas_that_start_apart_beside_a_mask_are_averaged(outer, value):
    params = np.float32([[1, value], [2, value], [3, value], [6, value]])
    result = trained(local(1, outer=outer), params, np.zeros((4, 2, 2), np.float32))
    assert (result.params == np.float32([3, value])).all()


@pytest.mark.parametrize("fault", [[INF, -INF], [-INF, -INF], [9, INF], [NAN, -INF], [NAN, NAN]])
@pytest.mark.parametrize("outer", [None, optax.sgd(0.5)], ids=["plain", "anchored"])
def test_any_other_inf_is_left_out_and_overwritten(outer, fault):
    params = np.float32([[1, -INF], [2, -INF], [6, -INF], fault])
    result = trained(local(1, outer=outer), params, np.zeros((4, 2, 2), np.float32))
    if fault == [9, INF]:  # Two patterns with as many: neither is known to be the constant.
        assert not result.metrics["live_replicas"].any()
    else:
        assert (result.params == np.float32([3, -INF])).all()
        assert result.metrics["live_replicas"].tolist() == [[3, 4]] * 4


RECIPES = {
    "local_sgd": lambda inner: ampgrad.local_sgd(inner, AXIS, 2),
    "experts": lambda inner: ampgrad.local_sgd(inner, AXIS, 2, mask=(True, False)),
    "diloco": lambda inner: ampgrad.diloco(inner, AXIS, 4, fragments=2, delay=1, mix=0.5),
    "slowmo": lambda inner: ampgrad.slowmo(ampgrad.accumulate(inner, 2), AXIS, 2),
    "sparse_loco": lambda inner: ampgrad.sparse_loco(inner, AXIS, 2),
    "nested": lambda inner: ampgrad.diloco(ampgrad.local_sgd(inner, AXIS, 2), AXIS, 4),
    "compact": lambda inner: ampgrad.diloco(ampgrad.compact_state(inner, min_size=0), AXIS, 2),
}


@IN_BOTH_WAYS
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.exhaustive
def test_a_bad_batch_is_skipped_as_a_loss_scale_would(name, direct):
    grads, params = (GRADS.copy(), GRADS[..., 0].copy()), stacked((jnp.ones(6), 1.0))
    grads[0][1, 2, 0], grads[1][2, 3], grads[0][3, 4] = NAN, -INF, 1e30
    inner = optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))
    bare, scaled = RECIPES[name](inner), ampgrad.static_loss_scale(RECIPES[name](inner), 1)
    bare, scaled = (trained(tx, params, grads, direct) for tx in (bare, scaled))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(ampgrad.inner_state(bare.state)))
    assert_close(bare.params, scaled.params)
    ampgrad.check_health(bare.state)


@IN_BOTH_WAYS
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica-apply_gradients")
def test_only_the_bad_batch_is_lost(launcher, direct):
    grads = [[1.0, 1], [NAN, 2], [3, 3], [7, 7]]
    result = trained(local(2), jnp.zeros(4), grads, direct, launcher)
    assert result.params.T.tolist() == [[-1, 0, -3, -7], [-6] * 4]
    assert (result.metrics["live_replicas"] == 4).all()


def test_a_replica_that_keeps_skipping_is_reported_across_syncs():
    grads = GRADS.copy()
    grads[2, 3:] = NAN
    state = trained(local(2), jnp.zeros((4, 6)), grads).state
    ampgrad.check_health(state, patience=6)
    with pytest.raises(RuntimeError, match="1 of 4 replicas skipped their last steps, up to 5"):
        ampgrad.check_health(state)


def test_an_optimizer_with_zero_nans_gets_them():
    grads = np.float32([[[NAN, 1]], [[NAN, 3]]])
    tx = local(1, optax.chain(optax.zero_nans(), optax.sgd(1.0, 0.5)))
    assert trained(tx, jnp.zeros((2, 2)), grads).params.tolist() == [[[0, -2]]] * 2


ADAM, CLEAN = optax.adam(0.1), optax.zero_nans()
NOISY = optax.stateless_with_tree_map(lambda x, _: x + 0 * lax.axis_index(AXIS))
# Each with a fault that it does not clean before its moments have seen it.
CLEANS_BADLY = {
    "late": (optax.chain(ADAM, CLEAN), NAN),
    "late_check": (optax.chain(ADAM, optax.apply_if_finite(optax.identity(), 9)), NAN),
    "not_inf": (optax.chain(CLEAN, ADAM, CLEAN), INF),
    "in_part": (optax.chain(optax.masked(CLEAN, (True, False)), ADAM), NAN),
    "huge": (optax.chain(CLEAN, ADAM), 1e25),
    "names_the_axis": (optax.chain(NOISY, ADAM), NAN),
}


@IN_BOTH_WAYS
@pytest.mark.parametrize("name", CLEANS_BADLY)
def test_a_fault_that_the_optimizer_lets_through_costs_only_its_step(name, direct):
    inner, fault = CLEANS_BADLY[name]
    grads, params = (GRADS[..., 0].copy(), GRADS[..., 1].copy()), stacked((1.0, 1.0))
    grads[1][2, 3] = fault
    own, plain = (trained(local(2, x), params, grads, direct) for x in (inner, ADAM))
    assert_close(own.params, plain.params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(own.state))
    assert (own.metrics["live_replicas"] == 4).all()


@pytest.mark.parametrize("every", [1, 2])
def test_a_huge_gradient_is_skipped_although_the_optimizer_cleans_nan(every):
    """It would stay in the sums of `MultiSteps`, and plain SGD's result would pass for finite."""
    summed = optax.MultiSteps(SGD if every == 1 else ADAM, every).gradient_transformation()
    grads = GRADS[..., 0].copy()
    grads[2, 2] = 1e25
    own, plain = (
        trained(local(4, x), jnp.zeros(4), grads) for x in (optax.chain(CLEAN, summed), summed)
    )
    assert_close(own.params, plain.params)
    assert np.abs(own.params).max() < 10


@pytest.mark.parametrize("has_scale", [False, True])
def test_a_decayed_constant_fails_no_check_of_the_result(has_scale):
    inner = optax.chain(CLEAN, optax.add_decayed_weights(0.5), SGD)
    if has_scale:
        inner = ampgrad.static_loss_scale(inner, 1, check="result")
    params = stacked(np.float32([4, -INF]), 2)
    result = trained(local(1, inner), params, np.zeros((2, 1, 2), np.float32))
    assert result.params.tolist() == [[[2, -INF]]] * 2


@pytest.mark.parametrize("settings", [{}, {"outer": SGD, "mix": 0.5, "delay": 1, "fragments": 2}])
@pytest.mark.quick_cases("settings0")
def test_params_that_broke_all_the_same_are_back_after_a_period(settings, unguarded):
    grads = GRADS.copy()
    grads[1, 0] = NAN
    result = trained(local(2, unguarded(SGD), **settings), jnp.zeros((4, 6)), grads)
    assert np.isfinite(result.params[:, 2:]).all()
    if not settings:
        assert_close(at(result.params, 1, 1), -GRADS[[0, 2, 3], :2].sum(1).mean(0))
