"""The tensors of a program: their dtypes, where their elements lie, and which of them share memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from exporter.program.expressions import Expr, Size, product
from exporter.program.symbols import same, sample


class TensorType(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def dense(
        cls, shape: Iterable[Size], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
    ) -> TensorType:
        shape = tuple(shape)
        return cls(shape, dense_strides(shape, order), 0, dtype, device)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def numbers(self) -> tuple[Size, ...]:
        return (*self.shape, *self.strides, self.offset)

    @property
    def is_static(self) -> bool:
        return not any(isinstance(number, Expr) for number in self.numbers)

    def mapped(self, function: Callable[[Size], Any]) -> TensorType:
        """With each size and stride, and the offset, replaced."""
        shape, strides = tuple(map(function, self.shape)), tuple(map(function, self.strides))
        return self._replace(shape=shape, strides=strides, offset=function(self.offset))

    def memory_order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(self.rank), key=lambda axis: (-sample(self.strides[axis]), self.shape[axis] == 1))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether the elements fill a stretch of memory at every size, with the axes in this order or in any."""
        expected = dense_strides(self.shape, self.memory_order() if order is None else order)
        pairs = zip(self.shape, self.strides, expected, strict=True)
        return 0 in self.shape or all(same(stride, wanted) or same(size, 1) for size, stride, wanted in pairs)

    def is_contiguous(self) -> bool:
        return self.is_dense(range(self.rank))


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step if shape[axis] == 0 else step * shape[axis]
    return tuple(strides)


@dataclasses.dataclass(eq=False, slots=True)
class Storage:
    """Variables with one storage are views of the same memory."""

    is_layout_known: bool = True  # not so where paths with different layouts meet


@dataclasses.dataclass(eq=False, slots=True)
class Variable:
    type: TensorType
    storage: Storage = dataclasses.field(default_factory=Storage)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    def viewed(self, shape: Iterable[Size], strides: Iterable[Size], shift: Size = 0) -> Variable:
        offset = self.type.offset + shift
        return Variable(self.type._replace(shape=tuple(shape), strides=tuple(strides), offset=offset), self.storage)

    def new(self, shape: Iterable[Size], dtype: torch.dtype | None = None) -> Variable:
        """A contiguous tensor in new memory on the same device."""
        return Variable(TensorType.dense(shape, dtype or self.type.dtype, self.type.device))


@dataclasses.dataclass(eq=False, slots=True)
class ListVariable(Variable):
    """A list of tensors with a dynamic length. The type is that of each, with RAGGED for a size that varies."""


RAGGED = -1
