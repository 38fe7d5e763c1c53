"""The gradients of margin losses."""

from onnx_ops.core import Scalar, Value, arange, aten, lowers, op, reshape, unsqueeze
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.nn.losses import as_matrix, margin_excess

_MEAN = 1


def _finished(slopes: Value, grad: Value, like: Value, reduction: int) -> Value:
    count = slopes.size(1) * (slopes.size(0) if reduction == _MEAN else 1)
    return reshape(slopes * reshape(grad, [-1, 1]) / count, like.sizes())


@lowers(aten.multi_margin_loss_backward, widen=True)
def multi_margin_backward(
    grad_output: Value, self: Value, target: Value, p: Scalar, margin: Scalar, weight: Value | None, reduction: int
) -> Value:
    rows = as_matrix(self)
    labels = reshape(target, [rows.size(0), 1])
    is_label, excess = op.Equal(arange(rows.size(1)), labels), rows - op.GatherElements(rows, labels, axis=1) + margin
    slopes = ((excess > 0) & ~is_label).to(rows.dtype)
    slopes = slopes if p == 1 else slopes * excess * 2
    slopes = slopes if weight is None else slopes * take_slices(weight, 0, labels)
    slopes = op.Where(is_label, -op.ReduceSum(slopes, [1]), slopes).shaped_like(rows)
    return _finished(slopes, grad_output, self, reduction)


@lowers(aten.multilabel_margin_loss_backward, widen=True)
def multilabel_margin_backward(
    grad_output: Value, self: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    rows = as_matrix(self)
    excess, counts = margin_excess(rows, as_matrix(target))
    pairs = (excess > 0).to(rows.dtype) * unsqueeze(counts, [2])
    slopes = op.ReduceSum(pairs, [1], keepdims=0) - op.ReduceSum(pairs, [2], keepdims=0)
    return _finished(slopes.shaped_like(rows), grad_output, self, reduction)
