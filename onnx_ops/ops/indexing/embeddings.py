"""Tables of vectors, looked up one at a time or in bags."""

from collections.abc import Sequence
from typing import Any

from onnx_ops.core import INT64, PARTWISE, Size, Value, arange, aten, flatten, full, lowers, narrow, op, unsqueeze
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.indexing.scattering import index_reduce, scatter, scatter_slices
from onnx_ops.ops.indexing.segments import count_passed
from onnx_ops.ops.reductions.extremes import amax
from onnx_ops.ops.reductions.norms import vector_norm

_BAG_MODES = ("sum", "mean", "amax")


@lowers(aten.embedding, complex=PARTWISE)
def embedding(weight: Value, indices: Value, *training_options: Any) -> Value:
    return take_slices(weight, 0, indices)


@lowers(aten.embedding_renorm, widen=True)
def embedding_renorm(self: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    places = flatten(indices)
    rows = take_slices(self, 0, places)
    norms = vector_norm(rows, norm_type, 1, keepdim=True)
    return scatter_slices(self, 0, places, op.Where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@lowers(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> Sequence[Value]:
    """The bags; then what eager keeps for the backward pass: each index's bag, and the bags' sizes twice."""
    rows = take_slices(weight, 0, indices).to(widened(weight.dtype))
    if per_sample_weights is not None:
        rows = rows * unsqueeze(per_sample_weights.to(rows.dtype), [1])
    count = offsets.size(0) - int(include_last_offset)
    bag = count_passed(narrow(offsets, 0, 1, count), indices.size(0))
    target = bag if padding_idx is None else op.Where(op.Equal(indices, padding_idx), count, bag)  # a spare bag
    empty = full([count + 1, weight.size(1)], 0, rows.dtype)
    bags = index_reduce(empty, 0, target, rows, _BAG_MODES[mode], include_self=mode == 0)
    sizes = narrow(scatter(full([count + 1], 0, INT64), 0, target, 1, reduce="add"), 0, 0, count).to(offsets.dtype)
    return narrow(bags, 0, 0, count).to(weight.dtype), bag.to(offsets.dtype), sizes, sizes


@lowers(aten.one_hot)
def one_hot(self: Value, num_classes: Size) -> Value:
    count = amax(self).as_number() + 1 if num_classes == -1 else num_classes
    return op.Equal(unsqueeze(self, [-1]), arange(count)).to(INT64)
