"""Text for people and JSON for programs."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Console
from rich.filesize import decimal as size
from rich.table import Table

__all__ = [
    "console",
    "count",
    "duration",
    "print_json",
    "print_table",
    "printable",
    "rows_and_deletes",
    "size",
]

_WIDTH_WHEN_PIPED = 200


def console(*, stderr: bool = False) -> Console:
    """Names from a database are text, never markup."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _WIDTH_WHEN_PIPED
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width
    )


def printable(text: str) -> str:
    """With no control characters for a terminal to obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def print_json(document: object) -> None:
    sys.stdout.write(json.dumps(document, indent=2, default=asdict) + "\n")


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], *, left: int = 1
) -> None:
    """The first `left` columns are names; the rest are figures."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(
            *(f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row)
        )
    console().print(table, soft_wrap=False)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rows_and_deletes(rows: int, deleted: int, noun: str = "row") -> str:
    counts = [count(rows, noun)] * bool(rows or not deleted)
    return " and ".join(counts + [count(deleted, "delete")] * bool(deleted))


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s" if isinstance(seconds, float) else f"{seconds} s"
