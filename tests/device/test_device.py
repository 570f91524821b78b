"""What depends on the hardware. `make device` runs these on a GPU or TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.autocast import test_eight_bits as eight_bits
from tests.released.runs import REPLICAS, assert_as_released, by_update, results
from tests.support import INF, NAN, SGD, assert_close, assert_same_bits, normal

BOTH_WAYS = pytest.mark.parametrize("apply", [by_update, ampgrad.apply_gradients])


def train(apply, tx, params, grads):
    step, state = jax.jit(lambda *args: apply(tx, *args)), tx.init(params)
    for grad in grads:
        params, state = step(grad, state, params)
    return jax.device_get((params, state))


@BOTH_WAYS
@pytest.mark.parametrize("name", ["window", "kahan", "stochastic", "streaming"])
def test_the_released_results_hold(name, apply):
    launcher = "per_replica" if jax.device_count() >= REPLICAS else "vmap"
    assert_as_released(name, results(name, apply, launcher))


@BOTH_WAYS
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("fault", [INF, -INF, NAN])
def test_one_bad_value_in_a_large_leaf_changes_nothing(apply, every, fault):
    tx = ampgrad.mixed_precision(optax.adamw(0.1), every=every)
    params, grads = normal(0, 2**18).astype(jnp.bfloat16), normal(1, every, 2**18)
    grads[0, -1] = fault
    new, state = train(apply, tx, params, grads)
    assert_same_bits(
        (new, ampgrad.inner_state(state)), (params, ampgrad.inner_state(tx.init(params)))
    )
    assert ampgrad.metrics(state)["skipped_steps"] == 1


@BOTH_WAYS
def test_a_remainder_wraps_from_32_bits_to_16(apply):
    params, grads = (1 + np.abs(normal(0, 4096))).astype(jnp.bfloat16), normal(1, 3, 4096) / 64
    new, state = train(apply, ampgrad.master_weights(SGD, storage="remainder"), params, grads)
    expected = params.astype(np.float32) - grads[0] - grads[1] - grads[2]
    assert_same_bits(np.asarray(ampgrad.master_params(state, new)), expected)


@BOTH_WAYS
def test_fp16_subnormals_are_rounded_to_and_kept(apply):
    masters = normal(0, 4096) * np.float32(2.0**-20)
    zeros = np.zeros_like(masters)
    new, state = train(apply, ampgrad.master_weights(SGD), np.float16(zeros), [-masters, zeros])
    assert_same_bits((new, state.masters), (masters.astype(np.float16), masters))


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_codec_stays_within_a_level_despite_approximate_division(bits, size):
    codec, blocks = ampgrad.quantize(bits), normal(0, 256, 64) * np.float32(size)
    decoded = jax.jit(lambda x: codec.decode(codec.encode(x)))(blocks)
    level = np.abs(blocks).max(1, keepdims=True) / 2 ** (bits - 1)
    errors = np.abs(np.asarray(decoded) - blocks) / level
    assert errors.max() < 1.51  # The short side clips by a level, and the scale is rounded.
    assert np.median(errors) < 0.3


def test_micro_batches_equal_the_whole_batch():
    def loss(w, x):
        return jnp.mean(jnp.dot(x, w, precision="highest") ** 2)

    w, x, state = normal(0, 8), normal(1, 32, 8), ampgrad.static_loss_scale(SGD, 1024).init(0.0)
    _, grads = jax.jit(ampgrad.value_and_grad(loss, state, microbatches=4))(w, x)
    assert_close(grads, 2 * x.T @ (x @ w) / 32, atol=1e-5)


@pytest.mark.parametrize("size", [1.0, 2e19, 3e38])
def test_the_clip_is_right_where_small_factors_flush_to_zero(size):
    clip, grads = ampgrad.clip_by_global_norm(1e-3), np.float32(size * np.linspace(-1, 1, 4096))
    clipped, _ = jax.jit(clip.update)(grads, clip.init(grads))
    assert_close(clipped, 1e-3 * np.float64(grads) / np.linalg.norm(np.float64(grads)), 1e-5, 0)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
def test_cudnn_attention_runs_under_autocast():
    def attend(x, implementation):
        narrow = x.astype(jnp.bfloat16)
        return jax.nn.dot_product_attention(narrow, narrow, narrow, implementation=implementation)

    x = normal(0, 2, 128, 4, 64)
    fused = jax.jit(ampgrad.autocast(lambda x: attend(x, "cudnn")))(x)
    assert_close(fused, np.float32(attend(x, "xla")), atol=0.05)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
@pytest.mark.parametrize("extra", ["nothing", "lengths", "shared keys", "bias"])
def test_a_group_passes_cudnn_attention_as_its_micro_batches_would(extra):
    def loss(w, x, lengths):
        q, k, v = (x @ part for part in w)
        settings = {
            "lengths": {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths},
            "bias": {"bias": jnp.tile(q[..., :1].transpose(0, 2, 1, 3), 128)},
        }.get(extra, {})
        if extra == "shared keys":
            k = jnp.broadcast_to(jnp.tile(w[1], (2, 1))[:, None], k.shape)
        attended = jax.nn.dot_product_attention(
            q, k[:, :, :2], v[:, :, :2], is_causal=True, implementation="cudnn", **settings
        )
        return jnp.mean((attended * x).astype(jnp.float32)[:, :64] ** 2)

    w, x = (normal(0, 3, 64, 64) / 8).astype(jnp.bfloat16), normal(1, 8, 128, 4, 64)
    x, lengths = x.astype(jnp.bfloat16), np.int32(128 - 8 * np.arange(8))
    state = ampgrad.static_loss_scale(SGD, 1).init(w)
    found = jax.jit(ampgrad.value_and_grad(loss, state, microbatches=4, together=4))(w, x, lengths)
    expected = jax.jit(jax.value_and_grad(loss))(w, x, lengths)
    for x, y in zip(found, map(np.float32, expected), strict=True):
        assert np.linalg.norm(x - y) < 0.02 * np.linalg.norm(y)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_codecs_scales_arrive_whole(bits):
    """Each block holds one value, which its scale carries to within bf16's rounding."""
    tx = ampgrad.accumulate(SGD, 1, axis_name="i", codec=ampgrad.quantize(bits, block_size=64))
    grads = np.repeat(normal(0, 1, 999), 64, axis=1).repeat(2, axis=0)
    step = jax.vmap(lambda grad: tx.update(grad, tx.init(grad), grad)[0], axis_name="i")
    assert_close(jax.jit(step)(grads), -grads, rtol=2**-7, atol=0)


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_8_bit_matmuls_are_those_of_numpy_and_pass_on_a_nan(format):
    run = jax.jit(eight_bits.run_layer, static_argnums=0)
    x, w, g = normal(0, 512, 256), eight_bits.W, normal(1, 512, 256)
    # By default XLA may skip a rounding to bf16, which moves some codes to their neighbours.
    strictly = run.lower(format, x, w, g).compile({"xla_allow_excess_precision": False})
    rounded, exact = eight_bits.run_in_numpy(format, x, w, g), (x @ w, g @ w.T, x.T @ g)
    for strict, found, near, far in zip(
        strictly(x, w, g), run(format, x, w, g), rounded, exact, strict=True
    ):
        assert eight_bits.gap(strict, near) < 0.004
        assert eight_bits.gap(found, far) < 1.05 * eight_bits.gap(near, far)
    x[3, 5] = NAN
    y, _, weight_gradient = run(format, x, w, g)
    assert np.isnan(y[3]).all()
    assert np.isnan(weight_gradient[5]).all()


def test_a_jitted_init_and_a_step_keep_the_params_shards():
    """A GPU's compiler simplifies a program before it chooses the shardings."""
    mesh, tx = jax.sharding.Mesh(jax.devices(), ("data",)), ampgrad.mixed_precision(optax.adam(0.1))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    params = jnp.ones((8 * mesh.size, 8), jnp.bfloat16, device=rows)
    state = jax.jit(tx.init)(params)
    stepped = jax.jit(ampgrad.apply_gradients, static_argnums=0)(tx, params, state, params)
    assert {x.addressable_data(0).shape for x in jax.tree.leaves((state, stepped)) if x.ndim} == {
        (8, 8)
    }
