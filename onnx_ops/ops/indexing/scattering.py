"""Writing along one axis."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    INT64,
    PARTWISE,
    Complex,
    DType,
    Scalar,
    Tensor,
    Value,
    aten,
    axis_of,
    cast,
    expand,
    flatten,
    full,
    loop,
    lowers,
    narrow,
    op,
    partwise,
    reshape,
    unsqueeze,
)
from onnx_ops.core.dtypes import is_inexact, widened
from onnx_ops.ops.indexing.gathering import at_least_1d, gather

# ATen's names for reductions, and ONNX's. A mean is a sum that is divided afterwards.
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def scatter_elements(whole: Value, axis: int, index: Value, source: Value, reduction: str = "none") -> Value:
    """ONNX's ScatterElements, made to treat NaN, booleans and half floats as eager does."""
    if whole.dtype == BOOL:
        reduction = {"max": "add", "min": "mul"}.get(reduction, reduction)
    dtype = whole.dtype if reduction == "none" else widened(whole.dtype)
    start, source = whole.to(dtype), source.to(dtype)
    result = op.ScatterElements(start, index, source, axis=axis, reduction=reduction).shaped_like(whole)
    if reduction in ("max", "min") and dtype.is_floating_point():
        magnitudes = op.ScatterElements(abs(start), index, abs(source), axis=axis, reduction="add")
        result = op.Where(op.IsNaN(magnitudes), math.nan, result).shaped_like(whole)
    return result.to(whole.dtype)


def scatter_slices(whole: Value, axis: int, index: Value, source: Value, reduction: str = "none") -> Value:
    """Write the slices of `source` along an axis to the places that a 1-d index gives."""
    axis = axis_of(whole, axis)
    if axis == 0 and reduction == "none":  # with a reduction, ScatterND's threads lose updates to repeated places
        return op.ScatterND(whole, op.Unsqueeze(index.to(INT64), [1]), source).shaped_like(whole)
    return scatter_elements(whole, axis, _spread(index, axis, source), source, reduction)


def _spread(index: Value, dim: int, source: Tensor) -> Value:
    """An index of slices as an index of their elements."""
    if not source.rank:
        return reshape(index, [])
    return expand(unsqueeze(at_least_1d(index), range(1, source.rank - axis_of(source, dim))), source.sizes())


def neutral_element(reduction: str, dtype: DType) -> Scalar:
    """The number that changes nothing under one of ONNX's reductions."""
    if reduction in ("add", "mul") or dtype == BOOL:
        return reduction in ("mul", "min")
    if dtype.is_floating_point():
        return -math.inf if reduction == "max" else math.inf
    return int(dtype.min if reduction == "max" else dtype.max)


def _multiply_in(whole: Complex, axis: int, index: Value, source: Complex) -> Complex:
    """A complex product mixes the parts, so the index is walked one step along the axis at a time."""

    def step(turn: Value, *parts: Value) -> Sequence[Value]:
        def layer(value: Value) -> Value:
            return op.Gather(value, [turn], axis=axis)

        places = layer(index)
        product = Complex(*(gather(part, axis, places) for part in parts)) * source.map(layer)
        return [
            scatter_elements(old, axis, places, new)
            for old, new in zip(parts, (product.real, product.imag), strict=True)
        ]

    return Complex(*loop(index.size(axis), [whole.real, whole.imag], step))


@lowers(aten.scatter, complex=AS_WELL)
def scatter(self: Tensor, dim: int, index: Value, src: Tensor | Scalar, *, reduce: str = "none") -> Any:
    if 0 in index.dims:  # an empty index may have any rank
        return self
    axis, places, reduction = axis_of(self, dim), at_least_1d(index), _REDUCTIONS.get(reduce, reduce)
    whole = partwise(at_least_1d, self)
    source = partwise(lambda part: _fitted(part, places), cast(src, self.dtype))
    if isinstance(whole, Complex) and reduction == "mul":
        result = _multiply_in(whole, axis, places, source)
    else:
        result = partwise(lambda old, new: scatter_elements(old, axis, places, new, reduction), whole, source)
    return result if self.rank else partwise(lambda part: reshape(part, []), result)


def _fitted(source: Value, index: Value) -> Value:
    """The corner of the source that the index covers."""
    if not source.rank:
        return expand(source, index.sizes())
    for axis, size in enumerate(index.sizes()):
        source = narrow(source, axis, 0, size)
    return source


@lowers(aten.scatter_add, complex=AS_WELL)
def scatter_add(self: Tensor, dim: int, index: Value, src: Tensor) -> Tensor:
    return scatter(self, dim, index, src, reduce="add")


@lowers(aten.scatter_reduce.two, widen=True, complex=AS_WELL)
def scatter_reduce(self: Tensor, dim: int, index: Value, src: Tensor, reduce: str, *, include_self: bool) -> Any:
    start = self if include_self else scatter(self, dim, index, neutral_element(_REDUCTIONS[reduce], self.dtype))
    result = scatter(start, dim, index, src, reduce=reduce)
    if reduce != "mean":
        return result
    counts = op.Max(scatter(full(self.sizes(), include_self, INT64), dim, index, 1, reduce="add"), 1)
    if is_inexact(self.dtype):
        return partwise(lambda total: total / counts.to(total.dtype), result)
    return (result.to(INT64) // counts).to(self.dtype)


@lowers(aten.index_reduce, widen=True, complex=AS_WELL)
def index_reduce(self: Tensor, dim: int, index: Value, source: Tensor, reduce: str, *, include_self: bool) -> Any:
    return scatter_reduce(self, dim, _spread(index, dim, source), source, reduce, include_self=include_self)


@lowers(aten.index_add, widen=True, complex=AS_WELL)
def index_add(self: Tensor, dim: int, index: Value, source: Any, *, alpha: Scalar) -> Tensor:
    if alpha != 1:
        factor = cast(alpha, self.dtype)
        source = source & factor if self.dtype == BOOL else source * factor
    return scatter_add(self, dim, _spread(index, dim, source), source)


@lowers(aten.index_copy, complex=PARTWISE)
def index_copy(self: Value, dim: int, index: Value, source: Value) -> Value:
    result = scatter_slices(at_least_1d(self), dim, at_least_1d(index), at_least_1d(source))
    return result if self.rank else reshape(result, [])


@lowers(aten.index_fill, complex=AS_WELL)
def index_fill(self: Tensor, dim: int, index: Value, value: Tensor | Scalar) -> Tensor:
    sizes = self.sizes() or [1]
    sizes[dim] = index.numel()
    return partwise(lambda part, fill: index_copy(part, dim, index, expand(fill, sizes)), self, cast(value, self.dtype))


@lowers(aten.put, complex=PARTWISE)
def put(self: Value, index: Value, source: Value, accumulate: bool) -> Value:
    result = scatter_elements(flatten(self), 0, flatten(index), flatten(source), "add" if accumulate else "none")
    return reshape(result, self.sizes())
