"""A window casts each weight of an 8-bit matmul once, and sends its codes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from ampgrad._window import notes
from tests.autocast.oracles import equations, run
from tests.autocast.test_eight_bits import gap
from tests.support import NAN, make_mesh, normal
from tests.window import oracle, test_costs

pytestmark = pytest.mark.parametrize("format", ["fp8", "int8"])
LAYERS, WIDE, WIDER, COUNT = 2, 256, 512, 4
PARAMS = {
    "up": normal(0, LAYERS, WIDE, WIDER) / 16,
    "down": normal(1, LAYERS, WIDER, WIDE) / 16,
    "head": normal(2, WIDE, 4) / 16,
}
X = normal(3, 32, WIDE)
STATE = ampgrad.mixed_precision(optax.sgd(1.0), loss_scale=1).init(PARAMS)


def compute_loss(params, x, *, scanned=True, wrap=jax.checkpoint, gather=lambda w: w):
    @wrap
    def layer(x, weights):
        up, down = map(gather, weights)
        return x + jnp.tanh(x @ up) @ down, None

    weights = params["up"], params["down"]
    if scanned:
        x, _ = jax.lax.scan(layer, x, weights)
    for pair in () if scanned else zip(*weights, strict=True):
        x, _ = layer(x, pair)
    return jnp.mean((x @ params["head"]) ** 2)


def make_window(format, together, **settings):
    loss = ampgrad.autocast(functools.partial(compute_loss, **settings), matmuls=format)
    return ampgrad.value_and_grad(loss, STATE, microbatches=COUNT, together=together)


def count_coded(traced, shape):
    """Counts the elements that are cast to 8 bits, in matrices of this shape or its transpose."""
    return sum(
        runs * aval.size
        for eqn, runs in equations(traced.jaxpr)
        if eqn.primitive.name == "convert_element_type"
        and (aval := eqn.outvars[0].aval).dtype.itemsize == 1
        and sorted(aval.shape[-2:]) == sorted(shape)
    )


def list_dtypes(fn, args, primitive):
    """Lists the dtypes of the matrices that `primitive` takes."""
    found = (eqn for eqn, _ in equations(jax.make_jaxpr(fn)(*args).jaxpr))
    avals = (eqn.invars[0].aval for eqn in found if eqn.primitive.name == primitive)
    return [x.dtype for x in avals if x.size > 4 * WIDER]


@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda x: x], ids=["recomputed", "saved"])
def test_each_weight_is_cast_once_for_each_layout(format, scanned, wrap):
    window = make_window(format, 2, scanned=scanned, wrap=wrap)
    cast = count_coded(jax.make_jaxpr(window)(PARAMS, X), (WIDE, WIDER))
    unused = 0 if scanned else WIDE * WIDER  # The batch needs no gradient.
    assert cast == 2 * (PARAMS["up"].size + PARAMS["down"].size) - unused


@pytest.mark.parametrize(("rows", "casts"), [(32, 2), (64, 5)])
def test_codes_are_held_only_if_the_group_need_not_shrink(format, rows, casts):
    window = oracle.window(ampgrad.autocast(test_costs.scanned, matmuls=format), 8, together="auto")
    with notes.collect() as windows:
        traced = jax.make_jaxpr(window)(test_costs.stack_of(8, 512), jnp.ones((8 * rows, 512)))
    assert any("4 micro-batches pass" in line for line in windows[0].lines)
    # Either once for each layout, or in both groups: twice, and one weight again to recompute.
    assert count_coded(traced, (512, 512)) == casts * 2 * 8 * 512**2


@pytest.mark.parametrize("together", [1, pytest.param(COUNT, marks=pytest.mark.slow)])
def test_the_numbers_are_those_of_casting_in_place(format, together):
    (loss, grads), (plain_loss, plain) = (
        run(make_window(format, x), PARAMS, X) for x in (together, None)
    )
    assert float(loss) == pytest.approx(float(plain_loss), rel=1e-3)
    # Micro-batches that run together share the scales of int8's weight gradient.
    assert gap(grads["up"], plain["up"]) < (0.005 if together == 1 else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("together", "devices"), [(2, 2), (COUNT, 2), (2, 4)])
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_a_weight_that_the_model_gathers_travels_in_8_bits(format, kind, together, devices):
    types = jax.sharding.AxisType
    mesh = make_mesh((devices,), axis_type=types.Explicit if kind == "explicit" else types.Auto)
    (name,) = mesh.axis_names
    specs = {"up": jax.P(None, name), "down": jax.P(None, name), "head": jax.P()}
    primitive, gather = {
        "auto": ("sharding_constraint", lambda w: jax.lax.with_sharding_constraint(w, jax.P())),
        "explicit": ("reshard", lambda w: jax.reshard(w, jax.P())),
        "manual": ("all_gather", lambda w: jax.lax.all_gather(w, name, tiled=True)),
    }[kind]
    splits_blocks = format == "int8" and WIDE // devices < 128  # They then round differently.
    window, factor = make_window(format, together, gather=gather), 1

    def differentiate(params, x):
        return window(params, x)[1]

    if kind == "manual":
        layout = {"in_specs": (specs, jax.P(name)), "out_specs": specs}
        differentiate, factor = jax.shard_map(differentiate, mesh=mesh, **layout), mesh.size
    expected = run(make_window(format, together), PARAMS, X)[1]["up"]
    spoilt = PARAMS | {"up": PARAMS["up"].copy()}
    spoilt["up"][0, -1, -1] = NAN
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P(name))
        params = jax.device_put(PARAMS, specs)
        found = run(differentiate, params, x)["up"] / factor
        assert gap(found, expected) < (0.04 if splits_blocks else 0.02)
        assert not np.isfinite(run(differentiate, jax.device_put(spoilt, specs), x)["head"]).any()
        sizes = [dtype.itemsize for dtype in list_dtypes(differentiate, (params, x), primitive)]
    if splits_blocks:
        return
    assert sizes.count(1) == 5  # Both weights in both passes, and one to recompute.
    assert 2 not in sizes  # What else travels are the gradients' sums.
