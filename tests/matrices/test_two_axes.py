"""On a mesh with two axes, no program holds a whole stack on one device."""

import jax
import jax.numpy as jnp
import pytest

import ampgrad
from tests.matrices.optimizers import muon, shampoo, soap
from tests.matrices.support import (
    UNEVEN,
    assert_close_in_the_mean,
    compare_with_one_device,
    draw,
    place,
    train,
)
from tests.support import ON_BOTH_MESHES, make_mesh

pytestmark = pytest.mark.slow
BF16 = jnp.bfloat16
NAMES = "data", "model"
SHAMPOO = shampoo()
STACKS = {  # The shape, the param's spec, and that of its state.
    "rows-and-columns": ((4, 16, 32), (None, "data", "model"), ("data", None, "model")),
    "swapped": ((4, 16, 32), (None, "model", "data"), ("data", "model", None)),
    "experts": ((4, 16, 32), ("model", "data", None), (NAMES, None, None)),
    "many-experts": ((4, 4, 16, 32), (None, "model", "data", None), (None, NAMES, None, None)),
    "few-experts": ((4, 2, 16, 32), (None, "model", "data", None), ("data", None, "model", None)),
    "experts-first": ((4, 2, 16, 32), (None, "data", "model", None), ("data", None, "model", None)),
}


def put_on(spec, axis_type):
    sharding = jax.NamedSharding(make_mesh((2, 2), NAMES, axis_type), jax.P(*spec))
    return lambda tree: jax.device_put(tree, sharding)


@ON_BOTH_MESHES
@pytest.mark.parametrize(("shape", "spec", "expected"), STACKS.values(), ids=STACKS)
def test_neither_init_nor_the_step_gathers_a_stack(shape, spec, expected, axis_type):
    tx, put = ampgrad.mixed_precision(muon()), put_on(spec, axis_type)
    params, _, step = compare_with_one_device(tx, {"w": shape}, put, BF16)
    shardings = ampgrad.state_shardings(tx, params, whole_matrices=True)
    assert shardings.inner_state.masters["w"].spec == jax.P(*expected)
    init = jax.jit(tx.init, out_shardings=shardings).lower(params).compile()
    assert ["all-gather" in x.as_text() for x in (init, step)] == [False, False]


@ON_BOTH_MESHES
@pytest.mark.parametrize("inner", [SHAMPOO, soap()], ids=["shampoo", "soap"])
@pytest.mark.parametrize("stack", ["rows-and-columns", "few-experts"])
def test_preconditioners_are_whole_on_their_owners(stack, inner, axis_type):
    shape, spec, _ = STACKS[stack]
    _, state, step = compare_with_one_device(inner, {"w": shape}, put_on(spec, axis_type))
    squares = [x for x in jax.tree.leaves(state) if x.shape[-2:] == (32, 32)]
    assert {x.addressable_data(0).shape for x in squares} == {(1, *shape[1:-2], 32, 32)}
    if (stack, inner) == ("few-experts", SHAMPOO):
        pytest.xfail("With no state like the param, the experts are gathered: see docs/limits.md")
    assert "all-gather" not in step.as_text()


def test_a_mesh_axis_of_one_device_does_not_count():
    mesh = make_mesh((1, 4), NAMES)
    params = place(draw(0, {"w": (4, 16, 32)}, BF16), mesh, NAMES)
    shardings = ampgrad.state_shardings(ampgrad.master_weights(muon()), params, whole_matrices=True)
    assert shardings.masters["w"].shard_shape((4, 16, 32)) == (1, 16, 32)


def test_xla_warns_of_no_gather(capfd):
    params = place(draw(0, UNEVEN, BF16), make_mesh((2, 2), NAMES), NAMES)
    train(ampgrad.mixed_precision(muon()), params, [params], whole_matrices=True)
    assert "rematerialization" not in capfd.readouterr().err


@ON_BOTH_MESHES
@pytest.mark.parametrize("stack", ["rows-and-columns", "few-experts"])
def test_compact_state_and_lean_masters_end_as_on_one_device(stack, axis_type):
    (*counts, _, _), spec, _ = STACKS[stack]
    tx = ampgrad.mixed_precision(ampgrad.compact_state(muon(0.02), 8), storage="remainder8")
    params, *grads = (draw(seed, {"w": (*counts, 32, 128)}, BF16) for seed in range(3))
    found = train(tx, *put_on(spec, axis_type)((params, grads)), whole_matrices=True)
    assert_close_in_the_mean(found, train(tx, params, grads), params)
