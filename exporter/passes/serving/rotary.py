"""A rotary embedding as tables by position, which the attention op applies itself."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, integers, made_by, number, operands, same_dims
from exporter.passes.fusion.attention import HEADS_FIRST, Heads
from exporter.passes.fusion.layers import Rotation

_WIDTH_UNIT = 16  # GroupQueryAttention's, for the heads and for the part of them that turns


@dataclasses.dataclass(frozen=True)
class Tables:
    """amplitude * cos(position * frequencies), and the same of sin."""

    frequencies: tuple[float, ...]
    amplitude: float

    def built(self, build: Builder, length: int, dtype: ir.DataType | None) -> list[ir.Value]:
        """ONNX Runtime computes them as it loads the file, which so need not store them."""
        positions = build("Range", build.editor.constant(0, ir.DataType.FLOAT), length, 1)
        angles = build("Mul", build("Unsqueeze", positions, [1]), np.array(self.frequencies))
        return [build.cast(build("Mul", build(op, angles), self.amplitude), dtype) for op in ("Cos", "Sin")]


def before_rotation(heads: Heads, positions: ir.Value | None) -> tuple[Heads, Tables | None]:
    """The heads before their rotary embedding, with its tables; or the same heads, if the op cannot apply it."""
    turned, whole = _turned_part(heads.base)
    rotation = Rotation.of(turned) if heads.order == HEADS_FIRST else None
    if rotation is None or positions is None or heads.dims[3] % _WIDTH_UNIT or 2 * rotation.half % _WIDTH_UNIT:
        return heads, None
    source = rotation.x
    if whole is not None:
        source, columns = last_axis_slice(rotation.x)  # type: ignore[assignment]
        if source is not whole or columns != range(2 * rotation.half):
            return heads, None
    tables, before = _tables(rotation.cos, "Cos", positions), Heads.of(source)
    if tables is None or before is None or tables != _tables(rotation.sin, "Sin", positions):
        return heads, None
    return (before, tables) if len(tables.frequencies) == rotation.half else (heads, None)


def last_axis_slice(value: ir.Value | None) -> tuple[ir.Value | None, range]:
    """The tensor that a value is some columns of, and those columns. It may be all of itself."""
    source, *bounds, step = operands(value, "Slice", 5)
    start, stop, axes = (integers(bound) for bound in bounds)
    dims = dims_of(source)
    if start and stop and step is None and axes in ([-1], [len(dims) - 1]) and dims and isinstance(dims[-1], int):
        return source, range(dims[-1])[start[0] : stop[0]]
    width = dims_of(value)[-1] if dims_of(value) else 0
    return value, range(width if isinstance(width, int) else 0)


def _turned_part(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Of cat([turned, whole[..., width of turned:]], -1), `turned` and `whole`."""
    concat = made_by(value, "Concat")
    if concat is None or len(concat.inputs) != 2 or attribute(concat, "axis") not in (-1, 3):
        return value, None
    turned, rest = operands(value, "Concat", 2)
    whole, columns = last_axis_slice(rest)
    if dims_of(rest)[-1:] == (0,):
        return turned, None
    is_rest = dims_of(turned)[-1:] == (columns.start,) and same_dims(dims_of(whole), dims_of(value))
    return (turned, whole) if is_rest else (value, None)


def _tables(value: ir.Value | None, function: str, positions: ir.Value) -> Tables | None:
    batch, length = dims_of(positions)
    if not same_dims(dims_of(value)[:-1], (batch, 1, length)):
        return None
    amplitude, waves, is_doubled = 1.0, list[ir.Node](), False
    while node := made_by(value, "Cast", "Concat", "Mul", "Unsqueeze", function):
        if node.op_type == "Mul" and waves:
            break
        if node.op_type == "Mul":
            if (factor := number(node.inputs[1])) is None:
                return None
            amplitude *= factor
        elif node.op_type == "Concat":
            is_last = attribute(node, "axis") in (-1, len(dims_of(value)) - 1)
            if is_doubled or not is_last or len(node.inputs) != 2 or node.inputs[0] is not node.inputs[1]:
                return None
            is_doubled = True
        elif node.op_type == function:
            waves.append(node)
        value = node.inputs[0]
    frequencies = _frequencies(value, positions) if is_doubled and len(waves) == 1 else None
    return None if frequencies is None else Tables(frequencies, amplitude)


def _frequencies(angles: ir.Value | None, positions: ir.Value) -> tuple[float, ...] | None:
    """Of angles [batch, length, half] that are the outer product of the positions and a constant vector."""
    product = made_by(_without_layout(angles), "Mul", "MatMul")
    if product is None or angles is None or angles.dtype != ir.DataType.FLOAT:
        return None
    factors = [_without_layout(factor) for factor in product.inputs]
    vectors = [elements(factor) for factor in factors if factor is not positions]
    if len(vectors) != 1 or vectors[0] is None:
        return None
    is_outer = same_dims(dims_of(angles), (*dims_of(positions), vectors[0].size))
    return tuple(vectors[0].astype(np.float32).ravel().tolist()) if is_outer else None


def _without_layout(value: ir.Value | None) -> ir.Value | None:
    while node := made_by(value, "Cast", "Expand", "Transpose", "Unsqueeze"):
        if node.op_type == "Cast" and attribute(node, "to") != ir.DataType.FLOAT:
            break
        value = node.inputs[0]
    return value
