"""The step that writes the params itself. `tests/released` compares its numbers with `update`'s."""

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
    INF,
    LAUNCHERS,
    NAN,
    ON_BOTH_MESHES,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    collectives,
    instructions,
    launch,
    make_mesh,
    make_step,
    normal,
    recorder,
    stacked,
)

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
FOREIGN = {
    "plain": ADAMW,
    "no_extra_arguments": optax.GradientTransformation(SGD.init, lambda g, s, p: SGD.update(g, s)),
    "chained": optax.chain(optax.scale(2), ampgrad.mixed_precision(ADAMW, every=2)),
}


def direct(tx):
    return lambda params, state, grads, **extra: ampgrad.apply_gradients(
        tx, grads, state, params, **extra
    )


@pytest.mark.parametrize("tx", FOREIGN.values(), ids=FOREIGN)
@pytest.mark.quick_cases("plain", "no_extra_arguments")
def test_any_transformation_is_updated_and_then_applied(tx):
    params = {"half": normal(0, 5).astype(jnp.bfloat16), "single": normal(1, 3)}
    ours = theirs = params, tx.init(params)
    for _ in range(3):
        ours, theirs = direct(tx)(*ours, params, unused=1), make_step(tx)(*theirs, params)
    assert_same_bits(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("grad_dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("make", [direct, make_step])
def test_both_ways_follow_plain_adamw_past_an_overflow(make, grad_dtype, every, platform):
    tx = ampgrad.mixed_precision(ADAMW, every=every)
    params = {"half": normal(0, 50).astype(jnp.bfloat16), "single": normal(1, 3)}
    grads = {"half": normal(2, 3, every, 50).astype(grad_dtype), "single": normal(3, 3, every, 3)}
    grads["half"][1, 0, 7] = INF
    step, carry = jax.jit(make(tx)), (params, tx.init(params))
    for window, call in np.ndindex(3, every):
        carry = step(*carry, at(grads, window, call), weight=call + 1.0)

    plain = optax.tree.cast(params, jnp.float32)
    plain = plain, ADAMW.init(plain)
    for window in 0, 2:
        wide = at(optax.tree.cast(grads, jnp.float32), window)
        plain = make_step(ADAMW)(
            *plain, jax.tree.map(lambda g: np.average(g, 0, np.float32(range(1, every + 1))), wide)
        )
    assert_close((ampgrad.master_params(*carry[::-1]), ampgrad.inner_state(carry[1])), plain)


@pytest.mark.parametrize("storage", ["float32", "remainder"])
def test_a_param_that_collapses_is_exactly_its_rounded_master(storage):
    tx, params = ampgrad.master_weights(SGD, storage=storage), normal(0, 5000).astype(jnp.bfloat16)
    wide = params.astype(np.float32)
    # The step is smaller than the rest of the master, so no update could land on the result.
    small = np.float32(2.0**-30) * normal(1, 5000)
    carry = jax.jit(direct(tx))(params, tx.init(params), wide)
    new, state = jax.jit(direct(tx))(*carry, small)
    assert_same_bits((new, ampgrad.master_params(state, new)), ((-small).astype(new.dtype), -small))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.quick_cases("cpu-float32-shard_map", "accelerator-bfloat16-per_replica_explicit")
def test_replicas_are_exactly_equal_after_a_sync(launcher, dtype, platform):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2), AXIS, 1)
    params, grads = normal(0, 4, 5000).astype(dtype), normal(1, 4, 5000)
    step = launch(lambda *args: direct(tx)(*args, flush=True), launcher=launcher)
    new, state = jax.device_get(step(params, jax.vmap(tx.init)(params), grads))
    masters = np.asarray(ampgrad.master_params(state, new))
    assert_close(masters[0], (params.astype(np.float32) - grads).mean(0))
    assert_same_bits((masters, new), (stacked(masters[0]), stacked(masters[0].astype(dtype))))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("settings", [{}, {"outer": SGD}], ids=["plain", "anchored"])
def test_a_lost_replica_gets_the_mean(dtype, settings):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD), AXIS, 1, **settings)
    params = jnp.array([[1, 1, 1], [1, 1, 1], [NAN, NAN, 1]], dtype)
    args = params, jax.vmap(tx.init)(params), jnp.array([[1.0] * 3, [3.0] * 3, [0.0] * 3])
    new, state = launch(direct(tx), 3)(*args)
    np.testing.assert_array_equal(new, -np.ones((3, 3)))
    assert ampgrad.metrics(state)["live_replicas"].tolist() == [2] * 3


@pytest.mark.parametrize("storage", ["float32", "remainder", "kahan", "stochastic"])
def test_every_storage_keeps_the_bits_of_update_past_a_skip(storage, platform):
    tx, params = ampgrad.mixed_precision(SGD, storage=storage), 8 + normal(0, 500)
    ours = theirs = params.astype(jnp.bfloat16), tx.init(params.astype(jnp.bfloat16))
    steps = jax.jit(direct(tx)), jax.jit(make_step(tx))
    for grads in normal(1, 3, 500) / 64 * np.float32([[1], [INF], [1]]):
        ours, theirs = steps[0](*ours, grads), steps[1](*theirs, grads)
    assert_same_bits(ours, theirs)


def test_rounding_saturates_but_an_infinite_mask_stays():
    tx, params = ampgrad.mixed_precision(SGD), jnp.float16([65504, -INF])
    new, _ = direct(tx)(params, tx.init(params), jnp.array([-1000.0, 0]))
    assert new.tolist() == [65504, -INF]


@pytest.mark.parametrize("tx", [ampgrad.mixed_precision(SGD, every=2), SGD], ids=["ours", "plain"])
def test_an_equinox_model_goes_in_whole(tx):
    model = eqx.nn.MLP(3, 1, 4, 1, dtype=jnp.float16, key=jax.random.key(0))
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda model: model(jnp.ones(3)).sum())(model)
        grads = optax.tree.cast(grads, jnp.float32)
        return ampgrad.apply_gradients(tx, grads, state, model, flush=True)[0]

    new, old_bias = step(model, state), model.layers[1].bias
    assert new.activation is model.activation
    assert_same_bits(new.layers[1].bias, old_bias - 1)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [ampgrad.mixed_precision, lambda tx: tx], ids=["ours", "plain"])
def test_the_optimizer_sees_no_function_or_setting_of_an_equinox_model(wrap):
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.nn.Dropout()
    params, lamb = eqx.filter(model, eqx.is_inexact_array), optax.lamb(0.1)
    new, _ = direct(wrap(lamb))(model, wrap(lamb).init(params), params)
    assert_close(
        eqx.filter(new, eqx.is_array), make_step(lamb)(params, lamb.init(params), params)[0]
    )
    assert new[1].p == 0.5


@pytest.mark.parametrize("make", [direct, make_step])
def test_one_none_freezes_a_subtree(make):
    tx, ones = ampgrad.mixed_precision(optax.adam(0.25), every=2), jnp.ones(2)
    params, grads = {"a": ones, "b": {"v": ones, "w": ones}}, {"a": ones, "b": None}
    new, _ = make(tx)(params, tx.init(grads), grads, flush=True)
    assert_close(new, params | {"a": 0.75}, atol=1e-5)


@pytest.mark.parametrize("make", [direct, make_step])
def test_an_update_of_none_moves_nothing(make):
    tx = ampgrad.mixed_precision(optax.stateless(lambda grads, _: grads | {"b": None}))
    params = {"a": 1.0, "b": 1.0}
    assert make(tx)(params, tx.init(params), params)[0] == {"a": 2, "b": 1}


def test_leaves_without_a_gradient_come_back_untouched():
    tx = ampgrad.mixed_precision(optax.adamw(0.5, weight_decay=1.0))
    others = {"frozen": jnp.ones(2), "index": jnp.arange(2), "key": jax.random.key(0)}
    params = others | {"w": jnp.ones(2)}
    state = tx.init(params | {"key": None})
    new, _ = direct(tx)(params, state, dict.fromkeys(others) | {"w": jnp.ones(2)})
    assert all(new[name] is leaf for name, leaf in others.items())
    assert_close(new["w"], 0, atol=1e-5)


@pytest.mark.slow
def test_the_nnx_optimizer_steps_like_flaxs_own_and_has_its_state():
    tx = ampgrad.mixed_precision(optax.chain(recorder("value"), ADAMW), every=2, initial_scale=4)

    def trained(optimizer_type, method):
        model = nnx.Linear(3, 1, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
        objects = model, optimizer_type(model, tx, wrt=nnx.Param)
        objects = ampgrad.replicate(objects, make_mesh(), AXIS)

        def step(model, optimizer, x):
            loss, grads = ampgrad.value_and_grad(
                lambda model, x: model(x).mean(), optimizer, using=nnx.value_and_grad
            )(model, x)
            getattr(optimizer, method)(model, grads, value=loss)

        step = nnx.jit(ampgrad.per_replica(step, make_mesh(), AXIS))
        for x in normal(0, 3, 4, 2, 3):
            step(*objects, x)
        return nnx.to_pure_dict(nnx.state(objects))

    assert_close(trained(ampgrad.Optimizer, "apply_gradients"), trained(nnx.Optimizer, "update"))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_in_mid_window_only_the_sums_are_touched(dtype):
    tx = ampgrad.mixed_precision(ADAMW, every=8, loss_scale=1)
    params = [jnp.ones((128, 128), dtype)] * 3
    step = jax.jit(direct(tx), donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    found = [op for op in instructions(step.compile()) if op.opcode in ("fusion", "copy")]
    outside = [(op.opcode, *op.results) for op in found if op.size == 128**2 and not op.gated]
    assert outside == [("fusion", ("f32", 128**2))] * 3


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("accelerator-explicit")
def test_sharded_params_keep_their_sharding_and_are_not_gathered(axis_type, platform):
    tx = ampgrad.mixed_precision(ADAMW, every=2)
    params, grads = {"w": normal(0, 8, 4).astype(jnp.bfloat16)}, {"w": normal(1, 8, 4)}
    expected, _ = direct(tx)(params, tx.init(params), grads, flush=True)
    with jax.set_mesh(make_mesh(axis_type=axis_type)):
        params, grads = jax.device_put((params, grads), jax.P(AXIS))
        carry = params, tx.init(params)
        step = jax.jit(direct(tx)).lower(*carry, grads).compile()
        new, _ = step(*step(*carry, grads), grads)  # It refuses a sharding that has changed.
    assert_same_bits(jax.device_get(new), jax.device_get(expected))
    assert {(op.opcode, op.size <= 2) for op in collectives(step)} == {("all-reduce", True)}


def test_mistakes_are_named():
    tx = ampgrad.mixed_precision(SGD)
    with pytest.raises(TypeError, match=r"tx=.*Call it first"):
        ampgrad.apply_gradients(optax.sgd, 1.0, (), 1.0)
    with pytest.raises(TypeError, match="the gradients, the state and the params in this order"):
        ampgrad.apply_gradients(tx, {"w": 1.0}, {"w": 1.0}, tx.init({"w": 1.0}))
    with pytest.raises(ValueError, match="params is None"):
        ampgrad.apply_gradients(tx, 1.0, tx.init(1.0), None)
