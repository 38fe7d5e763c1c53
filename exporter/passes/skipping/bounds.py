"""Proving that values are finite, and how large they can be.

A hidden key has no weight only while the scores are small beside the mask's bias, and zero times a value is zero only
if that is finite. A place that is skipped cannot be checked at run time, so both are proved from the weights.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.matching import attribute, behind, dims_of, made_by, number, operands, present_inputs, same_dims
from exporter.graph.patterns import op
from exporter.passes.fusion.layers import EPSILON, RMS, X, match_rms_norm
from exporter.passes.skipping.axes import RESHAPES, weight_of

_LARGEST = 1e30  # far enough below float32's limit for rounding and for a few sums
_LONGEST_AXIS = 2**31
_WIDE = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_NORMALIZED = (X / RMS, X * op.Reciprocal(RMS))

# No element of the result is larger than the largest of these operands.
_SELECTING = {
    **dict.fromkeys([*RESHAPES, "Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile"], slice(1)),
    **dict.fromkeys(["Abs", "Cast", "Identity", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "Transpose"], slice(1)),
    **dict.fromkeys(["Gelu", "HardSwish", "Mish", "Relu"], slice(1)),
    **dict.fromkeys(["Clip", "Concat", "Max", "Min"], slice(None)),
    "Where": slice(1, None),
}
_AT_MOST_ONE = frozenset({"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"})


@dataclasses.dataclass(frozen=True)
class Bound:
    peak: float  # of an element's magnitude; infinite if one may be infinite or NaN
    norm: float = math.inf  # of the length of a vector along the last axis, where more is known than `peak` implies


UNBOUNDED = Bound(math.inf)


class Bounds:
    """`given` states the bound of some values, and answers None for those that are to be derived."""

    def __init__(self, given: Callable[[ir.Value], Bound | None] = lambda _: None) -> None:
        self._given = given
        self._known: dict[ir.Value, Bound] = {}

    def of(self, value: ir.Value) -> Bound:
        pending = [value]
        while pending:
            if (last := pending[-1]) in self._known:
                pending.pop()
            elif (bound := self._given(last) or _of_source(last)) is not None:
                self._known[last] = bound
            elif missing := [source for source in _sources(last) if source not in self._known]:
                pending += missing
            else:
                bounds = [self._known[source] for source in _sources(last)]
                bound = _derived(last, bounds) if all(math.isfinite(each.peak) for each in bounds) else UNBOUNDED
                self._known[last] = bound if bound.peak <= _LARGEST else UNBOUNDED
        return self._known[value]


def _of_source(value: ir.Value) -> Bound | None:
    """Where it does not follow from other values."""
    dtype, node = value.dtype, value.producer()
    if dtype == ir.DataType.BOOL:
        return Bound(1)
    if dtype is not None and dtype.is_integer():
        return Bound(2.0**dtype.bitwidth)
    if dtype not in _WIDE:
        return UNBOUNDED
    if (array := elements(value)) is not None:
        peak = float(np.maximum(array.max(initial=0), -array.min(initial=0)))
        return Bound(peak) if peak <= _LARGEST else UNBOUNDED
    return (
        UNBOUNDED if node is None or node.domain or (value is not node.outputs[0] and node.op_type != "Split") else None
    )


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    assert node is not None
    if (normalized := _before_rms_norm(value)) is not None:
        return [normalized]
    inputs = present_inputs(node)
    return (
        [inputs[0], *inputs[2:]] if _matrix_of(node) is not None else inputs[_SELECTING.get(node.op_type, slice(None))]
    )


def _derived(value: ir.Value, bounds: Sequence[Bound]) -> Bound:
    node, peaks = value.producer(), [bound.peak for bound in bounds]
    assert node is not None
    op_type, width = node.op_type, _width(value)
    if _before_rms_norm(value) is not None:
        return _normalized(peaks[0], width)
    if op_type in _SELECTING:
        return Bound(max(peaks))
    if op_type in _AT_MOST_ONE:
        return Bound(1)
    match op_type:
        case "Add" | "Sub" | "Sum":
            return Bound(sum(peaks))
        case "Mul":
            norms = (bounds[at].norm * peaks[1 - at] for at in (0, 1) if _width(node.inputs[at]) == width)
            return Bound(peaks[0] * peaks[1], min(filter(math.isfinite, norms), default=math.inf))
        case "Div" if divisor := _constant_divisor(node.inputs[1]):
            return Bound(peaks[0] / divisor)
        case "Pow" if number(node.inputs[1]) in (1, 2, 3, 4):
            return Bound(peaks[0] ** peaks[1])
        case "Elu" | "LeakyRelu":
            return Bound((peaks[0] + 1) * max(1, abs(attribute(node, "alpha", 1))))
        case "Softplus":
            return Bound(peaks[0] + 1)
        case "LayerNormalization" if attribute(node, "epsilon", 1e-5) > 0:
            if attribute(node, "axis", -1) in (-1, len(dims_of(value)) - 1):
                peak = _normalized(2 * peaks[0], width).peak * peaks[1]
                return Bound(peak + sum(peaks[2:]), peak + sum(peaks[2:]) * math.sqrt(width))
        case "MatMul" | "Gemm" if not attribute(node, "transA"):
            return _product(node, bounds)
    return UNBOUNDED


def _product(node: ir.Node, bounds: Sequence[Bound]) -> Bound:
    left, *others = bounds
    depth = _width(node.inputs[0])
    if (matrix := _matrix_of(node)) is None:
        peak = left.peak * others.pop(0).peak * (1 if softmax_before(node) else depth)
    else:
        longest_column = math.sqrt(np.einsum("ij,ij->j", matrix, matrix).max(initial=0))
        peak = min(left.norm, left.peak * math.sqrt(depth)) * longest_column
    addend = sum(bound.peak for bound in others)
    return Bound(abs(attribute(node, "alpha", 1)) * peak + abs(attribute(node, "beta", 1)) * addend)


def softmax_before(product: ir.Node) -> ir.Node | None:
    """The one whose weights a MatMul averages by, so that each row of its left operand sums to 1."""
    if (weights := product.inputs[0] if made_by(product.outputs[0], "MatMul") else None) is None:
        return None
    node = made_by(behind(weights, "Cast", *RESHAPES), "Softmax")
    dims = dims_of(node.outputs[0]) if node else ()
    is_last = node is not None and bool(dims) and attribute(node, "axis", -1) in (-1, len(dims) - 1)
    return node if is_last and same_dims(dims[-1:], dims_of(weights)[-1:]) else None


def _matrix_of(node: ir.Node) -> np.ndarray | None:
    """The weight of a product, with a column for each result."""
    weight = weight_of(node)
    matrix = elements(weight) if weight is node.inputs[-1] or weight in node.inputs[1:2] else None
    return matrix.T if matrix is not None and attribute(node, "transB") else matrix


def _normalized(peak: float, width: float) -> Bound:
    """The sum of squares must not overflow."""
    return Bound(math.sqrt(width), math.sqrt(width)) if peak * peak * width <= _LARGEST else UNBOUNDED


def is_normalized(value: ir.Value) -> bool:
    return made_by(value, "LayerNormalization") is not None or _before_rms_norm(value) is not None


def _before_rms_norm(value: ir.Value) -> ir.Value | None:
    for pattern in _NORMALIZED:
        if (found := match_rms_norm(pattern, value)) is not None and number(found[EPSILON]) > 0:
            return found[X]
    return None


def _constant_divisor(value: ir.Value | None) -> float:
    """Its least magnitude, or 0."""
    (radicand,) = operands(value, "Sqrt", 1)
    array = elements(radicand or value)
    least = 0.0 if array is None or not array.size else float(np.abs(array).min())
    return math.sqrt(least) if radicand else least


def _width(value: ir.Value | None) -> int:
    """At least the length of the last axis."""
    dims = dims_of(value)
    return dims[-1] if dims and isinstance(dims[-1], int) else _LONGEST_AXIS
