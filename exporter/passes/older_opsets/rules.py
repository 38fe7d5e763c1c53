"""The ops and attributes that an older opset lacks, written with those that it has."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from exporter.graph.cleanup import is_read
from exporter.graph.constants import elements
from exporter.graph.editing import Builder, Operand
from exporter.graph.matching import attribute, dims_of
from exporter.graph.rewriting import Replacement, RuleList

_END = np.iinfo(np.int64).max
RULES = {opset: RuleList() for opset in range(12, 19)}  # by the first opset that does without them


@RULES[15].add("Shape")
def _slice_of_shape(build: Builder, node: ir.Node, x: ir.Value) -> Replacement:
    if not node.attributes:
        return None
    return build("Slice", build("Shape", x), [attribute(node, "start", 0)], [attribute(node, "end", _END)])


@RULES[18].add("Split")
def _split_by_sizes(build: Builder, node: ir.Node, x: ir.Value, *_: Operand) -> Replacement:
    """An older Split cannot make a shorter last part by itself."""
    if (count := attribute(node, "num_outputs")) is None:
        return None
    axis = attribute(node, "axis", 0)
    if isinstance(length := build.size(x, axis), int):
        part = -(-length // count)
        sizes = [*[part] * (count - 1), length - part * (count - 1)]
        build.add("Split", [x, build.vector(sizes)], parts := [build.editor.value(x.dtype) for _ in sizes], axis=axis)
        return parts
    step = build("Div", build("Add", length, count - 1), count)
    bounds = [build("Mul", step, index) for index in range(count + 1)]
    return [build("Slice", x, start, stop, [axis]) for start, stop in itertools.pairwise(bounds)]


@RULES[13].add("Split")
def _split_as_slices(build: Builder, node: ir.Node, x: ir.Value, sizes: Operand = None) -> Replacement:
    if sizes is None or elements(sizes) is not None:
        return None
    bounds, axes = build("Concat", [0], build("CumSum", sizes, 0), axis=0), [attribute(node, "axis", 0)]
    edges = [build("Gather", bounds, [index]) for index in range(len(node.outputs) + 1)]
    return [build("Slice", x, edges[index], edges[index + 1], axes) for index in range(len(node.outputs))]


@RULES[17].add("LayerNormalization")
def _layer_norm(build: Builder, node: ir.Node, x: ir.Value, scale: ir.Value, bias: Operand = None) -> Replacement:
    axis = attribute(node, "axis", -1)
    axes = list(range(axis - len(dims_of(x)) if axis >= 0 else axis, 0))
    wide = build.cast(x, x.dtype if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT)
    centred = build("Sub", wide, mean := build("ReduceMean", wide, axes))
    variance = build("ReduceMean", build("Pow", centred, 2), axes)
    deviation = build("Sqrt", build("Add", variance, attribute(node, "epsilon", 1e-5)))
    scaled = build("Mul", build.cast(build("Div", centred, deviation), x.dtype), scale)
    result = scaled if bias is None else build("Add", scaled, bias)
    return [result, mean, build("Reciprocal", deviation)] if any(map(is_read, node.outputs[1:])) else result


@RULES[13].add("Softmax", "LogSoftmax")
def _softmax_over_last_axis(build: Builder, node: ir.Node, x: ir.Value) -> Replacement:
    """An older one spans every axis from the given one on."""
    axis, order = attribute(node, "axis", -1), list(range(len(dims_of(x))))
    if axis in (-1, len(order) - 1):
        return build(node.op_type, x, axis=-1)
    order[axis], order[-1] = order[-1], order[axis]
    return build("Transpose", build(node.op_type, build("Transpose", x, perm=order), axis=-1), perm=order)


@RULES[14].add("Trilu")
def _triangle(build: Builder, node: ir.Node, x: ir.Value, diagonal: Operand = None) -> Replacement:
    rows, columns = (build("Range", 0, build("Gather", build("Shape", x), axis), 1) for axis in (-2, -1))
    offsets = build("Sub", columns, build("Unsqueeze", rows, [1]))
    is_dropped = build("Less" if attribute(node, "upper", 1) else "Greater", offsets, diagonal or 0)
    if x.dtype == ir.DataType.BOOL:
        return build("And", build("Not", is_dropped), x)
    return build("Where", is_dropped, 0, x)


@RULES[14].add("HardSwish")
def _hard_swish(build: Builder, node: ir.Node, x: ir.Value) -> Replacement:
    return build("Mul", x, build("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@RULES[18].add("Mish")
def _mish(build: Builder, node: ir.Node, x: ir.Value) -> Replacement:
    return build("Mul", x, build("Tanh", build("Softplus", x)))


@RULES[12].add("GreaterOrEqual", "LessOrEqual")
def _or_equal(build: Builder, node: ir.Node, a: ir.Value, b: ir.Value) -> Replacement:
    return build("Or", build(node.op_type.removesuffix("OrEqual"), a, b), build("Equal", a, b))


@RULES[12].add("Max", "Min")
def _extreme_of_integers(build: Builder, node: ir.Node, first: ir.Value, *others: ir.Value) -> Replacement:
    if first.dtype is None or not first.dtype.is_integer():
        return None
    for other in others:
        first = build("Where", build("Less" if node.op_type == "Max" else "Greater", first, other), other, first)
    return first


@RULES[12].add("Clip")
def _clip(build: Builder, _: ir.Node, x: ir.Value, low: Operand = None, high: Operand = None) -> Replacement:
    """An older one takes no integers, and ONNX Runtime has it for no float64."""
    if x.dtype is None or not (x.dtype.is_integer() or x.dtype == ir.DataType.DOUBLE):
        return None
    x = x if low is None else build("Max", x, low)
    return x if high is None else build("Min", x, high)


@RULES[18].add("Pad")
def _pad_of_every_axis(
    build: Builder, node: ir.Node, x: ir.Value, pads: ir.Value, fill: Operand = None, axes: Operand = None
) -> Replacement:
    if (chosen := elements(axes)) is None or not (rank := len(dims_of(x))):
        return None
    places = np.full(2 * rank, -1)  # of the zero that is appended
    places[np.concatenate([chosen % rank, chosen % rank + rank])] = range(2 * len(chosen))
    if (amounts := elements(pads)) is not None:
        whole = build.vector(np.append(amounts, 0)[places].tolist())
    else:
        whole = build("Gather", build("Concat", pads, [0], axis=0), places.tolist())
    return build("Pad", x, whole, fill, mode=attribute(node, "mode", "constant"))


@RULES[13].add("Resize")
def _resize_with_every_input(build: Builder, node: ir.Node, *inputs: Operand) -> None:
    for index in (1, 2):
        if inputs[index] is None:
            build.editor.rewire(node, index, build.editor.constant([], ir.DataType.FLOAT))
