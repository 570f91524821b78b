"""Where gradients lie in the range of the narrow float types."""

import dataclasses
import math
from typing import TYPE_CHECKING

import jax
import numpy as np
import optax

from ampgrad._base import arguments, dtypes, trees
from ampgrad._base.arguments import Scalar
from ampgrad._diagnostics import range_display
from ampgrad._diagnostics.range_counts import (
    FORMATS,
    LOWEST_EXPONENT,
    LeafRange,
    combine_counts,
    count_values,
    get_limits,
)
from ampgrad._fp8 import drop_statistics

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class RangeReport:
    """What `range_report` returns. Print it for a table.

    The formats are `"fp16"`, `"bf16"`, `"e4m3"` and `"e5m2"`.

    Attributes:
        scale: The loss scale that the gradients were judged at.
        leaves: The counts of each leaf, by its path.
        exponents: For each e, how many unscaled magnitudes lie in `[2**e, 2**(e + 1))`.
    """

    scale: float
    leaves: dict[str, LeafRange]
    exponents: dict[int, int]

    @property
    def total(self) -> LeafRange:
        """The counts of all leaves together."""
        return combine_counts(self.leaves.values())

    def suggested_scale(self, format: str = "fp16") -> float:
        """The largest power of two that keeps every gradient below half the format's maximum.

        Args:
            format: The format of the backward pass.

        Returns:
            That loss scale, or the report's own if every gradient is zero.
        """
        top = float(get_limits(format).max)
        if not self.total.largest:
            return self.scale
        exponent = math.floor(math.log2(top / 2 / self.total.largest))
        return 2.0 ** min(max(exponent, -126), 127)

    def __str__(self) -> str:
        rows = range_display.tabulate([*self.leaves.items(), ("All", self.total)])
        scales = (
            f"2^{math.log2(self.suggested_scale(f)):.0f} for {f}" for f in FORMATS if f != "bf16"
        )
        return f"At a scale of {self.scale:g}:\n{rows}\nSuggested scale: {', '.join(scales)}"

    def plot(self, format: str = "fp16", ax: "Axes | None" = None) -> "Axes":
        """Draws the histogram of the scaled gradients' exponents. It needs Matplotlib.

        Args:
            format: The format whose limits are marked.
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            The axes that it drew on.
        """
        return range_display.plot(self.exponents, self.total, self.scale, format, ax)


def range_report(grads: optax.Updates, scale: Scalar = 1.0) -> RangeReport:
    """Returns, per leaf, what share of `grads` fp16, bf16 and FP8 would lose at `scale`.

    Print the result, or use its `plot()`, `suggested_scale()` and `leaves`. It copies one leaf at a
    time to the host. Take `grads` from an fp32 pass: a 16-bit one has already lost what it shows.

    Args:
        grads: Unscaled gradients.
        scale: The loss scale to judge them at.

    Returns:
        A `RangeReport`, which prints as a table.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> report = ampgrad.range_report({"w": jnp.array([1e-9, 1e-3, 0.5, 0.0])})
        >>> report.leaves["w"].underflows, report.suggested_scale()
        ({'fp16': 1, 'bf16': 0, 'e4m3': 1, 'e5m2': 1}, 32768.0)
    """
    if any(map(arguments.is_traced, jax.tree.leaves((grads, scale)))):
        raise TypeError("range_report runs on the host. Return the gradients from jit first.")
    factor = arguments.parse_number("scale", scale, lambda x: 0 < x < math.inf, "a positive scale")
    leaves, histogram = {}, np.zeros(128 - LOWEST_EXPONENT, np.int64)
    for name, grad in trees.name_leaves(drop_statistics(grads)).items():
        if dtypes.is_inexact(grad) and np.size(grad):
            leaves["/".join(name)], exponents = count_values(np.asarray(grad).ravel(), factor)
            histogram += np.bincount(exponents - LOWEST_EXPONENT, minlength=len(histogram))
    if not leaves:
        raise ValueError("grads has no floating leaves. Pass a tree of gradients.")
    exponents = {int(i) + LOWEST_EXPONENT: int(histogram[i]) for i in np.flatnonzero(histogram)}
    return RangeReport(factor, leaves, exponents)
