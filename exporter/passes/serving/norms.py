"""A half-precision RMS norm in the one form that ONNX Runtime runs as a single kernel."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.editing import Builder
from exporter.graph.matching import before_widening, either_way, made_by, operands
from exporter.graph.rewriting import rule
from onnx_ops.core.dtypes import HALVES


@rule("Cast")
def weight_after_narrowing(build: Builder, node: ir.Node, wide: ir.Value) -> ir.Value | None:
    """(x.float() * rsqrt(...) * weight).half() as (...).half() * weight.half(), which rounds twice more."""
    dtype = node.outputs[0].dtype
    for normed, weight in either_way(wide, "Mul") if dtype in HALVES else ():
        x, factor = operands(normed, "Mul", 2)
        array = elements(weight)
        is_norm = made_by(operands(factor, "Reciprocal", 1)[0], "Sqrt") and before_widening(x).dtype == dtype
        if is_norm and array is not None and array.ndim == 1 and np.abs(array).max() <= np.finfo(np.float16).max:
            return build("Mul", build.editor.constant(array, dtype), build.cast(normed, dtype))
    return None
