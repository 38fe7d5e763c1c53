"""An export from end to end: capture, lower, run the passes, validate, publish."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from exporter.api.budget import run_within_budget
from exporter.api.compiling import capture_and_lower, progress
from exporter.api.exported import ExportedModel
from exporter.api.file_validation import calls_in
from exporter.api.options import Options
from exporter.api.publishing import drafted
from exporter.api.torch_onnx_arguments import TorchOnnxArguments, with_trailing_keywords
from exporter.api.validating import validate_export
from exporter.capture.capturing import example_arguments
from exporter.files import atomic
from exporter.files.saving import Destination
from exporter.isolation.garbage import young_collections_only
from exporter.isolation.training_mode import training_mode
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.passes.outputs import checked_names
from exporter.passes.pipeline import Example, Job, Settings, passes_for
from exporter.passes.precision.kept import KeptModules
from exporter.passes.precision.request import Precision
from exporter.passes.quantize.quantizing import QuantizationRequest
from exporter.reports.export_report import ExportReport
from exporter.reports.stopwatch import Stopwatch
from exporter.targets.table import target_named
from exporter.validation.loss_budget import LossBudget


def export(
    model: Callable[..., object] | torch.export.ExportedProgram,
    args: object = (),
    f: Destination | None = None,
    *,
    kwargs: Mapping[str, object] | None = None,
    dynamic_shapes: object = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    custom_translation_table: Mapping[Any, Any] | None = None,
    external_data: bool | None = None,
    optimize: bool = True,
    verify: bool = True,
    target: str = "portable",
    outputs: Sequence[str] | None = None,
    serving: bool = False,
    precision: str | Precision | None = None,
    quantize: str | None = None,
    calibration: Iterable[object] | None = None,
    max_loss: float | LossBudget | None = None,
    keep_float32: Sequence[str] = (),
    more_inputs: Sequence[object] = (),
    guards: bool = True,
    source_metadata: bool | None = None,
    **others: object,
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
        outputs: The names of the outputs to keep. Work that only the others need is skipped; see docs/skipping.md.
        serving: Whether to write a decoding step as a server runs it, or an encoder with zeros at padded places.
        precision: "float16" or "bfloat16", for a float32 model, wherever that is safe; see docs/precision.md.
        quantize: "int4" or "int8", to store the weights as integers; see docs/quantizing.md.
        calibration: Typical inputs for `quantize`, each a tensor, a tuple of arguments, or a dict by input name.
        max_loss: What `precision` or `quantize` may lose: one minus the cosine, or KL for a language model's logits.
        keep_float32: The names of modules, or patterns with `*`, that those two leave as they are.
        more_inputs: Further examples to validate on, each in the form of `args`, of `kwargs`, or the pair of them.
        guards: Whether the file checks the conditions that it relies on. Its metadata lists those on sizes either way.
        source_metadata: By default a node has its file's name and line number. True adds the text; False keeps none.
        **others: The other arguments of `torch.onnx.export`; each is accepted or refused by name.

    Raises:
        InvalidInputError, ModelFileError: An argument or the destination is not usable.
        CaptureError: PyTorch cannot trace the model with these dynamic axes.
        UnsupportedError: Some ops cannot be exported exactly; it lists them all.
        ValidationError: The result departs from eager, or loses too much. It is saved as NAME.rejected.onnx.
    """
    torch_onnx = TorchOnnxArguments.of(others)
    options = Options(
        dynamic_shapes=dynamic_shapes,
        dynamic_axes=dynamic_axes,
        input_names=input_names,
        output_names=output_names,
        custom_translation_table=custom_translation_table,
        guards=guards,
        passes=Settings(
            target=target_named(target),
            opset_version=opset_version,
            optimize=optimize and not torch_onnx.exposes_weights,
            outputs=checked_names(outputs),
            serving=serving,
            precision=Precision.of(precision, model),
            kept=KeptModules.of(keep_float32, model),
            quantize=QuantizationRequest.of(quantize, calibration),
            custom_opsets=torch_onnx.custom_opsets,
            source_metadata=source_metadata,
        ),
        verify=verify,
        more_inputs=more_inputs,
        budget=LossBudget.of(max_loss),
        destination=f,
        external_data=external_data,
        torch_onnx=torch_onnx,
    )
    example = Example(model, *with_trailing_keywords(model, *example_arguments(model, args, kwargs)))
    calls_in(more_inputs, example.args, example.kwargs)  # refuses a wrong form before any work is done
    with ONE_AT_A_TIME, young_collections_only(), training_mode(model, torch_onnx.mode):
        exported = _export(example, options)
    if torch_onnx.report:
        atomic.write_text(torch_onnx.report_path(f), f"```text\n{exported.report}\n```\n")
    return exported


def _export(example: Example, options: Options) -> ExportedModel:
    stopwatch = Stopwatch()
    captured, lowered = capture_and_lower(example, options)
    lowered.check()
    if options.torch_onnx.training is None and not captured.trains:
        _warn_if_training(example.model)
    stopwatch.finish("capturing")

    progress("optimizing")
    job = Job(lowered.model, options.passes, example, [*captured.notes])
    spending = run_within_budget(job, passes_for(options.passes), options)
    weights = job.model.graph.initializers.keys() & captured.attribute_names
    stopwatch.finish("optimizing")
    seconds = sum(stopwatch.stages.values())

    with drafted(job.model, weights, options) as draft:
        stopwatch.finish("saving")
        findings = validate_export(job, draft.source, captured, options, spending)
        stopwatch.finish("validating")
        size = draft.publish(findings.validation)
    stopwatch.finish("saving")

    validation, quantization = findings.validation, findings.quantization
    target = options.passes.target.name
    report = ExportReport(
        job.model,
        target,
        size,
        seconds,
        lowered.dropped,
        job.notes,
        validation,
        quantization,
        captured.listing(),
        findings.precision,
        stopwatch.stages,
    )
    return ExportedModel(job.model, report, weights)


def _warn_if_training(model: object) -> None:
    is_module = isinstance(model, torch.nn.Module) and not isinstance(model, torch.fx.GraphModule)
    if is_module and getattr(model, "training", False):
        message = "the model is in training mode, and is exported as it is; call model.eval() first for inference"
        warnings.warn(message, stacklevel=4)
