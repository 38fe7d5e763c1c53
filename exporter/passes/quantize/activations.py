"""Rounding activations: the ranges around convolutions, and a graph's twin in which none is rounded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
import torch

from exporter.graph.constants import has_one_reader
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import operands
from exporter.graph.rewriting import rule

ROUNDS_ACTIVATIONS = "onnx_ops.rounds_activations"  # in a node's metadata

Range = tuple[float, int]  # the scale and the zero point of uint8

_STAYS_INTEGER = ("Add", "GlobalAveragePool", "MaxPool")  # where every input is
_SAMPLE_SIZE = 1 << 18  # of a tensor's elements, on which ranges are compared
_OUTLIER, _LARGEST_EXCESS = 2, 64  # times the peak that nine channels in ten stay under
_SHRINKS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)


def activations_around(graph: ir.Graph, convolutions: Iterable[ir.Node]) -> list[ir.Value]:
    """What must be uint8, in graph order, for ONNX Runtime to run the convolutions and what joins them on integers."""
    wanted, values = set(convolutions), dict[ir.Value, None]()
    for node in graph:
        if node in wanted and node.inputs[0] is not None:
            values[node.inputs[0]] = None
        elif node.op_type not in _STAYS_INTEGER or len(node.outputs) > 1 or not {*node.inputs} <= values.keys():
            continue
        result = node.outputs[0]
        if has_one_reader(result) and (reader := result.consumers()[0]).op_type in ("Clip", "Relu"):
            result = reader.outputs[0] if reader.graph is graph else result  # the range's ends then do its work
        values[result] = None
    results = (output for node in graph for output in node.outputs)
    return [value for value in (*graph.inputs, *results) if value in values]


def best_range(tensors: Sequence[torch.Tensor]) -> Range | None:
    """The one with the least squared error, which may clip outliers. None if some value is not finite."""
    values = torch.cat([tensor.flatten() for tensor in tensors])
    if not len(values) or not values.isfinite().all():
        return None
    low, high = min(values.min().item(), 0.0), max(values.max().item(), 0.0)
    sample = values[:: len(values) // _SAMPLE_SIZE | 1]
    full = (high - low) / 255 or 1.0
    zero = round(-low / full)

    def error(scale: float) -> float:
        return ((sample / scale).round().clamp(-zero, 255 - zero) * scale - sample).square().sum().item()

    return min((full * shrink for shrink in _SHRINKS), key=error), zero


def smoothing(tensors: Sequence[torch.Tensor]) -> np.ndarray | None:
    """Factors for the last axis that move half of its outliers' size into the weights (Xiao et al., 2022).

    One range for the whole tensor would else leave the other channels few levels. None if no channel stands out.
    """
    rows = torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]).abs()
    if not len(rows):
        return None
    peaks = rows.amax(0)
    excess = peaks / peaks.quantile(0.9)
    if not excess.isfinite().all() or excess.max() < _OUTLIER:
        return None
    return excess.clamp(1, _LARGEST_EXCESS).rsqrt().numpy()


def round_activation(editor: Editor, value: ir.Value, scale: float, zero: int) -> None:
    """The graph's outputs stay unrounded."""
    readers, producer = list(value.uses()), value.producer()
    build = Builder(editor, producer or editor.model.graph[0], after=producer is not None)
    parameters = [editor.constant(scale, ir.DataType.FLOAT), editor.constant(zero, ir.DataType.UINT8)]
    codes, rounded = editor.value(ir.DataType.UINT8, value.shape), editor.value(value.dtype, value.shape)
    build.add("QuantizeLinear", [value, *parameters], [codes])
    build.add("DequantizeLinear", [codes, *parameters], [rounded])
    build.nodes[-1].metadata_props[ROUNDS_ACTIVATIONS] = "1"
    for node, index in readers:
        node.replace_input_with(index, rounded)


@rule("DequantizeLinear", "MatMul", "MatMulInteger", "com.microsoft::MatMulNBits")
def without_rounding(build: Builder, node: ir.Node, x: ir.Value, weight: ir.Value, *_: ir.Value) -> ir.Value | None:
    if node.metadata_props.pop(ROUNDS_ACTIVATIONS, None) is None:
        return None
    match node.op_type:
        case "DequantizeLinear":
            return operands(x, "QuantizeLinear", 1)[0]
        case "MatMul":  # with a node in between, ONNX Runtime does not fuse it
            return build("MatMul", x, build("Max", weight, weight))
        case "MatMulInteger":
            quantize = x.producer()
            assert quantize is not None
            scaled = build("Div", quantize.inputs[0], quantize.outputs[1])
            node.outputs[0].type = scaled.type
            return build("MatMul", scaled, build.cast(weight, ir.DataType.FLOAT))
    del node.attributes["accuracy_level"]
    return None
