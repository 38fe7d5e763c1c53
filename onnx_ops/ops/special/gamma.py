"""The gamma function's logarithm and its derivatives, Hurwitz's zeta, and the incomplete gamma functions."""

import functools
import math
import operator

from onnx_ops.core import DOUBLE, INT64, INT_TO_FLOAT, Value, aten, constant, loop, lowers, op, prims
from onnx_ops.ops.elementwise.blocks import in_float64, piecewise, with_sign_of
from onnx_ops.ops.elementwise.exponentials import log1p
from onnx_ops.ops.elementwise.trigonometry import tan
from onnx_ops.ops.special.error_functions import erfc
from onnx_ops.ops.special.series import polynomial

# Bernoulli's numbers by index. The asymptotic series that they give are exact in float64 from _FAR on.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_FAR = 10
_LARGE_SHAPE = 1e4  # beyond it, the incomplete gamma functions would need too many iterations


def _steps_to_far(x: Value) -> list[Value]:
    return [x, *(x + step for step in range(1, _FAR))]


def _is_pole(x: Value) -> Value:
    return (x <= 0) & op.Equal(x, op.Floor(x))


@lowers(aten.lgamma, prims.lgamma, promote=INT_TO_FLOAT)
@in_float64
def lgamma(self: Value) -> Value:
    reflected = self < 0
    x = op.Where(reflected, 1 - self, self)
    far = op.Where(x < _FAR, x + _FAR, x)
    series = polynomial(op.Reciprocal(far * far), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / far
    stirling = (far - 0.5) * (op.Log(far) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    direct = stirling - op.Where(x < _FAR, op.Log(functools.reduce(operator.mul, _steps_to_far(x))), 0)
    sine = op.Sin(abs(self - op.Round(self)) * math.pi)
    return piecewise(
        (op.IsInf(self) | _is_pole(self), math.inf),
        (op.Equal(self, 1) | op.Equal(self, 2), 0),
        (reflected, math.log(math.pi) - op.Log(sine) - direct),
        otherwise=direct,
    )


@lowers(aten.digamma, prims.digamma, promote=INT_TO_FLOAT)
@in_float64
def digamma(self: Value) -> Value:
    x = op.Where(self < 0, 1 - self, self)
    far = x + _FAR
    series = polynomial(op.Reciprocal(far * far), [b / n for n, b in _BERNOULLI.items()])
    skipped = functools.reduce(operator.add, map(op.Reciprocal, _steps_to_far(x)))
    direct = op.Log(far) - (0.5 + series / far) / far - skipped
    reflected = direct - math.pi / tan((self - op.Round(self)) * math.pi)
    return op.Where(self < 0, op.Where(_is_pole(self), math.nan, reflected), direct)


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """The first terms of the sum, and the Euler-Maclaurin formula for the rest."""
    exponent, far = -s, q + _FAR
    term = op.Pow(far, exponent)
    total = functools.reduce(operator.add, [op.Pow(step, exponent) for step in _steps_to_far(q)])
    total += op.Pow(far, 1 - s) / (s - 1) + term / 2
    term = term * s / far
    for n, bernoulli in _BERNOULLI.items():
        total += term * (bernoulli / math.factorial(n))
        term = term * (s + (n - 1)) / far * (s + n) / far
    return total


@lowers(aten.special_zeta, prims.zeta, promote=INT_TO_FLOAT)
@in_float64
def zeta(s: Value, q: Value) -> Value:
    s = op.Min(s, 1e300)  # the same result, without 0 * inf
    # The terms below zero are, but for their sign, the start of another such sum.
    first = op.Where(q < 0, q - op.Floor(q), q)
    mirrored = _zeta_of_positive(s, -q - op.Floor(-q)) - _zeta_of_positive(s, 1 - q)
    below = op.Where(q < 0, op.Pow(constant(-1, DOUBLE), s) * mirrored, 0)
    infinite = op.Equal(s, 1) | _is_pole(q)
    return piecewise((s < 1, math.nan), (infinite, math.inf), otherwise=_zeta_of_positive(s, first) + below)


def _trigamma(self: Value) -> Value:
    """In the tensor's dtype, as in eager, whose rounded angle leaves the poles finite."""
    reflected, pi = self < 0.5, constant(math.pi, self.dtype)
    sine = op.Sin((self * pi).to(DOUBLE)).to(self.dtype)
    total, x = op.Where(reflected, -(pi * pi) / (sine * sine), 0), op.Where(reflected, 1 - self, self)
    for _ in range(6):
        total, x = total + op.Reciprocal(x * x), x + 1
    inverse = op.Reciprocal(x * x)
    total += (1 + op.Reciprocal(2 * x) + inverse * polynomial(inverse, [_BERNOULLI[n] for n in (2, 4, 6)])) / x
    return op.Where(reflected, -total, total)


@lowers(aten.polygamma, promote=INT_TO_FLOAT, widen=True)
def polygamma(n: int, self: Value) -> Value:
    if n < 2:
        return _trigamma(self) if n else digamma(self)
    # Eager takes the factorial from its rounded logarithm.
    factorial = op.Exp(constant(math.lgamma(n + 1), self.dtype).to(DOUBLE)).to(self.dtype)
    return zeta(constant(n + 1, DOUBLE), self.to(DOUBLE)).to(self.dtype) * (factorial if n % 2 else -factorial)


def _tail_by_iteration(a: Value, x: Value, lower: Value) -> Value:
    """P by its power series where `lower` holds, else Q by Legendre's continued fraction; both from the far end."""
    largest = op.Max(op.ReduceMax(op.Where(a < _LARGE_SHAPE, a, 0), keepdims=0), 0)
    count = op.Floor(100 + 9 * op.Sqrt(largest))
    gap = x - a

    def step(index: Value, series: Value, fraction: Value) -> list[Value]:
        k = count - index.to(DOUBLE)
        return [1 + series * x / (a + k), gap + (2 * k - 1) - k * (k - a) / fraction]

    series, fraction = loop(count.to(INT64), [gap * 0, gap + (2 * count + 1)], step)
    return op.Exp(a * op.Log(x) - x - lgamma(a + 1)) * op.Where(lower, series, a / fraction)


def _tail_by_asymptotics(a: Value, x: Value, lower: Value) -> Value:
    """The same by Temme's uniform expansion, whose correction matters only where eta is small."""
    excess = (x - a) / a
    depth = op.Relu(excess - log1p(excess))
    eta = op.Min(op.Sqrt(2 * depth), 1) * op.Sign(excess)
    series = polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835]) - (1 / 540 + eta / 288) / a
    correction = op.Exp(-a * depth) / op.Sqrt(2 * math.pi * a) * series
    distance = with_sign_of(excess, op.Sqrt(a * depth))
    return erfc(op.Where(lower, -distance, distance)) / 2 + op.Where(lower, -correction, correction)


def _incomplete_gamma(a: Value, x: Value, *, upper: bool) -> Value:
    lower = (x < a + 1) | op.Equal(x, 0) | op.IsInf(a)
    tail = piecewise(
        ((a < 0) | (x < 0) | (op.Equal(a, x) & (op.Equal(a, 0) | op.IsInf(a))), math.nan),
        (op.Equal(a, 0), op.Where(x > 0, lower.to(DOUBLE), math.nan)),
        (op.Equal(x, 0) | op.IsInf(a) | op.IsInf(x), 0),
        (a < _LARGE_SHAPE, _tail_by_iteration(a, x, lower)),
        otherwise=_tail_by_asymptotics(a, x, lower),
    )
    return op.Where(lower, 1 - tail, tail) if upper else op.Where(lower, tail, 1 - tail)


lowers(aten.igamma, prims.igamma, promote=INT_TO_FLOAT)(in_float64(functools.partial(_incomplete_gamma, upper=False)))
lowers(aten.igammac, prims.igammac, promote=INT_TO_FLOAT)(in_float64(functools.partial(_incomplete_gamma, upper=True)))
