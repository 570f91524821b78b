"""The demo's numbers, their log and their plot."""

import csv
import sys

import jax
import numpy as np
import optax
import pytest

from ampgrad.demo import plot
from ampgrad.demo.data import Corpus
from ampgrad.demo.history import History
from ampgrad.demo.model import LanguageModel
from ampgrad.demo.settings import Settings
from ampgrad.demo.text import read_bundled_text
from ampgrad.demo.training import Numbers, Trainer

STEPS = [Numbers(step, 1 / step, 2.0, 0.5, None, 2.0**32, 0, 18) for step in range(1, 6)]


def logged_steps(folder, name="metrics.csv"):
    with (folder / name).open() as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


@pytest.mark.slow
def test_the_numbers_are_those_of_plain_jax():
    model = LanguageModel(16, 0, 4)
    corpus = Corpus(read_bundled_text(), model.context)
    trainer = Trainer(Settings("fp32", 2, "allreduce", 8, seed=0), model, corpus)
    state = trainer.init_state()
    before = jax.tree.map(lambda x: np.array(x)[0], state["params"])
    state, report = trainer.step(state, 0)
    after = jax.tree.map(lambda x: np.array(x)[0], state["params"])
    trainer.step(state, 1)  # The report must outlive the donated state.
    (numbers,) = trainer.read([report], 1)

    rows = np.hstack([corpus.batch(32, seed=0, index=i).reshape(4, 8, 5) for i in range(2)])
    losses, grads = jax.jit(jax.vmap(jax.value_and_grad(model.loss), (None, 0)))(before, rows)
    grads = np.hstack([np.reshape(x, (4, -1)) for x in jax.tree.leaves(jax.device_get(grads))])
    # McCandlish et al., appendix A, for batches of 64 and 256 bytes.
    small, large = np.square(grads).sum(1).mean(), np.square(grads.mean(0)).sum()
    noise = (small - large) / (1 / 64 - 1 / 256) / ((256 * large - 64 * small) / (256 - 64))
    moved = np.linalg.norm(
        np.hstack([*map(np.ravel, jax.tree.leaves(optax.tree.sub(after, before)))])
    )
    expected = 1, np.mean(np.array(losses)), np.sqrt(large), moved, noise, 1, 0
    assert numbers[:-1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("completed", "cut"), [(2, 0), (5, 0), (4, 2)])
def test_a_resumed_log_has_each_step_once(tmp_path, completed, cut):
    History(tmp_path, 0, pytest.fail).extend(STEPS)
    whole = (tmp_path / "metrics.csv").read_bytes()
    (tmp_path / "metrics.csv").write_bytes(whole[: len(whole) - cut])
    resumed = History(tmp_path, completed, pytest.fail)
    for numbers in STEPS[completed:]:
        resumed.extend([numbers])
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5]
    assert (tmp_path / "metrics.csv").read_bytes() == whole
    assert b"\n1,1,2,0.5,,4294967296,0,18\n" in whole


def saved_again(folder, edit):
    log = folder / "metrics.csv"
    log.write_bytes(edited := edit(log.read_text()).encode())
    return edited


@pytest.mark.parametrize(
    "edit",
    [
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,,,,,\r\n",
        lambda text: text.replace(",", ";"),
        lambda text: "\n".join(sorted(text.split(), reverse=True)),
        lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.split()),
    ],
)
@pytest.mark.parametrize("in_mid_run", [False, True])
def test_a_log_that_was_saved_again_keeps_all_rows(tmp_path, edit, in_mid_run):
    History(tmp_path / "whole", 0, pytest.fail).extend(STEPS)
    (history := History(tmp_path, 0, pytest.fail)).extend(STEPS[:3])
    saved_again(tmp_path, edit)
    (history if in_mid_run else History(tmp_path, 3, pytest.fail)).extend(STEPS[3:])
    assert (tmp_path / "metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("grad_norm", "norm"),
        lambda text: text.replace(",18\n", ",18,a note\n"),
        lambda text: text.replace("0.5", '"0,5"'),
    ],
)
def test_an_edited_log_is_left_alone_and_another_goes_on(tmp_path, edit):
    History(tmp_path, 0, pytest.fail).extend(STEPS[:3])
    edited, warnings = saved_again(tmp_path, edit), []
    for completed in 3, 4:
        History(tmp_path, completed, warnings.append).extend([STEPS[completed]])
    assert (tmp_path / "metrics.csv").read_bytes() == edited
    assert logged_steps(tmp_path, "metrics-2.csv") == [4, 5]
    assert ["goes on in metrics-2.csv" in warning for warning in warnings] == [True] * 2


def test_a_folder_without_a_log_starts_one_where_it_resumes(tmp_path):
    history = History(tmp_path, 3, pytest.fail)
    assert (history.draw("Nothing yet"), list(tmp_path.iterdir())) == (None, [])
    history.extend(STEPS[3:])
    assert logged_steps(tmp_path) == [4, 5]


def test_a_log_that_cannot_be_written_warns_once_and_catches_up(tmp_path):
    warnings = []
    history = History(tmp_path / "run", 0, warnings.append)
    (tmp_path / "run").write_text("A file, where the folder should go.")
    history.extend(STEPS[:2])
    history.extend(STEPS[2:4])
    assert history.draw("A run") is None
    (tmp_path / "run").unlink()
    history.extend(STEPS[4:])
    assert logged_steps(tmp_path / "run") == [1, 2, 3, 4, 5]
    assert warnings == [f"Cannot keep the log and the plot in {tmp_path / 'run'}: File exists."]


def test_the_plot_has_the_numbers_that_exist_and_a_gap_for_an_overflow():
    overflow = STEPS[0]._replace(grad_norm=np.nan, update_norm=0.0)
    axes = plot.draw_figure([overflow, *STEPS[1:3]], "A run").axes
    drawn = {ax.get_title().split()[0]: ax.lines[0].get_ydata() for ax in axes[:4]}
    expected = {
        "Training": [1, 1 / 2, 1 / 3],
        "Gradient": [np.nan, 2, 2],
        "Update": [np.nan, 0.5, 0.5],
        "Loss": [2**32] * 3,
    }
    np.testing.assert_equal(drawn, expected)


@pytest.mark.slow
def test_a_run_of_one_overflow_can_be_drawn(tmp_path):
    history = History(tmp_path, 0, pytest.fail)
    history.extend([Numbers(1, np.nan, np.inf, 0.0, 0.0, 2.0**18, 1, None)])
    assert history.draw("A run").read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_the_log_is_kept_and_the_plot_is_skipped(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    warnings = []
    history = History(tmp_path, 0, warnings.append)
    history.extend(STEPS)
    assert history.draw("A run") is None
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.csv"]
    assert warnings == ["Skipped the plot, which needs Matplotlib: pip install 'ampgrad[plot]'."]
