"""The arguments of an export as one record, checked before any work is done."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from exporter.api.torch_onnx_arguments import TorchOnnxArguments
from exporter.errors import InvalidInputError
from exporter.files.saving import Destination, check_destination
from exporter.passes.older_opsets.converting import OLDER_OPSETS
from exporter.passes.pipeline import Settings
from exporter.validation.loss_budget import LossBudget
from onnx_ops.core.recorder import OPSETS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    # Capturing
    dynamic_shapes: object
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    # Lowering
    custom_translation_table: Mapping[Any, Any] | None
    guards: bool = True
    # Running the passes
    passes: Settings
    # Validating
    verify: bool = True
    more_inputs: Sequence[object] = ()
    budget: LossBudget = dataclasses.field(default_factory=LossBudget)
    # Publishing
    destination: Destination | None = None
    external_data: bool | None = None
    torch_onnx: TorchOnnxArguments = dataclasses.field(default_factory=TorchOnnxArguments)

    def __post_init__(self) -> None:
        passes, opset, opsets = self.passes, self.passes.opset_version, self.passes.target.opsets
        if opset is not None and (type(opset) is not int or opset not in opsets):
            raise InvalidInputError(f"opset {opset!r} is not supported; choose from {opsets[0]} to {opsets[-1]}")
        if passes.serving and not passes.target.serving_dtypes:
            raise InvalidInputError("serving uses ONNX Runtime's own ops, so the target must be cpu or cuda")
        if passes.serving and opset in OLDER_OPSETS:
            raise InvalidInputError(f"serving=True needs opset {OPSETS[0]} or later")
        if passes.serving and self.more_inputs:
            raise InvalidInputError(
                "more_inputs cannot go with serving=True, whose file takes other inputs than the model"
            )
        if passes.quantize and (opset in OLDER_OPSETS or self.torch_onnx.exposes_weights):
            raise InvalidInputError("quantize needs opset 18 or later, and weights that are not inputs")
        if passes.precision and self.torch_onnx.exposes_weights:
            raise InvalidInputError("precision needs weights that are not inputs")
        if passes.precision and passes.serving and passes.precision.dtype not in passes.target.serving_dtypes:
            raise InvalidInputError(f"{passes.target.name} has no attention op for serving in {passes.precision.name}")
        if not passes.precision and not passes.quantize and (self.budget.max_loss is not None or passes.kept.names):
            raise InvalidInputError("max_loss and keep_float32 are for a lossy file; ask for precision or quantize too")
        if self.destination is not None:
            check_destination(self.destination, self.external_data)

    @property
    def lowered_opset(self) -> int:
        """An older one is written by a pass."""
        return max(self.passes.opset_version or self.passes.target.default_opset, OPSETS[0])
