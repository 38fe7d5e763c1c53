"""An `ExportedProgram` as a model. It is traced again, as a saved one has lost which tensors share memory."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from exporter.capture.inputs.axes import DynamicAxis
from exporter.capture.inputs.examples import ExampleCall, sizes_of
from exporter.capture.sources import replayed, source_in_stack_trace
from exporter.errors import InvalidInputError


class Replay:
    """Runs a program node by node, so that the new trace keeps its source lines and module paths."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.__self__ = program.module()
        self.__signature__ = inspect.signature(self.__self__.forward)

    def __call__(self, *args: object, **kwargs: object) -> object:
        interpreter = _Locating(self.__self__)
        interpreter.extra_traceback = False
        return interpreter.run(*self.__signature__.bind(*args, **kwargs).args)


def as_callable(model: Callable[..., object] | torch.export.ExportedProgram) -> Callable[..., object]:
    return Replay(model) if isinstance(model, torch.export.ExportedProgram) else model


class _Locating(torch.fx.Interpreter):
    def run_node(self, n: torch.fx.Node) -> object:
        module = next((path for path, _ in reversed(n.meta.get("nn_module_stack", {}).values())), "")
        token = replayed.set((source_in_stack_trace(n.stack_trace or ""), module))
        try:
            return super().run_node(n)
        finally:
            replayed.reset(token)


def example_inputs(
    program: torch.export.ExportedProgram, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Sequence[object], Mapping[str, object]]:
    if args or kwargs:
        return args, kwargs
    if program.example_inputs is None:
        raise InvalidInputError("this ExportedProgram holds no example inputs; pass them as args")
    return program.example_inputs


def inherit_dynamic_axes(program: torch.export.ExportedProgram, call: ExampleCall) -> None:
    """Make dynamic what is dynamic in the program, keeping any name that the user gave."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    fakes = [
        node.meta["val"] for node, spec in zip(placeholders, specs, strict=True) if spec.kind == InputKind.USER_INPUT
    ]
    tensors = [port for port in call.inputs if isinstance(port.example, torch.Tensor)]
    names: dict[Hashable, str] = {}
    for port, fake in zip(tensors, (fake for fake in fakes if isinstance(fake, torch.Tensor)), strict=False):
        sizes: Sequence[Any] = fake.shape
        dynamic = {index: size.node.expr for index, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
        for index, size in dynamic.items():
            if size.is_Symbol and index < len(sizes_of(port.example)):
                given = port.axes.get(index, DynamicAxis()).name
                bounds = program.range_constraints[size]
                low, high = int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None
                name = given or names.get(size) or f"{port.name}_dim{index}"
                port.axes[index] = DynamicAxis(name, low if low > 2 else 0, high)
                names.setdefault(size, name)
            elif not size.is_number:
                port.axes.setdefault(index, DynamicAxis())
