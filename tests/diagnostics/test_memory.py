import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import AXIS, ON_BOTH_MESHES, make_mesh

ADAM = optax.adam(0.1)
PARAMS = {
    "w": np.ones((8, 12), jnp.bfloat16),
    "nested": {"w": np.ones((8, 12), np.float32)},
    "b": np.ones(12, np.float16),
}
SPECS = {"w": jax.P("data", "model"), "nested": {"w": jax.P(None, "model")}, "b": jax.P()}


def on_one_device(tree):
    arrays = (leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))
    return sum(jnp.asarray(leaf).addressable_shards[0].data.nbytes for leaf in arrays)


def sharded(mesh):
    return jax.device_put(PARAMS, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS))


def abstract(params, mesh):
    def described(x):
        sharding = jax.NamedSharding(mesh, x.sharding.spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(described, params)


@ON_BOTH_MESHES
def test_each_part_is_as_large_as_its_real_shards(axis_type):
    mesh = make_mesh((2, 2), ("data", "model"), axis_type)
    inner = ampgrad.mixed_precision(ADAM, every=2)
    codec = ampgrad.quantize(8, error_feedback=True)
    tx = ampgrad.local_sgd(inner, AXIS, 4, outer=optax.sgd(0.7, 0.9), codec=codec, fragments=2)
    params = sharded(mesh)
    state = tx.init(params)
    report = ampgrad.memory_report(tx, abstract(params, mesh.abstract_mesh))

    local = state.inner_state.inner_state.options
    parts = {
        "masters": state.inner_state.masters,
        "window sums": state.options["window"],
        "error feedback": local["residual"],
        "anchor": local["anchor"],
        "outer optimizer": local["outer"],
        "optimizer": ampgrad.inner_state(state),
    }
    sizes = {name: on_one_device(part) for name, part in parts.items()}
    assert report.parts == sizes | {"counters": on_one_device(state) - sum(sizes.values())}
    assert (report.params, report.total) == (on_one_device(params), on_one_device(state))
    assert report == ampgrad.memory_report(tx, params)


@ON_BOTH_MESHES
def test_a_device_holds_one_row_of_the_stacked_sums(axis_type):
    mesh = make_mesh((2, 2), ("data", "model"), axis_type)
    tx = ampgrad.mixed_precision(ADAM, every=2, axis_name="data", mesh=mesh)
    params = sharded(mesh)
    assert ampgrad.memory_report(tx, abstract(params, mesh)).total == on_one_device(tx.init(params))


def steered(**settings):
    inner = ampgrad.skip_spikes(ampgrad.average_params(ADAM, 0.9), window=12)
    track = "value", "grad_norm", "noise_scale"
    return ampgrad.mixed_precision(inner, every=2, track=track, **settings)


@ON_BOTH_MESHES
@pytest.mark.parametrize("stacks", [False, True])
def test_frozen_leaves_the_average_spikes_and_tracked_numbers(axis_type, stacks):
    mesh = make_mesh((2, 2), ("data", "model"), axis_type)
    settings = {"axis_name": "data", "mesh": mesh} if stacks else {}
    tx = steered(trainable={"w": True, "nested": False, "b": True}, **settings)
    params = sharded(mesh)
    report = ampgrad.memory_report(tx, abstract(params, mesh))
    assert (report.params, report.total) == (on_one_device(params), on_one_device(tx.init(params)))
    trained = 4 * (8 * 12 // 4 + 12)
    assert report.parts["masters"] == report.parts["average"] - 5 == trained  # Less two scalars.
    assert report.parts["optimizer"] == 2 * trained + 4
    assert report.parts["spike history"] == 2 * 12 * 4
    assert report.parts["tracked numbers"] == (1 + 1 + 2 + 3) * 4


def test_a_history_as_long_as_the_only_param_is_not_sharded_like_it():
    param = jax.device_put(PARAMS["b"], jax.NamedSharding(make_mesh(), jax.P(AXIS)))
    tx = steered()
    assert ampgrad.memory_report(tx, param).total == on_one_device(tx.init(param))


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=4),
        optax.masked(ampgrad.master_weights(ADAM), {"w": True, "nested": False, "b": True}),
        ampgrad.mixed_precision(ADAM, storage="stochastic", track_overflows=True),
    ],
    ids=["factored", "hidden", "stochastic"],
)
def test_state_that_is_not_shaped_like_the_params(tx):
    params = sharded(make_mesh((2, 2), ("data", "model")))
    assert ampgrad.memory_report(tx, params).total == on_one_device(tx.init(params))


def test_models_of_flax_and_equinox():
    tx, key = ampgrad.mixed_precision(ADAM, every=2), jax.random.key(0)
    boxed = nnx.eval_shape(lambda: nnx.Linear(3, 5, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    plain = eqx.filter_eval_shape(eqx.nn.Linear, 3, 5, dtype=jnp.bfloat16, key=key)
    expected = on_one_device(tx.init(np.ones(3 * 5 + 5, jnp.bfloat16)))
    for params in nnx.state(boxed, nnx.Param), plain:
        assert ampgrad.memory_report(tx, params).total == expected


def test_swapped_or_empty_arguments_are_refused():
    with pytest.raises(TypeError, match="not an Optax transformation"):
        ampgrad.memory_report(PARAMS, ADAM)
    with pytest.raises(ValueError, match="holds no arrays"):
        ampgrad.memory_report(ADAM, {})
