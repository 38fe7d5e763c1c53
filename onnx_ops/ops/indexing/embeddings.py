"""Tables of vectors, looked up one at a time or in bags."""

from collections.abc import Sequence
from typing import Any

from onnx_ops.core import (
    INT64,
    PARTWISE,
    Size,
    Value,
    arange,
    aten,
    flatten,
    full,
    full_like,
    lowers,
    narrow,
    op,
    unsqueeze,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.indexing.scattering import index_reduce, scatter_slices
from onnx_ops.ops.indexing.segments import count_passed
from onnx_ops.ops.reductions.extremes import amax
from onnx_ops.ops.reductions.norms import vector_norm

_BAG_MODES = ("sum", "mean", "amax")


@lowers(aten.embedding, complex=PARTWISE)
def embedding(weight: Value, indices: Value, *training_options: object) -> Value:
    return take_slices(weight, 0, indices)


@lowers(aten.embedding_renorm, widen=True)
def embedding_renorm(self: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    places = flatten(indices)
    rows = take_slices(self, 0, places)
    norms = vector_norm(rows, norm_type, 1, keepdim=True)
    return scatter_slices(self, 0, places, op.Where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def bags(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: Size = -1,
) -> Sequence[Value]:
    """The bags, then what the backward pass reads: each index's bag, the bags' sizes, and the rows of their maxima."""
    indices, reduction = indices.to(INT64), _BAG_MODES[mode]
    rows = take_slices(weight, 0, indices).to(widened(weight.dtype))
    if per_sample_weights is not None:
        rows = rows * unsqueeze(per_sample_weights.to(rows.dtype), [1])
    count = offsets.size(0) - int(include_last_offset)
    bag = count_passed(narrow(offsets, 0, 1, count), indices.size(0))
    target = bag if padding_idx == -1 else op.Where(op.Equal(indices, padding_idx), count, bag).shaped_like(bag)

    def by_bag(terms: Value, reduction: str) -> Value:
        empty = full([count + 1, *terms.sizes()[1:]], 0, terms.dtype)  # a spare bag takes the padding
        return index_reduce(empty, 0, target, terms, reduction, include_self=reduction == "sum")

    pooled = by_bag(rows, reduction)
    winners = sizes = by_bag(full_like(indices, 1), "sum")
    if reduction == "amax":
        winners = by_bag(op.Where(rows >= take_slices(pooled, 0, target), unsqueeze(indices, [1]), 0), "amax")
    pooled, sizes, winners = (narrow(result, 0, 0, count) for result in (pooled, sizes, winners))
    return pooled.to(weight.dtype), bag, sizes, winners


@lowers(aten.embedding_bag)
def embedding_bag(weight: Value, *arguments: Any) -> Sequence[Value]:
    """Here a negative padding index counts from the end; in `bags`, -1 means none."""
    padding = [index % weight.size(0) for index in arguments[7:] if index is not None]
    return bags(weight, *arguments[:7], *padding)


@lowers(aten.one_hot)
def one_hot(self: Value, num_classes: Size) -> Value:
    count = amax(self).as_number() + 1 if num_classes == -1 else num_classes
    return op.Equal(unsqueeze(self, [-1]), arange(count)).to(INT64)
