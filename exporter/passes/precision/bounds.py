"""The range of each op's results, from those of its operands. Every rule holds at every size of the dynamic axes.

An op without a rule has unbounded results, and so has a sum over a dynamic axis.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.matching import attribute, dims_of, integers, number, same
from exporter.passes.precision.norms import SpelledNorm, most_elements, reduced_axes
from exporter.passes.precision.ranges import UNBOUNDED, ZERO, Ball, Range, union
from exporter.passes.precision.roles import (
    ATTENTIONS,
    MOVES,
    POOLS,
    SKIP_NORMS,
    constant_behind,
    data_inputs,
    op_of,
)

Rule = Callable[..., Range | Sequence[Range]]  # given the node and the range of each input; zero if that is left out

_RULES: dict[str, Rule] = {}
_FLOAT32 = np.finfo(np.float32)
_FIXED = {
    **dict.fromkeys(["Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"], Range.within(1)),
    **dict.fromkeys(["Bernoulli", "EyeLike", "HardSigmoid", "Sigmoid"], Range.of(0, 1)),
    **dict.fromkeys(["Acos", "Asin", "Atan"], Range.within(math.pi)),
}
_DIP = 0.4  # no smooth ReLU is further below zero
_CUBIC_OVERSHOOT = 2


def ranges_after(node: ir.Node, inputs: Sequence[Range]) -> list[Range]:
    op = op_of(node)
    with np.errstate(all="ignore"):
        found = _RULES[op](node, *inputs) if op in _RULES else _FIXED.get(op, UNBOUNDED)
    if isinstance(found, Range):
        found = [found] * (len(node.outputs) if op == "Split" else 1)
    return [*found, *[UNBOUNDED] * len(node.outputs)][: len(node.outputs)]


def weight_matrix(product: ir.Node) -> np.ndarray | None:
    """The constant that a product multiplies by, with a column for each output. It may count some weights twice."""
    operand = product.inputs[1] if len(product.inputs) > 1 else None
    constant = constant_behind(operand)
    if operand is None or constant is None or (array := elements(constant)) is None or not array.size:
        return None
    if (transpose := operand.producer()) is not None:
        array = array.transpose(attribute(transpose, "perm"))
    match op_of(product):
        case "MatMul" if array.ndim == 2:
            return array
        case "Gemm" if not attribute(product, "transA") and attribute(product, "alpha", 1.0) == 1:
            return (
                (array.T if attribute(product, "transB") else array) if attribute(product, "beta", 1.0) == 1 else None
            )
        case "Conv":
            return array.reshape(len(array), -1).T
        case "ConvTranspose":
            return array.swapaxes(0, 1).reshape(array.shape[1], -1).T
    return None


def largest_score(attention: ir.Node, query: Range, key: Range) -> float:
    """Of a MultiHeadAttention, before its bias."""
    hidden, heads = dims_of(attention.inputs[0])[-1:], attribute(attention, "num_heads")
    if not hidden or not isinstance(hidden[0], int):
        return math.inf
    with np.errstate(all="ignore"):
        terms = query.peaks * (key.peaks if key.peaks.shape == hidden else key.peak)
        sums = np.broadcast_to(np.nan_to_num(terms, nan=np.inf, posinf=np.inf), hidden[0]).reshape(heads, -1).sum(1)
    return float(sums.max()) * (attribute(attention, "scale") or (hidden[0] // heads) ** -0.5)


def _bounds(*ops: str) -> Callable[[Rule], None]:
    return lambda rule: _RULES.update(dict.fromkeys(ops, rule))


def _vector(value: ir.Value | None) -> np.ndarray | None:
    """A constant that varies along the last axis at most."""
    array = elements(value)
    if array is None or not array.size or array.size != (array.shape or (1,))[-1] or not np.isfinite(array).all():
        return None
    return array.astype(np.float64).reshape(-1 if array.size > 1 else ())


def _count(dims: Sequence[object]) -> float:
    return math.prod(dim if isinstance(dim, int) else math.inf for dim in dims)


def _sum_of(count: float, term: Range) -> Range:
    return term * Range.of(0, count) if count < math.inf else term.overall() * Range.of(0, np.inf)


@_bounds("Add", "Sub", "Sum")
def _sum(node: ir.Node, first: Range, *others: Range) -> Range:
    sign = -1 if node.op_type == "Sub" else 1
    if (
        first.ball is not None
        and len(others) == 1
        and _keeps_width(node)
        and (term := _vector(node.inputs[1])) is not None
    ):
        return Range.of_ball(Ball(first.ball.gain, first.ball.offset + sign * term))
    return functools.reduce(operator.add, (-other if sign < 0 else other for other in others), first)


@_bounds("Mul", "Div")
def _product_of_elements(node: ir.Node, first: Range, second: Range) -> Range:
    if (norm := SpelledNorm.ending_at(node)) is not None:
        unit = Range.of_ball(Ball(np.array(norm.radius), np.array(0.0)))
        return unit if norm.is_over_last_axis else unit.overall()
    if node.op_type == "Div":
        divisor = _vector(node.inputs[1])
        return first * (Range.holding(1 / divisor) if divisor is not None else second.reciprocal())
    if node.inputs[0] is node.inputs[1]:
        return _power(first, 2)
    for at, operand in enumerate((first, second)):
        if operand.ball is not None and _keeps_width(node, at) and (factor := _vector(node.inputs[1 - at])) is not None:
            return Range.of_ball(Ball(operand.ball.gain * factor, operand.ball.offset * factor))
    return first * second


def _keeps_width(node: ir.Node, index: int = 0) -> bool:
    before, after = dims_of(node.inputs[index]), dims_of(node.outputs[0])
    return bool(before and after) and same(before[-1], after[-1])


@_bounds("Pow")
def _pow(node: ir.Node, base: Range, _: Range) -> Range:
    exponent = number(node.inputs[1])
    return UNBOUNDED if exponent is None or exponent <= 0 else _power(base, exponent)


def _power(base: Range, exponent: float) -> Range:
    peaks = np.inf if base.follows_input and exponent > 1 else base.peaks**exponent
    return Range.of(0, peaks, base) if exponent % 2 == 0 else Range.within(peaks, base)


@_bounds("Neg", "Abs", "Reciprocal")
def _sign_or_inverse(node: ir.Node, x: Range) -> Range:
    return -x if node.op_type == "Neg" else abs(x) if node.op_type == "Abs" else x.reciprocal()


@_bounds("Relu", "Sqrt", "Exp", "Softplus", "Ceil", "Floor", "Round")
def _rising(node: ir.Node, x: Range) -> Range:
    match node.op_type:
        case "Relu":
            return x.mapped(lambda ends: ends.clip(0))
        case "Sqrt":
            return x.mapped(lambda ends: np.sqrt(ends.clip(0)))
        case "Exp":
            return Range.of(0, np.inf) if x.follows_input and (x.high > 0).any() else x.mapped(np.exp)
        case "Softplus":
            return x.mapped(lambda ends: np.logaddexp(ends, 0))
    return x + Range.within(1)


@_bounds("Log")
def _log(node: ir.Node, x: Range) -> Range:
    finite = Range.of(np.log(x.low.clip(float(_FLOAT32.smallest_subnormal))), math.log(_FLOAT32.max))
    return dataclasses.replace(finite, may_be_infinite=x.may_be_infinite or bool((x.low <= 0).any()))


@_bounds("BiasGelu", "FastGelu", "Gelu", "HardSwish", "Mish")
def _smooth_relu(node: ir.Node, x: Range, bias: Range = ZERO) -> Range:
    return Range.of(-_DIP, (x + bias).high.clip(0), x)


@_bounds("Celu", "Elu", "LeakyRelu", "PRelu", "Selu")
def _leaky(node: ir.Node, x: Range, slope: Range | None = None) -> Range:
    steepest = max(2, abs(attribute(node, "alpha", 1))) * abs(attribute(node, "gamma", 1.06))
    return union([x, x * (slope or Range.of(0 if attribute(node, "alpha", 1) >= 0 else -steepest, steepest))])


@_bounds("Max", "Min")
def _extreme(node: ir.Node, *operands: Range) -> Range:
    return _greatest(operands) if node.op_type == "Max" else -_greatest([-operand for operand in operands])


def _greatest(operands: Sequence[Range]) -> Range:
    every = union(operands)
    if every.may_be_infinite:
        return every
    return Range.of(functools.reduce(np.maximum, (operand.low for operand in operands)), every.high, every)


@_bounds("Clip")
def _clip(node: ir.Node, x: Range, low: Range = ZERO, high: Range = ZERO) -> Range:
    has_low, has_high = (index < len(node.inputs) and node.inputs[index] is not None for index in (1, 2))
    if has_low and has_high and x.follows_input:  # what is assumed of the input no longer matters
        x = UNBOUNDED
    x = _greatest([x, low]) if has_low else x
    return -_greatest([-x, -high]) if has_high else x


@_bounds("Softmax")
def _softmax(node: ir.Node, _: Range) -> Range:
    is_last = attribute(node, "axis", -1) in (-1, len(dims_of(node.inputs[0])) - 1)
    return dataclasses.replace(Range.of(0, 1), is_distribution=is_last)


@_bounds("Cast")
def _cast(node: ir.Node, x: Range) -> Range:
    source = node.inputs[0].dtype if node.inputs[0] is not None else None
    if source == ir.DataType.BOOL:
        return Range.of(0, 1)
    if source in (ir.DataType.UINT8, ir.DataType.INT8):
        return Range.within(255)
    return x if source == ir.DataType.FLOAT else UNBOUNDED


@_bounds("ConstantOfShape")
def _filled(node: ir.Node, _: Range) -> Range:
    fill = attribute(node, "value")
    return ZERO if fill is None else Range.holding(fill.numpy().astype(np.float64))


@_bounds(*MOVES, *POOLS, "ScatterElements", "ScatterND", "TopK", "GridSample", "Resize")
def _selection_or_mean(node: ir.Node, *inputs: Range) -> Range:
    """Padding, and a mean or an interpolation beside an edge, bring zeros."""
    op = node.op_type
    if attribute(node, "reduction", "none") not in ("none", "max", "min"):
        return UNBOUNDED
    data = [inputs[index] for index in data_inputs(node) if not index or op != "GridSample"]
    if not data:
        return UNBOUNDED
    if _keeps_rows(node):
        return data[0] if len(data) == 1 else union(data)
    every = union([operand.overall() for operand in data])
    if op in MOVES and op not in ("Pad", "Trilu"):
        return every
    is_cubic = "cubic" in attribute(node, "mode", "")
    return every * Range.within(_CUBIC_OVERSHOOT) if is_cubic else union([every, ZERO])


def _keeps_rows(node: ir.Node) -> bool:
    """Whether each row of the result, along the last axis, is a row of an operand."""
    rank = len(dims_of(node.inputs[0]))
    if node.op_type == "Where" or not _keeps_width(node):
        return False
    match node.op_type:
        case "Gather" | "Concat" | "Split":
            return attribute(node, "axis", 0) % rank != rank - 1
        case "Transpose":
            return tuple(attribute(node, "perm", ()))[-1:] == (rank - 1,)
        case "Slice":
            axes = integers(node.inputs[3]) if len(node.inputs) > 3 else None
            return axes is not None and all(axis % rank != rank - 1 for axis in axes)
    return node.op_type in ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@_bounds("ReduceSum", "ReduceL1", "ReduceL2", "CumSum")
def _total(node: ir.Node, x: Range, *_: Range) -> Range:
    dims = dims_of(node.inputs[0])
    axes = integers(node.inputs[1]) if node.op_type == "CumSum" else reduced_axes(node)
    count = _count([dims[axis] for axis in axes]) if axes and dims else math.inf
    return _sum_of(count, (abs(x) if node.op_type in ("ReduceL1", "ReduceL2") else x).overall())


@_bounds("LayerNormalization", "RMSNormalization", "InstanceNormalization", *SKIP_NORMS)
def _norm(node: ir.Node, x: Range, *others: Range) -> Sequence[Range]:
    """The squares of n normalized elements add up to n at most."""
    first = 2 if node.op_type in SKIP_NORMS else 1
    gain, offset = (*others[first - 1 :], ZERO)[:2]
    dims = dims_of(node.inputs[0])
    if len(node.inputs) > first + (1 if node.op_type == "SkipSimplifiedLayerNormalization" else 2):
        return []  # it adds a bias first
    if node.op_type == "InstanceNormalization":
        return [Range.within(math.sqrt(most_elements(dims[2:]))) * gain.overall() + offset.overall()]
    axes = dims[attribute(node, "axis", -1) :] or dims_of(node.inputs[first])
    radius = math.sqrt(most_elements(axes))
    gains, offsets = _vector(node.inputs[first]), _vector(node.inputs[first + 1]) if offset is not ZERO else ZERO.low
    if gains is None or offsets is None:
        result = Range.within(radius) * gain + offset
    else:
        result = Range.of_ball(Ball(radius * gains, offsets))
    return [result, UNBOUNDED, UNBOUNDED, x + others[0]] if first == 2 else [result]


@_bounds("BatchNormalization")
def _batch_norm(node: ir.Node, x: Range, gain: Range, offset: Range, mean: Range, variance: Range) -> Range:
    if attribute(node, "training_mode"):
        return UNBOUNDED
    deviation = variance.mapped(lambda ends: np.sqrt(ends + attribute(node, "epsilon", 1e-5)))
    return ((x.overall() + -mean) * gain * deviation.reciprocal() + offset).overall()


@_bounds("MatMul", "Gemm", "Conv", "ConvTranspose")
def _product(node: ir.Node, x: Range, other: Range, bias: Range = ZERO) -> Range:
    is_convolution = node.op_type.startswith("Conv")
    if (matrix := weight_matrix(node)) is not None:
        if is_convolution:
            return _times_matrix(x.overall(), matrix).overall() + bias.overall()
        return _times_matrix(x, matrix) + bias
    if node.op_type == "Gemm" and (attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)) != (1, 1):
        return UNBOUNDED
    if node.op_type == "MatMul" and x.is_distribution:
        return union([other.overall(), ZERO])
    left, right = dims_of(node.inputs[0]), dims_of(node.inputs[1])
    if is_convolution:
        summed = right[1:] if node.op_type == "Conv" else right[:1] + right[2:]
    else:
        summed = left[:1] if attribute(node, "transA") else left[-1:]
    return _sum_of(_count(summed) if summed else math.inf, x.overall() * other.overall()) + bias.overall()


def _times_matrix(x: Range, matrix: np.ndarray) -> Range:
    if not x.is_bounded:
        return UNBOUNDED

    def by_row(vector: np.ndarray) -> np.ndarray:
        return np.broadcast_to(vector, len(matrix)).astype(np.float32)

    if x.ball is not None:  # by the Cauchy-Schwarz inequality
        reach, centre = np.sqrt(by_row(x.ball.gain**2) @ np.square(matrix)), by_row(x.ball.offset) @ matrix
    else:
        reach, centre = by_row(x.peaks) @ np.abs(matrix), np.zeros(1)
    ends = (centre - reach, centre + reach)
    return Range.of(*(end[0] if len(end) == 1 else end for end in ends), x)


@_bounds("Einsum")
def _einsum(node: ir.Node, *operands: Range) -> Range:
    terms, _, result = attribute(node, "equation").partition("->")
    sizes: dict[str, object] = {}
    for labels, value in zip(terms.split(","), node.inputs, strict=True):
        if len(labels) != len(dims_of(value)):
            return UNBOUNDED
        sizes |= {label: dim for label, dim in zip(labels, dims_of(value), strict=True) if sizes.get(label, 1) == 1}
    count = _count([size for label, size in sizes.items() if label not in result])
    return _sum_of(count, functools.reduce(operator.mul, (operand.overall() for operand in operands)))


@_bounds("RotaryEmbedding")
def _rotation(node: ir.Node, x: Range, *others: Range) -> Range:
    cos, sin = others[1:3] if node.domain else others[:2]
    return x.overall() * Range.within(max(1, cos.peak + sin.peak), cos, sin)


@_bounds(*ATTENTIONS)
def _attention(node: ir.Node, query: Range, key: Range, value: Range, *others: Range) -> Sequence[Range]:
    """Each result is a weighted mean of the values."""
    if node.op_type != "GroupQueryAttention":
        is_plain = not any(node.inputs[index] for index in range(3, len(node.inputs)) if index != 5 or not node.domain)
        is_masked = not node.domain and len(node.inputs) == 4
        if not is_plain and not is_masked:
            return []
        return [union([value if node.domain and len(dims_of(node.inputs[2])) == 3 else value.overall(), ZERO])]
    key, value = (query, query) if node.inputs[1] is None else (key, value)
    if attribute(node, "do_rotary"):
        key = key.overall() * Range.within(max(1, others[4].peak + others[5].peak))
    keys, values = (
        union([new.overall(), past.overall(), ZERO]) for new, past in ((key, others[0]), (value, others[1]))
    )
    return [values, keys, values]
