"""What every wrapper promises, over every kind of inner optimizer."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    launch,
    make_mesh,
    make_step,
    normal,
    recorder,
    run,
    run_replicas,
    stacked,
)

INNERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 4), weight_decay=0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.1),
    "clip_chain": optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1)),
}
# Each wrapper, with its window.
WRAPPERS = {
    "dynamic_loss_scale": (ampgrad.dynamic_loss_scale, 1),
    "static_loss_scale": (lambda tx: ampgrad.static_loss_scale(tx, 8), 1),
    "master_weights": (ampgrad.master_weights, 1),
    "accumulate": (lambda tx: ampgrad.accumulate(tx, 2), 2),
    "mixed_precision": (lambda tx: ampgrad.mixed_precision(tx, every=2, axis_name=AXIS), 2),
    "steered": (
        lambda tx: ampgrad.accumulate(
            ampgrad.average_params(ampgrad.skip_spikes(tx), 0.9),
            2,
            track=["weight", "grad_norm", "update_norm", "noise_scale"],
            trainable=True,
        ),
        2,
    ),
    "compact_state": (lambda tx: ampgrad.compact_state(ampgrad.master_weights(tx)), 1),
    "local_sgd": (lambda tx: ampgrad.local_sgd(tx, AXIS, 2), 1),
    "adaptive_local_sgd": (lambda tx: ampgrad.adaptive_local_sgd(tx, AXIS, 2), 1),
    "measured": (
        lambda tx: ampgrad.adaptive_local_sgd(
            tx, AXIS, 2, rule="measured", sync_cost=0.1, weighted=True
        ),
        1,
    ),
}
every_wrapper = pytest.mark.parametrize(("wrap", "window"), WRAPPERS.values(), ids=WRAPPERS)

PARAMS = {"matrix": normal(0, 4, 3), "bias": normal(1, 3)}
GRADS = {"matrix": normal(2, 4, 4, 3), "bias": normal(3, 4, 3)}


def full_stack(inner):
    tx = ampgrad.mixed_precision(inner, every=2)
    return ampgrad.adaptive_local_sgd(tx, AXIS, 2)


def on_twins(tx, params, grads, **extra_args):
    """Runs two equal replicas, whose mean is either of them, and returns the first."""
    extra_args = {"value": jnp.ones(len(jax.tree.leaves(grads)[0])), **extra_args}
    params, grads, extra_args = stacked((params, grads, extra_args), 2)
    return at(run_replicas(tx, params, grads, launcher="pmap", **extra_args), 0)


def window_means(grads, window):
    return jax.tree.map(lambda g: g.reshape(-1, window, *g.shape[1:]).mean(1), grads)


@pytest.mark.slow
@every_wrapper
@pytest.mark.parametrize("name", ["adafactor", "clip_chain"])  # test_optimizers.py has them all.
@pytest.mark.quick_cases("mixed_precision", "steered", "compact_state", "measured")
def test_matches_the_plain_optimizer(wrap, window, name):
    inner = INNERS[name]
    plain = run(inner, PARAMS, window_means(GRADS, window))
    wrapped = on_twins(wrap(inner), PARAMS, GRADS)
    assert_close(at(wrapped.params, slice(window - 1, None, window)), plain.params, atol=1e-5)
    assert_close(ampgrad.inner_state(wrapped.state), plain.state, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("inner", INNERS.values(), ids=INNERS)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.quick_cases("float16-clip_chain")
def test_16_bit_stack_follows_the_fp32_run(inner, dtype):
    params = optax.tree.cast(PARAMS, dtype)
    plain = run(inner, optax.tree.cast(params, jnp.float32), window_means(GRADS, 2))
    wrapped = on_twins(full_stack(inner), params, GRADS)
    masters = ampgrad.master_params(wrapped.state, at(wrapped.params, -1))
    assert_close(masters, at(plain.params, -1), atol=1e-5)
    assert_same_bits(at(wrapped.params, -1), optax.tree.cast(masters, dtype))


@every_wrapper
def test_16_bit_params_get_fp32_moments_and_updates(wrap, window):
    tx = wrap(optax.inject_hyperparams(optax.adam)(0.1))
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    state = tx.init(params)
    assert optax.tree.get(state, "nu")["bias"].dtype == jnp.float32
    assert optax.tree.get(state, "b2") == np.float32(0.999)
    update = jax.vmap(lambda *args: tx.update(*args, value=1.0), axis_name=AXIS)
    updates, _ = jax.eval_shape(update, *stacked((params, state, params)))
    assert updates["bias"].dtype == jnp.float32


@every_wrapper
@pytest.mark.quick_cases("mixed_precision", "steered", "compact_state", "measured")
def test_donated_step_compiles_once_and_keeps_its_types(wrap, window):
    tx, traces = wrap(optax.adam(0.1)), []

    def step(params, state):
        traces.append(None)
        return make_step(tx)(params, state, params, value=1.0)

    mesh = make_mesh()
    params = {"half": jnp.ones(3, jnp.bfloat16), "single": jnp.ones(3), "weak": jnp.asarray(1.0)}
    carry = ampgrad.replicate((params, tx.init(params)), mesh, AXIS)
    types = jax.tree.map(lambda x: (jax.typeof(x), x.sharding.shard_shape(x.shape)), carry)
    compiled = jax.jit(ampgrad.per_replica(step, mesh, AXIS), donate_argnums=(0, 1))
    for _ in range(3):
        carry = compiled(*carry)
    assert len(traces) == 1
    assert jax.tree.map(lambda x: (jax.typeof(x), x.sharding.shard_shape(x.shape)), carry) == types


@every_wrapper
def test_fresh_state_shares_no_buffer(wrap, window):
    keeps_params = optax.GradientTransformation(
        lambda params: (params, params), optax.identity().update
    )
    params = {"half": jnp.ones(3, jnp.float16), "single": jnp.ones(3)}
    leaves = jax.tree.leaves((params, wrap(keeps_params).init(params)))
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)


@pytest.mark.slow
@every_wrapper
@pytest.mark.quick_cases("steered", "measured")
def test_extra_arguments_reach_inner_or_are_ignored(wrap, window):
    extra = {"hint": jnp.full(4, 7.0), "unused": jnp.ones(4)}
    state = on_twins(wrap(optax.chain(recorder("hint"), SGD)), PARAMS, GRADS, **extra).state
    assert ampgrad.inner_state(state)[0] == {"runs": 4 // window, "hint": 7}


@every_wrapper
@pytest.mark.quick_cases("mixed_precision", "compact_state")
def test_works_in_chain_and_partition(wrap, window):
    labels = {"matrix": "wrapped", "bias": "plain"}
    tx = optax.chain(optax.scale(2), optax.partition({"wrapped": wrap(SGD), "plain": SGD}, labels))
    params = at(on_twins(tx, PARAMS, GRADS).params, -1)
    assert_close(params["matrix"], PARAMS["matrix"] - 2 * GRADS["matrix"].sum(0) / window, 0, 1e-5)
    assert_close(params["bias"], PARAMS["bias"] - 2 * GRADS["bias"].sum(0), 0, 1e-5)


@pytest.mark.slow
@every_wrapper
@pytest.mark.quick_cases("steered", "compact_state", "measured")
def test_each_kind_of_leaf_takes_its_step_and_keeps_its_dtype(wrap, window):
    trained = {
        "fp16": jnp.full(2, 3, jnp.float16),
        "bf16": jnp.full(2, 3, jnp.bfloat16),
        "fp32": jnp.full(2, 3.0, jnp.float32),
        "complex": jnp.full(2, 3 + 2j, jnp.complex64),
        "scalar": jnp.float32(3),
        "empty": jnp.zeros((0, 2), jnp.float16),
    }
    fixed = dict.fromkeys(["int", "float0", "no_gradient"], jnp.full(2, 2**24 + 1)) | {"none": None}
    absent = {"float0": np.zeros(2, jax.dtypes.float0), "no_gradient": None, "none": None}
    tx = wrap(optax.chain(optax.add_decayed_weights(0.25), SGD))

    def one_window(params):
        grads = {name: params[name] / 4 for name in trained} | {"int": jnp.zeros(2, int)} | absent
        grads |= {name: grads[name].astype(jnp.float32) for name in ("fp16", "empty")}
        state = tx.init(params)
        for _ in range(window):
            params, state = make_step(tx)(params, state, grads, value=1.0)
        return params

    result = at(jax.device_get(launch(one_window, 2)(stacked(trained | fixed, 2))), 0)
    assert_same_bits(result, jax.tree.map(lambda p: p / 2, trained) | fixed)


@pytest.mark.slow
@every_wrapper
@pytest.mark.quick_cases("mixed_precision", "measured")
def test_float64_keeps_its_precision(wrap, window):
    with jax.enable_x64():
        params = {"double": jnp.float64(1), "single": jnp.float32(1)}
        grads = {"double": jnp.full(4, 1e-12), "single": jnp.full(4, 0.25, jnp.float32)}
        result = at(on_twins(wrap(SGD), params, grads, weight=jnp.full(4, 0.1)).params, -1)
    assert_close(1 - result["double"], 4e-12 / window, rtol=1e-3, atol=0)
    assert_close(result["single"], 1 - 1 / window)
    assert (result["double"].dtype, result["single"].dtype) == (np.float64, np.float32)


@every_wrapper
def test_optax_tree_get_finds_the_inner_fields(wrap, window):
    fields = {"count": 1.0, "value": 2.0, "grad": 3.0, "learning_rate": 4.0, "scale": 5.0}
    inner = optax.GradientTransformation(lambda _: fields, optax.identity().update)
    state = wrap(inner).init(PARAMS)
    assert {name: optax.tree.get(state, name) for name in fields} == fields


@every_wrapper
def test_init_takes_abstract_params(wrap, window):
    tx, params = wrap(optax.adam(0.1)), optax.tree.cast(PARAMS, jnp.bfloat16)
    abstract = jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        tx.init(params), tx.init(abstract), jax.eval_shape(tx.init, abstract)
    )


@every_wrapper
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_exports_without_host_callbacks(wrap, window, platform):
    tx, mesh = wrap(INNERS["clip_chain"]), make_mesh()

    def step(params, state):
        differentiate = jax.value_and_grad
        if "loss_scale" in ampgrad.metrics(state):
            differentiate = lambda fun: ampgrad.value_and_grad(fun, state)  # noqa: E731
        loss, grads = differentiate(lambda p: (p["matrix"] @ p["bias"]).sum())(params)
        return make_step(tx)(params, state, grads, value=loss, weight=loss)

    params = optax.tree.cast(PARAMS, jnp.float16)
    args = ampgrad.replicate(jax.eval_shape(lambda: (params, tx.init(params))), mesh, AXIS)
    step = jax.jit(ampgrad.per_replica(step, mesh, AXIS))
    exported = jax.export.export(step, platforms=[platform])(*args)
    assert exported.platforms == (platform,)
    assert not exported.ordered_effects + exported.unordered_effects
    assert "stablehlo.sort" not in exported.mlir_module()  # The gate's CPU workaround.


def test_no_silent_promotion():
    tx, params = full_stack(optax.sgd(0.1)), optax.tree.cast(PARAMS, jnp.float16)

    def step(params, state):
        loss, grads = ampgrad.value_and_grad(lambda p: p["bias"].sum(), state)(params)
        return tx.update(grads, state, params, value=loss, weight=jnp.int32(3), flush=False)[0]

    args = stacked((params, tx.init(params)))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(launch(step), *args)["bias"].dtype == jnp.float32


@pytest.mark.slow
def test_resumes_from_flax_serialization_in_mid_window():
    tx = ampgrad.mixed_precision(INNERS["adamw"], every=3)
    params = {"matrix": PARAMS["matrix"].astype(jnp.bfloat16), "bias": PARAMS["bias"]}
    whole, first = run(tx, params, GRADS), run(tx, params, at(GRADS, slice(2)))
    state = flax.serialization.from_bytes(tx.init(params), flax.serialization.to_bytes(first.state))
    rest = run(tx, at(first.params, -1), at(GRADS, slice(2, 4)), state)
    assert_same_bits((at(rest.params, -1), rest.state), (at(whole.params, -1), whole.state))


def test_vmap_runs_independent_optimizers():
    tx = ampgrad.mixed_precision(SGD, every=2, initial_scale=8)
    grads = [[1.0, 3.0, 5.0], [1.0, jnp.inf, 5.0], [1.0, 3.0, 5.0]]
    flush = [[False] * 3, [False] * 3, [True, False, False]]
    result = run_replicas(tx, [0.0, 0.0, 0.0], grads, launcher="vmap", flush=flush)
    assert result.params.tolist() == [[0, -2, -2], [0, 0, 0], [-1, -1, -5]]
    assert result.metrics["loss_scale"][:, -1].tolist() == [8, 4, 8]


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("inner", ["clip_chain", "adafactor"])
@pytest.mark.quick_cases("clip_chain-AxisType.Auto")
def test_sharded_params_under_plain_jit(axis_type, inner):
    mesh = make_mesh(names=("model",), axis_type=axis_type)
    tx = ampgrad.mixed_precision(INNERS[inner], every=2)
    params = {"matrix": PARAMS["matrix"].astype(jnp.bfloat16)}
    expected = run(tx, params, {"matrix": GRADS["matrix"]})

    rows = jax.NamedSharding(mesh, jax.P("model"))
    with jax.set_mesh(mesh):
        params = jax.device_put(params, rows)
        state = tx.init(params)
        for grad in GRADS["matrix"]:
            grads = jax.device_put({"matrix": grad}, rows)
            params, state = jax.jit(make_step(tx))(params, state, grads)
    assert_close(ampgrad.inner_state(state), ampgrad.inner_state(expected.state))
    for leaf in params["matrix"], optax.tree.get(state, "masters")["matrix"]:
        assert leaf.sharding.is_equivalent_to(rows, 2)


def test_fresh_state_is_placed_as_a_step_leaves_it():
    tx = ampgrad.mixed_precision(optax.adam(0.1), every=2)
    rows = jax.NamedSharding(make_mesh(), jax.P(AXIS))
    params = jax.device_put(jnp.ones((8, 2), jnp.bfloat16), rows)
    state = tx.init(params)
    _, stepped = jax.jit(make_step(tx))(params, state, params)
    for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(stepped), strict=True):
        assert before.sharding.is_equivalent_to(after.sharding, before.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["clip_chain", "adafactor"])
def test_a_step_on_an_explicit_mesh_needs_no_mesh_context(inner):
    mesh = make_mesh(axis_type=jax.sharding.AxisType.Explicit)
    tx = ampgrad.mixed_precision(INNERS[inner], every=2)
    params = jax.device_put(PARAMS["matrix"], jax.NamedSharding(mesh, jax.P(AXIS)))
    grads = jax.device_put(GRADS["matrix"][0], jax.NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):  # On JAX 0.10, Adafactor's own init needs one.
        state = tx.init(params)
    stepped, _ = jax.jit(make_step(tx))(params, state, grads, flush=True)
    assert_close(stepped, run(INNERS[inner], PARAMS["matrix"], GRADS["matrix"]).params[0])


def test_optax_map_params_finds_the_param_shaped_state():
    tx = ampgrad.mixed_precision(optax.adam(0.1), every=2)
    state = tx.init({"half": jnp.ones(2, jnp.float16), "single": jnp.ones(2)})
    labels = optax.tree.map_params(
        tx,
        lambda leaf, label: None if leaf is None else label,
        state,
        {"half": "h", "single": "s"},
        is_leaf=lambda x: x is None,
    )
    # The sum, both moments and one master.
    assert sorted(x for x in jax.tree.leaves(labels) if isinstance(x, str)) == list("hhhhsss")
