"""Validate an ONNX model against the PyTorch model that it stands for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError, ProviderError, ValidationError
from exporter.files.reading import read_model
from exporter.runtime.conditions import broken
from exporter.runtime.live_placement import live_placement
from exporter.runtime.providers import choose_provider, cuda_obstacle
from exporter.runtime.runner import Runner
from exporter.runtime.session import Source
from exporter.runtime.signature import listed
from exporter.validation.comparison import Tolerance
from exporter.validation.eager import Eager, Outcome
from exporter.validation.inputs import Inputs
from exporter.validation.report import Trial, ValidationReport
from exporter.validation.sizes import DynamicAxes, Sizes
from exporter.validation.trial import run_trial

_CAVEATS = {
    "random": "random, so checked for shape and dtype alone",
    "uninitialised": "not checked where they hold uninitialised memory",
    "unstable": "checked loosely, since rounding or a tie moves them far in eager PyTorch too",
    "absent": "updated in place by the model, and not an output of the file",
}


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
    _check_arguments(model, kwargs, rtol, atol)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if isinstance(model, torch.export.ExportedProgram):
        args, kwargs = (args, kwargs) if args or kwargs else model.example_inputs or ((), {})
        model = model.module()
    onnx_model = path if isinstance(path, ir.Model) else read_model(path)
    try:
        runner = Runner(path, provider, exact=True)
    except ProviderError:
        if provider == "auto" and choose_provider(provider) == "cpu" and _needs_cuda(onnx_model):
            return ValidationReport("not run", notes=(f"only CUDA can run this file, and {cuda_obstacle()}",))
        raise
    tolerance = Tolerance(rtol, atol, _narrows_float64(onnx_model))
    trials = Trials(Eager(model, runner.interface), runner, Inputs.of(args, kwargs or {}, runner.interface), tolerance)
    report = trials.run()
    if not report.passed:
        raise ValidationError(str(report), report)
    return (
        dataclasses.replace(report, placement=live_placement(path).summary()) if report.provider == "cuda" else report
    )


class Trials:
    """The example, then other sizes, up to the first mismatch."""

    def __init__(self, eager: Eager, runner: Runner, example: Inputs, tolerance: Tolerance) -> None:
        runner.signature.checked(example.feeds())
        self.eager, self.runner, self.tolerance = eager, runner, tolerance
        self.example = self.latest = example
        shapes = {name: tensor.shape for name, tensor in example.tensors.items()}
        self._axes = DynamicAxes(runner.interface, runner.signature, shapes)
        self._done: list[Trial] = []
        self._refused: list[Sizes] = []

    def run(self) -> ValidationReport:
        for sizes, inputs, expected in self._cases():
            self.latest = inputs
            checks = run_trial(self.eager, self.runner, inputs, expected, self.tolerance)
            unmet = broken(self.runner.interface.assumptions, sizes)
            breaks = tuple(" at ".join(filter(None, (one.condition, one.source))) for one in unmet)
            self._done.append(Trial(sizes, tuple(checks), not self._done, breaks))
            if self._done[-1].failures:
                return ValidationReport("failed", self.runner.provider, tuple(self._done), len(self._refused))
        return ValidationReport("passed", self.runner.provider, tuple(self._done), len(self._refused), self._notes())

    def _cases(self) -> Iterator[tuple[Sizes, Inputs, Outcome]]:
        try:
            expected = self.eager.run(self.example)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise InvalidInputError(f"the model does not run on these arguments in eager PyTorch: {cause}") from error
        yield self._axes.example, self.example, expected
        for goal in self._axes.goals(expected.largest_result):
            yield from self._first_accepted(goal)
        for name in self._axes.example:
            if name in self._unvaried():
                yield from self._first_accepted(self._axes.alone(name))

    def _first_accepted(self, candidates: Sequence[Sizes]) -> Iterator[tuple[Sizes, Inputs, Outcome]]:
        for sizes in candidates:
            shapes = self._axes.shapes_at(sizes)
            if shapes is None or sizes == self._axes.example or sizes in self._refused:
                continue
            if any(trial.sizes == sizes for trial in self._done):
                return
            for cautious in (False, True):
                inputs = self.example.resized(shapes, cautious)
                try:
                    expected = self.eager.run(inputs)
                except Exception:  # whatever the model raises, these inputs are not valid for it
                    continue
                yield sizes, inputs, expected
                return
            self._refused.append(sizes)

    def _unvaried(self) -> list[str]:
        example = self._axes.example
        return [name for name in example if all(trial.sizes[name] == example[name] for trial in self._done)]

    def _notes(self) -> tuple[str, ...]:
        checks = [check for trial in self._done for check in trial.checks]
        names = {basis: dict.fromkeys(check.name for check in checks if check.basis == basis) for basis in _CAVEATS}
        notes = [f"{listed(names[basis], 3)}: {caveat}" for basis, caveat in _CAVEATS.items() if names[basis]]
        if unvaried := self._unvaried():
            notes.append(f"found no other size of {listed(unvaried, 3)} that eager PyTorch accepts")
        return tuple(notes)


def _check_arguments(model: Any, kwargs: Any, rtol: Any, atol: Any) -> None:
    if not callable(model):
        raise InvalidInputError(f"model must be a module, a function or an ExportedProgram, not {type(model).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise InvalidInputError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
            raise InvalidInputError(f"{name} must be a finite number that is not negative, not {bound!r}")


def _needs_cuda(model: ir.Model) -> bool:
    from exporter.targets.cuda_placement import placement

    return placement(model).loads


def _narrows_float64(model: ir.Model) -> bool:
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    to_float32 = (node.inputs[0] for node in casts if node.attributes.get_int("to") == ir.DataType.FLOAT)
    return any(value is not None and value.dtype in (None, ir.DataType.DOUBLE) for value in to_float32)
