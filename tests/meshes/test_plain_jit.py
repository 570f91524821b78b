"""Sharded params and batches under `jit`, with no axis bound."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import ampgrad
from tests.support import (
    AXIS,
    NAN,
    ON_BOTH_MESHES,
    SGD,
    assert_all_gated,
    assert_close,
    collectives,
    make_mesh,
    make_step,
    normal,
    xfail_if_jax_gathers,
)

P = jax.P
INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, momentum=0.5))
PARAMS = {"w": normal(0, 8, 12), "b": normal(1, 12)}
SIZE = 8 * 12 + 12
ROWS = normal(2, 4, 64, 8)  # Four micro-batches.
LAYOUTS = {
    "data_parallel": ((4, 1), {"w": P(), "b": P()}),
    "fsdp": ((4, 1), {"w": P("data"), "b": P()}),
    "tensor_parallel": ((2, 2), {"w": P(None, "model"), "b": P("model")}),
}
ON_EVERY_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)


def loss_fn(params, rows):
    return jnp.mean(jnp.tanh(rows @ params["w"] + params["b"]) ** 2)


def large_batch_params():
    params, state = PARAMS, INNER.init(PARAMS)
    for rows in ROWS.reshape(2, -1, 8):
        params, state = make_step(INNER)(params, state, jax.grad(loss_fn)(params, rows))
    return params


@contextlib.contextmanager
def sharded(layout, axis_type, dtype=np.float32):
    shape, specs = LAYOUTS[layout]
    mesh = make_mesh(shape, ("data", "model"), axis_type)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    with jax.set_mesh(mesh):
        yield mesh, jax.device_put(optax.tree.cast(PARAMS, dtype), shardings)


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


INITS = {
    "eager": lambda init, params: init(params),
    "jit": lambda init, params: jax.jit(init)(params),
    "abstract": lambda init, params: init(abstract(params)),
    "compiled": lambda init, params: jax.jit(init).lower(abstract(params)).compile().out_info,
}


@ON_BOTH_MESHES
@pytest.mark.parametrize("how", INITS)
def test_state_is_sharded_like_its_params_from_init_on(how, axis_type):
    tx = ampgrad.mixed_precision(optax.adam(0.1), every=2)
    with sharded("tensor_parallel", axis_type, jnp.bfloat16) as (_, params):
        state = INITS[how](tx.init, params)
    for field in "masters", "gradient_sum", "mu", "nu":
        for name, leaf in optax.tree.get(state, field).items():
            assert leaf.sharding.is_equivalent_to(params[name].sharding, leaf.ndim), field


@pytest.mark.parametrize("deferred", [False, True])
def test_eval_shape_shows_the_shardings_on_an_explicit_mesh(deferred):
    with sharded("tensor_parallel", AxisType.Explicit, jnp.bfloat16) as (mesh, params):
        settings = {"axis_name": "data", "mesh": mesh} if deferred else {}
        tx = ampgrad.mixed_precision(SGD, every=2, **settings)
        state = jax.eval_shape(tx.init, abstract(params))
    assert optax.tree.get(state, "masters")["w"].sharding.spec == P(None, "model")
    sums = optax.tree.get(state, "gradient_sum")["w"]
    assert sums.sharding.spec == P(*["data"] * deferred, None, "model")


@ON_BOTH_MESHES
@pytest.mark.parametrize("how", ["eager", "jit"])
def test_each_device_holds_only_its_row_of_a_stacked_accumulator(how, axis_type):
    with sharded("tensor_parallel", axis_type) as (mesh, params):
        tx = ampgrad.accumulate(SGD, 2, axis_name="data", mesh=mesh)
        sums = optax.tree.get(INITS[how](tx.init, params), "gradient_sum")["w"]
    assert sums.sharding.shard_shape(sums.shape) == (1, 8, 6)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("layout", ["fsdp", "tensor_parallel"])
@pytest.mark.quick_cases("fsdp-auto")
def test_the_optimizer_gathers_nothing_and_keeps_every_sharding(layout, axis_type):
    tx = ampgrad.mixed_precision(optax.chain(INNER, optax.adamw(0.1)), every=2)
    with sharded(layout, axis_type, jnp.bfloat16) as (_, params):
        state = params, tx.init(params)
        step = jax.jit(make_step(tx)).lower(*state, params).compile()
        step(*step(*state, params), params)
    assert {(op.opcode, op.size <= 2) for op in collectives(step)} == {("all-reduce", True)}


@pytest.mark.slow
@ON_BOTH_MESHES
@ON_EVERY_LAYOUT
@pytest.mark.parametrize("deferred", [False, True])
def test_a_window_equals_a_large_batch(deferred, layout, axis_type):
    with sharded(layout, axis_type) as (mesh, params):
        settings = {"axis_name": "data", "mesh": mesh} if deferred else {}
        tx = ampgrad.mixed_precision(INNER, every=2, **settings)

        def step(params, state, rows):
            differentiate = ampgrad.value_and_grad(loss_fn, state)
            if deferred:
                differentiate = ampgrad.per_replica(differentiate, mesh, "data", in_axes=(None, 0))
                rows = ampgrad.split_batch(rows, mesh, "data")
            loss, grads = differentiate(params, rows)
            return make_step(tx)(params, state, grads, value=loss)

        state, batches = (params, tx.init(params)), jax.device_put(list(ROWS), P("data"))
        step = jax.jit(step, donate_argnums=(0, 1)).lower(*state, batches[0]).compile()
        for rows in batches:
            state = step(*state, rows)
    assert_close(state[0], large_batch_params())

    # FSDP gathers params for the forward pass, in any case.
    large = [op for op in collectives(step) if op.size > 4 and op.opcode != "all-gather"]
    assert [op.gated for op in large] == [deferred], large
    assert large[0].size <= SIZE // mesh.shape["model"] + 3
    assert not any(op.gated for op in collectives(step) if op.opcode == "all-gather")


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("average", [True, False])
def test_stacked_gradients_take_a_weight_each(every, average):
    tx = ampgrad.accumulate(SGD, every, average=average, axis_name=AXIS, mesh=make_mesh())
    params = {"w": jnp.zeros(2), "index": jnp.int32(1)}
    grads = {"w": jnp.array([[1.0] * 2, [3.0] * 2, [NAN] * 2, [5.0] * 2]), "index": jnp.zeros(4)}
    weight = jnp.array([1, 9, 0, 0])
    params, _ = jax.jit(make_step(tx))(params, tx.init(params), grads, weight=weight, flush=True)
    assert_close(params, {"w": [-2.8 if average else -28] * np.ones(2), "index": 1})


@pytest.mark.slow
@ON_BOTH_MESHES
def test_local_sgd_between_groups_that_each_defer_their_all_reduce(axis_type):
    mesh = make_mesh((2, 2), (AXIS, "data"), axis_type)
    tx = ampgrad.local_sgd(ampgrad.accumulate(SGD, 2, axis_name="data", mesh=mesh), AXIS, 2)
    state = ampgrad.replicate((jnp.zeros(8), tx.init(jnp.zeros(8))), mesh, AXIS)
    grads = np.broadcast_to(np.float32([[1, 3], [5, 7]])[..., None], (2, 2, 8))
    grads = jax.device_put(grads, jax.NamedSharding(mesh, P(AXIS, "data")))
    step = jax.jit(ampgrad.per_replica(make_step(tx), mesh, AXIS))
    for expected in [0, 0], [-2, -6], [-2, -6], [-8, -8]:
        state = step(*state, grads)
        assert np.asarray(state[0])[:, 0].tolist() == expected
    xfail_if_jax_gathers(axis_type)
    assert_all_gated(collectives(step.lower(*state, grads).compile()))


@pytest.mark.slow
def test_an_nnx_optimizer_takes_stacked_gradients():
    mesh, model = make_mesh(), nnx.Linear(8, 1, rngs=nnx.Rngs(0))
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, mesh=mesh)
    optimizer, kernel = nnx.Optimizer(model, tx, wrt=nnx.Param), model.kernel[...]

    @nnx.jit
    def step(model, optimizer, rows):
        differentiate = ampgrad.value_and_grad(
            lambda model, rows: model(rows).mean(), optimizer, using=nnx.value_and_grad
        )
        _, grads = ampgrad.per_replica(differentiate, mesh, AXIS, in_axes=(None, 0))(model, rows)
        optimizer.update(model, grads)

    for rows in ROWS[:2]:
        step(model, optimizer, ampgrad.split_batch(rows, mesh, AXIS))
    assert_close(model.kernel[...], kernel - ROWS[:2].mean((0, 1))[:, None])


def test_mistakes_with_mesh_are_named():
    mesh, params = make_mesh(), jnp.zeros(4)
    tx = ampgrad.accumulate(SGD, 2, axis_name=AXIS, mesh=mesh)
    with pytest.raises(ValueError, match=r"pass 4 stacked gradients.*per_replica"):
        tx.update(params, tx.init(params), params)
    with pytest.raises(ValueError, match=r"`weight` has shape \(3,\)"):
        tx.update(jnp.zeros((4, 4)), tx.init(params), params, weight=jnp.ones(3))
    with pytest.raises(ValueError, match="another `mesh` setting"):
        ampgrad.accumulate(SGD, 1).update(params, tx.init(params), params)
    with pytest.raises(TypeError, match="axis_name=None"):
        ampgrad.accumulate(SGD, 2, mesh=mesh)
    with pytest.raises(NameError, match="mesh=mesh"):
        ampgrad.accumulate(SGD, 1, axis_name=AXIS).update(params, tx.init(params), params)
