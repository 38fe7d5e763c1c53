"""Constants that are made from the model's weights, and still know which."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

SCALED_FROM = "onnx_ops.scaled_from"  # in a constant's `meta`: the original, and the factor of each of its rows


class Joined(ir.LazyTensor):
    """Weights side by side along the last axis, put together only while they are read."""

    def __init__(self, parts: Sequence[np.ndarray], dtype: ir.DataType) -> None:
        shape = ir.Shape([*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)])
        super().__init__(lambda: ir.Tensor(np.concatenate(parts, -1), dtype), dtype, shape)
        self.parts = parts
