"""A document for a terminal, and as Markdown."""

from __future__ import annotations

import io
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from exporter.reports.document import Cell, Document, Remark, Table
from exporter.text import PIPED_WIDTH, markdown_text, plain_table, printable

_STYLES = {"good": "green", "info": "magenta", "warn": "yellow", "bad": "red", "worst": "bold red", "muted": "dim"}
_ROOM_FOR_CODE = 180  # the width from which a terminal has a column for source text
_ROOM_FOR_HEADERS = 130
_MARKDOWN_LINES = 5  # of one cell


def print_document(document: Document, console: Console, *, brief: bool = False) -> None:
    """The verdict comes last, where a long table leaves it in sight."""
    console.print(Text(printable(document.title), "bold"), end="\n\n")
    for finding in document.findings:
        console.print(Text(printable(finding.title), "bold red"))
        lines = [*(f"at {source}" for source in finding.sources), *finding.lines]
        lines += [finding.invitation, textwrap.indent(finding.code, "    ")] if finding.code else []
        console.print(Text(textwrap.indent(printable("\n".join(lines)), "  ")), soft_wrap=True, end="\n\n")
    for table in filter(None, [*(() if brief else (document.table, document.appendix)), document.summary]):
        _print_table(table, console)
    for fact in document.facts:
        console.print(Text(printable(fact), "dim"))
    console.print(_styled(document.verdict))


def as_text(document: Document) -> str:
    print_document(document, Console(file=(text := io.StringIO()), width=PIPED_WIDTH, color_system=None))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_markdown(document: Document) -> str:
    blocks = [
        f"# {markdown_text(document.title)}",
        f"**{markdown_text(document.verdict.text)}**",
        *map(markdown_text, document.facts),
        *(block for finding in document.findings for block in _finding_blocks(finding)),
    ]
    for table in filter(None, [document.summary, document.table, document.appendix]):
        blocks += [f"## {markdown_text(table.title)}", markdown_text(table.caption), _markdown_table(table)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _print_table(table: Table, console: Console) -> None:
    header = _header(table, short=console.width < _ROOM_FOR_HEADERS)
    rows = [[Text(" ").join(map(_styled, cells)) for cells in _grouped(table, row.cells)] for row in table.rows]
    if table.columns[-1].style == "source" and console.width < _ROOM_FOR_CODE:
        header.pop()
        rows = [[texts[0] + _place(row.cells[-1]), *texts[1:-1]] for texts, row in zip(rows, table.rows, strict=True)]
    console.print(Text(printable(table.title), "bold underline"))
    grid = plain_table(header, rows)
    # Short of room, the other columns fold before the names do.
    longest = max(map(len, [header[0], *(line for row in rows for line in row[0].plain.splitlines())]))
    grid.columns[0].width = min(longest, console.width // 3)
    console.print(grid)
    console.print(Text(printable(table.caption + "\n" if table.caption else ""), "dim"))


def _place(source: Cell) -> Text:
    """The file and line alone, to go under a name."""
    place = source.text.partition(": ")[0].rpartition("/")[2]
    return _styled(Cell(f"\n  {place}", "muted", source.more)) if place else Text()


def _grouped(table: Table, cells: Sequence[Cell]) -> Iterator[list[Cell]]:
    pairs = zip(table.columns, cells, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: pair[0].group or pair[0].title):
        yield [cell for _, cell in group]


def _header(table: Table, *, short: bool = False) -> list[str]:
    return list(dict.fromkeys((short and column.short) or column.group or column.title for column in table.columns))


def _styled(cell: Cell) -> Text:
    rest = f" (+{len(cell.more)})" if cell.more else ""
    return Text.assemble((printable(cell.text), _STYLES.get(cell.tone, "")), (rest, "dim"))


def _finding_blocks(finding: Remark) -> Iterator[str]:
    yield f"## {markdown_text(finding.title)}"
    yield "\n".join(f"- {markdown_text(source)}" for source in finding.sources)
    yield from map(markdown_text, finding.lines)
    if finding.code:
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", finding.code)))
        yield markdown_text(finding.invitation)
        yield f"{fence}python\n{printable(finding.code)}\n{fence}"


def _markdown_table(table: Table) -> str:
    header = list(map(markdown_text, _header(table)))
    rows = [[" ".join(map(_markdown_cell, cells)) for cells in _grouped(table, row.cells)] for row in table.rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in [header, ["---"] * len(header), *rows])


def _markdown_cell(cell: Cell) -> str:
    lines = [cell.text, *cell.more]
    rest = [f"and {len(lines) - _MARKDOWN_LINES} more"] if len(lines) > _MARKDOWN_LINES else []
    return markdown_text("\n".join([*lines[:_MARKDOWN_LINES], *rest]))
