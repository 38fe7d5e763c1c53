"""Questions about where a tensor's elements lie in its storage. None of them adds a condition."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from exporter.program.expressions import Size
from exporter.program.symbols import same, sample
from exporter.program.tensors import TensorType


def same_shape(first: TensorType, second: TensorType) -> bool:
    return first.rank == second.rank and all(map(same, first.shape, second.shape))


def same_geometry(first: TensorType, second: TensorType) -> bool:
    return same_reading(first, second) and first.rank == second.rank and all(map(same, first.numbers, second.numbers))


def same_reading(first: TensorType, second: TensorType) -> bool:
    """Whether the same bytes mean the same number in both."""
    return (first.dtype, first.is_conj, first.is_neg) == (second.dtype, second.is_conj, second.is_neg)


def at_sample(sizes: Iterable[Size]) -> list[int]:
    return list(map(sample, sizes))


def is_expanded(tensor: TensorType) -> bool:
    return any(same(stride, 0) and not same(size, 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True))


def overlaps_itself(tensor: TensorType) -> bool:
    sizes, strides, reach = at_sample(tensor.shape), at_sample(tensor.strides), 0
    for axis in reversed(tensor.memory_order()):
        if sizes[axis] > 1 and strides[axis] <= reach:
            places = addresses(tensor)
            return places.unique().numel() < places.numel()
        reach += (sizes[axis] - 1) * strides[axis]
    return False


def addresses(tensor: TensorType) -> torch.Tensor:
    places = torch.tensor(sample(tensor.offset), device="cpu")
    for size, stride in zip(at_sample(tensor.shape), at_sample(tensor.strides), strict=True):
        places = places[..., None] + torch.arange(size, device="cpu") * stride
    return places


def extent(tensor: TensorType) -> tuple[int, int]:
    """The first byte that a tensor covers at the sample sizes, and the one past its last."""
    sizes, strides, first = at_sample(tensor.shape), at_sample(tensor.strides), sample(tensor.offset)
    count = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return first * tensor.dtype.itemsize, (first + count) * tensor.dtype.itemsize
