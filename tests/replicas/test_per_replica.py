import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ampgrad
from tests.support import AXIS, SGD, assert_close, make_mesh, make_step, normal, stacked


def test_maps_arguments_and_results_and_binds_the_axis(axis_type):
    def fn(x, label, *, shift):
        return {"sum": jax.lax.psum(x, AXIS) + shift, "constant": 1.5, "label": label}

    mapped = ampgrad.per_replica(fn, make_mesh(axis_type=axis_type), AXIS)
    result = mapped(np.arange(4), "text", shift=jnp.arange(4))
    assert result["sum"].tolist() == [6, 7, 8, 9]
    assert (result["constant"].tolist(), result["label"]) == ([1.5] * 4, "text")


def test_a_shared_param_gets_each_replicas_own_gradient(axis_type):
    gradient = jax.grad(lambda param, x: param * x)
    mapped = ampgrad.per_replica(gradient, make_mesh(axis_type=axis_type), AXIS, in_axes=(None, 0))
    assert mapped(jnp.float32(1), jnp.arange(4.0)).tolist() == [0, 1, 2, 3]


def test_repeated_calls_are_traced_once():
    traces = []

    def fn(layer, factor):
        traces.append(None)
        layer.bias[...] += factor

    mesh = make_mesh()
    layer = ampgrad.replicate(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), mesh, AXIS)
    mapped = ampgrad.per_replica(fn, mesh, AXIS, in_axes=(0, None))
    for factor in 1.0, 2.0, 4.0:
        mapped(layer, factor)
    assert (len(traces), layer.bias[...].tolist()) == (1, [[7]] * 4)


@pytest.mark.slow
def test_each_replica_may_itself_be_sharded(axis_type):
    mesh = make_mesh((2, 2), (AXIS, "model"), axis_type)
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2), AXIS, 1)
    weights = jax.device_put(
        jnp.zeros((3, 4), jnp.float16), jax.NamedSharding(mesh, jax.P(None, "model"))
    )
    params, state = ampgrad.replicate((weights, tx.init(weights)), mesh, AXIS)
    placement, rows = params.sharding, normal(0, 8, 3)

    def step(params, state, rows):
        _, grads = ampgrad.value_and_grad(lambda w: (rows @ w).mean(), state)(params)
        return make_step(tx)(params, state, grads)

    mapped = ampgrad.per_replica(step, mesh, AXIS)
    for _ in range(2):
        params, state = mapped(params, state, ampgrad.split_batch(rows, mesh, AXIS))
    assert_close(params, np.broadcast_to(-rows.mean(0)[:, None] / 4, (2, 3, 4)), atol=1e-3)
    assert params.sharding.is_equivalent_to(placement, 3)


@pytest.mark.parametrize("leaf", [np.ones((32, 5)), 0.1])
def test_a_leaf_without_the_replica_axis_is_named(leaf):
    mapped = ampgrad.per_replica(lambda *args: args, make_mesh(), AXIS)
    with pytest.raises(ValueError, match=r"args\[1\]\['tokens'\] has shape.*split_batch"):
        mapped(jnp.ones(4), {"tokens": leaf})


@pytest.mark.parametrize("in_axes", [1, (0, 0), ({"a": 0},)])
def test_bad_in_axes_are_named(in_axes):
    with pytest.raises(ValueError, match="in_axes="):
        ampgrad.per_replica(lambda x: x, make_mesh(), AXIS, in_axes=in_axes)(jnp.ones(4))


def test_new_attributes_and_modes_of_nnx_objects_are_kept():
    def fn(layer, x):
        layer.eval()
        layer.seen = nnx.Intermediate(x)
        return layer

    mesh = make_mesh()
    layer = ampgrad.replicate(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mesh, AXIS)
    assert ampgrad.per_replica(fn, mesh, AXIS)(layer, jnp.arange(4)) is layer
    assert layer.deterministic
    assert layer.seen[...].tolist() == [0, 1, 2, 3]


def test_a_shared_nnx_object_can_be_read_but_not_changed():
    norm, x = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.ones((4, 3, 2))
    mapped = ampgrad.per_replica(lambda norm, x: norm(x), make_mesh(), AXIS, in_axes=(None, 0))
    with pytest.raises(ValueError, match="marks as shared"):
        mapped(norm, x)
    norm.eval()
    assert_close(mapped(norm, x), x, atol=1e-4)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("state_per_replica", [False, True])
@pytest.mark.parametrize(
    "tx",
    [
        ampgrad.mixed_precision(SGD, axis_name=AXIS),
        ampgrad.local_sgd(ampgrad.static_loss_scale(SGD, 4), AXIS, 1),
    ],
)
def test_a_gradient_that_shard_map_has_summed_is_refused(tx, state_per_replica, scaled):
    def step(param, state, x):
        state = jax.tree.map(lambda leaf: leaf[0], state)
        differentiate = (
            (lambda f: ampgrad.value_and_grad(f, state)) if scaled else jax.value_and_grad
        )
        _, grad = differentiate(lambda p: (p * x).mean())(param)
        return tx.update(grad, state, param)[0][None]

    specs = jax.P(), jax.P(AXIS) if state_per_replica else jax.P(), jax.P(AXIS)
    mapped = jax.shard_map(step, mesh=make_mesh(), in_specs=specs, out_specs=jax.P(AXIS))
    with pytest.raises(ValueError, match=r"already summed.*per_replica"):
        jax.jit(mapped)(0.0, stacked(tx.init(0.0)), jnp.ones(4))


def test_the_fix_that_the_error_names_gives_the_mean():
    tx = ampgrad.mixed_precision(SGD, axis_name=AXIS)

    def step(param, state, x):
        local = jax.lax.pcast(param, AXIS, to="varying")
        _, grad = ampgrad.value_and_grad(lambda p: (p * x).mean(), state)(local)
        return make_step(tx)(param, state, grad)

    specs = jax.P(), jax.P(), jax.P(AXIS)
    mapped = jax.shard_map(step, mesh=make_mesh(), in_specs=specs, out_specs=jax.P())
    assert jax.jit(mapped)(0.0, tx.init(0.0), jnp.arange(4.0))[0] == -1.5


def test_empty_leaves_pass_through(axis_type):
    mesh, empty = make_mesh(axis_type=axis_type), jnp.zeros((0, 3), jnp.float16)
    tree = ampgrad.replicate({"empty": empty, "w": jnp.ones(2)}, mesh, AXIS)
    result = ampgrad.per_replica(lambda *args: args, mesh, AXIS, in_axes=(0, None))(tree, empty)
    assert [leaf.shape for leaf in jax.tree.leaves(result)] == [(4, 0, 3), (4, 2), (4, 0, 3)]
    assert result[0]["empty"].dtype == jnp.float16


@pytest.mark.parametrize("codec", [None, "bf16"])
def test_empty_stacked_gradients_are_reduced(axis_type, codec):
    mesh, params = make_mesh(axis_type=axis_type), {"empty": jnp.zeros((0, 3)), "w": jnp.ones(2)}
    tx = ampgrad.accumulate(SGD, 1, axis_name=AXIS, mesh=mesh, codec=codec)
    grads = ampgrad.replicate(params, mesh, AXIS)
    assert jax.jit(make_step(tx))(params, tx.init(params), grads)[0]["w"].tolist() == [0, 0]


def doubling_the_first_step(flag):
    """SGD that keeps a flag as a Python boolean, after starting with `flag`."""

    def update(grads, state, params=None):
        factor = jnp.where(state["is_first"], -2, -1)
        return jax.tree.map(lambda grad: factor * grad, grads), {"is_first": False}

    return optax.GradientTransformation(lambda _: {"is_first": flag}, update)


@pytest.mark.parametrize(
    ("inner", "is_wrapped"),
    [
        (optax.optimistic_adam_v2(0.1), True),
        (doubling_the_first_step(True), True),
        (doubling_the_first_step(np.True_), False),
    ],
)
def test_a_flag_in_an_optimizers_state_keeps_its_replica_axis(inner, is_wrapped):
    tx, mesh = ampgrad.local_sgd(inner, AXIS, 2) if is_wrapped else inner, make_mesh()
    step, expected = ampgrad.per_replica(make_step(tx), mesh, AXIS), (0.0, inner.init(0.0))
    params, state = ampgrad.replicate((0.0, tx.init(0.0)), mesh, AXIS)
    for _ in range(2):
        assert {np.shape(leaf) for leaf in jax.tree.leaves(state)} == {(4,)}
        params, state = step(params, state, jnp.ones(4))
        expected = make_step(inner)(*expected, 1.0)
    assert_close(params, expected[0])


def test_a_flag_that_was_saved_as_a_python_boolean_opens(tmp_path):
    target = ampgrad.local_sgd(doubling_the_first_step(True), AXIS, 2).init(0.0)
    saved = target._replace(inner_state={"is_first": False})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
    assert not ampgrad.restore(tmp_path / "saved", target).inner_state["is_first"]


def test_a_boolean_setting_stays_one():
    def fn(mask, settings):
        return {"mask": mask["mask"] if settings["train"] else ~mask["mask"], "train": True}

    mapped = ampgrad.per_replica(fn, make_mesh(), AXIS)
    assert mapped({"mask": np.ones(4, bool)}, {"train": True})["train"] is True
