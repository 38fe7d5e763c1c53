"""Tensors that hold one number throughout."""

from collections.abc import Sequence
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    Complex,
    DType,
    Scalar,
    Size,
    Tensor,
    Value,
    aten,
    cast,
    expand,
    lowers,
    op,
    prims,
)
from onnx_ops.core.dtypes import default_float
from onnx_ops.core.promotion import common_dtype


@lowers(aten.full, prims.full, complex=AS_WELL)
def full(size: Sequence[Size], fill: Scalar, *, dtype: DType | None = None, **placement: Any) -> Tensor:
    filler = cast(fill, dtype or common_dtype([fill]))
    if isinstance(filler, Value) and not size:
        return op.Identity(filler)  # a dynamic size must become a tensor, which promotes differently
    return filler.map(lambda part: expand(part, size)) if isinstance(filler, Complex) else expand(filler, size)


@lowers(aten.full_like, prims.full_like, complex=AS_WELL)
def full_like(self: Tensor, fill: Scalar, *, dtype: DType | None = None, **placement: Any) -> Tensor:
    return full(self.sizes(), fill, dtype=dtype or self.dtype)


@lowers(aten.new_full, complex=AS_WELL)
def new_full(self: Tensor, size: Sequence[Size], fill: Scalar, *, dtype: DType | None, **placement: Any) -> Tensor:
    return full(size, fill, dtype=dtype or self.dtype)


@lowers(aten.scalar_tensor, prims.scalar_tensor, complex=AS_WELL)
def scalar_tensor(number: Scalar, *, dtype: DType | None, **placement: Any) -> Tensor:
    return full([], number, dtype=dtype or default_float())


# Uninitialized memory may hold anything, so zeros will do.
@lowers(aten.zeros, aten.empty, aten.empty_strided, aten.empty_permuted, aten._efficientzerotensor, complex=AS_WELL)
@lowers(prims.empty, prims.empty_permuted, "prims.empty_strided", complex=AS_WELL)
def zeros(size: Sequence[Size], *strides: Any, dtype: DType | None, **placement: Any) -> Tensor:
    return full(size, 0, dtype=dtype or default_float())


@lowers(aten.zeros_like, aten.empty_like, complex=AS_WELL)
def zeros_like(self: Tensor, **options: Any) -> Tensor:
    return full_like(self, 0, **options)


@lowers(aten.new_zeros, aten.new_empty, aten.new_empty_strided, complex=AS_WELL)
def new_zeros(self: Tensor, size: Sequence[Size], *strides: Any, **options: Any) -> Tensor:
    return new_full(self, size, 0, **options)


@lowers(aten.ones, complex=AS_WELL)
def ones(size: Sequence[Size], *, dtype: DType | None, **placement: Any) -> Tensor:
    return full(size, 1, dtype=dtype or default_float())


@lowers(aten.ones_like, complex=AS_WELL)
def ones_like(self: Tensor, **options: Any) -> Tensor:
    return full_like(self, 1, **options)


@lowers(aten.new_ones, complex=AS_WELL)
def new_ones(self: Tensor, size: Sequence[Size], **options: Any) -> Tensor:
    return new_full(self, size, 1, **options)
