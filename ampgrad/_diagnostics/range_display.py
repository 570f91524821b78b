"""The table and the plot of a range report."""

import math
from typing import Any

from ampgrad._base.tables import format_table
from ampgrad._diagnostics.range_counts import FORMATS, LeafRange, get_limits


def tabulate(rows: list[tuple[str, LeafRange]]) -> str:
    header = ["Leaf", "Largest", "Zero", "Non-finite", *(f"{name} under/over" for name in FORMATS)]
    return format_table(header, [[name, *_format_cells(row)] for name, row in rows])


def _format_cells(row: LeafRange) -> list[str]:
    def format_fraction(count: int) -> str:
        if not count:
            return "-"
        return "<0.1%" if count < row.size / 1000 else f"{count / row.size:.1%}"

    lost = (
        f"{format_fraction(row.underflows[name])} / {format_fraction(row.overflows[name])}"
        for name in FORMATS
    )
    return [
        f"{row.largest:.2g}",
        format_fraction(row.zeros),
        format_fraction(row.non_finite),
        *lost,
    ]


def plot(exponents: dict[int, int], total: LeafRange, scale: float, format: str, ax: Any) -> Any:
    limits = get_limits(format)
    ax = _make_axes() if ax is None else ax
    ax.bar(
        [exponent + math.log2(scale) for exponent in exponents],
        [100 * count / total.size for count in exponents.values()],
        width=1,
        align="edge",
        edgecolor="white",
    )
    for edge, color, label in (
        (float(limits.smallest_subnormal) / 2, "C3", "Rounds to zero below"),
        (float(limits.smallest_normal), "C1", "Subnormal below"),
        (float(limits.max), "black", "Overflows above"),
    ):
        ax.axvline(math.log2(edge), color=color, linestyle="--", label=label)
    under, over, zero = (
        f"{count / total.size:.1%}"
        for count in (total.underflows[format], total.overflows[format], total.zeros)
    )
    ax.set_title(f"{format}, scale {scale:g}: {under} underflow, {over} overflow, {zero} zero")
    ax.set(xlabel="log₂ of the scaled gradient's magnitude", ylabel="% of all values")
    ax.legend()
    return ax


def _make_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("plot needs Matplotlib: pip install 'ampgrad[plot]'.") from None
    return pyplot.subplots(figsize=(8, 3.5), layout="constrained")[1]
