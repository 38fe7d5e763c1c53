"""Orthogonal polynomials, by their three-term recurrences. The degree may differ from element to element."""

from collections.abc import Callable

from onnx_ops.core import INT64, INT_TO_FLOAT, Value, aten, loop, lowers, op

Recurrence = Callable[[Value, Value, Value], Value]  # from k and the polynomials of degrees k and k - 1, the next


def _member(degree: Value, linear: Value, following: Recurrence) -> Value:
    """The member of a family that starts with 1 and `linear`. A negative degree gives 0."""
    degree = op.Expand(degree.to(INT64), op.Shape(linear))

    def step(index: Value, current: Value, previous: Value) -> list[Value]:
        k = index + 1
        return [op.Where(degree > k, following(k.to(linear.dtype), current, previous), current), current]

    ones = (degree >= 0).to(linear.dtype)
    count = op.ReduceMax(op.Relu(degree.to(linear.dtype)), keepdims=0)
    return loop(op.Relu(count - 1).to(INT64), [op.Where(degree > 0, linear, ones), ones], step)[0]


def _register_chebyshev(kind: str, linear: Callable[[Value], Value]) -> None:
    @lowers(f"aten.special_chebyshev_polynomial_{kind}", promote=INT_TO_FLOAT)
    def chebyshev(x: Value, n: Value) -> Value:
        return _member(n, linear(x), lambda k, current, previous: (x + x) * current - previous)

    @lowers(f"aten.special_shifted_chebyshev_polynomial_{kind}", promote=INT_TO_FLOAT)
    def shifted_chebyshev(x: Value, n: Value) -> Value:
        return chebyshev(x + x - 1, n)


_register_chebyshev("t", lambda x: x)
_register_chebyshev("u", lambda x: x + x)
_register_chebyshev("v", lambda x: x + x - 1)
_register_chebyshev("w", lambda x: x + x + 1)


@lowers(aten.special_hermite_polynomial_h, promote=INT_TO_FLOAT)
def hermite_h(x: Value, n: Value) -> Value:
    return _member(n, x + x, lambda k, current, previous: (x + x) * current - (k + k) * previous)


@lowers(aten.special_hermite_polynomial_he, promote=INT_TO_FLOAT)
def hermite_he(x: Value, n: Value) -> Value:
    return _member(n, x, lambda k, current, previous: x * current - k * previous)


@lowers(aten.special_laguerre_polynomial_l, promote=INT_TO_FLOAT)
def laguerre(x: Value, n: Value) -> Value:
    return _member(n, 1 - x, lambda k, current, previous: ((k + k + (1 - x)) * current - k * previous) / (k + 1))


@lowers(aten.special_legendre_polynomial_p, promote=INT_TO_FLOAT)
def legendre(x: Value, n: Value) -> Value:
    return _member(n, x, lambda k, current, previous: ((k + k + 1) * x * current - k * previous) / (k + 1))
