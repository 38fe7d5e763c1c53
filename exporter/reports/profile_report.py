"""A profile as text, as JSON data, and as a page."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from exporter.errors import InvalidInputError
from exporter.files import atomic
from exporter.profiling.results import Cost, FileProfile, Grouping, Latency
from exporter.reports.profile_page import as_page
from exporter.text import aligned, counted, in_units, printable

FORMAT_VERSION = 1
_GROUPINGS: dict[Grouping, str] = {"module": "Module", "source": "Source line", "operator": "Operator"}
_ROWS = 12
_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")
_SUFFIXES = (".html", ".json", ".txt")
_CLOSE = 0.1  # how far the sum of the parts may be from the latency without a note

Costs = Mapping[str | None, Cost]


@dataclasses.dataclass(frozen=True, repr=False)
class ProfileReport:
    files: Sequence[FileProfile]
    eager: Latency | None
    threads: int

    def summary(self) -> str:
        first = self.files[0]
        lines = [f"On {first.provider.upper()} with {counted(self.threads, 'thread')}"]
        for title, file in zip(self._titles(), self.files, strict=True):
            if file is first or file.inputs != first.inputs:
                shown = [f"{name} {text}" for name, text in file.inputs.items()]
                rest = f" and {len(shown) - 4} more" if len(shown) > 4 else ""
                lines.append(f"Inputs{'' if file is first else f' of {title}'}: {', '.join(shown[:4]) or 'none'}{rest}")
        tables = [self._overview(), *map(self._breakdown, _GROUPINGS)]
        parts = [lines, *(aligned(table) for table in tables if table), self.notes]
        return "\n\n".join("\n".join(map(printable, part)) for part in parts if part)

    @property
    def notes(self) -> list[str]:
        notes = []
        for title, file in zip(self._titles(), self.files, strict=True):
            if file.provider != "cpu":
                notes.append(f"{title}: a node's time is the host's, which does not wait for the GPU to finish it.")
            elif abs(file.total.seconds / file.latency.median - 1) > _CLOSE:
                cause = "a busy machine disturbs both, and nodes of a few microseconds are timed roughly"
                notes.append(f"{title}: the parts do not add up to the latency; {cause}.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "threads": self.threads,
            "files": list(map(_file_data, self.files)),
            "eager": self.eager and dataclasses.asdict(self.eager),
            "notes": self.notes,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page that works offline, as JSON or as text, by the path's suffix."""
        match suffix_of(path):
            case ".html":
                atomic.write_text(path, as_page(self.to_dict(), self._titles()))
            case ".json":
                atomic.write_text(path, json.dumps(self.to_dict(), indent=2) + "\n")
            case _:
                atomic.write_text(path, self.summary() + "\n")

    def __repr__(self) -> str:
        return self.summary()

    def _titles(self) -> list[str]:
        names = [Path(file.file).name for file in self.files]
        return names if len(set(names)) == len(names) else [file.file for file in self.files]

    def _overview(self) -> list[list[str]]:
        reference = self.eager or self.files[0].latency
        rows = [["", "latency", "middle half", "runs", "speed", "peak memory", "weights", "parts add to", "in modules"]]
        for title, file in zip(self._titles(), self.files, strict=True):
            memory = [in_units(file.peak_bytes), in_units(file.weight_bytes)]
            shares = [f"{file.total.seconds / file.latency.median:.0%}", f"{file.attributed:.1%}"]
            rows.append([title, *_latency_cells(file.latency, reference), *memory, *shares])
        if self.eager:
            rows.append(["eager PyTorch", *_latency_cells(self.eager, reference), "", "", "", ""])
        return rows if len(rows) > 2 else [row[:4] + row[5:] for row in rows]

    def _breakdown(self, grouping: Grouping) -> list[list[str]]:
        """The slowest rows, and one for the rest. Empty if no file has such names."""
        columns: list[Costs] = [file.by(grouping) for file in self.files]
        if grouping == "module" and max(map(len, columns)) > _ROWS:
            columns = list(map(_with_layers_merged, columns))
        names = list(dict.fromkeys(name for costs in columns for name in costs))
        if names in ([], [None]):
            return []
        names.sort(key=lambda name: -max(costs.get(name, Cost()).seconds for costs in columns))
        groups = {_label(name): [name] for name in names[:_ROWS]}
        if rest := names[_ROWS:]:
            groups[f"({len(rest):,} more)"] = rest
        is_alone = len(self.files) == 1
        header = (
            ["time", "", "FLOPs", "bytes"] if is_alone else [cell for title in self._titles() for cell in (title, "")]
        )
        rows = [[_GROUPINGS[grouping], *header]]
        for label, members in groups.items():
            rows.append([label])
            for file, costs in zip(self.files, columns, strict=True):
                found = [costs[name] for name in members if name in costs]
                rows[-1] += list(_cost_cells(sum(found, Cost()), file))[: 4 if is_alone else 2] if found else ["-", ""]
        return rows


def suffix_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in _SUFFIXES:
        raise InvalidInputError(f"cannot tell a profile's format from {path}; end it in {', '.join(_SUFFIXES)}")
    return suffix


def _file_data(file: FileProfile) -> dict[str, Any]:
    groups = {
        f"by_{grouping}": [{"name": name, **vars(cost)} for name, cost in file.by(grouping).items()]
        for grouping in _GROUPINGS
    }
    return {
        "file": file.file,
        "provider": file.provider,
        "inputs": dict(file.inputs),
        "latency": dataclasses.asdict(file.latency),
        "memory": {"peak": file.peak_bytes, "weights": file.weight_bytes, "working": file.working_bytes},
        "total": dataclasses.asdict(file.total),
        "attributed": file.attributed,
        **groups,
        "guards": list(map(dataclasses.asdict, file.guards)),
        "kernels": [
            {key: list(value) if isinstance(value, tuple) else value for key, value in vars(kernel).items()}
            | {"cost": dict(vars(kernel.cost))}
            for kernel in file.kernels
        ],
    }


def _with_layers_merged(costs: Costs) -> Costs:
    """`layer.0.dense` and `layer.1.dense` become `layer.*.dense`."""
    merged = collections.defaultdict[str | None, Cost](Cost)
    for name, cost in costs.items():
        merged[name and _INDEX.sub("*", name)] += cost
    return merged


def _label(name: str | None) -> str:
    return "(unknown)" if name is None else name.replace("\n", " ") or "(the model itself)"


def _latency_cells(latency: Latency, reference: Latency) -> list[str]:
    spread = f"{_milliseconds(latency.lower_quartile)} to {_milliseconds(latency.upper_quartile)}"
    speed = f"{reference.median / latency.median:.2f}x"
    return [f"{_milliseconds(latency.median)} ms", spread, f"{latency.runs:,}", speed]


def _cost_cells(cost: Cost, file: FileProfile) -> Iterator[str]:
    yield f"{_milliseconds(cost.seconds)} ms"
    yield f"{cost.seconds / (file.total.seconds or 1):.1%}"
    unit, scale = next(pair for pair in [(" G", 1e9), (" M", 1e6), (" k", 1e3), ("", 0)] if cost.flops >= pair[1])
    yield f"{cost.flops / scale:.1f}{unit}" if unit else str(cost.flops)
    yield in_units(cost.bytes)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds >= 0.1 else 2 if seconds >= 1e-3 else 3}f}"
