"""Holding a lowering to the dtype and the shape that PyTorch gives the result."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from exporter.lowering.sizes import Sizes, dtype_of_number
from exporter.program.expressions import Expr
from exporter.program.symbols import Symbols
from exporter.program.tensors import Variable
from onnx_ops.core import Complex, Unsupported, Value, constant, op, reshape
from onnx_ops.core.dtypes import from_torch, to_torch
from onnx_ops.core.recorder import active


def conform(result: Any, expected: object, sizes: Sizes | None, symbols: Symbols) -> Any:
    """The results with their shapes declared. With `sizes`, dtypes are checked and new symbols are noted."""
    if isinstance(expected, (list, tuple)):
        if len(result) != len(expected):
            raise Unsupported(f"its lowering gives {len(result)} results where PyTorch gives {len(expected)}")
        return [conform(*pair, sizes, symbols) for pair in zip(result, expected, strict=True)]
    if isinstance(expected, Expr) and sizes and not sizes.is_known(expected):
        number = reshape(constant(result, dtype_of_number(expected)), [])
        sizes.learn_number(op.Identity(number).as_number(), expected)
    if not isinstance(expected, Variable):
        return result
    if sizes and result.dtype != from_torch(expected.dtype):
        raise Unsupported(f"its lowering gives {to_torch(result.dtype)} where PyTorch gives {expected.dtype}")
    shape = [symbols.label(size) for size in expected.shape]
    result = result.map(lambda part: _shaped(part, shape)) if isinstance(result, Complex) else _shaped(result, shape)
    if sizes:
        sizes.learn_shape(result, expected)
    return result


def _shaped(value: Value, shape: list[int | str]) -> Value:
    if value.is_number:
        value = op.Identity(value)  # a 0-d tensor promotes unlike a number
    if (known := value.shape) is not None:
        dims = [dim if isinstance(dim, int) else dim.value for dim in known.dims]
        if dims == shape:
            return value
        if len(dims) != len(shape) or any(map(_differ, dims, shape)):
            raise Unsupported(f"its lowering gives the shape {known} where PyTorch gives {shape}")
        if value.producer() is None and value.known is not None:
            return value
    if value.producer() not in active().nodes[-_RECENT:]:  # an older value may have readers where this is not its shape
        value = op.Identity(value)
    value.shape = ir.Shape(shape)
    return value


_RECENT = 8


def _differ(first: object, second: object) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first != second
