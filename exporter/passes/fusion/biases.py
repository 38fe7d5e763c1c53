"""Keeping a bias apart from the GELU after it."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of
from exporter.graph.rewriting import rule


@rule("Add")
def bias_as_sum(build: Builder, node: ir.Node, first: ir.Value, second: ir.Value) -> ir.Value | None:
    """ONNX Runtime would fuse the two into BiasGelu, which is slower on the CPU."""
    total = node.outputs[0]
    is_bias = total.dtype == ir.DataType.FLOAT and len(dims_of(second)) == 1
    return (
        build("Sum", first, second)
        if is_bias and [reader.op_type for reader in total.consumers()] == ["Gelu"]
        else None
    )
