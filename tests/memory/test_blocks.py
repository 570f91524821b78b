"""What `compact_state` makes of values, seen through an optimizer that only remembers them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import INF, NAN, assert_same_bits, normal

ALL_BITS = pytest.mark.parametrize("bits", [16, 8, 4])
MANTISSA = {16: 9, 8: 4, 4: 1}
REMEMBER = optax.trace(0.0)


def remembered(x, bits, inner=REMEMBER, **settings):
    tx, x = ampgrad.compact_state(inner, bits, min_size=0, **settings), jnp.asarray(x)
    step = jax.jit(lambda x: jax.tree.leaves(ampgrad.inner_state(tx.update(x, tx.init(x))[1]))[-1])
    return np.asarray(step(x), np.float64)


def neighbours(x, bits):
    """The floats with that many mantissa bits on either side."""
    spacing = 2.0 ** (np.floor(np.log2(np.abs(x))) - MANTISSA[bits])
    return np.floor(x / spacing) * spacing, np.ceil(x / spacing) * spacing


@ALL_BITS
def test_tiny_and_huge_blocks_round_to_a_neighbour(bits):
    sizes = np.float32([2e-38, 1e-30, 1e-8, 1, 1e20, 2e37])[:, None]
    signs = np.stack([np.ones((6, 1024)), np.sign(normal(0, 6, 1024))])
    x = (signs * sizes * np.random.default_rng(0).uniform(1, 6, signs.shape)).astype(np.float32)
    kept, (below, above) = remembered(x, bits), neighbours(x.astype(np.float64), bits)
    assert ((kept == below) | (kept == above)).all()


@pytest.mark.parametrize(
    "shape", [(4099,), (100, 100), (64, 33), (33, 35), (8, 4, 2, 130), (72, 1), (3, 1048)]
)
def test_any_shape_holds_what_four_bits_can(shape):
    x = np.random.default_rng(0).choice(np.float32([0, 1, -2, 1.5, 8]), shape)
    np.testing.assert_array_equal(remembered(x, 4), x)


@ALL_BITS
def test_rounding_is_unbiased_even_below_the_lowest_level(bits):
    row = np.tile(np.float32([-1.9, 1.03, 0.31, {16: 2e-10, 8: 2e-3, 4: 5e-2}[bits]]), 256)
    means = remembered(np.tile(row, (256, 1)), bits).reshape(-1, 4).mean(0)
    np.testing.assert_allclose(means[:3], row[:3], rtol=0.005)
    np.testing.assert_allclose(means[3], row[3], rtol=0.05)


@ALL_BITS
def test_a_small_second_moment_never_becomes_zero(bits):
    x = np.tile(np.float32([1e5, 1e-15, 0, -0.0]), 256)
    kept = remembered(x, bits, optax.scale_by_rms(0.0)).reshape(-1, 4)
    assert (kept[:, 1] >= 1e-30).all()
    assert (kept[:, 2:] == 0).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_fault_spoils_no_other_block_and_an_inf_no_other_value(bits):
    x = np.ones((4, 1024), np.float32)
    x[0, 5], x[1, 130], x[2, 0] = NAN, -INF, np.finfo(np.float32).max
    kept = remembered(x, bits)
    spoiled = np.zeros(x.shape, bool)
    spoiled[0, :128] = spoiled[1, 130] = True
    np.testing.assert_array_equal(np.isfinite(kept), ~spoiled)
    assert kept[2, 0] >= 2.0**127


@pytest.mark.slow
@ALL_BITS
@pytest.mark.quick_cases("8")
def test_a_slow_decay_does_not_stall_beside_a_value_that_holds(bits):
    tx = ampgrad.compact_state(optax.scale_by_rms(0.999, initial_scale=1.0), bits)
    grads = jnp.zeros((32, 128)).at[:, 0].set(1)
    state = jax.lax.fori_loop(0, 1000, lambda _, x: tx.update(grads, x)[1], tx.init(grads))
    moments = np.asarray(ampgrad.inner_state(state).nu)
    assert moments[:, 1:].mean() == pytest.approx(0.999**1000, rel=0.03)
    assert moments[:, 0].mean() == pytest.approx(1, rel=0.03)


@ALL_BITS
@pytest.mark.quick_cases("8")
def test_an_accelerator_finds_the_same_scales(bits, monkeypatch):
    x = normal(0, 8, 1024) * 10 ** (normal(1, 8, 1024) * np.arange(8)[:, None]).astype(np.float32)
    x[1:3], x[0, :3] = np.abs(x[1:3]), (0, -0.0, INF)
    on_cpu = remembered(x, bits)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    assert_same_bits(remembered(x.reshape(1, 8, 1024), bits)[0], on_cpu)  # A new shape is traced.


@pytest.mark.exhaustive
def test_adopt_changes_no_value_of_the_same_format():
    tx, x = ampgrad.mixed_precision(ampgrad.compact_state(REMEMBER)), normal(0, 256, 1024) ** 3
    _, state = jax.jit(tx.update)(x, tx.init(x), x)
    assert_same_bits(*map(ampgrad.inner_state, (ampgrad.adopt(tx.init(x), state), state)))


def test_x64_changes_no_code():
    x = normal(0, 8, 1024)
    with jax.enable_x64():
        wide = remembered(x, 4)
    assert_same_bits(wide, remembered(x, 4))


@pytest.mark.slow
def test_the_seed_decides_the_bits():
    x = normal(0, 8, 1024)
    assert_same_bits(remembered(x, 8, seed=1), remembered(x, 8, seed=1))
    assert 0.2 < (remembered(x, 8, seed=1) != remembered(x, 8, seed=2)).mean() < 0.5


def test_eight_bits_reach_values_far_below_the_largest():
    x = np.random.default_rng(0).uniform(1, 2, (3, 1024)).astype(np.float32)
    x[0, ::2] *= 1e8
    x[1:, 5] = 1e15, INF
    errors = np.abs(remembered(x, 8)[:, 6:] / x[:, 6:] - 1).max(1)
    assert (errors < [1 / 8, 1 / 4, 1]).all()


@pytest.mark.exhaustive
def test_a_second_moment_that_decays_for_good_costs_its_block_one_bit_at_most():
    tx = ampgrad.compact_state(optax.scale_by_rms(0.95, initial_scale=1.0))
    grads = jnp.asarray(normal(0, 50, 4, 1024)).at[..., ::2].set(0)
    state = jax.lax.fori_loop(
        0, 3000, lambda step, x: tx.update(grads[step % 50], x)[1], tx.init(grads[0])
    )
    mantissas, _ = np.frexp(ampgrad.inner_state(state).nu[:, 1::2])
    assert (16 * mantissas % 2 != 0).reshape(-1, 64).any(1).all()


def bytes_per_param(bits, shape, sharding=None):
    tx = ampgrad.compact_state(optax.trace(0.9), bits)
    report = ampgrad.memory_report(tx, jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding))
    return 4 * report.total / report.params


@pytest.mark.parametrize("bits", [8, 4])
def test_odd_shapes_take_no_more_bits(bits):
    shapes = (1048, 1048), (1031, 1031), (2062, 2062), (1_000_003,), (3, 257, 509), (768, 50257)
    for shape in shapes:
        assert 8 * bytes_per_param(bits, shape) < bits + 0.3, shape


@pytest.mark.parametrize("bits", [8, 4])
def test_many_hidden_shards_take_no_more_bits(bits):
    mesh = jax.sharding.AbstractMesh((256,), ("x",), (jax.sharding.AxisType.Auto,))
    for spec in jax.P("x"), jax.P(None, "x"):
        for shape in (4096, 4096), (2048, 8192), (128256, 16384):
            sharding = jax.NamedSharding(mesh, spec)
            assert 8 * bytes_per_param(bits, shape, sharding) < bits + 0.3, (shape, spec)
