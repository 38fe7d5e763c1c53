"""Exact replacements for ops that lack a kernel where no wider dtype helps."""

from __future__ import annotations

import functools

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import attribute
from exporter.graph.rewriting import RuleList

T = ir.DataType
_LOGICAL = {"Add": "Or", "Mul": "And", **{f"Bitwise{op}": op for op in ("And", "Not", "Or", "Xor")}}
DECOMPOSITIONS = RuleList()


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


@DECOMPOSITIONS.add("Ceil", "Floor", "Round")
def _whole_already(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return None if _is_float(x) else build("Identity", x)


@DECOMPOSITIONS.add("IsInf", "IsNaN")
def _never_for_integers(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return None if _is_float(x) else build("Less", x, x)


@DECOMPOSITIONS.add(*_LOGICAL)
def _logical(build: Builder, node: ir.Node, *inputs: ir.Value) -> ir.Value | None:
    return build(_LOGICAL[node.op_type], *inputs) if inputs[0].dtype == T.BOOL else None


@DECOMPOSITIONS.add("Relu")
def _relu(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return None if _is_float(x) else build("Where", build("Less", x, 0), 0, x)  # the CPU's int64 Max errs from 2**31


@DECOMPOSITIONS.add("NonZero")
def _non_zero(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return build("NonZero", build.cast(x, T.BOOL))


@DECOMPOSITIONS.add("CastLike")
def _cast_like(build: Builder, node: ir.Node, x: ir.Value, like: ir.Value) -> ir.Value | None:
    return None if like.dtype is None else build("Cast", x, to=like.dtype)


@DECOMPOSITIONS.add("Sum")
def _sum(build: Builder, node: ir.Node, *terms: ir.Value) -> ir.Value | None:
    if _is_float(terms[0]):
        return None
    return build("Identity", functools.reduce(functools.partial(build, "Add"), terms))


@DECOMPOSITIONS.add("Gemm")
def _gemm(build: Builder, node: ir.Node, a: ir.Value, b: ir.Value, c: ir.Value | None = None) -> ir.Value | None:
    if _is_float(a):
        return None
    a, b = (build("Transpose", x) if attribute(node, flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    product = build("Mul", build("MatMul", a, b), attribute(node, "alpha", 1))
    return product if c is None else build("Add", product, build("Mul", c, attribute(node, "beta", 1)))


@DECOMPOSITIONS.add("BitShift")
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


@DECOMPOSITIONS.add("ArgMax", "ArgMin")
def _ordered_as_signed(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """Flipping the top bit maps uint64 onto int64 in order."""
    if x.dtype != T.UINT64:
        return None
    return build(node.op_type, build.cast(build("BitwiseXor", x, 2**63), T.INT64), **node.attributes)
