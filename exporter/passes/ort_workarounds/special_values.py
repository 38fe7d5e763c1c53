"""Paying for exactness on NaN and infinity only when a tensor holds one.

One sum of magnitudes tells, and an If picks the form. This is for the CPU alone: on a device, the If's condition
would be a copy to the host.
"""

from __future__ import annotations

import math
from collections.abc import Container

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.formulas import build_formula
from exporter.graph.matching import attribute, dims_of
from exporter.graph.patterns import op, variables
from exporter.graph.rewriting import rule
from exporter.passes.cuda_workarounds.sorting import topk_of_keys
from exporter.passes.ort_workarounds.pools import EXACT_POOL, IMAGES, PLAIN_POOL
from onnx_ops.core import Value, branch, emit

_FEWEST_ELEMENTS = 1 << 14  # on fewer, the If costs as much as it saves

_X, _AXES, _NAN, _COUNTDOWN, _LENGTH = variables(5)
_HOLDS_NAN = op.IsNaN(op.ReduceSum(op.Abs(_X), _AXES))
_FIRST_NAN = op.ReduceMax(op.Cast(op.IsNaN(_X)) * _COUNTDOWN, _AXES)
_EXTREMES, _PLACES = [op.ReduceMax(_X, _AXES), op.ReduceMin(_X, _AXES)], [op.ArgMax(_X), op.ArgMin(_X)]
_ERF = op.Erf(_X)
# Each exact form, the part of it that will do for ordinary numbers, and its operand.
_FORMS = [
    (EXACT_POOL, PLAIN_POOL, IMAGES),
    *((op.Where(_HOLDS_NAN, _NAN, plain), plain, _X) for plain in _EXTREMES),
    *(
        (op.Where(op.Greater(_FIRST_NAN, 0), op.Sub(_LENGTH, op.Cast(_FIRST_NAN)), plain), plain, _X)
        for plain in _PLACES
    ),
    (_ERF * op.Clip(_X, 1, 1), _ERF, _X),
]


@rule("Mul", "Where")
def branch_on_special_values(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    for exact, plain, operand in _FORMS:
        if (found := exact.match(node.outputs[0])) is not None and not _is_small(x := found[operand]):
            is_ordinary = _is_ordinary(build, x, allow_infinity=exact is not EXACT_POOL)
            inner = {value for pattern, value in found.items() if pattern not in (operand, _AXES, _COUNTDOWN, _LENGTH)}
            quick, slow = (_body(build, found[pattern], inner) for pattern in (plain, exact))
            result = build.editor.value(node.outputs[0].dtype, node.outputs[0].shape)
            branches = {"then_branch": quick, "else_branch": slow}
            build.add("If", [is_ordinary], [result], **{name: ir.AttrGraph(name, g) for name, g in branches.items()})
            return result
    return None


@rule("TopK")
def topk_without_nan(build: Builder, node: ir.Node, x: ir.Value, k: ir.Value) -> list[ir.Value] | None:
    """Older releases have no order for NaN, so a tensor that holds one is ranked by keys."""
    if x.dtype is None or not x.dtype.is_floating_point():
        return None
    settings = {"axis": attribute(node, "axis", -1), "largest": attribute(node, "largest", 1)}

    def formula(is_ordinary: Value, x: Value, k: Value) -> list[Value]:
        return [*branch(is_ordinary, lambda: emit("TopK", x, k, **settings), lambda: topk_of_keys(x, k, **settings))]

    return build_formula(build, formula, _is_ordinary(build, x, allow_infinity=True), x, k)


def _is_small(value: ir.Value) -> bool:
    sizes = [dim for dim in dims_of(value) if isinstance(dim, int)]
    return len(sizes) == len(dims_of(value)) and math.prod(sizes) < _FEWEST_ELEMENTS


def _is_ordinary(build: Builder, x: ir.Value, *, allow_infinity: bool) -> ir.Value:
    """ReduceL1 is quick over all axes, and over no fewer."""
    totals, key = build.editor.in_scope, ("sum of magnitudes", x)
    if key not in totals or not totals[key][0].uses():
        totals[key] = [build("ReduceL1", x, keepdims=0, dims=())]
    return build("LessOrEqual" if allow_infinity else "Less", *totals[key], math.inf, dims=())


def _body(build: Builder, result: ir.Value, inner: Container[ir.Value]) -> ir.Graph:
    """A graph that computes `result` again, with copies of the nodes that make the `inner` values."""
    nodes: list[ir.Node] = []
    copies: dict[ir.Value | None, ir.Value] = {}

    def copy(value: ir.Value | None) -> ir.Value | None:
        if value is not None and value in inner and value not in copies and (node := value.producer()) is not None:
            inputs, copies[value] = [*map(copy, node.inputs)], build.editor.value(value.dtype, value.shape)
            nodes.append(build.editor.node(node, node.op_type, inputs, [copies[value]], **node.attributes))
        return copies.get(value, value)

    copy(result)
    return ir.Graph([], [copies[result]], nodes=nodes, name=f"body_{copies[result].name}")
