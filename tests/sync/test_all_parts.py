"""Every option of local SGD at once."""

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
    ON_BOTH_MESHES,
    assert_close,
    at,
    launch,
    make_mesh,
    make_step,
    normal,
    run_replicas,
    stacked,
)


def everything(**settings):
    return ampgrad.adaptive_local_sgd(
        ampgrad.mixed_precision(optax.adam(0.1), every=2),
        AXIS,
        2,
        outer=optax.sgd(0.7, 0.9, nesterov=True),
        codec=ampgrad.quantize(8),
        fragments=2,
        delay=1,
        mix=0.5,
        sync_state={"mu": 2},
        **settings,
    )


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("explicit")
def test_all_parts_together_on_sharded_replicas(axis_type):
    mesh = make_mesh((2, 2), (AXIS, "model"), axis_type)
    tx = everything(mask={"layers": True, "bias": True, "expert": False})
    grads = {"layers": normal(0, 2, 12, 4, 16), "bias": normal(1, 2, 12, 3)}
    grads["expert"] = grads["layers"] * np.where(np.arange(12) == 5, INF, 1)[:, None, None].astype(
        "f"
    )
    params = jax.tree.map(lambda g: jnp.zeros(g.shape[2:], jnp.bfloat16), grads)
    expected = run_replicas(tx, stacked(params, 2), grads, launcher="vmap", value=jnp.ones((2, 12)))

    specs = {"layers": jax.P("model"), "bias": jax.P(), "expert": jax.P(None, "model")}
    params = jax.device_put(params, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
    state = tx.init(params)
    anchor = optax.tree.get(state, "anchor")["layers"]
    assert anchor.sharding.is_equivalent_to(params["layers"].sharding, 2)
    state = ampgrad.replicate((params, state), mesh, AXIS)
    step = jax.jit(ampgrad.per_replica(lambda *args: make_step(tx)(*args, value=1.0), mesh, AXIS))
    for call in range(12):
        state = step(*state, at(grads, slice(None), call))
    for field in "masters", "anchor":
        assert_close(*(optax.tree.get(x, field) for x in (state, expected.state)), atol=0.01)


@pytest.mark.exhaustive
def test_all_parts_together_in_an_nnx_optimizer():
    mesh, model = make_mesh(), nnx.Linear(3, 2, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    optimizer, params = nnx.Optimizer(model, everything(), wrt=nnx.Param), nnx.state(model)
    grads = {"kernel": normal(0, 4, 8, 3, 2), "bias": normal(1, 4, 8, 2)}
    plain = stacked(nnx.to_pure_dict(params))
    expected = run_replicas(everything(), plain, grads, value=jnp.ones((4, 8)))
    model, optimizer = ampgrad.replicate((model, optimizer), mesh, AXIS)

    def step(model, optimizer, grads):
        optimizer.update(model, nnx.State(jax.tree.map(nnx.Param, grads)), value=1.0)

    step = ampgrad.per_replica(step, mesh, AXIS)
    for call in range(8):
        step(model, optimizer, at(grads, slice(None), call))
    anchors = nnx.to_pure_dict(ampgrad.anchor_params(optimizer, nnx.state(model)))
    assert_close(anchors, optax.tree.get(expected.state, "anchor"))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.quick_cases("cuda")
def test_all_parts_together_export(platform):
    tx, params = everything(), jnp.ones((4, 16), jnp.bfloat16)
    step = launch(lambda *args: make_step(tx)(*args, value=1.0))
    args = ampgrad.replicate((params, tx.init(params), params), make_mesh(), AXIS)
    module = jax.export.export(jax.jit(step), platforms=[platform])(*args).mlir_module()
    assert "all_to_all" in module
    assert "callback" not in module
