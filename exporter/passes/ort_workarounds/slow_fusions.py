"""Keeping ONNX Runtime from a fusion that is slower than what it replaces."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of, same_dims
from exporter.graph.rewriting import rule


@rule("Add")
def residual_as_sum(build: Builder, node: ir.Node, first: ir.Value, second: ir.Value) -> ir.Value | None:
    """The CPU's SkipLayerNormalization takes several times as long as a sum and a LayerNormalization."""
    total = node.outputs[0]
    is_residual = len(dims_of(first)) == 3 and same_dims(dims_of(first), dims_of(second))
    is_normalized = any(reader.op_type == "LayerNormalization" for reader in total.consumers())
    return build("Sum", first, second) if is_residual and is_normalized and total.dtype == ir.DataType.FLOAT else None
