"""Counts the values that each narrow float type would lose."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ampgrad._base import arguments

FORMATS = {
    "fp16": jnp.float16,
    "bf16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}
LOWEST_EXPONENT = -149


class LeafRange(NamedTuple):
    """Counts of one leaf's values, at the report's scale.

    Attributes:
        size: All values. A complex one counts as two.
        zeros: Those that are zero already.
        non_finite: Those that are NaN or inf already.
        largest: The largest finite magnitude, unscaled.
        underflows: By format, those that are not zero but would round to it.
        overflows: By format, those that are finite but would round beyond its range.
    """

    size: int
    zeros: int
    non_finite: int
    largest: float
    underflows: dict[str, int]
    overflows: dict[str, int]


def get_limits(format: str) -> Any:
    return jnp.finfo(FORMATS[arguments.parse_choice("format", format, tuple(FORMATS))])


def combine_counts(rows: Collection[LeafRange]) -> LeafRange:
    return LeafRange(
        size=sum(row.size for row in rows),
        zeros=sum(row.zeros for row in rows),
        non_finite=sum(row.non_finite for row in rows),
        largest=max(row.largest for row in rows),
        underflows={name: sum(row.underflows[name] for row in rows) for name in FORMATS},
        overflows={name: sum(row.overflows[name] for row in rows) for name in FORMATS},
    )


def count_values(values: np.ndarray, scale: float) -> tuple[LeafRange, np.ndarray]:
    """Returns the counts of `values`, and the exponent of each finite one that is not zero."""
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
    exponents = np.clip(np.frexp(magnitudes)[1] - 1, LOWEST_EXPONENT, 127)
    return LeafRange(*counts, largest, underflows, overflows), exponents
