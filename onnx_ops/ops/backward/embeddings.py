"""The gradients of tables of vectors."""

from onnx_ops.core import (
    INT64,
    Size,
    Unsupported,
    Value,
    aten,
    flatten,
    full,
    full_like,
    lowers,
    narrow,
    op,
    reshape,
    unsqueeze,
)
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.indexing.scattering import scatter_elements, scatter_slices
from onnx_ops.ops.indexing.segments import count_passed
from onnx_ops.ops.reductions.sums import sum_

_MEAN, _MAX = 1, 2


@lowers(aten.embedding_dense_backward, widen=True)
def embedding_backward(
    grad_output: Value, indices: Value, num_weights: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Value:
    places, width = flatten(indices.to(INT64)), grad_output.size(-1)
    rows = reshape(grad_output, [places.size(0), width])
    if scale_grad_by_freq:
        counts = scatter_slices(full([num_weights], 0, rows.dtype), 0, places, full_like(places, 1, rows.dtype), "add")
        rows = rows / unsqueeze(take_slices(counts, 0, places), [1])
    if padding_idx != -1:
        rows = op.Where(unsqueeze(op.Equal(places, padding_idx), [1]), 0, rows).shaped_like(rows)
    return scatter_slices(full([num_weights, width], 0, rows.dtype), 0, places, rows, "add")


@lowers(aten._embedding_bag_backward, widen=True)
def bags_backward(
    grad: Value,
    indices: Value,
    offsets: Value,
    offset2bag: Value,
    bag_size: Value,
    maximum_indices: Value,
    num_weights: Size,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    padding_idx: Size,
) -> Value:
    if sparse or scale_grad_by_freq:
        raise Unsupported("a bag's gradient cannot be sparse, or scaled by frequency")
    bags = _bags_of(indices, offsets, grad)
    counted = (
        full_like(indices, 1, grad.dtype) if padding_idx == -1 else (~op.Equal(indices, padding_idx)).to(grad.dtype)
    )
    sizes = unsqueeze(scatter_slices(full([grad.size(0)], 0, grad.dtype), 0, bags, counted, "add"), [1])
    if mode == _MAX:
        shares = op.Where(sizes > 0, grad, 0).shaped_like(grad)
        blank = full([num_weights, grad.size(1)], 0, grad.dtype)
        return scatter_elements(blank, 0, maximum_indices.to(INT64), shares, "add")
    rows = take_slices(grad / op.Max(sizes, 1) if mode == _MEAN else grad, 0, bags)
    rows = rows if per_sample_weights is None else rows * unsqueeze(per_sample_weights, [1])
    return embedding_backward(rows, indices, num_weights, padding_idx, False)


@lowers(aten._embedding_bag_per_sample_weights_backward, widen=True)
def sample_weights_backward(
    grad: Value, weight: Value, indices: Value, offsets: Value, offset2bag: Value, mode: int, padding_idx: Size
) -> Value:
    products = sum_(take_slices(grad, 0, _bags_of(indices, offsets, grad)) * take_slices(weight, 0, indices), 1)
    return op.Where(op.Equal(indices, padding_idx), 0, products)


def _bags_of(indices: Value, offsets: Value, grad: Value) -> Value:
    """Anew, as some of eager's kernels leave `offset2bag` empty."""
    return count_passed(narrow(offsets, 0, 1, grad.size(0)), indices.size(0))
