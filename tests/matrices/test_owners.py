"""Under `jit`, each matrix is stepped on one device, with the results of a single device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ampgrad
from ampgrad._matrices import dealing, jobs
from tests.matrices import optimizers
from tests.matrices.optimizers import each, muon, polar
from tests.matrices.support import (
    EXPERTS,
    LAYERS,
    STACKS,
    UNEVEN,
    compare_with_one_device,
    count_muons_flops,
    draw,
    measure,
    place,
)
from tests.support import IN_BOTH_WAYS, INF, ON_BOTH_MESHES, assert_close, make_mesh

BF16 = jnp.bfloat16
THERE_AND_BACK = 2 * 4 * 3 / 16  # In fp32, each of four devices sends 3/4 of its quarter.


def on_rows(axis_type=jax.sharding.AxisType.Auto):
    return functools.partial(place, mesh=make_mesh((4,), ("data",), axis_type))


def clipped(inner):
    return optax.chain(ampgrad.clip_by_global_norm(1.0), inner)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("shapes", [STACKS, LAYERS], ids=["stacks", "layers"])
def test_each_matrix_is_stepped_once_and_travels_once(shapes, axis_type, platform):
    tx = ampgrad.mixed_precision(clipped(muon()))
    _, state, step = compare_with_one_device(tx, shapes, on_rows(axis_type), BF16)
    sent, flops = measure(step, shapes)
    assert flops == count_muons_flops(shapes) / 4
    # The CPU sends bf16 as fp32, and a stack's params also go to their masters.
    assert sent < THERE_AND_BACK * (1.5 if shapes is STACKS else 1) + 0.05
    if shapes is STACKS:
        assert state.inner_state.masters["up"].addressable_data(0).shape == (2, 16, 32)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("shapes", [STACKS, UNEVEN, EXPERTS], ids=["stacks", "uneven", "experts"])
@pytest.mark.parametrize(
    "inner",
    [
        muon(),
        muon(preconditioning="aol", ns_coeffs="dion", adaptive=True),
        optimizers.shampoo(),
        optimizers.soap(),
        each(polar),
        each(optimizers.iterate_until_orthogonal),
    ],
    ids=["muon", "aol", "shampoo", "soap", "svd", "while"],
)
def test_any_optimizer_ends_as_on_one_device_and_gathers_nothing(inner, shapes, axis_type):
    *_, step = compare_with_one_device(inner, shapes, on_rows(axis_type))
    assert "all-gather" not in step.as_text()


def test_matrices_that_are_left_over_go_to_the_owners_with_least_to_do():
    class Job:
        count, size, is_table, is_uncut_stack = 1, 1, False, False

        def __init__(self, cost):
            self.cost = self.key = cost
            self.region = jobs.Region((), (), None)

    *even, rest = dealing.deal([*map(Job, [9] * 5 + [5] * 2 + [3] * 3)], 4)
    assert [[len(hand.runs) for hand in hands] for hands in even] == [[4]]
    assert [(x.job.cost, x.owners) for x in rest] == [(9, [0]), (5, [1, 2]), (3, [1, 2, 3])]


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("shapes", [STACKS, LAYERS], ids=["stacks", "layers"])
@pytest.mark.parametrize(
    ("spec", "most_sent"),
    [
        (("data", "model"), 3),
        (("model", "data"), 3),
        ((("data", "model"), None), 2.25),
        ((None, "model"), 3),
        ((None, None), 5),
    ],
    ids=["both", "swapped", "joined", "tensor", "whole"],
)
def test_beside_tensor_parallelism(spec, most_sent, shapes, axis_type):
    put = functools.partial(place, mesh=make_mesh((2, 2), ("data", "model"), axis_type), spec=spec)
    tx = ampgrad.mixed_precision(muon())
    *_, step = compare_with_one_device(tx, shapes, put, BF16, axis_name="data")
    sent, flops = measure(step, shapes)
    assert flops == count_muons_flops(shapes) / 4
    assert sent < most_sent + 0.1  # Gathering a matrix once would add 3.


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("layers", [3, 4])
def test_experts_that_are_whole_on_their_devices_stay_there(layers, axis_type):
    sharding = jax.NamedSharding(make_mesh((4,), ("experts",), axis_type), jax.P(None, "experts"))
    shapes, tx = {"experts": (layers, 4, 16, 32)}, ampgrad.mixed_precision(muon())
    *_, step = compare_with_one_device(tx, shapes, lambda x: jax.device_put(x, sharding), BF16)
    sent, flops = measure(step, shapes)
    assert sent < 0.01
    assert flops == count_muons_flops(shapes) / 4


@pytest.mark.slow
@ON_BOTH_MESHES
@IN_BOTH_WAYS
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: ampgrad.mixed_precision(x, storage="kahan"),
        lambda x: ampgrad.mixed_precision(x, every=3, check="result", track=("update_norm",)),
        lambda x: ampgrad.mixed_precision(ampgrad.average_params(x, 0.5), storage="remainder"),
        lambda x: optax.chain(optax.scale(2.0), ampgrad.master_weights(x), optax.identity()),
    ],
    ids=["kahan", "window", "average", "hidden"],
)
def test_within_the_wrappers(wrap, direct, axis_type, platform):
    shapes = STACKS | {"one": (16, 16)}
    compare_with_one_device(wrap(clipped(muon())), shapes, on_rows(axis_type), BF16, direct)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize(
    ("inner", "platform"),
    [
        (each(polar), "cpu"),
        (each(optimizers.iterate_until_orthogonal), "cpu"),
        (muon(), "accelerator"),
    ],
    ids=["svd", "while", "muon"],
    indirect=["platform"],
)
def test_an_overflow_skips_the_step_of_every_owner(inner, axis_type, platform):
    def spoil(grads):
        grads[1]["up"] = grads[1]["up"].at[-1, 0, 0].set(INF)
        return grads

    tx = ampgrad.mixed_precision(inner)
    _, state, _ = compare_with_one_device(tx, STACKS, on_rows(axis_type), spoil=spoil)
    assert ampgrad.metrics(state)["skipped_steps"] == 1


@pytest.mark.slow
def test_a_scan_makes_its_gradients_in_the_params_shards():
    seen = []

    def step(params, state):
        grads = lax.map(lambda x: x * jnp.ones((16, 32)), jnp.arange(8.0))
        jax.debug.inspect_array_sharding(grads, callback=seen.append)
        return ampgrad.apply_gradients(tx, {"up": grads}, state, params)

    tx, params = ampgrad.mixed_precision(muon()), on_rows()(draw(0, {"up": STACKS["up"]}))
    shardings = ampgrad.state_shardings(tx, params, whole_matrices=True)
    jax.jit(step).lower(params, jax.device_put(tx.init(params), shardings)).compile()
    assert {x.shard_shape(STACKS["up"]) for x in seen} == {(8, 4, 32)}


def _mix_layers(x):
    gram = x @ x.mT
    return (gram / jnp.linalg.norm(gram) + gram[::-1] / 50) @ x / 10


def _scale_by_depth(x):
    depth = jnp.arange(1, len(x) + 1).reshape(-1, *[1] * (x.ndim - 1))
    return x @ x.mT * depth @ x / 1000


def _scan_over_layers(x):
    return lax.scan(lambda last, x: (x, polar(x + last)), x[0], x)[1] if x.ndim > 2 else x


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        each(_mix_layers),
        each(_scale_by_depth),
        each(_scan_over_layers),
        each(lambda x: jnp.linalg.solve(x @ x.mT + jnp.eye(x.shape[-2]), x)),
        each(lambda x: jax.nn.relu(x @ x.mT) @ x / 100),
        optax.chain(each(polar), optax.clip_by_global_norm(0.1), each(polar)),
        optax.apply_if_finite(clipped(muon()), 3),
        optax.MultiSteps(muon(), 3).gradient_transformation(),
        optax.contrib.galore(0.1, rank=2, update_proj_gap=2),
    ],
    ids=["mixed", "depth", "scan", "solve", "rule", "stages", "branch", "multi", "galore"],
)
def test_what_joins_the_matrices_is_kept(inner):
    compare_with_one_device(inner, {"stack": (4, 8, 16), "a": (8, 16), "b": (8, 16)}, on_rows())


@pytest.mark.slow
def test_a_stack_that_cannot_be_cut_is_not_given_to_one_owner():
    sharding, shapes = (
        jax.NamedSharding(make_mesh((4,), ("data",)), jax.P("data")),
        {"a": (8, 16, 16)},
    )
    put = functools.partial(jax.device_put, device=sharding)
    *_, step = compare_with_one_device(each(_scale_by_depth), shapes, put)
    sent, flops = measure(step, shapes)
    assert (sent, flops) == (0, 8 * 2 * 2 * 16**3 / 4)


@pytest.mark.slow
def test_empty_leaves_and_callbacks():
    def on_the_host(x):
        gram = x @ x.mT
        return jax.pure_callback(np.tanh, gram, gram) @ x if x.size else polar(x)

    shapes = dict.fromkeys("abcdefgh", (4, 8)) | {"empty": (0, 8, 4)}
    compare_with_one_device(each(on_the_host), shapes, on_rows())


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_an_eager_call_with_a_string_on_an_explicit_mesh(devices):
    mesh, params = make_mesh((devices,), ("data",), jax.sharding.AxisType.Explicit), draw(0, STACKS)
    tx = ampgrad.mixed_precision(muon())
    found, expected = (
        ampgrad.apply_gradients(tx, x, tx.init(x), x, mode="train")[0]
        for x in (place(params, mesh), params)
    )
    assert_close(jax.device_get(found), expected, 1e-3, 2e-4)


@pytest.mark.slow
def test_matrices_of_one_shape_keep_their_own_settings():
    def own(power, table):
        return each(lambda x: (x @ x.T / 50) ** power * table @ x)

    tables = [draw(seed, {"x": (8, 8)})["x"] for seed in range(2)]
    inners = {"a": own(1.0, tables[0]), "b": own(1.0, tables[1]), "c": own(2.0, tables[1])}
    tx = optax.partition(inners | {"d": muon(ns_steps=2), "e": muon()}, {x: x for x in "abcde"})
    compare_with_one_device(tx, dict.fromkeys("abcde", (8, 16)), on_rows())


@pytest.mark.slow
@ON_BOTH_MESHES
def test_a_table_stays_in_shards(axis_type, monkeypatch):
    monkeypatch.setattr(jobs, "_TABLE_SIZE", 1000)
    shapes = {"embedding": (256, 8)}
    *_, step = compare_with_one_device(muon(), shapes, on_rows(axis_type))
    assert "all-to-all" not in step.as_text()


@pytest.mark.slow
def test_a_step_can_be_differentiated_and_mapped():
    tx, params = ampgrad.mixed_precision(muon()), draw(0, UNEVEN | STACKS)

    def after_step(params, factor):
        grads = jax.tree.map(lambda x: jnp.sin(factor * x), params)
        new, _ = ampgrad.apply_gradients(tx, grads, tx.init(params), params)
        return optax.tree.vdot(new, grads)

    slopes = jax.jit(jax.vmap(jax.grad(after_step, 1), (None, 0)))
    factors = jnp.array([1.0, 2.0])
    assert_close(slopes(on_rows()(params), factors), slopes(params, factors), rtol=1e-3)
