"""Plots over seeds: a line is the mean, and a band or a bar the range."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot, ticker

from .study import Run, Study

# Okabe and Ito's colours, which colour-blind readers can tell apart, after black for the baseline.
COLORS = "black", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
_DASHES = "solid", "dashed", "dashdot", "dotted"  # Curves that agree lie on top of each other.


def make_panels(count: int = 1, **options: Any) -> Any:
    size = 7 if count == 1 else 11, 3.8
    figure, axes = pyplot.subplots(1, count, figsize=size, dpi=90, layout="constrained", **options)
    for ax in figure.axes:
        ax.grid(alpha=0.25)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def draw_band(ax: Any, x: Any, by_seed: Any, label: str, index: int, **options: Any) -> None:
    """Draws the mean and the range over seeds. `index` picks the colour and the dashes."""
    color, dashes = COLORS[index % len(COLORS)], _DASHES[index % len(_DASHES)]
    ax.plot(x, np.mean(by_seed, 0), label=label, color=color, linestyle=dashes, **options)
    ax.fill_between(x, np.min(by_seed, 0), np.max(by_seed, 0), color=color, alpha=0.15, linewidth=0)
    ax.legend(frameon=False, fontsize="small")


def draw_curves(
    ax: Any,
    studies: Sequence[Study],
    x: Callable[[Run], Any] = lambda run: run.steps,
    **labels: Any,
) -> None:
    for index, study in enumerate(studies):
        mean_x = np.mean([x(run) for run in study.runs], 0)
        draw_band(ax, mean_x, [run.losses for run in study.runs], study.name, index)
    ax.set(**{"xlabel": "Steps", "ylabel": "Held-out loss"} | labels)


def draw_dots(ax: Any, names: Sequence[str], by_seed: Sequence[Any], **labels: Any) -> None:
    """Draws a row for each name, with a dot for each seed and a stroke at their mean."""
    for row, values in enumerate(by_seed):
        color = COLORS[row % len(COLORS)]
        ax.plot(values, [row] * len(values), "o-", color=color, alpha=0.5)
        ax.plot(np.mean(values), row, "|", color=color, markersize=18, markeredgewidth=2)
    ax.set_yticks(range(len(names)), names)
    ax.set(ylim=(len(names) - 0.5, -0.5), **labels)


def draw_finals(ax: Any, studies: Sequence[Study], **labels: Any) -> None:
    names, losses = [study.name for study in studies], [study.final for study in studies]
    draw_dots(ax, names, losses, xlabel="Final held-out loss, by seed", **labels)


def set_log_ticks(ax: Any, values: Sequence[float]) -> None:
    """Makes the x axis logarithmic, and marks it at `values` alone."""
    ax.set_xscale("log")
    ax.set_xticks(values, [f"{value:,.10g}" for value in values])
    ax.xaxis.set_minor_locator(ticker.NullLocator())
