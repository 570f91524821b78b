"""A study is one method, tuned on one seed and then run on several others."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common.formats import format_range
from benchmarks.common.tuning import TUNING_SEED, Grid, Setting, describe, tune

from .sizes import Size

MARGIN = 0.01  # Losses that differ by less than this share count as equal.


class Run(NamedTuple):
    steps: np.ndarray  # Calls of `update` before each evaluation.
    losses: np.ndarray  # At each evaluation.
    metrics: Mapping[str, np.ndarray] = {}  # The first replica's, after every call.
    params: Any = None  # As last evaluated.


Train = Callable[[Setting, int], Run]  # From a setting and a seed.


class Study(NamedTuple):
    name: str
    setting: Setting
    runs: list[Run]  # One per seed.
    tuning: str

    @property
    def final(self) -> np.ndarray:
        return np.array([get_final_loss(run) for run in self.runs])


def get_final_loss(run: Run) -> float:
    """Gets the last loss, or infinity if the run diverged."""
    return float(run.losses[-1]) if np.isfinite(run.losses[-1]) else np.inf


def study(
    name: str,
    train: Train,
    size: Size,
    start: Setting,
    grid: Grid | None = None,
    cost: Callable[[Run], float] = get_final_loss,
) -> Study:
    """Tunes the settings that `grid` names, from `start`, for the lowest `cost`."""
    setting, note = start, "not tuned"
    if grid and size.tunes:
        setting, trials = tune(grid, start, lambda trial, _: cost(train(trial, TUNING_SEED)))
        edges = [key for key, values in grid.items() if setting[key] in (values[0], values[-1])]
        note = f"best of {trials}" + "".join(f"; {key} at the grid's edge" for key in edges)
    runs = [train(setting, seed) for seed in size.seeds]
    return Study(name, setting, runs, f"{describe(setting)} ({note})")


class Gap(NamedTuple):
    """How much higher one study's final loss is than another's, as a share, seed by seed."""

    shares: np.ndarray

    @property
    def is_nil(self) -> bool:
        return bool(abs(self.shares).mean() <= MARGIN)

    @property
    def is_no_worse(self) -> bool:
        return bool(self.shares.mean() <= MARGIN)

    @property
    def is_worse(self) -> bool:
        return bool(self.shares.mean() > MARGIN and self.shares.min() > 0)

    @property
    def is_better(self) -> bool:
        return Gap(-self.shares).is_worse

    def __str__(self) -> str:
        return format_range(self.shares, "+z.2%")


def measure_gap(tested: Study, baseline: Study) -> Gap:
    """Compares final losses. The gap is NaN where the baseline diverged, so nothing holds."""
    return Gap(tested.final / np.where(np.isfinite(baseline.final), baseline.final, np.nan) - 1)
