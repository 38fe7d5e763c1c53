"""Constants within a graph."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir


def elements(value: ir.Value | None) -> np.ndarray | None:
    """The elements of a constant. The default of an input is not one."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None and not value.is_graph_input()


def new_constant(array: np.ndarray, name: str | None = None, dtype: ir.DataType | None = None) -> ir.Value:
    tensor = ir.Tensor(np.asarray(array), dtype)
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape), const_value=tensor)


def has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()
