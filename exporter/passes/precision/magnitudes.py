"""How large each value is on the example. That shows what would vanish in float16, which no bound can."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import onnx_ir as ir
import onnxruntime as ort
import torch

from exporter.errors import ProviderError
from exporter.graph.editing import Builder, Editor
from exporter.graph.naming import register_constants
from exporter.passes.precision.roles import constant_behind, float_outputs, is_float32
from exporter.runtime.session import start_session


@dataclasses.dataclass(frozen=True)
class Magnitude:
    peak: float
    mean: float


def measure_magnitudes(model: ir.Model, feed: Mapping[str, torch.Tensor]) -> dict[str, Magnitude]:
    """By name, of the main graph's float32 values that are finite and not all zero. None if the graph does not run."""
    probe = model.clone()
    graph, editor = probe.graph, Editor(probe)
    made = [value for node in graph for value in float_outputs(node) if constant_behind(value) is None]
    values = [*filter(is_float32, graph.inputs), *made]
    names = [str(value.name) for value in values]
    if not values or not len(graph):
        return {}
    figures = []
    for value in values:
        build = Builder(editor, value.producer() or graph[0], after=value.producer() is not None)
        sizes = build("Abs", build("Reshape", value, [-1]))
        figures += [build("ReduceMax", sizes), build("ReduceMean", sizes)]
    joined = Builder(editor, graph[-1], after=True)("Concat", *figures, axis=0, dims=[len(figures)])
    graph.outputs.append(joined)
    register_constants(graph)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # in graph order, so each value is freed soon
    options.enable_cpu_mem_arena = False
    try:
        session = start_session(probe, "cpu", options)
    except ProviderError:
        return {}
    feeds = {name: ort.OrtValue.from_dlpack(tensor.contiguous()) for name, tensor in feed.items()}
    try:
        (found,) = session.run([str(joined.name)], feeds)
    except Exception:  # ONNX Runtime's exceptions share no base; validation reports a graph that fails on its example
        return {}
    pairs = zip(names, found.reshape(-1, 2).tolist(), strict=True)
    return {name: Magnitude(peak, mean) for name, (peak, mean) in pairs if mean > 0 and peak < math.inf}
