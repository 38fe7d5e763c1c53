"""Writing along one axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    INT64,
    PARTWISE,
    Complex,
    DType,
    Scalar,
    Size,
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
    positions,
    reshape,
    to_parts,
    unsqueeze,
)
from onnx_ops.core.dtypes import is_inexact, widened
from onnx_ops.ops.indexing.gathering import at_least_1d, gather, take_slices

# ATen's names for reductions, and ONNX's. A mean is a sum that is divided afterwards.
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def scatter_elements(whole: Value, axis: int, index: Value, source: Value, reduction: str = "none") -> Value:
    """ONNX's ScatterElements, made to treat NaN, booleans and half floats as eager does."""
    if whole.dtype == BOOL:
        reduction = {"max": "add", "min": "mul"}.get(reduction, reduction)
    dtype = whole.dtype if reduction == "none" else widened(whole.dtype)
    start, source = whole.to(dtype), source.to(dtype)

    def scattered(old: Value, new: Value, how: str) -> Value:
        return op.ScatterElements(old, index, new, axis=axis, reduction=how).shaped_like(whole)

    if reduction in ("none", "add") or not dtype.is_floating_point():
        return scattered(start, source, reduction).to(whole.dtype)
    # CUDA retries these reductions until the element that it read equals itself, so none may ever be NaN.
    if reduction == "mul":
        return _product(scattered, start, source).shaped_like(whole).to(whole.dtype)
    result = scattered(op.Where(op.IsNaN(start), 0, start), source, reduction)
    holds_nan = op.IsNaN(scattered(abs(start), abs(source), "add"))
    return op.Where(holds_nan, math.nan, result).shaped_like(whole).to(whole.dtype)


def _product(scattered: Callable[[Value, Value, str], Value], start: Value, source: Value) -> Value:
    """Of a zero, an infinity or a NaN only the sign is multiplied in. What they make of the product is added up."""

    def sign(x: Value) -> Value:
        return op.Where((x < 0) | (1 / x < 0), -1, 1).to(x.dtype)

    def parts(x: Value) -> tuple[Value, Value, Value]:
        is_zero, is_finite = op.Equal(x, 0), abs(x) < math.inf
        return op.Where(is_finite & ~is_zero, x, sign(x)), is_zero.to(x.dtype), op.Where(is_finite, 0, abs(x))

    product, zeros, unbounded = map(scattered, parts(start), parts(source), ("mul", "add", "add"))
    is_bounded, has_zero = op.Equal(unbounded, 0), zeros > 0
    magnitude = op.Where(is_bounded, 1, unbounded) * (~has_zero).to(product.dtype)
    return op.Where(is_bounded & ~has_zero, product, sign(product)) * magnitude


def last_writes(index: Value, source: Value, axis: int, sizes: Sequence[Size]) -> Value:
    """Give the writes to one place of a tensor of these sizes all the last one's value: CUDA makes them in any order.

    The index has the source's rank, or is a vector that numbers its slices.
    """
    along = axis if index.rank == source.rank else 0
    if _is_distinct(index, along):
        return source
    turns = expand(positions(index, along), index.sizes())
    last = op.ScatterElements(full(sizes, 0, INT64), index, turns, axis=along, reduction="max")
    winners = op.GatherElements(last, index, axis=along).shaped_like(index)
    return (gather if index.rank == source.rank else take_slices)(source, axis, winners).shaped_like(source)


def _is_distinct(index: Value, axis: int) -> bool:
    """Whether no place can come twice along the axis."""
    if index.dims[axis] in (0, 1):
        return True
    if (known := index.known) is not None:
        return bool((known >= 0).all() and np.diff(np.sort(known, axis), axis=axis).all())
    producer = index.producer()
    if producer is not None and producer.op_type == "Identity" and isinstance(source := producer.inputs[0], Value):
        return _is_distinct(source, axis)
    if producer is not None and producer.op_type == "TopK" and index is producer.outputs[-1]:
        return axis_of(index, producer.attributes.get_int("axis", -1) or 0) == axis
    start = producer.inputs[0] if producer is not None and producer.op_type == "Range" else None
    return isinstance(start, Value) and start.known == 0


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
        return [scatter_elements(old, axis, places, new) for old, new in zip(parts, to_parts([product]), strict=True)]

    return Complex(*loop(index.size(axis), [whole.real, whole.imag], step))


@lowers(aten.scatter, complex=AS_WELL)
def scatter(self: Tensor, dim: int, index: Value, src: Tensor | Scalar, *, reduce: str = "none") -> Any:
    if 0 in index.dims:  # an empty index may have any rank
        return self
    axis, places, reduction = axis_of(self, dim), at_least_1d(index), _REDUCTIONS.get(reduce, reduce)
    whole = partwise(at_least_1d, self)
    source = partwise(lambda part: _fitted(part, places), cast(src, self.dtype))
    if reduction == "none" and isinstance(src, (Value, Complex)) and src.rank:
        source = partwise(lambda part: last_writes(places, part, axis, whole.sizes()), source)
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
    whole, places = at_least_1d(self), at_least_1d(index)
    source = last_writes(places, at_least_1d(source), axis_of(self, dim), [whole.size(dim)])
    return reshape(scatter_slices(whole, dim, places, source), self.sizes())


@lowers(aten.index_fill, complex=AS_WELL)
def index_fill(self: Tensor, dim: int, index: Value, value: Tensor | Scalar) -> Tensor:
    sizes = self.sizes() or [1]
    sizes[dim] = index.numel()

    def filled(part: Value, fill: Value) -> Value:
        return reshape(scatter_slices(at_least_1d(part), dim, at_least_1d(index), expand(fill, sizes)), part.sizes())

    return partwise(filled, self, cast(value, self.dtype))


@lowers(aten.put, complex=PARTWISE)
def put(self: Value, index: Value, source: Value, accumulate: bool) -> Value:
    places, values = flatten(index), flatten(source)
    values = values if accumulate else last_writes(places, values, 0, [self.numel()])
    result = scatter_elements(flatten(self), 0, places, values, "add" if accumulate else "none")
    return reshape(result, self.sizes())
