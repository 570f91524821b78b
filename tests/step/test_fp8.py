"""Flax's FP8 statistics, whose "gradient" is their next value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    INF,
    LAUNCHERS,
    NAN,
    SGD,
    assert_all_gated,
    assert_close,
    collectives,
    compile_replicated_step,
    make_mesh,
    make_step,
    normal,
    run,
    run_replicas,
    stacked,
)

COLLECTION = "_overwrite_with_gradient"
DECAYING = optax.chain(optax.clip_by_global_norm(2.0), optax.add_decayed_weights(0.5), SGD)


def tree(param, statistic):
    return {"params": {"w": param}, COLLECTION: {"input_scale": statistic}}


def statistic(params):
    return np.asarray(params[COLLECTION]["input_scale"])


def test_a_window_keeps_the_maximum_and_the_optimizer_never_sees_it():
    tx = ampgrad.mixed_precision(DECAYING, every=4)
    result = run(tx, tree(0.0, 9.0), tree([1.0] * 8, [5.0, 1, 1, 1, 2, 3, 1, 1]))
    assert statistic(result.params).tolist() == [9, 9, 9, 5, 5, 5, 5, 3]
    assert result.params["params"]["w"][3] == -1  # The statistic is not in the clip's norm.


@pytest.mark.parametrize(
    "tx",
    [
        ampgrad.master_weights(DECAYING),
        ampgrad.static_loss_scale(DECAYING, 1024),
        ampgrad.accumulate(DECAYING, 1, average=False),
        optax.chain(optax.identity(), ampgrad.mixed_precision(DECAYING)),
    ],
)
def test_every_wrapper_assigns_it(tx):
    assert statistic(run(tx, tree(0.0, 9.0), tree([1.0], [5.0]), weight=[3]).params) == 5


@pytest.mark.parametrize("every", [1, 2])
def test_a_skipped_or_weightless_step_keeps_the_old_value(every):
    tx = ampgrad.mixed_precision(SGD, every=every)
    grads = tree([INF, 1, 1, 1, 1], [5.0, INF, NAN, NAN, 4])
    result = run(tx, tree(0.0, 9.0), grads, weight=[1, 1, 1, 0, 1], flush=[1, 1, 1, every == 1, 1])
    assert statistic(result.params).tolist() == [9, 9, 9, 9, 4]
    assert result.metrics["skipped_steps"][-1] == 3


@pytest.mark.parametrize("wrap", [ampgrad.master_weights, ampgrad.dynamic_loss_scale])
def test_so_does_a_weightless_step_with_no_window(wrap):
    result = run(wrap(SGD), tree(0.0, 9.0), tree([1.0, 1], [5.0, 4]), weight=[0, 1])
    assert statistic(result.params).tolist() == [9, 4]


def test_it_is_never_unscaled():
    state = ampgrad.static_loss_scale(SGD, 1024).init(tree(0.0, 1.0))
    assert ampgrad.unscale(tree(1024.0, 1.0), state) == tree(1, 1)


PROPOSED = [[1.0, 2.0], [7.0, 3.0], [4.0, 5.0], [2.0, 6.0]]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("pmap")
def test_data_parallel_replicas_take_the_maximum_past_a_codec(launcher):
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, codec=ampgrad.quantize(2))
    grads = tree(jnp.ones((4, 2)), np.float32(PROPOSED) + np.float32(1 / 1024))
    result = run_replicas(tx, stacked(tree(0.0, 9.0)), grads, launcher=launcher)
    assert statistic(result.params).tolist() == [[9, 7 + 1 / 1024]] * 4


@pytest.mark.slow
def test_stacked_gradients_take_the_maximum():
    tx, params = (
        ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, mesh=make_mesh()),
        tree(0.0, 9.0),
    )
    state, step = (params, tx.init(params)), jax.jit(make_step(tx))
    for proposed, weight in zip(np.float32(PROPOSED).T, ([1, 0, 1, 1], [1] * 4), strict=True):
        state = step(*state, tree(jnp.ones(4), proposed), weight=np.array(weight))
    assert statistic(state[0]) == 6


@pytest.mark.slow
def test_local_sgd_takes_the_maximum_at_a_sync_with_no_outer_step():
    tx = ampgrad.diloco(ampgrad.mixed_precision(SGD), AXIS, 2, codec=ampgrad.quantize(2))
    grads = tree(jnp.ones((4, 2)).at[1, 1].set(INF), PROPOSED)
    result = run_replicas(tx, stacked(tree(0.0, 9.0)), grads)
    assert statistic(result.params).T.tolist() == [[1, 7, 4, 2], [7] * 4]
    assert_all_gated(collectives(compile_replicated_step(tx, tree(*jnp.ones(2)))))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        def dense(width):
            fp8 = lambda: nn.Fp8DirectDotGeneralOp(amax_history_length=4)  # noqa: E731
            return nn.Dense(width, dot_general_cls=fp8)

        return jnp.mean((dense(1)(nn.relu(dense(16)(x)))[:, 0] - x.sum(1)) ** 2)


ROWS = normal(0, 96, 32, 4)
TX = ampgrad.local_sgd(
    ampgrad.mixed_precision(optax.adamw(0.05), every=4, initial_scale=2**10), AXIS, 2
)


def linen_steps(mesh):
    model = Network()
    state = ampgrad.TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), ROWS[0]), tx=TX
    )
    state = ampgrad.replicate(state, mesh, AXIS)

    def step(state, x):
        loss, grads = ampgrad.value_and_grad(state.apply_fn, state)(state.params, x)
        return state.apply_gradients(grads=grads), loss

    step = ampgrad.per_replica(step, mesh, AXIS)
    for rows in ROWS:
        state, loss = step(state, ampgrad.split_batch(rows, mesh, AXIS))
        yield loss, state.params


def nnx_steps(mesh):
    model = nnx.bridge.ToNNX(Network(), rngs=nnx.Rngs(params=0)).lazy_init(ROWS[0])
    trained = nnx.Any(nnx.Param, nnx.variable_type_from_name(COLLECTION))
    optimizer = nnx.Optimizer(model, TX, wrt=trained)
    model, optimizer = ampgrad.replicate((model, optimizer), mesh, AXIS)

    def step(model, optimizer, x):
        loss, grads = ampgrad.value_and_grad(
            lambda model: model(x),
            optimizer,
            using=nnx.value_and_grad,
            argnums=nnx.DiffState(0, trained),
        )(model)
        optimizer.update(model, grads)
        return loss

    step = ampgrad.per_replica(step, mesh, AXIS)
    for rows in ROWS:
        loss = step(model, optimizer, ampgrad.split_batch(rows, mesh, AXIS))
        yield loss, nnx.to_pure_dict(nnx.state(model, trained))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [linen_steps, nnx_steps])
@pytest.mark.quick_cases("linen_steps")
def test_a_real_fp8_model_trains(steps):
    losses, params = zip(*steps(make_mesh()), strict=True)
    assert np.mean(losses[-8:]) < 0.1 * np.mean(losses[:4])

    (history,) = (
        leaf
        for path, leaf in jax.tree.leaves_with_path(params[-1])
        if {"Dense_1", "input_amax_history"} <= {key.key for key in path}
    )
    # Each entry is the largest input of one window, over its micro-batches and all replicas.
    expected = np.abs(ROWS).reshape(24, -1).max(1)[-4:]
    assert_close(np.sort(history, axis=1), stacked(np.sort(expected)))


def test_statistics_need_the_params_at_init_and_update():
    tx, params = ampgrad.accumulate(SGD, 2), tree(0.0, 1.0)
    with pytest.raises(ValueError, match="FP8 statistics need the params"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"params given to init\(\) did not"):
        tx.update(params, tx.init(tree(0.0, None)), params)


def test_a_hidden_wrapper_is_refused_beside_statistics():
    hidden = optax.chain(optax.clip(1.0), ampgrad.dynamic_loss_scale(SGD))
    with pytest.raises(ValueError, match="Nest the wrappers directly"):
        ampgrad.TrainState.create(apply_fn=None, params=tree(0.0, 1.0), tx=hidden)
    with pytest.raises(ValueError, match="Nest the wrappers directly"):
        ampgrad.master_weights(hidden).init(tree(0.0, 1.0))


def test_a_scale_that_a_partition_parts_from_its_history_is_still_a_statistic():
    params = {"Fp8DirectDotGeneralOp_0": {"input_scale": 9.0, "input_amax_history": 9.0}}
    labels = {"Fp8DirectDotGeneralOp_0": {"input_scale": "a", "input_amax_history": "b"}}
    tx = optax.partition(dict.fromkeys("ab", ampgrad.mixed_precision(SGD)), labels)
    assert jax.tree.leaves(run(tx, params, jax.tree.map(lambda _: jnp.ones(1), params)).params) == [
        1,
        1,
    ]


def test_an_overflow_in_a_statistic_is_named():
    result = run(
        ampgrad.mixed_precision(SGD, track_overflows=True), tree(0.0, 9.0), tree([1.0], [INF])
    )
    assert ampgrad.overflow_counts(result.state) == {f"{COLLECTION}/input_scale": 1}


def test_a_tiny_scale_stays_positive_and_is_then_reached():
    scales = statistic(
        run(ampgrad.mixed_precision(SGD), tree(0.0, 1.0), tree([0.0] * 2, [2e-9] * 2)).params
    )
    assert 0 < scales[0] < 2e-7
    assert scales[1] == pytest.approx(2e-9, rel=1e-5)


@pytest.mark.parametrize(
    "mask",
    [
        tree(True, False),
        lambda params: jax.tree.map_with_path(lambda at, _: at[0].key == "params", params),
    ],
)
def test_a_masked_statistic_stays_local(mask):
    tx = ampgrad.local_sgd(SGD, AXIS, 1, mask=mask)
    params = run_replicas(tx, stacked(tree(0.0, 9.0)), tree(jnp.ones((4, 2)), PROPOSED)).params
    assert statistic(params).tolist() == PROPOSED
    assert statistic(ampgrad.unreplicate(params, mean=True)).tolist() == [7, 6]


@pytest.mark.parametrize("box", [dict, lambda tree: nnx.Dict(jax.tree.map(nnx.Variable, tree))])
def test_unreplicate_knows_a_scale_by_the_history_beside_it(box):
    layer = dict.fromkeys(["input_scale", "input_amax_history", "norm_scale"], jnp.array([1.0, 3]))
    merged = ampgrad.unreplicate(box(layer), mean=True)
    assert [merged[name][...] for name in layer] == [3, 3, 2]


def test_a_step_that_only_its_result_skips_keeps_the_old_value_too():
    tx = ampgrad.mixed_precision(optax.normalize_by_update_norm(eps=0), check="result")
    assert statistic(run(tx, tree(0.0, 9.0), tree([0.0, 1.0], [5.0, 4.0])).params).tolist() == [
        9,
        4,
    ]
