import re
import signal

import pytest

from ampgrad.demo.cli import main
from tests.support import finish, read_line

DEMO = ["-m", "ampgrad.demo"]
FLAGS = ["--window", "1", "--precision", "fp32", "--sync", "local"]

SUM = """
import jax
from ampgrad.demo import cluster

cluster.join()
mesh = cluster.make_mesh("all")
x = jax.jit(lambda: jax.numpy.arange(4), out_shardings=jax.NamedSharding(mesh, jax.P("all")))()
specs = {"in_specs": jax.P("all"), "out_specs": jax.P()}
add = jax.shard_map(lambda x: jax.lax.psum(x, "all"), mesh=mesh, **specs)
assert jax.jit(add)(x).item() == 6
"""


def held_out_loss(output):
    return float(re.search(r"before, (\S+) after", output)[1])


@pytest.mark.exhaustive
def test_a_cluster_prints_once_stops_together_and_matches_one_process(
    start_cluster, tmp_path, capsys
):
    flags = [*FLAGS, "--checkpoint", str(tmp_path)]
    first, second = start_cluster(*[[*DEMO, *flags, "--steps", 300]] * 2)
    assert "4 cpu devices in 2 processes" in read_line(first, "Model")
    read_line(first, "step")
    second.send_signal(signal.SIGINT)
    assert finish(second, 130) == ("", "")
    step = re.fullmatch(r"Interrupted at step (\d+)\. Run .*\n", finish(first, 130)[1])[1]

    steps = ["--steps", str(int(step) + 10)]
    assert main([*flags, *steps]) == 0
    resumed = capsys.readouterr().out
    assert f"Resumed at step {step}\n" in resumed
    assert main([*FLAGS, *steps]) == 0
    assert held_out_loss(resumed) == pytest.approx(held_out_loss(capsys.readouterr().out), abs=0.01)


@pytest.mark.exhaustive
def test_a_cluster_starts_again_with_a_compilation_cache(start_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    for _ in range(2):
        for process in start_cluster(*[["-c", SUM]] * 2):
            finish(process)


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
