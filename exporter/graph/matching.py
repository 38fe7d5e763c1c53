"""Reading a graph backwards from a value. Each function takes None, and answers None where the pattern is absent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from exporter.graph.constants import elements
from onnx_ops.core.dtypes import HALVES
from onnx_ops.core.inference import infer_shape

Dim = int | ir.SymbolicDim


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def operands(value: ir.Value | None, op_type: str, count: int) -> tuple[Any, ...]:
    """The first inputs of the node that makes a value; all None unless it has this op type."""
    node = made_by(value, op_type)
    return (*(() if node is None else node.inputs), *[None] * count)[:count]


def either_way(value: ir.Value | None, op_type: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative op, in both orders."""
    if (node := made_by(value, op_type)) is not None:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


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


def same(one: Dim, other: Dim) -> bool:
    return one == other and (isinstance(one, int) or one.value is not None)


def same_dims(first: tuple[Dim, ...], second: tuple[Dim, ...]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def before_widening(value: ir.Value) -> ir.Value:
    """The half-precision value that this one is the float32 copy of, or else itself."""
    (source,) = operands(value, "Cast", 1)
    return source if source is not None and source.dtype in HALVES and value.dtype == ir.DataType.FLOAT else value


def is_minus_infinity(value: ir.Value | None) -> bool:
    return bool(number(value) == -math.inf)
