"""Patterns that read like the formula they match.

    x = Pattern()
    if found := (x * op.Sigmoid(1.702 * x)).match(value):
        ...  # found[x] is the value that stands for x

A bare `Pattern()` matches any value, and the same one wherever it recurs. A number matches a constant without axes, as
its dtype rounds it. Commutative ops match in either order. Attributes are not looked at, except by a condition on the
node, `when`. An `optional` op may be absent, with its first operand in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from exporter.graph.matching import made_by, number

Match = dict["Pattern", ir.Value]
_Condition = Callable[[ir.Node], bool]

_COMMUTATIVE = frozenset({"Add", "And", "Equal", "Max", "Min", "Mul", "Or"})


class Pattern:
    def __init__(
        self, op_type: str = "", *operands: Pattern | float, when: _Condition | None = None, optional: bool = False
    ) -> None:
        self._op_type, self._when, self._optional = op_type, when, optional
        self._orders = [operands, operands[::-1]] if op_type in _COMMUTATIVE else [operands]

    def match(self, value: ir.Value | None) -> Match | None:
        return next(self.matches(value), None)

    def matches(self, value: ir.Value | None, found: Match | None = None) -> Iterator[Match]:
        """Each way to match, in agreement with what has been `found`."""
        found = found or {}
        if value is None or found.get(self, value) is not value:
            return
        if not self._op_type:
            yield {**found, self: value}
        elif (node := made_by(value, self._op_type)) is not None and (self._when is None or self._when(node)):
            for operands in self._orders:
                if len(node.inputs) >= len(operands) and not any(node.inputs[len(operands) :]):
                    yield from _match_all(operands, node.inputs, {**found, self: value})
        if self._optional:
            yield from _match_all(self._orders[0][:1], [value], found)

    def __neg__(self) -> Pattern:
        return Pattern("Neg", self)

    def __add__(self, other: Pattern | float) -> Pattern:
        return Pattern("Add", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Pattern("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Pattern("Div", self, other)

    def __pow__(self, other: Pattern | float) -> Pattern:
        return Pattern("Pow", self, other)

    def __matmul__(self, other: Pattern) -> Pattern:
        return Pattern("MatMul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


class _Ops:
    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        return functools.partial(Pattern, op_type)


op = _Ops()


def variables(count: int) -> list[Pattern]:
    return [Pattern() for _ in range(count)]


def _match_all(patterns: Sequence[Pattern | float], values: Sequence[ir.Value | None], found: Match) -> Iterator[Match]:
    if not patterns:
        yield found
    elif isinstance(patterns[0], Pattern):
        for more in patterns[0].matches(values[0], found):
            yield from _match_all(patterns[1:], values[1:], more)
    elif _is_number(values[0], patterns[0]):
        yield from _match_all(patterns[1:], values[1:], found)


def _is_number(value: ir.Value | None, wanted: float) -> bool:
    if value is None or value.dtype is None or (actual := number(value)) is None:
        return False
    return bool(actual == (value.dtype.numpy().type(wanted).item() if value.dtype.is_floating_point() else wanted))
