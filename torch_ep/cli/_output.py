"""Tables for stdout, and progress for stderr."""

import sys
import time
from collections.abc import Sequence

Row = dict[str, str | int | float]

_START = time.monotonic()


def progress(message: str) -> None:
    print(f"[{time.monotonic() - _START:5.1f} s] {message}", file=sys.stderr, flush=True)


def table(rows: Sequence[Row]) -> str:
    """Markdown that also reads well in a terminal. A row may lack columns."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names] + [[_cell(row.get(name, "")) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cell(value: str | int | float) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")
    return str(value)
