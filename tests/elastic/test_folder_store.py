"""A run stays one model whatever happens to its folder, and the folder stays small."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from ampgrad.elastic._records import Decision, Member, Origin
from ampgrad.elastic._roster import Roster
from ampgrad.elastic._secret import Secret
from tests.elastic.support import DATA, TX, join, replica, train
from tests.support import at

SECRET = Secret(bytes(32))
OWN = at(DATA, 0)


def enter(folder):
    roster = Roster(folder, SECRET, 1)
    roster.enter()
    return contextlib.closing(roster)


def decide(roster, sender):
    ledger = roster.read_ledger()
    roster.propose(ledger.add_decision(Decision([sender], 0, 0), ledger.head))


@pytest.mark.parametrize("then", ["nothing", "a newcomer", "an older copy"])
@pytest.mark.parametrize("steps", [8, 12])
def test_a_replica_stops_when_its_folder_is_lost(tmp_path, then, steps):
    """With 8 steps it has no round left, and must still not end as if all were well."""
    address = tmp_path / "run"
    with contextlib.closing(join(address, TX)) as run:
        shutil.copytree(address, tmp_path / "copy")
        now = train(run, TX, run.start(), OWN, 8)
        address.rename(tmp_path / "gone")
        if then == "a newcomer":
            replica(address, 1, 4, min_replicas=1)()
        elif then == "an older copy":
            (tmp_path / "copy").rename(address)  # At once: a replica that stops removes its lock.
        with pytest.raises(RuntimeError, match=r"store was .* resume all replicas"):
            run.finish(*train(run, TX, now, OWN, steps))


def test_a_ledger_that_goes_back_or_is_another_runs_stops_a_replica(tmp_path):
    with enter(tmp_path / "other"):
        foreign = (tmp_path / "other/keys/ledger-1").read_bytes()
    with enter(tmp_path) as roster:
        old = (tmp_path / "keys/ledger-1").read_bytes()
        decide(roster, 1)
        roster.read_ledger()
        for version, (content, how) in enumerate({old: "older copy", foreign: "replaced"}.items()):
            (tmp_path / f"keys/ledger-{3 + version}").write_bytes(content)
            with pytest.raises(RuntimeError, match=rf"{how}\. It holds"):
                roster.read_ledger()


def test_an_older_copy_is_noticed_after_a_newcomer_has_taken_it_further(tmp_path):
    with enter(tmp_path) as stalled:
        shutil.copytree(tmp_path / "keys", tmp_path / "copy")
        stalled.propose(stalled.read_ledger().begin_generation(Origin(0, 0, 1, 0)))
        stalled.read_ledger()
        shutil.rmtree(tmp_path / "keys")
        (tmp_path / "copy").rename(tmp_path / "keys")
        with enter(tmp_path) as newcomer:
            newcomer.propose(newcomer.read_ledger().begin_generation(Origin(0, 0, 2, 0)))
            decide(newcomer, 2)
        with pytest.raises(RuntimeError, match="an older copy"):
            stalled.read_ledger()


@pytest.mark.parametrize("key", ["ledger-*", "settings"])
def test_a_damaged_store_says_how_to_go_on(tmp_path, key):
    replica(tmp_path, 0, 4, min_replicas=1)()
    for path in (tmp_path / "keys").glob(key):
        path.write_text("")
    with pytest.raises((RuntimeError, PermissionError), match="at a new address"):
        replica(tmp_path, 0, 4, min_replicas=1)()


def test_a_stalled_replica_cannot_decide_a_round_that_was_removed(tmp_path):
    with enter(tmp_path) as stalled, enter(tmp_path) as other:
        old = stalled.read_ledger()
        for _ in range(5):
            decide(other, 2)
        stalled.propose(old.add_decision(Decision([1], 0, 0), 0))
        for roster in stalled, other:
            assert roster.read_ledger()[-2:] == (4, (Decision([2], 0, 0),))


@pytest.mark.slow
def test_the_folder_does_not_grow_with_the_rounds(tmp_path):
    sizes = []
    with join(tmp_path, TX) as run:
        now = run.start()
        for steps in 40, 800:
            now = train(run, TX, now, OWN, steps)
            sizes.append(sum(x.stat().st_blocks for x in (tmp_path / "keys").iterdir()))
    assert run.rounds == 200
    assert sizes[1] <= sizes[0]


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def cut_writes_short(folder):
    """Each kind of write fails after 10 bytes, as on a full disk, and then succeeds."""
    roster = Roster(folder, SECRET, 1)
    writes = (
        lambda: roster.agree_on_settings({"period": "4"}),
        roster.enter,
        lambda: roster.publish(Member(7, roster.name)),
        lambda: decide(roster, 7),
    )
    for write in writes:
        limit_files(10)
        with pytest.raises(OSError, match="too large"):
            write()
        limit_files(2**20)
        write()
    print(flush=True)
    sys.stdin.read()


def fork_a_worker(folder):
    with enter(folder) as roster:
        roster.publish(Member(0, roster.name))
        if not os.fork():
            print(os.getpid(), flush=True)
        sys.stdin.read()


@contextlib.contextmanager
def in_a_process(function, folder):
    """Yields the process, and its first line."""
    code = f"import pathlib, tests.elastic.test_folder_store as m; m.{function.__name__}"
    command = [sys.executable, "-c", f"{code}(pathlib.Path({str(folder)!r}))"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


@pytest.mark.slow
def test_a_write_that_is_cut_short_leaves_no_broken_record(tmp_path):
    with in_a_process(cut_writes_short, tmp_path), enter(tmp_path) as roster:
        assert roster.agree_on_settings({}) == {"period": "4"}
        assert [x.sender for x in roster.list_others()] == [7]
        assert roster.read_ledger().decisions == (Decision([7], 0, 0),)


@pytest.mark.exhaustive
def test_a_forked_worker_does_not_keep_a_dead_replica_present(tmp_path):
    with in_a_process(fork_a_worker, tmp_path) as (dead, worker), enter(tmp_path) as roster:
        before = len(roster.list_others())
        dead.kill()
        dead.wait()
        after = len(roster.list_others())
        os.kill(int(worker), signal.SIGKILL)
    assert (before, after) == (1, 0)


def train_beside_a_worker(folder):
    with join(folder, TX) as run:
        now = train(run, TX, run.start(), OWN, 4)
        if not os.fork():
            run.close()  # As its exit would.
            os._exit(0)
        os.wait()
        run.finish(*train(run, TX, now, OWN, 8))
    print(run.rounds, flush=True)


@pytest.mark.exhaustive
def test_a_forked_worker_that_exits_leaves_its_parent_in_the_run(tmp_path):
    with in_a_process(train_beside_a_worker, tmp_path) as (_, rounds):
        assert rounds == b"2\n"
