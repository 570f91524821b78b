"""One optimizer gives the same numbers, and sends the same, however its step is launched."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import ampgrad
from tests.support import (
    AXIS,
    INF,
    LAUNCHERS,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    at,
    collectives,
    compile_replicated_step,
    launch,
    make_mesh,
    make_step,
    normal,
    run_replicas,
    stacked,
    xfail_if_jax_gathers,
)

GRADS = normal(0, 4, 8, 6, 4)  # By replica and call.
GRADS[1, 3, 0, 0] = INF
WEIGHTS = np.arange(32, dtype=np.float32).reshape(4, 8) % 5
MOMENTUM = optax.sgd(0.5, momentum=0.5)
SHARDED = functools.partial(ampgrad.mixed_precision, SGD, model_axis_name="model")
METHODS = {
    "all_reduce": ampgrad.mixed_precision(MOMENTUM, every=2, axis_name=AXIS),
    "local_sgd": ampgrad.local_sgd(ampgrad.mixed_precision(MOMENTUM, every=2), AXIS, 2),
}


def expected(method):
    sums = (GRADS * WEIGHTS[..., None, None]).reshape(4, 4, 2, 6, 4).sum(2)
    weights = WEIGHTS.reshape(4, 4, 2, 1, 1).sum(2)
    grads = sums / weights if method == "local_sgd" else stacked(sums.sum(0) / weights.sum(0))
    params, momentum = np.zeros((2, 4, 6, 4))
    for window in range(4):
        for replica, grad in enumerate(grads[:, window]):
            if np.isfinite(grad).all():
                momentum[replica] = grad + 0.5 * momentum[replica]
                params[replica] -= 0.5 * momentum[replica]
        if window % 2:
            params[:] = params.mean(0)
    return params


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("launcher", [*LAUNCHERS, "shard_map_explicit"])
def test_every_launcher_matches_numpy(launcher, method):
    params = jnp.zeros((4, 6, 4), jnp.bfloat16)
    result = run_replicas(METHODS[method], params, GRADS, launcher=launcher, weight=WEIGHTS)
    assert_close(ampgrad.master_params(result.state, result.params[:, -1]), expected(method))


def the_exchange(found, method, replicas):
    """Before it, local SGD shares three numbers of each replica, to tell constants from faults."""
    *small, exchange = sorted(found, key=lambda op: op.size)
    assert [(op.gated, op.size) for op in small] == [(True, 3 * replicas)] * (method == "local_sgd")
    return exchange


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("launcher", ["pmap", "shard_map"])
def test_other_launchers_keep_the_exchange_inside_the_gate(launcher, method):
    tx, params = METHODS[method], [jnp.ones(100), jnp.ones((5, 4))]
    args = stacked((params, tx.init(params), params))
    found = collectives(launch(make_step(tx), launcher=launcher).lower(*args).compile())
    exchange = the_exchange(found, method, replicas=4)
    assert exchange.gated
    assert 120 < exchange.size <= 123


@pytest.mark.slow
def test_pmap_takes_what_replicate_and_split_batch_return():
    tx, mesh = METHODS["all_reduce"], make_mesh()
    params, state = ampgrad.replicate((0.0, tx.init(0.0)), mesh, AXIS)
    grads = ampgrad.split_batch(np.float32([1, 2, 3, 6]), mesh, AXIS)
    step = jax.pmap(lambda *args: make_step(tx)(*args[:2], args[2][0], flush=True), AXIS)
    assert ampgrad.unreplicate(step(params, state, grads))[0] == -1.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.exhaustive
def test_one_exchange_however_many_leaves(method):
    tx = (
        ampgrad.local_sgd(optax.identity(), AXIS, 2)
        if method == "local_sgd"
        else ampgrad.accumulate(optax.identity(), 2, axis_name=AXIS)
    )
    params = [jnp.ones(2**17), *[jnp.ones(2)] * 260]
    exchange = the_exchange(collectives(compile_replicated_step(tx, params)), method, replicas=4)
    assert exchange.gated
    large, bundle = sorted((size for _, size in exchange.results), reverse=True)
    assert (large, bundle // 10) == (2**17, 52)


@pytest.mark.slow
def test_bundled_leaves_keep_their_values_shapes_and_dtypes():
    tx = ampgrad.accumulate(optax.identity(), 1, axis_name=AXIS)
    grads = normal(0, 4, 1, 2, 3), normal(1, 4, 1), normal(2, 4, 1, 0), 1j * normal(3, 4, 1, 2)
    result = run_replicas(tx, tuple(jnp.zeros_like(grad[:, 0]) for grad in grads), grads)
    assert_close(result.params, stacked(tuple(grad.mean(0) for grad in grads)))


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick_cases("all_reduce-auto")
def test_replicas_of_a_sharded_model_exchange_only_their_own_shard(method, axis_type):
    mesh, tx = make_mesh((2, 2), (AXIS, "model"), axis_type), METHODS[method]
    grads = {"rows": GRADS[2:, :4], "columns": 2 * GRADS[2:, :4]}
    specs = {"rows": jax.P("model"), "columns": jax.P(None, "model")}
    params = {name: jnp.zeros((6, 4), jnp.bfloat16) for name in specs}
    unsharded = run_replicas(tx, stacked(params, 2), grads, launcher="vmap")

    params = jax.device_put(params, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
    state = ampgrad.replicate((params, tx.init(params)), mesh, AXIS)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    calls = [jax.device_put(at(grads, slice(None), i), shardings[0]) for i in range(4)]
    step = jax.jit(ampgrad.per_replica(make_step(tx), mesh, AXIS)).lower(*state, calls[0]).compile()
    for call in calls:
        state = step(*state, call)  # Compiled ahead, so it refuses a sharding that has changed.
    assert_close(optax.tree.get(state, "masters"), optax.tree.get(unsharded.state, "masters"))

    xfail_if_jax_gathers(axis_type)
    (exchange,) = (op for op in collectives(step) if op.size > 2 * 3)
    assert (exchange.opcode, exchange.gated) == ("all-reduce", True)
    assert 24 < exchange.size <= 27


@pytest.mark.slow
def test_hierarchical_syncs_each_use_only_their_own_axes():
    axes = "slow", "fast"
    mesh = make_mesh((2, 2), axes, AxisType.Explicit)
    tx = ampgrad.local_sgd(ampgrad.local_sgd(SGD, "fast", 2), axes, 8)
    args = ampgrad.replicate((jnp.ones(100), tx.init(jnp.ones(100)), jnp.ones(100)), mesh, axes)
    step = jax.jit(ampgrad.per_replica(make_step(tx), mesh, axes)).lower(*args).compile()
    assert all(op.gated for op in collectives(step))
    assert sorted(op.size for op in collectives(step)) == [2 * 3, 4 * 3, 101, 101]
    traced = str(jax.make_jaxpr(ampgrad.per_replica(make_step(tx), mesh, axes))(*args))
    used = re.findall(r"psum\[.*?axes=\((.*?)\)", traced, re.S)
    assert used == ["'fast',"] * 2 + ["'slow', 'fast'"] * 2


@ON_BOTH_MESHES
def test_hand_split_shards_skip_together_while_another_replica_steps(axis_type):
    mesh = make_mesh((2, 2), (AXIS, "model"), axis_type)
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, model_axis_name="model"), AXIS, 2)

    def shard(grad):
        param, state = make_step(tx)(jnp.zeros_like(grad), tx.init(jnp.zeros_like(grad)), grad)
        return param, ampgrad.metrics(state)["loss_scale"].reshape(1, 1)

    spec = jax.P(AXIS, "model")
    grads = jax.device_put(jnp.array([[1, INF], [1, 2]]), jax.NamedSharding(mesh, spec))
    params, scales = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec))(grads)
    assert params.tolist() == [[0, 0], [-1, -2]]
    assert scales.tolist() == [[2**14] * 2, [2**15] * 2]


@pytest.mark.parametrize(
    ("tx", "bias"),
    [
        (ampgrad.local_sgd(SHARDED(), AXIS, 1), [-1, -1]),
        # With a codec, a replica that starts broken has no anchor to return to.
        (ampgrad.local_sgd(SHARDED(), AXIS, 1, outer=SGD, codec=ampgrad.quantize(8)), [-1, np.nan]),
        (SHARDED(axis_name=AXIS, codec=ampgrad.quantize(8)), [-2, -2]),
    ],
    ids=["local_sgd", "compressed_local_sgd", "compressed_all_reduce"],
)
def test_a_param_that_hand_split_shards_share_stays_equal_on_them(tx, bias):
    def shard(split, shared_grad):
        params = {"split": split, "shared": jnp.zeros_like(shared_grad)}
        grads = {"split": jnp.ones_like(split), "shared": shared_grad}
        return make_step(tx)(params, tx.init(params), grads)[0]["shared"]

    # The result's spec makes JAX check that it does not vary over the model's axis.
    mesh, specs = make_mesh((2, 2), (AXIS, "model")), (jax.P(AXIS, "model"), jax.P(AXIS))
    step = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=jax.P(AXIS)))
    np.testing.assert_array_equal(step(jnp.array([[0, 0], [0, INF]]), jnp.array([1.0, 3.0])), bias)
