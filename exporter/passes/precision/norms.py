"""Finding the norms that a model spells out. Intervals alone cannot see that x / |x| is small."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.matching import attribute, dims_of, either_way, integers, made_by, number, operands

_MOST_ELEMENTS = 2**31  # along dynamic axes


@dataclasses.dataclass(frozen=True)
class SpelledNorm:
    """x / sqrt(mean(x * x) + epsilon), or the same with a sum, or with the root kept from zero."""

    x: ir.Value
    nodes: Sequence[ir.Node]  # from the last back to the one that squares x
    radius: float  # the most that the result's length is, over the axes of the mean
    is_over_last_axis: bool

    @classmethod
    def ending_at(cls, last: ir.Node) -> SpelledNorm | None:
        result = last.outputs[0]
        if made_by(result, "Div"):
            x, divisor = operands(result, "Div", 2)
            return cls._of(x, divisor, [last])
        for x, factor in either_way(result, "Mul"):
            if (inverse := made_by(factor, "Reciprocal")) and (found := cls._of(x, inverse.inputs[0], [last, inverse])):
                return found
        return None

    @classmethod
    def _of(cls, x: ir.Value, divisor: ir.Value | None, nodes: list[ir.Node]) -> SpelledNorm | None:
        divisor = _before_floors(divisor, nodes)
        if (reduction := made_by(divisor, "ReduceL2")) is not None and reduction.inputs[0] is x:
            nodes.append(reduction)
        elif (root := made_by(divisor, "Sqrt")) is not None:
            nodes.append(root)
            reduction = made_by(_before_floors(root.inputs[0], nodes), "ReduceMean", "ReduceSum")
            if reduction is None or (square := _squaring(reduction.inputs[0], x)) is None:
                return None
            nodes += [reduction, square]
        else:
            return None
        dims, axes = dims_of(x), reduced_axes(reduction)
        if axes is None or not attribute(reduction, "keepdims", 1):
            return None
        count = most_elements([dims[axis] for axis in axes]) if reduction.op_type == "ReduceMean" else 1
        return cls(x, nodes, math.sqrt(count), axes == [len(dims) - 1])

    @property
    def epsilon(self) -> ir.Node | None:
        """The Add of a plain RMS norm that nothing else looks into. Scale its constant, and x may be scaled."""
        is_plain = [node.op_type for node in self.nodes[:4]] == ["Div", "Sqrt", "Add", "ReduceMean"]
        inner = (node.outputs[0] for node in self.nodes[1:])
        is_closed = all(len(value.uses()) == 1 and not value.is_graph_output() for value in inner)
        return self.nodes[2] if is_plain and is_closed and number(self.nodes[2].inputs[1]) is not None else None


def most_elements(dims: Sequence[object]) -> int:
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(sizes) if dims and len(sizes) == len(dims) else _MOST_ELEMENTS


def reduced_axes(reduction: ir.Node) -> list[int] | None:
    """None where they are not known."""
    rank, given = len(dims_of(reduction.inputs[0])), reduction.inputs[1] if len(reduction.inputs) > 1 else None
    axes = [] if given is None else integers(given)
    if axes is None or not rank or attribute(reduction, "noop_with_empty_axes"):
        return None
    return sorted(axis % rank for axis in axes) or list(range(rank))


def _before_floors(value: ir.Value | None, nodes: list[ir.Node]) -> ir.Value | None:
    """Back past the ops that can only raise it, which are added to `nodes`."""
    while (node := made_by(value, "Add", "Clip", "Expand", "Max")) is not None and len(node.inputs) > 1:
        first, second, *rest = node.inputs
        if node.op_type in ("Add", "Max") and number(first) is not None:
            first, second = second, first
        if any(rest) or (node.op_type != "Expand" and (number(second) is None or number(second) < 0)):
            break
        nodes.append(node)
        value = first
    return value


def _squaring(value: ir.Value | None, x: ir.Value) -> ir.Node | None:
    node = made_by(value, "Mul", "Pow")
    if node is None or node.inputs[0] is not x:
        return None
    return node if (node.inputs[1] is x if node.op_type == "Mul" else number(node.inputs[1]) == 2) else None
