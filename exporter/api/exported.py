"""The result of an export."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import onnx
import onnx_ir as ir

from exporter.errors import InvalidInputError
from exporter.files.checksums import Checksums
from exporter.files.saving import Destination, save_model
from exporter.files.weight_inputs import with_weights_as_inputs
from exporter.reports.export_report import ExportReport
from exporter.runtime.runner import Runner
from exporter.runtime.signature import listed


class ExportedModel:
    """An ONNX model in memory. Its weights are views of the PyTorch model's, and it refuses to go on if they change."""

    def __init__(self, model: ir.Model, report: ExportReport, weights: Collection[str] = ()) -> None:
        self.model = model
        self.report = report
        self._weights = weights
        self._checksums = Checksums(model)

    @property
    def model_proto(self) -> onnx.ModelProto:
        return ir.to_proto(self._as_validated())

    def save(
        self,
        f: Destination,
        *,
        external_data: bool | None = None,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
    ) -> None:
        """Write to a path, atomically, or to a binary file. The last two options make inputs of the weights."""
        model = self._as_validated()
        if keep_initializers_as_inputs or not include_initializers:
            model = with_weights_as_inputs(model, self._weights, keep_values=include_initializers)
        save_model(model, f, external_data)

    def optimize(self) -> None:
        """For code written for `torch.onnx.export`. The export has optimized the graph, before it validated it."""

    def initialize_inference_session(self) -> None:
        """Load the model into ONNX Runtime now, and not at the first call."""
        _ = self._runner

    def release(self) -> None:
        """Let go of the ONNX Runtime session, and with it the state of mutated buffers."""
        vars(self).pop("_runner", None)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Run on ONNX Runtime, as the callable from `exporter.load` does."""
        return self._runner(*args, **kwargs)

    def reset(self) -> None:
        """Put the mutated buffers back to their values at the time of the export."""
        self._runner.reset()

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._as_validated())

    def _as_validated(self) -> ir.Model:
        """Some weights are copies, such as a folded batch norm, so going on would mix old ones with new."""
        if changed := self._checksums.changed():
            raise InvalidInputError(
                f"the model's weights have changed since the export ({listed(changed, 3)}); "
                "export it again, or save before training on"
            )
        return self.model

    def __repr__(self) -> str:
        return f"<ExportedModel with {len(self.model.graph)} nodes>"
