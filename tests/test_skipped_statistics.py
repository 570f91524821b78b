"""A batch that takes no step leaves no trace in a model's statistics, by default."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import ampgrad
from tests.support import AXIS, INF, NAN, SGD, assert_close, assert_same_bits, make_mesh, normal

STILL = optax.sgd(0.0)
ROWS = normal(0, 6, 4, 2) + 3
# Each fault is a change to the third batch: its rows, the factor on its loss, or its weight.
FAULTS = {
    "infinite": {"rows": ROWS[2] * INF},
    "overflow": {"factor": 1e35},
    "padding": {"weight": 0.0},
    "spike": {"factor": 1e6},
}


def batches(fault):
    for index, rows in enumerate(ROWS):
        yield {"rows": rows, "factor": 1.0, "weight": 1.0} | (FAULTS[fault] if index == 2 else {})


def optimizer_for(fault):
    inner = ampgrad.skip_spikes(STILL, window=4) if fault == "spike" else STILL
    return ampgrad.mixed_precision(inner, every=2 if fault == "padding" else 1)


def expected_mean(pieces=1):
    mean = np.zeros(2)
    for rows in np.delete(ROWS, 2, 0).reshape(-1, 4 // pieces, 2):
        mean = 0.5 * mean + 0.5 * rows.mean(0)
    return mean


class Stacked(nnx.Module):
    """A frozen norm, dropout, and a stack of norms that each see the rows."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.frozen = nnx.BatchNorm(2, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        make = lambda _: nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))  # noqa: E731
        self.norms = nnx.vmap(make)(jnp.arange(3))

    def __call__(self, rows, factor):
        self.dropout(self.frozen(rows))
        return factor * nnx.vmap(lambda norm: norm(rows))(self.norms).mean()


def nnx_step(method, microbatches=None):
    def step(model, optimizer, rows, factor, weight):
        settings = {"microbatches": microbatches, "in_axes": (0, None)}
        _, grads = ampgrad.value_and_grad(
            Stacked.__call__, optimizer, using=nnx.value_and_grad, **settings
        )(model, rows, factor)
        getattr(optimizer, method)(model, grads, weight=weight)

    return step


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", ["update", "apply_gradients"])
@pytest.mark.parametrize("microbatches", [None, 2])
@pytest.mark.quick_cases("apply_gradients-infinite", "update-padding")
def test_our_nnx_optimizer(fault, method, microbatches):
    model, step = Stacked(), nnx.jit(nnx_step(method, microbatches))
    optimizer = ampgrad.Optimizer(model, optimizer_for(fault), wrt=nnx.Param)
    with jax.check_tracer_leaks(microbatches is None):
        for batch in batches(fault):
            step(model, optimizer, **batch)
    assert_close(model.norms.mean[...], np.stack([expected_mean(microbatches or 1)] * 3))
    assert model.dropout.rngs.count[...] == 6 * (microbatches or 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["infinite", "padding"])
def test_our_nnx_optimizer_without_jit(fault):
    model = Stacked()
    optimizer = ampgrad.Optimizer(model, optimizer_for(fault), wrt=nnx.Param)
    for batch in batches(fault):
        nnx_step("update")(model, optimizer, **batch)
    assert_close(model.norms.mean[0], expected_mean())


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["infinite", "overflow"])
def test_flaxs_nnx_optimizer(fault):
    model, step = Stacked(), nnx.jit(nnx_step("update"))
    optimizer = nnx.Optimizer(model, optimizer_for(fault), wrt=nnx.Param)
    for batch in batches(fault):
        step(model, optimizer, **batch)
    assert_close(model.norms.mean[0], expected_mean())


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(
    ("kind", "fault"), [(nnx.Optimizer, "overflow"), (ampgrad.Optimizer, "padding")]
)
def test_a_split_nnx_model(kind, fault, has_state):
    @nnx.jit
    def step(model, optimizer, rows, factor, weight):
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss_fn(params, rest):
            model = nnx.merge(graph, params, rest, copy=True)
            loss = model(rows, factor)
            return loss, nnx.state(model, nnx.Not(nnx.Param) if has_state else nnx.BatchStat)

        settings = {"has_state": has_state, "has_aux": not has_state}
        (_, new), grads = ampgrad.value_and_grad(loss_fn, optimizer, **settings)(params, rest)
        nnx.update(model, new)
        optimizer.update(model, grads, weight=weight)

    model = Stacked()
    optimizer = kind(model, optimizer_for(fault), wrt=nnx.Param)
    for batch in batches(fault):
        step(model, optimizer, **batch)
    assert_close(model.norms.mean[0], expected_mean())


@pytest.mark.exhaustive
def test_one_replicas_overflow_keeps_the_statistics_of_all():
    model, mesh = Stacked(), make_mesh()
    optimizer = ampgrad.Optimizer(
        model, ampgrad.mixed_precision(STILL, axis_name=AXIS), wrt=nnx.Param
    )
    model, optimizer = ampgrad.replicate((model, optimizer), mesh, AXIS)
    step = ampgrad.per_replica(nnx_step("apply_gradients"), mesh, AXIS)
    step(model, optimizer, ROWS[:4], np.float32([1, 1e35, 1, 1]), np.ones(4))
    assert not np.any(model.norms.mean[...])
    step(model, optimizer, ROWS[:4], np.ones(4), np.float32([1, 1, 0, 1]))
    assert_close(model.norms.mean[:, 0], ROWS[:4].mean(1) * [[0.5], [0.5], [0], [0.5]])


def test_old_values_that_are_gone_are_asked_for():
    def step(model, optimizer):
        optimizer.apply_gradients(model, nnx.grad(Stacked.__call__)(model, ROWS[0], 1.0))

    def looked_after(model, optimizer):
        with ampgrad.updating_model_state(model, optimizer):
            step(model, optimizer)

    def trace(step, tx, **mode):
        model = Stacked()
        model.set_attributes(**mode)
        nnx.jit(step).trace(model, ampgrad.Optimizer(model, tx, wrt=nnx.Param))

    skipping = ampgrad.mixed_precision(SGD)
    with pytest.raises(ValueError, match=r"'norms/mean'.*updating_model_state"):
        trace(step, skipping)
    for tx in optax.apply_if_finite(SGD, 9), ampgrad.local_sgd(SGD, AXIS, 2):
        model = Stacked()
        with pytest.raises(ValueError, match="old value is gone"):
            ampgrad.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.state(model, nnx.Param))
    trace(looked_after, skipping)
    trace(step, skipping, use_running_average=True)
    trace(step, ampgrad.master_weights(SGD))


NORM = nn.BatchNorm(use_running_average=False, momentum=0.5)


def linen_loss(params, stats, rows, factor):
    y, new = NORM.apply({"params": params, "batch_stats": stats}, rows, mutable="batch_stats")
    return factor * y.mean(), new["batch_stats"]


class Ours(ampgrad.TrainState):
    batch_stats: dict
    last_loss: float = 0.0


class Flaxs(train_state.TrainState):
    batch_stats: dict


def linen_state(kind, fault):
    variables = NORM.init(jax.random.key(0), ROWS[0])
    return kind.create(apply_fn=None, tx=optimizer_for(fault), **variables)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_field_of_our_train_state(fault):
    @jax.jit
    def step(state, rows, factor, weight):
        (_, new), grads = ampgrad.value_and_grad(linen_loss, state, has_aux=True)(
            state.params, state.batch_stats, rows, factor
        )
        return state.apply_gradients(grads=grads, weight=weight, batch_stats=new, last_loss=factor)

    state = linen_state(Ours, fault)
    for batch in batches(fault):
        state = step(state, **batch)
        assert state.last_loss == np.float32(batch["factor"])
    assert_close(state.batch_stats["mean"], expected_mean())


@pytest.mark.parametrize("fault", ["infinite", "overflow"])
@pytest.mark.parametrize("microbatches", [None, 2])
def test_has_state_with_flaxs_train_state(fault, microbatches):
    @jax.jit
    def step(state, rows, factor, weight):
        (_, new), grads = ampgrad.value_and_grad(
            linen_loss, state, has_state=True, microbatches=microbatches, in_axes=(0, None)
        )(state.params, state.batch_stats, rows, factor)
        return state.apply_gradients(grads=grads, batch_stats=new)

    state = linen_state(Flaxs, fault)
    for batch in batches(fault):
        state = step(state, **batch)
    assert_close(state.batch_stats["mean"], expected_mean(microbatches or 1))


@pytest.mark.parametrize("fault", ["infinite", "overflow"])
@pytest.mark.parametrize("passed", [False, True])
def test_the_loop_of_flaxs_guide(fault, passed):
    @jax.jit
    def step(state, rows, factor, weight):
        def loss_fn(params, stats=state.batch_stats):
            loss, new = linen_loss(params, stats, rows, factor)
            return loss, (rows, {"batch_stats": new})

        differentiate = ampgrad.value_and_grad(
            loss_fn, state.opt_state if passed else state, has_aux=True
        )
        (_, (seen, new)), grads = differentiate(state.params, *[state.batch_stats] * passed)
        return state.apply_gradients(grads=grads).replace(**new), seen

    state = linen_state(Flaxs, fault)
    for batch in batches(fault):
        state, seen = step(state, **batch)
        assert np.array_equal(seen, batch["rows"])
    assert_close(state.batch_stats["mean"], expected_mean())


@pytest.mark.exhaustive
def test_statistics_that_replicas_share_stay_shared():
    opt_state, mesh = ampgrad.mixed_precision(SGD).init(0.0), make_mesh()

    def step(rows, factor):
        def loss_fn(param, mean):
            return param * factor[0], jax.lax.pmean(rows.mean(), AXIS)

        param = jax.lax.pcast(1.0, AXIS, to="varying")
        return ampgrad.value_and_grad(loss_fn, opt_state, has_state=True)(param, 7.0)[0][1]

    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P(AXIS), out_specs=jax.P()))
    assert step(np.arange(4.0), np.ones(4)) == 1.5
    assert step(np.arange(4.0), np.float32([1, INF, 1, 1])) == 7


@pytest.mark.parametrize("fault", ["infinite", "padding"])
@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_flags_and_counts_wait_too(mode, fault):
    """The bad batch comes first, when the flag matters."""
    tx = optimizer_for(fault)
    model, first = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "rows", mode=mode)

    def loss_fn(model, state, rows):
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(rows, state)
        return y.mean(), state

    @eqx.filter_jit
    def step(state, opt_state, rows, weight):
        (_, new), grads = ampgrad.value_and_grad(
            loss_fn, opt_state, has_aux=True, using=eqx.filter_value_and_grad
        )(model, state, rows)
        _, opt_state = ampgrad.apply_gradients(tx, grads, opt_state, model, weight=weight)
        return ampgrad.update_model_state(state, new, opt_state) if fault == "padding" else new

    batch, opt_state = [*batches(fault)][2], tx.init(eqx.filter(model, eqx.is_inexact_array))
    state = step(first, opt_state, batch["rows"], np.float32(batch["weight"]))
    assert_close(jax.tree.leaves(state), jax.tree.leaves(first))
    state = step(state, opt_state, ROWS[0], np.float32(1))
    assert_close(jax.tree.leaves(state), jax.tree.leaves(loss_fn(model, first, ROWS[0])[1]))


FP8 = "_overwrite_with_gradient"
DENSE = nn.Dense(2, dot_general_cls=lambda: nn.Fp8DirectDotGeneralOp(amax_history_length=4))


def by_value_and_grad(state, rows):
    return ampgrad.value_and_grad(lambda v: DENSE.apply(v, rows).mean(), state.opt_state)(
        state.params
    )[1]


def by_unscale(state, rows):
    grads = jax.grad(lambda v: ampgrad.scale_loss(DENSE.apply(v, rows).mean(), state))(state.params)
    return ampgrad.unscale(grads, state)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [train_state.TrainState, ampgrad.TrainState], ids=["flax", "ours"])
@pytest.mark.parametrize("differentiate", [by_value_and_grad, by_unscale])
@pytest.mark.quick_cases("by_value_and_grad-flax")
def test_fp8_histories(kind, differentiate):
    """FP8 clips an infinite input, so only its history shows that."""
    tx = ampgrad.dynamic_loss_scale(optax.sgd(0.1), initial_scale=8)
    state = kind.create(apply_fn=None, params=DENSE.init(jax.random.key(0), ROWS[0]), tx=tx)
    step = jax.jit(lambda state, rows: state.apply_gradients(grads=differentiate(state, rows)))
    state = step(state, ROWS[0])
    for bad in NAN, INF:
        assert_same_bits(step(state, ROWS[1] * bad).params, state.params)
    history = optax.tree.get(step(state, ROWS[1]).params, "input_amax_history")
    assert_close(np.sort(history), np.sort([0, 0, *np.abs(ROWS[:2]).max((1, 2))]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [train_state.TrainState, ampgrad.TrainState])
def test_an_fp8_layer_that_saw_no_batch_keeps_its_scales(kind):
    tx = ampgrad.mixed_precision(optax.sgd(0.1), initial_scale=8)
    state = kind.create(apply_fn=None, params=DENSE.init(jax.random.key(0), ROWS[0]), tx=tx)
    _, grads = ampgrad.value_and_grad(
        lambda v, rows: DENSE.apply(v, rows).mean(), state, microbatches=2, weight=lambda _: 0
    )(state.params, ROWS[0])
    assert_same_bits(state.apply_gradients(grads=grads).params[FP8], state.params[FP8])


@pytest.mark.exhaustive
def test_flaxs_train_state_gets_no_unchecked_fp8_histories():
    def step(state, rows):
        grads = jax.grad(lambda v: DENSE.apply(v, rows).mean())(state.params)
        return state.apply_gradients(grads=grads)

    variables, tx = DENSE.init(jax.random.key(0), ROWS[0]), ampgrad.static_loss_scale(SGD, 1)
    state = step(train_state.TrainState.create(apply_fn=None, params=variables, tx=tx), ROWS[0])
    for call, rows in (jax.jit(step), ROWS[0]), (step, ROWS[0] * NAN):
        with pytest.raises(ValueError, match=r"Use ampgrad\.TrainState"):
            call(state, rows)


def test_a_batch_that_optax_skips_stays_out():
    tx = optax.apply_if_finite(SGD, 9)
    for grad, kept in (INF, 1), (1.0, 2):
        assert ampgrad.update_model_state(1.0, 2.0, tx.update(grad, tx.init(0.0))[1]) == kept


@pytest.mark.exhaustive
def test_fp8_histories_beside_a_plain_optimizer():
    tx = optax.apply_if_finite(optax.sgd(0.1), 9)
    variables = DENSE.init(jax.random.key(0), ROWS[0])
    ours, flaxs = (
        kind.create(apply_fn=None, params=variables, tx=tx)
        for kind in (ampgrad.TrainState, train_state.TrainState)
    )
    grad = jax.jit(jax.grad(lambda v, rows: DENSE.apply(v, rows).mean()))
    good, bad = grad(variables, ROWS[0]), grad(variables, ROWS[0] * NAN)
    assert_close(ours.apply_gradients(grads=good).params, flaxs.apply_gradients(grads=good).params)
    assert_same_bits(ours.apply_gradients(grads=bad).params, variables)
    assert_same_bits(ours.apply_gradients(grads=good, weight=0).params, variables)
