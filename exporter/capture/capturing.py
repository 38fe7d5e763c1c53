"""Capturing a model."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from exporter.caches import PRESENT, CacheKey
from exporter.capture import programs
from exporter.capture.attributes import leave_inference_mode, restored
from exporter.capture.examples import ExampleCall, Input, port_names
from exporter.capture.failures import explain
from exporter.capture.flat_model import ROOT, FlatModel, Trace
from exporter.capture.python_numbers import PythonNumbers
from exporter.capture.subclasses import unwrap_weights
from exporter.capture.symbols import Symbols
from exporter.capture.tracing import trace
from exporter.errors import CaptureError, InvalidInputError, OnnxOpsError
from exporter.interface import Tree
from exporter.torch_internals import fake_mode_of

# Tracing patches PyTorch for the whole process, and onnxscript's evaluator is a global too.
ONE_AT_A_TIME = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Weight:
    name: str
    tensor: Any


@dataclasses.dataclass(frozen=True)
class Captured:
    """A program with flat inputs and outputs, and how those relate to the model's own."""

    program: torch.export.ExportedProgram
    sources: list[Input | Weight]  # one for each placeholder
    output_names: list[str]
    output_axes: Mapping[str, Any]  # the user's names for the dynamic axes of outputs
    reassigned: list[str]  # attributes given a new tensor; the old and the new one follow the outputs
    arguments: Tree
    results: Tree
    symbols: Symbols
    fake_mode: Any
    notes: list[str]

    @property
    def inputs(self) -> list[Input]:
        return [source for source in self.sources if isinstance(source, Input)]


def capture(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Captured:
    args, kwargs = example_arguments(model, args, kwargs)
    if dynamic_shapes is not None and dynamic_axes:
        dynamic_axes = {name: entry for name, entry in dynamic_axes.items() if name in (output_names or ())}
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    with ONE_AT_A_TIME:
        function = _function_of(model)
        call = ExampleCall.of(
            function.forward if isinstance(function, torch.nn.Module) else function,
            args,
            kwargs,
            dynamic_shapes=dynamic_shapes,
            dynamic_axes=dynamic_axes or {},
            input_names=input_names or (),
        )
        if isinstance(model, torch.export.ExportedProgram):
            programs.inherit_dynamic_axes(model, call)
        naming = output_names or (), dynamic_axes or {}
        try:
            return _capture(function, call, *naming, enlarged=True)
        except CaptureError as first_error:
            if not call.has_tiny_axis:
                raise
            try:  # the larger sizes may have broken a relation between the axes
                return _capture(function, call.without_optional_tiny_axes(), *naming, enlarged=False)
            except CaptureError as error:
                if "marked dynamic" in str(error):
                    raise
                hint = "An axis that has size 1 in the example cannot be dynamic if it is broadcast."
                raise CaptureError(f"{first_error}\n{hint}") from first_error.__cause__


def example_arguments(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InvalidInputError(f"kwargs must be a dict of example inputs by name, not a {type(kwargs).__name__}")
    args = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
    if isinstance(model, torch.export.ExportedProgram):
        args, kwargs = programs.example_inputs(model, args, kwargs or {})
    return tuple(args), dict(kwargs or {})


def _function_of(model: Any) -> Callable[..., Any]:
    if isinstance(model, torch.export.ExportedProgram):
        return programs.Replay(model)
    parts = model.modules() if isinstance(model, torch.nn.Module) else [model]
    if any(isinstance(part, (torch.jit.ScriptModule, torch.jit.ScriptFunction)) for part in parts):
        raise InvalidInputError("TorchScript cannot be captured; use the nn.Module that it was made from")
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InvalidInputError(f"the model must be an nn.Module, a function or an ExportedProgram, not {given}")
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return model.module
    return getattr(model, "_orig_mod", model)  # as it was before torch.compile


def _capture(*arguments: Any, enlarged: bool) -> Captured:
    """Tries again for as long as Python's own functions are found to have fixed a dynamic size."""
    numbers, captured = PythonNumbers(), None
    while True:
        try:
            with numbers.kept_symbolic():
                captured = _capture_once(*arguments, enlarged=enlarged)
        except CaptureError:
            if captured is None and not numbers.is_worth_another_try:
                raise
        if captured is not None and not numbers.is_worth_another_try:
            return captured


def _capture_once(
    function: Callable[..., Any],
    call: ExampleCall,
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Any],
    *,
    enlarged: bool,
) -> Captured:
    found = Trace(function, call)
    flat = FlatModel(found)
    with restored(flat):
        found.rewrap_weights = unwrap_weights(flat)
        leave_inference_mode(flat)
        try:
            program = trace(flat, call, enlarged=enlarged)
        except OnnxOpsError:
            raise
        except Exception as error:
            raise explain(error) from error
    sources = _sources(program, call)
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    fake_mode = fake_mode_of(program.graph)
    input_fakes = [fake for fake, source in zip(fakes, sources, strict=True) if isinstance(source, Input)]
    symbols = Symbols(fake_mode.shape_env, call.inputs, input_fakes)
    symbols.check_still_dynamic()
    symbols.check_example_fits()
    input_names = [one.name for one in call.inputs]
    names = port_names(map(_output_name, found.outputs), output_names, "output_names", input_names)
    if unknown := [name for name in dynamic_axes if name not in input_names + names]:
        raise InvalidInputError(f"dynamic_axes names {unknown[0]!r}, which is not among {input_names + names}")
    return Captured(
        program,
        sources,
        names,
        {name: dynamic_axes[name] for name in names if name in dynamic_axes},
        found.reassigned,
        call.pytree.tree({one.path: one.name for one in call.inputs}),
        found.results.tree(dict(zip(found.outputs, names, strict=True))),
        symbols,
        fake_mode,
        [
            f"forward sets the attribute {name!r}; the file always behaves as on a first call"
            for name in found.first_assigned
        ],
    )


def _sources(program: torch.export.ExportedProgram, call: ExampleCall) -> list[Input | Weight]:
    inputs, tensors = iter(call.inputs), {**program.state_dict, **program.constants}
    return [
        next(inputs)
        if spec.kind == InputKind.USER_INPUT
        else Weight(str(spec.target).removeprefix(f"{ROOT}."), tensors.get(spec.target))
        for spec in program.graph_signature.input_specs
    ]


def _output_name(path: Sequence[Any]) -> str:
    if path and isinstance(path[-1], CacheKey):
        return PRESENT + path[-1]
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
