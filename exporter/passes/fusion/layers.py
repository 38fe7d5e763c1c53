"""Shorter forms, in standard ops, of what transformers spell out: GELU, RMS norm and rotary embedding."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, integers, made_by, number, operands, same
from exporter.graph.patterns import Match, Pattern, op, variables
from exporter.graph.rewriting import rule
from onnx_ops.core.dtypes import HALVES

X, AXES, EPSILON, COS, SIN = variables(5)
_TANH_GELU = 0.5 * X * (1 + op.Tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))

_MEAN_SQUARE = op.ReduceMean(X**2, AXES)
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
        x, mean = found[X], found[_MEAN_SQUARE].producer()
        if mean is None or number(found[EPSILON]) is None or x.dtype != ir.DataType.FLOAT:
            continue
        if dims_of(x) and integers(found[AXES]) in ([-1], [len(dims_of(x)) - 1]) and attribute(mean, "keepdims", 1):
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
            x, concat = found[X], found[_SWAPPED].producer()
            dims = dims_of(x) if x.dtype is not None and x.dtype.is_floating_point() else ()
            if not dims or concat is None or attribute(concat, "axis") not in (-1, len(dims) - 1):
                continue
            if isinstance(width := dims[-1], int) and width > 0 and width % 2 == 0:
                halves = range(width // 2), range(width // 2, width)
                if (_columns(found[_LOWER], width), _columns(found[_UPPER], width)) == halves:
                    return cls(x, found[COS], found[SIN], width // 2)
        return None


def _columns(piece: ir.Value, width: int) -> range | None:
    """What a Slice with constant bounds takes of the last axis, if it cuts no other."""
    x, *bounds = operands(piece, "Slice", 4)
    start, stop, axis = (integers(bound) or [] for bound in bounds)
    if not len(start) == len(stop) == len(axis) == 1 or axis[0] not in (-1, len(dims_of(x)) - 1):
        return None
    return range(width)[start[0] : stop[0]]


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
    kept = [axis < len(before) and same(dim, before[axis]) for axis, dim in enumerate(after)]
    if (
        not after
        or 0 in after
        or not all(keeps or isinstance(dim, int) for keeps, dim in zip(kept, after, strict=True))
    ):
        return None
    return build("Reshape", source, [dim if isinstance(dim, int) else 0 for dim in after])
