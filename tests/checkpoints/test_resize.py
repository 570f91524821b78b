"""A run saved on 4 replicas resumes on another number."""

import flax.serialization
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
    INF,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    make_mesh,
    make_step,
    normal,
    run_replicas,
    stacked,
)

PARAM = jnp.zeros(50, jnp.bfloat16)
GRADS = normal(0, 4, 4, 50)


def saved_run(tx, grads, **extra_args):
    result = run_replicas(tx, stacked(PARAM), grads, launcher="vmap", **extra_args)
    return result.params[:, -1], result.state


def on(replicas, path, tx):
    return ampgrad.restore(path, stacked((PARAM, tx.init(PARAM)), replicas), resize=True)


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.exhaustive
def test_a_data_parallel_window_ends_as_it_would_have(save, average):
    inner = ampgrad.master_weights(optax.sgd(1.0, 0.5))
    tx = ampgrad.accumulate(inner, 2, average=average, axis_name=AXIS)
    weights = np.arange(16.0).reshape(4, 4)
    whole = saved_run(tx, GRADS, weight=weights)
    path = save(saved_run(tx, GRADS[:, :3], weight=weights[:, :3]))
    last = np.average(GRADS[:, 3], 0, weights[:, 3])
    for replicas in 1, 2, 3, 8:
        params, state = on(replicas, path, tx)
        grads, weight = stacked((last[None], weights[:, 3:].sum(0) / replicas), replicas)
        result = run_replicas(tx, params, grads, state, "vmap", weight=weight)
        masters = ampgrad.master_params(result.state, result.params[:, -1])
        assert (masters == masters[0]).all()
        assert_close(masters[0], ampgrad.master_params(whole[1], whole[0])[0], 1e-5, 1e-5)


@pytest.mark.slow
def test_local_sgd_replicas_are_copied_or_averaged_with_their_neighbours(save):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(optax.adam(0.1), every=2), AXIS, 4)
    grads = GRADS[:, :3].copy()
    grads[1, 0, 0] = INF
    saved = saved_run(tx, grads)
    path = save(saved)
    assert_same_bits(on(8, path, tx), jax.tree.map(lambda x: np.repeat(x, 2, 0), saved))

    params, state = on(2, path, tx)
    for field in "masters", "mu", "nu", "gradient_sum", "weight_sum":
        before = optax.tree.get(saved[1], field)
        assert_close(optax.tree.get(state, field), (before[0::2] + before[1::2]) / 2)
    # The params are the rounded masters, so they do not pass for an outside edit.
    assert_same_bits(ampgrad.master_params(state, params), optax.tree.get(state, "masters"))
    report = ampgrad.metrics(state)
    assert report["loss_scale"].tolist() == [2**14, 2**15]
    assert (report["micro_step"].tolist(), report["windows"].tolist()) == ([1, 1], [1, 1])


@pytest.mark.slow
def test_a_lost_replica_is_left_out_but_an_overflow_still_drops_its_window(save):
    tx = ampgrad.local_sgd(ampgrad.mixed_precision(SGD, every=2), AXIS, 4)
    params = {"w": jnp.array([[NAN, 9], [1, 2], [3, 4], [5, 6]]), "mask": jnp.full(4, -INF)}
    grads = {"w": jnp.ones((4, 1, 2)).at[0].set(NAN).at[2].set(INF), "mask": jnp.zeros((4, 1))}
    path = save((params, run_replicas(tx, params, grads).state))
    target = at(params, slice(2)), stacked(tx.init(at(params, 0)), 2)
    params, state = ampgrad.restore(path, target, resize=True)
    assert (params["w"].tolist(), params["mask"].tolist()) == ([[1, 2], [4, 5]], [-INF] * 2)
    result = run_replicas(tx, params, at(grads, np.array([1, 1])), state)
    assert result.metrics["applied"].tolist() == [[True], [False]]


def test_new_replicas_get_new_streams_and_shared_keys_stay_shared(save):
    def tree(replicas):
        mesh, rngs = make_mesh((replicas,)), nnx.Rngs(0)
        shared = ampgrad.replicate(jax.random.key(1), mesh, AXIS, split_keys=False)
        own = nnx.state(ampgrad.replicate(rngs, mesh, AXIS))
        return {"own": own, "shared": shared, "step": 7, "unreplicated": jnp.ones(())}

    saved, target = tree(2), tree(4)
    restored = ampgrad.restore(save(saved), target, resize=True)
    keys = [jax.random.key_data(each["own"]["default"]["key"][...]) for each in (saved, restored)]
    assert len(np.unique(np.concatenate(keys), axis=0)) == 6
    assert (restored["shared"] == jax.random.key(1)).all()
    assert restored["shared"].sharding.is_equivalent_to(target["shared"].sharding, 1)
    assert (restored["step"], restored["unreplicated"]) == (7, 1)


@pytest.mark.slow
def test_a_stacked_accumulator_keeps_its_total(save):
    four, two = (
        ampgrad.accumulate(SGD, 2, axis_name=AXIS, mesh=make_mesh((size,))) for size in (4, 2)
    )
    params = jnp.zeros(4)  # As many rows as replicas, which must not confuse the two.
    path = save(jax.jit(make_step(four))(params, four.init(params), GRADS[:, 0, :4]))
    params = jax.device_put(params, jax.NamedSharding(make_mesh((2,)), jax.P()))
    state = ampgrad.restore(path, (params, two.init(params)), resize=True)
    params, _ = jax.jit(make_step(two))(*state, GRADS[:2, 1, :4])
    assert_close(params, -(GRADS[:, 0, :4].sum(0) + GRADS[:2, 1, :4].sum(0)) / 6)


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "atol"), [("remainder", 1e-7), ("kahan", 2e-5)])
@pytest.mark.quick_cases("kahan")
def test_lean_masters_are_averaged_whole(save, storage, atol):
    tx = ampgrad.local_sgd(ampgrad.master_weights(SGD, storage=storage), AXIS, 8)
    params, state = saved_run(tx, GRADS / 4)
    path, before = save((params, state)), ampgrad.master_params(state, params)
    params, state = on(2, path, tx)
    assert_close(ampgrad.master_params(state, params), (before[0::2] + before[1::2]) / 2, 0, atol)


@pytest.mark.parametrize("has_types", [True, False])
def test_no_name_of_a_param_changes_the_merge(save, has_types):
    tx = ampgrad.local_sgd(ampgrad.master_weights(SGD, storage="kahan"), AXIS, 8)
    half = jnp.asarray(GRADS[:2, 0], jnp.bfloat16)
    params = dict.fromkeys(["masters", "options", "inner_state", "value", "w"], half)
    params["layer"] = {"masters": {"w": half}}
    params["head"] = dict.fromkeys(["micro_step", "windows", "applied", "loss_scale"], half)
    state = jax.vmap(tx.init)(params)
    state = state._replace(masters=jax.tree.map(lambda x: x / 4, params))
    expected = jax.tree.map(lambda x: x.mean(0)[None], ampgrad.master_params(state, params))

    stored = (lambda tree: tree) if has_types else flax.serialization.to_state_dict
    target = at((params, state), slice(1))
    merged = ampgrad.restore(save(stored((params, state))), stored(target), resize=True)
    params, state = merged if has_types else flax.serialization.from_state_dict(target, merged)
    assert_close(ampgrad.master_params(state, params), expected, 1e-4, 0)


def test_a_param_called_value_does_not_pass_for_a_counter(save):
    tx = ampgrad.accumulate(optax.GradientTransformation(lambda params: params, SGD.update), 1)
    path = save(tx.init({"value": jnp.ones(4)}))
    with pytest.raises(ValueError, match=r"saved with shape \(4,\), not \(2,\)"):
        ampgrad.restore(path, tx.init({"value": jnp.ones(2)}), resize=True)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("before", [1, 2])
@pytest.mark.exhaustive
def test_keys_of_either_kind_grow_into_streams_unless_all_take_one_step(save, make, before):
    keyed = optax.GradientTransformation(lambda _: make(0), SGD.update)
    run = {"dropout": make(1), "opt_state": ampgrad.accumulate(keyed, 1).init(0.0)}
    path = save(ampgrad.replicate(run, make_mesh((before,)), AXIS))
    target = ampgrad.replicate(jax.eval_shape(lambda: run), make_mesh(), AXIS)
    run = ampgrad.restore(path, target, resize=True)
    draws = map(jax.vmap(jax.random.bits), (run["dropout"], run["opt_state"].inner_state))
    assert [len(np.unique(x)) for x in draws] == [4, 1]


@pytest.mark.slow
@pytest.mark.parametrize("outer", [None, pytest.param(SGD, marks=pytest.mark.exhaustive)])
def test_experts_are_dealt_out_and_never_averaged(save, outer):
    mask = {"experts": False, "stacked": False, "w": True}
    tx = ampgrad.local_sgd(optax.sgd(1.0, 0.5), AXIS, 8, mask=mask, outer=outer)

    def fresh(replicas, *experts):
        shapes = {"experts": experts, "stacked": (3, *(experts or [1]), 5), "w": ()}
        params = {name: jnp.zeros(shape) for name, shape in shapes.items()}
        return stacked((params, tx.init(params)), replicas)

    grads = np.float32([1, -1, 2, -2])
    grads = {"experts": grads, "stacked": normal(0, 4, 3, 1, 5), "w": np.float32([1, 3, 5, 7])}
    path = save(jax.jit(jax.vmap(make_step(tx), axis_name=AXIS))(*fresh(4), grads))
    with pytest.raises(ValueError, match="0/experts is kept local"):
        ampgrad.restore(path, fresh(2), resize=True)
    with pytest.raises(ValueError, match="0/experts is kept local"):
        ampgrad.restore(path, at(fresh(1)[:1], 0), resize=True, only="params")
    copied, _ = ampgrad.restore(path, fresh(8), resize=True)
    assert copied["experts"].tolist() == [-1, -1, 1, 1, -2, -2, 2, 2]

    params, state = ampgrad.restore(path, fresh(2, 2), resize=True)
    assert (params["experts"].tolist(), params["w"].tolist()) == ([[-1, 1], [-2, 2]], [-2, -6])
    expected = np.concatenate([grads["stacked"][0::2], grads["stacked"][1::2]], 2)
    assert_close((-params["stacked"], optax.tree.get(state, "trace")["stacked"]), (expected,) * 2)


@pytest.mark.exhaustive
def test_a_masked_run_that_has_no_record_of_its_mask_opens(save):
    params = {"own": jnp.arange(4.0), "w": jnp.arange(4.0)}
    old, new, other = (
        jax.vmap(ampgrad.local_sgd(SGD, AXIS, 2, mask=mask).init)(params)
        for mask in (None, {"own": False, "w": True}, {"own": True, "w": False})
    )
    for saved, target in (old, new), (new, old), (new, other):
        assert_same_bits(ampgrad.restore(save(saved), target), target)
        assert_same_bits(ampgrad.adopt(target, saved), target)
    with pytest.raises(ValueError, match="0/own is kept local"):
        ampgrad.restore(save((params, old)), at((params, new), slice(2)), resize=True)


@pytest.mark.parametrize("storage", ["float32", "remainder", "kahan"])
@pytest.mark.exhaustive
def test_a_resize_to_one_replica_is_unreplicate(save, storage):
    inner = ampgrad.mixed_precision(optax.adam(0.1), every=2, storage=storage)
    grads = GRADS[:, :3].copy()
    grads[1, 0, 0] = INF
    params, state = saved_run(ampgrad.local_sgd(inner, AXIS, 4), grads)
    run = params, state, stacked(PARAM + 9), np.float32([1, 2, 3, INF])
    restored = ampgrad.restore(save(run), jax.device_get(at(run, slice(1))), resize=True)
    assert_same_bits(at(restored, 0), jax.device_get(ampgrad.unreplicate(run)))


@pytest.mark.exhaustive
def test_64_bit_arrays_on_the_host_keep_their_digits(save):
    path = save({"seen": np.full(4, 2**40 + 1), "mean": 1 + np.arange(4) * 2.0**-40})
    merged = ampgrad.restore(path, {"seen": np.zeros(1, int), "mean": np.zeros(1)}, resize=True)
    assert (merged["seen"].item(), merged["mean"].item()) == (2**40 + 1, 1 + 1.5 * 2.0**-40)


@pytest.mark.exhaustive
def test_data_parallel_replicas_inside_local_sgd_never_start_apart(save):
    tx = ampgrad.local_sgd(ampgrad.accumulate(SGD, 1, axis_name="data"), "group", 4)
    axes = "group", "data"

    def fresh(*shape):
        return ampgrad.replicate((0.0, tx.init(0.0)), make_mesh(shape, axes), axes)

    step = ampgrad.per_replica(make_step(tx), make_mesh((2, 2), axes), axes)
    path = save(step(*fresh(2, 2), jnp.array([1.0, 1, 3, 3])))
    for shape, expected in {(2, 2): [-1, -1, -3, -3], (2, 1): [-1, -3], (1, 2): [-2, -2]}.items():
        assert ampgrad.restore(path, fresh(*shape), resize=True)[0].tolist() == expected
    with pytest.raises(ValueError, match=r"form groups as in \{'group': 2, 'data': 2\}"):
        ampgrad.restore(path, fresh(1, 4))


@pytest.mark.parametrize("outer", [None, SGD], ids=["record", "anchor"])
@pytest.mark.exhaustive
def test_experts_are_known_by_the_state_in_another_item(tmp_path, outer):
    params = {"own": jnp.arange(4.0), "w": jnp.arange(4.0)}
    tx = ampgrad.local_sgd(SGD, AXIS, 2, mask={"own": False, "w": True}, outer=outer)
    items = {"weights": params, "state": jax.vmap(tx.init)(params)}
    with ocp.CheckpointManager(tmp_path) as manager:
        saves = {key: ocp.args.StandardSave(item) for key, item in items.items()}
        manager.save(1, args=ocp.args.Composite(**saves))
    for path in tmp_path / "1", tmp_path / "1" / "weights":
        for rows, only in (slice(2), None), (0, "params"):
            with pytest.raises(ValueError, match="own is kept local"):
                ampgrad.restore(path, at(params, rows), resize=True, only=only)
        dealt = ampgrad.restore(path, {"own": jnp.zeros((2, 2)), "w": jnp.zeros(2)}, resize=True)
        assert (dealt["own"].tolist(), dealt["w"].tolist()) == ([[0, 1], [2, 3]], [0.5, 2.5])


@pytest.mark.parametrize("outer", [None, SGD], ids=["record", "anchor"])
@pytest.mark.exhaustive
def test_experts_keep_their_masters_and_moments_as_they_leave_local_sgd(outer):
    inner, mask = optax.sgd(1.0, 0.5), {"own": False, "w": True}
    tx = ampgrad.master_weights(ampgrad.local_sgd(inner, AXIS, 1, mask=mask, outer=outer))
    params = dict.fromkeys(mask, jnp.zeros(4, jnp.bfloat16))
    step, grads = jax.vmap(make_step(tx), axis_name=AXIS), np.float32([1, 2, 3, 6])
    params, old = jax.jit(step)(params, jax.vmap(tx.init)(params), dict.fromkeys(mask, grads))
    new = ampgrad.adopt(jax.vmap(ampgrad.master_weights(inner).init)(params), old)
    assert_close(new.masters, {"own": -grads, "w": np.full(4, -3.0)})
    assert_close(optax.tree.get(new, "trace"), {"own": grads, "w": np.full(4, 3.0)})
