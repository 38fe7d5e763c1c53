"""PyTorch's type promotion."""

import enum
import functools
from collections.abc import Iterable

import torch

from onnx_ops.core import dtypes
from onnx_ops.core.complex import Tensor
from onnx_ops.core.dtypes import BOOL, COMPLEX64, COMPLEX_OF, INT64, PART_OF, DType
from onnx_ops.core.values import Value, is_number

_BOOLEAN, _INTEGER, _FLOATING, _COMPLEX = range(4)


class Promotion(enum.Enum):
    COMMON = enum.auto()  # the operands meet in one dtype
    INT_TO_FLOAT = enum.auto()  # likewise, but integers and booleans meet in the default float

    def dtype_for(self, operands: Iterable[Tensor | complex]) -> DType:
        dtype = common_dtype(operands)
        return dtypes.default_float() if self is Promotion.INT_TO_FLOAT and not dtypes.is_inexact(dtype) else dtype


def common_dtype(operands: Iterable[Tensor | complex]) -> DType:
    """Tensors with axes outrank 0-d ones, which outrank numbers, unless the lesser is of a higher kind."""
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, (int, float, complex)) or is_number(operand):
            tiers[0].append(_dtype_of_number(operand))
        else:
            tiers[2 if operand.rank else 1].append(operand.dtype)
    return functools.reduce(_outranked_by, (functools.reduce(_promote, tier) for tier in tiers if tier))


def _outranked_by(lesser: DType, greater: DType) -> DType:
    if _kind(lesser) <= _kind(greater):
        return greater
    if _kind(lesser) == _COMPLEX and _kind(greater) == _FLOATING:
        return COMPLEX_OF.get(greater, COMPLEX64)
    return lesser


def _promote(a: DType, b: DType) -> DType:
    return a if a == b else dtypes.from_torch(torch.promote_types(dtypes.to_torch(a), dtypes.to_torch(b)))


def _kind(dtype: DType) -> int:
    if dtypes.is_inexact(dtype):
        return _COMPLEX if dtype in PART_OF else _FLOATING
    return _BOOLEAN if dtype == BOOL else _INTEGER


def _dtype_of_number(number: Tensor | complex) -> DType:
    if isinstance(number, Value):
        return dtypes.default_float() if number.dtype.is_floating_point() else number.dtype
    if isinstance(number, complex):
        return COMPLEX_OF.get(dtypes.default_float(), COMPLEX64)
    if isinstance(number, float):
        return dtypes.default_float()
    return BOOL if isinstance(number, bool) else INT64
