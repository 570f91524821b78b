"""Replicas as threads, with the real store and the real transfer between them."""

import functools
import logging
import threading
import time

import jax
import jax.numpy as jnp
import optax
import pytest

import ampgrad
from benchmarks.common.clusters import find_free_port
from tests.elastic.support import (
    DATA,
    INNER,
    PARAMS,
    TX,
    assert_one_model,
    compiled_step,
    finished_on_mesh,
    join,
    on_mesh,
    replica,
    said,
    side_by_side,
    step,
    train,
)
from tests.support import AXIS, NAN, assert_close, assert_same_bits, at, make_mesh


@pytest.fixture(params=["folder", "etcd"])
def address(request, tmp_path):
    return request.getfixturevalue("etcd").address if request.param == "etcd" else tmp_path / "run"


@pytest.mark.slow
@pytest.mark.quick_cases("folder")
def test_in_lockstep_the_numbers_are_those_of_a_mesh(address):
    tx = ampgrad.diloco(INNER, AXIS, 4, fragments=2, delay=3, mix=0.5, weighted=True)
    settings = {"min_replicas": 3, "lockstep": True}
    results = side_by_side(*(replica(address, i, 12, tx, **settings) for i in range(3)))
    assert_one_model(results)
    history, state = on_mesh(tx, PARAMS, DATA)
    expected, _ = at(finished_on_mesh(tx, at(history, slice(None), -1), state), 0)
    assert_close(results[0][0], expected, atol=1e-5)
    assert (results[0][2].rounds, results[0][2].members) == (7, (0, 1, 2))


@pytest.mark.slow
def test_between_syncs_it_returns_what_it_was_given(tmp_path):
    tx = ampgrad.diloco(ampgrad.accumulate(INNER, 2), AXIS, 3)
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    with join(tmp_path, tx, jax.tree.map(jnp.copy, PARAMS)) as run:
        now, untouched = run.start(), []
        for call in range(12):
            stepped = donating(*now, at(DATA, 0, call))
            now = run.exchange(*stepped)
            untouched.append(now[1] is stepped[1])
    assert untouched == ([True] * 5 + [False]) * 2


def test_several_steps_between_two_calls_sync_on_time(tmp_path):
    with join(tmp_path, TX) as run:
        now, rounds = run.start(), []
        for call in range(4):
            for offset in range(2):
                now = compiled_step(TX)(*now, at(DATA, 0, 2 * call + offset))
            now = run.exchange(*now)
            rounds.append((run.steps, run.rounds))
    assert rounds == [(2, 0), (4, 1), (6, 1), (8, 2)]


@pytest.mark.slow
def test_a_slow_replica_follows_the_clock_and_schedule_of_a_fast_one(tmp_path):
    rate = optax.linear_schedule(0.25, 0.1, 100)
    inner = optax.chain(optax.sgd(rate), optax.inject_hyperparams(optax.scale)(lambda _: 1.0))
    tx, taken = ampgrad.diloco(inner, AXIS, 50, weighted=True), []
    slow = replica(tmp_path, 1, 150, tx, lambda run: taken.append(time.sleep(0.2)))
    results = side_by_side(replica(tmp_path, 0, 150, tx), slow)
    assert_one_model(results)
    assert len(taken) < 100
    counts = [x for x in jax.tree.leaves(ampgrad.inner_state(results[1][1])) if x.dtype == "int32"]
    assert counts == [150] * 3


@pytest.mark.slow
@pytest.mark.quick_cases("etcd")
def test_below_the_quorum_it_waits_and_a_newcomer_fetches_the_state(address, caplog):
    def leaves_early():
        with join(address, TX, min_replicas=2, replica=1) as run:
            train(run, TX, run.start(), at(DATA, 1), 4)
            run.close()
        said(caplog, "Replica 0 waits for a quorum: 1 of min_replicas=2 are training")
        other_params = jax.tree.map(jnp.ones_like, PARAMS)
        with join(address, TX, other_params, min_replicas=2, replica=2) as run:
            now = run.start()
            assert run.rounds == 1
            return *run.finish(*train(run, TX, now, at(DATA, 2), 12)), run

    results = side_by_side(replica(address, 0, 12), leaves_early)
    assert_one_model(results)
    assert results[0][2].members == (0, 2)


# A stalled replica still collects 9 rounds, and its peer keeps at most 8 more. So 24 are too many
# to replay, however the two are timed.
@pytest.mark.slow
@pytest.mark.parametrize(("missed", "fetches"), [(1, False), (24, True)])
def test_a_stalled_replica_replays_a_round_or_fetches_the_state(tmp_path, caplog, missed, fetches):
    caplog.set_level(logging.INFO, "ampgrad.elastic")
    may_wake, is_back, stalled_at = threading.Event(), threading.Event(), []

    def stalls(run):
        if 1 in run.members and 0 in run.members and not stalled_at:
            stalled_at.append(run.rounds)
            assert may_wake.wait(60)
        elif stalled_at and len(run.members) == 2 and run.rounds > stalled_at[0]:
            is_back.set()

    def trains(number, before_step):
        with join(tmp_path, TX, grace=1, replica=number) as run:
            now, last = run.start(), None
            while last is None or run.rounds < last:
                now = train(run, TX, now, at(DATA, number), run.steps + 1, before_step)
                if is_back.is_set():
                    last = last or stalled_at[0] + missed + 10
            return *run.finish(*now), run

    def goes_on(run):
        if stalled_at and run.rounds >= stalled_at[0] + missed and not may_wake.is_set():
            caplog.clear()
            may_wake.set()
        time.sleep(0.03)

    results = side_by_side(lambda: trains(0, goes_on), lambda: trains(1, stalls))
    assert_one_model(results)
    assert ("Replica 1 enters" in caplog.text) == fetches
    assert "Replica 1 missed round" in caplog.text


@pytest.mark.slow
def test_a_replica_with_other_bits_is_left_out_and_repaired(tmp_path, caplog):
    def faulty():
        with join(tmp_path, TX, min_replicas=3, replica=2) as run:
            params, state = train(run, TX, run.start(), at(DATA, 2), 4)
            anchor = state.options["anchor"]
            state.options["anchor"] = anchor | {"b": jnp.nextafter(anchor["b"], 9)}
            return *run.finish(*train(run, TX, (params, state), at(DATA, 2), 12)), run

    results = side_by_side(*(replica(tmp_path, i, 12, min_replicas=3) for i in range(2)), faulty)
    assert_one_model(results)
    assert "Replica 2 has another anchor" in caplog.text


@pytest.mark.slow
def test_a_healed_replica_fetches_sound_moments(tmp_path):
    tx = ampgrad.diloco(optax.adam(0.1), AXIS, 4, heal=True)

    def breaks():
        data = jax.tree.map(lambda x: x.copy(), at(DATA, 1))
        data["goal"]["w"][0] = NAN
        with join(tmp_path, tx, min_replicas=2, replica=1) as run:
            now = train(run, tx, run.start(), data, 1)
            now = train(run, tx, now, at(DATA, 1), 4)
            assert optax.tree.get(now[1], "nu")["w"].min() > 0
            return *run.finish(*train(run, tx, now, at(DATA, 1), 12)), run

    results = side_by_side(replica(tmp_path, 0, 12, tx), breaks)
    assert_one_model(results)
    assert ampgrad.metrics(results[1][1])["healed"] == 1


@pytest.mark.slow
def test_when_all_have_died_the_newest_checkpoint_goes_on(tmp_path):
    def until_death(number):
        with join(tmp_path, TX, min_replicas=2, lockstep=True) as run:
            old = train(run, TX, run.start(), at(DATA, number), 4)
            new = train(run, TX, old, at(DATA, number), 8)
            train(run, TX, new, at(DATA, number), 12)
            run.close()
            return old, new

    (old, _), (_, new) = side_by_side(lambda: until_death(0), lambda: until_death(1))
    results = side_by_side(replica(tmp_path, 0, 8, saved=old), replica(tmp_path, 1, 8, saved=new))
    assert_one_model(results)
    assert_same_bits(results[0][0], new[0])


@pytest.mark.slow
def test_a_checkpoint_is_not_overwritten_by_a_replica_that_began_afresh(tmp_path):
    saved = replica(tmp_path / "first", 0, 400, min_replicas=1)()[:2]
    has_started = threading.Event()

    def afresh(run):
        has_started.set()
        time.sleep(0.5 if run.steps < 400 else 0)

    def returns():
        assert has_started.wait(60)
        with join(tmp_path / "second", TX) as run:
            assert_same_bits((now := run.start(saved))[0], saved[0])
            return *run.finish(*now), run

    fresh = replica(tmp_path / "second", 0, 400, before_step=afresh, min_replicas=1)
    assert_one_model(side_by_side(fresh, returns))


@pytest.mark.slow
def test_a_straggler_ends_with_the_model_of_those_who_finished(tmp_path, caplog):
    def stalls(run):
        if run.steps == 5:
            assert has_left.wait(60)

    def leaves():
        result = replica(tmp_path, 0, 4, grace=0.5, lockstep=True)()
        has_left.set()
        return result

    has_left = threading.Event()
    assert_one_model(side_by_side(leaves, replica(tmp_path, 1, 12, TX, stalls, lockstep=True)))
    assert "Replica 1 no longer syncs" in caplog.text


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.quick_cases("3")
@pytest.mark.exhaustive
def test_a_plain_loop_over_batches_ends_on_every_replica(tmp_path, delay):
    tx = ampgrad.diloco(INNER, AXIS, 4, delay=delay)

    def loop(seconds):
        with join(tmp_path, tx, min_replicas=2, grace=3) as run:
            now = run.start()
            for index in range(12):
                time.sleep(seconds)
                now = run.exchange(*compiled_step(tx)(*now, at(DATA, 0, index)))
            return run.rounds, run.steps

    fast, slow = side_by_side(lambda: loop(0), lambda: loop(0.1))
    assert (fast, slow[0]) == ((2 if delay else 3, 12), 3)
    assert slow[1] > 12


@pytest.mark.slow
def test_a_replica_may_be_several_devices(tmp_path):
    def on_three_devices():
        mesh = make_mesh((3,))
        mapped = ampgrad.per_replica(functools.partial(step, TX), mesh, AXIS)
        with join(tmp_path, TX, min_replicas=2) as run:
            now = ampgrad.replicate(run.start(), mesh, AXIS)
            while run.steps < 8:
                now = run.exchange(*mapped(*now, at(DATA, slice(None), run.steps)))
            return *jax.device_get(ampgrad.unreplicate(run.finish(*now))), run

    assert_one_model(side_by_side(replica(tmp_path, 0, 8), on_three_devices))


OTHERS = {
    r"param w is float32\[8, 2\], shared here, and is float32\[8, 24\], shared in the run": (
        TX,
        PARAMS | {"w": jnp.zeros((8, 2))},
    ),
    r"param c is float32\[\], shared here, and is absent": (TX, PARAMS | {"c": jnp.zeros(())}),
    "period is 5 here, and is 4 in the run": (ampgrad.diloco(INNER, AXIS, 5, outer_momentum=0.5),),
    "outer has 0.9 here, and has 0.5 in the run": (ampgrad.diloco(INNER, AXIS, 4),),
    "optimizer has -0.125 here, and has -0.25 in the run": (
        ampgrad.diloco(optax.sgd(0.125, momentum=0.5), AXIS, 4, outer_momentum=0.5),
    ),
    "outer has -0.1 here": (ampgrad.local_sgd(INNER, AXIS, 4, outer=optax.sgd(jnp.asarray(0.1))),),
    "optimizer has .* here": (
        ampgrad.diloco(optax.sgd(lambda i: jnp.arange(3.0)[i], 0.5), AXIS, 4, outer_momentum=0.5),
    ),
    "codec is 16 bits": (ampgrad.diloco(INNER, AXIS, 4, outer_momentum=0.5, codec="bf16"),),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_another_model_or_setting_is_refused_with_the_difference(tmp_path, difference):
    with join(tmp_path, TX), pytest.raises(ValueError, match=difference):
        join(tmp_path, *OTHERS[difference])


@pytest.mark.slow
def test_wrong_calls_name_their_fix(tmp_path):
    wrong = {
        "etcd://host:port/name": {"address": "gs://bucket/run"},
        "Start it": {"address": f"etcd://127.0.0.1:{find_free_port()}/run"},
        "an IP address of this machine": {"listen": "127.0.0.1:7000"},
        "names no one address": {"listen": "0.0.0.0"},
        "min_replicas=0": {"min_replicas": 0},
        "grace=0": {"grace": 0},
    }
    for fix, settings in wrong.items():
        with pytest.raises((ValueError, OSError), match=fix):
            join(**{"address": tmp_path, "tx": TX} | settings)
    with join(tmp_path, TX) as run:
        with pytest.raises(RuntimeError, match=r"before start\(\)"):
            run.exchange(*run.initial())
        before = train(run, TX, run.start(), at(DATA, 0), 3)
        train(run, TX, before, at(DATA, 0), 4)
        with pytest.raises(ValueError, match=r"Step on what exchange\(\) returned"):
            train(run, TX, before, at(DATA, 0), 8)
    with (
        join(tmp_path / "alone", TX, min_replicas=2, timeout=0.1) as run,
        pytest.raises(TimeoutError, match="1 of min_replicas=2 have joined"),
    ):
        run.start()
