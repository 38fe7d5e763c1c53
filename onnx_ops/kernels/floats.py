"""The floating-point types that are narrower than float32."""

import onnx_ir as ir

HALVES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})


def is_float8(dtype: ir.DataType) -> bool:
    return dtype.is_floating_point() and dtype.bitwidth == 8
