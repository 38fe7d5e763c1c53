"""Questions about where a fake tensor's elements lie in its storage. None of them adds a guard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from exporter.capture.symbols import expression_of
from exporter.torch_internals import example_size
from onnx_ops.core import Unsupported

_ANY_SIZE = 3  # stands for a size that depends on data


def same(first: Any, second: Any) -> bool:
    """Whether two sizes are equal whatever the inputs."""
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return (expression_of(first) - expression_of(second)).expand() == 0


def same_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.ndim == second.ndim and all(map(same, first.shape, second.shape))


def same_geometry(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (
        same_reading(first, second)
        and same_shape(first, second)
        and all(map(same, first.stride(), second.stride()))
        and same(first.storage_offset(), second.storage_offset())
    )


def same_reading(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the same bytes mean the same number in both."""
    return (first.dtype, first.is_conj(), first.is_neg()) == (second.dtype, second.is_conj(), second.is_neg())


def is_static(tensor: torch.Tensor) -> bool:
    return all(expression_of(n).is_number for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def at_example(sizes: Iterable[Any]) -> list[int]:
    def number(size: Any) -> int:
        if (known := example_size(size)) is not None:
            return int(known)
        expression = expression_of(size)
        return int(expression.xreplace(dict.fromkeys(expression.free_symbols, _ANY_SIZE)))

    return list(map(number, sizes))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    strides = at_example(tensor.stride())
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a stretch of memory, each in a place of its own."""
    sizes, strides, expected = at_example(tensor.shape), at_example(tensor.stride()), 1
    for axis in reversed(memory_order(tensor)):
        if sizes[axis] != 1 and strides[axis] != expected:
            return 0 in sizes
        expected *= sizes[axis]
    return True


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(
        same(stride, 0) and not same(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def overlaps_itself(tensor: torch.Tensor) -> bool:
    sizes, strides, reach = at_example(tensor.shape), at_example(tensor.stride()), 0
    for axis in reversed(memory_order(tensor)):
        if sizes[axis] > 1 and strides[axis] <= reach:
            places = addresses(sizes, strides, 0)
            return places.unique().numel() < places.numel()
        reach += (sizes[axis] - 1) * strides[axis]
    return False


def addresses(sizes: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    places = torch.tensor(offset, device="cpu")
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + torch.arange(size, device="cpu") * stride
    return places


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The first byte that a tensor covers at the example, and the one past its last."""
    sizes, strides = at_example(tensor.shape), at_example(tensor.stride())
    (first,) = at_example([tensor.storage_offset()])
    count = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return first * tensor.element_size(), (first + count) * tensor.element_size()


def check_dense_layout(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported(f"ONNX has only dense tensors, not {'nested ones' if tensor.is_nested else tensor.layout}")
