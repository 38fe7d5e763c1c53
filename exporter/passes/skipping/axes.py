"""Following an axis back through a node: on which axis of each operand does a place of the result lie?

A node passes an axis on if each place of its result is computed from the same place of the operands that have the axis,
and from the other operands as a whole. Such a node gives some of the places when it is given just those.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.constants import is_constant
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, behind, dims_of, integers, same
from exporter.graph.rewriting import rule
from exporter.passes.skipping.sizes import ONE, Size, Sizes
from onnx_ops.kernels.inference import infer_shape

ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mul Neg Not Or Pow Reciprocal Relu Selu Sigmoid
    Sign Sin Softplus Sqrt Sub Sum Tanh Where Xor""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset({"ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare"})
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
PRODUCTS = frozenset({"Gemm", "MatMul"})


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of a tensor, or a factor of one that a reshape has merged with others. Its size is never 1."""

    index: int
    size: Size
    inner: Size = ONE  # the factors that vary faster within the tensor's axis

    def at(self, index: int) -> Axis:
        return Axis(index, self.size, self.inner)

    def stride(self, value: ir.Value) -> Size:
        return self.inner * Size.of(*dims_of(value)[self.index + 1 :])


OperandAxes = list[Axis | None]


def has_known_shape(value: ir.Value) -> bool:
    shape = infer_shape(value) if isinstance(value.type, ir.TensorType) else None
    return shape is not None and all(dim != 0 if isinstance(dim, int) else dim.value is not None for dim in shape)


def sizes_of(value: ir.Value) -> list[Size]:
    return [Size.of(dim) for dim in dims_of(value)]


@rule("MatMul", "Reshape")
def name_merged_axis(build: Builder, node: ir.Node, source: ir.Value, *_: ir.Value) -> None:
    """A lowering that stacks the heads of a group leaves that axis without a name."""
    result = node.outputs[0]
    unnamed = [at for at, dim in enumerate(dims_of(result)) if not isinstance(dim, int) and dim.value is None]
    if len(unnamed) != 1 or not has_known_shape(source):
        return
    dims, (at,) = list(dims_of(result)), unnamed
    total, others = Size.of(*dims_of(source)), Size.of(*dims[:at], *dims[at + 1 :])
    if node.op_type == "Reshape" and others.number and others.divides(total):
        dims[at] = (total // others).dim
    elif node.op_type == "MatMul" and at == len(dims) - 2 and min(len(dims_of(value)) for value in node.inputs) >= 2:
        dims[at] = dims_of(source)[-2]
    result.shape = ir.Shape(dims)


def weight_of(node: ir.Node) -> ir.Value | None:
    """The constant matrix that a node multiplies by, before any Cast and Transpose."""
    if node.domain or node.op_type not in PRODUCTS or (right := node.inputs[1]) is None:
        return None
    weight = behind(right, "Cast", "Transpose")
    return weight if is_constant(weight) and len(dims_of(weight)) == 2 else None


def operand_axes(node: ir.Node, axis: Axis, sizes: Sizes) -> OperandAxes | None:
    """For an axis of the node's results. None if the node mixes its places, or is not understood."""
    if node.domain or (len(node.outputs) > 1 and node.op_type != "Split"):
        return None
    if not all(has_known_shape(value) for value in (*node.inputs, *node.outputs) if value is not None):
        return None
    found = _leading_operand_axes(node, axis, sizes)
    return None if found is None else [*found, *[None] * (len(node.inputs) - len(found))]


def _leading_operand_axes(node: ir.Node, axis: Axis, sizes: Sizes) -> OperandAxes | None:
    op, result, index = node.op_type, node.outputs[0], axis.index
    rank = len(dims_of(result))
    if op in ELEMENTWISE:
        return _broadcast(node.inputs, result, axis)
    if op in RESHAPES:
        return _reshaped(node, axis, sizes)
    if op in REDUCTIONS:
        return _reduced(node, axis)
    match op:
        case "Expand" if sizes.knows(Size.of(*dims_of(result)) // axis.size):
            return _broadcast(node.inputs[:1], result, axis)
        case "Transpose" if order := attribute(node, "perm"):
            return [axis.at(order[index])]
        case "Softmax" | "LogSoftmax" if index != attribute(node, "axis", -1) % rank:
            return [axis]
        case "LayerNormalization" if index < attribute(node, "axis", -1) % rank:
            return _broadcast(node.inputs, result, axis)
        case "Split" if index != attribute(node, "axis", 0) % rank:
            return [axis]
        case "Concat" if index != attribute(node, "axis") % rank:
            return [axis] * len(node.inputs)
        case "Slice" if len(node.inputs) > 3 and (cut := integers(node.inputs[3])) is not None:
            return None if index in [at % rank for at in cut] else [axis]
        case "Gather":
            return _gathered(node, axis)
        case "GatherElements" if index == attribute(node, "axis", 0) % rank:
            return [None, axis]
        case "GatherElements" if same(dims_of(node.inputs[0])[index], dims_of(result)[index]):
            return [axis, axis]
        case "Gemm" if index == 0 and not attribute(node, "transA"):
            addend = _broadcast(node.inputs[2:], result, axis)
            return None if addend is None else [axis, None, *addend]
        case "MatMul" if all(len(dims_of(operand)) >= 2 for operand in node.inputs):
            return _multiplied(node, axis)
    return None


def _broadcast(operands: Sequence[ir.Value | None], result: ir.Value, axis: Axis) -> OperandAxes | None:
    found: OperandAxes = []
    dims = dims_of(result)
    for own in map(dims_of, operands):
        index = axis.index - len(dims) + len(own)
        if index < 0 or own[index] == 1:
            found.append(None)
        elif same(own[index], dims[axis.index]):
            found.append(axis.at(index))
        else:
            return None
    return found


def _reshaped(node: ir.Node, axis: Axis, sizes: Sizes) -> OperandAxes | None:
    """A reshape keeps the distance between two places in memory."""
    source, result = node.inputs[0], node.outputs[0]
    if source is None or (node.op_type == "Squeeze" and len(node.inputs) < 2):
        return None
    if node.op_type == "Reshape" and not sizes.knows(Size.of(*dims_of(result)) // axis.size):
        return None
    stride, later = axis.stride(result), ONE
    for index, size in reversed(list(enumerate(sizes_of(source)))):
        if later.divides(stride) and (stride * axis.size).divides(later * size):
            return [Axis(index, axis.size, stride // later)] if size == axis.size or sizes.knows(size) else None
        later *= size
    return None


def _reduced(node: ir.Node, axis: Axis) -> OperandAxes | None:
    rank, reduced = len(dims_of(node.inputs[0])), integers(node.inputs[1]) if len(node.inputs) > 1 else None
    if not reduced:
        return None
    kept = [index for index in range(rank) if index not in reduced and index - rank not in reduced]
    return [axis if attribute(node, "keepdims", 1) else axis.at(kept[axis.index])]


def _gathered(node: ir.Node, axis: Axis) -> OperandAxes | None:
    """Not along the indices: one that is out of range must raise wherever it is."""
    first = attribute(node, "axis", 0) % len(dims_of(node.inputs[0]))
    count = len(dims_of(node.inputs[1]))
    if node.inputs[0] is None or is_constant(node.inputs[0]) or first <= axis.index < first + count:
        return None
    return [axis if axis.index < first else axis.at(axis.index - count + 1)]


def _multiplied(node: ir.Node, axis: Axis) -> OperandAxes | None:
    left, right = (len(dims_of(operand)) for operand in node.inputs)
    match len(dims_of(node.outputs[0])) - axis.index:
        case 1:  # a weight stays whole, for the quantizer to know it again
            return None if weight_of(node) else [None, axis.at(right - 1)]
        case 2:
            return [axis.at(left - 2), None]
    return _broadcast(node.inputs, node.outputs[0], axis)
