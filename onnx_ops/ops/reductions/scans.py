"""Running sums, products and extremes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    DOUBLE,
    FLOAT,
    INT64,
    ONLY,
    Complex,
    DType,
    Size,
    Tensor,
    Value,
    aten,
    axis_of,
    cast,
    constant,
    expand,
    full,
    loop,
    lowers,
    move_axis,
    narrow,
    op,
    partwise,
    positions,
    reshape,
    to_parts,
)
from onnx_ops.core.dtypes import COMPLEX128, widened
from onnx_ops.ops.elementwise import complex_functions
from onnx_ops.ops.elementwise.exponentials import logaddexp
from onnx_ops.ops.reductions.sums import accumulator

Values = Sequence[Value]

_MOST_FLOAT32_TERMS = 32


def doubling(limit: Size, state: Values, step: Callable[..., Values]) -> Values:
    """Run `state = step(reach, *state)` for reach = 1, 2, 4, ... below `limit`; unrolled if that is static."""
    if isinstance(limit, int):
        for power in range(max(limit - 1, 0).bit_length()):
            state = step(2**power, *state)
        return state

    def turn(power: Value, *carried: Value) -> Values:
        return step(op.Pow(constant(2, INT64), power).as_number(), *carried)

    # Counted beforehand: on CUDA, a reach that the loop carried would be copied back from the device in every turn.
    turns = op.Ceil(op.Log(op.Max(limit.to(DOUBLE), 1.0) - 0.25) / math.log(2))
    return loop(turns.to(INT64).as_number(), state, turn)


def scan(parts: Values, dim: int, combine: Callable[[Values, Values], Values]) -> Values:
    """The running results of an associative `combine(earlier, later)` along an axis, in log2(n) iterations."""

    def step(reach: Size, *current: Value) -> Values:
        earlier = [narrow(part, dim, 0, -reach) for part in current]
        combined = combine(earlier, [narrow(part, dim, reach).shaped_like(earlier[0]) for part in current])
        return [
            op.Concat(narrow(part, dim, 0, reach), rest, axis=dim).shaped_like(part)
            for part, rest in zip(current, combined, strict=True)
        ]

    return doubling(parts[0].size(dim), parts, step) if parts[0].rank else parts


def scan_tensor(tensor: Tensor, dim: int, combine: Callable[..., Any]) -> Any:
    """`scan` for one tensor, real or complex."""
    if isinstance(tensor, Value):
        return scan([tensor], dim, lambda earlier, later: [combine(*earlier, *later)])[0]

    def on_parts(earlier: Values, later: Values) -> Values:
        return to_parts([combine(Complex(*earlier), Complex(*later))])

    return Complex(*scan([tensor.real, tensor.imag], dim, on_parts))


@lowers(aten.cumsum, complex=AS_WELL)
def cumsum(self: Tensor, dim: int, *, dtype: DType | None = None) -> Any:
    terms = cast(self, accumulator(self, dtype))
    if isinstance(terms, Complex):
        return terms.map(lambda part: cumsum(part, dim))
    if not terms.rank:
        return terms
    # Eager keeps the running sum of float32 in a double. In float32 it drifts, as the phase of a long tone shows.
    is_short = isinstance(length := terms.dims[dim], int) and length <= _MOST_FLOAT32_TERMS
    wide = terms.to(DOUBLE if terms.dtype == FLOAT and not is_short else widened(terms.dtype))
    return op.CumSum(wide, constant(axis_of(terms, dim), INT64)).shaped_like(terms).to(terms.dtype)


@lowers(aten.cumprod, complex=AS_WELL)
def cumprod(self: Tensor, dim: int, *, dtype: DType | None = None) -> Any:
    """In doubles, as eager does: the product of a stretch may overflow where no running product would."""
    factors = cast(self, accumulator(self, dtype))
    wide = COMPLEX128 if isinstance(factors, Complex) else DOUBLE if factors.dtype.is_floating_point() else INT64
    return cast(scan_tensor(cast(factors, wide), dim, operator.mul), factors.dtype)


@lowers(aten.logcumsumexp, aten._logcumsumexp, widen=True)
def logcumsumexp(self: Value, dim: int) -> Value:
    return scan_tensor(self, dim, logaddexp)


@lowers(aten.logcumsumexp, aten._logcumsumexp, complex=ONLY)
def complex_logcumsumexp(self: Complex, dim: int) -> Complex:
    """One element at a time, as the order of the steps decides which multiple of 2π the angle gains."""
    if not self.rank:
        return self

    def step(turn: Value, *parts: Value) -> Values:
        total, term = Complex(*parts), self.map(lambda part: op.Gather(part, turn, axis=dim))
        rises = total.real < term.real
        high, low = (partwise(op.Where, rises, *pair) for pair in ((term, total), (total, term)))
        joined = high + complex_functions.log1p(complex_functions.exp(low - high))
        total = partwise(op.Where, low.real <= -math.inf, high, joined)
        return [total.real.shaped_like(parts[0]), total.imag.shaped_like(parts[0])] * 2

    sizes = [size for axis, size in enumerate(self.sizes()) if axis != axis_of(self, dim)]
    totals = loop(self.size(dim), [full(sizes, start, self.real.dtype) for start in (-math.inf, 0)], step)[2:]
    return Complex(*(move_axis(reshape(part, [self.size(dim), *sizes]), 0, dim) for part in totals))


def _running_extreme(value: Value, dim: int, beats: Callable[[Value, Value], Value]) -> Values:
    def combine(earlier: Values, later: Values) -> Values:
        wins = beats(later[0], earlier[0])
        if value.dtype.is_floating_point():
            wins |= op.IsNaN(later[0])
        return [op.Where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    places = expand(positions(value, dim), value.sizes()) if value.rank else constant(0, INT64)
    return scan([value, places], dim, combine)


lowers(aten.cummax)(functools.partial(_running_extreme, beats=operator.ge))
lowers(aten.cummin)(functools.partial(_running_extreme, beats=operator.le))
