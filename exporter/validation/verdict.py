"""Validate an ONNX model against the PyTorch model that it stands for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch

from exporter.capture.capturing import example_arguments
from exporter.capture.programs import Replay
from exporter.cuda.placement import placement
from exporter.errors import InvalidInputError, ProviderError, ValidationError
from exporter.files.reading import read_model
from exporter.interface import Interface
from exporter.lowering.model import Lowered
from exporter.runtime.live_placement import live_placement
from exporter.runtime.providers import cuda_obstacle
from exporter.runtime.runner import Runner
from exporter.runtime.session import Source
from exporter.validation.blame.finding import ExportContext, find_blame
from exporter.validation.comparison import Tolerance
from exporter.validation.eager import Eager
from exporter.validation.inputs import Inputs
from exporter.validation.report import ValidationReport
from exporter.validation.trials import Trials
from onnx_ops.core import Unsupported


def validate(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    path: Source,
    args: Any = (),
    provider: str = "auto",
    *,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> ValidationReport:
    """Compare an ONNX file, whoever exported it, with eager PyTorch, at the example and at other sizes.

    Tolerances come from the model's own rounding unless `rtol` or `atol` is given. A mismatch raises
    ValidationError, whose `report` names the first op that departs.
    """
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
            raise InvalidInputError(f"{name} must be a finite number that is not negative, not {bound!r}")
    return verify(model, path, *example_arguments(model, args, kwargs), provider, Tolerance(rtol, atol))


def verify(
    model: Any,
    source: Source,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    provider: str = "auto",
    tolerance: Tolerance | None = None,
    context: ExportContext | None = None,
) -> ValidationReport:
    function = Replay(model) if isinstance(model, torch.export.ExportedProgram) else model
    if isinstance(function, type) or not callable(function):
        raise InvalidInputError(f"the model must be an nn.Module, a function or an ExportedProgram, not {model!r:.80}")
    onnx_model = source if isinstance(source, ir.Model) else read_model(source)
    interface = Interface.of(onnx_model)
    tolerance = dataclasses.replace(tolerance or Tolerance(), float64_is_narrowed=_narrows_float64(onnx_model))
    start = functools.partial(Runner, source, provider, exact=True)
    try:
        trials = Trials(Eager(function, interface), start, Inputs.of(args, kwargs, interface), tolerance)
    except ProviderError:
        is_for_cuda = context is None or context.target == "cuda"
        if is_for_cuda and provider == "auto" and cuda_obstacle() and placement(onnx_model).loads:
            return ValidationReport("not run", notes=(f"only CUDA can run this file, and {cuda_obstacle()}",))
        raise
    report = trials.run()
    if not report.passed:
        report = dataclasses.replace(report, blame=find_blame(trials, onnx_model, context))
        raise ValidationError(str(report), report)
    if report.provider == "cuda":
        return dataclasses.replace(report, placement=live_placement(source).summary())
    return report


def check_example(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], lowered: Lowered) -> None:
    """Blame a fault on the example if eager refuses it: a trace lets float64 into a float32 layer, for one."""
    if lowered.first_failure is not None and not isinstance(lowered.first_failure, Unsupported):
        function = Replay(model) if isinstance(model, torch.export.ExportedProgram) else model
        interface = Interface.of(lowered.model)
        Eager(function, interface).run_example(Inputs.of(args, kwargs, interface))


def _narrows_float64(model: ir.Model) -> bool:
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    to_float32 = (node.inputs[0] for node in casts if node.attributes.get_int("to") == ir.DataType.FLOAT)
    return any(value is not None and value.dtype in (None, ir.DataType.DOUBLE) for value in to_float32)
