import re
import signal

import pytest

from ampgrad.demo.cli import main
from tests.support import finish

DEMO = ["-m", "ampgrad.demo"]
FLAGS = ["--window", "1", "--precision", "fp32", "--sync", "local"]


def held_out_loss(output):
    return float(re.search(r"before, (\S+) after", output)[1])


@pytest.mark.exhaustive
def test_a_cluster_prints_once_stops_together_and_matches_one_process(
    start_cluster, tmp_path, capsys
):
    flags = [*FLAGS, "--checkpoint", str(tmp_path)]
    first, second = start_cluster(*[[*DEMO, *flags, "--steps", 300]] * 2)
    assert "4 cpu devices in 2 processes" in next(line for line in first.stdout if "Model" in line)
    next(line for line in first.stdout if line.startswith("step"))
    second.send_signal(signal.SIGINT)
    assert finish(second, 130) == ("", "")
    step = re.fullmatch(r"Interrupted at step (\d+)\. Run .*\n", finish(first, 130)[1])[1]

    steps = ["--steps", str(int(step) + 10)]
    assert main([*flags, *steps]) == 0
    resumed = capsys.readouterr().out
    assert f"Resumed at step {step}\n" in resumed
    assert main([*FLAGS, *steps]) == 0
    assert held_out_loss(resumed) == pytest.approx(held_out_loss(capsys.readouterr().out), abs=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "missing.txt"], "On process 1: Cannot read missing.txt"),
        (["--seed", "1"], "Process 1 has seed 1, not 0"),
    ],
)
@pytest.mark.quick_cases("flags1")
@pytest.mark.exhaustive
def test_one_process_with_bad_input_ends_all_with_one_line(start_cluster, flags, message):
    first, second = start_cluster(DEMO, [*DEMO, *flags])
    assert re.fullmatch(f"error: {message}.*\n", finish(first, 2)[1])
    assert finish(second, 2) == ("", "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("JAX_NUM_PROCESSES", "two", "not a whole number"), ("JAX_NUM_PROCESSES", "2", "Cannot join")],
)
def test_incomplete_cluster_settings_get_one_line(monkeypatch, capsys, name, text, message):
    monkeypatch.setenv(name, text)
    assert main([]) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)
