"""Tensors that hold one number throughout."""

import functools
from collections.abc import Callable, Sequence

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
def full(size: Sequence[Size], fill: Scalar, *, dtype: DType | None = None, **placement: object) -> Tensor:
    filler = cast(fill, dtype or common_dtype([fill]))
    if isinstance(filler, Value) and not size:
        return op.Identity(filler)  # a dynamic size must become a tensor, which promotes differently
    return filler.map(lambda part: expand(part, size)) if isinstance(filler, Complex) else expand(filler, size)


@lowers(aten.full_like, prims.full_like, complex=AS_WELL)
def full_like(self: Tensor, fill: Scalar, *, dtype: DType | None = None, **placement: object) -> Tensor:
    return full(self.sizes(), fill, dtype=dtype or self.dtype)


@lowers(aten.new_full, complex=AS_WELL)
def new_full(self: Tensor, size: Sequence[Size], fill: Scalar, *, dtype: DType | None, **placement: object) -> Tensor:
    return full(size, fill, dtype=dtype or self.dtype)


@lowers(aten.scalar_tensor, prims.scalar_tensor, complex=AS_WELL)
def scalar_tensor(number: Scalar, *, dtype: DType | None, **placement: object) -> Tensor:
    return full([], number, dtype=dtype or default_float())


def _filled(fill: int) -> Callable[..., Tensor]:
    return lambda size, *strides, dtype, **placement: full(size, fill, dtype=dtype or default_float())


def _new_filled(fill: int) -> Callable[..., Tensor]:
    return lambda self, size, *strides, dtype, **placement: new_full(self, size, fill, dtype=dtype)


lowers(aten.ones, complex=AS_WELL)(_filled(1))
lowers(aten.ones_like, complex=AS_WELL)(functools.partial(full_like, fill=1))
lowers(aten.new_ones, complex=AS_WELL)(_new_filled(1))

# Uninitialized memory may hold anything, so zeros will do.
lowers(aten.zeros, aten._efficientzerotensor, aten.empty, prims.empty, complex=AS_WELL)(_filled(0))
lowers(prims.empty_permuted, "prims.empty_strided", complex=AS_WELL)(_filled(0))
lowers(aten.empty_strided, aten.empty_permuted, complex=AS_WELL)(_filled(0))
lowers(aten.zeros_like, aten.empty_like, complex=AS_WELL)(functools.partial(full_like, fill=0))
lowers(aten.new_zeros, aten.new_empty, aten.new_empty_strided, complex=AS_WELL)(_new_filled(0))
