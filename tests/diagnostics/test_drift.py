import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from tests.support import AXIS, SGD, assert_close, at, launch, normal, run_replicas, stacked

PARAMS = {"w": 3 + normal(0, 4, 5, 2), "b": normal(1, 4), "index": np.arange(4)}


def drift(*leaves):
    rows = np.concatenate([leaf.reshape(4, -1) for leaf in leaves], axis=1)
    return np.sqrt(rows.var(0).sum()) / np.linalg.norm(rows.mean(0))


@pytest.mark.parametrize("launcher", [None, "per_replica_explicit", "shard_map"])
def test_it_is_the_rms_distance_over_the_norm(launcher):
    def both(params, axis_name=AXIS):
        return [ampgrad.replica_drift(params, axis_name, per_leaf=flag) for flag in (False, True)]

    found = launch(both, launcher=launcher)(PARAMS) if launcher else both(PARAMS, None)
    w, b = PARAMS["w"], PARAMS["b"]
    assert_close(found, [drift(w, b), {"w": drift(w), "b": drift(b), "index": None}], 1e-5)


@pytest.mark.slow
def test_it_grows_between_syncs():
    grads = np.broadcast_to(np.float32([1, -1])[:, None], (2, 3))
    result = run_replicas(ampgrad.local_sgd(SGD, AXIS, 3), jnp.full(2, 4.0), grads)
    assert [ampgrad.replica_drift(params) for params in result.params.T] == [0.25, 0.5, 0]
    assert ampgrad.replica_drift(stacked(jnp.zeros(3, jnp.float16))) == 0


def test_a_constant_infinite_leaf_is_no_drift():
    assert ampgrad.replica_drift([jnp.array([3.0, 5.0]), jnp.full(2, -jnp.inf)]) == 0.25


def test_params_without_a_replica_axis_are_refused():
    with pytest.raises(ValueError, match="no common leading replica axis"):
        ampgrad.replica_drift(at(PARAMS, 0))


@pytest.mark.slow
def test_equal_replicas_have_none_and_a_masks_constant_hides_none():
    assert ampgrad.replica_drift(stacked(normal(0, 1000), 3)) == 0
    assert ampgrad.replica_drift([jnp.array([3.0, 5.0]), jnp.full(2, jnp.finfo("f").min)]) == 0.25
