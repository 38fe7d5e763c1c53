"""Showing the user's names and source lines as text, whatever they hold."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Control characters steer a terminal, and the direction marks reorder what follows them.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#@]|:(?=[a-z/+_-])|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_STARTS_BLOCK = re.compile(r"^(\d*)([-+]|(?<=\d)[.)](?= |$))")
PIPED_WIDTH = 10_000


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def in_units(size: int) -> str:
    unit, scale = next((pair for pair in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)] if size >= pair[1]), ("", 0))
    return f"{size / scale:.1f} {unit}" if unit else counted(size, "byte")


def plain_console() -> Console:
    """A console that takes strings literally, and folds no line that goes to a file or a pipe."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    plain_console().print(plain_table(header, rows))


def plain_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return table


def aligned(rows: list[list[str]]) -> list[str]:
    """Names to the left, and figures to the right."""
    rows = [list(map(printable, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip() for name, *cells in rows]


def markdown_text(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text).strip()).replace("\n", "<br>")
    return _STARTS_BLOCK.sub(r"\1\\\2", escaped)
