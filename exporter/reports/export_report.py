"""What an export did: its closing summary, and the same as JSON data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from exporter.cuda.placement import Placement, placement
from exporter.graph.guards import guards_of
from exporter.interface.metadata import Interface, Port
from exporter.lowering.requests import DroppedRequest
from exporter.reports.precision_report import PrecisionReport
from exporter.reports.quantization_report import QuantizationReport
from exporter.reports.stopwatch import describe_stages
from exporter.runtime.signature import describe
from exporter.text import counted, in_units, printable
from exporter.validation.report import ValidationReport

FORMAT_VERSION = 1
_SHOWN_PORTS = 6


@dataclasses.dataclass(frozen=True, repr=False)
class ExportReport:
    model: ir.Model
    target: str
    size: int | None  # in bytes, if saved
    seconds: float  # without validation
    dropped: Sequence[DroppedRequest]
    notes: Sequence[str]
    validation: ValidationReport | None
    quantization: QuantizationReport | None
    program: str  # as it was captured
    precision: PrecisionReport | None = None
    stages: Mapping[str, float] = dataclasses.field(default_factory=dict)  # the seconds of each

    @functools.cached_property
    def placement(self) -> Placement:
        return placement(self.model)

    def summary(self, verbose: bool = False) -> str:
        """What a user may act on. `verbose` adds the dropped requests, and a placement that has no findings."""
        facts = self._facts()
        size = "not saved" if self.size is None else in_units(self.size)
        graph = f"{counted(facts['nodes'], 'node')}, opset {facts['opset']}, target {self.target}"
        required = {guard["condition"] for guard in facts["requirements"]}
        shows_placement = verbose or self.target == "cuda" or self.placement.findings
        dropped = self.dropped if verbose else ()
        sections = {
            "Model": [f"{graph}, {size}"],
            "Inputs": _port_lines(facts["inputs"]),
            "Outputs": _port_lines(facts["outputs"]),
            "State": _port_lines(facts["state"]),
            "Requires": [_at(**guard) for guard in facts["requirements"]],
            "Assumes": [
                _at(**assumption) for assumption in facts["assumptions"] if assumption["condition"] not in required
            ],
            "Validation": [self.validation.summary() if self.validation else "not run (verify=False)"],
            "Precision": self.precision.lines() if self.precision else [],
            "Quantized": self.quantization.lines() if self.quantization else [],
            "Placement": [self.placement.summary()] if shows_placement else [],
            "Dropped": [_at(f"{entry.request} in {entry.op}", entry.source) for entry in dropped],
            "Notes": self.notes,
            "Time": [describe_stages(self.stages)] if self.stages else [],
        }
        return "\n".join(
            f"{'' if index else title:12}{line}"
            for title, entries in sections.items()
            for index, line in enumerate(line for entry in entries for line in printable(entry).splitlines())
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "target": self.target,
            "size": self.size,
            "seconds": self.seconds,
            "stages": dict(self.stages),
            **self._facts(),
            "validation": self.validation.to_dict() if self.validation else None,
            "precision": self.precision.to_dict() if self.precision else None,
            "quantization": self.quantization.to_dict() if self.quantization else None,
            "placement": self.placement.to_dict(),
            "dropped": list(map(dataclasses.asdict, self.dropped)),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return self.summary()

    def _facts(self) -> dict[str, Any]:
        graph, interface = self.model.graph, Interface.of(self.model)
        mutated = {*interface.mutated_inputs, *(port.name for port in interface.state)}
        inputs = _ports((*interface.inputs, *interface.state), graph.inputs)
        inputs = [port | {"mutated": port["name"] in mutated} for port in inputs]
        return {
            "opset": self.model.opset_imports[""],
            "nodes": sum(1 for _ in graph.all_nodes()),
            "inputs": inputs[: len(interface.inputs)],
            "outputs": _ports(interface.outputs, graph.outputs),
            "state": inputs[len(interface.inputs) :],
            "assumptions": list(map(dataclasses.asdict, interface.assumptions)),
            "requirements": list(map(dataclasses.asdict, guards_of(self.model))),
        }


def _ports(ports: Iterable[Port], values: Iterable[ir.Value]) -> list[dict[str, object]]:
    by_name = {value.name: value for value in values}
    return [dataclasses.asdict(port) | _type_of(by_name[port.name]) for port in ports]


def _type_of(value: ir.Value) -> dict[str, object]:
    assert value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else size.value or "?" for size in value.shape]
    wrappers = {"sequence": ir.SequenceType, "optional": ir.OptionalType}
    flags = {name: True for name, kind in wrappers.items() if isinstance(value.type, kind)}
    return {"dtype": value.dtype.numpy().name, "shape": shape, **flags}


def _port_lines(ports: Sequence[dict[str, Any]]) -> list[str]:
    shown = ports if len(ports) <= _SHOWN_PORTS + 1 else ports[:_SHOWN_PORTS]
    lines = [
        f"{port['name']}: {'a list of ' if port.get('sequence') else ''}{describe(port['dtype'], port['shape'])}"
        + (", optional" if port.get("optional") else "")
        + (", complex as pairs" if port["kind"] == "complex" else "")
        + (", mutated" if port.get("mutated") else "")
        for port in shown
    ]
    return lines if shown is ports else [*lines, f"and {len(ports) - len(shown)} more"]


def _at(condition: str, source: str) -> str:
    return f"{condition}\n    at {source}" if source else condition
