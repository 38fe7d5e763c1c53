"""Running a graph on calibration inputs a few nodes at a time, so that one layer's weights are loaded at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from exporter.graph.cleanup import nodes_within
from exporter.passes.quantize.text import Tensors
from exporter.passes.serving.per_token import LAST_TOKEN
from exporter.runtime.session import Session
from onnx_ops.core.dtypes import HALVES


class Stream:
    """Holds, for each sample, just the values that a node has yet to read. All of it runs in float32 on the CPU."""

    def __init__(self, model: ir.Model, samples: Sequence[Tensors]) -> None:
        self._model = model
        halves = torch.float16, torch.bfloat16
        self._samples = [{name: x.float() if x.dtype in halves else x for name, x in feed.items()} for feed in samples]
        self._pending = {node: set(_read_by(node)) for node in model.graph}

    def values_of(self, value: ir.Value, weights: Mapping[str, np.ndarray] | None = None) -> list[torch.Tensor]:
        """`weights` stand in for the constants of their names, in the nodes that have to run for it."""
        if value.name not in self._samples[0]:
            self._run(self._needed_for(value), value, weights or {})
        values = [sample[str(value.name)] for sample in self._samples]
        wanted = {operand.name for read in self._pending.values() for operand in read} | {value.name}
        self._samples = [{name: sample[name] for name in sample if name in wanted} for sample in self._samples]
        return values

    def constants_before(self, value: ir.Value) -> set[str]:
        """The names of those that `values_of` would read."""
        read = (operand for node in self._needed_for(value) for operand in self._pending[node])
        return {str(operand.name) for operand in read if operand.is_initializer()}

    def _needed_for(self, value: ir.Value) -> list[ir.Node]:
        needed, nodes = {value}, []
        for node, read in reversed(self._pending.items()):
            if not needed.isdisjoint(node.outputs):
                needed |= read
                nodes.append(node)
        return nodes[::-1]

    def _run(self, nodes: Sequence[ir.Node], goal: ir.Value, weights: Mapping[str, np.ndarray]) -> None:
        read = {operand for node in nodes for operand in self._pending.pop(node)}
        later = {goal}.union(*self._pending.values())
        inputs = [operand for operand in read if operand.name in self._samples[0]]
        outputs = [output for node in nodes for output in node.outputs if output in later]
        constants = [operand for operand in read if operand.is_initializer() and operand not in inputs]
        view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=constants, name="part")
        view.opset_imports = self._model.opset_imports
        part = view.clone()
        _for_calibration(part, weights)
        # A result would keep all of an arena alive.
        session = Session(ir.Model(part, ir_version=self._model.ir_version), "cpu", arena=False)
        for sample in self._samples:
            sample |= session.run({str(operand.name): sample[str(operand.name)] for operand in inputs})


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its bodies read of the graph around it."""
    values = (value for inner in nodes_within(node) for value in inner.inputs)
    return (value for value in values if value is not None and value.graph is node.graph)


def _for_calibration(graph: ir.Graph, weights: Mapping[str, np.ndarray]) -> None:
    """In float32, and for every token where a serving graph keeps the last."""
    for name, value in graph.initializers.items():
        if value.const_value is not None and (name in weights or value.dtype in HALVES):
            array = weights[name] if name in weights else value.const_value.numpy().astype(np.float32)
            value.const_value = ir.Tensor(array, name=name)
    results = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *results):
        value.type = ir.TensorType(ir.DataType.FLOAT) if value.dtype in HALVES else value.type
        value.shape = value.shape if value.is_initializer() else None
    for node in graph.all_nodes():
        if node.op_type == "Cast" and node.attributes.get_int("to") in HALVES:
            node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        elif LAST_TOKEN in node.metadata_props:
            node.op_type = "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
