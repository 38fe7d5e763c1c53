"""Ops on consecutive stretches of an axis, whose lengths a tensor gives."""

from typing import Any

from onnx_ops.core import (
    INT64,
    PARTWISE,
    Scalar,
    Size,
    Value,
    aten,
    axis_of,
    expand,
    flatten,
    full,
    lowers,
    narrow,
    op,
    reshape,
    unsqueeze,
)
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.indexing.scattering import neutral_element, scatter, scatter_elements
from onnx_ops.ops.reductions.scans import cumsum


def count_passed(marks: Value, length: Size) -> Value:
    """For each place below `length`, how many of the marks along the last axis stand at it or before it."""
    marks = op.Min(marks.to(INT64), length)
    hits = scatter(full([*marks.sizes()[:-1], length + 1], 0, INT64), -1, marks, 1, reduce="add")
    return cumsum(narrow(hits, -1, 0, -1).shaped([*marks.dims[:-1], length]), -1)


@lowers(aten.repeat_interleave.Tensor)
def repeat_indices(repeats: Value, *, output_size: Size | None = None) -> Value:
    total = op.ReduceSum(repeats.to(INT64), keepdims=0).as_number() if output_size is None else output_size
    return count_passed(cumsum(repeats, 0), total).to(repeats.dtype)


@lowers(aten.repeat_interleave.self_Tensor, aten.repeat_interleave.self_int, complex=PARTWISE)
def repeat_interleave(self: Value, repeats: Size, dim: int | None, *, output_size: Size | None = None) -> Value:
    source = flatten(self) if dim is None else self
    axis, sizes = axis_of(source, dim or 0), source.sizes()
    if isinstance(repeats, Value) and not repeats.is_number:
        return take_slices(source, axis, repeat_indices(expand(repeats, [sizes[axis]]), output_size=output_size))
    before, after = sizes[:axis], sizes[axis + 1 :]
    copies = expand(unsqueeze(source, [axis + 1]), [*before, sizes[axis], repeats, *after])
    return reshape(copies, [*before, sizes[axis] * repeats, *after])


@lowers(aten.segment_reduce, widen=True)
def segment_reduce(
    data: Value, reduce: str, *, lengths: Any, offsets: Any, axis: int, initial: Scalar | None, **unused: Any
) -> Value:
    axis, inner = axis_of(data, axis), range(axis_of(data, axis) + 1, data.rank)
    if offsets is None:
        segment = count_passed(cumsum(lengths, -1), data.size(axis))
    else:  # what lies before the first offset gets -1, which is the spare segment too
        lengths = narrow(offsets, -1, 1) - narrow(offsets, -1, 0, -1)
        segment = count_passed(offsets, data.size(axis)) - 1
    reduction = {"sum": "add", "mean": "add", "prod": "mul"}.get(reduce, reduce)
    sizes = data.sizes()
    sizes[axis] = lengths.size(-1) + 1  # a spare segment takes what lies in none
    start = full(sizes, neutral_element(reduction, data.dtype) if initial is None else initial, data.dtype)
    places = expand(unsqueeze(segment, inner), data.sizes())
    result = narrow(scatter_elements(start, axis, places, data, reduction), axis, 0, -1)
    if reduce != "mean":
        return result
    counts = unsqueeze(lengths, inner).to(data.dtype)
    return result / (counts if initial is None else op.Max(counts, 1))
