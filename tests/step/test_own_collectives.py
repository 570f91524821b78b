"""Replicas that the user's optimizer joins by a collective step and skip together."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ampgrad
from tests.support import AXIS, IN_BOTH_WAYS, NAN, assert_close, normal, run_replicas

GRADS = normal(0, 4, 6, 3)
MEAN = optax.stateless_with_tree_map(lambda x, _: 0 * x + lax.pmean(x, AXIS))
# Its counter decides whether it communicates, so that must stay equal on all replicas.
NOW_AND_THEN = optax.conditionally_transform(MEAN, lambda step: step % 2 == 0)
SGD = optax.sgd(1.0, 0.5)
WRAPPERS = {
    "scale": lambda inner: ampgrad.static_loss_scale(inner, 1),
    "result": lambda inner: ampgrad.static_loss_scale(inner, 1, check="result"),
    "spikes": ampgrad.skip_spikes,
    "local": lambda inner: ampgrad.local_sgd(inner, AXIS, 9),
    "heal": lambda inner: ampgrad.local_sgd(inner, AXIS, 9, heal=True),
    "cleaned": lambda inner: ampgrad.local_sgd(optax.chain(inner, optax.zero_nans()), AXIS, 9),
}


def trained(tx, grads, launcher="per_replica", direct=True, **extra_args):
    result = run_replicas(tx, jnp.zeros((4, 3)), grads, None, launcher, direct, **extra_args)
    return result.params[:, -1]


def by_hand(grads):
    """Momentum SGD, on the replicas' mean in every other step."""
    params = trace = 0
    for step, own in enumerate(grads.swapaxes(0, 1)):
        trace = 0.5 * trace + (own if step % 2 else own.mean(0))
        params = params - trace
    return params


@pytest.mark.parametrize("launcher", ["per_replica", "pmap", "vmap"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_one_replicas_bad_batch_is_skipped_by_all(name, launcher):
    grads = GRADS.copy()
    grads[1, 2, 0] = NAN
    tx = WRAPPERS[name](optax.chain(NOW_AND_THEN, SGD))
    assert_close(trained(tx, grads, launcher), by_hand(np.delete(GRADS, 2, axis=1)))


@IN_BOTH_WAYS
@pytest.mark.parametrize("name", ["scale", "local"])
def test_a_replica_with_no_weight_adds_zeros_unless_none_has_any(name, direct):
    weight, given, seen = np.ones((4, 6), np.float32), GRADS.copy(), GRADS.copy()
    weight[1, 2] = weight[:, 4] = seen[1, 2] = 0
    given[1, 2] = NAN
    tx = WRAPPERS[name](optax.chain(NOW_AND_THEN, SGD))
    result = trained(tx, given, direct=direct, weight=weight)
    assert_close(result, by_hand(np.delete(seen, 4, axis=1)))
