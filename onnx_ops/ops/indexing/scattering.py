"""Writing along one axis."""

import math

from onnx_ops.core import BOOL, Value, axis_of, expand, op, unsqueeze
from onnx_ops.core.dtypes import widened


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
        return op.ScatterND(whole, op.Unsqueeze(index, [1]), source).shaped_like(whole)
    places = expand(unsqueeze(index, range(1, whole.rank - axis)), source.sizes())
    return scatter_elements(whole, axis, places, source, reduction)
