import collections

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
    collectives,
    compile_replicated_step,
    make_mesh,
    make_step,
    normal,
    run_replicas,
    stacked,
)


def sync_steps(result):
    assert (result.metrics["synced"] == result.metrics["synced"][0]).all()
    return (np.flatnonzero(result.metrics["synced"][0]) + 1).tolist()


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica", "pmap")
def test_a_replica_that_overflows_skips_its_step_and_joins_the_sync(launcher):
    tx = ampgrad.dynamic_loss_scale(ampgrad.local_sgd(SGD, AXIS, 2))
    grads = [[1.0, INF], [2.0, 1.0], [3.0, 1.0], [4.0, 4.0]]
    result = run_replicas(tx, jnp.zeros(4), grads, launcher=launcher)
    assert result.params.T.tolist() == [[-1, -2, -3, -4], [-4] * 4]
    assert result.metrics["loss_scale"][:, -1].tolist() == [2**14, 2**15, 2**15, 2**15]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica_explicit", "vmap")
def test_an_empty_window_counts_and_syncs(launcher):
    tx = ampgrad.local_sgd(ampgrad.accumulate(SGD, 2), AXIS, 2)
    weight = [[1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]]
    result = run_replicas(tx, jnp.zeros(4), jnp.ones((4, 4)), None, launcher, weight=weight)
    assert sync_steps(result) == [4]
    assert result.params[:, -1].tolist() == [-1] * 4


def test_a_schedule_receives_completed_steps_skipped_ones_included():
    tx = ampgrad.local_sgd(
        ampgrad.static_loss_scale(SGD, 1), AXIS, lambda steps: jnp.where(steps < 3, 1, 4)
    )
    result = run_replicas(tx, jnp.zeros(2), [[NAN] * 11, [1.0] * 11])
    assert sync_steps(result) == [1, 2, 3, 7, 11]
    assert result.metrics["period"][0, :4].tolist() == [1, 1, 4, 4]


@pytest.mark.slow
def test_resuming_with_a_shorter_period_syncs_at_once():
    saved = run_replicas(ampgrad.local_sgd(SGD, AXIS, 8), jnp.zeros(2), jnp.ones((2, 5))).state
    resumed = run_replicas(ampgrad.local_sgd(SGD, AXIS, 3), jnp.zeros(2), jnp.ones((2, 4)), saved)
    assert sync_steps(resumed) == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("with_masters", [True, False])
def test_16_bit_replicas_are_identical_after_a_sync(dtype, with_masters):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD) if with_masters else SGD, AXIS, 2)
    params = stacked(normal(0, 50_000).astype(dtype))
    result = run_replicas(tx, params, normal(1, 4, 2, 50_000) / 50)
    assert (result.params[1:, 0] != result.params[0, 0]).any()
    assert (result.params[:, 1] == result.params[0, 1]).all()
    if with_masters:
        masters = ampgrad.master_params(result.state, result.params[:, 1])
        assert (masters == masters[0]).all()


@pytest.mark.slow
def test_fp32_replicas_end_a_sync_within_one_ulp_of_the_step():
    params = normal(0, 4, 50_000)
    result = run_replicas(ampgrad.local_sgd(SGD, AXIS, 1), params, jnp.zeros((4, 1, 50_000)))
    spread = np.ptp(result.params[:, 0], axis=0)
    assert (spread <= np.spacing(2 * np.abs(params).max(0))).all()
    assert_close(result.params[0, 0], params.mean(0))


@pytest.mark.parametrize(
    "mask",
    [
        {"dense": {"w": True, "b": True}, "experts": {"w": False}},
        {"dense": True, "experts": np.False_},
        lambda params: {name: name != "experts" for name in params},
    ],
    ids=["tree", "prefix", "function"],
)
def test_masked_params_stay_local(mask):
    def tree(leaf):
        return {"dense": {"w": leaf, "b": leaf}, "experts": {"w": leaf}}

    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD), AXIS, 1, mask=mask)
    params = run_replicas(tx, tree(jnp.zeros(2, jnp.float16)), tree([[1.0], [3.0]])).params
    assert params["dense"]["w"].tolist() == params["dense"]["b"].tolist() == [[-2], [-2]]
    assert params["experts"]["w"].tolist() == [[-1], [-3]]


def test_a_mask_that_misses_a_param_is_refused_at_init():
    with pytest.raises(ValueError, match=r"no entry for params\['experts'\]"):
        ampgrad.local_sgd(SGD, AXIS, 1, mask={"a": True, "expert": False}).init(
            {"a": 1.0, "experts": 1.0}
        )


def test_a_non_finite_replica_is_left_out_and_reported():
    tx = ampgrad.local_sgd(SGD, AXIS, 1)
    params = {"a": [100.0, 1.0, 2.0, 6.0], "b": [NAN, 0.0, 0.0, 0.0]}
    result = run_replicas(tx, params, dict.fromkeys("ab", jnp.zeros((4, 2))))
    assert result.params["a"][1:].tolist() == [[3, 3]] * 3
    assert result.metrics["live_replicas"].tolist() == [[3, 3]] * 4
    with pytest.raises(RuntimeError, match="1 of 4 replicas"):
        ampgrad.check_health(result.state)


def test_with_no_live_replica_there_is_no_mean():
    params = [[NAN, 1.0], [INF, 2.0]]
    result = run_replicas(ampgrad.local_sgd(SGD, AXIS, 1), params, jnp.zeros((2, 1, 2)))
    assert result.params[:, 0, 1].tolist() == [1, 2]
    assert result.metrics["live_replicas"].tolist() == [[0], [0]]


def test_the_plain_form_keeps_no_copy_of_the_params():
    state = ampgrad.local_sgd(SGD, AXIS, 4).init(jnp.ones(100))
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 1


@pytest.mark.slow
def test_nested_wrappers_over_two_axes_are_hierarchical():
    tx = ampgrad.local_sgd(ampgrad.local_sgd(SGD, "fast", 1), ("slow", "fast"), 2)
    tx = ampgrad.master_weights(tx)
    mesh, axes = make_mesh((2, 2), ("slow", "fast")), ("slow", "fast")
    param = jnp.bfloat16(0)
    params, state = ampgrad.replicate((param, tx.init(param)), mesh, axes)
    step = ampgrad.per_replica(make_step(tx), mesh, axes)
    for expected in [-2, -2, -6, -6], [-8] * 4, [-10, -10, -14, -14]:
        params, state = step(params, state, jnp.float32([1, 3, 5, 7]))
        assert params.tolist() == expected


@pytest.mark.slow
def test_one_all_reduce_per_sync_and_nothing_for_masked_params():
    inner = ampgrad.mixed_precision(optax.adam(0.1))
    tx = ampgrad.local_sgd(inner, AXIS, 4, mask=[True, True, False])
    params = [jnp.ones(100, jnp.bfloat16), jnp.ones((20, 10)), jnp.ones(50)]
    found = collectives(compile_replicated_step(tx, params))
    assert {(op.opcode, op.gated) for op in found} == {("all-reduce", True)}
    # Three numbers from each replica tell a constant inf from an overflow.
    assert sorted(op.results for op in found) == [[("f32", 100 + 200 + 1)], [("u32", 4 * 3)]]


@pytest.mark.slow
def test_a_mask_entry_called_value_covers_only_itself():
    attention = collections.namedtuple("attention", "query value")
    for mask in attention(True, False), attention(False, True):
        tx = ampgrad.local_sgd(SGD, AXIS, 1, mask=mask)
        result = run_replicas(tx, attention(*jnp.zeros((2, 2))), attention(*[[[1.0], [3.0]]] * 2))
        assert tuple(leaf[0, 0] == leaf[1, 0] for leaf in result.params) == mask


@pytest.mark.slow
def test_one_sharded_replica_can_skip_an_optimizer_that_communicates():
    mesh = make_mesh((2, 2), (AXIS, "model"))
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(optax.flatten(optax.adam(0.25))), AXIS, 2)
    columns = jax.NamedSharding(mesh, jax.P(None, "model"))
    params = jax.device_put([jnp.zeros((8, 8)), jnp.zeros((6, 4))], columns)
    params, state = ampgrad.replicate((params, tx.init(params)), mesh, AXIS)
    step = jax.jit(ampgrad.per_replica(make_step(tx), mesh, AXIS))
    grads = [leaf + jnp.array([1, INF])[:, None, None] for leaf in params]

    # Checked first, since running such a program would abort the process.
    found = collectives(step.lower(params, state, grads).compile())
    assert {op.opcode for op in found if op.gated} == {"all-reduce"} != {op.opcode for op in found}
    params, state = step(params, state, grads)
    assert_close(params[0][:, 0, 0], [-0.25, 0], atol=1e-5)
    assert optax.tree.get(state, "count").tolist() == [1, 0]
    assert np.isfinite(optax.tree.get(state, "mu")).all()


def test_a_sync_does_not_revive_an_infinite_master_at_some_other_value(unguarded):
    tx = ampgrad.master_weights(ampgrad.local_sgd(unguarded(SGD), AXIS, 2))
    result = run_replicas(tx, jnp.zeros(2, jnp.bfloat16), [[1.0] * 4, [INF, 1, 1, 1]])
    assert result.params[0, -1] == -4
    assert result.metrics["live_replicas"][0, -1] == 1
