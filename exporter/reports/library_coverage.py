"""What the op library covers: the verdicts that the conformance suite recorded, by operator and dtype."""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib.resources
import json
from collections.abc import Iterator, Mapping
from typing import Any

from exporter.errors import InvalidInputError
from exporter.reports.document import Bar, Cell, Chart, Column, Document, Row, Table, Tone
from exporter.reports.report import Report
from exporter.text import counted

_STATIC, _DYNAMIC, _GRADIENT = "static", "dynamic", "gradient"
_PEER, _TABLE = "torch.onnx.export", "torch.onnx.export with our table"
# By the suffix of a column.
_MODES = {"": _STATIC, "/dynamic": _DYNAMIC, "/gradient": _GRADIENT, "/torch.onnx": _PEER, "/table": _TABLE}
_OWN = (_STATIC, _DYNAMIC)
_DTYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float64": "f64",
    "int64": "i64",
    "bool": "bool",
    "complex64": "c64",
}
_TONES: dict[str, Tone] = {"ok": "good", "refused": "warn", "unrunnable": "bad", "WRONG": "worst"}
_MARKS = {
    verdict: Cell("✓" if verdict == "ok" else verdict[0].upper(), tone, hint=verdict)
    for verdict, tone in _TONES.items()
}
_NO_SAMPLE = Cell("·", "muted", hint="no sample")
_OK, _NOT_OK, _AHEAD, _BEHIND = "ok", "not ok", f"ok, unlike {_PEER}", f"not ok, unlike {_PEER}"

Verdicts = Mapping[str, str]  # of one operator, by column


@dataclasses.dataclass(frozen=True)
class LibraryCoverage(Report):
    results: Mapping[str, Any]

    @classmethod
    def recorded(cls) -> LibraryCoverage:
        return cls(json.loads((importlib.resources.files("exporter.reports") / "conformance.json").read_bytes()))

    def matching(self, word: str) -> LibraryCoverage:
        operators = {name: found for name, found in self._operators.items() if word.lower() in name.lower()}
        if not operators:
            raise InvalidInputError(f"no operator's name holds {word!r}")
        return LibraryCoverage({**self.results, "operators": operators})

    def to_dict(self) -> dict[str, Any]:
        return dict(self.results)

    def document(self) -> Document:
        versions = ", ".join(f"{package} {version}" for package, version in self.results["versions"].items())
        samples = counted(self.results["samples"], "sample") if self.results["samples"] else "all samples"
        return Document(
            title="Operator coverage",
            verdict=Cell(self._headline()),
            facts=[
                "Each result is a run of the conformance suite: PyTorch's own samples of an operator (OpInfo) are "
                "exported, run on ONNX Runtime's CPU provider and compared with eager. An operator is ok when all are.",
                f"Drawn: {samples} per operator, seed {self.results['seed']}. Versions: {versions}.",
            ],
            summary=self._summary(),
            charts=[chart for chart in self._charts() if chart.bars],
            legend=_TONES,
            table=self._matrix(),
            appendix=self._gaps(),
        )

    @property
    def _operators(self) -> Mapping[str, Verdicts]:
        return self.results["operators"]

    @functools.cached_property
    def _counts(self) -> dict[tuple[str, str], collections.Counter[str]]:
        """The verdicts of each (dtype, mode) that was run: ours side by side, and then the peer's."""
        counts = collections.defaultdict[tuple[str, str], collections.Counter[str]](collections.Counter)
        for verdicts in self._operators.values():
            for key, verdict in _by_dtype_and_mode(verdicts).items():
                counts[key][verdict] += 1
        order = list(dict.fromkeys([*_DTYPES, *(dtype for dtype, _ in counts)]))
        modes = list(_MODES.values())
        keys = sorted(counts, key=lambda key: (key[1] not in _OWN, order.index(key[0]), modes.index(key[1])))
        return {key: counts[key] for key in keys}

    @property
    def _dtypes(self) -> list[str]:
        return list(dict.fromkeys(dtype for dtype, _ in self._counts))

    @property
    def _modes(self) -> list[str]:
        return [mode for mode in _MODES.values() if any(mode == other for _, other in self._counts)]

    @property
    def _compared(self) -> list[str]:
        return [dtype for dtype, mode in self._counts if mode == _PEER]

    def _headline(self) -> str:
        dtype = self._dtypes[0]
        ours, peer = (self._counts.get((dtype, mode), collections.Counter()) for mode in (_STATIC, _PEER))
        compared = f"; with {_PEER}, {_share(peer)}" if peer else ""
        return f"{ours['ok']} of {counted(ours.total(), 'operator')} ok in {dtype}{compared}."

    def _summary(self) -> Table:
        def cell(counts: collections.Counter[str] | None) -> Cell:
            if not counts:
                return Cell("·", "muted")
            return Cell(_share(counts) + (f", {counts['WRONG']} wrong" if counts["WRONG"] else ""))

        rows = [
            Row([Cell(dtype), *(cell(self._counts.get((dtype, mode))) for mode in self._modes)])
            for dtype in self._dtypes
        ]
        return Table("Operators that are ok", [Column(title) for title in ("dtype", *self._modes)], rows)

    def _charts(self) -> Iterator[Chart]:
        def bars(keys: Mapping[str, tuple[str, str]]) -> list[Bar]:
            found = {label: self._counts[key] for label, key in keys.items() if key in self._counts}
            return [Bar(label, {v: counts[v] for v in _TONES}, _share(counts)) for label, counts in found.items()]

        for dtype in self._compared:
            exporters = {"onnx-ops": _STATIC, _PEER: _PEER, "… with our table": _TABLE}
            yield Chart(f"By exporter, in {dtype}", bars({label: (dtype, mode) for label, mode in exporters.items()}))
        for mode in _OWN:
            yield Chart(f"By dtype, {mode} shapes", bars({dtype: (dtype, mode) for dtype in self._dtypes}))

    def _matrix(self) -> Table:
        columns = [_column(dtype, mode) for dtype, mode in self._counts]
        rows = []
        for name in sorted(self._operators, key=str.lower):
            verdicts = _by_dtype_and_mode(self._operators[name])
            marks = [_MARKS[verdicts[key]] if key in verdicts else _NO_SAMPLE for key in self._counts]
            rows.append(Row([Cell(name), *marks], list(_choices(verdicts))))
        caption = (
            "✓ ok. R refused: the export raised an error. U unrunnable: the file did not load or run. "
            "W wrong: it ran and differs, if only by rounding. · no sample. "
            "Each dtype has a mark for static and one for dynamic shapes."
        )
        if self._compared:
            caption += f" {_PEER} ran in {', '.join(self._compared)}"
            caption += ", as it is and with onnx_ops.translation_table()." if _TABLE in self._modes else "."
        filters = {"dtype": self._dtypes, "result": [_OK, _NOT_OK, *([_AHEAD, _BEHIND] if self._compared else [])]}
        return Table("Operators", [Column("operator", "code"), *columns], rows, filters, caption)

    def _gaps(self) -> Table | None:
        rows = [
            Row(
                [Cell(", ".join(names)), Cell(", ".join(gap["columns"])), _verdict(gap["verdict"]), Cell(gap["reason"])]
            )
            for gap in self.results["gaps"]
            if (names := [name for name in gap["operators"] if name in self._operators])
        ]
        columns = [Column("operators", "code"), *map(Column, ["columns", "result", "reason"])]
        return Table("Known gaps", columns, rows) if rows else None


def _column(dtype: str, mode: str) -> Column:
    if mode in _OWN:
        return Column(mode, "mark", dtype, dtype, _DTYPES.get(dtype, dtype))
    if mode == _GRADIENT:
        return Column(dtype, "mark", _GRADIENT, dtype, "grad")
    return Column(dtype if mode == _PEER else "our table", "mark", _PEER, dtype, "torch.onnx")


def _verdict(verdict: str) -> Cell:
    return Cell(verdict, _TONES[verdict])


def _share(counts: collections.Counter[str]) -> str:
    return f"{counts['ok']} of {counts.total()}"


def _by_dtype_and_mode(verdicts: Verdicts) -> dict[tuple[str, str], str]:
    parts = {column.partition("/"): verdict for column, verdict in verdicts.items()}
    return {(dtype, _MODES[slash + mode]): verdict for (dtype, slash, mode), verdict in parts.items()}


def _choices(verdicts: Mapping[tuple[str, str], str]) -> Iterator[list[str]]:
    for dtype in dict.fromkeys(dtype for dtype, _ in verdicts):
        static, dynamic, peer = (verdicts.get((dtype, mode)) for mode in (*_OWN, _PEER))
        choices = [dtype, _OK if {static, dynamic, verdicts.get((dtype, _GRADIENT))} <= {"ok", None} else _NOT_OK]
        if static and peer and (static == "ok") != (peer == "ok"):
            choices.append(_AHEAD if static == "ok" else _BEHIND)
        yield choices
