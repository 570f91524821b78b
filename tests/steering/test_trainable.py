import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    collectives,
    compile_replicated_step,
    normal,
    run,
    stepped,
)

INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5))
MASK = {"base": False, "adapter": True}
PARAMS = {
    "base": {
        "w": jnp.full(1000, 3, jnp.bfloat16).at[:2].set(jnp.array([-0.0, jnp.inf], "bfloat16"))
    },
    "adapter": jnp.ones(10, jnp.bfloat16),
}


def test_frozen_leaves_take_no_state():
    state = ampgrad.mixed_precision(INNER, every=2, trainable=MASK).init(PARAMS)
    without = ampgrad.mixed_precision(INNER, every=2).init(PARAMS["adapter"])
    sizes = [sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (state, without)]
    assert sizes[0] == sizes[1] < 220


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize("frozen", [None, {"w": jnp.full(1000, NAN)}], ids=["none", "nan"])
def test_trains_as_if_the_frozen_leaves_were_not_there(direct, frozen):
    grads, tx = normal(0, 4, 10), ampgrad.mixed_precision(INNER, every=2, trainable=MASK)
    params, state = PARAMS, tx.init(PARAMS)
    step = jax.jit(functools.partial(stepped, tx, direct=direct))
    for grad in grads:
        params, state = step(params, {"base": frozen, "adapter": grad}, state)
    alone = run(ampgrad.mixed_precision(INNER, every=2), PARAMS["adapter"], grads)
    assert_same_bits(params["adapter"], alone.params[-1])
    assert np.asarray(params["base"]["w"]).tobytes() == np.asarray(PARAMS["base"]["w"]).tobytes()
    assert_close(ampgrad.master_params(state, params)["base"]["w"][2:], 3)


@pytest.mark.slow
@pytest.mark.parametrize("axis_name", [None, AXIS])
def test_frozen_leaves_never_travel(axis_name):
    tx = ampgrad.mixed_precision(SGD, every=2, axis_name=axis_name, trainable=MASK)
    tx = tx if axis_name else ampgrad.diloco(tx, AXIS, 2, mask=lambda params: MASK | {"base": True})
    assert 10 <= sum(op.size for op in collectives(compile_replicated_step(tx, PARAMS))) < 30


def test_the_gradients_of_frozen_leaves_are_not_computed():
    params = {"base": jnp.ones((8, 8)), "adapter": jnp.ones((8, 8))}

    def matmuls(trainable):
        tx = ampgrad.mixed_precision(SGD, trainable=trainable)

        def step(params, state, x):
            loss = lambda p, x: jnp.tanh(x @ p["base"] @ p["adapter"]).sum()  # noqa: E731
            _, grads = ampgrad.value_and_grad(loss, state, microbatches=2)(params, x)
            return ampgrad.apply_gradients(tx, grads, state, params)

        lowered = jax.jit(step).lower(params, tx.init(params), jnp.ones((4, 8)))
        return lowered.as_text().count("dot_general")

    assert matmuls(MASK) * 5 == matmuls(None) * 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["update", "apply_gradients"])
@pytest.mark.quick_cases("apply_gradients")
def test_an_nnx_model_with_a_mask_by_path(method):
    def only_biases(params):
        return jax.tree.map_with_path(lambda path, _: "bias" in jax.tree_util.keystr(path), params)

    model = nnx.Linear(1, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    kernel, tx = model.kernel[...], ampgrad.mixed_precision(SGD, trainable=only_biases)
    optimizer = ampgrad.Optimizer(model, tx, wrt=nnx.Param)
    getattr(optimizer, method)(model, nnx.grad(lambda model: model(jnp.ones(1)).sum())(model))
    assert (model.kernel[...], model.bias[...]) == (kernel, -1)


def test_an_equinox_model():
    model = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
    mask = eqx.tree_at(lambda m: m.layers[1].bias, jax.tree.map(lambda _: False, model), True)
    tx = ampgrad.mixed_precision(SGD, trainable=mask)
    grads = eqx.filter_grad(lambda model: model(jnp.ones(1)).sum())(model)
    new, _ = ampgrad.apply_gradients(tx, grads, tx.init(eqx.filter(model, eqx.is_array)), model)
    expected = eqx.tree_at(lambda m: m.layers[1].bias, model, replace_fn=lambda bias: bias - 1)
    assert eqx.tree_equal(new, expected)


def test_bad_use_is_explained():
    def make(mask):
        return ampgrad.mixed_precision(SGD, trainable=mask)

    with pytest.raises(TypeError, match=r"trainable\['base'\]='no' is not a boolean"):
        make({"base": "no"})
    with pytest.raises(ValueError, match=r"no entry for params\['adapter'\]"):
        make({"base": True}).init(PARAMS)
    with pytest.raises(ValueError, match="marks no floating param"):
        make(False).init(PARAMS)


@pytest.mark.parametrize(("dtype", "every"), [("float32", 1), ("float32", 2), ("bfloat16", 1)])
@pytest.mark.parametrize("masks", [(MASK, None), (None, MASK)], ids=["wider", "narrower"])
def test_a_state_made_with_another_mask_is_explained(dtype, every, masks):
    old, new = (ampgrad.mixed_precision(INNER, every=every, trainable=mask) for mask in masks)
    params = optax.tree.cast(PARAMS, dtype)
    with pytest.raises((TypeError, ValueError), match=r"'base/w'.*call init\(\) again"):
        stepped(new, params, optax.tree.ones_like(params), old.init(params))
