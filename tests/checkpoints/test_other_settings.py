"""`adopt` moves a wrapped run to other settings, and loses nothing unasked."""

import itertools
import re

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
    SGD,
    assert_close,
    assert_same_bits,
    make_mesh,
    normal,
    run,
    run_replicas,
)

MOMENTUM = optax.sgd(1.0, 0.5)
HALF = jnp.ones(4, jnp.bfloat16)
PARAMS = {"w": HALF, "b": jnp.ones(4)}
FIELD_NAMES = {"masters": {"masters": HALF}, "options": HALF, "inner_state": {"value": HALF}}


def used(state):
    """Each number differs from its first value, and from all the others."""
    numbers = itertools.count(2)
    return jax.tree.map(lambda x: jnp.asarray(np.full(x.shape, next(numbers), x.dtype)), state)


def streaming(**settings):
    inner = ampgrad.mixed_precision(MOMENTUM, every=2, track_overflows=True)
    return ampgrad.diloco(inner, AXIS, 4, codec=ampgrad.quantize(4), **settings)


def partitioned(a, b):
    return optax.partition({"a": a, "b": b}, {"w": "a", "b": "b"})


def test_master_and_scale_move_to_a_longer_window():
    old, new = (ampgrad.mixed_precision(optax.sgd(0.001), every=every) for every in (1, 4))
    state = ampgrad.adopt(new.init(HALF[0]), run(old, HALF[0], [1.0, INF]).state)
    assert_close(ampgrad.master_params(state, HALF[0]), 0.999)
    report = ampgrad.metrics(state)
    assert (report["loss_scale"], report["skipped_steps"], report["windows"]) == (16384, 1, 2)


def test_an_open_window_goes_on_to_its_new_length():
    old, new = ampgrad.accumulate(SGD, 2), ampgrad.mixed_precision(SGD, every=3)
    state = ampgrad.adopt(new.init(0.0), run(old, 0.0, [9.0]).state)
    assert run(new, 0.0, [1.0, 2.0], state).params.tolist() == [0, -4]


@pytest.mark.slow
def test_outer_momentum_goes_on():
    tx, grads = ampgrad.diloco(SGD, AXIS, 1), jnp.ones((2, 1))
    first = run_replicas(tx, jnp.zeros(2), grads, launcher="vmap")
    params = first.params[:, -1]
    state = ampgrad.adopt(jax.vmap(tx.init)(params), first.state)
    expected = -0.7 * (1 + 0.9) - 0.7 * (1 + 0.9 * 1.9)
    assert_close(run_replicas(tx, params, grads, state, "vmap").params, np.full((2, 1), expected))


@pytest.mark.parametrize(
    ("tx", "params"),
    [
        (streaming(fragments=2, delay=1), PARAMS),
        (streaming(), FIELD_NAMES),
        (ampgrad.master_weights(optax.masked(MOMENTUM, True)), {"masters": HALF}),
        (ampgrad.adaptive_local_sgd(ampgrad.master_weights(SGD), AXIS, 2), PARAMS),
        (partitioned(ampgrad.mixed_precision(SGD), ampgrad.mixed_precision(MOMENTUM)), PARAMS),
        (ampgrad.local_sgd(ampgrad.local_sgd(SGD, "near", 2), "far", 4), PARAMS),
    ],
    ids=["streaming", "field_names", "masked", "adaptive", "partition", "hierarchical"],
)
def test_the_same_settings_lose_nothing_with_or_without_types(save, tx, params):
    fresh = tx.init(params)
    old = used(fresh)
    with ocp.StandardCheckpointer() as checkpointer:
        dicts = checkpointer.restore(save(old))
    for saved in old, dicts, flax.serialization.to_state_dict(old):
        assert_same_bits(ampgrad.adopt(fresh, saved), old)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_nnx_variables_are_seen_through(save, dtype):
    model = nnx.Dict(value=nnx.Param(HALF.astype(dtype)), w=nnx.Param(jnp.ones(4)))
    old, new = (nnx.Optimizer(model, streaming(), wrt=nnx.Param) for _ in range(2))
    old.opt_state = used(old.opt_state)
    with ocp.StandardCheckpointer() as checkpointer:
        dicts = checkpointer.restore(save(nnx.state(old)))
    for saved in old, dicts["opt_state"], nnx.to_pure_dict(nnx.state(old))["opt_state"]:
        assert_same_bits(ampgrad.adopt(new, saved), old.opt_state)


def test_replicas_keep_their_own_state_and_place():
    tx, mesh = ampgrad.local_sgd(ampgrad.static_loss_scale(SGD, 8), AXIS, 2), make_mesh((2,))
    old = jax.tree.map(lambda *rows: np.stack(rows), tx.init(HALF), used(tx.init(HALF)))
    fresh = ampgrad.replicate(tx.init(HALF), mesh, AXIS)
    adopted = ampgrad.adopt(fresh, old)
    assert_same_bits(jax.device_get(adopted), old)
    assert adopted.steps.sharding == fresh.steps.sharding
    with pytest.raises(ValueError, match="Replicate both"):
        ampgrad.adopt(tx.init(HALF), old)


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "rtol"), [("remainder", 2e-7), ("kahan", 2e-5)])
def test_masters_move_between_storages(storage, rtol):
    wide, lean = (ampgrad.master_weights(SGD, storage=name) for name in ("float32", storage))
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 0]
    masters, zeros = np.float32([*ties, *normal(0, 4)]), jnp.zeros(8, jnp.bfloat16)
    for old, new in (wide, lean), (lean, wide):
        params, state = ampgrad.apply_gradients(old, -masters, old.init(zeros), zeros)
        adopted = ampgrad.adopt(new.init(params), state)
        assert_close(ampgrad.master_params(adopted, params), masters, rtol, 0)


def test_after_stochastic_rounding_the_params_are_the_masters():
    old = ampgrad.master_weights(SGD, storage="stochastic").init(HALF)
    for tx in ampgrad.master_weights(SGD), ampgrad.accumulate(SGD, 2):
        assert_same_bits(ampgrad.adopt(tx.init(HALF), old), tx.init(HALF))


def test_masters_follow_their_params_into_a_partition_and_are_not_needed_in_fp32():
    tx = ampgrad.master_weights(SGD)
    old = used(tx.init(PARAMS))
    split = optax.chain(partitioned(ampgrad.master_weights(SGD), SGD))
    adopted = ampgrad.adopt(split.init(PARAMS), old)
    assert_same_bits(optax.tree.get(adopted, "masters")["w"], old.masters["w"])
    assert not jax.tree.leaves(ampgrad.adopt(tx.init(ampgrad.master_params(old, PARAMS)), old))


def test_outer_state_is_cut_into_other_fragments():
    def state(fragments, params, count):
        outer = optax.GradientTransformation(lambda params: (jnp.int32(count), params), SGD.update)
        tx = ampgrad.local_sgd(SGD, AXIS, 3, outer=outer, fragments=fragments)
        return jax.jit(jax.vmap(tx.init))(params)

    params = {"w": normal(0, 2, 6, 2), "b": {"w": normal(1, 2, 1)}}
    fresh = state(3, jax.tree.map(np.zeros_like, params), 0)
    assert_same_bits(ampgrad.adopt(fresh, state(2, params, 7)), state(3, params, 7))


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_plain_local_sgd_gains_an_outer_optimizer_and_other_fragments(before, after):
    old = ampgrad.local_sgd(SGD, AXIS, 4, fragments=before).init(PARAMS)
    fresh = ampgrad.diloco(SGD, AXIS, 4, fragments=after).init(PARAMS)
    steps = jnp.int32(8)
    assert_same_bits(ampgrad.adopt(fresh, old._replace(steps=steps)), fresh._replace(steps=steps))


def test_a_dynamic_scale_does_not_start_from_a_run_without_scaling():
    old = run(ampgrad.static_loss_scale(SGD, 1), 0.0, [1.0]).state
    state = ampgrad.adopt(ampgrad.dynamic_loss_scale(SGD).init(0.0), old)
    assert ampgrad.metrics(state)["loss_scale"] == 2**15


def test_an_adaptive_period_starts_at_its_own_length():
    old = used(ampgrad.local_sgd(SGD, AXIS, 500).init(HALF))
    state = ampgrad.adopt(ampgrad.adaptive_local_sgd(SGD, AXIS, 16).init(HALF), old)
    assert (state.period, state.steps) == (16, old.steps)


def local(**settings):
    return ampgrad.local_sgd(MOMENTUM, AXIS, 4, **settings)


def stored_as(storage):
    return ampgrad.master_weights(MOMENTUM, storage=storage)


SCALED = ampgrad.static_loss_scale(MOMENTUM, 8)
LOSSES = [
    (ampgrad.accumulate(MOMENTUM, 2), ampgrad.accumulate(MOMENTUM, 1), "an open window", "window"),
    (ampgrad.accumulate(MOMENTUM, 2), SCALED, "an open window", "window"),
    (stored_as("float32"), SCALED, "a master of w", "masters"),
    (stored_as("float32"), stored_as("stochastic"), "a master of w", "masters"),
    (stored_as("kahan"), stored_as("remainder"), "storage='float32' first", "masters"),
    (local(outer=MOMENTUM), local(outer=optax.adam(1)), "outer optimizer's state", "outer"),
    (local(outer=MOMENTUM), SCALED, "outer optimizer's state", "outer"),
    (local(codec=ampgrad.quantize(4)), local(codec="bf16"), "residuals", "residual"),
    (local(fragments=2), local(fragments=3), "only some fragments", "local_sgd"),
    (local(delay=1), local(), "has not arrived", "local_sgd"),
    (local(), ampgrad.local_sgd(local(), "far", 8), "which local_sgd", "local_sgd"),
]


@pytest.mark.parametrize(("old", "new", "message", "part"), LOSSES)
def test_nothing_is_lost_without_consent(old, new, message, part):
    old, fresh = used(old.init(PARAMS)), new.init(PARAMS)
    with pytest.raises(ValueError, match=f"{message}.*discard='{part}'"):
        ampgrad.adopt(fresh, old)
    adopted = ampgrad.adopt(fresh, old, discard=part)
    assert_same_bits(ampgrad.inner_state(adopted), ampgrad.inner_state(old))
    assert ampgrad.metrics(adopted).get("micro_step", 0) == 0


def test_the_error_names_each_lost_part():
    old, fresh = used(streaming().init(PARAMS)), SCALED.init(PARAMS)
    with pytest.raises(ValueError, match="afresh") as caught:
        ampgrad.adopt(fresh, old)
    parts = re.findall(r"discard='(\w+)'", str(caught.value))
    assert sorted(parts) == ["masters", "outer", "residual", "window"]


def test_a_half_sent_period_does_not_hide_the_loss_of_the_outer_state():
    old = used(local(outer=MOMENTUM, fragments=2).init(PARAMS))
    with pytest.raises(ValueError, match="afresh") as caught:
        ampgrad.adopt(local().init(PARAMS), old)
    assert re.findall(r"discard='(\w+)'", str(caught.value)) == ["outer", "local_sgd"]


def test_only_what_is_discarded_starts_afresh():
    fresh = streaming().init(PARAMS)
    adopted = ampgrad.adopt(fresh, old := used(fresh), discard=["outer", "loss_scale"])
    for field, source in ("outer", fresh), ("loss_scale", fresh), ("anchor", old), ("steps", old):
        assert_same_bits(optax.tree.get(adopted, field), optax.tree.get(source, field))
    with pytest.raises(ValueError, match="discard='anchor' is unknown"):
        ampgrad.adopt(fresh, old, discard="anchor")


def test_it_runs_under_jit():
    fresh = streaming().init(PARAMS)
    assert_same_bits(jax.jit(ampgrad.adopt)(fresh, used(fresh)), used(fresh))


@pytest.mark.slow
def test_local_sgd_goes_on_as_diloco_from_where_its_params_are():
    before = run_replicas(ampgrad.local_sgd(SGD, AXIS, 1), [0.0, 0.0], [[1.0], [3.0]])
    tx = ampgrad.diloco(SGD, AXIS, 1)
    state = ampgrad.adopt(jax.vmap(tx.init)(jnp.zeros(2)), before.state)
    after = run_replicas(tx, before.params[:, -1], [[1.0], [1.0]], state)
    assert_close(after.params, np.full((2, 1), -2 - 1.33))
    assert after.metrics["syncs"].tolist() == [[2], [2]]


@pytest.mark.exhaustive
def test_replicas_that_leave_local_sgd_stay_together():
    old = ampgrad.local_sgd(ampgrad.dynamic_loss_scale(MOMENTUM), AXIS, 2)
    new = ampgrad.accumulate(ampgrad.dynamic_loss_scale(MOMENTUM), 1, axis_name=AXIS)
    fresh = ampgrad.replicate(new.init(0.0), make_mesh((2,)), AXIS)
    first = run_replicas(old, [0.0, 0.0], [[4.0], [INF]])
    with pytest.raises(ValueError, match=r"between two syncs.*sync=True"):
        ampgrad.adopt(fresh, first.state)
    synced = run_replicas(old, first.params[:, -1], [[0.0], [0.0]], first.state)
    state = ampgrad.adopt(fresh, synced.state)
    after = run_replicas(new, synced.params[:, -1], [[0.0], [0.0]], state)
    assert after.params.tolist() == [[-3.5]] * 2
    assert after.metrics["loss_scale"].tolist() == [[2**14]] * 2


def test_a_float_is_not_cut_to_an_integer():
    def holding(number):
        return optax.GradientTransformation(lambda _: jnp.asarray(number), SGD.update)

    with pytest.raises(ValueError, match=r"0\.75, which its int32 in opt_state cannot hold"):
        ampgrad.adopt(ampgrad.accumulate(holding(1), 1).init(0.0), holding(0.75).init(0.0))


def test_a_sync_that_a_partition_hid_moves_out_of_it_with_a_mask():
    momentum, labels = optax.sgd(1.0, 0.5), {"shared": "shared", "own": "own"}
    parts = {"shared": ampgrad.diloco(momentum, AXIS, 2), "own": momentum}
    hidden = ampgrad.accumulate(optax.partition(parts, labels), 1)
    inner = optax.partition(dict.fromkeys(labels, momentum), labels)
    nested = ampgrad.accumulate(
        ampgrad.diloco(inner, AXIS, 2, mask={"shared": True, "own": False}), 1
    )

    def train(tx, params, state, grad):
        for _ in range(3):
            params, state = ampgrad.apply_gradients(tx, dict.fromkeys(labels, grad), state, params)
        return params, state

    def go_on_both_ways(grad):
        params = dict.fromkeys(labels, 0 * grad)
        params, state = train(hidden, params, hidden.init(params), grad)
        moved = ampgrad.adopt(nested.init(params), state)
        return train(nested, params, moved, grad)[0], train(hidden, params, state, grad)[0]

    assert_close(*jax.vmap(go_on_both_ways, axis_name=AXIS)(jnp.array([1.0, 3.0])))
