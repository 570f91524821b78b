import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ampgrad
from tests.support import (
    AXIS,
    NAN,
    ON_BOTH_MESHES,
    assert_close,
    assert_same_bits,
    make_mesh,
    normal,
    stacked,
)

START = {"w": jnp.ones((4, 2), jnp.bfloat16), "b": jnp.ones(2), "frozen": jnp.bfloat16([3, 5])}
GRADS = {"w": normal(0, 4, 2) / 8, "b": normal(1, 2), "frozen": None}
FROZEN = {"frozen": np.float32([3, 5])}
MASTERS = {"w": 1 - GRADS["w"], "b": 1 - GRADS["b"]} | FROZEN
EXPECTED = {
    "params": MASTERS | {"w": np.float32(MASTERS["w"].astype(jnp.bfloat16))},
    "masters": MASTERS,
    "average": {"w": 1 - GRADS["w"] / 4, "b": 1 - GRADS["b"] / 4} | FROZEN,
}
FP32 = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), START)
EACH_KIND = pytest.mark.parametrize("only", EXPECTED)
AVERAGED = ampgrad.average_params(optax.sgd(1.0, momentum=0.9), decay=0.75)


@functools.cache
def trained(storage="float32"):
    trainable = {"w": True, "b": True, "frozen": False}
    tx = ampgrad.mixed_precision(AVERAGED, storage=storage, trainable=trainable)
    state = ampgrad.TrainState.create(apply_fn=None, params=START, tx=tx)
    return jax.jit(lambda state: state.apply_gradients(grads=GRADS))(state)


@EACH_KIND
def test_a_train_state_is_served_without_reading_the_moments(tmp_path, only):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(path := tmp_path / "run", trained())
    chunks = list(path.glob("*trace*/0*"))
    assert len(chunks) == 2
    for chunk in chunks:
        chunk.write_bytes(b"unreadable")
    served = ampgrad.restore(path, {"params": FP32, "step": 0}, only=only)
    assert_close(served, {"params": EXPECTED[only], "step": 1}, rtol=2e-7, atol=0)
    assert {x.dtype.name for x in served["params"].values()} == {"float32"}


@pytest.mark.parametrize(("storage", "error"), [("remainder", 0), ("kahan", 2**-15)])
def test_lean_masters_are_joined_with_their_params(save, storage, error):
    path, target = save((trained(storage).params, trained(storage).opt_state)), (FP32,)
    assert_close(ampgrad.restore(path, target, only="masters"), (MASTERS,), rtol=error, atol=0)


def test_stochastic_masters_are_the_params_and_an_edit_wins(save):
    for state in trained("stochastic"), trained().replace(params=START):
        served = ampgrad.restore(save(state), {"params": FP32}, only="masters")
        assert_close(served["params"], jax.tree.map(np.float32, state.params), rtol=0, atol=0)


@pytest.mark.slow
@ON_BOTH_MESHES
@pytest.mark.quick_cases("explicit")
def test_weights_take_the_dtype_and_sharding_of_the_target(save, axis_type):
    sharding = jax.NamedSharding(make_mesh(axis_type=axis_type), jax.P(AXIS))
    like = jax.ShapeDtypeStruct((4, 2), jnp.float16, sharding=sharding)
    target = {"params": {"w": like, "b": np.zeros(2, np.float16), "frozen": None}}
    path = save(trained("remainder"))
    for only in "masters", "average":
        served = ampgrad.restore(path, target, only=only)["params"]
        expected = jax.tree.map(np.float16, EXPECTED[only] | {"frozen": None})
        assert_same_bits(served, expected)
        assert served["w"].sharding == sharding


@pytest.mark.slow
@EACH_KIND
def test_replicas_give_the_mean_of_those_that_are_finite(save, only):
    def replica(shift):
        params = START | {"w": START["w"] + shift}
        full = jax.tree.map(lambda x: x + shift, MASTERS)
        params, state = ampgrad.set_master_params(trained(), params, full)
        return {"params": params, "opt_state": state, "key": jax.random.key(7)}

    run = jax.tree.map(lambda *xs: jnp.stack(xs), *map(replica, [NAN, 0, 1, 5]))
    path, target = save(run | {"step": 3}), {"params": FP32, "key": jax.random.key(0), "step": 0}
    with pytest.raises(ValueError, match=r"4 replicas.*resize=True"):
        ampgrad.restore(path, target, only=only)
    served = ampgrad.restore(path, target, only=only, resize=True)
    expected = jax.tree.map(lambda x: x + 2, MASTERS)
    if only == "params":
        expected["w"] = np.float32(run["params"]["w"][1:]).mean(0)
    assert_close(served["params"], expected)
    assert (served["key"], served["step"]) == (jax.random.key(7), 3)
    each = ampgrad.restore(path, {"params": run["params"]}, only=only)
    assert_same_bits(each["params"]["frozen"][1:], run["params"]["frozen"][1:])


def test_stacked_layers_do_not_pass_for_replicas(save):
    params = stacked(START)
    for tx in AVERAGED, optax.adam(0.1):
        path = save({"params": params, "opt_state": tx.init(params)})
        with pytest.raises(ValueError, match=r"params/b is saved with shape \(4, 2\), not \(2,\)"):
            ampgrad.restore(path, {"params": FP32}, only="params", resize=True)


@pytest.mark.parametrize("replicas", [False, True])
def test_an_nnx_model_is_served(save, replicas):
    def build(dtype):
        rngs, ones = nnx.Rngs(0), nnx.initializers.ones
        linear = nnx.Linear(4, 2, param_dtype=dtype, kernel_init=ones, bias_init=ones, rngs=rngs)
        return nnx.Sequential(linear, nnx.Dropout(0.5, rngs=rngs))

    model = build(jnp.bfloat16)
    optimizer = ampgrad.Optimizer(model, ampgrad.master_weights(AVERAGED), wrt=nnx.Param)
    grads = jax.tree.map(lambda x: GRADS["w" if x.ndim == 2 else "b"], nnx.state(model, nnx.Param))
    nnx.jit(ampgrad.Optimizer.apply_gradients)(optimizer, model, grads)
    if replicas:
        model, optimizer = ampgrad.replicate((model, optimizer), make_mesh(), AXIS)
    path = save({"model": nnx.state(model), "optimizer": nnx.state(optimizer)})

    server = nnx.eval_shape(lambda: build(jnp.float32))
    plain = nnx.to_pure_dict(nnx.state(server, nnx.Param))
    for only, target in ("masters", nnx.state(server)), ("average", plain):
        served = ampgrad.restore(path, {"model": target}, only=only, resize=replicas)
        nnx.update(server, served["model"])
        result = {"w": server.layers[0].kernel[...], "b": server.layers[0].bias[...]}
        assert_close(result | FROZEN, EXPECTED[only])


def test_each_model_of_a_run_gets_its_own_masters(save):
    state = trained()
    fresh = state.replace(params=START, opt_state=state.tx.init(START))
    path = save({"actor": state, "critic": fresh, "copy": {"params": state.params}})
    target = {name: {"params": FP32} for name in ("actor", "critic", "copy")}
    served = ampgrad.restore(path, target, only="masters")
    assert_close(served["actor"]["params"], MASTERS)
    assert_close(served["critic"]["params"], jax.tree.map(np.float32, START))
    assert_close(served["copy"]["params"], EXPECTED["params"])


def test_masters_are_found_in_a_partition(save):
    branches = {x: ampgrad.master_weights(AVERAGED, storage=x) for x in ("float32", "remainder")}
    tx = optax.partition(branches, {"w": "float32", "inner": "remainder"})
    params, full = ({"w": x["w"], "inner": {"w": -x["w"]}} for x in (START, MASTERS))
    params, state = ampgrad.set_master_params(tx.init(params), params, full)
    path = save({"params": params, "opt_state": state})
    assert_same_bits(ampgrad.restore(path, {"params": full}, only="masters"), {"params": full})


def test_an_owner_is_not_guessed(save):
    state = trained()
    run = {"teacher": START, "opt_state": state.opt_state}
    path = save(run | {"params": state.params})
    assert_close(ampgrad.restore(path, {"params": FP32}, only="masters"), {"params": MASTERS})
    with pytest.raises(ValueError, match="holds no masters for these params"):
        ampgrad.restore(path, {"teacher": FP32}, only="masters")
    with pytest.raises(ValueError, match="does not show which optimizer trained student"):
        ampgrad.restore(save(run | {"student": state.params}), {"student": FP32}, only="masters")


def test_a_plain_run_has_params_but_no_average(save):
    path = save(
        {"params": MASTERS | {"b": np.float32([1, 1e5])}, "opt": optax.adam(1).init(MASTERS)}
    )
    assert_same_bits(
        ampgrad.restore(path, {"params": FP32}, only="masters")["params"]["w"], MASTERS["w"]
    )
    with pytest.raises(ValueError, match="holds no average"):
        ampgrad.restore(path, {"params": FP32}, only="average")
    with pytest.raises(ValueError, match="params/b holds values that overflow float16"):
        ampgrad.restore(path, {"params": FP32 | {"b": jnp.zeros(2, jnp.float16)}}, only="params")


def test_every_mismatch_is_named(save):
    path = save(trained())
    for target, only, message in [
        ({"params": START}, None, "pass only='params'"),
        ({"params": FP32}, "master", "only='master' is unknown"),
        (FP32, "params", r"as the run was saved: \{'params': target\}"),
        ({"model": FP32}, "params", "under the saved keys: opt_state, params, step"),
        ({"params": {"w": FP32["w"]}}, "params", "params/b is saved, but not in the target"),
        ({"params": FP32 | {"w": FP32["b"]}}, "average", r"shape \(4, 2\), not \(2,\)"),
        ({"params": FP32 | {"b": np.int8([0, 0])}}, "params", "saved as float32, not int8"),
        ({}, "params", "holds no arrays"),
    ]:
        with pytest.raises(ValueError, match=message):
            ampgrad.restore(path, target, only=only)


@pytest.mark.parametrize("inner", [AVERAGED, optax.sgd(1.0)], ids=["momentum", "stateless"])
@pytest.mark.quick_cases("stateless")
def test_masters_are_found_in_another_item_of_the_step(tmp_path, inner):
    params, state = ampgrad.set_master_params(
        ampgrad.master_weights(inner).init(START), START, MASTERS
    )
    items = {"weights": ocp.args.StandardSave(params), "state": ocp.args.StandardSave(state)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({})))
    served = ampgrad.restore(tmp_path / "5", {"weights": FP32}, only="masters")["weights"]
    assert_close(served, MASTERS, 0, 0)
    for path in tmp_path / "5", tmp_path / "5" / "weights":
        assert_close(ampgrad.restore(path, FP32, only="masters"), MASTERS, 0, 0)


@pytest.mark.slow
def test_the_anchor_is_dilocos_model(save):
    tx = ampgrad.local_sgd(ampgrad.master_weights(optax.sgd(1.0)), AXIS, 2, outer=optax.sgd(0.5))
    step = jax.jit(jax.vmap(functools.partial(ampgrad.apply_gradients, tx), axis_name=AXIS))
    params, state = stacked(({"w": jnp.bfloat16([7, 7])}, tx.init({"w": jnp.bfloat16([0, 0])})), 2)
    target, grads = {"params": {"w": FP32["b"]}}, {"w": np.float32([[0.001] * 2, [0.003] * 2])}
    for expected in 7, 7, 6.998, 6.998:
        path = save({"params": params, "opt_state": state})
        assert_close(ampgrad.restore(path, target, only="anchor")["params"]["w"], expected)
        params, state = step(grads, state, params)
    with pytest.raises(ValueError, match="holds no anchor"):
        ampgrad.restore(save(trained()), {"params": FP32}, only="anchor")


@pytest.mark.parametrize("storage", ["float32", "remainder"])
@pytest.mark.exhaustive
def test_the_average_counts_an_edit_after_the_last_step(save, storage):
    state = trained(storage)
    masked = state.replace(params=jax.tree.map(jnp.zeros_like, state.params))
    served = ampgrad.restore(save(masked), {"params": FP32}, only="average")
    assert_close(served["params"], {"w": 0.75, "b": 0.75, "frozen": 0})


def test_a_float64_weight_does_not_overflow_in_silence(save):
    with pytest.raises(ValueError, match="overflow float32"):
        ampgrad.restore(save({"w": np.float64([1e60])}), {"w": jnp.ones(1)}, only="params")
