import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from ampgrad._sync.fragments import divide
from tests.support import (
    AXIS,
    SGD,
    assert_all_gated,
    assert_close,
    at,
    collectives,
    compile_replicated_step,
    normal,
    run_replicas,
)

MODELS = {
    "stacked_layers": [(12, 16, 48), (12, 16), (50, 16)],
    "few_stacked_layers": [(3, 64, 64)],
    "one_large_leaf": [(1001,), (), (0,), (3,)],
    "many_leaves": [(16, 16), (16,)] * 20,
}


@pytest.mark.parametrize("shapes", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 16])
@pytest.mark.parametrize("is_strided", [False, True])
def test_fragments_hold_each_value_once_and_contiguous_ones_are_even(shapes, count, is_strided):
    named = {(str(index),): shape for index, shape in enumerate(shapes)}
    times, sizes = {name: np.zeros(shape) for name, shape in named.items()}, []
    for fragment in divide(named, count, is_strided):
        sizes.append(0)
        for name, (axis, *rows) in fragment.items():
            part = ... if axis is None else (*[slice(None)] * axis, slice(*rows))
            times[name][part] += 1
            sizes[-1] += times[name][part].size
    assert all((counts == 1).all() for counts in times.values())
    assert is_strided or max(sizes) <= 1.25 * sum(map(math.prod, shapes)) / count


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["vmap", "per_replica_explicit"])
@pytest.mark.quick_cases("per_replica_explicit")
def test_strided_fragments_take_layers_and_rows_in_turn(launcher):
    turns = {f"block{i}": {"w": np.full(2, i % 3)} for i in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10)}
    turns["stacked"] = np.repeat(np.arange(7) % 3, 2).reshape(7, 2)
    grads = jax.tree.map(lambda x: normal(x.size, 2, 3, *x.shape), turns)
    tx = ampgrad.local_sgd(SGD, AXIS, 3, fragments=3, fragment_pattern="strided", outer=SGD)
    zeros = jax.tree.map(lambda x: 0 * x[:, 0], grads)
    result = run_replicas(tx, zeros, grads, launcher=launcher)

    def expected(turn, grad):
        params = 0
        for step in range(3):
            params = params - grad[:, step]
            params = np.where(turn == step, params.mean(0), params)
        return params

    assert_close(at(result.params, slice(None), -1), jax.tree.map(expected, turns, grads))


@pytest.mark.slow
def test_outer_momentum_moves_between_the_patterns():
    def start(pattern):
        tx = ampgrad.diloco(SGD, AXIS, 2, fragments=2, fragment_pattern=pattern)
        return tx, jax.vmap(tx.init)(jnp.zeros((2, 6)))

    (old, state), (new, fresh) = start("contiguous"), start("strided")
    grads = np.stack([normal(0, 2, 6), np.zeros((2, 6), np.float32)], 1)
    state = run_replicas(old, jnp.zeros((2, 6)), grads, state).state
    with pytest.raises(ValueError, match="fragment_pattern"):
        run_replicas(new, jnp.zeros((2, 6)), grads, state)
    even, odd = jax.tree.leaves(ampgrad.adopt(fresh, state).options["outer"])
    assert_close(np.stack([even[0], odd[0]], 1).ravel(), grads[:, 0].mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stacked_layers", "few_stacked_layers"])
@pytest.mark.quick_cases("few_stacked_layers")
def test_the_largest_exchange_in_the_compiled_program(model):
    params = [jnp.ones(shape) for shape in MODELS[model]]
    whole = sum(leaf.size for leaf in params)
    found = collectives(compile_replicated_step(ampgrad.diloco(SGD, AXIS, 8, fragments=4), params))
    sizes = [op.size for op in found if op.size > 4 * 3]
    assert_all_gated(found)
    assert (len(sizes), sum(sizes)) == (4, whole + 4)
    assert max(sizes) <= 1.25 * whole / 4
