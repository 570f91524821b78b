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
    NAN,
    SGD,
    assert_close,
    make_mesh,
    normal,
    run_replicas,
    stepped,
)


def clipped(grads, max_norm=1.0, **settings):
    return ampgrad.clip_by_global_norm(max_norm, **settings).update(grads, optax.EmptyState())[0]


@pytest.mark.parametrize("max_norm", [0.5, 100.0, INF])
def test_it_matches_optax(max_norm):
    grads = {"w": normal(0, 4, 3), "z": normal(1, 2) * np.complex64(1 + 2j), "none": None}
    ours, theirs = ampgrad.clip_by_global_norm(max_norm), optax.clip_by_global_norm(max_norm)
    assert ours.init(grads) == theirs.init(grads)
    assert_close(clipped(grads, max_norm), theirs.update(grads, None)[0])


@pytest.mark.parametrize("size", [1e-10, 1.0, 1e18, 2e19, 1e30, 3e38])
@pytest.mark.parametrize("max_norm", [1e-6, 1.0, 1e25])
def test_it_matches_float64_at_any_size(size, max_norm):
    grads = np.float32(size * np.linspace(-1, 1, 256))
    expected = np.float64(grads) * min(1, max_norm / np.linalg.norm(np.float64(grads)))
    assert_close(jax.jit(clipped)(grads, max_norm), expected, rtol=1e-5, atol=0)


def test_fp16_gradients_keep_their_dtype_and_do_not_overflow():
    result = clipped(jnp.float16([3000, 4000]), 5.0)
    assert (result.dtype, result.tolist()) == (jnp.float16, [3, 4])


@pytest.mark.parametrize("bad", [INF, NAN])
def test_it_hides_no_overflow(bad):
    assert jnp.isnan(clipped(jnp.array([bad, 1.0]))[0])


@pytest.mark.slow
def test_its_derivative_at_zero_is_finite():
    assert jax.grad(lambda grads: clipped(grads).sum())(jnp.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("own_axis", [AXIS, None])
@pytest.mark.quick_cases("replica-per_replica", "None-vmap")
def test_the_norm_covers_all_shards(own_axis, launcher):
    inner = optax.chain(ampgrad.clip_by_global_norm(1.0, model_axis_name=own_axis), SGD)
    tx = ampgrad.mixed_precision(inner, model_axis_name=AXIS)
    result = run_replicas(tx, [0.0, 0.0], [[3.0, NAN], [4.0, 1.0]], launcher=launcher)
    assert_close(result.params, np.array([[-0.6, -0.6], [-0.8, -0.8]]))


def test_a_leaf_that_is_not_split_counts_once():
    specs = {"split": jax.P(AXIS), "whole": jax.P()}
    clip = jax.shard_map(
        lambda grads: clipped(grads, model_axis_name=AXIS),
        mesh=make_mesh((2,)),
        in_specs=(specs,),
        out_specs=specs,
    )
    result = jax.jit(clip)({"split": jnp.array([3.0, 4.0]), "whole": jnp.array(12.0)})
    assert_close(result, {"split": np.array([3, 4]) / 13, "whole": 12 / 13})


def test_shards_that_could_skip_apart_are_refused():
    inner = optax.chain(ampgrad.clip_by_global_norm(1.0, model_axis_name=AXIS), SGD)
    with pytest.raises(ValueError, match="the same model_axis_name"):
        run_replicas(ampgrad.mixed_precision(inner), [0.0, 0.0], [[3.0], [4.0]])


def test_a_huge_scalar_is_shrunk_before_it_is_squared():
    assert_close(jax.jit(clipped)((jnp.float32(1e21), jnp.ones(3)))[0], 1)


def test_float64_does_not_overflow_either():
    with jax.enable_x64():
        assert_close(clipped(jnp.array([3e200, 4e200]), 5.0), np.array([3, 4]))


@pytest.mark.exhaustive
def test_as_the_outer_optimizer_it_covers_all_shards_too():
    outer = optax.chain(ampgrad.clip_by_global_norm(1.0), SGD)
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, model_axis_name="m"), AXIS, 1, outer=outer)
    shards = jax.vmap(lambda grad: stepped(tx, 0.0, grad)[0], axis_name="m")
    assert_close(jax.vmap(shards, axis_name=AXIS)(jnp.array([[3.0, 4.0]])), -np.array([[0.6, 0.8]]))
