"""Params that carry the names of mesh axes, as Flax's `with_partitioning` makes them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import ampgrad
from tests.support import (
    AXIS,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    assert_same_bits,
    make_mesh,
    normal,
)

P = jax.P
SPLIT = "model", None
ROWS = normal(0, 8, 4)
GRADIENT = np.broadcast_to(ROWS.mean(0)[:, None], (4, 6))
KEEPS_SCALARS = ampgrad.mixed_precision(
    SGD, every=2, storage="stochastic", track_overflows=True, initial_scale=4
)


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := make_mesh((2, 2), (AXIS, "model"))):
        yield mesh


def linen_params(names=SPLIT, dtype=jnp.float32, box=nn.Partitioned):
    return {"kernel": box(jnp.zeros((4, 6), dtype), names)}


def linen_loss(params, rows):
    return (rows @ nn.unbox(params)["kernel"]).mean(0).sum()


def nnx_pair(tx, dtype=jnp.float32, **metadata):
    kernel = nnx.Param(jnp.zeros((4, 6), dtype), **{"out_sharding": SPLIT} | metadata)
    model = nnx.Dict(kernel=kernel)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_step(model, optimizer, rows):
    optimizer.update(model, nnx.grad(lambda m: (rows @ m.kernel[...]).mean(0).sum())(model))


def linen_step(tx):
    def step(params, state, rows):
        return ampgrad.apply_gradients(tx, jax.grad(linen_loss)(params, rows), state, params)

    return step


def specs_by_shape(tree, get_partition_spec):
    """The specs that Flax gives to the arrays of each shape."""
    found, specs = {}, jax.tree.leaves(get_partition_spec(tree))
    for leaf, spec in zip(jax.tree.leaves(tree), specs, strict=True):
        found.setdefault(leaf.shape, set()).add(spec)
    return found


def linen_specs(tree):
    return specs_by_shape(tree, nn.get_partition_spec)


def nnx_specs(objects):
    return specs_by_shape(nnx.state(objects), nnx.get_partition_spec)


@pytest.mark.slow
@pytest.mark.parametrize("box", [nn.Partitioned, nn.LogicallyPartitioned])
def test_linen_scalars_are_not_split(mesh, box):
    params = linen_params(dtype=jnp.bfloat16, box=box)
    abstract = jax.eval_shape(KEEPS_SCALARS.init, params)
    assert linen_specs(abstract) == {(): {P()}, (4, 6): {P(*SPLIT)}}
    state = jax.jit(KEEPS_SCALARS.init, out_shardings=nn.get_sharding(abstract, mesh))(params)
    step = jax.jit(linen_step(KEEPS_SCALARS))
    params, state = step(*step(params, state, ROWS), ROWS)
    assert_close(params["kernel"].value, -GRADIENT, atol=1e-2)
    assert jax.tree.structure(state) == jax.tree.structure(abstract)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("explicit")
def test_nnx_scalars_are_not_split(axis_type):
    with jax.set_mesh(make_mesh((2, 2), (AXIS, "model"), axis_type)):
        pair, step = nnx_pair(KEEPS_SCALARS, jnp.bfloat16), nnx.jit(nnx_step)
        for _ in range(2):
            step(*pair, ROWS)
    assert nnx_specs(pair) == {(): {P()}, (4, 6): {P(*SPLIT)}}
    assert_close(pair[0].kernel[...], -GRADIENT, atol=1e-2)


def test_an_optimizer_that_maps_over_its_scalars_and_the_params_still_can(mesh):
    tx, params = ampgrad.accumulate(optax.novograd(0.1), 1), linen_params()
    state = tx.init(params)
    stepped = jax.eval_shape(linen_step(tx), params, state, ROWS)
    assert jax.tree.structure(stepped) == jax.tree.structure((params, state))


@pytest.mark.slow
def test_linen_annotations_follow_the_replica_axis(mesh):
    tx, params = ampgrad.local_sgd(optax.sgd(1.0, momentum=0.5), AXIS, 1), linen_params()
    single = params, tx.init(params)
    pair = ampgrad.replicate(single, mesh, AXIS)
    pair = ampgrad.per_replica(linen_step(tx), mesh, AXIS)(*pair, ROWS.reshape(2, 4, 4))
    assert linen_specs(pair) == {(2,): {P()}, (2, 4, 6): {P(AXIS, *SPLIT)}}
    pair = ampgrad.unreplicate(pair)
    assert jax.tree.structure(pair) == jax.tree.structure(single)
    assert_close(pair[0]["kernel"].value, -GRADIENT)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("auto")
def test_nnx_annotations_follow_the_replica_axis(axis_type):
    tx = ampgrad.local_sgd(optax.sgd(1.0, momentum=0.5), AXIS, 1)
    with jax.set_mesh(mesh := make_mesh((2, 2), (AXIS, "model"), axis_type)):
        single = nnx_pair(tx)
        pair = ampgrad.replicate(single, mesh, AXIS)

        def step(model, optimizer, rows):
            assert model.kernel.out_sharding == SPLIT
            nnx_step(model, optimizer, rows)

        nnx.jit(ampgrad.per_replica(step, mesh, AXIS))(*pair, ROWS.reshape(2, 4, 4))
        assert nnx_specs(pair) == {(2,): {P()}, (2, 4, 6): {P(AXIS, *SPLIT)}}
        pair = ampgrad.unreplicate(pair)
    assert nnx_specs(pair) == nnx_specs(single) == {(): {P()}, (4, 6): {P(*SPLIT)}}
    assert_close(pair[0].kernel[...], -GRADIENT)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"out_sharding": P("model")}, P(AXIS, "model")),
        ({"out_sharding": (AXIS, "model")}, P(AXIS, None, "model")),
        ({"out_sharding": ((AXIS, "model"), None)}, P(AXIS, "model", None)),
        (
            {"out_sharding": ("in", "out"), "sharding_rules": (("in", AXIS), ("out", "model"))},
            P(AXIS, None, "model"),
        ),
        ({"out_sharding": (), "optimizer_sharding": SPLIT}, P(AXIS, *SPLIT)),
    ],
)
def test_an_annotation_says_where_its_array_is(mesh, metadata, expected):
    tx = ampgrad.accumulate(SGD, 2)
    _, optimizer = ampgrad.replicate(nnx_pair(tx, **metadata), mesh, AXIS)
    assert nnx_specs(optimizer)[2, 4, 6] == {expected}
    total = optimizer.opt_state.options["window"].gradient_sum["kernel"][...]
    assert total.sharding.is_equivalent_to(jax.NamedSharding(mesh, expected), 3)
    assert nnx_specs(ampgrad.unreplicate(optimizer))[4, 6] == {P(*expected[1:])}


def test_boxes_that_do_not_name_the_replica_axis_are_left_alone(mesh):
    params = linen_params()
    differentiate = ampgrad.per_replica(jax.grad(linen_loss), mesh, AXIS, in_axes=(None, 0))
    grads = differentiate(params, ROWS.reshape(2, 4, 4))
    for tree in grads, ampgrad.per_replica(lambda x: x, mesh, AXIS)(grads):
        assert jax.tree.structure(tree) == jax.tree.structure(params)
    assert jax.tree.structure(ampgrad.unreplicate(grads)) == jax.tree.structure(params)


def test_factored_moments_are_not_taken_for_boxes_that_name_the_replica_axis():
    params = linen_params()
    single = params, optax.scale_by_factored_rms(min_dim_size_to_factor=2).init(params)
    by_hand = jax.tree.map(lambda x: np.stack([x, x]), single)
    assert jax.tree.structure(ampgrad.unreplicate(by_hand)) == jax.tree.structure(single)


def test_stacked_linen_sums_name_the_data_axis(mesh):
    tx, params = ampgrad.accumulate(SGD, 2, axis_name=AXIS, mesh=mesh), linen_params()
    abstract = jax.eval_shape(tx.init, params)
    assert linen_specs(abstract)[2, 4, 6] == {P(AXIS, *SPLIT)}
    state = jax.jit(tx.init, out_shardings=nn.get_sharding(abstract, mesh))(params)
    differentiate = ampgrad.per_replica(jax.grad(linen_loss), mesh, AXIS, in_axes=(None, 0))

    @jax.jit
    def step(params, state, rows):
        return ampgrad.apply_gradients(tx, differentiate(params, rows), state, params)

    for rows in ROWS.reshape(2, 2, 2, 4):
        params, state = step(params, state, rows)
    assert_close(params["kernel"].value, -GRADIENT)


@pytest.mark.parametrize(
    ("names", "expected"), [(SPLIT, P(AXIS, *SPLIT)), ((AXIS, "model"), P(AXIS, None, "model"))]
)
def test_stacked_nnx_sums_name_the_data_axis(mesh, names, expected):
    tx = ampgrad.accumulate(SGD, 2, axis_name=AXIS, mesh=mesh)
    assert nnx_specs(nnx_pair(tx, out_sharding=names))[2, 4, 6] == {expected}


DILOCO = ampgrad.diloco(SGD, AXIS, 1)
OUTER_STEP = -0.7 * 1.9 * GRADIENT  # Nesterov's first.


@pytest.mark.slow
def test_linen_outer_momentum_is_split(mesh):
    params = linen_params()
    abstract = jax.eval_shape(DILOCO.init, params)
    assert linen_specs(abstract) == {(): {P()}, (4, 6): {P(*SPLIT)}}
    state = jax.jit(DILOCO.init, out_shardings=nn.get_sharding(abstract, mesh))(params)
    (momentum,) = jax.tree.leaves(state.options["outer"])
    assert momentum.addressable_shards[0].data.shape == (2, 6)

    pair = ampgrad.replicate((params, state), mesh, AXIS)
    pair = ampgrad.per_replica(linen_step(DILOCO), mesh, AXIS)(*pair, ROWS.reshape(2, 4, 4))
    assert linen_specs(pair) == {(2,): {P()}, (2, 4, 6): {P(AXIS, *SPLIT)}}
    params, state = ampgrad.unreplicate(pair)
    assert jax.tree.structure(state) == jax.tree.structure(abstract)
    assert_close(params["kernel"].value, OUTER_STEP)


def test_nnx_outer_momentum_is_split(mesh):
    pair = nnx_pair(DILOCO)
    assert nnx_specs(pair) == {(): {P()}, (4, 6): {P(*SPLIT)}}
    pair = ampgrad.replicate(pair, mesh, AXIS)
    ampgrad.per_replica(nnx_step, mesh, AXIS)(*pair, ROWS.reshape(2, 4, 4))
    assert nnx_specs(pair) == {(2,): {P()}, (2, 4, 6): {P(AXIS, *SPLIT)}}
    assert_close(pair[0].kernel[...], np.stack([OUTER_STEP] * 2))


@pytest.mark.parametrize(("fragments", "expected"), [(2, P(*SPLIT)), (4, P(None, None))])
def test_a_fragments_momentum_is_split_if_its_piece_divides(fragments, expected):
    tx, mesh = ampgrad.diloco(SGD, AXIS, 4, fragments=fragments), make_mesh((2, 2), (AXIS, "model"))
    shape, abstract = (4 // fragments, 6), jax.eval_shape(tx.init, linen_params())
    assert linen_specs(abstract)[shape] == {expected}
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init, out_shardings=nn.get_sharding(abstract, mesh))(linen_params())
        assert nnx_specs(nnx_pair(tx))[shape] == {expected}
    for momentum in jax.tree.leaves(state.options["outer"]):
        assert momentum.addressable_shards[0].data.shape == (1, 6)


def test_a_mesh_decides_whether_a_piece_divides():
    params = {"kernel": nn.Partitioned(jnp.zeros((12, 6)), SPLIT)}
    abstract = jax.eval_shape(ampgrad.diloco(SGD, AXIS, 4, fragments=2).init, params)
    for shards, expected in (3, P(*SPLIT)), (4, P(None, None)):
        shardings = nn.get_sharding(abstract, make_mesh((shards,), ("model",))).options["outer"]
        assert {sharding.spec for sharding in jax.tree.leaves(shardings)} == {expected}


def mixed_model():
    """With a leaf that is coded, one that is too small for that, and one that needs no master."""
    return nnx.Dict(
        kernel=nnx.Param(jnp.ones((64, 128), jnp.bfloat16), out_sharding=SPLIT),
        bias=nnx.Param(jnp.ones(128, jnp.bfloat16), out_sharding=("model",)),
        gain=nnx.Param(jnp.ones(128), out_sharding=("model",)),
    )


ADAM = optax.adam(0.1)
LEAVE_GAPS = {
    "masters": ampgrad.mixed_precision(ADAM, every=2),
    "diloco": ampgrad.diloco(ampgrad.mixed_precision(ADAM), AXIS, 2, state_bits=8),
    "compact": ampgrad.compact_state(ADAM, 4),
    "compact_inside": ampgrad.average_params(ampgrad.compact_state(ADAM), 0.9),
    "trainable": ampgrad.accumulate(
        ADAM, 2, trainable=lambda params: jax.tree.map(lambda x: x.ndim == 2, params)
    ),
    "sparse": ampgrad.sparse_loco(ADAM, AXIS, 2, fragments=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEAVE_GAPS)
@pytest.mark.parametrize("kind", [nnx.Optimizer, ampgrad.Optimizer], ids=["flax", "ours"])
@pytest.mark.quick_cases("flax-masters", "ours-diloco")
def test_an_nnx_optimizer_can_be_abstract_and_can_be_split(mesh, name, kind):
    def make():
        return kind(mixed_model(), LEAVE_GAPS[name], wrt=nnx.Param)

    optimizer, abstract = make(), nnx.eval_shape(make)
    pairs = zip(*(jax.tree.leaves(nnx.state(x)) for x in (optimizer, abstract)), strict=True)
    for array, like in pairs:
        assert (array.shape, array.dtype) == (like.shape, like.dtype)
        assert array.size < 1024 or "model" in like.sharding.spec

    for params in mixed_model(), nnx.eval_shape(mixed_model):
        shardings = ampgrad.state_shardings(optimizer.tx, nnx.state(params), axis_name=AXIS)
        placed = jax.device_put(optimizer.opt_state, shardings)
        assert jax.tree.structure(placed) == jax.tree.structure(optimizer.opt_state)
        large = [x for x in jax.tree.leaves(placed) if x.size >= 1024]
        assert {x.size // x.addressable_data(0).size for x in large} == {4}
    jax.jit(optimizer.tx.init, out_shardings=shardings).trace(nnx.state(mixed_model()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("storage", ["float32", "remainder"])
def test_shares_of_an_annotated_model_merge_on_an_explicit_mesh(storage):
    tx = ampgrad.mixed_precision(ADAM, axis_name=AXIS, shard_state=True, storage=storage)
    with jax.set_mesh(mesh := make_mesh((2, 2), (AXIS, "model"), jax.sharding.AxisType.Explicit)):
        model = mixed_model()
        pair = model, nnx.Optimizer(model, tx, wrt=nnx.Param)
        merged = ampgrad.unreplicate(ampgrad.replicate(pair, mesh, AXIS), mean=True)
    assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (merged, pair)))


def test_abstract_linen_params_are_placed_by_their_names(mesh):
    abstract = jax.eval_shape(linen_params)
    shardings = ampgrad.state_shardings(ADAM, abstract, axis_name=AXIS)
    assert shardings[0].mu["kernel"].value.spec == P("model", AXIS)


def test_a_placeholder_does_not_keep_its_params_state_whole(mesh):
    params = jax.device_put(jnp.ones(8, jnp.bfloat16), P())
    tx = ampgrad.master_weights(optax.adafactor(0.1))
    assert ampgrad.state_shardings(tx, params, axis_name=AXIS).masters.spec == P(AXIS)


def test_outer_momentum_follows_logical_rules_except_along_a_fragments_cut(mesh):
    params = linen_params(("in", "out"), box=nn.LogicallyPartitioned)
    state = jax.eval_shape(ampgrad.diloco(SGD, AXIS, 4, fragments=4).init, params)
    specs = nn.get_partition_spec(state).options["outer"]
    shardings = nn.logical_to_mesh_sharding(specs, mesh, [("in", AXIS), ("out", "model")])
    assert [sharding.spec for sharding in jax.tree.leaves(shardings)] == [P(None, "model")] * 4


def test_annotated_outer_momentum_is_saved_under_the_names_of_a_plain_dict(mesh, tmp_path):
    target = DILOCO.init(linen_params())
    unboxed = jax.tree.structure(DILOCO.init(nn.unbox(linen_params())))
    for tree in target, nn.get_partition_spec(target):
        assert jax.tree.structure(nn.unbox(tree)) == unboxed
    ones = jax.tree.map(jnp.ones_like, target)
    outer = ({"outer.0.trace.kernel": jnp.ones((4, 6))},)
    plain = ones._replace(options=ones.options | {"outer": outer})
    assert serialization.to_bytes(ones) == serialization.to_bytes(plain)
    assert_same_bits(serialization.from_bytes(target, serialization.to_bytes(plain)), ones)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", plain)
        checkpointer.save(tmp_path / "annotated", ones)
    assert_same_bits(ampgrad.restore(tmp_path / "plain", target), ones)
    assert_same_bits(ampgrad.restore(tmp_path / "annotated", plain), plain)
