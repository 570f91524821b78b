"""The peak and the collectives of compiled windows, so that a rewrite that stops firing fails."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

from ampgrad._base.dataflow import walk_bodies, walk_equations
from tests.support import AXIS, ON_BOTH_MESHES, make_mesh, normal
from tests.window.oracle import (
    assert_near,
    compile_noted,
    count_collectives,
    plain_loop,
    temporaries,
    window,
)


def abstract(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def layer(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"], None


def scanned(stack, x):
    return lax.scan(jax.checkpoint(layer), x, stack)[0].mean()


def stack_of(layers, width):
    return {"up": abstract(layers, width, width), "down": abstract(layers, width, width)}


def language(params, tokens, labels, constrains=False):
    """An Explicit mesh wants each result's sharding named, and an Auto one may have constraints."""
    rows = jax.P(AXIS) if any(jax.typeof(tokens).sharding.spec) else None

    def place(x):
        return lax.with_sharding_constraint(x, jax.P(AXIS)) if constrains else x

    def layer(x, w):
        return x + place(jnp.tanh(jnp.matmul(x, w, out_sharding=rows))), None

    x = place(params["table"].at[tokens].get(out_sharding=rows))
    x = lax.scan(jax.checkpoint(layer), x, params["stack"])[0]
    logits = place(jnp.einsum("btd,vd->btv", x, params["head"], out_sharding=rows))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), None


@pytest.mark.parametrize("together", [1, 2])
def test_no_second_copy_of_the_gradients_exists(together):
    args, gradient = (stack_of(16, 256), abstract(16, 256)), 2 * 16 * 256 * 256 * 4
    ours, plain = (
        compile_noted(window(scanned, 4, together=x), *args)[0] for x in (together, None)
    )
    assert temporaries(ours) < 1.3 * gradient < 1.9 * gradient < temporaries(plain)


def test_a_tied_tables_matmul_and_scatter_add_straight_into_one_sum():
    def loss(table, tokens):
        return jnp.tanh(table[tokens] @ table.T).mean()

    def count_tables(together):
        args = abstract(512, 64), abstract(8, dtype=jnp.int32)
        traced = jax.make_jaxpr(window(loss, 4, together=together))(*args)
        (loop,) = (x for x in walk_equations(traced.eqns) if x.primitive.name == "scan")
        made = (x for x in walk_bodies(loop.params) if x.outvars[0].aval.shape == (512, 64))
        return [x.primitive.name for x in made]

    assert count_tables(1) == ["dot_general", "add", "scatter-add"]
    assert "broadcast_in_dim" in count_tables(None)


@pytest.mark.parametrize("count", [None, 2], ids=["alone", "window"])
@pytest.mark.parametrize("length", [4096, 4099])
def test_logits_exist_a_chunk_at_a_time_with_three_matmuls(length, count):
    params = {"table": abstract(2000, 16), "stack": abstract(1, 16, 16), "head": abstract(2000, 16)}
    tokens = abstract(count or 1, length, dtype=jnp.int32)
    differentiate = window(language, count, has_aux=True)
    compiled, _ = compile_noted(differentiate, params, tokens, tokens)
    assert temporaries(compiled) < length * 2000 * 4 / 4
    lines = jax.jit(differentiate).lower(params, tokens, tokens).as_text().splitlines()
    assert sum("dot_general" in line and "2000x" in line for line in lines) == 3


@pytest.mark.parametrize(
    ("layers", "width", "rows", "together"), [(8, 512, 4, 8), (8, 512, 64, 4), (2, 16, 4096, 1)]
)
def test_auto_takes_what_fits_in_the_memory_of_the_plain_loop(layers, width, rows, together):
    args = stack_of(layers, width), abstract(8 * rows, width)
    (ours, notes), (plain, _) = (
        compile_noted(window(scanned, 8, together=x), *args) for x in ("auto", None)
    )
    assert temporaries(ours) <= temporaries(plain) + 1024  # Counters.
    assert (
        f"{together} micro-batches pass" in notes
        if together > 1
        else "each layer together" not in notes
    )


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("together", [4, 2, 1])
def test_under_fsdp_a_group_gathers_and_reduces_each_weight_once(axis_type, together):
    mesh, classes, width, layers = make_mesh(axis_type=axis_type), 400, 24, 3
    shapes = {"table": (52, width), "stack": (layers, width, width), "head": (classes, width)}
    params = {name: normal(0, *shape) / 4 for name, shape in shapes.items()}
    batch = np.random.default_rng(0).integers(0, 52, (2, 16, 512), np.int32)
    specs = {"table": jax.P(AXIS), "stack": jax.P(None, None, AXIS), "head": jax.P(AXIS)}
    loss = functools.partial(language, constrains=axis_type == AxisType.Auto)
    with jax.set_mesh(mesh):
        args = jax.device_put((params, *batch), (specs, jax.P(AXIS), jax.P(AXIS)))
        compiled, notes = compile_noted(window(loss, 4, together=together, has_aux=True), *args)
        actual = jax.device_get(compiled(*args))
    assert_near(actual, plain_loop(lambda p, batch: language(p, *batch), params, [*batch], 4))
    assert "in 4 chunks" in notes
    groups, count = 4 // together, functools.partial(count_collectives, compiled)
    assert count("all-gather", classes * width) <= groups
    assert count("all-reduce", classes * width) == groups
    assert count("all-gather", width * width) == 2 * layers * groups
    assert count("all-reduce", width * width) == layers * groups
