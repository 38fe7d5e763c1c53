"""Evenly spaced numbers, and patterns of indices."""

import cmath
import math

from onnx_ops.core import (
    AS_WELL,
    DOUBLE,
    INT64,
    Complex,
    DType,
    Scalar,
    Size,
    Tensor,
    Value,
    arange,
    aten,
    cast,
    constant,
    largest,
    lowers,
    op,
    prims,
    unsqueeze,
)
from onnx_ops.core.dtypes import COMPLEX128, PART_OF, default_float
from onnx_ops.core.promotion import common_dtype
from onnx_ops.ops.elementwise.complex_functions import exp
from onnx_ops.ops.elementwise.selection import select

Point = Tensor | complex


def _progression(start: Scalar, step: Scalar, count: Size, dtype: DType) -> Value:
    """Range adds the step up, which drifts; eager multiplies it, in float64 or int64."""
    exact = INT64 if dtype.is_integer() else DOUBLE
    return (arange(count).to(exact) * constant(step, exact) + constant(start, exact)).to(dtype)


def _steps_between(start: Scalar, end: Scalar, step: Scalar) -> Scalar:
    bounds = [bound.to(DOUBLE).as_number() if isinstance(bound, Value) else bound for bound in (start, end, step)]
    return (bounds[1] - bounds[0]) / bounds[2]


@lowers(aten.arange.start, aten.arange.start_step)
def arange_from(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: DType | None, **placement: object) -> Value:
    natural = common_dtype([start, end, step, 0])
    if natural.is_integer():
        return op.Range(*(constant(bound, INT64) for bound in (start, end, step))).to(dtype or INT64)
    steps = _steps_between(start, end, step)
    count = op.Ceil(steps).to(INT64) if isinstance(steps, Value) else math.ceil(steps)
    return _progression(start, step, count, dtype or natural)


@lowers(aten.arange.default)
def arange_to(end: Scalar, *, dtype: DType | None, **placement: object) -> Value:
    return arange_from(0, end, dtype=dtype)


@lowers(prims.iota)
def iota(length: Size, *, start: Size, step: Size, dtype: DType | None, **placement: object) -> Value:
    return arange_from(start, start + length * step, step, dtype=dtype)


@lowers(aten.range.default, aten.range.step)
def closed_range(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: DType | None, **placement: object) -> Value:
    return _progression(start, step, constant(_steps_between(start, end, step) + 1, INT64), dtype or default_float())


def _spaced(start: Point, end: Point, steps: Size, dtype: DType | None) -> tuple[Tensor, DType]:
    """The points in double precision, each measured from the nearer end; and the dtype of the result."""
    complex_ends = any(isinstance(bound, (Complex, complex)) for bound in (start, end))
    dtype = dtype or common_dtype([1j if complex_ends else 1.0])
    first, last = (cast(cast(bound, dtype), COMPLEX128 if dtype in PART_OF else DOUBLE) for bound in (start, end))
    step = (last - first) / constant(largest(steps - 1, 1), DOUBLE)
    index = arange(steps)
    from_first, from_last = first + step * index.to(DOUBLE), last - step * (steps - 1 - index).to(DOUBLE)
    return select(index < largest(steps // 2, 1), from_first, from_last), dtype


@lowers(aten.linspace, complex=AS_WELL)
def linspace(start: Point, end: Point, steps: Size, *, dtype: DType | None, **placement: object) -> Tensor:
    return cast(*_spaced(start, end, steps, dtype))


@lowers(aten.logspace, complex=AS_WELL)
def logspace(start: Point, end: Point, steps: Size, base: float, *, dtype: DType | None, **placement: object) -> Tensor:
    exponents, dtype = _spaced(start, end, steps, dtype)
    if isinstance(exponents, Complex):
        return cast(exp(exponents * cmath.log(base)), dtype)
    return op.Pow(constant(base, DOUBLE), exponents).to(dtype)


def _diagonal_numbers(rows: Size, columns: Size) -> Value:
    """Which diagonal each element of a matrix lies on, counted upwards from the main one."""
    return arange(columns) - unsqueeze(arange(rows), [1])


@lowers(aten.eye, complex=AS_WELL)
def eye(n: Size, m: Size | None = None, *, dtype: DType | None, **placement: object) -> Tensor:
    return cast(op.Equal(unsqueeze(arange(n), [1]), arange(n if m is None else m)), dtype or default_float())


@lowers(aten.tril_indices)
def tril_indices(row: Size, col: Size, offset: Size, *, dtype: DType | None, **placement: object) -> Value:
    return op.NonZero(_diagonal_numbers(row, col) <= offset).to(dtype or INT64)


@lowers(aten.triu_indices)
def triu_indices(row: Size, col: Size, offset: Size, *, dtype: DType | None, **placement: object) -> Value:
    return op.NonZero(_diagonal_numbers(row, col) >= offset).to(dtype or INT64)
