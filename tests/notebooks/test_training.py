"""The notebooks' data and trainer, against plain computations."""

import jax
import numpy as np
import optax
import pytest

import ampgrad
from ampgrad.demo.model import LanguageModel
from benchmarks.common import texts
from notebooks.lab import data, devices, sizes
from notebooks.lab.training import Trainer, compute_token_loss, count_tokens
from tests.support import assert_close

MODEL = LanguageModel(16, 0, 4)
TEXT = data.cut_windows(texts.read("English"), MODEL.context)


def local_sgd(setting):
    return ampgrad.local_sgd(optax.sgd(setting["rate"]), devices.AXIS, 2)


@pytest.mark.slow
@pytest.mark.parametrize("on_mesh", [True, False], ids=["a device each", "one device"])
@pytest.mark.quick_cases("a device each")
def test_a_run_is_the_plain_loop(on_mesh, monkeypatch):
    gradient, params = jax.jit(jax.grad(MODEL.loss)), jax.jit(MODEL.init)(3)
    for period in TEXT.draw(3, (4, 2, 5)).reshape(2, 2, 2, 5, -1):
        replicas = [params, params]
        for step in period:
            replicas = [
                jax.tree.map(lambda p, g: np.asarray(p) - 0.5 * np.asarray(g), p, gradient(p, rows))
                for p, rows in zip(replicas, step, strict=True)
            ]
        params = jax.tree.map(lambda a, b: (a + b) / 2, *replicas)

    monkeypatch.setattr(devices, "has_enough_for", lambda replicas: on_mesh)
    trainer = Trainer(MODEL, local_sgd, steps=4, rows=5, replicas=2, evaluations=2)
    run = trainer.on(TEXT)({"rate": 0.5}, 3)
    assert_close(run.params, params, atol=1e-5)
    assert run.losses[-1] == pytest.approx(float(jax.jit(MODEL.loss)(params, TEXT.held_out)), 1e-5)
    assert (run.steps.tolist(), run.metrics["syncs"].tolist()) == ([2, 4], [0, 1, 1, 2])
    # Each of two replicas sends half the model twice, and a few scalars.
    assert 0 <= trainer.count_exchange_bytes(TEXT, {"rate": 0.5}) - 4 * optax.tree.size(params) < 32


def test_padding_counts_for_nothing():
    rows = data.pad_pieces(["ab"] * 10, MODEL.context).held_out
    assert rows.tolist() == [[*b"\nab\n", data.PADDING]]
    assert count_tokens(rows) == 3
    losses = jax.jit(lambda p: (compute_token_loss(MODEL, p, rows), MODEL.loss(p, rows[:, :-1])))
    padded, cut = map(float, losses(jax.jit(MODEL.init)(0)))
    assert padded == pytest.approx(cut, 1e-6)


def test_a_seed_gives_the_same_rows_however_they_are_cut():
    assert TEXT.draw(1, (6, 1, 8)).tobytes() == TEXT.draw(1, (12, 2, 2)).tobytes()
    assert TEXT.draw(1, (6, 1, 8)).tobytes() != TEXT.draw(2, (6, 1, 8)).tobytes()


def test_shards_differ_only_in_who_reads_what():
    iid, split = (data.deal_shards(["a" * 99, "b" * 99], 1, iid=iid) for iid in (True, False))
    assert iid.draw(0, (1, 2, 4))[..., 0].astype(np.uint8).tobytes() == b"abab" + b"abab"
    assert split.draw(0, (1, 2, 4))[..., 0].astype(np.uint8).tobytes() == b"aaaa" + b"bbbb"
    with pytest.raises(ValueError, match="one replica per text"):
        split.draw(0, (1, 4, 4))


def test_junk_replaces_its_steps_and_nothing_else():
    junk = data.Junk(length=2, every=10)
    clean, dirty = (each.draw(1, (32, 1, 2)) for each in (TEXT, junk.add_to(TEXT)))
    changed = np.flatnonzero((clean != dirty).any((1, 2, 3)))
    assert changed.tolist() == junk.steps(32).tolist() == [4, 5, 14, 15, 24, 25]
    bursts = dirty[changed].reshape(3, -1)
    assert (bursts == bursts[:, :1]).all()
    assert len(set(bursts[:, 0])) > 1


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match=r"SIZE='gpu' is unknown.*'accelerator'"):
        sizes.start("gpu")
    with pytest.raises(ValueError, match="steps=100 must be a multiple of evaluations=16"):
        Trainer(MODEL, local_sgd, steps=100, rows=1)
