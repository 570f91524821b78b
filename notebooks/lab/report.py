"""Tables and verdicts, written from the numbers of the run."""

from collections.abc import Sequence
from typing import Any

from IPython.display import Markdown, display

from benchmarks.common.formats import format_range, format_table

from .study import Study, measure_gap


def show_losses(studies: Sequence[Study], more: dict[str, Sequence[Any]] | None = None) -> None:
    """Shows the mean and the range over seeds. `more` adds columns."""
    columns: dict[str, Sequence[Any]] = {
        "Method": [study.name for study in studies],
        "Setting": [study.tuning for study in studies],
        "Final loss": [format_range(study.final) for study in studies],
        "Against the first": ["", *(measure_gap(study, studies[0]) for study in studies[1:])],
    }
    show_table(columns | (more or {}))


def show_table(columns: dict[str, Sequence[Any]]) -> None:
    display(Markdown(format_table(list(columns), zip(*columns.values(), strict=True))))


def show_verdict(claim: str, held: Any, evidence: str, *, testable: Any = True) -> None:
    """Shows whether a claim held. It is not `testable` if the run lacks its premise."""
    outcome = "Could not be tested" if not testable else "Held" if held else "Did not hold"
    display(Markdown(f"**{outcome} at this size: {claim}.** {evidence}"))
