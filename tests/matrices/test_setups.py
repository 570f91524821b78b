"""Whole matrices with replicas, compact state, Flax's models and the report."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import ampgrad
from tests.matrices import optimizers
from tests.matrices.optimizers import each, muon, polar
from tests.matrices.support import (
    EXPERTS,
    LAYERS,
    STACKS,
    UNEVEN,
    assert_close_in_the_mean,
    count_muons_flops,
    draw,
    measure,
    place,
    train,
)
from tests.support import (
    AXIS,
    LAUNCHERS,
    ON_BOTH_MESHES,
    assert_close,
    at,
    launch,
    make_mesh,
    normal,
    stacked,
    stepped,
)

BF16 = jnp.bfloat16
close = functools.partial(assert_close, rtol=1e-3, atol=2e-4)


def run_with_shares(inner, shapes, launch):
    """Two calls on four replicas, which must end as one device does on their mean gradient."""
    params, grads = draw(0, shapes), [draw(seed, shapes) for seed in range(1, 5)]
    tx = ampgrad.mixed_precision(inner, axis_name=AXIS, shard_state=True)

    def run(params, grads):
        state = tx.init(params)
        step = jax.jit(functools.partial(stepped, tx, direct=True))
        for _ in range(2):
            params, state = step(params, grads, state)
        return params

    mean = jax.tree.map(lambda *x: sum(x) / 4, *grads)
    args = stacked(params), jax.tree.map(lambda *x: jnp.stack(x), *grads)
    step = jax.jit(launch(run)).lower(*args).compile()
    close(at(jax.device_get(step(*args)), 3), train(inner, params, [mean] * 2)[0])
    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes", [STACKS, LAYERS, EXPERTS | UNEVEN], ids=["stacks", "layers", "uneven"]
)
def test_shard_state_steps_each_matrix_once(shapes):
    sent, flops = measure(run_with_shares(muon(), shapes, launch), shapes)
    # Each call scatters the gradients and gathers the params, in 3 bytes per param each.
    assert sent / 2 < 6 + {id(STACKS): 0.1, id(LAYERS): 1.6}.get(id(shapes), 2.5)
    assert flops / 2 <= count_muons_flops(shapes) / 4 * (1 if shapes in (STACKS, LAYERS) else 1.4)


@pytest.mark.slow
def test_shard_state_steps_experts_in_the_share_of_their_layer():
    shapes = {"experts": (4, 8, 16, 32)}
    sent, _ = measure(run_with_shares(muon(), shapes, launch), shapes)
    assert sent / 2 < 6 + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [x for x in LAUNCHERS if x != "pmap"])
@pytest.mark.parametrize(
    "inner", [optimizers.shampoo(), optimizers.soap()], ids=["shampoo", "soap"]
)
def test_shard_state_serves_any_optimizer_and_launcher(inner, launcher):
    run_with_shares(inner, {"up": (4, 8, 16), "a": (8, 8)}, lambda x: launch(x, 4, launcher))


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("outside", ["diloco", "shard_state"])
def test_replicas_whose_models_are_sharded(outside, axis_type):
    is_explicit = axis_type == jax.sharding.AxisType.Explicit
    if outside == "shard_state" and is_explicit and jax.__version_info__ < (0, 12):
        pytest.xfail("Older JAX cannot scatter a sum beside an Explicit axis")
    if outside == "diloco":
        tx = ampgrad.diloco(ampgrad.mixed_precision(muon()), AXIS, 2)
    else:
        tx = ampgrad.mixed_precision(muon(), axis_name=AXIS, shard_state=True)
    shapes = STACKS | LAYERS

    def run(mesh, put, **placing):
        params, grads = (put(draw(seed, shapes, BF16), mesh) for seed in range(2))
        state = jax.jit(
            tx.init,
            out_shardings=ampgrad.state_shardings(tx, params, **placing) if placing else None,
        )(params)

        def call(params, grads, state):
            own = jax.tree.map(lambda x: jnp.roll(x, jax.lax.axis_index(AXIS), -1), grads)
            return stepped(tx, params, own, state, direct=True)

        params, grads, state = ampgrad.replicate((params, grads, state), mesh, AXIS)
        step = jax.jit(ampgrad.per_replica(call, mesh, AXIS)).lower(params, grads, state).compile()
        for _ in range(3):
            params, state = step(params, grads, state)
        return jax.device_get(ampgrad.master_params(state, params)), measure(step, shapes)[1]

    placing = {"whole_matrices": True} if outside == "diloco" else {}
    found, flops = run(make_mesh((2, 2), (AXIS, "data"), axis_type), place, **placing)
    close(found, run(make_mesh((2,)), lambda x, _: x)[0])
    assert flops == count_muons_flops(shapes) / (2 if outside == "diloco" else 4)


@pytest.mark.slow
@ON_BOTH_MESHES
def test_compact_state_lies_with_the_owners(axis_type):
    shapes = {"up": (4, 32, 128), "one": (32, 128), "norm": (128,)}
    tx = ampgrad.mixed_precision(ampgrad.compact_state(muon(0.02), 4), storage="remainder8")
    params, *grads = (draw(seed, shapes, BF16) for seed in range(3))
    placed = place((params, grads), make_mesh((4,), ("data",), axis_type))
    found = train(tx, *placed, whole_matrices=True)
    assert_close_in_the_mean(found, train(tx, params, grads), params)
    stacks = [x for x in jax.tree.leaves(found[1]) if x.ndim == 3]
    assert [len(x.addressable_data(0)) for x in stacks] == [1] * 3  # Masters, codes and scales.
    assert measure(found[2], shapes)[1] == count_muons_flops({"own": (2, 32, 128)})


@pytest.mark.parametrize(
    "inner",
    [muon(), each(polar), each(lambda x: polar(jax.lax.pmean(x, AXIS)))],
    ids=["muon", "own", "pmean"],
)
def test_a_momentum_that_is_multiplied_keeps_8_bits_and_the_report_says_so(inner):
    params = {"matrix": jnp.ones((128, 128)), "vector": jnp.ones(4096)}
    report = ampgrad.memory_report(ampgrad.compact_state(inner, 4), params)
    eight, four = report.notes
    assert eight.startswith("Coded in 8 bits")
    assert eight.endswith(("muon.inner_state.0.mu", ".trace"))
    assert (four.startswith("Coded in 4 bits"), four.count(".mu"), four.count(".nu")) == (
        True,
        1,
        1,
    )
    assert report.total == pytest.approx(128 * 128 + 4096, rel=0.12)  # With the scales.
    assert eight in str(report)


@pytest.mark.slow
@ON_BOTH_MESHES
def test_linen_with_axis_names(axis_type):
    init = nn.with_partitioning(nn.initializers.normal(), (None, "data", None))

    class Layers(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.tanh(jnp.einsum("bi,lio->lbo", x, self.param("w", init, (4, 16, 32))))

    tx, x = ampgrad.mixed_precision(muon()), normal(0, 8, 16)
    params = Layers().init(jax.random.key(0), x)
    grads = jax.grad(lambda params: Layers().apply(params, x).var())(params)
    alone = ampgrad.TrainState.create(apply_fn=None, params=params, tx=tx)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    expected = step(alone, grads).params

    with jax.set_mesh(mesh := make_mesh((4,), ("data",), axis_type)):
        params, grads = place((params, grads), mesh)
        shardings = ampgrad.state_shardings(tx, params, whole_matrices=True)
        state = alone.replace(
            step=0, params=params, opt_state=jax.jit(tx.init, out_shardings=shardings)(params)
        )
        state = step(state, grads)
    close(jax.device_get(state.params), expected)
    (mu,) = (x for x in jax.tree.leaves(state.opt_state) if x.ndim == 3)
    assert mu.addressable_data(0).shape == (1, 16, 32)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("make_optimizer", [ampgrad.Optimizer, nnx.Optimizer])
def test_nnx(make_optimizer, axis_type):
    class Layers(nnx.Module):
        def __init__(self, **placing):
            self.w = nnx.Param(jnp.asarray(normal(0, 4, 16, 32)), **placing)

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: jnp.sin(model.w[...]).sum())(model)
        optimizer.update(model, grads)

    tx, alone = ampgrad.mixed_precision(muon()), Layers()
    step(alone, make_optimizer(alone, tx, wrt=nnx.Param))
    with jax.set_mesh(make_mesh((4,), ("data",), axis_type)):
        model = Layers(out_sharding=(None, "data", None))
        optimizer = make_optimizer(model, tx, wrt=nnx.Param)
        shardings = ampgrad.state_shardings(tx, nnx.state(model, nnx.Param), whole_matrices=True)
        optimizer.opt_state = nnx.data(jax.device_put(optimizer.opt_state, shardings))
        step(model, optimizer)
    close(jax.device_get(model.w[...]), alone.w[...])
    (mu,) = (x for x in jax.tree.leaves(optimizer.opt_state) if x.ndim == 3)
    assert mu.addressable_data(0).shape == (1, 16, 32)
    assert model.w[...].addressable_data(0).shape == (4, 4, 32)


def abstract(shapes, spec=("data", None)):
    mesh = jax.sharding.AbstractMesh((4,), ("data",))
    return {
        name: jax.ShapeDtypeStruct(
            x,
            BF16,
            sharding=jax.NamedSharding(mesh, jax.P(*[None] * (len(x) - 2), *spec[: len(x)])),
        )
        for name, x in shapes.items()
    }


def test_the_report_names_the_setting_only_where_products_would_communicate():
    def explain(tx, params):
        return " ".join(ampgrad.memory_report(tx, params).notes).replace("\n", " ")

    tx, by_rows = ampgrad.mixed_precision(muon()), abstract(STACKS)
    assert "whole_matrices=True" in explain(tx, by_rows)
    assert "'down' and 1 more" in explain(tx, by_rows)
    assert "apply_gradients" in explain(optimizers.soap(), by_rows)
    assert "still communicate: 'table'." in explain(tx, abstract({"table": (2**17, 1024)}))
    assert not explain(ampgrad.mixed_precision(optax.adamw(0.1)), by_rows)
    assert not explain(optax.lbfgs(), by_rows)
    assert not explain(tx, abstract(STACKS, ()))


def test_only_the_state_of_whole_matrices_moves():
    shapes = STACKS | {"uneven": (3, 16, 16), "heads": (16, 4, 8), "adam": (8, 16, 16)}
    numbers = dict.fromkeys(shapes, optax.contrib.MuonDimensionNumbers(1, 2))
    numbers |= {"heads": optax.contrib.MuonDimensionNumbers(0, (1, 2)), "norm": None, "adam": None}
    inner = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers)
    tx = ampgrad.mixed_precision(inner, every=2)
    usual, whole = (
        dict(
            jax.tree.leaves_with_path(
                ampgrad.state_shardings(tx, abstract(shapes), whole_matrices=x)
            )
        )
        for x in (False, True)
    )
    moved = {path: x for path, x in whole.items() if x != usual[path]}
    assert sorted(path[-1].key for path in moved) == ["down", "down", "up", "up"]  # Not their sums.
    assert {x.spec[0] for x in moved.values()} == {"data"}


def test_an_optimizer_that_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match="whole_matrices=True traces"):
        ampgrad.state_shardings(optax.lbfgs(), abstract(STACKS), whole_matrices=True)
    with pytest.raises(TypeError, match="whole_matrices"):
        ampgrad.state_shardings(muon(), abstract(STACKS), whole_matrices="yes")
