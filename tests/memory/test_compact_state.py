"""`compact_state` around real optimizers, and beside the other wrappers."""

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import ampgrad
from tests.support import (
    AXIS,
    NAN,
    assert_close,
    assert_same_bits,
    at,
    normal,
    run,
    run_replicas,
    stacked,
    stepped,
)

PARAMS = {"w": jnp.asarray(normal(0, 32, 128)), "b": jnp.ones(8)}
HALF = optax.tree.cast(PARAMS, jnp.bfloat16)
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))


def gradients(*lead):
    return jax.tree.map(lambda x: normal(1, *lead, *x.shape) + 0.5, PARAMS)


def distance(tree, exact, start=0):
    flat, goal, origin = (np.asarray(x["w"] if x else 0, np.float64) for x in (tree, exact, start))
    return np.linalg.norm(flat - goal) / np.linalg.norm(goal - origin)


def coded_leaves(state):
    return sum(x.dtype in (jnp.uint16, jnp.uint8, jnp.int8) for x in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("inner", "bits", "coded", "tolerance"),
    [
        (ADAMW, 16, 2, 0.002),
        (ADAMW, 8, 2, 0.04),
        (ADAMW, 4, 2, 0.5),
        (optax.adamw(0.01, mu_dtype=jnp.bfloat16), 8, 2, 0.04),
        (optax.lion(0.01), 8, 1, 0.1),
        (optax.contrib.muon(0.01), 8, 1, 0.04),
        (optax.adagrad(0.01), 8, 1, 0.04),
        (optax.rmsprop(0.01, centered=True, momentum=0.5), 8, 1, 0.04),  # Only its momentum.
        (optax.adafactor(0.01, min_dim_size_to_factor=8), 8, 0, 1e-5),
        (optax.contrib.schedule_free_adamw(0.01), 8, 1, 0.04),  # Its copy of the params stays.
        (optax.inject_hyperparams(optax.amsgrad)(0.01), 8, 3, 0.04),
    ],
)
@pytest.mark.quick_cases("inner0", "inner1", "inner2", "inner7")
def test_an_optimizer_follows_its_fp32_self(inner, bits, coded, tolerance):
    compact = run(ampgrad.compact_state(inner, bits), PARAMS, gradients(12))
    exact = run(inner, PARAMS, gradients(12))
    assert coded_leaves(compact.state) == coded
    assert distance(at(compact.params, -1), at(exact.params, -1), PARAMS) < tolerance
    assert jax.tree.structure(ampgrad.inner_state(compact.state)) == jax.tree.structure(exact.state)


@pytest.mark.parametrize(
    ("bits", "storage", "held"), [(8, "remainder8", 7.2), (4, "stochastic", 5.3)]
)
def test_adamw_holds_seven_bytes_and_five(bits, storage, held):
    shapes = (50257, 768), (768, 50257), (768, 12, 64), (1000, 1000), (3072,)
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    tx = ampgrad.mixed_precision(ampgrad.compact_state(ADAMW, bits), storage=storage)
    state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, params)))
    assert ampgrad.memory_report(tx, params).total == state
    assert 2 + 2 + state / sum(x.size for x in params) < held


@pytest.mark.slow
def test_any_nesting_skips_alike_and_repeats_its_bits_after_a_resume():
    inside = ampgrad.mixed_precision(ampgrad.compact_state(ADAMW), every=2)
    outside = ampgrad.compact_state(ampgrad.mixed_precision(ADAMW, every=2))
    grads = gradients(6)
    grads["w"][2, 0, 0] = NAN
    first = run(inside, HALF, at(grads, slice(3)))
    state = flax.serialization.from_bytes(first.state, flax.serialization.to_bytes(first.state))
    resumed = run(inside, at(first.params, -1), at(grads, slice(3, 6)), state)
    clean = run(outside, HALF, at(grads, np.array([0, 1, 4, 5])))
    assert_same_bits(*((at(x.params, -1), ampgrad.inner_state(x.state)) for x in (resumed, clean)))
    assert optax.tree.get(resumed.state, "count") == 2


@pytest.mark.slow
def test_alone_it_gives_fp16_params_fp32_moments_with_or_without_jit():
    tx, params = ampgrad.compact_state(optax.adam(0.25)), jnp.ones((32, 128), jnp.float16)
    for step in tx.update, jax.jit(tx.update):
        updates, state = step(jnp.full_like(params, 1e-5), tx.init(params), params)
        assert_close(updates, -0.25, rtol=0.01)
        assert_close(ampgrad.inner_state(state)[0].nu, 1e-13, rtol=0.07, atol=0)


def test_alone_it_takes_abstract_params_and_integer_leaves():
    tx = ampgrad.compact_state(optax.adamw(0.5, weight_decay=0.5))
    params = {"w": jnp.ones(4096), "count": jnp.int32(2**24 + 1)}
    grads = {"w": jnp.ones(4096), "count": np.zeros((), jax.dtypes.float0)}
    updates, _ = tx.update(grads, tx.init(jax.eval_shape(lambda: params)), params)
    params = optax.apply_updates(params, updates)
    assert params["count"] == 2**24 + 1
    assert_close(params["w"], 0.25, atol=1e-4)


@pytest.mark.slow
def test_a_leaf_without_a_gradient_keeps_its_codes():
    tx = ampgrad.mixed_precision(ampgrad.compact_state(ADAMW))
    step = jax.jit(lambda *args: stepped(tx, *args, direct=True))
    params, state = step(PARAMS, gradients(), tx.init(PARAMS))
    later, stepped_state = step(params, gradients() | {"w": None}, state)
    moments = (optax.tree.get(ampgrad.inner_state(x), "nu")["w"] for x in (state, stepped_state))
    assert_same_bits(*moments)
    assert_same_bits(later["w"], params["w"])


def test_a_callback_in_the_optimizer_runs_once():
    calls = []
    noted = optax.stateless(lambda x, _: jax.debug.callback(lambda: calls.append(1)) or x)
    run(ampgrad.compact_state(optax.chain(noted, ADAMW)), PARAMS, gradients(1))
    jax.effects_barrier()
    assert calls == [1]


def test_scales_keep_their_params_annotation():
    params = {
        "w": nn.Partitioned(PARAMS["w"], ("model", None)),
        "b": nn.Partitioned(PARAMS["b"], (None,)),
    }
    tx = ampgrad.compact_state(optax.trace(0.9), 4)
    _, state = jax.jit(tx.update)(params, tx.init(params))
    specs = nn.get_partition_spec(state)
    assert (
        specs.block_scales["scales.trace"]["w"]
        == specs.coded_state.trace["w"]
        == jax.P("model", None)
    )


@pytest.mark.slow
def test_sync_state_averages_values_and_leaves_replicas_equal():
    def trained(inner):
        tx = ampgrad.local_sgd(
            ampgrad.static_loss_scale(inner, 1), AXIS, 2, sync_state={"trace": 1}
        )
        grads = gradients(2, 2)
        grads["b"][0, 0] = NAN  # So the replicas' own seeds differ.
        return run_replicas(tx, stacked(PARAMS, 2), grads, launcher="vmap").state

    momentum = optax.sgd(0.1, 0.9)
    compact, exact = map(
        ampgrad.inner_state, map(trained, [ampgrad.compact_state(momentum), momentum])
    )
    assert_same_bits(at(compact, 0), at(compact, 1))
    assert distance(compact[0].trace, exact[0].trace) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("by", ["restore", "adopt"])
def test_a_state_moves_from_fp32_to_eight_bits_and_back(by, tmp_path):
    def moved(state, tx, name):
        if by == "adopt":
            return ampgrad.adopt(tx.init(HALF), state)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, state)
        return ampgrad.restore(tmp_path / name, jax.eval_shape(tx.init, HALF))

    plain = ampgrad.mixed_precision(ADAMW, every=2)
    lean = ampgrad.compact_state(
        ampgrad.mixed_precision(ADAMW, every=2, accumulator_dtype="bfloat16")
    )
    before = run(plain, HALF, gradients(3))
    small = moved(before.state, lean, "fp32")
    back = moved(small, plain, "lean")
    assert coded_leaves(small) == 2
    assert_same_bits(ampgrad.inner_state(back), ampgrad.inner_state(small))
    for field in "mu", "nu", "gradient_sum":
        assert distance(optax.tree.get(back, field), optax.tree.get(before.state, field)) < 0.02
    after = run(lean, at(before.params, -1), gradients(1), small)
    assert after.metrics["applied"][0]
    assert optax.tree.get(after.state, "count") == 2


@pytest.mark.slow
def test_replicas_merge_by_their_values(tmp_path):
    tx = ampgrad.local_sgd(ampgrad.compact_state(optax.sgd(0.1, 0.9)), AXIS, 4)
    grads = jax.tree.map(lambda x: np.stack([x, 5 * x]), gradients(1))
    state = run_replicas(tx, stacked(PARAMS, 2), grads, launcher="vmap").state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
    resized = ampgrad.restore(tmp_path / "run", stacked(tx.init(PARAMS), 1), resize=True)
    for merged in at(resized, 0), ampgrad.unreplicate(state, mean=True):
        assert distance(ampgrad.inner_state(merged)[0].trace, {"w": 3 * grads["w"][0, 0]}) < 0.03


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"bits": 2}, "bits=2"),
        ({"block_size": 0}, "block_size"),
        ({"block_size": 10**9}, "block_size"),
        ({"min_size": -1}, "min_size"),
    ],
)
def test_a_bad_setting_is_named(settings, named):
    with pytest.raises(ValueError, match=named):
        ampgrad.compact_state(ADAMW, **settings)


def test_what_cannot_be_coded_is_refused():
    compact, grads = ampgrad.compact_state(ADAMW), gradients()
    with pytest.raises(ValueError, match="only one"):
        ampgrad.compact_state(compact).init(PARAMS)
    with pytest.raises(ValueError, match="Put compact_state inside"):
        ampgrad.compact_state(optax.chain(ampgrad.accumulate(ADAMW, 2))).init(PARAMS)
    for other in ADAMW, ampgrad.compact_state(ADAMW, 4):
        with pytest.raises(ValueError, match="adopt"):
            compact.update(grads, other.init(PARAMS), PARAMS)
    tx = ampgrad.compact_state(optax.scale_by_lbfgs(2))
    with pytest.raises(ValueError, match="copy of the params"):
        jax.eval_shape(tx.update, grads, tx.init(PARAMS), PARAMS)


def test_a_centred_optimizer_of_ones_own_is_refused():
    def update(grads, state, _=None):
        mu, nu = 0.9 * state[0] + 0.1 * grads, 0.9 * state[1] + 0.1 * grads * grads
        return grads / jnp.sqrt(jnp.maximum(nu - mu**2, 0) + 1e-8), (mu, nu)

    centred = optax.GradientTransformation(lambda x: (jnp.zeros_like(x), jnp.zeros_like(x)), update)
    tx, params = ampgrad.compact_state(centred), PARAMS["w"]
    with pytest.raises(ValueError, match="difference"):
        jax.eval_shape(lambda x: tx.update(x, tx.init(x)), params)
