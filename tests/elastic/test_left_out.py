"""A replica that is too slow or out of reach is told why, and never goes on as another model."""

import contextlib
import re
import socket
import threading
import time

import jax
import jax.numpy as jnp
import pytest

from ampgrad.elastic import _transfer
from ampgrad.elastic._folder_store import FolderStore
from tests.elastic.support import (
    DATA,
    PARAMS,
    TX,
    assert_one_model,
    batches,
    join,
    said,
    side_by_side,
    train,
)
from tests.support import at

OWN = at(DATA, 0)
pytestmark = pytest.mark.slow


def train_until(is_over, run, now, seconds=0.0, data=OWN):
    end = time.monotonic() + 90
    while not is_over():
        assert time.monotonic() < end
        now = train(run, TX, now, data, run.steps + 1, lambda _: time.sleep(seconds))
    return now


def slow_down_chunks(monkeypatch, seconds):
    """Returns an event that is set once a large chunk has arrived."""
    retry, has_begun = _transfer.Line._retry, threading.Event()

    def slowly(line, call, data):
        if ((size := retry(line, call, data)) or 0) >= 2**16:
            has_begun.set()
            time.sleep(seconds)
        return size

    monkeypatch.setattr(_transfer.Line, "_retry", slowly)
    return has_begun


@pytest.fixture
def cut_links(monkeypatch):
    """Sends new connections to a port that never answers, as behind a firewall."""
    connect = _transfer.Link.connect
    with socket.create_server(("127.0.0.1", 0)) as server:
        silent = f"127.0.0.1:{server.getsockname()[1]}"
        yield lambda: monkeypatch.setattr(
            _transfer.Link, "connect", lambda x, _: connect(x, silent)
        )


def test_a_newcomer_whose_step_outlasts_the_grace_is_told_why(tmp_path, caplog):
    advice = r"Replica 1 is left out of round after round.* took (\S+) s, and grace=0\.2"
    has_started = threading.Event()

    def trains(number, seconds):
        assert not number or has_started.wait(60)
        with contextlib.closing(join(tmp_path, TX, grace=0.2, replica=number)) as run:
            now = train(run, TX, run.start(), OWN, 1)
            has_started.set()
            train_until(lambda: re.search(advice, caplog.text), run, now, seconds)

    side_by_side(lambda: trains(0, 0.03), lambda: trains(1, 0.6))
    assert float(re.findall(advice, caplog.text)[0]) >= 0.6


def test_replicas_that_cannot_reach_each_other_say_so_and_never_split(tmp_path, caplog, cut_links):
    together, rounds = threading.Barrier(2), []

    def trains():
        with contextlib.closing(join(tmp_path, TX, grace=0.5)) as run:
            now = run.exchange(*run.start())
            together.wait(60)
            cut_links()
            together.wait(60)
            train(run, TX, now, OWN, 4)
            said(caplog, "check its `listen` and any firewall")
            rounds.append((run.rounds, "goes on from round 0" in caplog.text))

    # The second gets past the round only once the first has left, and is then warned of the loss.
    side_by_side(trains, trains)
    assert rounds == [(1, False), (1, True)]


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.quick_cases("False")
def test_a_newcomer_on_a_slow_link_ends_with_one_model(tmp_path, caplog, monkeypatch, goes_on):
    """The state takes longer than the grace. If the run goes on, it is too old by then."""
    params = {"w": jnp.zeros(2**19)}
    data, has_started = at(batches(1, 2, params), 0), threading.Event()
    is_fetching = slow_down_chunks(monkeypatch, 0.1)

    def is_over():
        return "Fetching the state took" in caplog.text if goes_on else is_fetching.is_set()

    def leads():
        with join(tmp_path, TX, params, grace=1) as run:
            now = train(run, TX, run.start(), data, 4)
            has_started.set()
            return *run.finish(*train_until(is_over, run, now, data=data)), run

    def follows():
        assert has_started.wait(60)
        with join(tmp_path, TX, params, grace=1) as run:
            return *run.finish(*train_until(is_over, run, run.start(), data=data)), run

    assert_one_model(side_by_side(leads, follows))


def test_a_newcomer_that_never_got_the_state_does_not_train_on_alone(tmp_path, caplog, cut_links):
    def follows():
        run = join(tmp_path, TX, jax.tree.map(jnp.ones_like, PARAMS), grace=0.2)
        with run, pytest.raises(RuntimeError, match="The others finished at round 1"):
            run.start()

    def ends():
        said(caplog, "waits for the state of")
        first.finish(*now)
        first.close()

    cut_links()
    with join(tmp_path, TX, grace=0.2) as first:
        now = train(first, TX, first.start(), OWN, 4)
        side_by_side(follows, ends)


def test_a_replica_that_loses_every_write_can_still_leave(tmp_path, monkeypatch):
    has_left, replace = threading.Event(), FolderStore.replace_ledger

    def stays():
        with join(tmp_path, TX, grace=0.2) as run:
            train_until(has_left.is_set, run, run.start())

    def leaves():
        with leaver:
            train_until(lambda: len(leaver.members) == 2, leaver, leaver.start())
            own = leaver._courier._roster._store
            monkeypatch.setattr(
                FolderStore, "replace_ledger", lambda x, value: x is own or replace(x, value)
            )
        has_left.set()

    leaver = join(tmp_path, TX, grace=0.2, timeout=30)
    side_by_side(stays, leaves)
    assert has_left.is_set()
