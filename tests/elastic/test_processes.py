"""Real processes, really killed and stopped. `benchmarks/elastic` has the long version."""

import re
import signal
import subprocess
import sys

import pytest

from ampgrad.demo.cli import main
from benchmarks.common import users
from benchmarks.elastic import faults, large
from benchmarks.elastic.fleet import open_fleet
from benchmarks.elastic.replica import Job
from benchmarks.elastic.storm import Storm
from tests.support import finish, read_line

DEMO = "--precision", "fp32", "--window", "1"


@pytest.fixture(autouse=True)
def quick_to_compile(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")


def test_the_replicas_here_are_not_root_and_can_lock_little_memory():
    command = [*users.AS_A_USER, "sh", "-c", "id -u && ulimit -l"]
    user, kilobytes = map(int, subprocess.check_output(command).split())
    assert (user != 0, kilobytes) == (True, 64)


@pytest.mark.exhaustive
def test_a_run_outlives_kills_stops_and_joins():
    with open_fleet(Job(width=16, period=8, fragments=2, delay=2, grace=1)) as fleet:
        faults.kill_in_first_round(fleet, 0.004)
        assert fleet.processes[0].returncode == -signal.SIGKILL
        fleet.wait_for_round(1, 2, fleet.start())
        faults.cause_outage(fleet, 1, signal.SIGSTOP)
        storm = Storm(fleet, seed=3)
        before = storm.calm_down()
        for kind in "kill in a handshake", "kill", "stop in a handshake":
            storm.strike(kind)
        storm.deal(range(fleet.count_steps(), fleet.count_steps() + 80, 20))
        assert storm.calm_down().descriptors == before.descriptors
        assert [x.returncode for x in fleet.processes].count(-signal.SIGKILL) > 1
        assert fleet.count_disagreements() == 0
        assert all(
            x.steps >= 4 * x.round for x in fleet.list_rounds()
        )  # One clock, through it all.


@pytest.mark.exhaustive
def test_a_user_gets_messages_past_the_locked_memory_and_holds_each_once():
    assert 0.5 < large.measure_extra_memory(32 * 10**6, rounds=2) < 2


@pytest.mark.exhaustive
def test_the_demo_replaces_a_killed_replica_and_resumes(tmp_path, capsys):
    """With a quorum of both, the run can end only if the killed one comes back."""
    flags = [*DEMO, "--steps", "160", "--save-every", "40"]
    command = [sys.executable, "-u", "-m", "ampgrad.demo", *flags, "--checkpoint", str(tmp_path)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--elastic", "--replicas", "2"], text=True, **pipes) as demo:
        try:
            read_line(demo, "0: step")
            demo.stdin.write("0")
            demo.stdin.flush()
            output, _ = finish(demo)
        finally:
            demo.send_signal(signal.SIGINT)
    assert "0: was killed, and starts again" in output
    assert "0: Replica 0 enters round" in output
    results = re.findall(r"Held-out loss: (\S+) before, (\S+) after  anchor (\w+)", output)
    assert len(results) == 2
    assert results[0] == results[1]
    assert float(results[0][1]) < float(results[0][0]) / 2

    alone = ["--join", str(tmp_path / "new"), "--min-replicas", "1"]
    assert main([*flags, *alone, "--checkpoint", str(tmp_path / "replica-1")]) == 0
    assert f"{results[0][1]} after  anchor {results[0][2]}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--elastic --sync allreduce", "--sync allreduce does not go with --elastic"),
        ("--join here --eager", "--eager does not go with --elastic or --join"),
        ("--listen 127.0.0.2", "--listen needs --elastic"),
        ("--elastic --replicas 1", "--min-replicas 2 is more than --replicas 1"),
        ("--join gs://bucket", "Pass a folder"),
        ("--secret key", "--secret needs --elastic"),
        ("--join here --secret absent", "python -m ampgrad.elastic FILE"),
        ("--jion etcd://me:word@127.0.0.1/run", "unrecognized arguments: --jion etcd://…@127"),
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys):
    assert main([*DEMO, *flags.split()]) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)
