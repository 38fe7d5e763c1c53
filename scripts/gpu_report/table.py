"""The report as Markdown."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence

from scripts.gpu_report.case import Case
from scripts.gpu_report.workers import Result

STATUSES = ("ok", "failed", "crashed", "timed out", "skipped", "not run")
WITH_FIGURES = ("zoo", "features", "latency")


def summary(machine: Mapping[str, str], cases: Sequence[Case], results: Mapping[str, Result]) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in machine.items()), ""]
    lines += [_row(["Section", *STATUSES]), _row(["---"] * (1 + len(STATUSES)))]
    for section, members in itertools.groupby(cases, lambda case: case.section):
        counts = collections.Counter(results[case.key].status if case.key in results else "not run" for case in members)
        lines.append(_row([section, *(counts[status] for status in STATUSES)]))
    return "\n".join(lines)


def details(cases: Sequence[Case], results: Mapping[str, Result]) -> str:
    """The figures of whole models, and every case that went wrong."""
    lines = [_row(["Case", "Status", "Seconds", "Detail"]), _row(["---"] * 4)]
    for case in cases:
        result = results.get(case.key)
        if result and (case.section in WITH_FIGURES or result.went_wrong):
            figures = ", ".join(f"{name} {_cell(figure)}" for name, figure in result.figures.items())
            lines.append(_row([case.key, result.status, result.seconds, figures or result.detail[-300:]]))
    return "\n".join(lines)


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(_cell, cells))} |"


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split()).replace("|", "\\|")
