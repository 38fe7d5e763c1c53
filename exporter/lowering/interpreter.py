"""The walk over a captured graph. It goes on after a failure, so that one error can list them all."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.capture.flat_model import ROOT
from exporter.capture.symbols import SYMBOLIC
from exporter.capture.tracing import SOURCE
from exporter.errors import Problem
from exporter.lowering import control_flow
from exporter.lowering.context import Calls
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.requests import DroppedRequest, requests_in
from exporter.lowering.sizes import dtype_of_number
from exporter.origin import Origin
from exporter.torch_internals import HigherOrderOperator
from onnx_ops.core import FLOAT, Complex, Unsupported, Value
from onnx_ops.core.arguments import bind, leaves, map_leaves
from onnx_ops.core.dtypes import PART_OF, from_torch
from onnx_ops.torch_internals import OpOverload


@dataclasses.dataclass(frozen=True)
class Call:
    """One op call of the program, and what became of it."""

    origin: Origin
    route: str  # "library", "decomposition", "custom" or "missing"
    dtypes: tuple[torch.dtype, ...]  # of its tensor arguments; of its results if it has none
    nodes: Sequence[ir.Node]


class Walk:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.problems: list[Problem] = []
        self.first_failure: Exception | None = None
        self.records: list[Call] = []
        self.dropped: list[DroppedRequest] = []

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Any], outer: Origin | None = None) -> list[Any]:
        """The outputs of a graph. `outer` is the call that it is a part of."""
        results: dict[torch.fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return list(leaves(args))
            if node.op == "get_attr":
                results[node] = control_flow.attribute(module, node)
            elif node.op != "placeholder":
                results[node] = self._step(node, args, kwargs, outer)
        raise AssertionError("a graph ends with its output")

    def _step(self, node: torch.fx.Node, args: Any, kwargs: Any, outer: Origin | None) -> Any:
        target, expected = node.target, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        is_op = isinstance(target, OpOverload)
        if not is_op and not isinstance(target, HigherOrderOperator) and not _holds_tensor(expected):
            return expected  # Python arithmetic on sizes; it is computed where it is used
        origin, recorder = origin_of(node, outer), self.calls.recorder
        recorder.metadata, self.calls.source, self.calls.route = origin.as_metadata(), origin.source, "library"
        first_node = len(recorder.nodes)
        try:
            if is_op:
                result = self.calls.lower(target, args, kwargs, expected)  # type: ignore[arg-type]
            else:
                result = control_flow.lower(self, origin, target, args, expected)
            _name_after(origin.step, result, recorder.nodes[first_node:])
        except Exception as error:
            cause = str(error) if isinstance(error, Unsupported) else f"a fault in onnx-ops ({error!r:.300})"
            self.problems.append(Problem(origin.op, cause, origin.source))
            self.first_failure, self.calls.route = self.first_failure or error, "missing"
            result = map_leaves(self.placeholder, expected)
        if self.calls.route == "missing" or (is_op and _holds_tensor(expected)):
            fakes = [leaf.fake for leaf in leaves([args, kwargs]) if isinstance(leaf, Alias)] or leaves(expected)
            dtypes = tuple(dict.fromkeys(fake.dtype for fake in fakes if isinstance(fake, torch.Tensor)))
            self.records.append(Call(origin, self.calls.route, dtypes, recorder.nodes[first_node:]))
            if isinstance(target, OpOverload):
                requests = requests_in(target.overloadpacket.__name__, bind(target, args, kwargs))
                self.dropped += [DroppedRequest(origin.op, request, origin.source) for request in requests]
        return result

    def placeholder(self, fake: Any) -> Any:
        """A stand-in for the result of a failed call."""
        recorder, sizes = self.calls.recorder, self.calls.sizes
        if isinstance(fake, SYMBOLIC):
            sizes.learn_number(recorder.new_value(dtype_of_number(fake)).as_number(), fake)
        if not isinstance(fake, torch.Tensor):
            return fake
        try:
            dtype = from_torch(fake.dtype)
        except Unsupported:
            dtype = FLOAT
        part = recorder.new_value(PART_OF.get(dtype, dtype)).shaped(map(self.calls.captured.symbols.label, fake.shape))
        sizes.learn_shape(part, fake)
        return Alias.fresh(Complex(part, part) if dtype in PART_OF else part, fake)


def _holds_tensor(expected: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in leaves(expected))


def origin_of(node: torch.fx.Node, outer: Origin | None) -> Origin:
    path = next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")
    module = "" if path == ROOT else path.removeprefix(f"{ROOT}.")
    name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.target)
    source = node.meta.get(SOURCE, "")
    if outer is None:
        return Origin(str(name), node.name, module, source)
    return Origin(str(name), f"{outer.step}.{node.name}", module or outer.module, source or outer.source)


def _name_after(step: str, result: Any, nodes: Sequence[ir.Node]) -> None:
    """So that a value in the file can be compared with the step of the program that it came from."""
    results = result if isinstance(result, list) else [result]
    made_here = set(nodes)
    for index, alias in enumerate(results):
        value = alias.read() if isinstance(alias, Alias) else None
        if isinstance(value, Value) and value.producer() in made_here:
            value.name = f"{step}.{index}" if isinstance(result, list) else step
