"""The last step of an export: the file gets its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path

import onnx_ir as ir

from exporter.api.options import Options
from exporter.errors import ModelFileError, ValidationError
from exporter.files.saving import save_model, save_rejected
from exporter.files.weight_inputs import with_weights_as_inputs
from exporter.runtime.session import Source


def publish(
    model: ir.Model, weights: Collection[str], options: Options, approve: Callable[[Source], None]
) -> int | None:
    """An existing file gives way only to one that `approve` lets pass. Returns the size saved."""
    f, external_data = options.destination, options.external_data
    if options.torch_onnx.exposes_weights:
        approve(model)
        exposed = with_weights_as_inputs(model, weights, keep_values=options.torch_onnx.export_params)
        return None if f is None else save_model(exposed, f, external_data)
    path = Path(f) if isinstance(f, str | os.PathLike) else None
    if path is None or not path.is_file():
        size = None if f is None else save_model(model, f, external_data)
        approve(path if path and path.is_file() else model)
        return size
    try:
        return save_model(model, path, external_data, approve=approve)
    except ValidationError as error:
        try:
            fate = f"is in {save_rejected(model, path, external_data)}"
        except ModelFileError as failure:
            fate = f"was not saved: {failure}"
        raise ValidationError(f"{error}\n{path} is as it was; the rejected model {fate}", error.report) from None
