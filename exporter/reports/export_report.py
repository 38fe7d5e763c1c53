"""What an export did."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from exporter.lowering.requests import DroppedRequest
from exporter.validation.report import ValidationReport


@dataclasses.dataclass(frozen=True)
class ExportReport:
    model: ir.Model = dataclasses.field(repr=False)
    target: str
    size: int | None  # in bytes, if saved
    seconds: float  # without validation
    dropped: Sequence[DroppedRequest]
    notes: Sequence[str]
    validation: ValidationReport | None
