"""Empty tensors, casts, and tables of positions."""

from __future__ import annotations

import onnx_ir as ir

from exporter.cuda.limits import REDUCTIONS, cuda_has_cast, dropped_dims
from exporter.graph.editing import Builder, Operand
from exporter.graph.formulas import formula_rule
from exporter.graph.matching import Dim, attribute, dims_of, integers, made_by, number
from exporter.graph.origin import Origin
from exporter.graph.rewriting import rule
from onnx_ops.core import Value, op
from onnx_ops.core.dtypes import widened

T = ir.DataType
_WRAPPED_THROUGH = {**dict.fromkeys([T.UINT8, T.INT8, T.UINT16, T.INT16], T.INT32), T.UINT32: T.INT64}


@rule(*REDUCTIONS)
def reduce_keeping_axes(build: Builder, node: ir.Node, x: ir.Value, axes: Operand = None) -> ir.Value | None:
    """CUDA raises on an empty axis unless the axis is kept."""
    if all(map(_is_positive, dropped_dims(node))):
        return None
    kept = build(node.op_type, x, axes, keepdims=1, noop_with_empty_axes=attribute(node, "noop_with_empty_axes"))
    return build("Squeeze", kept, None if axes is None or integers(axes) == [] else axes)


@formula_rule("Trilu")
def padded_triangle(node: ir.Node, x: Value, diagonal: Value | None = None) -> Value | None:
    """CUDA's kernel takes no empty batch, so a batch that may be empty is given one more matrix."""
    axes = [axis for axis, dim in enumerate(x.dims[:-2]) if not _is_positive(dim)]
    if not axes:
        return None
    padded = op.Pad(x, [*[0] * x.rank, *(int(axis in axes) for axis in range(x.rank))])
    triangle = op.Trilu(padded, diagonal, upper=attribute(node, "upper", 1))
    return op.Slice(triangle, [0] * len(axes), [-1] * len(axes), axes)


@formula_rule("BatchNormalization")
def batch_norm_of_rows(node: ir.Node, x: Value, *statistics: Value) -> Value | None:
    """cuDNN takes no empty tensor, and rows, such as detections or a graph's edges, may well be none."""
    if x.rank != 2 or _is_positive(x.dims[0]) or attribute(node, "training_mode"):
        return None
    rows, scale, shift, mean, variance = (operand.to(widened(x.dtype)) for operand in (x, *statistics))
    return ((rows - mean) * (scale / op.Sqrt(variance + attribute(node, "epsilon", 1e-5))) + shift).to(x.dtype)


@rule("Softmax")
def unfused_attention_bias(build: Builder, node: ir.Node, scores: ir.Value) -> None:
    """An Add would be fused with the Softmax into a kernel that takes no empty tensor."""
    add = made_by(scores, "Add")
    if add is not None and "scaled_dot_product" in Origin.of(node).op and not all(map(_is_positive, dims_of(scores))):
        build.editor.rewire(node, 0, build("Sum", *add.inputs, dims=scores.shape))


def _is_positive(dim: Dim) -> bool:
    return isinstance(dim, int) and dim > 0


@rule("Cast")
def wrapping_cast(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """From a float, CUDA clamps to a narrow integer's range. Eager and the CPU wrap, so -1.0 is the byte 255."""
    target = T(attribute(node, "to"))
    if target not in _WRAPPED_THROUGH or x.dtype is None or not x.dtype.is_floating_point():
        return None
    return build.cast(build.cast(x, _WRAPPED_THROUGH[target]), target)


@rule("Cast")
def float8_through_float32(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """A Sum of one term keeps ONNX Runtime from merging two casts into one that CUDA lacks."""
    target, source = T(attribute(node, "to")), x
    while cuda_has_cast(source.dtype, target):
        if (earlier := made_by(source, "Cast", "Identity")) is None or earlier.inputs[0] is None:
            return None
        source = earlier.inputs[0]
    return build("Cast", build("Sum", build.cast(x, T.FLOAT)), to=target, saturate=attribute(node, "saturate"))


@rule("Gather")
def checked_positions(build: Builder, node: ir.Node, table: ir.Value, indices: ir.Value) -> None:
    """Past a table's end, CUDA gives zeros where the CPU raises. The end of an `arange` can be checked on the host."""
    positions, offset = _range_behind(indices)
    if table.const_value is None or positions is None or positions.graph is not node.graph:
        return
    start, stop, step = positions.inputs
    length = table.const_value.shape[attribute(node, "axis", 0)] - offset
    if number(step) != 1 or stop is None or stop.dtype != T.INT64 or number(stop) is not None:
        return
    build = Builder(build.editor, positions)
    is_inside = number(start) is not None and number(start) <= length
    is_past = build("Greater", stop, length if is_inside else build("Max", start, length, dims=()), dims=())
    zero = build.guard(f"positions below {length}, where their table ends", is_past)
    build.editor.rewire(positions, 1, build("Add", stop, zero, dims=()))


def _range_behind(indices: Operand) -> tuple[ir.Node | None, int]:
    """The Range whose elements these are, and the constant that was added to them."""
    offset = 0
    while (node := made_by(indices, "Add", "Cast", "Expand", "Reshape", "Unsqueeze")) is not None:
        if node.op_type == "Add":
            if not isinstance(term := number(node.inputs[1]), int):
                return None, 0
            offset += term
        indices = node.inputs[0]
    return made_by(indices, "Range"), offset
