"""DiLoCo, SlowMo, streaming, DES-LOC and QSR, each against its equations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ampgrad
from tests.support import (
    AXIS,
    INF,
    LAUNCHERS,
    NAN,
    SGD,
    assert_close,
    assert_same_bits,
    at,
    normal,
    run_replicas,
    stacked,
)

STEPS = 14
START = normal(0, 4, 3)  # Four stacked layers.
GRADS = normal(1, 4, STEPS, 4, 3) / 4


def train(tx, grads=GRADS, **options):
    return run_replicas(tx, stacked(START), grads, **options)


def streaming_diloco(period, fragments=1, delay=0, mix=0.0, rate=0.7, momentum=0.9):
    params, anchor, speed = np.stack([START] * 4), START.copy(), np.zeros_like(START)
    history = []
    for t in range(1, STEPS + 1):
        params = params - GRADS[:, t - 1]
        for p, rows in enumerate(np.split(np.arange(4), fragments)):
            offset = -(-(p + 1) * period // fragments)
            if t >= offset and (t - offset) % period == 0:
                delta = (anchor[rows] - params[:, rows]).mean(0)
                speed[rows] = momentum * speed[rows] + delta
                anchor[rows] -= rate * (delta + momentum * speed[rows])
            if t - delay >= offset and (t - delay - offset) % period == 0:
                params[:, rows] = mix * params[:, rows] + (1 - mix) * anchor[rows]
        history.append(params)
    return np.stack(history, 1), anchor


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fragments": 2},
        {"fragments": 4, "delay": 2, "mix": 0.5},
        {"delay": 4},
        {"mix": 0.25},
    ],
    ids=str,
)
def test_diloco_and_its_streaming_form(settings):
    result = train(ampgrad.diloco(SGD, AXIS, 5, **settings))
    params, anchor = streaming_diloco(5, **settings)
    assert_close(result.params, params, atol=1e-5)
    anchors = ampgrad.anchor_params(result.state, result.params[:, -1])
    assert_close(anchors[0], anchor, atol=1e-5)
    assert (anchors == anchors[0]).all()
    assert np.flatnonzero(result.metrics["synced"][0]).tolist() == [4, 9]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS[1:])
@pytest.mark.quick_cases("shard_map")
def test_every_launcher_streams_alike(launcher):
    settings = {"fragments": 2, "delay": 1, "mix": 0.5}
    tx = ampgrad.diloco(SGD, AXIS, 4, codec=ampgrad.quantize(8), **settings)
    assert_close(train(tx, launcher=launcher).params, streaming_diloco(4, **settings)[0], atol=0.03)


@pytest.mark.parametrize("settings", [{}, {"outer": SGD}], ids=["plain", "outer"])
@pytest.mark.parametrize(("fragments", "mix"), [(1, 0.0), (2, 0.5)])
def test_an_outer_sgd_of_rate_one_is_plain_averaging(settings, fragments, mix):
    result = train(ampgrad.local_sgd(SGD, AXIS, 4, fragments=fragments, mix=mix, **settings))
    expected, _ = streaming_diloco(4, fragments, mix=mix, rate=1, momentum=0)
    assert_close(result.params, expected, atol=1e-5)
    assert ("anchor" in result.state.options) == bool(settings)


@pytest.mark.slow
def test_each_fragment_has_its_own_outer_state():
    result = train(ampgrad.local_sgd(SGD, AXIS, 4, outer=optax.adam(0.1), fragments=2))
    found = [(x["outer.0.count"][0], x["outer.0.mu"].shape) for x in result.state.options["outer"]]
    assert found == [(4, (4, 2, 3)), (3, (4, 2, 3))]


@pytest.mark.slow
def test_optax_tree_get_finds_only_the_inner_optimizers_fields():
    tx = ampgrad.local_sgd(optax.adam(0.1), AXIS, 4, outer=optax.adam(0.1))
    assert optax.tree.get(train(tx).state, "count").tolist() == [STEPS] * 4


def test_the_outer_optimizer_sees_the_params_names_and_the_anchor():
    outer = optax.chain(optax.add_decayed_weights(0.5, {"a": True, "b": False}), SGD)
    ones = dict.fromkeys("ab", jnp.ones(2))
    result = run_replicas(ampgrad.local_sgd(SGD, AXIS, 1, outer=outer), ones, at(ones, ..., None))
    assert_close(at(result.params, 0, 0), {"a": -0.5, "b": 0})


@pytest.mark.slow
def test_slowmo_follows_the_inner_rate():
    rate = optax.linear_schedule(1.0, 0.0, 11)
    tx = ampgrad.slowmo(optax.sgd(rate), AXIS, 3, learning_rate=rate, outer_learning_rate=0.8)
    params, anchor, speed = np.stack([START] * 4), START, 0
    for t in range(12):
        params = params - (1 - t / 11) * GRADS[:, t]
        delta = (anchor - params).mean(0)
        if t in (2, 5, 8):
            speed = 0.5 * speed + delta / (1 - t / 11)
            params[:] = anchor = anchor - 0.8 * (1 - t / 11) * speed
    # The last sync is at a rate of 0.
    assert_close(train(tx).params[0, 11], anchor - 0.8 * delta, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fragments", [1, 2])
def test_des_loc_averages_each_moment_at_its_own_period(fragments):
    adam = ampgrad.mixed_precision(optax.adam(0.1, 0.5, 0.75))
    tx = ampgrad.local_sgd(adam, AXIS, 2, fragments=fragments, sync_state={"mu": 2, "nu": 3})
    params, (mu, nu) = np.stack([START] * 4), np.zeros((2, 4, 4, 3))
    for t in range(1, STEPS + 1):
        mu, nu = 0.5 * mu + 0.5 * GRADS[:, t - 1], 0.75 * nu + 0.25 * GRADS[:, t - 1] ** 2
        params = params - 0.1 * mu / (1 - 0.5**t) / np.sqrt(nu / (1 - 0.75**t))
        for p, rows in enumerate(np.split(np.arange(4), fragments)):
            for x, period in (params, 2), (mu, 4), (nu, 6):
                if (t + fragments - 1 - p) % period == 0:
                    x[:, rows] = x[:, rows].mean(0)
    result = train(tx)
    assert_close(result.params[:, -1], params, atol=1e-5)
    assert_close([optax.tree.get(result.state, field) for field in ("mu", "nu")], [mu, nu])


def test_the_moments_of_local_params_stay_local():
    mask = {"trace": True, "expert": False}  # A param may be named like a field.
    tx = ampgrad.local_sgd(optax.trace(0.5), AXIS, 1, mask=mask, sync_state={"trace": 1})
    result = run_replicas(
        tx, dict.fromkeys(mask, jnp.zeros(2)), dict.fromkeys(mask, np.float32([[1], [3]]))
    )
    assert_close(
        result.state.inner_state.trace, {"trace": np.array([2, 2]), "expert": np.array([1, 3])}
    )


@pytest.mark.slow
def test_the_quadratic_rule_is_read_at_the_start_of_each_period():
    rate = optax.warmup_cosine_decay_schedule(0.0, 0.1, 10, 100)
    rule = ampgrad.quadratic_sync_rule(rate, 0.12, min_period=2, warmup_steps=10, total_steps=100)
    syncs = [0]
    while (t := syncs[-1]) < 100:
        syncs.append(t + min(max(2, int((0.12 / float(rate(max(t, 10)))) ** 2)), 100 - t))
    result = run_replicas(ampgrad.local_sgd(SGD, AXIS, rule), jnp.zeros(2), jnp.ones((2, 100)))
    assert (np.flatnonzero(result.metrics["synced"][0]) + 1).tolist() == syncs[1:]
    assert len(set(np.diff(syncs))) > 4
    assert ampgrad.quadratic_sync_rule(rate, 0.12)(100) == 2**30  # At a rate of 0.


STREAMING = {"fragments": 2, "delay": 3, "mix": 0.5}


@pytest.mark.slow
def test_a_forced_sync_closes_the_window_and_leaves_all_replicas_on_the_anchor():
    tx = ampgrad.diloco(ampgrad.accumulate(SGD, 2), AXIS, 4, **STREAMING)
    result = train(tx, GRADS[:, :11], sync=stacked(np.arange(11) == 10))
    assert_close(result.params[:, -1], ampgrad.anchor_params(result.state, result.params[:, -1]))
    assert (np.ptp(result.params[:, -2], axis=0) > 1e-3).all()
    assert [result.metrics[key][0, -1] for key in ("synced", "windows", "syncs")] == [True, 6, 2]
    assert not optax.tree.get(result.state, "wait").any()


@pytest.mark.slow
def test_warm_up_syncs_everything_at_once():
    result = train(ampgrad.diloco(SGD, AXIS, 4, warmup_steps=3, **STREAMING))
    assert_close(result.params[:, :3], streaming_diloco(1)[0][:, :3], atol=1e-5)


@pytest.mark.slow
def test_an_adaptive_period_may_fall_below_the_fragments_and_the_delay():
    tx = ampgrad.adaptive_local_sgd(SGD, AXIS, 4, rule="adacomm", fragments=4, delay=2)
    result = train(tx, value=stacked(100.0 ** -np.arange(STEPS, dtype=np.float32)))
    assert result.metrics["period"][0, 3:].tolist() == [1] * (STEPS - 3)
    expected = result.params[:, 3].mean(0) - GRADS[:, 4:].mean(0).cumsum(0)
    assert_close(result.params[:, 4:], stacked(expected), atol=1e-5)


@pytest.mark.slow
def test_a_forced_sync_keeps_the_steps_since_a_sending():
    tx, last = ampgrad.local_sgd(SGD, AXIS, 4, delay=3), stacked(np.arange(6) == 5, 2)
    assert run_replicas(tx, jnp.zeros(2), jnp.ones((2, 6)), sync=last).params[0, -1] == -6


@pytest.mark.slow
def test_weights_loaded_after_init_become_the_anchor():
    tx = ampgrad.diloco(ampgrad.mixed_precision(SGD), AXIS, 2)
    state, sevens = stacked(tx.init(jnp.float16(1))), jnp.full(4, 7, jnp.float16)
    assert ampgrad.anchor_params(state, sevens).tolist() == [7] * 4
    assert run_replicas(tx, sevens, jnp.zeros((4, 4)), state).params.tolist() == [[7] * 4] * 4


@pytest.mark.slow
def test_replicas_that_start_apart_are_averaged_or_reported():
    params, zeros = [[1.0], [3.0]], jnp.zeros((2, 4, 1))
    result = run_replicas(ampgrad.diloco(SGD, AXIS, 2), params, zeros)
    assert result.params[..., 0].tolist() == [[1, 2, 2, 2], [3, 2, 2, 2]]
    ampgrad.check_health(result.state)
    with pytest.raises(RuntimeError, match="started from different params"):
        ampgrad.check_health(
            run_replicas(ampgrad.diloco(SGD, AXIS, 2, codec="bf16"), params, zeros).state
        )


@pytest.mark.slow
def test_differences_that_sum_to_zero_are_seen_also_beside_a_dead_replica():
    params = [[1.0, -1.0], [3.0, -3.0], [NAN, 0.0]]
    result = run_replicas(ampgrad.diloco(SGD, AXIS, 1), params, jnp.zeros((3, 1, 2)))
    assert result.params[:2, 0].tolist() == [[2, -2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("codec", [None, ampgrad.quantize(8)], ids=["plain", "quantized"])
@pytest.mark.quick_cases("quantized")
def test_a_non_finite_replica_poisons_nothing(codec, unguarded):
    inner = unguarded(optax.sgd(1.0, 0.5))
    tx = ampgrad.diloco(inner, AXIS, 2, codec=codec, sync_state={"trace": 1})
    grads = GRADS.copy()
    grads[3, 0, 0, 0] = NAN
    result = train(tx, grads)
    others = run_replicas(tx, stacked(START, 3), GRADS[:3], launcher="vmap")
    assert_close(result.params[:3], others.params, atol=0.1 if codec else 1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.state.options))
    assert (result.state.options["anchor"] == result.state.options["anchor"][0]).all()
    assert result.metrics["live_replicas"][:, -1].tolist() == [3] * 4


@pytest.mark.slow
@pytest.mark.parametrize("codec", [None, ampgrad.quantize(4)], ids=["plain", "quantized"])
def test_with_no_live_replica_the_anchor_and_outer_state_stand_still(codec, unguarded):
    tx, grads = ampgrad.diloco(unguarded(SGD), AXIS, 2, codec=codec), GRADS.copy()
    grads[:, 2] = INF
    assert_same_bits(train(tx, grads).state.options, train(tx, grads[:, :2]).state.options)


@pytest.mark.slow
def test_frozen_integer_and_local_leaves_are_left_alone():
    mask = {"w": True, "frozen": True, "index": True, "expert": False}
    tx = ampgrad.diloco(SGD, AXIS, 2, mask=mask, fragments=2, codec=ampgrad.quantize(8))
    params = stacked(dict.fromkeys(mask, START) | {"index": 3})
    grads = {"w": GRADS, "frozen": None, "index": jnp.zeros((4, STEPS)), "expert": GRADS}
    result = run_replicas(tx, params, grads)
    final = at(result.params, slice(None), -1)
    assert_close([final["frozen"], final["index"]], [params["frozen"], 3])
    assert_close(final["expert"], START - GRADS.sum(1), atol=1e-5)
    assert_same_bits(ampgrad.anchor_params(result.state, final)["expert"], final["expert"])
    assert result.state.options["anchor"]["expert"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fragments": 5}, "fragments=5 is above period=4"),
        ({"fragments": 0}, "fragments=0"),
        ({"delay": 4}, "delay=4 is not below period=4"),
        ({"mix": 1}, "mix=1"),
        ({"outer": optax.sgd}, "outer=.*Call it first"),
        ({"codec": jnp.float16}, "underflow in fp16"),
        ({"codec": 8}, "codec=8"),
        ({"sync_state": ["mu"]}, "sync_state=.* is not a dict"),
        ({"sync_state": {"mu": 0}}, r"sync_state\['mu'\]=0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_settings_are_refused_at_construction(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ampgrad.local_sgd(SGD, AXIS, 4, **settings)


def test_settings_that_do_not_fit_the_params_or_state_are_named():
    adam, params = optax.adam(0.1), {"a": jnp.ones(2), "b": jnp.ones(1)}
    for tx, message in [
        (ampgrad.local_sgd(adam, AXIS, 4, fragments=4), "fragments=4 is more than the 3 shared"),
        (ampgrad.local_sgd(adam, AXIS, 4, sync_state={"count": 1}), r"It has \['mu', 'nu'\]"),
        (ampgrad.local_sgd(ampgrad.diloco(adam, "fast"), "slow", 4), "inside another local_sgd"),
        (
            ampgrad.local_sgd(
                optax.flatten(adam), AXIS, 4, mask={"a": True, "b": False}, sync_state={"mu": 1}
            ),
            "cannot tell which part",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            tx.init(params)
    masked = ampgrad.diloco(SGD, AXIS, mask={"a": True, "b": False}).init(params)
    with pytest.raises(ValueError, match=r"other settings \(mask\)"):
        run_replicas(
            ampgrad.diloco(SGD, AXIS), stacked(params), stacked(stacked(params)), stacked(masked)
        )
    plain = train(ampgrad.local_sgd(SGD, AXIS, 4))
    with pytest.raises(ValueError, match="holds no anchor"):
        ampgrad.anchor_params(plain.state, plain.params[:, -1])
    with pytest.raises(ValueError, match=r"other settings \(outer, codec or delay; outer\)"):
        train(ampgrad.diloco(SGD, AXIS, 4), state=plain.state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (ampgrad.local_sgd, {"delay": 1, "mix": 0.5}),
        (ampgrad.diloco, {"outer_learning_rate": 0.5}),
        (ampgrad.slowmo, {}),
    ],
)
@pytest.mark.quick_cases("diloco")
def test_settings_may_be_injected(factory, settings):
    injected = optax.inject_hyperparams(factory)(inner=SGD, axis_name=AXIS, period=3, **settings)
    assert_close(train(injected).params, train(factory(SGD, AXIS, 3, **settings)).params, atol=1e-5)


def test_with_nothing_shared_the_anchor_params_are_the_params():
    assert ampgrad.anchor_params(ampgrad.diloco(SGD, AXIS, mask=False).init(1.0), 3.0) == 3


def test_a_moment_that_overflowed_on_a_live_replica_is_left_out_of_its_average(unguarded):
    tx = ampgrad.local_sgd(unguarded(optax.adam(0.1)), AXIS, 1, sync_state={"nu": 1})
    result = run_replicas(tx, [0.0, 0.0], [[1e21], [2.0]], launcher="vmap")
    assert result.metrics["live_replicas"].tolist() == [[2], [2]]
    assert_close(optax.tree.get(result.state, "nu"), np.full(2, 0.004))
