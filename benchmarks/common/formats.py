"""How results are written, in the notebooks and the benchmarks alike."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def format_range(values: Any, style: str = ".3f") -> str:
    return f"{np.mean(values):{style}} ({np.min(values):{style}} to {np.max(values):{style}})"


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = header, ["---"] * len(header), *rows
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
