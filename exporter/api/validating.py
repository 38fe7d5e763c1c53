"""The fourth step of an export: the validation that suits its passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch

from exporter.api.compiling import lower_with, progress
from exporter.api.file_validation import calls_in
from exporter.api.options import Options
from exporter.capture.capturing import Captured
from exporter.passes.outputs import is_masked_encoder
from exporter.passes.pipeline import Job, Pass, passes_for, run_passes
from exporter.reports.quantization_report import QuantizationReport
from exporter.runtime.session import Source
from exporter.validation import verdict
from exporter.validation.blame.finding import ExportContext
from exporter.validation.loss import measure_loss
from exporter.validation.quantized import verify_quantized
from exporter.validation.report import ValidationReport
from exporter.validation.serving import verify_serving


@dataclasses.dataclass(frozen=True)
class Findings:
    validation: ValidationReport | None
    quantization: QuantizationReport | None


def validate_export(job: Job, saved: Source, captured: Captured, options: Options) -> Findings:
    """`saved` is the job's model, in a file if it has one yet. Raises ValidationError on a mismatch."""
    example, target, quantization = job.example, job.settings.target, job.quantization
    progress("validating" if options.verify else "not validating")
    if not options.verify:
        return Findings(None, QuantizationReport.of(quantization) if quantization else None)

    def compare(
        eager: Callable[..., object], model: ir.Model, source: Source, context: ExportContext | None = None
    ) -> ValidationReport:
        if job.settings.serving and not is_masked_encoder(model.graph):
            return verify_serving(eager, model, source, example.kwargs, target)
        return verdict.verify(
            eager,
            source,
            example.args,
            example.kwargs,
            target.validated_on,
            context=context,
            more_inputs=calls_in(options.more_inputs, example.args, example.kwargs),
            trusts_assumptions=not options.guards,
        )

    def replay(passes: Sequence[Pass]) -> ir.Model:
        return run_passes(Job(lower_with(options, captured).model, job.settings, example), passes).model

    passes = passes_for(dataclasses.replace(job.settings, source_metadata=True))  # blame reads it
    if not any(entry.is_lossy for entry in passes):
        return Findings(compare(example.model, job.model, saved, ExportContext(captured, target, passes, replay)), None)
    assert quantization is not None
    function = example.model.module() if isinstance(example.model, torch.export.ExportedProgram) else example.model
    validation = verify_quantized(function, quantization, lambda eager, twin: compare(eager, twin, twin))
    loss = measure_loss(function, saved, example.args, example.kwargs, quantization)
    return Findings(validation, QuantizationReport.of(quantization, *loss))
