"""What a report shows, apart from any format. Every string here is plain text, which each format escapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

Tone = Literal["", "good", "fine", "info", "warn", "bad", "worst", "muted"]


@dataclasses.dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = ""
    more: Sequence[str] = ()  # further lines, which a format may fold away
    hint: str = ""  # what a mark stands for


@dataclasses.dataclass(frozen=True)
class Column:
    """The text formats join the columns of a group into one."""

    title: str
    style: Literal["text", "code", "source", "number", "mark"] = "text"
    group: str = ""
    only_for: str = ""  # a filter's choice: its other choices hide this column
    short: str = ""  # its header in a narrow terminal


@dataclasses.dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    choices: Sequence[Sequence[str]] = ()  # it shows if one of these sets holds what all the filters have chosen


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    filters: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # the choices of each
    caption: str = ""


@dataclasses.dataclass(frozen=True)
class Bar:
    label: str
    parts: Mapping[str, int]  # by the names in the chart's legend
    figure: str


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    bars: Sequence[Bar]
    full: int = 0  # the count that fills the width; 0 when each bar fills it


@dataclasses.dataclass(frozen=True)
class Remark:
    title: str
    lines: Sequence[str]
    sources: Sequence[str] = ()
    code: str = ""
    invitation: str = "To add it, give the export your own lowering:"  # introduces the code


@dataclasses.dataclass(frozen=True)
class Document:
    title: str
    verdict: Cell
    facts: Sequence[str]
    table: Table
    findings: Sequence[Remark] = ()
    summary: Table | None = None  # the charts' figures, for the formats that draw none
    charts: Sequence[Chart] = ()
    legend: Mapping[str, Tone] = dataclasses.field(default_factory=dict)
    appendix: Table | None = None
