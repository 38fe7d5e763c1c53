"""Validate an ONNX model against the PyTorch model that it stands for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
import torch

from exporter.capture.inputs.programs import as_callable
from exporter.cuda.placement import placement
from exporter.errors import InvalidInputError, ProviderError, ValidationError
from exporter.files.reading import read_model
from exporter.files.saving import as_file
from exporter.graph.guards import guards_of
from exporter.interface.metadata import Interface
from exporter.isolation import interrupts
from exporter.lowering.model import Lowered
from exporter.runtime.devices import OutOfGpuMemoryError
from exporter.runtime.live_placement import live_placement
from exporter.runtime.providers import choose_provider, cuda_obstacle
from exporter.runtime.runner import Runner
from exporter.runtime.session import OutdatedRuntimeError, Source
from exporter.validation.blame.finding import ExportContext, find_blame
from exporter.validation.eager.running import Eager
from exporter.validation.forcing import Forcing
from exporter.validation.inputs.call import Inputs
from exporter.validation.precision import ROUNDED_AS_ON_A_GPU, refuse_overflow, with_gpu_rounding
from exporter.validation.report import ValidationReport
from exporter.validation.tolerance.comparison import Tolerance
from exporter.validation.trials import File, Trials
from onnx_ops.core import Unsupported

Model = Callable[..., object] | torch.export.ExportedProgram
Call = tuple[tuple[object, ...], dict[str, object]]  # args and kwargs


def verify(
    model: Model,
    source: Source,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    provider: str = "auto",
    tolerance: Tolerance | None = None,
    context: ExportContext | None = None,
    *,
    more_inputs: Sequence[Call] = (),
    trusts_assumptions: bool = False,
) -> ValidationReport:
    """With `trusts_assumptions`, no trial of our own making breaks a condition that the file only lists."""
    function = as_callable(model)
    if isinstance(function, type) or not callable(function):
        raise InvalidInputError(f"the model must be an nn.Module, a function or an ExportedProgram, not {model!r:.80}")
    onnx_model = source if isinstance(source, ir.Model) else read_model(source)
    interface = Interface.of(onnx_model)
    tolerance = dataclasses.replace(tolerance or Tolerance(), float64_is_narrowed=_narrows_float64(onnx_model))
    example, *others = (Inputs.of(*call, interface) for call in [(args, kwargs), *more_inputs])
    checked = {guard.condition for guard in guards_of(onnx_model)}
    settled = [
        assumption for assumption in interface.assumptions if trusts_assumptions or assumption.condition in checked
    ]
    eager = Eager(function, interface)
    runs_on = choose_provider(provider, eager.gpu(example.leaves.values()))
    is_for_cuda = provider == "auto" and (context is None or context.target.may_need_gpu)
    notes: tuple[str, ...] = ()
    if is_for_cuda and runs_on == "cpu" and (rounded := with_gpu_rounding(onnx_model)) is not None:
        source, onnx_model, context, notes = rounded, rounded, _with_rounding(context), (ROUNDED_AS_ON_A_GPU,)
    with interrupts.deferred(), as_file(source) as path:
        try:
            trials = Trials(eager, File(onnx_model, path, runs_on, settled), example, tolerance)
        except (OutdatedRuntimeError, OutOfGpuMemoryError):
            raise
        except ProviderError as error:
            if (foreign := _foreign_op(onnx_model)) and "is not a registered function/op" in str(error):
                return ValidationReport("not run", notes=(f"ONNX Runtime does not have the custom op {foreign}",))
            if is_for_cuda and runs_on == "cpu" and placement(onnx_model).loads:
                return ValidationReport("not run", notes=(f"only CUDA can run this file, and {cuda_obstacle()}",))
            raise
        forcing = Forcing(context.captured, lambda: context.replay(context.passes)) if context else None
        report = trials.run(others, forcing)
        report = dataclasses.replace(report, notes=(*notes, *report.notes))
        if not report.passed:
            blame = find_blame(trials, onnx_model, context) if trials.can_be_blamed else None
            report = dataclasses.replace(report, blame=blame)
            raise ValidationError(str(report), report)
        del trials  # so that one session holds the weights at a time
        if context is not None:
            refuse_overflow(eager, lambda: Runner(path, runs_on), [example, *others], report)
        return report if runs_on == "cpu" else _with_live_placement(report, path, runs_on)


def _with_rounding(context: ExportContext | None) -> ExportContext | None:
    if context is None:
        return None
    replay = context.replay
    return dataclasses.replace(context, replay=lambda passes: with_gpu_rounding(graph := replay(passes)) or graph)


def _with_live_placement(report: ValidationReport, path: Source, provider: str) -> ValidationReport:
    try:
        return dataclasses.replace(report, placement=live_placement(path, provider).summary())
    except ProviderError as error:
        return dataclasses.replace(report, notes=(*report.notes, f"its placement was not read: {error}"))


def check_example(
    model: Model,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    lowered: Lowered,
) -> None:
    """Blame a fault on the example if eager refuses it: a trace lets float64 into a float32 layer, for one."""
    if lowered.first_failure is not None and not isinstance(lowered.first_failure, Unsupported):
        interface = Interface.of(lowered.model)
        Eager(as_callable(model), interface).run_example(Inputs.of(args, kwargs, interface))


def _foreign_op(model: ir.Model) -> str | None:
    """One of a domain that is neither ONNX's nor ONNX Runtime's."""
    nodes = (node for node in model.graph.all_nodes() if node.op_identifier() not in model.functions)
    return next((f"{n.domain}::{n.op_type}" for n in nodes if n.domain not in ("", "com.microsoft")), None)


def _narrows_float64(model: ir.Model) -> bool:
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    to_float32 = (node.inputs[0] for node in casts if node.attributes.get_int("to") == ir.DataType.FLOAT)
    return any(value is not None and value.dtype in (None, ir.DataType.DOUBLE) for value in to_float32)
