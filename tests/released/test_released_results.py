"""Public names, results and saved state are those of the released commit."""

import json
import pickle

import jax
import pytest

import ampgrad
from tests.released.runs import (
    FOLDER,
    OPTIMIZERS,
    assert_as_released,
    by_update,
    every_kind_of_state,
    results,
    signatures,
)

# The default was `nnx.BatchStat` itself, which selects the same variables but needs Flax imported.
SAME_MEANING = {("updating_model_state", "only")}
# The default took the first replica, and so dropped the others' work.
MENDED = {("unreplicate", "mean")}


@pytest.mark.parametrize("apply", [by_update, ampgrad.apply_gradients])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_results_and_state(name, apply, platform):
    assert_as_released(name, results(name, apply))


def test_released_calls_still_bind():
    now = signatures()
    for name, released in json.loads((FOLDER / "signatures.json").read_text()).items():
        added = [entry for entry in now[name] if entry[0] not in {old[0] for old in released}]
        assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in added), name
        kept = [entry for entry in now[name] if entry not in added]
        for new, old in zip(kept, released, strict=True):
            compared = 2 if (name, old[0]) in SAME_MEANING | MENDED else 3
            assert new[:compared] == old[:compared], name


def test_a_pickled_state_opens():
    saved, fresh = pickle.loads((FOLDER / "state.pickle").read_bytes()), every_kind_of_state()
    assert jax.tree.flatten(saved) == jax.tree.flatten(fresh)
