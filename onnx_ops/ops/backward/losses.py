"""The gradients of margin losses."""

from onnx_ops.core import INT64, Scalar, Value, arange, aten, lowers, op, reshape, unsqueeze
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.nn.windows import volume

_MEAN = 1


def _as_rows(scores: Value) -> Value:
    sizes = scores.sizes() or [1]
    return reshape(scores, [volume(sizes[:-1]), sizes[-1]])


def _finished(slopes: Value, grad: Value, like: Value, reduction: int) -> Value:
    count = slopes.size(1) * (slopes.size(0) if reduction == _MEAN else 1)
    return reshape(slopes * reshape(grad, [-1, 1]) / count, like.sizes())


@lowers(aten.multi_margin_loss_backward, widen=True)
def multi_margin_backward(
    grad_output: Value, self: Value, target: Value, p: Scalar, margin: Scalar, weight: Value | None, reduction: int
) -> Value:
    rows = _as_rows(self)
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
    """A row's labels end at its first negative one, and one that is repeated counts again."""
    rows, labels = _as_rows(self), _as_rows(target)
    is_listed = op.Equal(op.CumSum((labels < 0).to(INT64), 1), 0)
    matches = op.Equal(unsqueeze(labels, [2]), arange(rows.size(1))) & unsqueeze(is_listed, [2])
    counts = op.ReduceSum(matches.to(rows.dtype), [1], keepdims=0)
    is_close = 1 - unsqueeze(rows, [2]) + unsqueeze(rows, [1]) > 0  # by row, label and other class
    pairs = (is_close & unsqueeze(op.Equal(counts, 0), [1])).to(rows.dtype) * unsqueeze(counts, [2])
    slopes = op.ReduceSum(pairs, [1], keepdims=0) - op.ReduceSum(pairs, [2], keepdims=0)
    return _finished(slopes.shaped_like(rows), grad_output, self, reduction)
