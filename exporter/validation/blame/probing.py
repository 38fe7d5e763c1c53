"""Look inside an ONNX graph: compute its intermediate values, or cut a piece out of it."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

from exporter.errors import ProviderError
from exporter.runtime.session import Session
from exporter.validation.inputs.call import plain

Tensors = Mapping[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Probe:
    model: ir.Model
    feeds: Tensors
    provider: str
    graph_optimizations: bool

    def compute(self, names: Sequence[str], given: Tensors | None = None) -> dict[str, torch.Tensor]:
        """The named values. `given` stands in for the nodes that would compute those."""
        piece, feeds = self.cut(names, given or {})
        session = Session(piece, self.provider, graph_optimizations=self.graph_optimizations)
        return {name: plain(tensor) for name, tensor in session.run(feeds).items()}

    def compute_until_error(self, names: Sequence[str]) -> tuple[dict[str, torch.Tensor], str]:
        """The values of as many of the first names as ONNX Runtime can compute, and its error at the next."""
        computed: dict[str, torch.Tensor] = {}
        errors = [""]

        def fails(count: int) -> bool:
            try:
                computed.update(self.compute(names[:count]))
            except ProviderError as error:
                errors.append(str(error))
                return True
            return False

        if names and fails(len(names)):
            bisect.bisect(range(1, len(names)), False, key=fails)
        return computed, errors[-1]

    def cut(self, names: Sequence[str], given: Tensors) -> tuple[ir.Model, dict[str, torch.Tensor]]:
        """The least model that computes the named values from the feeds and `given`, and its own feeds."""
        known = {**given, **self.feeds}
        graph = ir.convenience.extract(self.model.graph, list(known), list(dict.fromkeys(names)))
        used = [value for value in graph.inputs if value.uses() or value.is_graph_output()]
        graph.inputs.clear()
        graph.inputs.extend(used)
        graph.name = graph.name or "piece"
        feeds = {str(value.name): known[str(value.name)] for value in used}
        for value, tensor in zip(used, feeds.values(), strict=True):
            value.type = ir.TensorType(tensor_adapters.from_torch_dtype(tensor.dtype))
            value.shape = value.shape or ir.Shape(tensor.shape)
        functions = [function.clone() for function in self.model.functions.values()]
        return ir.Model(graph, ir_version=self.model.ir_version, functions=functions), feeds


def tensor_names(nodes: Iterable[ir.Node]) -> list[str]:
    """The values, in the order they are computed, that a torch tensor can hold."""
    values = (value for node in nodes for value in node.outputs)
    return [value.name for value in values if value.name and _is_tensor(value)]


def _is_tensor(value: ir.Value) -> bool:
    if value.type is None:
        node = value.producer()
        return node is not None and not any(word in node.op_type for word in ("Sequence", "Optional"))
    return (
        isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING and value.type.dtype.bitwidth >= 8
    )
