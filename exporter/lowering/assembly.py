"""Putting recorded nodes together as a model."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.naming import register_constants
from onnx_ops.core.recorder import Recorder

_IR_VERSION_OF_OPSET = {23: 11, 24: 12}


def assemble(recorder: Recorder, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    graph = ir.Graph(inputs, outputs, nodes=recorder.nodes, opset_imports=recorder.opset_imports, name="main")
    model = ir.Model(
        graph,
        ir_version=_IR_VERSION_OF_OPSET.get(recorder.opset, 10),
        producer_name="onnx-ops",
        producer_version=_version(),
        functions=list(recorder.functions.values()),
    )
    for function in model.functions.values():
        function.opset_imports[""] = recorder.opset
    remove_dead_nodes(graph)
    register_constants(graph)
    return model


def _version() -> str | None:
    try:
        return importlib.metadata.version("onnx-ops")
    except importlib.metadata.PackageNotFoundError:
        return None
