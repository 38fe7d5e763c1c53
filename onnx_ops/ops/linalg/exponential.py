"""The matrix exponential."""

import math
from typing import Any

from onnx_ops.core import AS_WELL, DOUBLE, INT64, Size, Tensor, Unsupported, aten, constant, lowers, op
from onnx_ops.core.dtypes import HALVES
from onnx_ops.ops.linalg.matrices import greatest, identity, in_float64, iterate, taxicab, total, where

_TAYLOR_TERMS = 18  # 1 / 19! is below float64's rounding


@lowers(aten.linalg_matrix_exp, complex=AS_WELL)
def matrix_exp(matrix: Tensor) -> Any:
    if matrix.dtype in HALVES and matrix.dims[-1] not in (0, 1):
        raise Unsupported("in float16 and bfloat16 eager itself gives NaN; compute it in float32")
    return _exponential(matrix)


@in_float64
def _exponential(matrix: Tensor) -> Any:
    """Halve the matrix until its norm is 1 at most, sum the series, and square the result as often."""
    norm = greatest(total(taxicab(matrix), -2), -1)
    halvings = op.Ceil(op.Log(where((norm > 1) & (norm < math.inf), norm, 1)) / math.log(2))
    small, unit = matrix * op.Pow(constant(0.5, DOUBLE), halvings), identity(matrix)

    def add_term(k: Size, series: Tensor) -> list[Any]:
        return [unit + (small @ series) / constant(_TAYLOR_TERMS - k, DOUBLE)]

    def square(k: Size, power: Tensor) -> list[Any]:
        return [where(halvings > k, power @ power, power)]

    most = op.Max(op.ReduceMax(halvings, keepdims=0), 0).to(INT64)
    return iterate(most, iterate(_TAYLOR_TERMS, [unit], add_term), square)[0]
