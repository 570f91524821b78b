"""Where gradients lie in the range of the narrow float types."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampgrad._core import arguments, dtypes, fp8, trees
from ampgrad._core.trees import Tree

FORMATS = {
    "fp16": jnp.float16,
    "bf16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}
_LOWEST_EXPONENT = -149


class LeafRange(NamedTuple):
    """Counts of values. The two dicts are by format, at the report's scale."""

    size: int
    zeros: int
    non_finite: int
    largest: float  # The largest finite magnitude, unscaled.
    underflows: dict[str, int]  # Not zero, but rounded to zero.
    overflows: dict[str, int]  # Finite, but rounded beyond the format's range.


@dataclasses.dataclass(frozen=True)
class RangeReport:
    scale: float
    leaves: dict[str, LeafRange]
    exponents: dict[int, int]  # How many unscaled magnitudes lie in [2**e, 2**(e + 1)).

    @property
    def total(self) -> LeafRange:
        rows = self.leaves.values()
        return LeafRange(
            size=sum(row.size for row in rows),
            zeros=sum(row.zeros for row in rows),
            non_finite=sum(row.non_finite for row in rows),
            largest=max(row.largest for row in rows),
            underflows={name: sum(row.underflows[name] for row in rows) for name in FORMATS},
            overflows={name: sum(row.overflows[name] for row in rows) for name in FORMATS},
        )

    def suggested_scale(self, format: str = "fp16") -> float:
        """The largest power of two that keeps every gradient below half the format's maximum."""
        top = float(jnp.finfo(FORMATS[arguments.one_of("format", format, tuple(FORMATS))]).max)
        if not self.total.largest:
            return self.scale
        exponent = math.floor(math.log2(top / 2 / self.total.largest))
        return 2.0 ** min(max(exponent, -126), 127)

    def __str__(self) -> str:
        def share(count: int, row: LeafRange) -> str:
            return (
                "-"
                if not count
                else "<0.1%"
                if count < row.size / 1000
                else f"{count / row.size:.1%}"
            )

        table = [
            ["Leaf", "Largest", "Zero", "Non-finite", *(f"{name} under/over" for name in FORMATS)]
        ]
        for name, row in [*self.leaves.items(), ("All", self.total)]:
            lost = (
                f"{share(row.underflows[f], row)} / {share(row.overflows[f], row)}" for f in FORMATS
            )
            table.append(
                [
                    name,
                    f"{row.largest:.2g}",
                    share(row.zeros, row),
                    share(row.non_finite, row),
                    *lost,
                ]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        scales = (
            f"2^{math.log2(self.suggested_scale(f)):.0f} for {f}" for f in FORMATS if f != "bf16"
        )
        return "\n".join(
            [f"At a scale of {self.scale:g}:", *lines, f"Suggested scale: {', '.join(scales)}"]
        )

    def plot(self, format: str = "fp16", ax: Any = None) -> Any:
        """Draws the histogram of the scaled gradients' exponents, and returns Matplotlib's axes."""
        info = jnp.finfo(FORMATS[arguments.one_of("format", format, tuple(FORMATS))])
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError:
                raise ImportError("plot needs Matplotlib. Run pip install matplotlib.") from None
            ax = pyplot.subplots(figsize=(8, 3.5), layout="constrained")[1]
        total, shift = self.total, math.log2(self.scale)
        ax.bar(
            [exponent + shift for exponent in self.exponents],
            [100 * count / total.size for count in self.exponents.values()],
            width=1,
            align="edge",
            edgecolor="white",
        )
        for edge, color, label in (
            (float(info.smallest_subnormal) / 2, "C3", "Rounds to zero below"),
            (float(info.smallest_normal), "C1", "Subnormal below"),
            (float(info.max), "black", "Overflows above"),
        ):
            ax.axvline(math.log2(edge), color=color, linestyle="--", label=label)
        under, over, zero = (
            f"{count / total.size:.1%}"
            for count in (total.underflows[format], total.overflows[format], total.zeros)
        )
        ax.set_title(
            f"{format}, scale {self.scale:g}: {under} underflow, {over} overflow, {zero} zero"
        )
        ax.set(xlabel="log₂ of the scaled gradient's magnitude", ylabel="% of all values")
        ax.legend()
        return ax


def range_report(grads: Tree, scale: Any = 1.0) -> RangeReport:
    """Returns, per leaf, what share of `grads` fp16, bf16 and FP8 would lose at `scale`.

    Print the result, or use its `plot()`, `suggested_scale()` and `leaves`. It copies one leaf at a
    time to the host. Take `grads` from an fp32 pass: a 16-bit one has already lost what it shows.

    Args:
        grads: Unscaled gradients.
        scale: The loss scale to judge them at.

    Example:
        >>> import ampgrad, jax.numpy as jnp
        >>> report = ampgrad.range_report({"w": jnp.array([1e-9, 1e-3, 0.5, 0.0])})
        >>> report.leaves["w"].underflows, report.suggested_scale()
        ({'fp16': 1, 'bf16': 0, 'e4m3': 1, 'e5m2': 1}, 32768.0)
    """
    if any(map(arguments.is_traced, jax.tree.leaves((grads, scale)))):
        raise TypeError("range_report runs on the host. Return the gradients from jit first.")
    scale = arguments.number("scale", scale, lambda x: 0 < x < math.inf, "a positive scale")
    leaves, histogram = {}, np.zeros(128 - _LOWEST_EXPONENT, np.int64)
    for name, grad in trees.by_name(fp8.without(fp8.statistics_in(grads), grads)).items():
        if dtypes.is_inexact(grad) and np.size(grad):
            leaves["/".join(name)], exponents = _measured(np.asarray(grad).ravel(), scale)
            histogram += np.bincount(exponents - _LOWEST_EXPONENT, minlength=len(histogram))
    if not leaves:
        raise ValueError("grads has no floating leaves. Pass a tree of gradients.")
    exponents = {int(i) + _LOWEST_EXPONENT: int(histogram[i]) for i in np.flatnonzero(histogram)}
    return RangeReport(scale, leaves, exponents)


def _measured(values: np.ndarray, scale: float) -> tuple[LeafRange, np.ndarray]:
    values = (
        np.concatenate([np.real(values), np.imag(values)]) if np.iscomplexobj(values) else values
    )
    finite = np.abs(values[np.isfinite(values)].astype(np.float64))
    magnitudes = finite[finite > 0]
    scaled, underflows, overflows = magnitudes * scale, {}, {}
    for name, dtype in FORMATS.items():
        info = jnp.finfo(dtype)
        half_ulp = 2.0 ** (math.floor(math.log2(float(info.max))) - info.nmant - 1)
        underflows[name] = int((scaled <= float(info.smallest_subnormal) / 2).sum())
        # A tie rounds to even, and the largest e4m3 is even.
        beyond = np.greater if name == "e4m3" else np.greater_equal
        overflows[name] = int(beyond(scaled, float(info.max) + half_ulp).sum())
    largest = float(magnitudes.max(initial=0))
    counts = values.size, finite.size - magnitudes.size, values.size - finite.size
    exponents = np.clip(np.frexp(magnitudes)[1] - 1, _LOWEST_EXPONENT, 127)
    return LeafRange(*counts, largest, underflows, overflows), exponents
