"""Whose state a run goes on with, and that it says so whenever training is lost."""

import threading
import time

import jax
import jax.numpy as jnp
import optax
import pytest

import ampgrad
from ampgrad.elastic import _message, _replica
from tests.elastic.support import (
    INNER,
    PARAMS,
    batches,
    compiled_step,
    join,
    on_mesh,
    side_by_side,
    train,
)
from tests.support import AXIS, assert_close, assert_same_bits, at

TX = ampgrad.diloco(INNER, AXIS, 4, outer_momentum=0.5)
DATA = at(batches(1, 12), 0)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 8])
@pytest.mark.quick_cases("2")
def test_a_state_adopted_from_a_mesh_wins_over_a_fresh_one(tmp_path, steps):
    history, state = at(on_mesh(TX, PARAMS, batches(2, steps)), 0)
    params = at(history, -1)

    def adopts():
        with join(tmp_path, TX, min_replicas=2) as run:
            return run.start((params, ampgrad.adopt(run.initial()[1], state))), run.rounds

    def comes_fresh():
        time.sleep(0.5)
        with join(tmp_path, TX, jax.tree.map(jnp.ones_like, PARAMS), min_replicas=2) as run:
            return run.start(), run.rounds

    for (_, started), rounds in side_by_side(adopts, comes_fresh):
        assert (started.steps, rounds) == (steps, steps // 4)
        assert_same_bits(started.options["anchor"], state.options["anchor"])


@pytest.mark.slow
def test_a_fragment_in_flight_on_a_mesh_is_not_adopted_silently():
    tx = ampgrad.diloco(INNER, AXIS, 4, delay=2)
    _, state = at(on_mesh(tx, PARAMS, batches(2, 5)), 0)
    with pytest.raises(ValueError, match="a fragment that has not arrived"):
        ampgrad.adopt(ampgrad.elastic.Halves(tx, PARAMS).init(PARAMS), state)


@pytest.mark.slow
@pytest.mark.parametrize("saved_at", [4, 8])
@pytest.mark.quick_cases("4")
def test_a_checkpoint_within_a_delay_resumes_as_if_unbroken(tmp_path, saved_at):
    tx = ampgrad.diloco(INNER, AXIS, 4, delay=2, mix=0.5)
    with join(tmp_path / "whole", tx) as run:
        saved = train(run, tx, run.start(), DATA, saved_at)
        whole = run.finish(*train(run, tx, saved, DATA, 12))
    with join(tmp_path / "resumed", tx) as run:
        now = run.exchange(*run.start(saved))
        for index in range(saved_at, 12):
            now = run.exchange(*compiled_step(tx)(*now, at(DATA, index)))
        resumed = run.finish(*now)
    assert run.rounds == 3
    assert_close(resumed[0], whole[0])


@pytest.mark.slow
def test_beginning_behind_the_run_is_warned_of(tmp_path, caplog):
    for warned in False, True:
        with join(tmp_path, TX, replica=7) as run:
            train(run, TX, run.start(), DATA, 4)
        assert ("Replica 7 goes on from round 0, since nobody has" in caplog.text) == warned


@pytest.mark.slow
def test_a_replica_that_sleeps_through_the_end_does_not_train_on_alone(tmp_path):
    with join(tmp_path, TX, grace=0.2) as sleeper:
        asleep = sleeper.start()
        with join(tmp_path, TX, grace=0.2, timeout=30) as run:
            run.finish(*train(run, TX, run.start(), DATA, 8))
        with pytest.raises(RuntimeError, match="The others finished at round 2"):
            train(sleeper, TX, asleep, DATA, 8)


@pytest.mark.exhaustive
def test_ending_after_other_rounds_is_warned_of(tmp_path, caplog):
    def ends_at(steps, **settings):
        with join(tmp_path, TX, grace=2, **settings) as run:
            now = run.start()
            together.wait(60)
            run.finish(*train(run, TX, now, DATA, steps, lambda _: time.sleep(0.02)))

    together = threading.Barrier(2)
    side_by_side(lambda: ends_at(4, timeout=2), lambda: ends_at(400))
    assert "ends after 100 rounds, and another after" in caplog.text


def test_other_frozen_params_are_refused(tmp_path):
    tx = ampgrad.diloco(ampgrad.accumulate(INNER, 1, trainable={"b": False, "w": True}), AXIS, 4)
    with join(tmp_path, tx, grace=0.2) as first:
        first.start()
        other = join(tmp_path, tx, PARAMS | {"b": PARAMS["b"] + 1})
        with other, pytest.raises(ValueError, match="Load the same frozen weights"):
            other.start()


@pytest.mark.exhaustive
def test_a_newcomer_catches_up_when_a_snapshot_takes_many_rounds(tmp_path, monkeypatch):
    tx = ampgrad.diloco(optax.adam(0.1), AXIS, 1, codec=ampgrad.sparsify(1 / 256), weighted=True)
    params = {"w": jnp.zeros(2**14)}
    data, has_joined = at(batches(1, 2, params), 0), threading.Event()
    snapshot_size, allocate = _replica.Replica(tx, params).snapshot_size, _message.allocate

    def slowly(size):
        time.sleep(1.5 * (size == snapshot_size))
        return allocate(size)

    def trains(after, first_params):
        time.sleep(after)
        with join(tmp_path, tx, first_params, grace=0.3) as run:
            now, end = run.start(), time.monotonic() + 60
            while not has_joined.is_set() and time.monotonic() < end:
                now = run.exchange(*compiled_step(tx)(*now, at(data, 0)))
                time.sleep(0.03)
                if len(run.members) == 2:
                    has_joined.set()
            run.close()

    monkeypatch.setattr(_message, "allocate", slowly)
    side_by_side(lambda: trains(0, params), lambda: trains(1, {"w": params["w"] + 1}))
    assert has_joined.is_set()


def test_a_leap_leaves_the_schedule_inside_multi_steps_alone():
    inner = optax.MultiSteps(optax.sgd(optax.constant_schedule(0.1)), 4).gradient_transformation()
    replica = _replica.Replica(ampgrad.diloco(inner, AXIS, 50), PARAMS)
    _, state = replica.skip_to((PARAMS, replica.init(PARAMS)), 40)
    assert (state.steps, optax.tree.get(state, "count")) == (40, 0)


@pytest.mark.slow
def test_a_float64_mean_keeps_its_bits():
    with jax.enable_x64():
        tx, start = ampgrad.local_sgd(optax.sgd(1.0), AXIS, 1), jnp.zeros((), jnp.float64)
        halves = ampgrad.elastic.Halves(tx, start)
        params, state = ampgrad.apply_gradients(tx, start - 1, halves.init(start), start)
        sents, states = zip(*(halves.send(params, state, i) for i in range(3)), strict=True)
        mean, _ = halves.receive(params, states[0], sents[0], [x.message for x in sents])
        assert abs(mean - 1) < 1e-15


def test_replicas_keep_their_own_random_keys():
    def replica(seed):
        noisy = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(seed)), INNER)
        halves = ampgrad.elastic.Halves(ampgrad.diloco(noisy, AXIS, 4), PARAMS)
        return halves, halves.init(PARAMS)

    (donor, theirs), (taker, own) = replica(0), replica(1)
    _, state = taker.catch_up(PARAMS, own, donor.snapshot(PARAMS, theirs))
    assert optax.tree.get(state, "rng_key") == jax.random.key(1)
