"""Telling whether the memory behind a model's constants has been written to."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from exporter.files.encoding import contiguous_blocks
from exporter.graph.derived import Joined


class Checksums:
    """Of the bytes themselves, since PyTorch's version counters miss a write through `.data` or NumPy."""

    def __init__(self, model: ir.Model) -> None:
        self._sums = [(name, tensor, _checksum(tensor)) for name, tensor in _constants(model)]

    def changed(self) -> list[str]:
        return [name for name, tensor, checksum in self._sums if _checksum(tensor) != checksum]


def _constants(model: ir.Model) -> Iterator[tuple[str, ir.TensorProtocol]]:
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                yield name, value.const_value
        for node in graph:
            if node.op_type == "Constant" and (tensor := node.attributes.get_tensor("value")) is not None:
                yield str(node.outputs[0].name), tensor


def _checksum(tensor: ir.TensorProtocol) -> int:
    checksum = 0
    for array in tensor.parts if isinstance(tensor, Joined) else [tensor.numpy()]:
        if array.size and not array.dtype.hasobject:
            for block in contiguous_blocks(_in_memory_order(array)):
                checksum = zlib.crc32(block.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _in_memory_order(array: np.ndarray) -> np.ndarray:
    """So that a transposed or expanded weight is read where it lies."""
    array = np.atleast_1d(array)
    stored = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    return stored.transpose(np.argsort(stored.strides)[::-1])
