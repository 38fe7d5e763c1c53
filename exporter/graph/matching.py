"""Reading a graph backwards from a value. Each function takes None, and answers None where the pattern is absent."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from exporter.graph.constants import elements
from onnx_ops.kernels.floats import HALVES
from onnx_ops.kernels.inference import infer_shape

Dim = int | ir.SymbolicDim


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def operands(value: ir.Value | None, op_type: str, count: int) -> tuple[Any, ...]:
    """The first inputs of the node that makes a value; all None unless it has this op type."""
    node = made_by(value, op_type)
    return (*(() if node is None else node.inputs), *[None] * count)[:count]


def present_inputs(node: ir.Node) -> list[ir.Value]:
    """Without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def either_way(value: ir.Value | None, op_type: str) -> list[list[ir.Value]]:
    """The operands of a commutative op, in both orders."""
    node = made_by(value, op_type)
    return [] if node is None else [present_inputs(node), present_inputs(node)[::-1]]


def behind(value: ir.Value, *op_types: str) -> ir.Value:
    """The first operand of a run of these ops, which may be empty."""
    while (node := made_by(value, *op_types)) is not None and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def joined_pair(value: ir.Value | None, *axes: int) -> list[ir.Value] | None:
    """The two parts of a Concat along one of these axes."""
    node = made_by(value, "Concat")
    return present_inputs(node) if node and len(node.inputs) == 2 and attribute(node, "axis") in axes else None


def number(value: ir.Value | None) -> Any:
    """The element of a constant without axes."""
    is_scalar = value is not None and value.const_value is not None and not len(value.const_value.shape)
    array = elements(value) if is_scalar else None
    return None if array is None else array.item()


def integers(value: ir.Value | None) -> list[int] | None:
    array = elements(value)
    return None if array is None else array.reshape(-1).tolist()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def dims_of(value: ir.Value | None) -> tuple[Dim, ...]:
    """Empty also where the rank is unknown."""
    shape = None if value is None else infer_shape(value)
    return () if shape is None else shape.dims


def same(first: Dim, second: Dim) -> bool:
    return first == second and (isinstance(first, int) or first.value is not None)


def same_dims(first: tuple[Dim, ...], second: tuple[Dim, ...]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def before_widening(value: ir.Value) -> ir.Value:
    """The half-precision value that this one is the float32 copy of, or else itself."""
    (source,) = operands(value, "Cast", 1)
    return source if source is not None and source.dtype in HALVES and value.dtype == ir.DataType.FLOAT else value


def last_axis_slice(value: ir.Value | None) -> tuple[ir.Value | None, range]:
    """The tensor that a value is some columns of, and those columns. It may be all of itself."""
    source, *bounds, step = operands(value, "Slice", 5)
    start, stop, axes = (integers(bound) for bound in bounds)
    dims = dims_of(source)
    if start and stop and step is None and axes in ([-1], [len(dims) - 1]) and dims and isinstance(dims[-1], int):
        return source, range(dims[-1])[start[0] : stop[0]]
    width = dims_of(value)[-1] if dims_of(value) else 0
    return value, range(width if isinstance(width, int) else 0)
