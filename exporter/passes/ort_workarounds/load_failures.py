"""Keeping ONNX Runtime from a fusion that makes a valid file fail to load."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import made_by, number, operands
from exporter.graph.rewriting import rule


@rule("Div")
def hide_mixed_norm(build: Builder, division: ir.Node, dividend: ir.Value, root: ir.Value) -> None:
    """It fuses a norm that is spelled out, and the casts around it, into a node of dtypes that it has no kernel for.

    It looks for `Pow(x, 2)`, so a norm whose two ends differ in dtype gets `x * x`.
    """
    total = made_by(operands(root, "Sqrt", 1)[0], "Add")
    for mean in () if total is None else total.inputs:
        squares = made_by(operands(mean, "ReduceMean", 1)[0], "Pow")
        if squares is not None and number(squares.inputs[1]) == 2 and len(_dtypes_at_the_ends(division)) > 1:
            x = squares.inputs[0]
            build.editor.take_over(squares.outputs[0], Builder(build.editor, squares)("Mul", x, x))


def _dtypes_at_the_ends(division: ir.Node) -> set[ir.DataType | None]:
    source, result = _before_cast(division.inputs[0]), division.outputs[0]
    if (centring := made_by(source, "Sub")) is not None and made_by(centring.inputs[1], "ReduceMean") is not None:
        source = _before_cast(centring.inputs[0])
    ends = [use.node.outputs[0] if use.node.op_type == "Cast" else result for use in result.uses()]
    return {value.dtype for value in (source, *ends) if value is not None}


def _before_cast(value: ir.Value | None) -> ir.Value | None:
    cast = made_by(value, "Cast")
    return value if cast is None else cast.inputs[0]
