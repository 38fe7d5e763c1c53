"""Ops on consecutive stretches of an axis, whose lengths a tensor gives."""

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


def segments_of(
    data: Value, lengths: Value | None, offsets: Value | None, axis: int
) -> tuple[Value, Value, list[Size]]:
    """Each element's segment, each segment's length, and the result's sizes with a spare segment for the rest."""
    if offsets is None:
        assert lengths is not None
        segment = count_passed(cumsum(lengths, -1), data.size(axis))
    else:  # what lies before the first offset gets -1, which is the spare segment too
        lengths = narrow(offsets, -1, 1) - narrow(offsets, -1, 0, -1)
        segment = count_passed(offsets, data.size(axis)) - 1
    inner, sizes = range(axis + 1, data.rank), data.sizes()
    sizes[axis] = lengths.size(-1) + 1
    return expand(unsqueeze(segment, inner), data.sizes()), unsqueeze(lengths, inner), sizes


@lowers(aten.segment_reduce, widen=True)
def segment_reduce(
    data: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: int,
    initial: Scalar | None,
    **unused: object,
) -> Value:
    axis, reduction = axis_of(data, axis), {"sum": "add", "mean": "add", "prod": "mul"}.get(reduce, reduce)
    places, lengths, sizes = segments_of(data, lengths, offsets, axis)
    start = full(sizes, neutral_element(reduction, data.dtype) if initial is None else initial, data.dtype)
    result = narrow(scatter_elements(start, axis, places, data, reduction), axis, 0, -1)
    if reduce != "mean":
        return result
    counts = lengths.to(data.dtype)
    return result / (counts if initial is None else op.Max(counts, 1))
