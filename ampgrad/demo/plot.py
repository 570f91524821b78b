"""The plot of a run: one panel for each number that the run has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ampgrad.demo.training import Numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    "loss": "Training loss (nats per byte)",
    "grad_norm": "Gradient norm, before clipping",
    "update_norm": "Update norm",
    "noise_scale": "Noise scale (bytes of text per step)",
    "loss_scale": "Loss scale",
    "skipped_steps": "Steps skipped so far",
    "period": "Steps between syncs",
}
_COUNTS = "skipped_steps", "period"
_COLUMNS = 3


def draw_figure(steps: Sequence[Numbers], title: str) -> "Figure":
    """Returns a Matplotlib figure of `steps`."""
    # The import takes a second, which --help is spared. Without pyplot, no display is needed.
    from matplotlib import ticker
    from matplotlib.figure import Figure

    table = dict(zip(Numbers._fields, np.array(steps, float).T, strict=True))
    names = [name for name in _TITLES if any(getattr(x, name) is not None for x in steps)]
    rows = -(-len(names) // _COLUMNS)
    drawn = Figure(figsize=(12, 3.2 * rows), layout="constrained")
    drawn.suptitle(title)
    first = None
    for index, name in enumerate(names, 1):
        ax = drawn.add_subplot(rows, _COLUMNS, index, sharex=first)
        first = first or ax
        values = table[name]
        # An overflow has no gradient norm and no update, so it leaves a gap.
        values = np.where(np.isfinite(values) & ((values > 0) | (name in _COUNTS)), values, np.nan)
        ax.plot(table["step"], values, ".-" if len(steps) < 50 else "-", linewidth=1)
        if name == "loss_scale":
            ax.set_yscale("log", base=2)
        elif name == "noise_scale" and np.isfinite(values).any():
            ax.set_yscale("log")
        elif name != "loss":
            ax.set_ylim(0, 1.05 * np.nanmax(values, initial=name in _COUNTS) or 1)
        for axis in [ax.xaxis, ax.yaxis] if name in _COUNTS else [ax.xaxis]:
            axis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
        ax.set(title=_TITLES[name], xlabel="Step")
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return drawn
