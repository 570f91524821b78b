import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType
from orbax.checkpoint import v1 as ocp_v1

import ampgrad
from tests.support import (
    AXIS,
    INF,
    assert_close,
    assert_same_bits,
    at,
    make_mesh,
    make_step,
    normal,
    run,
    run_replicas,
    stacked,
)

ADAM = optax.adam(0.1)
PARAMS = {"w": jnp.ones((4, 2), jnp.bfloat16), "b": jnp.ones(())}


@pytest.mark.slow
def test_resuming_between_syncs_and_in_mid_window_is_bit_exact(save):
    inner = ampgrad.mixed_precision(ADAM, every=2)
    tx = ampgrad.adaptive_local_sgd(inner, AXIS, 3, warmup_steps=2)
    grads = {"w": normal(0, 4, 16, 4, 2), "b": normal(1, 4, 16)}
    grads["b"][1, 4] = INF
    values = np.linspace(4, 1, 64).reshape(16, 4).T

    def part(calls, params, state=None):
        inputs = at((grads, values), slice(None), calls)
        result = run_replicas(tx, params, inputs[0], state, value=inputs[1])
        return at(result.params, slice(None), -1), result.state

    target = ampgrad.replicate(jax.eval_shape(lambda: (PARAMS, tx.init(PARAMS))), make_mesh(), AXIS)
    restored = ampgrad.restore(save(part(slice(7), stacked(PARAMS))), target)
    assert_same_bits(part(slice(7, 16), *restored), part(slice(16), stacked(PARAMS)))


@pytest.mark.parametrize("replicas", [4, 2])
@pytest.mark.parametrize("flag", [False, True])
def test_a_python_boolean_in_a_replicated_state_reaches_every_replica(save, replicas, flag):
    path = save({"w": jnp.ones(4), "is_first": flag})
    target = {"w": 0.0, "is_first": jnp.array(not flag)}
    target = ampgrad.replicate(target, make_mesh((replicas,)), AXIS)
    restored = ampgrad.restore(path, target, resize=True)["is_first"]
    assert restored.tolist() == [flag] * replicas
    assert restored.sharding == target["is_first"].sharding


@pytest.mark.slow
def test_a_sharded_run_resumes_from_eval_shape_in_mid_window(save):
    mesh = make_mesh((2, 2), ("data", "model"), AxisType.Explicit)
    tx = ampgrad.mixed_precision(ADAM, every=2, axis_name="data", mesh=mesh)
    step, grads = jax.jit(make_step(tx)), normal(0, 2, 2, 4, 2)
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS["w"], jax.P("model"))
        state = step(params, tx.init(params), grads[0])
        path, target = save(state), jax.eval_shape(lambda: (params, tx.init(params)))
        restored = ampgrad.restore(path, target)
        assert_same_bits(step(*restored, grads[1]), step(*state, grads[1]))
    assert restored[0].sharding.is_equivalent_to(params.sharding, 2)
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        ampgrad.restore(path, target)


@pytest.mark.slow
def test_nnx_state_keys_and_numbers_come_back_from_a_managers_step(tmp_path, monkeypatch):
    def tree(seed):
        model = nnx.Linear(2, 2, param_dtype=jnp.float16, rngs=nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, ampgrad.mixed_precision(ADAM), wrt=nnx.Param)
        return {"nnx": nnx.state((model, optimizer)), "key": jax.random.key(seed), "step": seed}

    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=ocp.args.StandardSave(tree(5)))
    monkeypatch.chdir(tmp_path)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, ampgrad.restore("5", tree(0)), tree(5)))
    with pytest.raises(FileNotFoundError, match="one step"):
        ampgrad.restore(tmp_path, tree(0))


def state(tx=None, **changes):
    params = {name: leaf for name, leaf in (PARAMS | changes).items() if leaf is not None}
    return {"params": params, "opt": (tx or ampgrad.mixed_precision(ADAM, every=2)).init(params)}


@pytest.mark.parametrize("resize", [False, True])
def test_every_mismatch_is_named(save, resize):
    path = save(state())
    for target, message in [
        (state(w=jnp.ones((2, 2), jnp.bfloat16)), r"/w is saved with shape \(4, 2\), not \(2, 2\)"),
        (state(w=jnp.ones((4, 2), jnp.float16)), "params/w is saved as bfloat16, not float16"),
        (state(b=None), "/b is saved, but not in the target"),
        (state(c=jnp.ones(1)), "/c is in the target, but not saved"),
        (state(ampgrad.mixed_precision(optax.sgd(1), every=2)), "count is saved, but not in"),
        (state(ampgrad.accumulate(ADAM, 1)), r"had accumulate \(with window\),.*has accumulate\."),
        (state(ampgrad.mixed_precision(ADAM, storage="kahan")), "not bfloat16.*ampgrad.adopt"),
        (state(ADAM), "the target's has no wrapper"),
        (state(ampgrad.local_sgd(ADAM, AXIS, 2)), "the target's has local_sgd"),
    ]:
        with pytest.raises(ValueError, match=message):
            ampgrad.restore(path, target, resize=resize)


def test_another_replica_count_needs_consent(save):
    with pytest.raises(ValueError, match=r"has 4 replicas, and the target has 2.*resize=True"):
        ampgrad.restore(save(stacked(state())), stacked(state(), 2))


def test_a_plain_checkpoint_points_to_adopt(save):
    with pytest.raises(ValueError, match=r"plain optimizer.*ampgrad\.adopt"):
        ampgrad.restore(save(state(ADAM)), state())


def test_a_run_that_gains_a_window_keeps_its_master_and_scale(save):
    old, new = (
        ampgrad.mixed_precision(optax.sgd(0.001), every=every, track_overflows=every > 1)
        for every in (1, 4)
    )
    param = jnp.ones((), jnp.bfloat16)
    path = save(run(old, param, [1.0, INF]).state)
    for target in new.init(param), jax.eval_shape(new.init, param):
        restored = ampgrad.restore(path, target)
        assert ampgrad.metrics(restored)["loss_scale"] == 16384
        result = run(new, param, [1.0, 2.0, 3.0, 6.0], restored)
        assert_close(ampgrad.master_params(result.state, result.params[-1]), 0.999 - 0.003)


@pytest.mark.slow
def test_state_is_left_behind_only_if_it_holds_nothing(save):
    def fresh(every=1, **settings):
        inner = ampgrad.accumulate(ADAM, every)
        return ampgrad.local_sgd(inner, AXIS, 4, **settings).init(PARAMS)

    def ones(state):
        return jax.tree.map(jnp.ones_like, state)

    closed = ones(fresh(2))._replace(micro_step=jnp.int32(0))
    assert_same_bits(ampgrad.restore(save(closed), fresh()), closed._replace(options={}))
    assert_same_bits(
        ampgrad.restore(save(fresh(fragments=2)), fresh(fragments=3)), fresh(fragments=3)
    )
    for old, new, message in [
        (fresh(2), fresh(), "an open window.*discard='window'"),
        (fresh(fragments=2), fresh(fragments=3), "only some fragments were sent"),
        (fresh(codec=ampgrad.quantize(4)), fresh(codec="bf16"), "residuals"),
        (fresh(), fresh(codec="bf16"), "anchor/b is in the target, but not saved"),
    ]:
        with pytest.raises(ValueError, match=f"does not fit the target.*{message}"):
            ampgrad.restore(save(ones(old)), new)


def test_weights_guards_and_eager_updates_may_begin_at_any_checkpoint(save):
    def fresh(**settings):
        return ampgrad.diloco(ADAM, AXIS, 4, **settings).init(PARAMS)

    new = fresh(weighted=True, reject_outliers=3, heal=True, eager=True)
    assert_close(ampgrad.restore(save(fresh()), new), new)
    assert_same_bits(ampgrad.restore(save(new), fresh()), fresh())
    with pytest.raises(ValueError, match="other replicas' last changes"):
        ampgrad.restore(save(jax.tree.map(jnp.ones_like, new)), fresh())


def test_a_window_and_the_replica_count_may_change_at_once(save):
    old, new = (state(ampgrad.accumulate(ADAM, every)) for every in (1, 2))
    restored = ampgrad.restore(save(stacked(old)), stacked(new, 2), resize=True)
    assert_same_bits(restored, stacked(new, 2))


def by_manager(**items):
    def save(path, tree):
        with ocp.CheckpointManager(path) as manager:
            manager.save(5, args=ocp.args.Composite(state=ocp.args.StandardSave(tree), **items))
        return path / "5"

    return save


def by_v1(path, tree):
    ocp_v1.save_checkpointables(path, {"model": tree})
    return path


def by_v1_steps(path, tree):
    with ocp_v1.training.Checkpointer(path) as checkpointer:
        checkpointer.save_checkpointables(5, {"state": tree})
    return path / "5"


@pytest.mark.parametrize(
    "saved",
    [by_manager(), by_manager(config=ocp.args.JsonSave({"rate": 1})), by_v1, by_v1_steps],
    ids=["named_item", "beside_json", "v1", "v1_steps"],
)
def test_the_one_tree_of_a_step_is_found(tmp_path, saved):
    def tree(x):
        return {"jax": jnp.full(2, x), "numpy": np.full(2, x), "float": x}

    assert_close(ampgrad.restore(saved(tmp_path / "run", tree(3.0)), tree(0.0)), tree(3.0))


def test_several_trees_are_listed_and_none_is_guessed(tmp_path, save):
    step = by_manager(params=ocp.args.StandardSave(PARAMS))(tmp_path / "run", PARAMS)
    with pytest.raises(ValueError, match="several items: params, state"):
        ampgrad.restore(step, PARAMS)
    assert_same_bits(ampgrad.restore(step / "params", PARAMS), PARAMS)
    for folder in save(PARAMS).parent, step.rename(step.with_name("5.orbax-checkpoint-tmp")):
        with pytest.raises(FileNotFoundError):
            ampgrad.restore(folder, PARAMS)


@pytest.mark.exhaustive
def test_several_items_are_one_dict_of_which_some_may_be_left_out(tmp_path):
    run = jax.tree.map(lambda x: x + jnp.ones_like(x), state())
    items = {name: ocp.args.StandardSave(x) for name, x in run.items()}
    step = by_manager(**items, config=ocp.args.JsonSave({}))(tmp_path / "run", PARAMS)
    assert_same_bits(ampgrad.restore(step, state()), run)
    with pytest.raises(ValueError, match="params/c is in the target, but not saved"):
        ampgrad.restore(step, {"params": PARAMS | {"c": 0}})
    step = by_manager()(tmp_path / "one", PARAMS)
    assert_same_bits(ampgrad.restore(step, {"state": PARAMS}), {"state": PARAMS})


@pytest.mark.parametrize("only", [None, "params"])
def test_a_python_number_in_the_target_takes_the_saved_value(save, only):
    saved = {"a": 0.75, "b": jnp.float32(0.75), "c": 2**53 + 1, "d": 7, "e": INF, "f": 3}
    target = {"a": 0, "b": 0, "c": 0.0, "d": False, "e": 0, "f": 0.0}
    restored = ampgrad.restore(save(saved), target, only=only)
    assert restored == saved
    assert list(map(type, restored.values())) == [float, float, int, int, float, float]


@pytest.mark.parametrize("only", [None, "params"])
@pytest.mark.exhaustive
def test_a_saved_number_is_not_cut_to_fit_an_array(save, only):
    for saved, like in [
        (0.75, jnp.int32(0)),
        (2**40, jnp.int32(0)),
        (-1, np.zeros((), np.uint8)),
        (2**24 + 1, jnp.float32(0)),
        (1e-9, jnp.float16(0)),
        (1e60, jnp.float32(0)),
    ]:
        with pytest.raises(ValueError, match=r"x is saved as .* cannot hold"):
            ampgrad.restore(save({"x": saved}), {"x": like}, only=only)
    target = {"rate": jnp.float32(0), "step": jnp.int32(0)}
    restored = ampgrad.restore(save({"rate": 0.1, "step": 5}), target, only=only)
    assert_same_bits(restored, {"rate": jnp.float32(0.1), "step": jnp.int32(5)})


def test_a_64_bit_array_is_not_narrowed(save):
    with pytest.raises(ValueError, match="would narrow to int32"):
        ampgrad.restore(save([np.array([2**40])]), [jax.ShapeDtypeStruct((1,), np.int64)])
