"""The module that `torch.export` is given: the user's model, with flat inputs and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exporter.capture.attributes import restored
from exporter.capture.examples import ExampleCall, sizes_of
from exporter.capture.failures import explain
from exporter.pytree import Path, PyTree
from exporter.torch_internals import check, is_traceable_wrapper_subclass

ROOT = "model"
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


@dataclasses.dataclass
class Trace:
    """What one forward pass needs, and what it finds. `torch.export` undoes changes to the module itself."""

    function: Callable[..., Any]
    call: ExampleCall
    rewrap_weights: Callable[[], None] = lambda: None
    is_over: bool = False
    results: PyTree = dataclasses.field(default_factory=lambda: PyTree(None))
    outputs: list[Path] = dataclasses.field(default_factory=list)
    reassigned: list[str] = dataclasses.field(default_factory=list)  # each adds its old and new tensor as outputs
    first_assigned: list[str] = dataclasses.field(default_factory=list)


class FlatModel(torch.nn.Module):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.add_module(ROOT, modules_of(trace.function))

    def forward(self, *leaves: Any) -> tuple[Any, ...]:
        trace, root = self.trace, self.get_submodule(ROOT)
        _tie_axes(trace.call, leaves)
        args, kwargs = trace.call.pytree.filled(
            {one.path: leaf for one, leaf in zip(trace.call.inputs, leaves, strict=True)}
        )
        with restored(root):
            trace.rewrap_weights()
            with restored(root) as attributes:
                trace.results = PyTree.of(_explaining(trace.function, args, kwargs))
                assigned = list(attributes.assigned_tensors())
        outputs = {path: leaf for path, leaf in trace.results.leaves() if isinstance(leaf, (torch.Tensor, *_NUMBERS))}
        trace.outputs = list(outputs)
        updates = {name: (old, new) for name, old, new in assigned if isinstance(old, torch.Tensor)}
        trace.reassigned = list(updates)
        trace.first_assigned = [name for name, _, _ in assigned if name not in updates]
        flat = (*outputs.values(), *(tensor for pair in updates.values() for tensor in pair))
        if any(map(is_traceable_wrapper_subclass, flat)):
            raise TypeError("the model returns a tensor subclass, which has no form in ONNX; return plain tensors")
        trace.is_over = True
        return flat


def _explaining(function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:  # if it reached the tracer, that would print the whole graph so far
        raise explain(error) from error


def modules_of(function: Any) -> torch.nn.Module:
    """The model; for a function, the modules that it can reach, so that their weights have names."""
    for candidate in (function, getattr(function, "__self__", None)):
        if isinstance(candidate, torch.nn.Module):
            return candidate
    holder = torch.nn.Module().eval()
    with contextlib.suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        for name, member in {**variables.globals, **variables.nonlocals}.items():
            if isinstance(member, torch.nn.Module):
                holder._modules[name] = member
    return holder


def _tie_axes(call: ExampleCall, leaves: Sequence[Any]) -> None:
    """Tell the tracer which axes are equal, or follow from one another."""
    sizes = [
        (axis, sizes_of(leaf)[index])
        for one, leaf in zip(call.inputs, leaves, strict=True)
        for index, axis in one.axes.items()
        if axis.name
    ]
    first = {axis.name: size for axis, size in reversed(sizes)}
    for axis, size in sizes:
        if axis.root and axis.from_root and axis.root.name in first:
            message = f"the example's axis {axis.name!r} does not have the size that its name says"
            check(size == axis.from_root(first[axis.root.name]), message.__str__)
        elif size is not first[axis.name]:
            check(size == first[axis.name])
