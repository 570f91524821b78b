"""Eager updates, and whole rounds whose transfers run beside their steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    IN_BOTH_WAYS,
    LAUNCHERS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    launch,
    make_mesh,
    normal,
    run_replicas,
    stacked,
    stepped,
)

PERIOD = 4
GRADS = {"w": normal(0, 4, 6 * PERIOD, 4, 16) / 8, "b": normal(1, 4, 6 * PERIOD) / 8}
PARAMS = stacked({"w": jnp.ones((4, 16)), "b": 1.0})


def diloco(inner=SGD, **settings):
    return ampgrad.diloco(inner, AXIS, PERIOD, outer_momentum=0.5, **settings)


def eagerly(changes, shares):
    """The paper's rule, from each period's change of each replica."""
    anchors, momentum, mean, own = 1, 0, 0, 0
    for change in np.moveaxis(changes, 1, 0):
        gradient = mean + shares * change - own
        mean, own = (shares * change).sum(0), shares * change
        momentum = 0.5 * momentum + gradient
        anchors = anchors - 0.7 * (gradient + 0.5 * momentum)
    return anchors, momentum, mean - own


@pytest.mark.slow
@IN_BOTH_WAYS
@pytest.mark.parametrize("weighted", [False, True])
def test_eager_updates_follow_the_paper(weighted, direct):
    shares = np.float32([1, 2, 3, 4]) / 10 if weighted else np.full(4, 0.25)
    weight = np.tile(shares[:, None], 6 * PERIOD)
    tx = diloco(eager=True, weighted=weighted)
    result = run_replicas(tx, PARAMS, GRADS, direct=direct, weight=weight)
    expected, *_ = eagerly(GRADS["b"].reshape(4, -1, PERIOD).sum(2), shares)
    assert_close(result.params["b"][:, -1], expected, atol=1e-5)
    assert np.ptp(expected) > 0.01


@pytest.mark.slow
def test_a_forced_sync_delivers_what_is_late_and_leaves_one_model():
    sync = np.tile(np.arange(6 * PERIOD) == 6 * PERIOD - 1, (4, 1))
    result = run_replicas(diloco(eager=True), PARAMS, GRADS, direct=True, sync=sync)
    anchors, _, late = eagerly(GRADS["b"].reshape(4, -1, PERIOD).sum(2), 0.25)
    assert_close(result.params["b"][:, -1], (anchors - 0.7 * 1.5 * late).mean(), atol=1e-5)
    assert_same_bits(*(at(result.state.options, replica) for replica in (0, 3)))
    assert not np.any(result.state.options["late"]["w"])


@pytest.mark.slow
def test_what_is_late_takes_an_outer_step_also_when_no_step_comes_with_the_sync():
    tx = diloco(eager=True)
    finish = launch(lambda p, s: stepped(tx, p, None, s, direct=True, sync=True), 4, "vmap")
    once = finish(*in_steps(tx, PARAMS, GRADS))
    anchors, momentum, late = eagerly(GRADS["b"].reshape(4, -1, PERIOD).sum(2), 0.25)
    expected = (anchors - 0.7 * (1.5 * late + 0.25 * momentum)).mean()
    assert_close((once[0]["b"], finish(*once)[0]["b"]), (expected, expected), atol=1e-5)


def test_loaded_weights_get_no_late_changes():
    tx, params = diloco(ampgrad.master_weights(SGD), eager=True), jnp.ones(2, jnp.bfloat16)
    state = tx.init(params)
    own = state.inner_state._replace(options=state.inner_state.options | {"late": jnp.ones(2)})
    _, state = ampgrad.set_master_params(state._replace(inner_state=own), params, jnp.zeros(2))
    assert_close(state.inner_state.options["late"], 0)


@pytest.mark.slow
def test_eager_replicas_outlive_a_broken_one_and_stay_together():
    grads = jax.tree.map(np.copy, GRADS)
    grads["w"][2, 5], grads["w"][:, 2 * PERIOD :] = NAN, 0
    grads = jax.tree.map(lambda x: np.concatenate([x] + [np.zeros_like(x)] * 3, 1), grads)
    tx = diloco(eager=True, heal=True, codec=ampgrad.quantize(8), fragments=2)
    result = run_replicas(tx, PARAMS, grads, launcher="vmap", direct=True)
    assert np.ptp(result.params["w"][:, -1], 0).max() < 1e-3


def in_rounds(tx, params, grads, rounds, launcher="vmap", state=None, **extra_args):
    def step(params, state, grads, extra_args):
        params, state = stepped(tx, params, grads, state, direct=True, **extra_args)
        return params, state, params

    run, seen = launch(ampgrad.whole_round(step, tx), 4, launcher), []
    state = jax.vmap(tx.init)(params) if state is None else state
    for part in np.split(np.arange(jax.tree.leaves(grads)[0].shape[1]), rounds):
        params, state, each = run(params, state, *at((grads, extra_args), slice(None), part))
        seen.append(each)
    return jax.device_get((params, state, jax.tree.map(lambda *x: np.concatenate(x, 1), *seen)))


SETTINGS = {
    "no delay": {},
    "delay": {"delay": 2, "mix": 0.5},
    "streaming": {"fragments": 2, "delay": 1, "mix": 0.5, "codec": ampgrad.quantize(8)},
    "always in flight": {"fragments": 2, "delay": 2, "mix": 0.5, "fragment_pattern": "strided"},
    "across rounds": {"fragments": 2, "delay": 3, "mix": 0.5},
    "eager": {"eager": True, "fragments": 2, "weighted": True, "reject_outliers": 5},
    "moments": {"delay": 1, "sync_state": {"trace": 2}},
}


WEIGHT = np.abs(normal(2, 4, 6 * PERIOD))


def in_steps(tx, params, grads, state=None, **extra_args):
    result = run_replicas(tx, params, grads, state, "vmap", direct=True, **extra_args)
    return at(result.params, slice(None), -1), result.state


def calls(start, stop, tree=GRADS):
    return at(tree, slice(None), slice(start, stop))


def recording(inner):
    """Adds up the params that it sees, so that a difference at any step shows at the end."""

    def update(updates, total, params):
        return updates, jax.tree.map(lambda x, p: 0.9 * x + p, total, params)

    return optax.chain(optax.GradientTransformation(optax.tree.zeros_like, update), inner)


def assert_same_path(*runs):
    assert_close(*(ampgrad.inner_state(state)[0] for _, state, *_ in runs), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.quick_cases("across rounds", "streaming", "eager")
def test_rounds_give_the_numbers_of_single_steps_and_take_over_from_them(name):
    tx = diloco(recording(optax.sgd(0.5, 0.5)), **SETTINGS[name])
    params, state = in_steps(tx, PARAMS, calls(0, 8), weight=calls(0, 8, WEIGHT))
    rest = {"grads": calls(8, 24), "state": state, "weight": calls(8, 24, WEIGHT)}
    assert_same_path(in_rounds(tx, params, rounds=4, **rest), in_steps(tx, params, **rest))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.exhaustive
def test_rounds_hold_windows_masters_and_frozen_leaves_under_any_launcher(launcher):
    tx = diloco(ampgrad.mixed_precision(recording(SGD), every=2), delay=2, mix=0.5)
    params = optax.tree.cast(PARAMS | {"mask": jnp.full(4, -np.inf)}, jnp.bfloat16)
    grads = GRADS | {"mask": None}
    rounds = in_rounds(tx, params, grads, 3, launcher)
    assert_same_path(rounds, in_steps(tx, params, grads))
    assert (rounds[0]["mask"] == -np.inf).all()
    assert rounds[2]["w"].shape == GRADS["w"].shape


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [diloco(eager=True), diloco(delay=2), ampgrad.local_sgd(SGD, AXIS, PERIOD)]
)
@pytest.mark.quick_cases("tx0")
def test_a_forced_sync_ends_both_alike(tx):
    def finish(params, state):
        params, state = ampgrad.apply_gradients(tx, None, state, params, sync=True)
        return params

    runs = in_rounds(tx, PARAMS, GRADS, 6)[:2], in_steps(tx, PARAMS, GRADS)
    assert_close(*(launch(finish, 4, "vmap")(*run) for run in runs), atol=1e-5)


@pytest.mark.slow
def test_a_round_heals():
    grads = jax.tree.map(np.copy, GRADS)
    grads["b"][1, 5] = NAN
    tx = diloco(ampgrad.average_params(optax.adam(0.1), 0.5), delay=2, heal=True)
    params, state, _ = in_rounds(tx, PARAMS, grads, 6)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state)))
    assert ampgrad.metrics(state)["healed"].tolist() == [0, 1, 0, 0]


@pytest.mark.slow
def test_rounds_agree_on_idle_and_unknown_leaves_on_healing_and_on_the_average():
    tx = ampgrad.average_params(diloco(delay=2, mix=0.5, heal=True), 0.8)
    grads = jax.tree.map(np.copy, GRADS) | {"late": None}
    grads["b"][:, PERIOD:], grads["w"][1, 6] = 0, NAN
    params, state = PARAMS | {"late": jnp.ones(4)}, jax.vmap(tx.init)(PARAMS | {"late": None})
    runs = in_rounds(tx, params, grads, 6, state=state), in_steps(tx, params, grads, state)
    assert_close(runs[0][0], runs[1][0], atol=2e-5)
    assert_close(*(ampgrad.averaged_params(run[1]) for run in runs), atol=2e-5)


@pytest.mark.slow
def test_a_round_does_not_hide_that_every_replica_is_broken(unguarded):
    grads = jax.tree.map(lambda x: NAN * x, calls(0, 2 * PERIOD))
    for inner in SGD, unguarded(SGD):
        tx = ampgrad.local_sgd(inner, AXIS, PERIOD)
        with pytest.raises(RuntimeError, match="4 of 4 replicas"):
            ampgrad.check_health(in_rounds(tx, PARAMS, grads, 2)[1])


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.quick_cases("0")
def test_a_sync_on_a_skipped_step_enters_the_average_and_the_metrics(delay):
    inner = ampgrad.average_params(ampgrad.static_loss_scale(SGD, 1), 0.5)
    tx = ampgrad.local_sgd(inner, AXIS, PERIOD, delay=delay)
    grads = np.tile(np.float32([[1], [2], [3], [6]]), 2 * PERIOD)
    grads[0, PERIOD + delay - 1] = NAN
    params, average = np.zeros((2, 4))
    for step, grad in enumerate(grads.T, 1):
        params, arrives = params - np.nan_to_num(grad), step >= PERIOD and step % PERIOD == delay
        if step % PERIOD == 0:
            mean = np.full(4, params.mean())
        params = mean if arrives else params
        average = (average + params) / 2

    def step(params, state, grad):
        params, state = stepped(tx, params, grad, state, direct=True)
        return params, state, ampgrad.metrics(state)["synced"]

    run, now = launch(ampgrad.whole_round(step, tx), 4, "vmap"), stacked((0.0, tx.init(0.0)))
    for part in np.split(grads, 2, 1):
        *now, synced = run(*now, part)
        assert synced.tolist() == [[False, False, False, True]] * 4
        assert ampgrad.metrics(now[1])["synced"].all()
    assert_close((now[0], ampgrad.averaged_params(now[1])), (params, average))
    assert ampgrad.metrics(now[1])["syncs"].tolist() == [2] * 4


@pytest.mark.exhaustive
def test_a_round_takes_over_a_period_that_was_left_open():
    tx = ampgrad.local_sgd(SGD, AXIS, PERIOD)
    params, state = in_steps(tx, PARAMS, calls(0, 2))
    _, state, seen = in_rounds(tx, params, calls(2, 6), 1, state=state)
    assert_close(seen["b"][:, 0], params["b"].mean() - GRADS["b"][:, 2])
    assert ampgrad.metrics(state)["syncs"].tolist() == [2] * 4


def upstream(jaxpr):
    """For each top-level equation, the indices of those that it waits for."""
    makers, found = {}, []
    for index, eqn in enumerate(jaxpr.eqns):
        direct = {makers[id(x)] for x in eqn.invars if id(x) in makers}
        found.append(direct.union(*(found[maker] for maker in direct)))
        makers |= dict.fromkeys(map(id, eqn.outvars), index)
    return found


@pytest.mark.parametrize(
    ("settings", "overlaps"),
    [
        ({}, False),
        ({"delay": 2}, True),
        ({"delay": 2, "weighted": True, "heal": True, "reject_outliers": 3}, True),
        ({"eager": True}, True),
        ({"eager": True, "weighted": True, "heal": True, "reject_outliers": 3}, True),
    ],
)
def test_the_steps_after_a_sending_do_not_wait_for_it(settings, overlaps):
    tx, mesh = diloco(**settings), make_mesh()
    run = ampgrad.whole_round(lambda p, s, g: stepped(tx, p, g, s, direct=True), tx)
    params = jnp.ones(1000)
    args = ampgrad.replicate((params, tx.init(params), jnp.ones((PERIOD, 1000))), mesh, AXIS)

    def on_block(*args):
        return jax.tree.map(lambda x: x[None], run(*at(args, 0)))

    mapped = jax.shard_map(on_block, mesh=mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS))
    jaxpr = jax.make_jaxpr(mapped)(*args).eqns[-1].params["jaxpr"]
    kinds = [(x.primitive.name, x.outvars[0].aval.size if x.outvars else 0) for x in jaxpr.eqns]
    syncs = {i for i, (name, size) in enumerate(kinds) if "psum" in name and size >= 1000}
    scan = [name for name, _ in kinds].index("scan")
    assert syncs
    assert syncs.isdisjoint(upstream(jaxpr)[scan])
    assert (min(syncs) < scan) == overlaps  # Otherwise it ends its own round.


def test_mistakes_are_named():
    def step(params, state, grads):
        return params, state

    for tx, named in [
        (SGD, "no local SGD"),
        (ampgrad.local_sgd(SGD, AXIS, lambda _: 4), "`period`"),
        (ampgrad.adaptive_local_sgd(SGD, AXIS, 4), "`period`"),
        (diloco(ampgrad.accumulate(SGD, lambda _: 2)), "`every`"),
        (diloco(warmup_steps=2), "warmup_steps"),
    ]:
        with pytest.raises(ValueError, match=named):
            ampgrad.whole_round(step, tx)
    with pytest.raises(ValueError, match="takes 4 calls"):
        in_rounds(diloco(), PARAMS, GRADS, 2)
    run = ampgrad.whole_round(lambda params, state, _: (state, params), diloco())
    with pytest.raises(TypeError, match="in that order"):
        launch(run, 4, "vmap")(PARAMS, jax.vmap(diloco().init)(PARAMS), calls(0, PERIOD))
    with pytest.raises(ValueError, match="cannot pass `sync`"):
        in_rounds(diloco(), PARAMS, GRADS, 6, sync=WEIGHT > 1)
    with pytest.raises(ValueError, match=r"fragments=1000000000 .* to 1024"):
        ampgrad.diloco(SGD, AXIS, 10**9, fragments=10**9)
    with pytest.raises(ValueError, match="always one period"):
        diloco(eager=True, delay=1)
    diloco(eager=True, delay=PERIOD)
    with pytest.raises(ValueError, match="Remove anchor_dtype"):
        diloco(eager=True, anchor_dtype=jnp.bfloat16)
