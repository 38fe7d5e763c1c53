"""The coverage of one model."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from exporter.errors import Problem
from exporter.reports.document import Bar, Cell, Chart, Column, Document, Remark, Row, Table, Tone
from exporter.reports.remedies import table_entry
from exporter.reports.report import Report
from exporter.text import counted

Item = TypeVar("Item")

FORMAT_VERSION = 1
ROUTES: dict[str, Tone] = {"missing": "bad", "custom": "info", "decomposition": "fine", "library": "good"}

_CUDA = {True: Cell("stays", "good"), False: Cell("leaves", "warn"), None: Cell("")}
_CHARTED_OPS = 8


@dataclasses.dataclass(frozen=True)
class OpCoverage:
    op: str
    calls: int
    dtypes: tuple[str, ...]
    routes: Mapping[str, int]  # the calls by how they are lowered
    onnx_ops: Mapping[str, int]  # the nodes that remain of them in the file
    stays_on_cuda: bool | None  # None if no call is lowered
    cuda_reasons: tuple[str, ...]
    sources: tuple[str, ...]

    @property
    def is_missing(self) -> bool:
        return "missing" in self.routes


@dataclasses.dataclass(frozen=True, repr=False)
class CoverageReport(Report):
    model: str
    target: str
    opset: int
    ops: tuple[OpCoverage, ...]  # the missing ones first, then by their number of calls
    problems: tuple[Problem, ...]  # all that an export would refuse
    notes: tuple[str, ...]

    @property
    def complete(self) -> bool:
        return not self.problems

    def summary(self) -> str:
        """The verdict in one line."""
        ops, missing = counted(len(self.ops), "op"), sum(op.is_missing for op in self.ops)
        if missing:
            return f"Does not export: {missing} of {ops} missing."
        if self.problems:
            return f"Does not export: {counted(len(self.problems), 'problem')}, though no op is missing."
        leaving = sum(op.stays_on_cuda is False for op in self.ops)
        return f"Exports: {ops}, none missing" + (f"; {leaving} would leave the GPU." if leaving else ".")

    def to_dict(self) -> dict[str, Any]:
        fields = json.loads(json.dumps(dataclasses.asdict(self)))  # with lists for tuples
        return {"format_version": FORMAT_VERSION, "complete": self.complete, **fields}

    def document(self) -> Document:
        calls = counted(sum(op.calls for op in self.ops), "call")
        return Document(
            title=f"Coverage of {self.model}",
            verdict=Cell(self.summary(), "good" if self.complete else "bad"),
            facts=[f"{calls}; target {self.target}, opset {self.opset}. No values were compared.", *self.notes],
            findings=list(self._findings()),
            charts=self._charts(),
            legend={route: ROUTES[route] for route in reversed(ROUTES)},
            table=self._table(),
            appendix=self._leaving_the_gpu(),
        )

    def __repr__(self) -> str:
        return f"<CoverageReport of {self.model}: {self.summary()}>"

    def _findings(self) -> Iterator[Remark]:
        groups = collections.defaultdict[str, list[Problem]](list)
        for problem in self.problems:
            groups[problem.op].append(problem)
        for op, problems in groups.items():
            causes = list(dict.fromkeys(f"Cause: {problem.cause}" for problem in problems))
            sources = list(dict.fromkeys(problem.source for problem in problems if problem.source))
            yield Remark(op, causes, sources, table_entry(op))

    def _charts(self) -> list[Chart]:
        calls = _total(op.routes for op in self.ops)
        routes = [Bar(route, {route: calls[route]}, f"{calls[route]:,}") for route in reversed(ROUTES)]
        frequent = sorted(self.ops, key=lambda op: -op.calls)[:_CHARTED_OPS]
        bars = [Bar(op.op, op.routes, f"{op.calls:,}") for op in frequent]
        return [
            Chart("Calls by how they are lowered", routes, calls.total()),
            Chart("Most frequent ops", bars, max((op.calls for op in frequent), default=0)),
        ]

    def _table(self) -> Table:
        columns = [
            Column("op", "code"),
            Column("calls", "number"),
            *map(Column, ["dtypes", "lowered by", "ONNX ops", "CUDA"]),
            Column("source", "source"),
        ]
        filters = {
            "lowered by": [route for route in ROUTES if any(route in op.routes for op in self.ops)],
            "dtype": sorted({dtype for op in self.ops for dtype in op.dtypes}),
            "CUDA": [_CUDA[True].text, _CUDA[False].text],
        }
        return Table("Ops", columns, list(map(_row, self.ops)), filters)

    def _leaving_the_gpu(self) -> Table | None:
        rows = [Row([Cell(op.op), Cell(reason)]) for op in self.ops for reason in op.cuda_reasons]
        return Table("Ops that would leave the GPU", [Column("op", "code"), Column("why")], rows) if rows else None


def merged(model: str, reports: Sequence[CoverageReport]) -> CoverageReport:
    """One report for a model that exports as several graphs."""
    ops = combined(op for report in reports for op in report.ops)
    problems, notes = _union(report.problems for report in reports), _union(report.notes for report in reports)
    return dataclasses.replace(reports[0], model=model, ops=ops, problems=problems, notes=notes)


def combined(entries: Iterable[OpCoverage]) -> tuple[OpCoverage, ...]:
    """One entry for each op, in the order of a report."""
    groups = collections.defaultdict[str, list[OpCoverage]](list)
    for entry in entries:
        groups[entry.op].append(entry)
    return tuple(sorted(map(_sum, groups.values()), key=lambda op: (not op.is_missing, -op.calls, op.op)))


def _sum(entries: Sequence[OpCoverage]) -> OpCoverage:
    routes = _total(entry.routes for entry in entries)
    stays = {entry.stays_on_cuda for entry in entries} - {None}
    return OpCoverage(
        op=entries[0].op,
        calls=routes.total(),
        dtypes=tuple(sorted(_union(entry.dtypes for entry in entries))),
        routes={route: routes[route] for route in ROUTES if route in routes},
        onnx_ops=dict(_total(entry.onnx_ops for entry in entries).most_common()),
        stays_on_cuda=all(stays) if stays else None,
        cuda_reasons=_union(entry.cuda_reasons for entry in entries),
        sources=_union(entry.sources for entry in entries),
    )


def _total(counts: Iterable[Mapping[str, int]]) -> collections.Counter[str]:
    return sum(map(collections.Counter, counts), collections.Counter[str]())


def _union(groups: Iterable[Iterable[Item]]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _row(op: OpCoverage) -> Row:
    routes = [f"{route} ({count})" if count < op.calls else route for route, count in op.routes.items()]
    cuda = _CUDA[op.stays_on_cuda]
    cells = [
        Cell(op.op),
        Cell(f"{op.calls:,}"),
        Cell(", ".join(op.dtypes)),
        Cell(", ".join(routes), ROUTES[next(iter(op.routes))]),
        Cell(", ".join(op.onnx_ops) or ("" if op.stays_on_cuda is None else "no node")),
        cuda,
        Cell("".join(op.sources[:1]), more=op.sources[1:]),
    ]
    return Row(cells, [[*op.routes, *op.dtypes, cuda.text]])
