"""Element types, and their translation between PyTorch and ONNX."""

import functools

import onnx_ir as ir
import torch

from onnx_ops.errors import Unsupported
from onnx_ops.kernels.floats import HALVES as HALVES

DType = ir.DataType

BOOL, UINT8, INT8, INT16, INT32, INT64 = DType.BOOL, DType.UINT8, DType.INT8, DType.INT16, DType.INT32, DType.INT64
FLOAT16, BFLOAT16, FLOAT, DOUBLE = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT, DType.DOUBLE
COMPLEX64, COMPLEX128 = DType.COMPLEX64, DType.COMPLEX128

PART_OF = {COMPLEX64: FLOAT, COMPLEX128: DOUBLE}
COMPLEX_OF = {part: whole for whole, part in PART_OF.items()}

_FROM_TORCH = {
    torch.bool: BOOL,
    torch.uint8: UINT8,
    torch.uint16: DType.UINT16,
    torch.uint32: DType.UINT32,
    torch.uint64: DType.UINT64,
    torch.int8: INT8,
    torch.int16: INT16,
    torch.int32: INT32,
    torch.int64: INT64,
    torch.float8_e4m3fn: DType.FLOAT8E4M3FN,
    torch.float8_e4m3fnuz: DType.FLOAT8E4M3FNUZ,
    torch.float8_e5m2: DType.FLOAT8E5M2,
    torch.float8_e5m2fnuz: DType.FLOAT8E5M2FNUZ,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.complex64: COMPLEX64,
    torch.complex128: COMPLEX128,
}
_TO_TORCH = {onnx_type: torch_type for torch_type, onnx_type in _FROM_TORCH.items()}


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in _FROM_TORCH:
        raise Unsupported(f"ONNX has no type for {dtype}")
    return _FROM_TORCH[dtype]


def to_torch(dtype: DType) -> torch.dtype:
    return _TO_TORCH[dtype]


def default_float() -> DType:
    return from_torch(torch.get_default_dtype())


def is_inexact(dtype: DType) -> bool:
    """Whether this is a floating-point or a complex type."""
    return dtype.is_floating_point() or dtype in PART_OF


@functools.cache
def saturates(dtype: DType) -> bool:
    """Whether eager gives the largest number for one beyond a float8 type. That depends on PyTorch's version."""
    return bool(torch.tensor(1e9, device="cpu").to(to_torch(dtype)).float().isfinite())


def widened(dtype: DType) -> DType:
    """The type in which eager does the arithmetic for this one."""
    return FLOAT if dtype.is_floating_point() and dtype != DOUBLE else dtype
