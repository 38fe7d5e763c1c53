"""Folding a BatchNormalization into the convolution before it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements, has_one_reader, new_constant
from exporter.graph.derived import SCALED_FROM
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, made_by, present_inputs
from exporter.graph.rewriting import rule


@rule("BatchNormalization")
def fold_batch_norm(build: Builder, norm: ir.Node, convolved: ir.Value, *statistics: ir.Value) -> ir.Value | None:
    conv = made_by(convolved, "Conv")
    if conv is None or conv.graph is not norm.graph or attribute(norm, "training_mode"):
        return None
    _, weight, *bias = present_inputs(conv)
    arrays = [elements(value) for value in (weight, *statistics, *bias)]
    if any(array is None for array in arrays) or not has_one_reader(convolved) or not has_one_reader(weight):
        return None
    kernel, *rest = [array for array in arrays if array is not None]
    scale, shift, mean, variance, *offset = (array.astype(np.float64) for array in rest)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + (norm.attributes.get_float("epsilon", 1e-5) or 0))
        wide = np.dtype(np.float64 if kernel.dtype == np.float64 else np.float32)
        new_kernel = kernel.astype(wide, copy=False) * factor.astype(wide).reshape(-1, *[1] * (kernel.ndim - 1))
        new_kernel = new_kernel.astype(kernel.dtype, copy=False)
        new_bias = ((sum(offset) - mean) * factor + shift).astype(kernel.dtype)
    if not all(np.isfinite(array).all() for array in (factor, new_bias, *([new_kernel] * (kernel.itemsize < 4)))):
        return None
    conv.resize_inputs(3)
    folded = new_constant(new_kernel, weight.name)
    folded.meta[SCALED_FROM] = kernel, factor
    conv.replace_input_with(1, folded)
    conv.replace_input_with(2, new_constant(new_bias, f"{weight.name}.folded_bias"))
    return convolved
