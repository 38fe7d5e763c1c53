"""The fourth step of an export: the validation that suits its passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import onnx_ir as ir

from exporter.api.budget import Spending
from exporter.api.compiling import lower_with, progress
from exporter.api.file_validation import calls_in
from exporter.api.options import Options
from exporter.capture.capturing import Captured
from exporter.capture.inputs.programs import as_callable
from exporter.errors import ValidationError
from exporter.passes.outputs import is_masked_encoder
from exporter.passes.pipeline import Job, Pass, passes_for, run_passes
from exporter.passes.precision.narrowing import Narrowing
from exporter.passes.quantize.quantizing import Quantization
from exporter.reports.precision_report import PrecisionReport
from exporter.reports.quantization_report import QuantizationReport
from exporter.runtime.session import Source
from exporter.validation import verdict
from exporter.validation.blame.finding import ExportContext
from exporter.validation.quantized import verify_quantized
from exporter.validation.report import ValidationReport
from exporter.validation.serving import verify_serving


@dataclasses.dataclass(frozen=True)
class Findings:
    validation: ValidationReport | None
    precision: PrecisionReport | None
    quantization: QuantizationReport | None


def validate_export(job: Job, saved: Source, captured: Captured, options: Options, spending: Spending) -> Findings:
    """`saved` is the job's model, in a file if it has one yet. Raises ValidationError on a mismatch."""
    progress("validating" if options.verify else "not validating")
    validation = _validation(job, saved, captured, options) if options.verify else None
    if captured.frozen_draw is not None:
        _reject_frozen_draw(job, captured.frozen_draw, options)
    if spending.overrun is not None:
        raise spending.overrun
    narrowing, quantization, losses = job.plans.get("precision"), job.plans.get("quantize"), spending.reports
    return Findings(
        validation,
        PrecisionReport.of(narrowing, losses.get("precision")) if isinstance(narrowing, Narrowing) else None,
        QuantizationReport.of(quantization, losses.get("quantize")) if isinstance(quantization, Quantization) else None,
    )


def _reject_frozen_draw(job: Job, line: str, options: Options) -> None:
    """Trials cannot show that it does no harm, as it may take a branch once in a million calls."""
    cause = "the model draws from NumPy or `random` without seeding it, and the file would repeat one draw"
    if options.verify:
        remedy = "Draw with PyTorch, which the file does anew in each call, or seed the generator within the call."
        raise ValidationError("\n".join([cause, *([f"    at {line}"] if line else []), remedy]))
    job.notes.append(" at ".join(filter(None, (cause, line))))


def _validation(job: Job, saved: Source, captured: Captured, options: Options) -> ValidationReport:
    example, target = job.example, job.settings.target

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
    context = ExportContext(captured, target, [entry for entry in passes if not entry.is_lossy], replay)
    match next(iter(job.plans.values()), None):
        case Narrowing(runnable=graph):  # rounding would hide a fault; the budget holds what it adds
            report = compare(example.model, graph, graph, context)
            return dataclasses.replace(report, notes=("in float32, before any rounding", *report.notes))
        case Quantization() as quantization:
            function = as_callable(example.model)
            return verify_quantized(function, quantization, lambda eager, twin: compare(eager, twin, twin))
    return compare(example.model, job.model, saved, context)
