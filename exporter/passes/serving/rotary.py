"""A rotary embedding as tables by position, which the attention op applies itself."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, joined_pair, last_axis_slice, made_by, number, same_dims
from exporter.passes.attention.heads import HEADS_FIRST, Heads
from exporter.passes.fusion.layers import Rotation, is_joined_to_itself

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
    if whole is not None and last_axis_slice(rotation.x) != (whole, range(2 * rotation.half)):
        return heads, None
    tables, before = _tables(rotation.cos, "Cos", positions), Heads.of(whole or rotation.x)
    if tables is None or before is None or tables != _tables(rotation.sin, "Sin", positions):
        return heads, None
    return (before, tables) if len(tables.frequencies) == rotation.half else (heads, None)


def _turned_part(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Of cat([turned, whole[..., width of turned:]], -1), `turned` and `whole`."""
    if (parts := joined_pair(value, -1, 3)) is None:
        return value, None
    turned, rest = parts
    whole, columns = last_axis_slice(rest)
    if dims_of(rest)[-1:] == (0,):
        return turned, None
    is_rest = dims_of(turned)[-1:] == (columns.start,) and same_dims(dims_of(whole), dims_of(value))
    return (turned, whole) if is_rest else (value, None)


def _tables(value: ir.Value | None, function: str, positions: ir.Value) -> Tables | None:
    batch, length = dims_of(positions)
    if not same_dims(dims_of(value)[:-1], (batch, 1, length)):
        return None
    amplitude, waves, is_doubled = 1.0, 0, False
    while node := made_by(value, "Cast", "Concat", "Mul", "Unsqueeze", function):
        if node.op_type == "Mul" and waves:
            break
        if node.op_type == "Mul":
            if (factor := number(node.inputs[1])) is None:
                return None
            amplitude *= factor
        elif node.op_type == "Concat":
            if is_doubled or not is_joined_to_itself(value):
                return None
            is_doubled = True
        elif node.op_type == function:
            waves += 1
        value = node.inputs[0]
    frequencies = _frequencies(value, positions) if is_doubled and waves == 1 else None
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
