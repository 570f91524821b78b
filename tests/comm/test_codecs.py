"""Compressed exchanges, of params and of gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    INF,
    LAUNCHERS,
    ON_BOTH_MESHES,
    SGD,
    assert_all_gated,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    compile_replicated_step,
    launch,
    make_mesh,
    make_step,
    normal,
    run_replicas,
    stacked,
    xfail_if_jax_gathers,
)

SIGNS = ampgrad.Codec(
    encode=lambda x: {"signs": x > 0, "size": jnp.abs(x).mean(1)},
    decode=lambda codes: jnp.where(codes["signs"], 1, -1) * codes["size"][:, None],
    block_size=8,
    error_feedback=0.5,
)
WRAPPERS = {
    "local_sgd": lambda codec: ampgrad.local_sgd(SGD, AXIS, 1, codec=codec),
    "accumulate": lambda codec: ampgrad.accumulate(SGD, 1, axis_name=AXIS, codec=codec),
}


def bf16(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


def rounding(bits):
    def rounded(x):
        blocks, half = x.reshape(*x.shape[:-1], -1, 64), 2 ** (bits - 1)
        scale = bf16(np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / -half)
        return (np.clip(np.round(blocks / scale), -half, half - 1) * scale).reshape(x.shape)

    return rounded


def signs(x):
    blocks = x.reshape(*x.shape[:-1], -1, 8)
    return (np.where(blocks > 0, 1, -1) * np.abs(blocks).mean(-1, keepdims=True)).reshape(x.shape)


CODECS = {  # Each with its NumPy form, and the share of the residual that it feeds back.
    "bf16": (jnp.bfloat16, bf16, 0),
    "8": (ampgrad.quantize(8), rounding(8), 1),
    "4": (ampgrad.quantize(4, error_feedback=False), rounding(4), 0),
    "2": (ampgrad.quantize(2), rounding(2), 1),
    "own": (SIGNS, signs, 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", CODECS)
def test_codecs_match_numpy(name, wrapper):
    codec, rounded, feedback = CODECS[name]
    grads = np.round(256 * normal(0, 4, 3, 256)) / 256  # Few bits, so that no sum rounds.
    params, residual = 0, np.zeros((4, 256), np.float32)
    for grad in grads.swapaxes(0, 1):
        wanted = grad + feedback * residual
        mean = rounded(wanted).mean(0)
        # Each replica answers for the second rounding of its quarter.
        owned = np.repeat(np.eye(4, dtype=np.float32), 64, 1)
        residual = wanted - rounded(wanted) + 4 * owned * (mean - rounded(mean))
        params -= rounded(mean)
    result = run_replicas(WRAPPERS[wrapper](codec), jnp.zeros((4, 256)), grads)
    assert_close(result.params[:, -1], np.stack([params] * 4), atol=1e-5)
    assert ("residual" in result.state.options) == bool(feedback)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("bits", [8, 2])
@pytest.mark.quick_cases("2-accumulate")
def test_with_error_feedback_awkward_leaves_arrive_in_the_end(bits, wrapper):
    outlier = normal(0, 3, 70)
    outlier[1, 5] = 1e4
    first = {
        "odd": normal(1, 3, 7, 11),
        "scalar": normal(2, 3),
        "zero": np.zeros((3, 5), np.float32),
        "empty": np.zeros((3, 0), np.float32),
        "tiny": 1e-30 * normal(3, 3, 9),
        "outlier": outlier,
        "complex": 1j * normal(4, 3, 2),
    }
    grads = jax.tree.map(lambda x: np.stack([x, *[0 * x] * 29], 1), first)
    result = run_replicas(
        WRAPPERS[wrapper](ampgrad.quantize(bits)), jax.tree.map(np.zeros_like, first), grads
    )
    for name, leaf in at(result.params, slice(None), -1).items():
        atol = {"tiny": 1e-34, "zero": 0}.get(name, 1e-4)
        assert_close(leaf, stacked(-first[name].mean(0), 3), 1e-5, atol)
    if wrapper == "local_sgd":
        assert all((x == x[0]).all() for x in jax.tree.leaves(result.state.options["anchor"]))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("codec", "limit"),
    [
        ("bf16", 0.505),
        (ampgrad.quantize(8), 0.27),
        (ampgrad.quantize(4), 0.15),
        (ampgrad.quantize(2), 0.08),
    ],
    ids=["bf16", "8", "4", "2"],
)
@pytest.mark.quick_cases("8-accumulate", "4-local_sgd")
def test_bytes_in_the_compiled_program(codec, limit, wrapper):
    params, shares = [jnp.ones((101, 99)), jnp.ones(77), jnp.ones(())], []
    for replicas in 2, 4:
        found = collectives(compile_replicated_step(WRAPPERS[wrapper](codec), params, replicas))
        assert sorted(op.opcode for op in found if op.size > 12) == ["all-gather", "all-to-all"]
        shares.append(sum(op.traffic for op in found) / (8 * optax.tree.size(params)))
    assert limit / 1.2 < max(shares) <= limit
    assert shares[1] <= 1.02 * shares[0]  # Padding, of up to a block per replica.


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica")
def test_an_overflow_passes_through_the_codec_and_leaves_the_residuals(launcher):
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=AXIS, codec=ampgrad.quantize(4))
    grads = normal(0, 4, 6, 10)
    grads[2, 2, 3] = INF
    result = run_replicas(tx, jnp.zeros((4, 10)), grads, launcher=launcher)
    # Read before its last window, which is there only so that both runs share a program.
    without = run_replicas(tx, jnp.zeros((4, 10)), grads[:, [0, 1, 4, 5, 4, 5]], launcher=launcher)
    assert result.metrics["skipped_steps"][:, -1].tolist() == [1] * 4
    assert (result.params == result.params[0]).all()
    assert_same_bits(result.params[:, -1], without.params[:, 3])


def test_a_compressed_gradient_is_typed_as_equal_on_all_replicas():
    tx, mesh = WRAPPERS["accumulate"]("bf16"), make_mesh()
    update = jax.shard_map(
        lambda grad: tx.update(grad, tx.init(jnp.zeros(1)))[0],
        mesh=mesh,
        in_specs=jax.P(AXIS),
        out_specs=jax.P(),
    )
    assert jax.jit(update)(jnp.array([1.0, 2, 3, 6])).tolist() == [-3]


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("auto")
def test_plain_jit_compresses_its_deferred_reduction(axis_type):
    mesh = make_mesh((2, 2), ("data", "model"), axis_type)
    tx = ampgrad.accumulate(SGD, 2, axis_name="data", mesh=mesh, codec=ampgrad.quantize(8))
    grads = normal(0, 2, 2, 64, 8)
    with jax.set_mesh(mesh):
        params = jax.device_put(jnp.zeros((64, 8)), jax.P("model"))
        state, calls = (
            (params, tx.init(params)),
            jax.device_put(list(grads), jax.P("data", "model")),
        )
        step = jax.jit(make_step(tx)).lower(*state, calls[0]).compile()
        params, _ = step(*step(*state, calls[0]), calls[1])
    assert_close(params, -grads.mean((0, 1)), atol=0.02)
    xfail_if_jax_gathers(axis_type)
    assert_all_gated(collectives(step))
    assert sum(op.traffic for op in collectives(step)) <= 0.3 * 8 * params.size / 2


def test_bad_codecs_are_named():
    for make, message in [
        (lambda: ampgrad.quantize(3), "bits=3"),
        (lambda: ampgrad.quantize(2, block_size=6), "multiple of 4"),
        (lambda: ampgrad.quantize(2, error_feedback=2), "error_feedback=2"),
        (lambda: ampgrad.Codec(lambda x: (x, x.max()), lambda c: c[0]), "one row for each block"),
        (lambda: ampgrad.Codec(lambda x: x[:, :2], lambda c: c), r"decode returned shape \(2, 2\)"),
        (lambda: ampgrad.accumulate(SGD, 2, codec="bf16"), "Pass axis_name too"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e4m3fn])
def test_codes_may_be_narrower_than_a_byte(dtype):
    codec = ampgrad.Codec(lambda x: x.astype(dtype), lambda x: x.astype(jnp.float32), block_size=2)
    tx, sign = (
        ampgrad.accumulate(SGD, 1, axis_name=AXIS, codec=codec),
        -1 + 2 * (dtype == jnp.uint4),
    )
    # On JAX 0.10, conftest.py chooses an older code generator, which cannot compile fp4.
    default = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    update = launch(lambda grad: tx.update(grad, tx.init(grad))[0], 2)
    updates = jax.jit(update, compiler_options=default)(sign * jnp.array([1.0, 3.0]))
    assert updates.tolist() == [-2 * sign] * 2


@pytest.mark.slow
def test_under_vmap_the_replicas_may_share_all_their_inputs():
    tx, ones = ampgrad.local_sgd(SGD, AXIS, 1, codec=ampgrad.quantize(2)), jnp.ones(3)
    update = jax.vmap(lambda: tx.update(ones, tx.init(ones), ones)[0], axis_size=2, axis_name=AXIS)
    assert_close(jax.jit(update)(), -np.ones((2, 3)))
