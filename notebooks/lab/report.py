"""Tables and verdicts, written from the numbers of the run."""

from collections.abc import Sequence
from typing import Any

from IPython.display import Markdown, display

from benchmarks.common.formats import markdown_table, spread

from .study import Study, gap


def losses(studies: Sequence[Study], more: dict[str, Sequence[Any]] | None = None) -> None:
    """The mean and the range over seeds. `more` adds columns."""
    columns: dict[str, Sequence[Any]] = {
        "Method": [study.name for study in studies],
        "Setting": [study.tuning for study in studies],
        "Final loss": [spread(study.final) for study in studies],
        "Against the first": ["", *(gap(study, studies[0]) for study in studies[1:])],
    }
    table(columns | (more or {}))


def table(columns: dict[str, Sequence[Any]]) -> None:
    display(Markdown(markdown_table(list(columns), zip(*columns.values(), strict=True))))


def verdict(claim: str, held: Any, evidence: str, *, testable: Any = True) -> None:
    """A claim is not `testable` if the run does not show its premise."""
    outcome = "Could not be tested" if not testable else "Held" if held else "Did not hold"
    display(Markdown(f"**{outcome} at this size: {claim}.** {evidence}"))
