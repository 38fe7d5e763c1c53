"""Rounding activations: the ranges around convolutions, and a graph's twin in which none is rounded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
import torch

from exporter.graph.constants import has_one_reader
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import made_by, operands
from exporter.graph.rewriting import rule

ROUNDS_ACTIVATIONS = "onnx_ops.rounds_activations"  # in a node's metadata

Range = tuple[float, int | None]  # the scale, and the zero point of uint8; without one, symmetric int8

MIDDLE = 128

_SMALLEST_PEAK = 1e-30  # so that a row of zeros has a scale
_STAYS_INTEGER = ("Add", "GlobalAveragePool", "MaxPool")  # where every input is
_CARRY_ROUNDING = ("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_SAMPLE_SIZE = 1 << 18  # of a tensor's elements, on which ranges are compared
_OUTLIER, _LARGEST_EXCESS = 2, 64  # times the peak that nine channels in ten stay under
_SHRINKS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)


def activations_around(graph: ir.Graph, convolutions: Iterable[ir.Node]) -> list[ir.Value]:
    """What must be 8 bits, in graph order, for ONNX Runtime to run the convolutions and what joins them on integers."""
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


def best_range(tensors: Sequence[torch.Tensor], *, is_symmetric: bool) -> Range | None:
    """The one with the least squared error, which may clip outliers. None if some value is not finite."""
    values = torch.cat([tensor.flatten() for tensor in tensors])
    if not len(values) or not values.isfinite().all():
        return None
    low, high = min(values.min().item(), 0.0), max(values.max().item(), 0.0)
    sample = values[:: len(values) // _SAMPLE_SIZE | 1]
    full = (max(high, -low) / 127 if is_symmetric else (high - low) / 255) or 1.0
    zero = 128 if is_symmetric else round(-low / full)

    def error(scale: float) -> float:
        return ((sample / scale).round().clamp(-zero, 255 - zero) * scale - sample).square().sum().item()

    return min((full * shrink for shrink in _SHRINKS), key=error), None if is_symmetric else zero


def smoothing(tensors: Sequence[torch.Tensor]) -> np.ndarray | None:
    """Factors for the last axis that move half of its outliers' size into the weights (Xiao et al., 2022).

    One range for a whole row would else leave the other channels few levels. None if no channel stands out.
    """
    rows = torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]).abs()
    if not len(rows):
        return None
    peaks = rows.amax(0)
    excess = peaks / peaks.quantile(0.9)
    if not excess.isfinite().all() or excess.max() < _OUTLIER:
        return None
    return excess.clamp(1, _LARGEST_EXCESS).rsqrt().numpy()


def round_activation(editor: Editor, value: ir.Value, found: Range, *, for_each_reader: bool) -> None:
    """The graph's outputs stay unrounded. The CPU takes signed codes as integers only if they have one reader."""
    readers, producer = list(value.uses()), value.producer()
    build = Builder(editor, producer or editor.model.graph[0], after=producer is not None)
    rounded = in_range(build, value, found)
    for place, (node, index) in enumerate(readers):
        if place and for_each_reader:  # from a copy, or the two roundings would be merged
            rounded = in_range(build, value := build("Sum", value, dims=value.shape), found)
        is_misread = _would_be_misread(node, is_signed=found[1] is None)
        node.replace_input_with(index, build("Sum", rounded, dims=value.shape) if is_misread else rounded)


def _would_be_misread(reader: ir.Node, *, is_signed: bool) -> bool:
    """Whether ONNX Runtime must not see that this node's operand is rounded.

    It would round a layer's float weights itself, by one scale for all. And it would carry a signed range past a
    reshape, and then fail to load its own uint8 form of that.
    """
    if reader.op_type in ("Conv", "ConvTranspose", "Gemm"):
        return made_by(reader.inputs[1], "DequantizeLinear") is None
    return is_signed and reader.op_type in _CARRY_ROUNDING


def before_clipping(value: ir.Value) -> ir.Value | None:
    """A symmetric range does not do a Relu's work. The op before runs on integers only if its result is rounded."""
    clip = made_by(value, "Clip", "Relu")
    source = None if clip is None else clip.inputs[0]
    return source if source is not None and made_by(source, "Add", "Conv") and has_one_reader(source) else None


def in_range(build: Builder, value: ir.Value, found: Range) -> ir.Value:
    editor, (scale, zero) = build.editor, found
    dtype = ir.DataType.INT8 if zero is None else ir.DataType.UINT8
    parameters = [editor.constant(scale, ir.DataType.FLOAT), editor.constant(zero or 0, dtype)]
    codes, rounded = editor.value(dtype, value.shape), editor.value(value.dtype, value.shape)
    build.add("QuantizeLinear", [value, *parameters], [codes])
    build.add("DequantizeLinear", [codes, *parameters], [rounded])
    build.nodes[-1].metadata_props[ROUNDS_ACTIVATIONS] = "1"
    return rounded


def rounded_by_rows(build: Builder, x: ir.Value, width: int) -> tuple[ir.Value, ir.Value]:
    """uint8 codes around `MIDDLE`, and each row's own scale. It is NaN for a row that is not finite."""
    peaks = build("Max", build("ReduceMax", x, [-1]), build("Neg", build("ReduceMin", x, [-1])), _SMALLEST_PEAK)
    scales = build("Mul", peaks, 1 / (MIDDLE - 1))
    flat, codes = build("Reshape", scales, [-1]), build.editor.value(ir.DataType.UINT8)
    zeros = build("Expand", build.editor.constant(MIDDLE, ir.DataType.UINT8), build("Shape", flat))
    build.add("QuantizeLinear", [build("Reshape", x, [-1, width]), flat, zeros], [codes], axis=0)
    scales = build("Add", scales, build("Mul", build("ReduceSum", x, [-1]), 0))  # a maximum may pass over NaN
    return build("Reshape", codes, build("Shape", x), allowzero=1), scales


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
            codes, sizes = operands(x, "Reshape", 2)
            rows, scales = operands(codes, "QuantizeLinear", 2)
            scaled = build("Reshape", build("Div", rows, build("Unsqueeze", scales, [1])), sizes, allowzero=1)
            node.outputs[0].type = scaled.type
            return build("MatMul", scaled, build.cast(weight, ir.DataType.FLOAT))
    del node.attributes["accuracy_level"]
    return None
