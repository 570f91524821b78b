"""Qwix's int8 and FP8 training, against NumPy and against a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import linen, nnx

import ampgrad
from tests.autocast.oracles import OPTIONS, errors, flops, run
from tests.support import INF, assert_close, assert_same_bits, normal

# Qwix 0.1 uses names that Flax 0.12 deprecates.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(VariableState|iter_modules|'.value' (access|setter)):DeprecationWarning"
)

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
RULES = {
    "int8": {"weight_qtype": jnp.int8, "act_qtype": jnp.int8, "bwd_qtype": jnp.int8},
    "fp8": {"weight_qtype": E4M3, "act_qtype": E4M3, "bwd_qtype": E5M2},
}
BATCHES = normal(0, 8, 12, 6)
SGD = optax.sgd(0.1, momentum=0.9)


def provider(kind, module_path=".*", **settings):
    return qwix.QtProvider([qwix.QtRule(module_path=module_path, **RULES[kind] | settings)])


class Network(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.gelu(linen.Dense(16, name="hidden")(x))
        return jnp.mean((linen.Dense(3, name="head")(hidden) - x[:, :3]) ** 2)


PARAMS = {
    "params": {
        "hidden": {"kernel": normal(1, 6, 16) / 3, "bias": normal(2, 16) / 3},
        "head": {"kernel": normal(3, 16, 3) / 4, "bias": normal(4, 3) / 4},
    }
}


@functools.cache
def quantized(kind):
    return qwix.quantize_model(Network(), provider(kind, "hidden")).apply


@functools.cache
def plain_loop(kind):
    """The change of the params without ampgrad or Optax, with the second window left out."""
    gradient = jax.jit(jax.grad(quantized(kind))).lower(PARAMS, BATCHES[0]).compile(OPTIONS)
    params, trace = PARAMS, jax.tree.map(np.zeros_like, PARAMS)
    for window in BATCHES.reshape(4, 2, 12, 6)[[0, 2, 3]]:
        grads = jax.device_get([gradient(params, x) for x in window])
        trace = jax.tree.map(lambda t, a, b: 0.9 * t + (a + b) / 2, trace, *grads)
        params = jax.tree.map(lambda p, t: p - 0.1 * t, params, trace)
    return jax.tree.map(np.subtract, params, PARAMS)


def train(loss_fn, params, batches):
    tx = ampgrad.mixed_precision(SGD, every=2, initial_scale=2**10)

    def step(carry, x):
        params, state = carry
        _, grads = ampgrad.value_and_grad(loss_fn, state)(params, x)
        return ampgrad.apply_gradients(tx, grads, state, params), None

    def loop(params, batches):
        start = ampgrad.set_master_params(tx.init(params), params, PARAMS)
        params, state = jax.lax.scan(step, start, batches)[0]
        return ampgrad.master_params(state, params), ampgrad.metrics(state)

    masters, metrics = jax.device_get(run(loop, params, batches))
    return jax.tree.map(np.subtract, masters, PARAMS), metrics


# Any rounding can move a value to the next code, and int8 puts each row's extreme on a tie.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode", "tolerance"),
    [
        ("int8", "fp32", 5e-3),
        ("fp8", "fp32", 1e-5),
        ("int8", "autocast", 0.01),
        ("fp8", "autocast", 0.01),
        ("int8", "bf16 params", 0.02),
    ],
)
def test_accumulation_and_a_skip_follow_the_plain_loop(kind, mode, tolerance):
    """The cast to int8 turns inf into a number, so only the scale can carry the overflow."""
    batches = BATCHES.copy()
    batches[2, 0, 5] = INF
    loss_fn = ampgrad.autocast(quantized(kind), jnp.float16 if mode == "autocast" else None)
    params = ampgrad.cast_params(PARAMS) if mode == "bf16 params" else PARAMS
    change, metrics = train(loss_fn, params, batches)
    error = errors((np.float32(1), change), (np.float32(1), plain_loop(kind)))[1]
    assert error < tolerance
    assert (metrics["skipped_steps"], metrics["loss_scale"]) == (1, 2**9)


def rounded(array, kind, axis):
    """Each row or column is scaled to fill the format, and rounded to it."""
    scale = np.abs(array).max(axis, keepdims=True) / np.float32(127.5 if kind == "int8" else 448)
    codes = array / scale
    codes = np.clip(np.rint(codes), -128, 127) if kind == "int8" else codes.astype(E4M3)
    return codes.astype(np.float64) * scale


@pytest.mark.parametrize("kind", RULES)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_autocast_leaves_a_quantized_matmul_exact(kind, dtype):
    x, kernel = normal(0, 4, 256), normal(1, 256, 8)
    x[:, 0] = kernel[0] = 5  # A negative extreme would be a tie between two int8 codes.
    layer = qwix.quantize_model(linen.Dense(8, use_bias=False), provider(kind))
    actual = run(ampgrad.autocast(layer.apply, dtype), {"params": {"kernel": kernel}}, x)
    assert_close(actual, rounded(x, kind, 1) @ rounded(kernel, kind, 0), atol=1e-4)


@pytest.mark.parametrize("kind", RULES)
def test_a_product_of_codes_does_not_overflow_fp16(kind):
    """With only the weights quantized, the matmul is lowered, and its scale comes after it."""
    x, kernel = 8 * np.abs(normal(0, 4, 512)), np.abs(normal(1, 512, 8))
    layer = linen.Dense(8, use_bias=False)
    layer = qwix.quantize_model(layer, provider(kind, act_qtype=None, bwd_qtype=None))
    mixed = ampgrad.autocast(layer.apply, jnp.float16)
    args = {"params": {"kernel": kernel}}, x
    assert set(flops(mixed, *args)) == {2}
    assert_close(run(mixed, *args), x @ rounded(kernel, kind, 0), rtol=1e-3)


def test_tiled_fp8_gradients_do_not_overflow_fp16():
    layer = linen.Dense(256, use_bias=False)
    layer = qwix.quantize_model(layer, provider("fp8", tile_size=128))

    def loss(kernel, x):
        return jnp.sum(layer.apply({"params": {"kernel": kernel}}, x) ** 2) / 1024

    actual, expected = (
        run(jax.value_and_grad(fn), normal(0, 128, 256), normal(1, 384, 128))
        for fn in (ampgrad.autocast(loss, jnp.float16), loss)
    )
    assert max(errors(actual, expected)) < 2e-3


@pytest.mark.parametrize(("kind", "name"), [("int8", "int8"), ("fp8", "float8_e4m3fn")])
def test_the_report_counts_quantized_matmuls(kind, name):
    mixed = ampgrad.autocast(quantized(kind), fp32_scopes="head")
    report = ampgrad.autocast_report(mixed, PARAMS, BATCHES[0])
    assert [(matmul.dtype, matmul.flops) for matmul in report.matmuls] == [
        (name, 2 * 12 * 6 * 16),
        ("float32", 2 * 12 * 16 * 3),
    ]
    assert str(report).startswith("66.6% of 3,456 matmul FLOPs run in 16 bits or fewer.")


class NnxNetwork(nnx.Module):
    def __init__(self):
        self.hidden = nnx.Linear(6, 16, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(16, 3, rngs=nnx.Rngs(1))
        nnx.update(self, PARAMS["params"])

    def __call__(self, x):
        return jnp.mean((self.head(nnx.gelu(self.hidden(x))) - x[:, :3]) ** 2)


@pytest.mark.slow
def test_nnx_statistics_advance_under_autocast_but_not_on_a_bad_batch():
    static = provider("int8", "hidden", act_static_scale=True)
    model = qwix.quantize_model(NnxNetwork(), static, BATCHES[0])
    optimizer = nnx.Optimizer(model, ampgrad.mixed_precision(SGD, every=2), wrt=nnx.Param)
    loss_fn = ampgrad.autocast(lambda model, x: model(x), fp32_scopes=["head", "hidden"])

    @nnx.jit
    def step(model, optimizer, x):
        differentiate = ampgrad.value_and_grad(loss_fn, optimizer, using=nnx.value_and_grad)
        with ampgrad.updating_model_state(model, optimizer, only=qwix.QuantStat):
            loss, grads = differentiate(model, x)
            optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer, x) for x in BATCHES]
    assert np.mean(losses[-2:]) < 0.5 * np.mean(losses[:2])
    assert jax.tree.leaves(nnx.state(model, qwix.QuantStat))[0] == len(BATCHES)
    step(model, optimizer, INF * BATCHES[0])  # It would stay in the statistics for good.
    count, total = jax.tree.leaves(nnx.state(model, qwix.QuantStat))
    assert_close(total.item(), np.abs(BATCHES).max(2).mean(1).sum(), rtol=1e-5)
    kept = nnx.state(ampgrad.cast_params(model), qwix.QuantStat)
    assert_same_bits(jax.tree.leaves(kept), [count, total])
