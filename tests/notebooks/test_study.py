"""Tuning, and the comparisons that the verdicts rest on."""

import dataclasses
import math

import numpy as np
import pytest

from benchmarks.common.tuning import TUNING_SEED, tune
from notebooks.lab.sizes import SIZES
from notebooks.lab.study import Gap, Run, Study, measure_gap, study

GRID = {"rate": (1, 2, 4, 8), "period": (1, 2, 4, 8, 16)}


def test_tuning_walks_each_axis_to_its_best_value():
    def cost(setting, _):
        return abs(setting["rate"] - 4) + abs(setting["period"] - 2)

    assert tune(GRID, {"rate": 1, "period": 8}, cost)[0] == {"rate": 4, "period": 2}


def test_tuning_leaves_a_start_that_diverges():
    costs = {1: 3.0, 2: 2.0, 4: math.nan, 8: math.nan}
    assert tune({"rate": GRID["rate"]}, {"rate": 4}, lambda s, _: costs[s["rate"]])[0] == {
        "rate": 2
    }


@pytest.mark.parametrize(
    ("best", "tunes", "note"),
    [
        (4, True, "rate 4 (best of 3)"),
        (9, True, "rate 8 (best of 3; rate at the grid's edge)"),
        (4, False, "rate 2 (not tuned)"),
    ],
)
def test_a_study_says_how_it_was_tuned(best, tunes, note):
    def train(setting, seed):
        return Run(np.ones(1), np.array([abs(setting["rate"] - best) + 10 * seed]))

    size = dataclasses.replace(SIZES["cpu"], tunes=tunes)
    found = study("", train, size, {"rate": 2}, {"rate": GRID["rate"]})
    assert found.tuning == note
    assert (found.final // 10).tolist() == list(size.seeds)


def test_no_result_comes_from_the_tuning_seed():
    assert all(len(size.seeds) > 1 and TUNING_SEED not in size.seeds for size in SIZES.values())


@pytest.mark.parametrize(
    ("shares", "true"),
    [
        ([0.004, -0.002], {"is_nil", "is_no_worse"}),
        ([0.02, 0.03], {"is_worse"}),
        ([-0.02, -0.03], {"is_better", "is_no_worse"}),
        ([0.05, -0.01], set()),
        ([0.05, -0.05], {"is_no_worse"}),
        ([math.inf, 0.1], {"is_worse"}),
        ([math.nan, 0.0], set()),
    ],
)
def test_a_difference_must_be_large_and_on_every_seed(shares, true):
    questions = "is_nil", "is_no_worse", "is_worse", "is_better"
    assert {name for name in questions if getattr(Gap(np.array(shares)), name)} == true


def test_a_baseline_that_diverged_proves_nothing():
    def ending_at(*losses):
        return Study("", {}, [Run(np.ones(1), np.array([loss])) for loss in losses], "")

    found = measure_gap(ending_at(1.0, 1.0), ending_at(math.nan, 2.0))
    assert not any([found.is_nil, found.is_no_worse, found.is_better, found.is_worse])
