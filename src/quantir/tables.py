"""Plain text for reports and messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """`text` with its control characters escaped, since a name from a model may hold anything."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_names(names: Iterable[str], most: int = 3) -> str:
    """Such as "`a`, `b`, `c` and 2 more"."""
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Lay out `rows` in columns. `align` has a "<" or ">" for each column; those past its end go left."""
    lines = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    formats = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths, strict=True)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
