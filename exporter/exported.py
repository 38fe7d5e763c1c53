"""The result of an export."""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnx_ir as ir

from exporter.files.saving import Destination, save_model
from exporter.reports.export_report import ExportReport
from exporter.runtime.runner import Runner


class ExportedModel:
    """An ONNX model in memory. Its weights are views of the PyTorch model's, so save it before training on."""

    def __init__(self, model: ir.Model, report: ExportReport) -> None:
        self.model = model
        self.report = report

    @property
    def model_proto(self) -> onnx.ModelProto:
        return ir.to_proto(self.model)

    def save(self, f: Destination, *, external_data: bool | None = None) -> None:
        """Write to a path, atomically, or to a binary file."""
        save_model(self.model, f, external_data)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on ONNX Runtime, as the callable from `exporter.load` does."""
        return self._runner(*args, **kwargs)

    def reset(self) -> None:
        """Put the mutated buffers back to their values at the time of the export."""
        self._runner.reset()

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self.model)

    def __repr__(self) -> str:
        return f"<ExportedModel with {len(self.model.graph)} nodes>"
