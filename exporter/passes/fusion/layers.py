"""Shorter forms, in standard ops, of what transformers spell out: GELU, RMS norm and rotary embedding."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, integers, joined_pair, last_axis_slice, made_by, number, same
from exporter.graph.patterns import Match, Pattern, op, variables
from exporter.graph.rewriting import rule
from onnx_ops.core.dtypes import HALVES

X, AXES, EPSILON, COS, SIN = variables(5)
_TANH_GELU = 0.5 * X * (1 + op.Tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))

_MEAN_SQUARE = op.ReduceMean(X**2, AXES, when=lambda mean: attribute(mean, "keepdims", 1))
RMS = op.Sqrt(_MEAN_SQUARE + EPSILON)
_TIMES_INVERSE_RMS = X * op.Reciprocal(RMS)

_LOWER, _UPPER = op.Slice(X, *variables(3)), op.Slice(X, *variables(3))
_SWAPPED = op.Concat(-_UPPER, _LOWER)
_ROTATION = X * COS + _SWAPPED * SIN


@rule("Mul")
def tanh_gelu(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    found = _TANH_GELU.match(node.outputs[0])
    if found is None or found[X].dtype not in (ir.DataType.FLOAT, *HALVES) or build.opset < 20:
        return None
    return build("Gelu", found[X], approximate="tanh")


def match_rms_norm(pattern: Pattern, value: ir.Value) -> Match | None:
    """Match a pattern that holds `RMS`, taken over the last axis in float32 with a constant `EPSILON`."""
    for found in pattern.matches(value):
        rank = len(dims_of(found[X]))
        is_plain = found[X].dtype == ir.DataType.FLOAT and number(found[EPSILON]) is not None
        if is_plain and rank and integers(found[AXES]) in ([-1], [rank - 1]):
            return found
    return None


@rule("Mul")
def divided_by_rms(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """x * rsqrt(...) as x / sqrt(...), the form that runtimes recognise."""
    found = match_rms_norm(_TIMES_INVERSE_RMS, node.outputs[0])
    return None if found is None else build("Div", found[X], found[RMS])


@dataclasses.dataclass(frozen=True)
class Rotation:
    """x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin"""

    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    half: int

    @classmethod
    def of(cls, result: ir.Value) -> Rotation | None:
        for found in _ROTATION.matches(result):
            x = found[X]
            dims = dims_of(x) if x.dtype is not None and x.dtype.is_floating_point() else ()
            half = dims[-1] // 2 if dims and isinstance(dims[-1], int) and dims[-1] % 2 == 0 else 0
            pieces = [last_axis_slice(found[piece]) for piece in (_LOWER, _UPPER)]
            is_halved = half > 0 and pieces == [(x, range(half)), (x, range(half, 2 * half))]
            if is_halved and joined_pair(found[_SWAPPED], -1, len(dims) - 1):
                return cls(x, found[COS], found[SIN], half)
        return None


def is_joined_to_itself(value: ir.Value | None) -> bool:
    """cat([x, x], -1), as the angles of a rotation are."""
    parts = joined_pair(value, -1, len(dims_of(value)) - 1)
    return parts is not None and parts[0] is parts[1]


def has_equal_halves(value: ir.Value | None) -> bool:
    """Whether the last axis holds the same elements twice."""
    while node := made_by(value, "Cast", "Cos", "Mul", "Sin", "Unsqueeze"):
        if node.op_type == "Mul" and number(node.inputs[1]) is None:
            return False
        if node.op_type == "Unsqueeze" and {-1, len(dims_of(value)) - 1} & set(integers(node.inputs[1]) or [-1]):
            return False
        value = node.inputs[0]
    return is_joined_to_itself(value)


@rule("Add")
def rotation_with_signed_sine(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """The sign moves to the sines, which all layers share."""
    rotation = Rotation.of(node.outputs[0])
    if rotation is None:
        return None
    lower, upper = build.editor.value(rotation.x.dtype), build.editor.value(rotation.x.dtype)
    build.add("Split", [rotation.x, build.vector([rotation.half] * 2)], [lower, upper], axis=-1)
    signed = build("Mul", rotation.sin, np.repeat([-1, 1], rotation.half))
    swapped = build("Concat", upper, lower, axis=-1)
    return build("Add", build("Mul", rotation.x, rotation.cos), build("Mul", swapped, signed))


@rule("Reshape")
def constant_reshape(build: Builder, node: ir.Node, source: ir.Value, sizes: ir.Value) -> ir.Value | None:
    """A Reshape whose dynamic axes stay where they are can say "as before", and needs no sizes computed."""
    after = () if made_by(sizes, "Concat") is None else dims_of(node.outputs[0])
    before = dims_of(source) if after else ()
    moved = (dim for axis, dim in enumerate(after) if axis >= len(before) or not same(dim, before[axis]))
    if not after or 0 in after or not all(isinstance(dim, int) for dim in moved):
        return None
    return build("Reshape", source, [dim if isinstance(dim, int) else 0 for dim in after])
