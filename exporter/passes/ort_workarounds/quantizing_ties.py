"""QuantizeLinear on its own, wherever rounding before it would change nothing that can be relied on.

The op library rounds a value to its grid first, since QuantizeLinear breaks ties otherwise than eager. A runtime runs
a layer on integers only if nothing stands between it and its QuantizeLinear.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import behind, made_by, number, operands
from exporter.graph.origin import Origin
from exporter.graph.patterns import op, variables
from exporter.graph.rewriting import rule

_X, _INVERSE, _STEP = variables(3)
_ON_THE_GRID = op.Round(_X * _INVERSE) * _STEP
_MOVING = ("Flatten", "MaxPool", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@rule("QuantizeLinear")
def quantize_directly(build: Builder, node: ir.Node, rounded: ir.Value, scale: ir.Value, *_: ir.Value | None) -> None:
    if (step := number(scale)) is None:
        return
    for found in _ON_THE_GRID.matches(rounded):
        x, inverse = found[_X], number(found[_INVERSE])
        if found[_STEP] is scale and inverse is not None and math.isclose(inverse * step, 1, rel_tol=1e-6):
            is_simulated = "fake_quant" in Origin.of(node).op
            if _has_no_ties(x, step) or _is_sum_of_products(x) or (not is_simulated and _is_integer_layer(x)):
                build.editor.rewire(node, 0, x)
            return


def _has_no_ties(x: ir.Value, step: float) -> bool:
    """Dividing by a power of two is multiplying by its reciprocal; and a value may be on this grid already."""
    return math.frexp(step)[0] == 0.5 or number(operands(behind(x, *_MOVING), "DequantizeLinear", 2)[1]) == step


def _is_sum_of_products(x: ir.Value) -> bool:
    """Its last bits depend on the order of the sum, so no file has eager's ties."""
    x = behind(x, "BatchNormalization", "Clip", *_MOVING)
    terms = [x] if (addition := made_by(x, "Add")) is None else addition.inputs
    return any(made_by(term, *_PRODUCTS) is not None for term in terms)


def _is_integer_layer(x: ir.Value) -> bool:
    """One op between DequantizeLinear and QuantizeLinear, which is how a quantized model writes an integer kernel."""
    layer = behind(x, "Clip", "Relu").producer()
    return layer is not None and any(made_by(operand, "DequantizeLinear") is not None for operand in layer.inputs)
