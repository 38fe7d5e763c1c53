"""Shorter forms, in standard ops, of what transformers spell out: GELU, RMS norm and rotary embedding."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import (
    attribute,
    beside,
    dims_of,
    either_way,
    integers,
    made_by,
    number,
    operands,
    same,
)
from onnx_ops.core.dtypes import HALVES


def tanh_gelu(build: Builder, node: ir.Node) -> ir.Value | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))"""
    for half, gate in either_way(node.outputs[0], "Mul"):
        x = beside(half, "Mul", 0.5)
        if x is None or x.dtype not in (ir.DataType.FLOAT, *HALVES) or build.opset < 20:
            continue
        (inner,) = operands(beside(gate, "Add", 1), "Tanh", 1)
        for linear, cubic in either_way(beside(inner, "Mul", math.sqrt(2 / math.pi)), "Add"):
            base, exponent = operands(beside(cubic, "Mul", 0.044715), "Pow", 2)
            if linear is x and base is x and number(exponent) == 3:
                return build("Gelu", x, approximate="tanh")
    return None


def rms_operands(root: ir.Value | None) -> tuple[ir.Value, float] | None:
    """x and epsilon of sqrt(mean(x**2, -1) + epsilon), in float32."""
    for mean, epsilon in either_way(operands(root, "Sqrt", 1)[0], "Add"):
        squares, axes = operands(mean, "ReduceMean", 2)
        x, exponent = operands(squares, "Pow", 2)
        if number(exponent) != 2 or number(epsilon) is None or x.dtype != ir.DataType.FLOAT:
            continue
        if dims_of(x) and integers(axes) in ([-1], [len(dims_of(x)) - 1]) and attribute(mean.producer(), "keepdims", 1):
            return x, number(epsilon)
    return None


def divided_by_rms(build: Builder, node: ir.Node) -> ir.Value | None:
    """x * rsqrt(...) as x / sqrt(...), the form that runtimes recognise."""
    for x, factor in either_way(node.outputs[0], "Mul"):
        (root,) = operands(factor, "Reciprocal", 1)
        if (found := rms_operands(root)) is not None and found[0] is x:
            return build("Div", x, root)
    return None


@dataclasses.dataclass(frozen=True)
class Rotation:
    """x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin"""

    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    half: int

    @classmethod
    def of(cls, result: ir.Value) -> Rotation | None:
        for straight, turned in either_way(result, "Add"):
            for swapped, sin in either_way(turned, "Mul"):
                x = _swapped_halves(swapped)
                for same_x, cos in either_way(straight, "Mul") if x is not None else ():
                    if same_x is x:
                        return cls(same_x, cos, sin, dims_of(x)[-1] // 2)  # type: ignore[arg-type]
        return None


def _swapped_halves(value: ir.Value) -> ir.Value | None:
    concat = made_by(value, "Concat")
    if concat is None or len(concat.inputs) != 2:
        return None
    x, *upper = operands(operands(concat.inputs[0], "Neg", 1)[0], "Slice", 5)
    same_x, *lower = operands(concat.inputs[1], "Slice", 5)
    if x is None or x is not same_x or not x.dtype.is_floating_point() or not dims_of(x):
        return None
    width, last = dims_of(x)[-1], (-1, len(dims_of(x)) - 1)
    if not isinstance(width, int) or width % 2 or not width or attribute(concat, "axis") not in last:
        return None
    for (*bounds, step), wanted in ((lower, range(width // 2)), (upper, range(width // 2, width))):
        start, stop, axis = (integers(bound) or [] for bound in bounds)
        if step is not None or not len(start) == len(stop) == len(axis) == 1 or axis[0] not in last:
            return None
        if range(width)[start[0] : stop[0]] != wanted:
            return None
    return x


def rotation_with_signed_sine(build: Builder, node: ir.Node) -> ir.Value | None:
    """The sign moves to the sines, which all layers share."""
    rotation = Rotation.of(node.outputs[0])
    if rotation is None:
        return None
    lower, upper = (build.editor.value(rotation.x.dtype) for _ in range(2))
    build.add("Split", [rotation.x, build.vector([rotation.half] * 2)], [lower, upper], axis=-1)
    signed = build("Mul", rotation.sin, np.repeat([-1, 1], rotation.half))
    swapped = build("Concat", upper, lower, axis=-1)
    return build("Add", build("Mul", rotation.x, rotation.cos), build("Mul", swapped, signed))


def constant_reshape(build: Builder, node: ir.Node) -> ir.Value | None:
    """A Reshape whose dynamic axes stay where they are can say "as before", and needs no sizes computed."""
    source, sizes = node.inputs
    after = () if made_by(sizes, "Concat") is None else dims_of(node.outputs[0])
    before = dims_of(source) if after else ()
    kept = [axis < len(before) and same(dim, before[axis]) for axis, dim in enumerate(after)]
    if (
        not after
        or 0 in after
        or not all(keeps or isinstance(dim, int) for keeps, dim in zip(kept, after, strict=True))
    ):
        return None
    return build("Reshape", source, [dim if isinstance(dim, int) else 0 for dim in after])
