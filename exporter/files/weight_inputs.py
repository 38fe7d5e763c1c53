"""A model whose weights are inputs, for a runtime that feeds or replaces them."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir


def with_weights_as_inputs(model: ir.Model, names: Collection[str], *, keep_values: bool) -> ir.Model:
    """A copy that shares the tensors. With `keep_values`, each new input has its weight as a default."""
    copy = model.clone()
    graph = copy.graph
    for name, value in list(graph.initializers.items()):
        if name in names:
            if not value.is_graph_input():
                graph.inputs.append(value)
            if not keep_values:
                del graph.initializers[name]
                value.const_value = None
    return copy
