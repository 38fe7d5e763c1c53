"""Weights side by side as one constant, which is put together only while it is read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir


class Joined(ir.LazyTensor):
    """Joined along the last axis. The parts stay views of the model's own memory."""

    def __init__(self, parts: Sequence[np.ndarray], dtype: ir.DataType) -> None:
        shape = ir.Shape([*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)])
        super().__init__(lambda: ir.Tensor(np.concatenate(parts, -1), dtype), dtype, shape)
        self.parts = parts
