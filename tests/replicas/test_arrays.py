import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import AXIS, assert_same_bits, make_mesh


def is_sharded(array, mesh, *spec):
    return array.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P(*spec)), array.ndim)


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_round_trip(axis_type, wrap):
    mesh = make_mesh(axis_type=axis_type)
    tree = {
        "half": jnp.float16([1, 2]),
        "numpy": np.ones((2, 3), np.int32),
        "flag": jnp.array(True),
    }
    replicated = wrap(lambda tree: ampgrad.replicate(tree, mesh, AXIS))(tree)
    assert all(len(leaf) == 4 and is_sharded(leaf, mesh, AXIS) for leaf in replicated.values())
    for mean in False, True:
        single = wrap(lambda tree, mean=mean: ampgrad.unreplicate(tree, mean=mean))(replicated)
        assert_same_bits(jax.device_get(single), jax.device_get(tree))


def test_numbers_become_arrays_and_other_leaves_stay():
    others = {"function": jax.nn.relu, "name": "x", "none": None, "train": True}
    replicated = ampgrad.replicate({"step": 3} | others, make_mesh(), AXIS)
    assert replicated.pop("step").tolist() == [3] * 4
    assert replicated == others == ampgrad.unreplicate(replicated)


@pytest.mark.parametrize("abstract", [False, True])
def test_the_models_sharding_is_kept(axis_type, abstract):
    mesh = make_mesh((2, 2), (AXIS, "model"), axis_type)
    sharding = jax.NamedSharding(mesh, jax.P(AXIS, "model"))
    weights = jax.device_put(np.ones((6, 8), np.float32), sharding)
    if abstract:
        weights = jax.ShapeDtypeStruct(weights.shape, weights.dtype, sharding=sharding)
    replicated = ampgrad.replicate(weights, mesh, AXIS)
    assert replicated.shape == (2, 6, 8)
    assert is_sharded(replicated, mesh, AXIS, None, "model")
    assert is_sharded(ampgrad.unreplicate(replicated), mesh, None, "model")


@pytest.mark.parametrize("shape", [(), (3,)])
def test_keys_get_a_stream_per_replica_unless_told_not_to(axis_type, shape):
    mesh, keys = make_mesh(axis_type=axis_type), jax.random.split(jax.random.key(0), shape)
    for split_keys, streams in (True, 4), (False, 1):
        replicated = ampgrad.replicate(keys, mesh, AXIS, split_keys=split_keys)
        data = np.asarray(jax.random.key_data(replicated))
        assert len(np.unique(data.reshape(-1, 2), axis=0)) == streams * keys.size
        assert ampgrad.unreplicate(replicated, mean=True).shape == shape


def test_tied_nnx_weights_stay_tied_and_the_original_is_untouched():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    first, second = ampgrad.replicate((layer, nnx.Sequential(layer)), make_mesh(), AXIS)
    assert first.kernel is second.layers[0].kernel
    assert (first.kernel.shape, layer.kernel.shape) == ((4, 2, 2), (2, 2))


def test_the_mean_is_taken_in_fp32_and_only_of_floats():
    tree = {"half": jnp.float16([60000, 60000, 40000, 0]), "int": jnp.arange(5, 9)}
    assert_same_bits(
        ampgrad.unreplicate(tree, mean=True), {"half": jnp.float16(40000), "int": jnp.int32(5)}
    )


@pytest.mark.parametrize("other", [jnp.ones(()), jnp.ones(3)])
def test_unreplicate_refuses_a_tree_with_no_replica_axis(other):
    with pytest.raises(ValueError, match=r"tree\['b'\]"):
        ampgrad.unreplicate({"a": jnp.ones(4), "b": other})


@pytest.mark.parametrize("source", ["numpy", "jax", "jit"])
def test_split_batch_gives_each_replica_consecutive_rows(axis_type, source):
    mesh, rows = make_mesh(axis_type=axis_type), np.arange(24).reshape(8, 3)

    def split(batch):
        return ampgrad.split_batch(batch, mesh, AXIS)

    batch = {"x": rows if source == "numpy" else jnp.asarray(rows)}
    result = (jax.jit(split) if source == "jit" else split)(batch)["x"]
    assert result.tolist() == rows.reshape(4, 2, 3).tolist()
    assert is_sharded(result, mesh, AXIS)


def test_split_batch_never_drops_rows():
    with pytest.raises(ValueError, match=r"batch\['x'\] has shape \(30, 2\).*4 replicas"):
        ampgrad.split_batch({"x": np.ones((30, 2))}, make_mesh(), AXIS)


def test_a_wrong_mesh_or_axis_is_named():
    with pytest.raises(ValueError, match=r"axis_name='data'.*'replica'"):
        ampgrad.replicate(1.0, make_mesh(), "data")
    with pytest.raises(TypeError, match=r"Mesh\(jax\.devices\(\).*several hosts"):
        ampgrad.replicate(1.0, jax.devices(), AXIS)


@pytest.mark.parametrize(("local", "streams"), [(False, 1), (True, 4)])
def test_an_optimizers_key_is_split_only_under_local_sgd(local, streams):
    key = jax.random.key(0)
    tx = ampgrad.accumulate(optax.noisy_sgd(1.0, key=key), 1, axis_name=AXIS)
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ampgrad.local_sgd(tx, AXIS, 2) if local else tx, wrt=nnx.Param)
    keys = [
        np.unique(jax.random.key_data(leaf), axis=0)
        for leaf in jax.tree.leaves(ampgrad.replicate((key, optimizer), make_mesh(), AXIS))
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    ]
    assert list(map(len, keys)) == [4, streams]


@pytest.mark.parametrize("how", ["eager", "jit", "abstract"])
def test_an_offloaded_array_stays_in_host_memory(axis_type, how):
    mesh, rows = make_mesh(axis_type=axis_type), np.arange(4, dtype=np.float32)
    offloaded = jax.device_put(rows, jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))

    def moved(leaf):
        replicated = ampgrad.replicate(leaf, mesh, AXIS)
        singles = [ampgrad.unreplicate(replicated, mean=mean) for mean in (False, True)]
        return replicated, *singles, ampgrad.split_batch(offloaded, mesh, AXIS)

    abstract = jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=offloaded.sharding)
    results = (jax.jit(moved) if how == "jit" else moved)(
        abstract if how == "abstract" else offloaded
    )
    assert [result.sharding.memory_kind for result in results] == ["pinned_host"] * 4
    if how != "abstract":
        expected = np.tile(rows, (4, 1)), rows, rows, rows[:, None]
        np.testing.assert_equal(jax.device_get(results), expected)


def test_split_batch_does_not_cut_a_table_as_if_it_were_the_batch():
    batch = {"labels": np.arange(8) % 4, "weights": np.float32([1, 2, 3, 4])}
    with pytest.raises(ValueError, match=r"8 rows, and batch\['weights'\] has 4.*replicate"):
        ampgrad.split_batch(batch, make_mesh((2,)), AXIS)
