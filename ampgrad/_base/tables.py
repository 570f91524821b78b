"""Plain-text tables and sizes, for the reports."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns the rows in left-aligned columns under `header`, or nothing if there are no rows."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines) if rows else ""


def format_bytes(size: float) -> str:
    from rich import filesize  # Here, so that `import ampgrad` does not load Rich.

    return filesize.decimal(size, precision=2)  # pyright: ignore[reportArgumentType]
