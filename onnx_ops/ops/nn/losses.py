"""The classification losses, and the squared error. PyTorch's decompositions give the others."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_ops.core import (
    INT64,
    INT_TO_FLOAT,
    Size,
    Unsupported,
    Value,
    arange,
    aten,
    constant,
    flatten,
    full,
    loop,
    lowers,
    narrow,
    op,
    reshape,
    squeeze,
    unsqueeze,
    volume,
)
from onnx_ops.core.promotion import common_dtype
from onnx_ops.ops.linalg.matmul import linear
from onnx_ops.ops.nn.padding import pad_last
from onnx_ops.ops.nn.softmax import log_softmax
from onnx_ops.ops.nn.windows import along
from onnx_ops.ops.reductions.axes import reduce
from onnx_ops.ops.reductions.sums import mean, sum_

_REDUCTIONS = ("none", "mean", "sum")
_NONE, _MEAN = 0, 1


def _reduced(losses: Value, reduction: int, count: Size) -> Value:
    total = losses if reduction == _NONE else reduce(op.ReduceSum, losses, None)
    return total / count if reduction == _MEAN else total


@lowers(aten.mse_loss, promote=INT_TO_FLOAT, widen=True)
def mse_loss(self: Value, target: Value, reduction: int) -> Value:
    errors = self - target
    squares = errors * errors
    return squares if reduction == _NONE else (mean if reduction == _MEAN else sum_)(squares)


def _class_axis(scores: Value) -> int:
    return min(scores.rank - 1, 1)


def _picked(
    log_probs: Value, target: Value, weight: Value | None, ignore_index: Size, smoothing: float = 0.0
) -> tuple[Value, Value]:
    """The loss of each target, and the sum of their weights."""
    axis, target = _class_axis(log_probs), (target if log_probs.rank > 1 else reshape(target, [])).to(INT64)
    ignored = op.Equal(target, ignore_index)
    classes = op.Where(ignored, 0, target)
    weights = constant(1, log_probs.dtype) if weight is None else op.Gather(weight, classes)
    gains = squeeze(op.GatherElements(log_probs, unsqueeze(classes, [axis]), axis=axis), [axis])
    gains = gains if weight is None else gains * weights
    if smoothing:
        gains = gains * (1 - smoothing) + _over_classes(log_probs, weight) * (smoothing / log_probs.size(axis))
    return op.Where(ignored, 0, -gains), reduce(op.ReduceSum, op.Where(ignored, 0, weights), None)


def _over_classes(terms: Value, weight: Value | None) -> Value:
    axis = _class_axis(terms)
    return reduce(op.ReduceSum, terms if weight is None else terms * along(weight, axis, terms), axis)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward, widen=True)
def nll_loss_forward(
    self: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size
) -> tuple[Value, Value]:
    losses, total_weight = _picked(self, target, weight, ignore_index)
    unreduced = reduction == _NONE and self.rank > 1
    return _reduced(losses, reduction, total_weight), constant(0, self.dtype) if unreduced else total_weight


@lowers(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd, widen=True)
def nll_loss(self: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size) -> Value:
    return nll_loss_forward(self, target, weight, reduction, ignore_index)[0]


@lowers(aten.cross_entropy_loss, widen=True)
def cross_entropy(
    self: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size, label_smoothing: float
) -> Value:
    log_probs = log_softmax(self, _class_axis(self))
    if not target.dtype.is_floating_point():
        losses, total_weight = _picked(log_probs, target, weight, ignore_index, label_smoothing)
        return _reduced(losses, reduction, total_weight)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / self.size(_class_axis(self))
    dtype = common_dtype([operand for operand in (self, target, weight) if operand is not None])
    losses = -_over_classes(log_probs.to(dtype) * target.to(dtype), weight and weight.to(dtype))
    return _reduced(losses, reduction, losses.numel())


@lowers("torch_nn._linear_cross_entropy_batch_chunked", widen=True)
def linear_cross_entropy(
    input: Value, matrix: Value, target: Value, bias: Value | None, weight: Value | None, reduction: str, *options: Any
) -> list[Value]:
    """The loss, and then the gradients that eager may be asked to compute along with it."""
    if any(options[-3:]):
        raise Unsupported("it computes gradients; call it under torch.no_grad()")
    loss = cross_entropy(linear(input, matrix, bias), target, weight, _REDUCTIONS.index(reduction), *options[:2])
    return [loss, *(full(sizes, 0, input.dtype) for sizes in ([0, 0], [0, 0], [0]))]


@lowers("torch_nn._linear_cross_entropy_batch_chunked_no_reduction", widen=True)
def unreduced_linear_cross_entropy(
    input: Value, matrix: Value, target: Value, bias: Value | None, weight: Value | None, ignore: Size, *_: object
) -> Value:
    return cross_entropy(linear(input, matrix, bias), target, weight, _NONE, ignore, 0.0)


def as_matrix(scores: Value) -> Value:
    sizes = scores.sizes() or [1]
    return reshape(scores, [volume(sizes[:-1]), sizes[-1]])


def margin_excess(rows: Value, labels: Value) -> tuple[Value, Value]:
    """How far each other class is inside a label's margin, by row, label and class; and how often a class is a label.

    A row's labels end at its first negative one, and one that is repeated counts again.
    """
    is_listed = op.Equal(op.CumSum((labels < 0).to(INT64), 1), 0)
    matches = op.Equal(unsqueeze(labels, [2]), arange(rows.size(1))) & unsqueeze(is_listed, [2])
    counts = op.ReduceSum(matches.to(rows.dtype), [1], keepdims=0)
    excess = 1 - unsqueeze(rows, [2]) + unsqueeze(rows, [1])
    is_counted = (excess > 0) & unsqueeze(counts > 0, [2]) & unsqueeze(op.Equal(counts, 0), [1])
    return op.Where(is_counted, excess, 0), counts


@lowers(aten.multilabel_margin_loss_forward, widen=True)
def multilabel_margin_loss(self: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    """The decomposition in torch 2.11 also counts the places after a row's last label."""
    rows = as_matrix(self)
    excess, counts = margin_excess(rows, as_matrix(target))
    losses = op.ReduceSum(excess * unsqueeze(counts, [2]), [1, 2], keepdims=0) / rows.size(1)
    is_label = reshape((counts > 0).to(rows.dtype), target.sizes())
    return _reduced(reshape(losses, self.sizes()[:-1]), reduction, rows.size(0)), is_label


@lowers(aten.ctc_loss, widen=True)
def ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Value | Sequence[Size],
    target_lengths: Value | Sequence[Size],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    """The forward algorithm, over each target with a blank before, between and after its labels."""
    frames = log_probs if log_probs.rank == 3 else unsqueeze(log_probs, [1])
    durations, lengths = (reshape(constant(given, INT64), [-1, 1]) for given in (input_lengths, target_lengths))
    labels = _with_blanks(targets.to(INT64), lengths, blank)
    never, states = constant(-math.inf, frames.dtype), arange(labels.size(1))
    may_skip = ~op.Equal(labels, _shifted(labels, 2, constant(blank, INT64)))

    def advance(now: Value, paths: Value) -> list[Value]:
        arriving = _log_sum(paths, _shifted(paths, 1, never), op.Where(may_skip, _shifted(paths, 2, never), never))
        emitted = op.GatherElements(op.Gather(frames, now, axis=0), labels, axis=1)
        return [op.Where(durations > now, arriving + emitted, paths)]

    start = op.Expand(op.Where(states > 0, never, 0), op.Shape(labels)).shaped_like(labels)
    (paths,) = loop(frames.size(0), [start], advance)
    losses = -op.GatherElements(_log_sum(paths, _shifted(paths, 1, never)), lengths * 2, axis=1)
    losses = op.Where(op.Equal(losses, math.inf), 0, losses) if zero_infinity else losses
    losses = losses / op.Max(lengths, 1).to(losses.dtype) if reduction == _MEAN else losses
    return _reduced(reshape(losses, log_probs.sizes()[1:-1]), reduction, frames.size(1))


def _with_blanks(targets: Value, lengths: Value, blank: int) -> Value:
    """The targets are either the rows of a matrix, or one after the other."""
    if targets.rank == 2:
        offsets = unsqueeze(arange(targets.size(0)) * targets.size(1), [1])
    else:
        offsets = op.CumSum(lengths, constant(0, INT64), exclusive=1)
    states = arange(op.ReduceMax(lengths, keepdims=0).as_number() * 2 + 1)
    is_label = op.Equal(states % 2, 1) & (states < lengths * 2)
    blank_first = pad_last(flatten(targets), [1], [0], fill=constant(blank, INT64))
    return op.Gather(blank_first, op.Where(is_label, offsets + states // 2 + 1, 0))


def _shifted(rows: Value, by: int, fill: Value) -> Value:
    return narrow(pad_last(rows, [by], [0], fill=fill), 1, 0, -by).shaped_like(rows)


def _log_sum(*logs: Value) -> Value:
    peak = op.Max(*logs)
    peak = op.Where(peak > -math.inf, peak, 0)
    return op.Log(op.Sum(*(op.Exp(term - peak) for term in logs))) + peak
