"""Running an op for real on tiny tensors of the same dtypes and layouts, to see those of its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from exporter.capture.weights import type_of
from exporter.isolation.silence import warnings_ignored
from exporter.program.device_asserts import check_operands_on_gpu
from exporter.program.expressions import Size
from exporter.program.symbols import same, sample
from exporter.program.tensors import TensorType, Variable
from exporter.torch_internals import share_storage, untraced
from onnx_ops.core.arguments import map_leaves, unbind
from onnx_ops.torch_internals import OpOverload


def run_tiny(target: OpOverload, named: Mapping[str, object], shape: Sequence[Size]) -> Variable | tuple[Variable, ...]:
    """The op's results, all of this shape. NotImplemented if the run tells nothing."""
    given: list[tuple[torch.Tensor, Variable]] = []

    is_indexing = "index" in named or "indices" in named  # 0 is a valid index, and 1 a valid divisor

    def shrunk(leaf: object) -> object:
        if not isinstance(leaf, Variable):
            return sample(leaf)
        given.append((_tiny(leaf.type, is_indexing), leaf))
        return given[-1][0]

    def enlarged(result: object) -> Variable:
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or result.ndim != len(shape):
            return NotImplemented
        for tensor, variable in given:
            if result is tensor or share_storage(result, tensor):
                return variable if result is tensor else NotImplemented
        tiny = type_of(result)
        return Variable(TensorType.dense(shape, tiny.dtype, tiny.device, tiny.memory_order()))

    with untraced(), warnings_ignored():
        try:
            args, kwargs = unbind(target, map_leaves(shrunk, named))
            check_operands_on_gpu(target, args, kwargs)
            returned = target(*args, **kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):  # PyTorch's shape function will say
            return NotImplemented
        if not isinstance(returned, tuple):
            return enlarged(returned)
        results = tuple(map(enlarged, returned))
        return NotImplemented if NotImplemented in results else results


def _tiny(tensor: TensorType, is_index: bool) -> torch.Tensor:
    """Every axis but those of size 1 has size 2. Their order in memory, gaps and repeats are kept."""
    strides, step = [0] * tensor.rank, 1
    expected: Size = 1
    for axis in reversed(tensor.memory_order()):
        size, stride = tensor.shape[axis], tensor.strides[axis]
        if size == 1:
            strides[axis] = step
        elif stride != 0:
            strides[axis] = step if same(stride, expected) else 2 * step
            step, expected = 2 * strides[axis], stride * size
    fill = int(not is_index)
    memory = torch.full([step], fill, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided([1 if size == 1 else 2 for size in tensor.shape], strides)
