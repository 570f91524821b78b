"""Explicit meshes, where shardings and pending sums are part of an array's type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import ampgrad
from tests.support import (
    IN_BOTH_WAYS,
    assert_all_gated,
    assert_close,
    collectives,
    make_mesh,
    normal,
    stepped,
)


@pytest.fixture
def mesh():
    mesh = make_mesh((2, 2), ("data", "model"), AxisType.Explicit)
    with jax.set_mesh(mesh):
        yield mesh


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize(
    ("every", "storage"), [(1, "float32"), (2, "float32"), (1, "remainder"), (2, "kahan")]
)
@pytest.mark.quick_cases("1-float32-update", "2-kahan-apply_gradients")
def test_state_may_be_sharded_apart_from_its_params(mesh, every, storage, direct):
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    tx = ampgrad.mixed_precision(inner, every=every, storage=storage)
    params = {"half": jnp.ones(8, jnp.bfloat16), "single": jnp.ones(8)}
    grads = {"half": normal(0, 8), "single": normal(1, 8)}
    state = jax.tree.map(lambda x: jax.device_put(x, jax.P(*["data"] * x.ndim)), tx.init(params))
    step = jax.jit(functools.partial(stepped, tx, direct=direct, flush=True))
    result, expected = step(params, grads, state), step(params, grads, tx.init(params))
    assert_close(*jax.device_get((result, expected)))
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, (params, state))


ROWS = normal(0, 2, 8, 4)
REDUCED = jax.P("model", reduced={"data"})


def loss_fn(params, rows):
    products = jnp.einsum("ri,i->r", rows, params["w"], out_sharding=jax.P("data"))
    return jnp.mean((products + params["b"] - 1) ** 2)


def sgd_on(rows, weights):
    """From zeros, the error is -1 in every row."""
    return {"w": 2 * np.average(rows.mean(1), 0, weights), "b": 2}


def typed_params():
    """Only `w` gets an unreduced gradient."""
    return {"w": jax.reshard(jnp.zeros(4), REDUCED), "b": jnp.zeros(())}


def plain(params):
    return jax.tree.map(lambda x: np.asarray(jax.reshard(x, jax.P())), params)


def window_step(tx, direct, **settings):
    def step(params, state, rows, weight):
        loss, grads = ampgrad.value_and_grad(loss_fn, state, **settings)(params, rows)
        assert jax.typeof(grads["w"]).sharding.spec.unreduced == {"data"}
        return stepped(tx, params, grads, state, direct=direct, weight=weight, value=loss)

    return jax.jit(step)


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize("average", [True, False])
def test_unreduced_gradients_are_reduced_once_per_window(mesh, average, direct):
    tx = ampgrad.mixed_precision(
        optax.sgd(1.0), every=2, average=average, axis_name="data", mesh=mesh
    )
    params, step = typed_params(), window_step(tx, direct)
    carry = params, tx.init(params)
    for rows, weight in zip(ROWS, (1.0, 3.0), strict=True):
        carry = step(*carry, jax.device_put(rows, jax.P("data")), weight)
    assert jax.typeof(carry[0]["w"]) == jax.typeof(params["w"])
    assert_close(plain(carry[0]), optax.tree.scale(1 if average else 4, sgd_on(ROWS, (1, 3))))

    grads = {"w": jnp.zeros(4, out_sharding=jax.P("model", unreduced={"data"})), "b": 0.0}
    alone = jax.jit(functools.partial(stepped, tx, direct=direct))
    assert_all_gated(collectives(alone.lower(params, grads, carry[1]).compile()))


def test_unreduced_micro_batches_are_summed_where_they_lie(mesh):
    tx, params = ampgrad.mixed_precision(optax.sgd(1.0)), typed_params()
    step = window_step(tx, True, microbatches=2)
    trained, _ = step(params, tx.init(params), jax.device_put(ROWS[0], jax.P("data")), 1.0)
    assert_close(plain(trained), sgd_on(ROWS[:1], (1,)))


def test_a_window_without_the_mesh_says_that_it_reduces_on_every_call(mesh):
    tx, params = ampgrad.mixed_precision(optax.sgd(1.0), every=2), typed_params()
    carry, step = (params, tx.init(params)), window_step(tx, True)
    with pytest.warns(UserWarning, match="once per window"):  # noqa: PT031
        for rows in ROWS:
            carry = step(*carry, jax.device_put(rows, jax.P("data")), 1.0)
    assert_close(plain(carry[0]), sgd_on(ROWS, (1, 1)))


@pytest.mark.slow
def test_an_anchor_may_be_sharded_apart_too(mesh):
    tx = ampgrad.diloco(optax.sgd(1.0), "data", 1, codec=ampgrad.quantize(8))
    params, state = ampgrad.replicate((jnp.zeros(128), tx.init(jnp.zeros(128))), mesh, "data")
    apart = jax.tree.map(lambda x: jax.reshard(x, jax.P(*("data", "model")[: x.ndim])), state)
    step = ampgrad.per_replica(functools.partial(stepped, tx, direct=True), mesh, "data")
    assert_close(step(params, params + 1, apart)[0], np.full((2, 128), -1.33))


@pytest.mark.slow
def test_lean_masters_and_their_average_may_be_split_apart_from_the_params(mesh):
    tx = ampgrad.master_weights(ampgrad.average_params(optax.sgd(0.5), 0.9), storage="remainder")
    params = jax.device_put(jnp.ones((8, 4), jnp.bfloat16), jax.P())
    shardings = ampgrad.state_shardings(tx, params, axis_name="data")
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(functools.partial(stepped, tx, direct=True))
    assert_close(
        *jax.device_get((step(params, params, state), step(params, params, tx.init(params))))
    )


@pytest.mark.slow
def test_sharded_replicas_heal_compact_state(mesh):
    inner = ampgrad.compact_state(optax.sgd(1.0, 0.5), min_size=1)
    tx = ampgrad.local_sgd(inner, "data", 1, heal=True)
    params = jax.device_put(jnp.zeros((2, 256)), jax.P(None, "model"))
    params, state = ampgrad.replicate((params, tx.init(params)), mesh, "data")
    step = ampgrad.per_replica(functools.partial(stepped, tx, direct=True), mesh, "data")
    params, state = step(params, params + np.float32([1, np.nan])[:, None, None], state)
    assert ampgrad.metrics(state)["healed"].tolist() == [0, 1]
    assert_close(step(params, 0 * params, state)[0], np.full((2, 2, 256), -1.5))
