"""The one search that every method and every baseline is tuned by."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Setting = dict[str, Any]
Grid = Mapping[str, Sequence[Any]]

TUNING_SEED = 0


def tune(
    grid: Grid, start: Setting, cost: Callable[[Setting, float], float]
) -> tuple[Setting, int]:
    """Walks each axis of the grid in turn while the cost falls. Also returns the number of trials.

    `cost` gets the lowest cost so far, and may give up beyond it by returning inf.
    """
    best, lowest = start, cost(start, math.inf)
    lowest = math.inf if math.isnan(lowest) else lowest
    tried = [best]
    for name, values in grid.items():
        for direction in 1, -1:
            while 0 <= (index := values.index(best[name]) + direction) < len(values):
                if (setting := best | {name: values[index]}) in tried:
                    break
                tried.append(setting)
                if not (found := cost(setting, lowest)) < lowest:
                    break
                best, lowest = setting, found
    return best, len(tried)


def describe(setting: Setting) -> str:
    return ", ".join(f"{name} {value:,g}" for name, value in setting.items())
