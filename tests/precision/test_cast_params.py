"""`cast_params`, on the layers of Linen, NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import ampgrad
from tests.support import AXIS, assert_close, assert_same_bits, make_mesh, normal

X, ONES = normal(0, 4, 8), np.ones(8, np.float32)


def having(dtype, tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")
        for path, leaf in jax.tree.leaves_with_path(tree)
        if getattr(leaf, "dtype", None) == dtype
    }


def filled(shapes):
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(normal(seed, *x.shape) for seed, x in enumerate(leaves))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        boxed = linen.with_partitioning(linen.initializers.normal(), (None, AXIS))
        x = linen.LayerNorm(name="first")(linen.Dense(8, kernel_init=boxed, name="hidden")(x))
        x = linen.BatchNorm(use_running_average=False, use_scale=False)(x)
        return linen.Dense(2, name="head")(linen.RMSNorm()(x))


VARIABLES = filled(jax.eval_shape(LinenModel().init, jax.random.key(0), X))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_linen(dtype):
    half = ampgrad.cast_params(VARIABLES, dtype, keep="head/bias")
    assert jax.tree.structure(half) == jax.tree.structure(VARIABLES)
    expected = {"params/hidden/kernel", "params/hidden/bias", "params/head/kernel"}
    assert having(dtype, half) == expected
    assert_same_bits(half, jax.tree.map(lambda x, y: x.astype(y.dtype), VARIABLES, half))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(8, 8, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)])
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.tied, self.angles = self.embed.embedding, nnx.Cache(jnp.ones(8))


def test_nnx_modules_and_states():
    model = NnxModel(nnx.Rngs(0))
    half = ampgrad.cast_params(model)
    expected = {"embed/embedding", "blocks/0/kernel", "blocks/0/bias"}
    assert having(jnp.bfloat16, nnx.state(half)) == expected
    assert having(jnp.bfloat16, ampgrad.cast_params(nnx.state(model))) == expected
    assert half.tied is half.embed.embedding
    assert nnx.graphdef(half) == nnx.graphdef(model)
    half.drop(X)
    assert model.drop.rngs.count[...] == 0
    assert not having(jnp.bfloat16, nnx.state(model))

    pair = ampgrad.cast_params({"whole": model, "part": model.embed}, keep="Linear")
    assert pair["part"] is pair["whole"].embed
    assert having(jnp.bfloat16, nnx.state(pair["whole"])) == {"embed/embedding"}


def test_equinox():
    class PreNormBlock(eqx.Module):
        layers: list

    key = jax.random.key(0)
    layers = [eqx.nn.Linear(8, 8, key=key), eqx.nn.LayerNorm(8), eqx.nn.Dropout(0.1), jax.nn.relu]
    model = PreNormBlock([*layers, eqx.nn.BatchNorm(8, AXIS, mode="batch")])
    half, state = ampgrad.cast_params((model, eqx.nn.State(model)))
    assert having(jnp.bfloat16, half) == {"layers/0/weight", "layers/0/bias"}
    assert not having(jnp.bfloat16, state)
    assert half.layers[2:4] == layers[2:]
    assert not having(jnp.bfloat16, ampgrad.cast_params(model, keep="PreNormBlock/layers/Linear"))


def test_norms_by_name():
    norms = ["ln_1", "ln_f", "bn2", "input_layernorm", "RMSNorm_0", "layer_normalization"]
    others = ["normal_head", "kiln", "align", "dense"]
    params = {name: {"weight": ONES} for name in norms + others}
    params |= {"norms": [{"weight": ONES}], "final_norm": ONES, "PreNorm_0": {"mlp": {"w": ONES}}}
    expected = {"PreNorm_0/mlp/w", *(f"{name}/weight" for name in others)}
    assert having(jnp.bfloat16, ampgrad.cast_params(params)) == expected


def test_what_is_not_a_param_stays():
    others = {
        "index": np.arange(2),
        "key": jax.random.key(0),
        "rate": 0.1,
        "nothing": None,
        "phase": np.complex64(1j),
        "quantised": ONES.astype(jnp.float8_e4m3fn),
        "input_amax_history": ONES,
        "input_scale": ONES,
    }
    half = ampgrad.cast_params(others | {"w": ONES})
    assert all(half[name] is leaf for name, leaf in others.items())
    assert ampgrad.cast_params({"params": ONES, "cache": ONES})["cache"] is ONES


def test_keep_takes_a_function_and_widens():
    params = optax.tree.cast({"a": {"w": X, "b": ONES}, "c": X, "norm": ONES}, jnp.bfloat16)
    half = ampgrad.cast_params(params, keep=lambda path, x: path[0] == "a" and x.ndim == 1)
    assert having(jnp.float32, half) == {"a/b", "norm"}
    assert not having(jnp.bfloat16, ampgrad.cast_params(half, jnp.float32))


def test_shapes_tracers_and_shardings():
    sharding = jax.NamedSharding(make_mesh(), jax.P(AXIS))
    for w in jax.device_put(X, sharding), jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding):
        half = ampgrad.cast_params(w, jnp.float16)
        assert (half.dtype, half.sharding) == (jnp.float16, sharding)
    traced = jax.jit(lambda params: ampgrad.cast_params(params, jnp.float16))(VARIABLES)
    assert_same_bits(traced, ampgrad.cast_params(VARIABLES, jnp.float16))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"keep": "haed"}, ValueError, "'haed', which matches no param.*names are 'head'"),
        ({"keep": ["head", ""]}, ValueError, "'', which matches no param"),
        ({"keep": linen.Dense}, TypeError, "is not a name"),
        ({"keep": {"head": False}}, TypeError, "is not a name"),
        ({"dtype": jnp.int8}, ValueError, "is not a 16-bit float"),
        ({"dtype": "bf16"}, TypeError, "is not a dtype"),
        ({"dtype": jnp.float16}, ValueError, "'head' holds a value beyond 65504"),
    ],
)
def test_bad_input(settings, error, message):
    with pytest.raises(error, match=message):
        ampgrad.cast_params({"a_mask": -np.inf * ONES, "head": 1e5 * ONES}, **settings)


@pytest.mark.slow
def test_trains_under_autocast_with_masters_for_the_16_bit_leaves():
    def loss(params):
        logits, _ = LinenModel().apply(VARIABLES | {"params": params}, X, mutable="batch_stats")
        return jnp.mean(logits**2)

    half = ampgrad.cast_params(linen.unbox(VARIABLES["params"]), jnp.float16)
    mixed = ampgrad.autocast(loss, jnp.float16)
    assert ampgrad.autocast_report(jax.grad(mixed), half).half_share == 1
    tx = ampgrad.mixed_precision(optax.sgd(1e-3), loss_scale=64)
    state = tx.init(half)
    assert having(jnp.float32, optax.tree.get(state, "masters")) == having(jnp.float16, half)

    @jax.jit
    def step(params, state):
        _, grads = ampgrad.value_and_grad(mixed, state)(params)
        return ampgrad.apply_gradients(tx, grads, state, params)

    params, state = step(half, state)
    assert having(jnp.float16, params) == having(jnp.float16, half)
    start = optax.tree.cast(half, jnp.float32)
    moved = jax.tree.map(lambda a, b: (a - b) / 1e-3, start, ampgrad.master_params(state, params))
    assert_close(moved, jax.jit(jax.grad(loss))(start), rtol=0.02, atol=0.05)
