"""A fault has the same outcome in a large leaf as in a small one, which other tests check.

From about 4,096 values the CPU compiles sums with another library, which treats NaN differently.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import AXIS, run_replicas

SGD = optax.sgd(0.125)
CLIPPED = optax.chain(ampgrad.clip_by_global_norm(1e6), optax.adam(0.125))
STACKS = {
    "result": ampgrad.mixed_precision(CLIPPED, check="result", track="update_norm"),
    "window": ampgrad.mixed_precision(CLIPPED, every=2, track=("grad_norm", "noise_scale")),
    "kahan": ampgrad.mixed_precision(SGD, storage="kahan", track="update_norm"),
    "codec": ampgrad.mixed_precision(SGD, axis_name=AXIS, codec=ampgrad.quantize(4)),
    "bare codec": ampgrad.accumulate(SGD, 1, axis_name=AXIS, codec="bf16"),
    "local": ampgrad.local_sgd(SGD, AXIS, 2, codec=ampgrad.quantize(8)),
    "diloco": ampgrad.local_sgd(SGD, AXIS, 2, outer=optax.sgd(0.5), codec="bf16"),
    "spikes": ampgrad.mixed_precision(ampgrad.skip_spikes(SGD), track="grad_norm"),
}


def outcome(tx, size, fault, dtype):
    grads = np.ones((2, 4, size), dtype)
    grads[0, 1, 0] = fault
    result = run_replicas(tx, jnp.ones((2, size), dtype), grads)

    def kinds(x):
        x = np.asarray(x, np.float32)
        return np.select([np.isnan(x), np.isinf(x), x == 0], [3, 2, 0], 1)

    counters = {name: x for name, x in result.metrics.items() if x.dtype.kind != "f"}
    numbers = {name: x for name, x in result.metrics.items() if name != "noise_scale"}
    return counters, jax.tree.map(kinds, (numbers, result.params[..., :2]))


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKS)
@pytest.mark.quick_cases("window", "result", "diloco")
def test_the_size_of_a_leaf_does_not_change_what_a_fault_does(name):
    tx, dtype = STACKS[name], jnp.bfloat16 if name == "kahan" else jnp.float32
    for fault in np.nan, np.inf:
        small, large = (outcome(tx, size, fault, dtype) for size in (64, 32768))
        np.testing.assert_equal(large, small)
