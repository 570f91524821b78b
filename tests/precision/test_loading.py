import contextlib
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    INF,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    make_mesh,
    normal,
    run,
    run_replicas,
    stacked,
)

TX = ampgrad.master_weights(SGD)
FULL = {"w": normal(0, 4, 8), "b": normal(1, 8)}
PARAMS = {"w": jnp.zeros((4, 8), jnp.bfloat16), "b": jnp.zeros(8)}


def loaded(tx=TX, params=PARAMS, full=FULL):
    return ampgrad.set_master_params(tx.init(params), params, full)


def masters(params, state):
    return ampgrad.master_params(state, params)


@pytest.mark.parametrize(
    ("storage", "dtype", "error"),
    [
        ("float32", jnp.float16, 0),
        ("remainder", jnp.bfloat16, 0),
        ("kahan", jnp.bfloat16, 2**-16),
        ("stochastic", jnp.bfloat16, 2**-8),
    ],
)
def test_each_storage_keeps_what_it_can(storage, dtype, error):
    tx, full = ampgrad.master_weights(SGD, storage=storage), FULL["w"].copy()
    full[0, :2] = 0, -INF
    params, state = loaded(tx, jnp.zeros((4, 8), dtype), full)
    assert_same_bits(params, full.astype(dtype))
    assert_close(masters(params, state), full, rtol=error, atol=0)
    if storage == "stochastic":
        assert_same_bits(state, tx.init(params))


@pytest.mark.parametrize("storage", ["float32", "remainder"])
def test_a_donated_step_continues_from_the_weights_and_leaves_them_whole(storage):
    tx = ampgrad.mixed_precision(SGD, storage=storage)
    full = jax.tree.map(jnp.asarray, FULL | {"b": np.float32(1 + 2**-8) * np.ones(8, np.float32)})
    params, state = loaded(
        tx, PARAMS | {"b": PARAMS["w"][0], "c": jnp.zeros(8)}, full | {"c": full["b"]}
    )
    step = jax.jit(functools.partial(ampgrad.apply_gradients, tx), donate_argnums=(1, 2))
    result = step(jax.tree.map(lambda x: np.ones(x.shape, np.float32), params), state, params)
    expected = jax.tree.map(lambda x: np.asarray(x) - 1, full | {"c": full["b"]})
    assert_same_bits(masters(*result), expected)


def test_masters_are_found_in_a_partition_and_other_leaves_are_cast():
    branches = {"lean": ampgrad.master_weights(SGD, storage="remainder"), "plain": TX}
    labels = {"w": "lean", "b": "plain", "frozen": "frozen"}
    tx = optax.partition(branches | {"frozen": optax.set_to_zero()}, labels)
    params = dict.fromkeys(labels, PARAMS["w"])
    result = masters(*loaded(tx, params, dict.fromkeys(labels, np.float64(FULL["w"]))))
    cast = np.float32(FULL["w"].astype(jnp.bfloat16))
    assert_same_bits(result, {"w": FULL["w"], "b": FULL["w"], "frozen": cast})


def test_none_leaves_a_subtree_as_it_is():
    params, state = loaded(TX, {"base": PARAMS, "head": PARAMS}, {"base": FULL, "head": FULL})
    doubled = jax.tree.map(lambda x: 2 * x, FULL)
    result = ampgrad.set_master_params(state, params, {"base": doubled, "head": None})
    assert_same_bits(masters(*result), {"base": doubled, "head": FULL})


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.parametrize("way", ["eager", "abstract", "jit"])
@pytest.mark.quick_cases("eager-auto", "abstract-explicit")
def test_shardings_are_kept(axis_type, way):
    mesh = make_mesh(axis_type=axis_type)
    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P(AXIS)))
    tx = ampgrad.master_weights(ampgrad.average_params(SGD, 0.5), storage="remainder")
    state = tx.init(params)
    given = params
    if way == "abstract":
        given = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
        )
    load = jax.jit(ampgrad.set_master_params) if way == "jit" else ampgrad.set_master_params
    with contextlib.nullcontext() if way == "eager" else jax.set_mesh(mesh):
        result = load(state, given, FULL)
    assert_same_bits(masters(*result), FULL)
    for new, old in zip(*map(jax.tree.leaves, (result, (params, state))), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_offloaded_masters_stay_offloaded():
    host = jax.NamedSharding(make_mesh(), jax.P(), memory_kind="pinned_host")
    params = jax.device_put(PARAMS, jax.NamedSharding(make_mesh(), jax.P()))
    _, state = ampgrad.set_master_params(jax.device_put(TX.init(params), host), params, FULL)
    assert state.masters["w"].sharding == host
    assert_same_bits(np.asarray(state.masters["w"]), FULL["w"])


DILOCO = ampgrad.local_sgd(TX, AXIS, 2, outer=optax.sgd(0.5))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_local_sgd_does_not_take_the_jump_for_progress(whole):
    def step(params, state=None):
        grads = jax.tree.map(lambda x: np.ones((2, 1, *x.shape), np.float32), FULL)
        result = run_replicas(DILOCO, params, grads, state, launcher="vmap")
        return at(result.params, slice(None), -1), result.state

    params, state = step(stacked(PARAMS, 2))
    full = stacked(FULL if whole else FULL | {"b": None}, 2)
    result = at(masters(*step(*ampgrad.set_master_params(state, params, full))), 0)
    assert_close(result, {"w": FULL["w"] - 0.5, "b": FULL["b"] - 0.5 if whole else -1})


def test_the_shared_model_is_the_loaded_one_before_the_first_step():
    params, state = loaded(DILOCO)
    assert_same_bits(ampgrad.anchor_params(state, params), FULL)


def ones(tree):
    return jax.tree.map(lambda x: np.ones(x.shape, np.float32), tree)


@pytest.mark.parametrize("steps", [0, 2])
def test_the_average_starts_again_from_what_is_loaded(steps):
    tx = ampgrad.average_params(TX, decay=0.5)
    step = jax.jit(functools.partial(ampgrad.apply_gradients, tx), donate_argnums=(1, 2))
    params = jax.tree.map(jnp.copy, PARAMS | {"c": PARAMS["b"]})
    state = tx.init(params)
    for _ in range(steps):
        params, state = step(ones(params), state, params)
    params, state = ampgrad.set_master_params(state, params, FULL | {"c": None})
    before, after = {0: (0, -0.5), 2: (-1.25, -2.125)}[steps]
    assert_same_bits(ampgrad.averaged_params(state), FULL | {"c": np.full(8, before, np.float32)})
    _, state = step(ones(params), state, params)
    expected = {"w": FULL["w"] - 0.5, "b": FULL["b"] - 0.5, "c": after}
    assert_close(ampgrad.averaged_params(state), expected)


def test_a_frozen_leaf_is_loaded_and_gains_no_state():
    inner = ampgrad.skip_spikes(ampgrad.average_params(SGD, decay=0.5))
    tx = ampgrad.mixed_precision(inner, trainable={"w": True, "b": False}, track="update_norm")
    old = PARAMS | {"b": PARAMS["w"][0]}
    params, state = loaded(tx, old)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(old))
    step = jax.jit(functools.partial(ampgrad.apply_gradients, tx))
    params, state = step(ones(params) | {"b": None}, state, params)
    frozen = np.float32(FULL["b"].astype(jnp.bfloat16))
    assert_same_bits(masters(params, state), {"w": FULL["w"] - 1, "b": frozen})
    assert_close(ampgrad.averaged_params(state, params), {"w": FULL["w"] - 0.5, "b": frozen})
    assert_close(ampgrad.metrics(state)["update_norm"], 32**0.5)


def test_a_plain_dict_fills_an_nnx_model():
    zeros = nnx.initializers.zeros
    model = nnx.Linear(4, 8, param_dtype=jnp.bfloat16, kernel_init=zeros, rngs=nnx.Rngs(0))
    optimizer = ampgrad.Optimizer(model, ampgrad.average_params(TX, 0.5), wrt=nnx.Param)
    full = {"kernel": FULL["w"], "bias": FULL["b"]}
    params, optimizer.opt_state = ampgrad.set_master_params(optimizer, nnx.state(model), full)
    nnx.update(model, params)
    assert_same_bits(nnx.to_pure_dict(ampgrad.averaged_params(optimizer)), full)
    nnx.jit(ampgrad.Optimizer.apply_gradients)(
        optimizer, model, jax.tree.map(jnp.ones_like, params)
    )
    result = nnx.to_pure_dict(masters(nnx.state(model), optimizer))
    assert_same_bits(result, jax.tree.map(lambda x: x - 1, full))


def test_an_equinox_model_keeps_its_functions_and_takes_its_integers():
    params = eqx.nn.Lambda(jax.nn.relu), PARAMS, jnp.zeros(2, jnp.int8), jax.random.key(0)
    full = params[0], FULL, np.array([1, 2]), jax.random.key(1)
    state = TX.init(eqx.filter(params, eqx.is_inexact_array))
    result = masters(*ampgrad.set_master_params(state, params, full))
    assert result[0].fn is jax.nn.relu
    assert result[3] == full[3]
    assert_same_bits(result[1:3], (FULL, np.int8([1, 2])))


@pytest.mark.parametrize(
    ("params", "full", "message"),
    [
        (PARAMS, {"w": FULL["w"]}, "full has no leaf 'b'"),
        (PARAMS, FULL | {"c": 1.0}, "leaf 'c', which params lacks"),
        (PARAMS, FULL | {"w": FULL["w"].T}, r"shape \(8, 4\) at 'w'"),
        (PARAMS, FULL | {"w": np.int8(FULL["w"])}, "int8 at 'w'"),
        (PARAMS, jax.eval_shape(lambda: FULL), "ShapeDtypeStruct"),
        (PARAMS, None, "holds no weights"),
        (FULL, PARAMS, "no longer 16-bit"),
        ({"b": PARAMS["b"]}, FULL, "no leaf 'w', which has a master"),
    ],
)
def test_trees_that_do_not_match_are_refused(params, full, message):
    with pytest.raises(ValueError, match=message):
        ampgrad.set_master_params(TX.init(PARAMS), params, full)


def test_a_state_without_masters_is_refused():
    with pytest.raises(ValueError, match="no master weights"):
        loaded(ampgrad.accumulate(SGD, 2))


CONTRIB = optax.contrib
COPYING = {
    "schedule_free": CONTRIB.schedule_free_adamw(0.1),
    "compact": ampgrad.compact_state(CONTRIB.schedule_free_adamw(0.1), min_size=0),
    "masked": optax.chain(optax.masked(CONTRIB.schedule_free_sgd(0.1), {"w": True, "b": False})),
    "prodigy": CONTRIB.prodigy(),
    "madgrad": CONTRIB.madgrad(0.1),
    "cocob": CONTRIB.cocob(),
    "dog": CONTRIB.dog(init_step=("distance", 0.1)),
    "dowg": CONTRIB.dowg(),
}


@pytest.mark.parametrize("name", COPYING)
@pytest.mark.quick_cases("schedule_free")
def test_an_optimizer_that_copies_the_params_starts_from_the_loaded_ones(name):
    tx, grads = (
        ampgrad.master_weights(COPYING[name]),
        {"w": normal(2, 2, 4, 8), "b": normal(3, 2, 8)},
    )
    params, state = loaded(tx)
    after = run(tx, params, grads, state)
    expected = at(run(tx, FULL, grads).params, -1)
    assert_close(
        masters(at(after.params, -1), after.state), expected, 0, 1e-3 * (name == "compact") + 1e-6
    )


@pytest.mark.parametrize("name", ["schedule_free", "madgrad", "cocob"])
@pytest.mark.exhaustive
def test_in_mid_run_nothing_pulls_them_away_again(name):
    tx, grads = ampgrad.master_weights(COPYING[name]), stacked(FULL, 2)
    before = run(tx, PARAMS, grads)
    params, state = ampgrad.set_master_params(before.state, at(before.params, -1), FULL)
    after = run(tx, params, jax.tree.map(jnp.zeros_like, grads), state)
    assert_close(masters(at(after.params, -1), after.state), FULL)


@pytest.mark.exhaustive
def test_a_copy_under_any_name_is_known_by_its_values_and_a_reshaped_one_is_refused():
    def init(params):
        return {"centre": params, "moment": optax.tree.zeros_like(params)}

    tx = ampgrad.master_weights(optax.GradientTransformation(init, SGD.update))
    _, state = loaded(tx, jax.tree.map(lambda x: x + 1, PARAMS))
    assert_close(ampgrad.inner_state(state), init(FULL), 0, 0)
    with pytest.raises(ValueError, match="copy of the params in another form"):
        loaded(ampgrad.master_weights(optax.flatten(COPYING["schedule_free"])))


@pytest.mark.exhaustive
def test_an_nnx_optimizers_copy_is_loaded():
    model = nnx.Linear(4, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    tx = ampgrad.mixed_precision(
        COPYING["schedule_free"], every=2, trainable={"kernel": True, "bias": False}
    )
    optimizer = ampgrad.Optimizer(model, tx, wrt=nnx.Param)
    full = {"kernel": FULL["w"], "bias": FULL["b"]}
    _, state = ampgrad.set_master_params(optimizer, nnx.state(model), full)
    assert_same_bits(ampgrad.inner_state(state).z["kernel"][...], FULL["w"])


@pytest.mark.exhaustive
def test_an_outer_optimizers_copy_is_loaded_in_each_fragment():
    tx = ampgrad.local_sgd(TX, AXIS, 2, outer=CONTRIB.schedule_free_sgd(0.5), fragments=2)
    found = (optax.tree.get(x, "outer") for x in (loaded(tx)[1], tx.init(FULL)))
    assert_same_bits(*found)


@pytest.mark.parametrize(
    "dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.exhaustive)]
)
def test_an_elastic_state_is_as_if_it_had_started_from_the_weights(dtype):
    tx = ampgrad.diloco(TX, AXIS, 4, anchor_dtype=dtype)
    params, state = ampgrad.set_master_params(
        ampgrad.elastic.Halves(tx, PARAMS).init(PARAMS), PARAMS, FULL
    )
    assert_same_bits(state.inner_state, ampgrad.elastic.Halves(tx, FULL).init(FULL).inner_state)
    params, state = jax.jit(functools.partial(ampgrad.apply_gradients, tx))(
        ones(FULL), state, params
    )
    expected = jax.tree.map(lambda x: np.float32(x.astype(dtype)), FULL)
    assert_same_bits(ampgrad.anchor_params(state, params), expected)
