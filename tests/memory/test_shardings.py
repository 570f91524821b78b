"""State that `state_shardings` has split or offloaded, under plain `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    ON_BOTH_MESHES,
    assert_close,
    assert_same_bits,
    collectives,
    make_mesh,
    normal,
    stepped,
)

# Exact in fp32, so that any sharding gives the same bits.
MOMENTUM = optax.sgd(0.25, 0.5)
SHAPES = {"rows": (64, 256), "columns": (256, 64)}
SPECS = {"rows": jax.P("model"), "columns": jax.P(None, "model")}


def arrays(seed, mesh=None):
    tree = {n: jnp.asarray(np.round(8 * normal(seed, *x)), jnp.bfloat16) for n, x in SHAPES.items()}
    return jax.device_put(tree, mesh and {n: jax.NamedSharding(mesh, x) for n, x in SPECS.items()})


def train(tx, mesh=None, direct=True, **placing):
    """The params and the state after two calls, and the compiled step."""
    params, grads = arrays(0, mesh), arrays(1, mesh)
    shardings = mesh and ampgrad.state_shardings(tx, params, **placing)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = functools.partial(stepped, tx, direct=direct)
    step = jax.jit(step).lower(params, grads, state).compile()
    for _ in range(2):
        params, state = step(params, grads, state)
    return params, state, step


def values(params, state, _):
    params, state = jax.device_get((params, state))
    return ampgrad.master_params(state, params), ampgrad.inner_state(state)


@ON_BOTH_MESHES
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.exhaustive
def test_codes_lie_with_their_params_and_nothing_is_gathered(bits, axis_type):
    tx = ampgrad.mixed_precision(ampgrad.compact_state(MOMENTUM, bits), storage="remainder8")
    mesh = make_mesh((4,), ("model",), axis_type)
    sharded = train(tx, mesh)
    assert_same_bits(values(*sharded), values(*train(tx)))
    assert all(op.size <= 4 for op in collectives(sharded[2]))
    for state in tx.init(sharded[0]), jax.jit(tx.init)(sharded[0]):
        large = [x for x in jax.tree.leaves(state.inner_state.inner_state) if x.ndim]
        assert {x.size // x.addressable_data(0).size for x in large} == {4}


@ON_BOTH_MESHES
@pytest.mark.exhaustive
def test_narrow_and_odd_rows_are_cut_where_their_shards_are(axis_type):
    tx, mesh = ampgrad.compact_state(MOMENTUM, 4), make_mesh((4,), ("model",), axis_type)
    specs = {
        (1024, 32): jax.P(None, "model"),
        (8, 2096): jax.P(None, "model"),
        (8, 1031): jax.P("model"),
    }
    exact = [np.random.default_rng(0).choice(np.float32([0, 1, -2, 1.5, 8]), x) for x in specs]
    grads = jax.device_put(exact, [jax.NamedSharding(mesh, x) for x in specs.values()])
    state = jax.jit(tx.init)(grads)
    step = jax.jit(tx.update).lower(grads, state).compile()
    state = step(grads, state)[1]
    assert not collectives(step)
    assert {x.size // x.addressable_data(0).size for x in jax.tree.leaves(state) if x.ndim} == {4}
    assert_same_bits(jax.device_get(ampgrad.inner_state(state)[0].trace), exact)


@pytest.mark.slow
@ON_BOTH_MESHES
@IN_BOTH_WAYS
@pytest.mark.quick_cases("update-auto")
def test_each_device_holds_its_share_of_masters_sums_and_moments(direct, axis_type):
    inner = ampgrad.compact_state(MOMENTUM, 4)
    tx = ampgrad.mixed_precision(inner, every=2, accumulator_dtype=jnp.bfloat16)
    split = train(tx, make_mesh((2, 2), (AXIS, "model"), axis_type), direct, axis_name=AXIS)
    assert_same_bits(values(*split), values(*train(tx)))
    large = [x for x in jax.tree.leaves(split[1]) if x.ndim]
    assert [x.size // x.addressable_data(0).size for x in large] == [4] * 8


@ON_BOTH_MESHES
def test_only_the_params_are_gathered(axis_type, platform):
    if platform == "cpu" and axis_type == AxisType.Explicit:
        pytest.xfail("The CPU's compiler splits the params in the gate's loop, and gathers twice")
    tx = ampgrad.mixed_precision(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)))
    params, _, step = train(tx, make_mesh((4, 1), (AXIS, "model"), axis_type), axis_name=AXIS)
    assert sum(op.size for op in collectives(step) if op.size > 16) == optax.tree.size(params)


@ON_BOTH_MESHES
@pytest.mark.parametrize(
    ("tx", "direct"),
    [
        (optax.adamw(0.1), True),
        pytest.param(optax.lamb(0.1), True, marks=pytest.mark.slow),
        pytest.param(optax.contrib.muon(0.1), True, marks=pytest.mark.slow),
        pytest.param(ampgrad.mixed_precision(MOMENTUM, every=2), False, marks=pytest.mark.slow),
    ],
    ids=["adamw", "lamb", "muon", "update"],
)
def test_a_step_keeps_its_shardings_and_compiles_once(tx, direct, axis_type, caplog):
    params = grads = arrays(0, make_mesh((2, 2), (AXIS, "model"), axis_type))
    shardings = ampgrad.state_shardings(tx, params, axis_name=AXIS)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(functools.partial(stepped, tx, direct=direct))
    new = step(params, grads, state)
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves((params, state)), strict=True)
    assert all(x.sharding.is_equivalent_to(old.sharding, x.ndim) for x, old in pairs)
    with jax.log_compiles():
        step(new[0], grads, new[1])
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@ON_BOTH_MESHES
@IN_BOTH_WAYS
@pytest.mark.quick_cases("apply_gradients-explicit")
def test_offloaded_state_stays_on_the_host(direct, axis_type):
    tx = ampgrad.mixed_precision(ampgrad.compact_state(MOMENTUM), every=2)
    offloaded = train(tx, make_mesh((1, 2), (AXIS, "model"), axis_type), direct, offload=True)
    assert_same_bits(values(*offloaded), values(*train(tx)))
    kinds = {(x.ndim, x.sharding.memory_kind) for x in jax.tree.leaves(offloaded[1])}
    assert kinds == {(0, "device"), (2, "pinned_host")}


@pytest.mark.exhaustive
def test_local_sgds_copies_are_split_and_offloaded_too():
    mesh = make_mesh((2, 2), ("group", AXIS))
    tx = ampgrad.diloco(MOMENTUM, "group", 1, codec=ampgrad.quantize(8), state_bits=8)
    params = jax.device_put(jnp.asarray(normal(0, 64, 128)), jax.NamedSharding(mesh, jax.P()))
    shardings = ampgrad.state_shardings(tx, params, axis_name=AXIS, offload=True)
    copies = [shardings.options[key] for key in ("anchor", "outer", "residual")]
    placed = [(x.spec, x.memory_kind) for x in jax.tree.leaves(copies) if x.spec]
    assert placed == [(jax.P(AXIS, None), "pinned_host")] * 5

    step = ampgrad.per_replica(functools.partial(stepped, tx, direct=True), mesh, "group")
    results = [
        step(*ampgrad.replicate((params, params, state), mesh, "group"))[0]
        for state in (tx.init(params), jax.device_put(tx.init(params), shardings))
    ]
    assert_close(*results)


def test_a_model_that_no_device_could_hold_is_split_in_eight():
    mesh = jax.sharding.AbstractMesh((8,), (AXIS,))
    whole = jax.NamedSharding(mesh, jax.P())
    params = [
        jax.ShapeDtypeStruct(x, jnp.bfloat16, sharding=whole) for x in ((2**15, 2**15), (7, 9))
    ]
    tx = ampgrad.mixed_precision(optax.adamw(0.1), every=2)
    with pytest.warns(match="stay whole") as caught:
        shardings = ampgrad.state_shardings(tx, params, axis_name=AXIS)
    assert str(caught[0].message).count("/1 (7, 9)") == 4  # Its sum, master and moments.
    sizes = jax.tree.map(
        lambda x, sharding: np.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize,
        jax.eval_shape(tx.init, params),
        shardings,
    )
    assert sum(jax.tree.leaves(sizes)) / ampgrad.memory_report(tx, params).total < 0.1251


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_blocks_that_would_cross_many_shards_shrink(axis_type):
    mesh = jax.sharding.AbstractMesh((32,), ("model",), (axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "model"))
    params = jax.ShapeDtypeStruct((8, 1024), jnp.float32, sharding=sharding)
    tx = ampgrad.compact_state(MOMENTUM)
    specs = [x.spec for x in jax.tree.leaves(ampgrad.state_shardings(tx, params)) if x.spec]
    assert specs == [sharding.spec] * 2


def test_four_bit_codes_whose_bytes_would_cross_hidden_shards_are_named():
    mesh = jax.sharding.AbstractMesh((8,), ("model",), (AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "model"))
    params = jax.ShapeDtypeStruct((8, 1000), jnp.float32, sharding=sharding)
    with pytest.warns(match="cross shards"):
        ampgrad.state_shardings(ampgrad.compact_state(MOMENTUM, 4), params)


def test_mistakes_are_named():
    tx, params = ampgrad.mixed_precision(MOMENTUM), arrays(0, make_mesh(names=("model",)))
    with pytest.raises(ValueError, match="NamedSharding"):
        ampgrad.state_shardings(tx, jnp.ones(4))
    with pytest.raises(ValueError, match="axis_name='data'"):
        ampgrad.state_shardings(tx, params, axis_name="data")
    with pytest.raises(ValueError, match="only one"):
        ampgrad.state_shardings(ampgrad.accumulate(tx, 1, axis_name=AXIS, shard_state=True), params)
