"""Exact replacements for ops that lack a kernel where no wider dtype helps.

Each takes a builder, the node and its inputs, and returns the node's first result, or None to decline.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute

T = ir.DataType
Rewrite = Callable[..., ir.Value | None]


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _whole_already(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return None if _is_float(x) else build("Identity", x)


def _never_for_integers(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return None if _is_float(x) else build("Less", x, x)


def _logical(op: str) -> Rewrite:
    return lambda build, node, *inputs: build(op, *inputs) if inputs[0].dtype == T.BOOL else None


def _relu(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return None if _is_float(x) else build("Where", build("Less", x, 0), 0, x)  # the CPU's int64 Max errs from 2**31


def _non_zero(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return build("NonZero", build.cast(x, T.BOOL))


def _cast_like(build: Builder, node: ir.Node, x: ir.Value, like: ir.Value) -> ir.Value | None:
    return None if like.dtype is None else build("Cast", x, to=like.dtype)


def _sum(build: Builder, node: ir.Node, *terms: ir.Value) -> ir.Value | None:
    if _is_float(terms[0]):
        return None
    return build("Identity", functools.reduce(functools.partial(build, "Add"), terms))


def _gemm(build: Builder, node: ir.Node, a: ir.Value, b: ir.Value, c: ir.Value | None = None) -> ir.Value | None:
    if _is_float(a):
        return None
    a, b = (build("Transpose", x) if attribute(node, flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    product = build("Mul", build("MatMul", a, b), attribute(node, "alpha", 1))
    return product if c is None else build("Add", product, build("Mul", c, attribute(node, "beta", 1)))


def _bit_shift(build: Builder, node: ir.Node, x: ir.Value, count: ir.Value) -> ir.Value | None:
    if x.dtype not in (T.INT8, T.INT16, T.INT32, T.INT64):
        return None
    direction = attribute(node, "direction")

    def shift(bits: ir.Value) -> ir.Value:
        unsigned = build("BitShift", build.cast(bits, T.UINT64), build.cast(count, T.UINT64), direction=direction)
        return build.cast(unsigned, x.dtype)

    if direction == "LEFT":
        return shift(x)
    sign = build("Neg", build.cast(build("Less", x, 0), x.dtype))  # all ones where negative
    return build("BitwiseXor", shift(build("BitwiseXor", x, sign)), sign)


def _ordered_as_signed(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """Flipping the top bit maps uint64 onto int64 in order."""
    if x.dtype != T.UINT64:
        return None
    return build(node.op_type, build.cast(build("BitwiseXor", x, 2**63), T.INT64), **node.attributes)


def lost_at_load(build: Builder, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value | None:
    """ONNX Runtime drops float64 arithmetic with a constant that would be neutral in float32, as in `x + 1e-100`."""
    op = node.op_type
    if x.dtype != T.DOUBLE:
        return None
    neutral = int(op in ("Mul", "Div"))
    for other, constant in [(x, y), (y, x)] if op in ("Add", "Mul") else [(x, y)]:
        array = elements(constant) if constant.const_value is not None and constant.const_value.size == 1 else None
        if array is not None and 0 < abs(array.item() - neutral) < (2**-23 if neutral else 2**-149):
            if not neutral:
                return build("Sum", other, array if op == "Add" else -array)
            halved = build(op, other, array / 2 if op == "Mul" else array * 2)
            return build("Mul", halved, 2)
    return None


DECOMPOSITIONS: dict[str, Rewrite] = {
    **dict.fromkeys(["Ceil", "Floor", "Round"], _whole_already),
    **dict.fromkeys(["IsInf", "IsNaN"], _never_for_integers),
    **dict.fromkeys(["ArgMax", "ArgMin"], _ordered_as_signed),
    **{f"Bitwise{op}": _logical(op) for op in ("And", "Not", "Or", "Xor")},
    "Add": _logical("Or"),
    "Mul": _logical("And"),
    "BitShift": _bit_shift,
    "CastLike": _cast_like,
    "Gemm": _gemm,
    "NonZero": _non_zero,
    "Relu": _relu,
    "Sum": _sum,
}
