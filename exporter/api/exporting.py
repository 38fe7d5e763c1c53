"""An export from end to end: compile, save, validate, report."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from exporter.api.compiling import Options, compile_model, progress
from exporter.api.exported import ExportedModel
from exporter.api.torch_onnx_arguments import TorchOnnxArguments, with_trailing_keywords
from exporter.capture.capturing import ONE_AT_A_TIME, example_arguments
from exporter.errors import InvalidInputError, ModelFileError, ValidationError
from exporter.files import atomic
from exporter.files.saving import Destination, check_destination, save_model, save_rejected
from exporter.files.source_metadata import remove_source_metadata
from exporter.files.weight_inputs import with_weights_as_inputs
from exporter.isolation.garbage import young_collections_only
from exporter.passes.older_opsets.converting import OLDER_OPSETS
from exporter.passes.quantize.quantizing import Request, plan_quantization
from exporter.passes.serving.rewriting import check_serving_target
from exporter.reports.export_report import ExportReport
from exporter.reports.quantization_report import QuantizationReport
from exporter.runtime.session import Source
from exporter.validation import verdict
from exporter.validation.blame.finding import ExportContext
from exporter.validation.loss import measure_loss
from exporter.validation.quantized import verify_quantized
from exporter.validation.report import ValidationReport
from exporter.validation.serving import verify_serving


def export(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Any = (),
    f: Destination | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    custom_translation_table: Mapping[Any, Any] | None = None,
    external_data: bool | None = None,
    optimize: bool = True,
    verify: bool = True,
    target: str = "portable",
    serving: bool = False,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    more_inputs: Sequence[Any] = (),
    guards: bool = True,
    source_metadata: bool = True,
    **others: Any,
) -> ExportedModel:
    """Export a module, a function or an ExportedProgram to ONNX. Arguments mean what they do in `torch.onnx.export`.

    Args:
        model: It is left as it was: its mode, its buffers, the inputs and the random state too.
        args: The example inputs. Tensors in them become the graph's inputs; all else is fixed.
        f: A path or a binary file to save to.
        kwargs: Example inputs by keyword.
        dynamic_shapes: For each argument, its dynamic axes as `{axis: Dim}` or `{axis: "name"}`.
        dynamic_axes: The same by input and output name.
        input_names: Names for the first inputs; by default, those of the parameters.
        output_names: Names for the first outputs; by default, the keys of a dict that the model returns.
        opset_version: From 11 to 24; by default 21, or 22 where target="cuda" gains from it.
        custom_translation_table: An onnxscript function for each op that should be lowered your way.
        external_data: Whether the weights go to a data file; by default only if one file cannot hold them.
        optimize: Whether to clean up the graph.
        verify: Whether to compare the result with eager PyTorch on ONNX Runtime.
        target: "portable" uses standard ops only; "cpu" and "cuda" may use ONNX Runtime's own.
        serving: Whether to write a decoding step as a server runs it; see docs/serving.md.
        quantize: "int4" or "int8", to store the weights as integers; see docs/quantizing.md.
        calibration: Typical inputs for `quantize`, each a tensor, a tuple of arguments, or a dict by input name.
        more_inputs: Further examples to validate on, each in the form of `args`, of `kwargs`, or the pair of them.
        guards: Whether the file checks the conditions that it relies on. Its metadata lists those on sizes either way.
        source_metadata: Whether the file holds the source line and file name behind each node.
        **others: The other arguments of `torch.onnx.export`; each is accepted or refused by name.

    Raises:
        InvalidInputError, ModelFileError: An argument or the destination is not usable.
        CaptureError: PyTorch cannot trace the model with these dynamic axes.
        UnsupportedError: Some ops cannot be exported exactly; it lists them all.
        ValidationError: The result departs from eager. It is saved for inspection, but never over an existing file.
    """
    started = time.perf_counter()
    theirs = TorchOnnxArguments.of(others)
    options = Options(
        dynamic_shapes=dynamic_shapes,
        dynamic_axes=dynamic_axes,
        input_names=input_names,
        output_names=output_names,
        opset_version=opset_version,
        custom_translation_table=custom_translation_table,
        target=target,
        optimize=optimize and not theirs.exposes_weights,
        serving=serving,
        guards=guards,
        custom_opsets=theirs.custom_opsets,
    )
    if serving:
        check_serving_target(target)
        if more_inputs:
            raise InvalidInputError(
                "more_inputs cannot go with serving=True, whose file takes other inputs than the model"
            )
    request = Request.of(quantize, calibration)
    if request and (opset_version in OLDER_OPSETS or theirs.exposes_weights):
        raise InvalidInputError("quantize needs opset 18 or later, and weights that are not inputs")
    if f is not None:
        check_destination(f, external_data)
    args, kwargs = with_trailing_keywords(model, *example_arguments(model, args, kwargs))
    more = verdict.calls_in(more_inputs, args, kwargs)
    with ONE_AT_A_TIME, young_collections_only(), theirs.mode_of(model):
        compiled = compile_model(model, args, kwargs, options)
        if theirs.training is None and not compiled.captured.tracer.plan.trains:
            _warn_if_training(model)
        quantization = plan_quantization(compiled.model, request, target, model, args, kwargs) if request else None
        onnx_model = quantization.model() if quantization else compiled.model
        if not source_metadata:
            remove_source_metadata(onnx_model)
        quantized = QuantizationReport.of(quantization) if quantization else None
        validation, seconds = None, 0.0

        def check(eager: Any, graph: ir.Model, saved: Source, context: ExportContext | None) -> ValidationReport:
            if serving:
                return verify_serving(eager, graph, saved, kwargs, target)
            return verdict.verify(
                eager, saved, args, kwargs, context=context, more_inputs=more, trusts_assumptions=not guards
            )

        def validate(saved: Source) -> None:
            nonlocal validation, seconds, quantized
            seconds = time.perf_counter() - started
            progress("validating" if verify else "not validating")
            if verify and quantization:
                validation = verify_quantized(model, quantization, lambda eager, twin: check(eager, twin, twin, None))
                quantized = QuantizationReport.of(quantization, *measure_loss(model, saved, args, kwargs, quantization))
            elif verify:
                context = ExportContext(compiled.captured, target, compiled.unoptimized)
                validation = check(model, onnx_model, saved, context)

        if theirs.exposes_weights:
            validate(onnx_model)
            exposed = with_weights_as_inputs(onnx_model, compiled.weight_names, keep_values=theirs.export_params)
            size = None if f is None else save_model(exposed, f, external_data)
        else:
            size = _save_and_validate(onnx_model, f, external_data, validate)
    report = ExportReport(
        onnx_model, target, size, seconds, compiled.lowered.dropped, compiled.notes, validation, quantized
    )
    if theirs.report:
        atomic.write_text(theirs.report_path(f), f"```text\n{report}\n```\n")
    return ExportedModel(onnx_model, report, compiled.weight_names)


def _save_and_validate(
    model: ir.Model, f: Destination | None, external_data: bool | None, validate: Callable[[Source], None]
) -> int | None:
    """An existing file gives way only to one that has passed. Returns the size saved."""
    path = Path(f) if isinstance(f, str | os.PathLike) else None
    if path is None or not path.is_file():
        size = None if f is None else save_model(model, f, external_data)
        validate(path if path and path.is_file() else model)
        return size
    try:
        return save_model(model, path, external_data, approve=validate)
    except ValidationError as error:
        try:
            fate = f"is in {save_rejected(model, path, external_data)}"
        except ModelFileError as failure:
            fate = f"was not saved: {failure}"
        raise ValidationError(f"{error}\n{path} is as it was; the rejected model {fate}", error.report) from None


def _warn_if_training(model: Any) -> None:
    if (
        isinstance(model, torch.nn.Module)
        and getattr(model, "training", False)
        and not isinstance(model, torch.fx.GraphModule)
    ):
        message = "the model is in training mode, and is exported as it is; call model.eval() first for inference"
        warnings.warn(message, stacklevel=3)
