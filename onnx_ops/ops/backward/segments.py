"""The gradient of a reduction over segments."""

import math

from onnx_ops.core import Scalar, Value, aten, axis_of, full, lowers, op
from onnx_ops.ops.indexing.scattering import neutral_element, scatter_elements
from onnx_ops.ops.indexing.segments import segments_of


@lowers(aten._segment_reduce_backward, widen=True)
def segment_reduce_backward(
    grad: Value,
    output: Value,
    data: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: int,
    initial: Scalar | None,
) -> Value:
    axis = axis_of(data, axis)
    places, _, sizes = segments_of(data, lengths, offsets, axis)

    def spread(by_segment: Value) -> Value:
        return op.GatherElements(op.Pad(by_segment, [0, 1], None, [axis]), places, axis=axis).shaped_like(data)

    def over_segment(values: Value, reduction: str = "add") -> Value:
        start = full(sizes, neutral_element(reduction, data.dtype), data.dtype)
        totals = scatter_elements(start, axis, places, values.to(data.dtype), reduction)
        return op.GatherElements(totals, places, axis=axis).shaped_like(data)

    slopes, is_nan = spread(grad), op.IsNaN(data)
    if reduce == "sum":
        return slopes
    if reduce == "mean":
        return slopes / over_segment(full(data.sizes(), 1, data.dtype))
    if reduce != "prod":
        is_chosen = is_nan | op.Equal(data, spread(output))
        slopes = op.Where(is_chosen, slopes, 0)
        return op.Where(slopes > 0, slopes / over_segment(is_chosen), slopes)  # eager shares only positive ones
    is_zero = op.Equal(data, 0)
    others = over_segment(op.Where(is_zero | is_nan, 1, data), "mul") * (1 if initial is None else initial)
    for is_special, special in (is_zero, 0), (is_nan, math.nan):
        others = op.Where(over_segment(is_special) > is_special.to(data.dtype), special, others)
    return slopes * op.Where(is_zero | is_nan, others, spread(output) / data)
