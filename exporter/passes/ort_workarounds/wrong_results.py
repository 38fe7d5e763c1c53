"""Patterns that ONNX Runtime's optimizer or kernels get wrong, each rewritten to an equal that they get right."""

from __future__ import annotations

import math
from collections.abc import Callable, Container

import onnx_ir as ir

from exporter.graph.constants import elements, has_one_reader
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, behind, either_way, made_by, number, operands
from exporter.graph.origin import Origin
from exporter.graph.patterns import op, variables
from exporter.graph.rewriting import RuleList
from onnx_ops.core.dtypes import HALVES

_DIVIDING = {("Div", 1), ("Reciprocal", 0)}  # by operand
_MAGNIFYING = {*_DIVIDING, ("Log", 0)}
_MOVING = ("Cast", "Gather", "Identity", "Reshape", "Slice", "Transpose")
_KEEP_SIGNS = (*_MOVING, "Mul", "Neg", "Squeeze", "Unsqueeze")
_LONGEST_WAY = 4  # nodes
_FUSED_WITH_MUL = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE, *HALVES)
_X, _ROOT, _HALF = variables(3)
_GELUS = [
    op.Mul(_X, _HALF, optional=True) * op.Mul(op.Erf(scaled) + 1, _HALF, optional=True)
    for scaled in (_X / _ROOT, _X * _ROOT)
]
WORKAROUNDS = RuleList()


def _source(value: ir.Value) -> ir.Value:
    """The value behind the copies and casts that ONNX Runtime removes or looks through."""
    return behind(value, "Identity", "Cast")


@WORKAROUNDS.add("MatMul")
def _product_with_vector(build: Builder, node: ir.Node, left: ir.Value, right: ir.Value) -> ir.Value | None:
    """With a Transpose fused into it, the product of a matrix and a vector is wrong."""
    if right.shape is None or len(right.shape) != 1 or (left.shape is not None and len(left.shape) == 1):
        return None
    return build("Squeeze", build("MatMul", left, build("Unsqueeze", right, [1])), [-1])


@WORKAROUNDS.add("Gather")
def _gather_of_range(build: Builder, node: ir.Node, data: ir.Value, indices: ir.Value) -> ir.Value | None:
    """It would become a Slice, to which negative bounds mean something else."""
    start, _, step = operands(_source(indices), "Range", 3)
    if start is None or all(bound is not None and bound >= 0 for bound in (number(start), number(step))):
        return None
    return build("Gather", data, build("Reshape", indices, [-1]), **node.attributes)


@WORKAROUNDS.add("Div")
def _one_over(build: Builder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value | None:
    """`(1 / y) * z` would become `z / y`, which differs for integers, and where `1 / y` overflows."""
    constant = _source(x).const_value
    if constant is None or constant.size != 1 or x.dtype not in _FUSED_WITH_MUL or constant.numpy().item() != 1:
        return None
    if x.dtype.is_floating_point() and number(x) == 1:
        return build("Reciprocal", y)
    return build("Neg", build("Div", build("Neg", x), y))


@WORKAROUNDS.add("Add")
def _unlike_a_variance(build: Builder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value | None:
    """The fusion into a layer norm checks neither exponents, nor `keepdims`, nor the order of operands."""
    for mean, _ in either_way(node.outputs[0], "Add"):
        (powers,) = operands(_source(mean), "ReduceMean", 1)
        base, exponent = operands(_source(powers), "Pow", 2)
        if base is None:
            continue
        terms = [term for term in operands(_source(base), "Sub", 2) if term is not None]
        means = [made_by(_source(value), "ReduceMean") for value in (mean, *terms)]
        is_dividend = any(
            reader.op_type == "Div" and index == 0
            for root in node.outputs[0].consumers()
            for reader, index in root.outputs[0].uses()
        )
        keeps_axes = all(reduction is None or attribute(reduction, "keepdims", 1) for reduction in means)
        if number(exponent) != 2 or not keeps_axes or is_dividend or (terms and means[1] is not None):
            return build("Sum", x, y)
    return None


@WORKAROUNDS.add("Add", "Sub", "Mul", "Div")
def _lost_at_load(build: Builder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value | None:
    """ONNX Runtime drops float64 arithmetic with a constant that would be neutral in float32, as in `x + 1e-100`."""
    kind = node.op_type
    if x.dtype != ir.DataType.DOUBLE:
        return None
    neutral = int(kind in ("Mul", "Div"))
    for other, constant in [(x, y), (y, x)] if kind in ("Add", "Mul") else [(x, y)]:
        array = elements(constant) if constant.const_value is not None and constant.const_value.size == 1 else None
        if array is not None and 0 < abs(array.item() - neutral) < (2**-23 if neutral else 2**-149):
            if not neutral:
                return build("Sum", other, array if kind == "Add" else -array)
            halved = build(kind, other, array / 2 if kind == "Mul" else array * 2)
            return build("Mul", halved, 2)
    return None


@WORKAROUNDS.add("QuantizeLinear")
def _quantized_again(build: Builder, node: ir.Node, x: ir.Value, *grid: ir.Value | None) -> ir.Value | None:
    """Two roundings in a row would be merged into one, on a third grid."""
    earlier = made_by(_source(x), "DequantizeLinear")
    if earlier is None or [*map(number, grid)] == [*map(number, earlier.inputs[1:])]:
        return None
    return build("QuantizeLinear", build("Sum", x), *grid, **node.attributes)


@WORKAROUNDS.add("Erf")
def _erf_of_nan(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """Before 1.27 it is 1. A GELU that is spelled out gets its NaN from its other factor, and must stay as it is."""
    value = node.outputs[0]
    while has_one_reader(value) and (reader := value.consumers()[0]).op_type in ("Add", "Mul"):
        value = reader.outputs[0]
        if any(gelu.match(value) for gelu in _GELUS):
            return None
    return build("Mul", build("Erf", x), build("Clip", x, 1, 1))


@WORKAROUNDS.add("Sigmoid")
def _magnified_sigmoid(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """The kernel is exact to 1e-7 absolutely, and gives 0 below -18. A logarithm or a division would show that."""
    if not _reaches(node, _MAGNIFYING, through=_keeps_small_values):
        return None
    return build("Reciprocal", build("Add", build("Exp", build("Neg", x)), 1))


@WORKAROUNDS.add("Where")
def _signed_zero(build: Builder, node: ir.Node, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value | None:
    """The CPU's kernel turns a -0.0 of `x` into 0.0, which a division would show. Its reciprocal is -inf."""
    is_plain = (constant := number(x)) is not None and (constant != 0 or math.copysign(1, constant) > 0)
    is_the_models = Origin.of(node).op.startswith(("aten.where", "aten.masked_fill", "prims.where"))
    if is_plain or not is_the_models or x.dtype is None or not x.dtype.is_floating_point():
        return None
    if not _reaches(node, _DIVIDING, through=lambda reader: reader.op_type in _KEEP_SIGNS):
        return None
    is_lost = build("And", condition, build("And", build("Equal", x, 0), build("Less", build("Reciprocal", x), 0)))
    signs = build("Sub", build.editor.constant(1, x.dtype), build("Mul", build.cast(is_lost, x.dtype), 2))
    return build("Mul", build("Where", condition, x, y), signs)


def _reaches(node: ir.Node, ends: Container[tuple[str, int]], through: Callable[[ir.Node], bool]) -> bool:
    """Whether a node's result soon becomes one of these operands."""
    values = list(node.outputs)
    for _ in range(_LONGEST_WAY):
        uses = [use for value in values for use in value.uses()]
        if any((use.node.op_type, use.idx) in ends for use in uses):
            return True
        values = [use.node.outputs[0] for use in uses if through(use.node)]
    return False


def _keeps_small_values(node: ir.Node) -> bool:
    is_shift = node.op_type in ("Add", "Max", "Min", "Sub") and any(number(value) is not None for value in node.inputs)
    return is_shift or node.op_type in ("Clip", *_MOVING)
