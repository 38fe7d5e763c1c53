"""Other forms of the ops that CUDA has no kernel for, in ops that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from exporter.graph.editing import Builder, Operand
from exporter.graph.formulas import formula_rule
from exporter.graph.matching import attribute
from exporter.graph.rewriting import Rule, rule
from onnx_ops.core import DOUBLE, INT64, Value, op
from onnx_ops.ops.elementwise import trigonometry

_WORD = 2**32


def _in_float64(op_type: str, formula: Callable[[Value], Value]) -> Rule:
    """The op library composes these functions from Sin, Cos, Exp and Log for float64, which the CPU lacks too."""
    return formula_rule(op_type)(lambda node, x: formula(x.to(DOUBLE)).to(x.dtype))


def _atan(x: Value) -> Value:
    """From a guess within 0.08, each step by the tangent of the error cubes it."""
    slope = op.Max(op.Min(x, 1e300), -1e300)
    angle = slope / (1 + abs(slope)) * (math.pi / 2)
    for _ in range(3):
        sine, cosine = op.Sin(angle), op.Cos(angle)
        angle -= (sine - slope * cosine) / (cosine + slope * sine)
    return angle


def _words(build: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The high and the low 32 bits of int64, each as a float64, which holds them exactly."""
    low = build("BitwiseAnd", x, _WORD - 1)
    return build.cast(build("Div", build("Sub", x, low), _WORD), DOUBLE), build.cast(low, DOUBLE)


@rule("ArgMax", "ArgMin")
def _arg_extreme(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    if x.dtype != INT64:
        return None
    reduction, worst = ("ReduceMax", -1) if node.op_type == "ArgMax" else ("ReduceMin", _WORD)
    high, low = _words(build, x)
    leads = build("Equal", high, build(reduction, high, [attribute(node, "axis", 0)]))
    return build(node.op_type, build("Where", leads, low, worst), **node.attributes)


@rule("Pad")
def _pad(
    build: Builder, node: ir.Node, x: ir.Value, pads: ir.Value, fill: Operand = None, axes: Operand = None
) -> ir.Value | None:
    if x.dtype != INT64:
        return None
    pairs = zip(_words(build, x), (None, None) if fill is None else _words(build, fill), strict=True)
    high, low = (build.cast(build("Pad", word, pads, filler, axes, **node.attributes), INT64) for word, filler in pairs)
    return build("Add", build("Mul", high, _WORD), low)


CUDA_DECOMPOSITIONS = [
    *(
        _in_float64(name, getattr(trigonometry, name.lower()))
        for name in ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh", "Tan")
    ),
    _in_float64("Atan", _atan),
    _arg_extreme,
    _pad,
]
