"""Plain-text tables and sizes, for the reports."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns; nothing at all without rows."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines) if rows else ""


def format_bytes(size: float) -> str:
    for unit, bytes_ in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= bytes_:
            return f"{size / bytes_:.2f} {unit}"
    return f"{size:.0f} B"
