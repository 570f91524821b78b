"""Prints results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.common.formats import format_table
from benchmarks.measure import Contender


class Result(NamedTuple):
    name: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None
    decimals: int = 2

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and not self.measured >= self.at_least  # Or NaN.
        return too_low or (self.at_most is not None and not self.measured <= self.at_most)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{format_table(header, rows)}", flush=True)


def format_milliseconds(contender: Contender, decimals: int = 0) -> str:
    low, median, high = (1000 * s for s in statistics.quantiles(contender.seconds, n=4))
    return f"{median:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"


def print_times(title: str, contenders: dict[str, Contender], params: int) -> None:
    def row(name: str, contender: Contender) -> list[str]:
        return [name, format_milliseconds(contender), f"{contender.temporary_bytes / params:.4f}"]

    header = "Contender", "ms: median (quartiles)", "Temporaries, bytes/param"
    print_table(title, header, (row(*entry) for entry in contenders.items()))


def print_results(results: Sequence[Result]) -> None:
    def row(result: Result) -> list[str]:
        bounds = ("at least", result.at_least), ("at most", result.at_most)
        target = ", ".join(f"{word} {bound:g}" for word, bound in bounds if bound is not None)
        verdict = "MISSED" if result.missed else "met" if target else ""
        return [result.name, f"{result.measured:.{result.decimals}f}", target, verdict]

    print_table("Summary", ("Figure", "Measured", "Target", "Verdict"), map(row, results))
