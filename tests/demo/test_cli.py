"""The demo as its users run it."""

import io
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from matplotlib import image
from rich.console import Console

import ampgrad
from ampgrad.demo import DemoError, cluster, display, settings, training
from ampgrad.demo.cli import main
from ampgrad.demo.data import Corpus
from ampgrad.demo.flags import parse_flags
from ampgrad.demo.model import LanguageModel
from ampgrad.demo.run_folder import open_run_folder
from ampgrad.demo.text import read_bundled_text
from tests.support import (
    AXIS,
    assert_same_bits,
    at,
    finish,
    make_mesh,
    read_line,
    run_replicas,
    stacked,
)

STEPS = 40
FLAGS = ["--steps", str(STEPS), "--window", "2", "--save-every", "10"]
# The tests that share the `finished` run stay in one worker.
pytestmark = pytest.mark.xdist_group("demo")


def start(*flags, program=("-m", "ampgrad.demo")):
    command = [sys.executable, "-u", *program, *map(str, flags)]
    root = Path(ampgrad.__file__).parents[1]
    return subprocess.Popen(
        command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
    )


def ending(output):
    return re.sub("Plot: .*", "", output[output.index(f"step {STEPS}/{STEPS}") :])


def losses(output):
    return tuple(map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups()))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    """A run without --checkpoint writes under the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    output, errors = finish(start(*FLAGS, "--checkpoint", folder))
    assert errors == ""
    return folder, output


@pytest.mark.exhaustive
def test_it_learns_and_reports(finished):
    output = finished[1]
    before, after = losses(output)
    assert after < 0.55 * before
    assert "fp16 params on 4 cpu devices" in output
    scale, skips, period = re.search(
        r"scale (\d+)  skips (\d+)  period (\d+)", ending(output)
    ).groups()
    assert int(scale) < 2**19
    assert int(skips) > 0
    assert int(period) < 8
    saved, syncs = re.search(r"saved: (\S+)% \((\d+) exchanges .* for 80 micro", output).groups()
    assert float(saved) == pytest.approx(100 * (1 - int(syncs) / 80), abs=0.06)
    assert len(output.split("Sample:\n")[1]) > 100


@pytest.mark.exhaustive
def test_the_folder_gets_a_log_of_every_step_and_a_plot(finished):
    folder, output = finished
    log = np.genfromtxt(folder / "metrics.csv", delimiter=",", names=True)
    assert log["step"].tolist() == list(range(1, STEPS + 1))
    # The first scale overflows.
    assert (np.isnan(log["grad_norm"][0]), log["update_norm"][0]) == (True, 0)
    assert np.isnan(log["noise_scale"]).all()
    last = log[-1]
    assert f"loss {last['loss']:.3f}" in ending(output)
    assert f"gradient {last['grad_norm']:.3g}  update {last['update_norm']:.3g}\n" in ending(output)
    assert f"Plot: {folder / 'plot.png'}\n" in output
    assert image.imread(folder / "plot.png").std() > 0


# Dies where Orbax would rename the second save into place.
KILLED_IN_MID_SAVE = """
import os, signal, sys
from ampgrad.demo.cli import main

def die_before_commit(event, args):
    if event == "os.rename" and os.path.basename(args[1]) == "30":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_before_commit)
main()
"""


@pytest.mark.exhaustive
def test_ctrl_c_and_a_kill_in_mid_save_lose_nothing(finished, tmp_path):
    flags = [*FLAGS, "--checkpoint", tmp_path]
    process = start(*flags)
    read_line(process, "step")
    process.send_signal(signal.SIGINT)
    step = re.fullmatch(r"Interrupted at step (\d+)\. Run .*\n", finish(process, 130)[1])[1]

    output, _ = finish(start(*flags, program=("-c", KILLED_IN_MID_SAVE)), -signal.SIGKILL)
    assert f"Resumed at step {step}\n" in output
    assert list(tmp_path.glob("30.*tmp*"))

    output, errors = finish(start(*flags))
    assert "Resumed at step 20\n" in output
    assert (ending(output), errors) == (ending(finished[1]), "")
    assert (tmp_path / "metrics.csv").read_text() == (finished[0] / "metrics.csv").read_text()


@pytest.fixture
def error_of(capsys):
    def run(*flags):
        assert main(list(map(str, flags))) == 2
        output, errors = capsys.readouterr()
        assert (output, errors.count("\n"), errors[:7]) == ("", 1, "error: ")
        return errors

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", "0"], "--steps: '0'"),
        (["--window", "2.5"], "--window: '2.5'"),
        (["--window", 10**9], "from 1 to 1024"),
        (["--fragments", 10**4, "--period", 10**4], "from 1 to 64"),
        (["--seed", "9" * 30], "--seed"),
        (["--precision", "fp8"], "fp16"),
        (["--fragments", "9"], "fragments=9 is above"),
        (["--sync", "allreduce", "--delay", "1"], "--delay needs"),
        (["--autocast", "--precision", "fp32"], "needs a 16-bit"),
        (["--storage", "remainder"], "needs --precision bf16"),
        (["--storage", "kahan", "--autocast"], "needs 16-bit params"),
        (["--storage", "remainder8"], "remainder8 needs --precision bf16"),
        (["--shard-state"], "needs --sync allreduce"),
        (["--sync", "allreduce", "--heal"], "--heal needs"),
        (["--sync", "sparse", "--codec", "int4"], "Remove --codec"),
        (["--reject-outliers", "1"], "above 1"),
        (["--stpes", "3"], "--stpes"),
        (["--text", ""], "empty"),
        (["--text", "."], "Is a directory"),
        (["--text", "[red]no\nfile\x1b"], "[red]no�file�: No such file"),
    ],
)
def test_bad_input_gets_one_line_and_creates_nothing(error_of, tmp_path, flags, message):
    assert message in error_of(*flags, "--checkpoint", tmp_path / "runs" / "first")
    assert not list(tmp_path.iterdir())


def test_a_setting_refused_while_tracing_gets_one_line_too(capsys, monkeypatch, tmp_path):
    def step_without_the_loss(tx, *_):
        def step(state, rows):
            return tx.update(state["params"], state["opt_state"], state["params"])

        return step

    monkeypatch.setattr(training, "make_step", step_without_the_loss)
    monkeypatch.setattr(training.Trainer, "measure_loss", lambda *_: 0.0)
    monkeypatch.setattr(LanguageModel, "init", lambda *_: {"w": np.ones(1, np.float32)})
    assert main(["--checkpoint", str(tmp_path)]) == 2
    assert re.fullmatch("error: .* Pass value=loss .*\n", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_the_result_holds_the_steps_since_the_last_sync():
    model = LanguageModel(16, 0, 4)
    corpus, results = Corpus(read_bundled_text(), model.context), []
    for period in 2, 8:
        trainer = training.Trainer(settings.Settings("fp32", 1, "diloco", period, 0), model, corpus)
        state = trainer.init_state()
        for completed in range(2):
            state, _ = trainer.step(state, completed)
        results.append(trainer.measure_loss(state))
    assert results[1] == pytest.approx(results[0], rel=1e-5)


@pytest.mark.parametrize("flag", ["--checkpoint", "--text"])
def test_a_url_is_not_taken_for_a_local_path(flag):
    with pytest.raises(DemoError, match="gs://bucket/run is a URL"):
        parse_flags([flag, "gs://bucket/run"])
    assert getattr(parse_flags([flag, "C://run"]), flag[2:]) == Path("C://run")


def test_the_mesh_spans_several_slices(monkeypatch):
    class Device:
        platform, device_kind = "gpu", "NVIDIA H100"

        def __init__(self, number):
            self.id, self.slice_index, self.process_index = number, number // 2, number // 2

    devices = list(map(Device, range(4)))
    monkeypatch.setattr(jax, "devices", lambda: devices)
    with pytest.raises(ValueError, match="multi-slice"):
        jax.make_mesh((4,), (AXIS,), devices=devices)
    mesh = cluster.make_mesh(AXIS)
    assert (mesh.auto_axes, list(mesh.devices)) == ((AXIS,), devices)


@pytest.mark.exhaustive
def test_other_settings_overwrite_nothing(finished, error_of, tmp_path):
    folder, saved = finished[0], files(finished[0])
    message = error_of("--window", 3, "--seed", 1, "--checkpoint", folder)
    assert "window 2, not 3; seed 0, not 1" in message
    (tmp_path / "other.txt").write_text("other text " * 100)
    assert "text sha256:" in error_of(
        *FLAGS, "--text", tmp_path / "other.txt", "--checkpoint", folder
    )
    assert files(folder) == saved


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "mine", "holds other files"),
        ("plot.png", "mine", "holds other files"),
        ("run.json", "[1", "damaged"),
        ("run.json", json.dumps({"format": 3, "settings": {}}), "Upgrade"),
    ],
)
def test_a_foreign_folder_is_left_alone(error_of, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in error_of("--checkpoint", tmp_path)
    assert "Cannot use" in error_of("--checkpoint", tmp_path / name)
    assert files(tmp_path) == {tmp_path / name: content.encode()}


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [4, 2])
@pytest.mark.quick_cases("2")
def test_a_folder_of_format_1_resumes(tmp_path, replicas):
    def state(every, replicas):
        inner = optax.sgd(0.5, momentum=0.5)
        tx = ampgrad.mixed_precision(inner, every=every, axis_name=AXIS, codec=ampgrad.quantize(8))
        params = stacked({"w": np.ones(3, np.float16)}, replicas)
        result = run_replicas(tx, params, {"w": np.ones((replicas, 2 * every, 3))})
        tree = {"params": at(result.params, slice(None), -1), "opt_state": result.state}
        return jax.device_put(tree, jax.NamedSharding(make_mesh((replicas,)), jax.P(AXIS)))

    with open_run_folder(tmp_path, {}) as folder:
        folder.save(state(every=2, replicas=4), 2)
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": {}}))
    expected = state(every=1, replicas=replicas)
    for step in 2, 3:  # The second time from what this release has added to the folder.
        with open_run_folder(tmp_path, {}) as folder:
            restored, found = folder.restore(jax.tree.map(jax.numpy.zeros_like, expected))
            folder.save(restored, step + 1)
        assert found == step
        assert_same_bits(restored, expected)


@pytest.mark.slow
def test_a_folder_from_before_the_log_resumes(tmp_path):
    chosen, model = settings.Settings("fp16", 2, "allreduce", 8, seed=0), LanguageModel(16, 0, 4)
    trainer = training.Trainer(chosen, model, corpus=None)
    params = jax.jit(lambda: model.init(7, np.float16))()
    old = {"params": params, "opt_state": jax.jit(settings.make_optimizer(chosen).init)(params)}
    with open_run_folder(tmp_path, {}) as folder:
        folder.save(old := ampgrad.replicate(old, trainer.mesh, settings.AXIS), 5)
        restored, step = folder.restore(trainer.init_state())
    assert (step, ampgrad.metrics(restored["opt_state"])["grad_norm"].shape) == (5, (4,))
    assert_same_bits(restored["params"], old["params"])
    assert_same_bits(restored["opt_state"].inner_state, old["opt_state"].inner_state)


def test_a_run_that_fails_before_its_first_save_leaves_no_history(tmp_path):
    def fail():
        with open_run_folder(tmp_path / "run", {}):
            for name in "metrics.csv", "plot.png":
                (tmp_path / "run" / name).touch()
            raise DemoError

    with pytest.raises(DemoError):
        fail()
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_refused(error_of, tmp_path):
    with open_run_folder(tmp_path, {}):
        assert "Another run" in error_of("--checkpoint", tmp_path)


@pytest.mark.exhaustive
def test_a_damaged_checkpoint_is_named(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    for path in files(folder / str(STEPS) / "default"):
        path.write_bytes(b"damaged")
    saved = files(folder)
    _, errors = finish(start(*FLAGS, "--checkpoint", folder), 2)
    assert re.fullmatch(rf"error: Checkpoint \S+{STEPS} is damaged.*\n", errors)
    assert files(folder) == saved


@pytest.mark.parametrize(
    ("precision", "sync", "saved"),
    [
        ("bf16", "local --storage stochastic --state-bits 4", "75.0% (3 exchanges"),
        (
            "bf16",
            "allreduce --shard-state --state-bits 8 --storage remainder8 --accumulator bf16",
            "0.0% (12 exchanges",
        ),
        ("bf16", "allreduce --autocast --codec bf16", "50.0% (12 exchanges"),
        (
            "fp32",
            "diloco --codec int4 --fragments 2 --delay 1 --sync-moments 3",
            "80.0% (3 exchanges of 0.07 MB, and 2 of moments,",
        ),
        (
            "bf16",
            "sparse --eager --weighted --heal --reject-outliers 3 --break-at 6",
            "(3 exchanges of 0.01 MB for 12 micro-batches)\nTimes healed, by replica: 0, 0, 0, 1",
        ),
    ],
)
@pytest.mark.quick_cases("diloco --codec int4 --fragments 2 --delay 1 --sync-moments 3")
@pytest.mark.exhaustive
def test_other_precisions_and_sync_methods(capsys, monkeypatch, tmp_path, precision, sync, saved):
    path = tmp_path / "[bold]text.txt"
    path.write_text(read_bundled_text()[:5000], encoding="utf-16", newline="\r\n")
    monkeypatch.setattr(training.Trainer, "sample", lambda *_: "[/bold]\x1b[2J :smile:")
    waits, read = [], training.Trainer.read
    monkeypatch.setattr(
        training.Trainer, "read", lambda *args: waits.append(args[2]) or read(*args)
    )
    flags = f"--precision {precision} --sync {sync} --period 4 --window 1 --steps 12"
    assert main([*flags.split(), "--text", str(path)]) == 0
    output = capsys.readouterr().out
    before, after = losses(output)
    assert after < 0.7 * before
    for expected in (
        str(path),
        f"{precision} {'autocast' if 'autocast' in sync else 'params'}",
        saved,
    ):
        assert expected in output
    assert output.endswith("[/bold]�[2J :smile:\n")
    assert waits == [10, 12]
    assert bool(re.search(r"update \S+  noise", output)) == ("allreduce" in sync)
    (plot,) = Path("build", "demo").glob("*/plot.png")
    assert f"Plot: {plot}\n" in output


def test_a_terminal_gets_a_bar():
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=80)
    with display.show_progress(console, 0, 10) as show:
        show(training.Numbers(5, 2.5, 1.25, 0.5, 700.0, 2.0**19, 0, 8))
    shown = console.file.getvalue()
    assert re.search("━.*5/10.*loss 2.500  scale 524288  skips 0  period 8", shown)
    assert "gradient 1.25  update 0.5  noise 700" in shown


@pytest.mark.slow
@pytest.mark.parametrize(("sync", "periods"), [("slowmo", [2, 2]), ("qsr", [2, 8])])
def test_the_remaining_methods_sync_as_their_flags_say(sync, periods):
    tx = settings.make_optimizer(settings.Settings("fp32", window=1, sync=sync, period=2, seed=0))
    result = run_replicas(tx, np.zeros(2), np.ones((2, 1500)), launcher="vmap")
    assert result.metrics["period"][0, [0, -1]].tolist() == periods
    assert result.params[0, -1] < -1


@pytest.mark.parametrize(
    ("precision", "autocast", "share"), [("fp16", False, 1), ("bf16", True, 1), ("fp32", False, 0)]
)
def test_the_model_computes_in_the_chosen_precision(precision, autocast, share):
    chosen, model = (
        settings.Settings(precision, 1, "local", 1, 0, autocast=autocast),
        LanguageModel(),
    )
    params = jax.eval_shape(lambda: model.init(0, chosen.param_dtype))
    differentiate = jax.grad(settings.make_loss(chosen, model.loss))
    assert (
        ampgrad.autocast_report(differentiate, params, np.zeros((2, 33), int)).half_share == share
    )
