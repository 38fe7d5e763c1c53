"""Folding a BatchNormalization into the convolution before it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from exporter.graph.cleanup import all_nodes, remove
from exporter.graph.constants import elements, has_one_reader, new_constant


def fold_batch_norms(graph: ir.Graph) -> None:
    for node in all_nodes(graph):
        if node.op_type == "BatchNormalization" and not node.domain and not node.attributes.get_int("training_mode"):
            _fold(node)


def _fold(norm: ir.Node) -> None:
    convolved, *statistics = norm.inputs
    conv = None if convolved is None else convolved.producer()
    if convolved is None or conv is None or conv.op_type != "Conv" or conv.graph is not norm.graph:
        return
    _, weight, *bias = [value for value in conv.inputs if value is not None]
    arrays = [elements(value) for value in (weight, *statistics, *bias)]
    if any(array is None for array in arrays) or not has_one_reader(convolved) or not has_one_reader(weight):
        return
    kernel, *rest = [array for array in arrays if array is not None]
    scale, shift, mean, variance, *offset = (array.astype(np.float64) for array in rest)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + (norm.attributes.get_float("epsilon", 1e-5) or 0))
        wide: Any = np.float64 if kernel.dtype == np.float64 else np.float32
        new_kernel = kernel.astype(wide, copy=False) * factor.astype(wide).reshape(-1, *[1] * (kernel.ndim - 1))
        new_kernel = new_kernel.astype(kernel.dtype, copy=False)
        new_bias = ((sum(offset) - mean) * factor + shift).astype(kernel.dtype)
    if not all(np.isfinite(array).all() for array in (factor, new_bias, *([new_kernel] * (kernel.itemsize < 4)))):
        return
    conv.resize_inputs(3)
    conv.replace_input_with(1, new_constant(new_kernel, weight.name))
    conv.replace_input_with(2, new_constant(new_bias, f"{weight.name}.folded_bias"))
    result = norm.outputs[0]
    convolved.name = result.name
    result.replace_all_uses_with(convolved, replace_graph_outputs=True)
    remove(norm)
