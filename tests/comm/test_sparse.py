"""The top-k codec, and the recipe around it."""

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
    SGD,
    assert_close,
    collectives,
    compile_replicated_step,
    normal,
    run_replicas,
)


def bf16(x):
    return np.float32(x).astype(jnp.bfloat16).astype(np.float64)


def sparse(block, kept, bits):
    """The largest values, on evenly spaced magnitudes that three passes of least squares fit."""
    chosen = np.argsort(-np.abs(block))[:kept]
    chosen, top = chosen[block[chosen] != 0], 2 ** (bits - 1) - 1
    sizes, result = np.abs(block[chosen]).astype(np.float64), np.zeros_like(block)

    def levels(spacing, lowest):
        return np.clip(np.round((sizes - lowest) / (spacing or 1)), 0, top)

    grid = np.ptp(sizes) / max(top, 1), sizes.min()
    for _ in range(3):
        grid = np.polyfit(x, sizes, 1) if np.ptp(x := levels(*grid)) else (0, sizes.mean())
    spacing, lowest = bf16(grid)
    result[chosen] = np.sign(block[chosen]) * (lowest + spacing * levels(spacing, lowest))
    return result


def through(codec, blocks):
    return np.asarray(jax.jit(lambda x: codec.decode(codec.encode(x)))(blocks))


@pytest.mark.parametrize(
    ("size", "kept", "bits"), [(4096, 128, 2), (100, 7, 1), (100, 100, 4), (37, 1, 3), (64, 33, 8)]
)
@pytest.mark.quick_cases("4096-128-2", "37-1-3")
def test_the_codes_match_numpy(size, kept, bits):
    blocks = normal(0, 4, size)
    blocks[1, : size - 1] = 0  # Fewer values than slots, in the last position.
    blocks[2] *= np.linspace(9, 0.1, size) ** 4  # Neighbours, in the first.
    codec = ampgrad.sparsify(kept / size, bits=bits, block_size=size)
    assert_close(through(codec, blocks), np.stack([sparse(x, kept, bits) for x in blocks]), 1e-5)


@pytest.mark.slow
def test_zeros_and_extremes_survive_and_an_overflow_stays_one():
    codec, block = ampgrad.sparsify(1 / 4, block_size=16), normal(0, 16)
    scales = np.float32([0, 2.0**-100, 1, 2.0**120])[:, None]
    assert_close(through(codec, scales * block), scales * sparse(block, 4, 2), 1e-5, 0)
    for value in INF, np.nan:
        block[5] = value
        assert not np.isfinite(through(codec, block[None])).all()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.quick_cases("per_replica")
def test_sparse_loco_matches_numpy(launcher):
    grads = normal(0, 4, 6, 4096)
    anchor, errors = np.zeros(4096), np.zeros((4, 4096), np.float32)
    for changes in grads.reshape(4, 3, 2, -1).sum(2).swapaxes(0, 1):
        errors = 0.9 * errors + changes
        sent = np.stack([sparse(x, 16, 2) for x in errors])
        errors, anchor = errors - sent, anchor - 0.5 * sent.mean(0)
    tx = ampgrad.sparse_loco(
        SGD, AXIS, 2, density=1 / 256, error_feedback=0.9, outer_learning_rate=0.5
    )
    result = run_replicas(tx, jnp.zeros((4, 4096)), grads, launcher=launcher)
    assert_close(result.params[:, -1], np.tile(anchor, (4, 1)), atol=1e-5)
    assert_close(result.state.options["residual"], errors, atol=1e-5)


@pytest.mark.slow
def test_gradients_can_be_sparse_too_and_all_of_them_arrive_in_the_end():
    codec = ampgrad.sparsify(1 / 4, error_feedback=True, block_size=8)
    grads = np.zeros((3, 40, 21), np.float32)
    grads[:, 0] = normal(0, 3, 21)
    tx = ampgrad.accumulate(SGD, 1, axis_name=AXIS, codec=codec)
    params = run_replicas(tx, jnp.zeros((3, 21)), grads).params
    assert np.count_nonzero(params[0, 0]) <= 3 * 3 * 2
    assert_close(params[:, -1], np.tile(-grads[:, 0].mean(0), (3, 1)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [2, 4])
@pytest.mark.quick_cases("2")
def test_positions_and_scales_count_as_bytes(replicas):
    """128 values of a block take 9 bits each and their two scales 32: 148 bytes."""
    tx = ampgrad.sparse_loco(SGD, AXIS, 2)
    found = collectives(compile_replicated_step(tx, [jnp.ones((8, 4096)), jnp.ones(9)], replicas))
    (gather,) = (op for op in found if op.size > 12)
    assert (gather.opcode, gather.traffic) == ("all-gather", replicas * 9 * 148)
    assert ampgrad.sparsify(1 / 32).bits_per_value == 8 * 148 / 4096


@pytest.mark.slow
def test_muon_as_the_inner_optimizer_matches_plain_optax():
    muon = optax.contrib.muon(0.05)
    grads = {"w": normal(0, 2, 4, 6, 5), "b": normal(1, 2, 4, 5)}
    start = {"w": normal(2, 6, 5), "b": np.zeros(5, np.float32)}
    anchor, speed, states = start, optax.tree.zeros_like(start), [muon.init(start)] * 2
    update = jax.jit(muon.update)
    for steps in (0, 1), (2, 3):
        ends = [anchor] * 2
        for replica, step in ((replica, step) for replica in (0, 1) for step in steps):
            grad = {name: x[replica, step] for name, x in grads.items()}
            updates, states[replica] = update(grad, states[replica], ends[replica])
            ends[replica] = optax.apply_updates(ends[replica], updates)
        change = jax.tree.map(lambda a, x, y: a - (x + y) / 2, anchor, *ends)
        speed = jax.tree.map(lambda v, d: 0.6 * v + d, speed, change)
        anchor = jax.tree.map(lambda a, d, v: a - 0.7 * (d + 0.6 * v), anchor, change, speed)
    tx = ampgrad.diloco(ampgrad.mixed_precision(muon), AXIS, 2, outer_momentum=0.6)
    result = run_replicas(tx, jax.tree.map(lambda x: np.stack([x, x]), start), grads)
    assert_close(jax.tree.map(lambda x: x[1, -1], result.params), anchor, atol=1e-4)


@pytest.mark.exhaustive
def test_the_recipes_numbers_can_be_injected():
    grads, params = normal(0, 2, 4, 50), jnp.zeros((2, 50))
    settings = {"error_feedback": 0.5, "outer_learning_rate": 0.5}
    injected = optax.inject_hyperparams(ampgrad.sparse_loco)(SGD, AXIS, 2, **settings)
    plain = ampgrad.sparse_loco(SGD, AXIS, 2, **settings)
    assert_close(*(run_replicas(tx, params, grads).params for tx in (injected, plain)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ampgrad.sparsify(3), "density=3 is out of range"),
        (lambda: ampgrad.sparsify(1e-5), "keeps no value"),
        (lambda: ampgrad.sparsify(0.1, bits=9), "Pass 1 to 8"),
        (lambda: jax.jit(ampgrad.sparsify)(0.1), "static_args"),
        (lambda: ampgrad.sparse_loco(SGD, AXIS, 2, codec="bf16"), "its own `codec`"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_blocks_have_a_limit():
    for make in (
        lambda size: ampgrad.quantize(4, block_size=size),
        lambda size: ampgrad.sparsify(0.5, block_size=size),
        lambda size: ampgrad.Codec(abs, abs, size),
    ):
        with pytest.raises(ValueError, match=r"block_size=1000000000 .* 1 to 1048576"):
            make(10**9)


@pytest.mark.exhaustive
def test_the_last_position_of_the_largest_block_arrives():
    codec = ampgrad.sparsify(2**-19, bits=8, block_size=2**20)
    block = np.zeros((1, 2**20), np.float32)
    block[0, [5, -1]] = 2, -2
    assert np.array_equal(jax.jit(lambda x: codec.decode(codec.encode(x)))(block), block)
