import math

import jax.numpy as jnp
import numpy as np
import pytest

import ampgrad
from ampgrad._parts.sync.what import divided
from tests.support import AXIS, SGD, assert_all_gated, collectives, compile_replicated_step

MODELS = {
    "stacked_layers": [(12, 16, 48), (12, 16), (50, 16)],
    "few_stacked_layers": [(3, 64, 64)],
    "one_large_leaf": [(1001,), (), (0,), (3,)],
    "many_leaves": [(16, 16), (16,)] * 20,
}


@pytest.mark.parametrize("shapes", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 16])
def test_fragments_are_balanced_and_hold_each_value_once(shapes, count):
    named = {(str(index),): shape for index, shape in enumerate(shapes)}
    times, sizes = {name: np.zeros(shape) for name, shape in named.items()}, []
    for fragment in divided(named, count):
        sizes.append(0)
        for name, (axis, start, stop) in fragment.items():
            part = ... if axis is None else (*[slice(None)] * axis, slice(start, stop))
            times[name][part] += 1
            sizes[-1] += times[name][part].size
    assert all((counts == 1).all() for counts in times.values())
    assert max(sizes) <= 1.25 * sum(map(math.prod, shapes)) / count


@pytest.mark.parametrize("model", ["stacked_layers", "few_stacked_layers"])
def test_the_largest_exchange_in_the_compiled_program(model):
    params = [jnp.ones(shape) for shape in MODELS[model]]
    whole = sum(leaf.size for leaf in params)
    found = collectives(compile_replicated_step(ampgrad.diloco(SGD, AXIS, 8, fragments=4), params))
    sizes = [op.size for op in found if op.size > 3]
    assert_all_gated(found)
    assert (len(sizes), sum(sizes)) == (4, whole + 4)
    assert max(sizes) <= 1.25 * whole / 4
