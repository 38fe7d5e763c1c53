"""Symbolic numbers with Python's meaning. Constants are plain numbers, and equal expressions are one object.

An int is kept as a polynomial over atoms: symbols, and calls such as `n // 8`. Floats get no algebra, since it would
change their rounding.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from exporter.program.functions import FUNCTIONS, ROUNDINGS
from exporter.program.functions import MATH as MATH

Result = TypeVar("Result")


class InternTable:
    """Owns the expressions of one program."""

    def __init__(self) -> None:
        self.example_axes: dict[Expr, int] = {}  # the inputs' dynamic axes, with their sizes in the example
        self.defaults: dict[Expr, float] = {}  # a value for each symbol, where a sample has none
        self._interned: dict[Hashable, Expr] = {}

    @property
    def next_serial(self) -> int:
        return len(self._interned)

    def intern(self, op: str, args: tuple[Hashable, ...], kind: type) -> Expr:
        key = op, args, tuple(map(type, args))
        if (found := self._interned.get(key)) is None:
            found = self._interned[key] = Expr(self, op, args, kind, self.next_serial)
        return found


class Expr:
    """A "symbol" with its name, a "sum" with its terms, or one of `FUNCTIONS` with its operands."""

    __slots__ = ("args", "kind", "op", "operands", "serial", "symbols", "table")

    def __init__(self, table: InternTable, op: str, args: tuple[Any, ...], kind: type, serial: int) -> None:
        self.table, self.op, self.args, self.kind, self.serial = table, op, args, kind, serial
        parts = (atom for monomial, _ in args for atom in monomial) if op == "sum" else args
        self.operands: tuple[Expr, ...] = tuple(dict.fromkeys(part for part in parts if isinstance(part, Expr)))
        self.symbols: frozenset[Expr] = frozenset([self] if op == "symbol" else symbols_in(self.operands))

    def __add__(self, other: Number) -> Size:
        return add(self, other)

    def __radd__(self, other: Number) -> Size:
        return add(other, self)

    def __sub__(self, other: Number) -> Size:
        return subtract(self, other)

    def __rsub__(self, other: Number) -> Size:
        return subtract(other, self)

    def __mul__(self, other: Number) -> Size:
        return multiply(self, other)

    def __rmul__(self, other: Number) -> Size:
        return multiply(other, self)

    def __floordiv__(self, other: Number) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Number) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Number) -> Size:
        return remainder(self, other)

    def __rmod__(self, other: Number) -> Size:
        return remainder(other, self)

    def __neg__(self) -> Size:
        return multiply(-1, self)

    def __ge__(self, other: Number) -> Condition:
        return at_most(other, self)

    def __le__(self, other: Number) -> Condition:
        return at_most(self, other)

    def __gt__(self, other: Number) -> Condition:
        return less(other, self)

    def __lt__(self, other: Number) -> Condition:
        return less(self, other)

    def __bool__(self) -> bool:
        raise TypeError("a symbolic number has no truth value")


Size: TypeAlias = int | Expr
Condition: TypeAlias = bool | Expr
Number: TypeAlias = bool | int | float | Expr
Monomial: TypeAlias = tuple[Expr, ...]  # atoms, the newest first; () for the constant
Terms: TypeAlias = dict[Monomial, int]


def kind_of(number: Number) -> type:
    return number.kind if isinstance(number, Expr) else type(number)


def symbols_in(numbers: Iterable[object]) -> set[Expr]:
    return {symbol for number in numbers if isinstance(number, Expr) for symbol in number.symbols}


def is_from_elements(number: Number) -> bool:
    """Then an int may be too large for a float to hold, which sizes and counts are not."""
    return any(symbol.kind is int and symbol.args[0].startswith("item") for symbol in symbols_in([number]))


def by_age(expressions: Iterable[Expr]) -> list[Expr]:
    """A set's order changes from run to run, and a file must not."""
    return sorted(expressions, key=_serial)


def call(op: str, *operands: Number) -> Any:
    """One of `FUNCTIONS`, with no simplification but for constants."""
    symbolic = next((operand for operand in operands if isinstance(operand, Expr)), None)
    if symbolic is None:
        return FUNCTIONS[op].compute(*operands)
    return symbolic.table.intern(op, operands, FUNCTIONS[op].kind or _widest_kind(operands[op == "where" :]))


def terms_of(number: Number) -> Terms:
    if not isinstance(number, Expr):
        return {(): int(number)} if number else {}
    if number.kind is bool:
        return terms_of(where(number, 1, 0))
    return dict(number.args) if number.op == "sum" else {(number,): 1}


def from_terms(terms: Terms) -> Size:
    ordered = sorted((term for term in terms.items() if term[1]), key=lambda term: _rank(term[0]), reverse=True)
    if not ordered or not ordered[0][0]:
        return terms.get((), 0)
    leading, coefficient = ordered[0]
    if len(ordered) == 1 and len(leading) == 1 and coefficient == 1:
        return leading[0]
    return leading[0].table.intern("sum", tuple(ordered), int)


def primitive(number: Expr) -> tuple[int, Expr, int]:
    """`(factor, rest, constant)` with `number = factor * rest + constant`, the same `rest` for all such multiples."""
    terms = terms_of(number)
    constant = terms.pop((), 0)
    factor = math.gcd(*terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
    rest = from_terms({monomial: c // factor for monomial, c in terms.items()})
    assert isinstance(rest, Expr)
    return factor, rest, constant


def add(first: Any, second: Number) -> Any:
    if _has_float(first, second):
        return call("add", first, second)
    terms = terms_of(first)
    for monomial, coefficient in terms_of(second).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def subtract(first: Any, second: Number) -> Any:
    return call("sub", first, second) if _has_float(first, second) else add(first, multiply(-1, second))


def multiply(first: Number, second: Number) -> Any:
    if _has_float(first, second):
        return call("mul", first, second)
    terms: Terms = {}
    others = terms_of(second).items()
    for left, a in terms_of(first).items():
        for right, b in others:
            monomial = tuple(sorted(left + right, key=_serial, reverse=True)) if left and right else left or right
            terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


def floor_divide(dividend: Any, divisor: Any) -> Any:
    if _has_float(dividend, divisor) or not (isinstance(dividend, Expr) or isinstance(divisor, Expr)):
        return call("floordiv", dividend, divisor)
    if isinstance(divisor, Expr):
        quotient = _exact_quotient(dividend, divisor)
        return call("floordiv", dividend, divisor) if quotient is None else quotient
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    terms = terms_of(dividend)
    whole = from_terms({m: c // divisor for m, c in terms.items() if c % divisor == 0 or not m})
    rest = dividend - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    factor, part, constant = primitive(rest)
    if factor < 0:
        return whole - floor_divide(divisor - 1 - rest, divisor)
    common = math.gcd(factor, divisor)
    factor, constant, divisor = factor // common, constant // common, divisor // common
    if factor == 1 and part.op == "floordiv" and type(inner := part.args[1]) is int:
        return whole + floor_divide(part.args[0] + constant * inner, inner * divisor)
    return whole + call("floordiv", factor * part + constant, divisor)


def remainder(dividend: Any, divisor: Any) -> Any:
    """In terms of the quotient, so that `n + -n % 8` is seen to be a multiple of 8."""
    if _has_float(dividend, divisor) or isinstance(divisor, Expr):
        is_exact = not _has_float(dividend, divisor) and _exact_quotient(dividend, divisor) is not None
        return 0 if is_exact else call("mod", dividend, divisor)
    is_rounded = isinstance(dividend, Expr) and dividend.op in ROUNDINGS and dividend.args[0].op != "fmod"
    if is_rounded and abs(divisor) < 2**52 and float in map(kind_of, dividend.symbols):
        # A tensor's value may be beyond 64 bits. An even modulus keeps the way in which halves round.
        dividend = call(dividend.op, call("fmod", dividend.args[0], 2.0 * divisor))
    return dividend - divisor * floor_divide(dividend, divisor)


def power(base: Number, exponent: Number) -> Any:
    if not isinstance(base, Expr) and not isinstance(exponent, Expr):
        return base**exponent
    if kind_of(base) is int and type(exponent) is int and 0 <= exponent <= 8:
        return functools.reduce(multiply, [base] * exponent, 1)
    return call("pow", base, exponent)


def rounded(op: str, number: Number) -> Any:
    """`floor`, `ceil`, `trunc` or `round`."""
    if kind_of(number) is not float:
        return add(number, 0)
    if isinstance(number, Expr) and number.op == "float" and not is_from_elements(number):
        return number.args[0]
    if isinstance(number, Expr) and number.op == "mul" and not _has_float(*(factors := [*map(_whole, number.args)])):
        return multiply(*factors)
    if isinstance(number, Expr) and number.op == "truediv" and op in ("floor", "ceil"):
        top, bottom = map(_whole, number.args)
        if not _has_float(top, bottom):
            return top // bottom if op == "floor" else -(-top // bottom)
    return call(op, number)


def to_float(number: Any) -> Any:
    return number if kind_of(number) is float else call("float", add(number, 0))


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def broadcast(*sizes: Size) -> Size:
    """The size of a broadcast result, which is right whichever of the sizes are 1."""
    flat = (part for size in sizes for part in _operands_of("broadcast", size))
    distinct = [size for size in dict.fromkeys(flat) if size != 1] or [1]
    fixed = next((size for size in distinct if isinstance(size, int)), None)
    return fixed if fixed is not None else distinct[0] if len(distinct) == 1 else call("broadcast", *by_age(distinct))


def where(condition: Condition, first: Any, second: Any) -> Any:
    if not isinstance(condition, Expr):
        return first if condition else second
    if first is second or (type(first) is type(second) and first == second and str(first) == str(second)):  # -0.0
        return first
    if kind_of(first) is bool and kind_of(second) is bool:
        if first is True or second is True:
            return either(condition, second) if first is True else either(negate(condition), first)
        return either(both(condition, first), both(negate(condition), second))
    if condition.op == "not":
        return where(condition.args[0], second, first)
    return call("where", condition, first, second)


def equal(first: Number, second: Number) -> Condition:
    if _has_float(first, second):
        return call("eq", first, second)
    difference = subtract(first, second)
    if not isinstance(difference, Expr):
        return difference == 0
    factor, rest, constant = primitive(difference)
    return constant % factor == 0 and _compared("zero", rest, constant // factor)


def at_most(first: Number, second: Number) -> Condition:
    if _has_float(first, second):
        return call("le", first, second)
    difference = subtract(second, first)
    if not isinstance(difference, Expr):
        return difference >= 0
    factor, rest, constant = primitive(difference)
    if factor < 0:  # so that a comparison and its opposite share one expression
        return negate(at_most(difference, -1))
    return _compared("nonnegative", rest, constant // factor)


def less(first: Number, second: Number) -> Condition:
    return call("lt", first, second) if _has_float(first, second) else at_most(add(first, 1), second)


def truth(number: Any) -> Condition:
    return number if kind_of(number) is bool else negate(equal(number, 0))


@overload
def negate(condition: Expr) -> Expr: ...
@overload
def negate(condition: Condition) -> Condition: ...
def negate(condition: Condition) -> Condition:
    return condition.args[0] if isinstance(condition, Expr) and condition.op == "not" else call("not", condition)


def both(*conditions: Condition) -> Condition:
    parts = dict.fromkeys(
        part for condition in conditions for part in _operands_of("and", condition) if part is not True
    )
    if any(part is False or negate(part) in parts for part in parts):
        return False
    return call("and", *by_age(parts)) if len(parts) > 1 else next(iter(parts), True)


def either(*conditions: Condition) -> Condition:
    return negate(both(*map(negate, conditions)))


def fold(root: Expr, combine: Callable[[Expr], Result], memo: MutableMapping[Expr, Result]) -> Result:
    """`combine` for each expression that is not in `memo` yet, after its operands. Chains are too deep to recurse."""
    pending = [root]
    while root not in memo:
        if missing := [operand for operand in pending[-1].operands if operand not in memo]:
            pending += reversed(missing)
        elif (expression := pending.pop()) not in memo:
            memo[expression] = combine(expression)
    return memo[root]


def evaluate(number: object, values: MutableMapping[Expr, Any]) -> Any:
    """`values` has those of the symbols, and gains the others. What Python would raise on comes out as NaN."""

    def combine(expression: Expr) -> Any:
        if expression.op == "symbol":
            return expression.table.defaults[expression]
        if expression.op == "sum":
            return sum(c * math.prod([values[atom] for atom in monomial]) for monomial, c in expression.args)
        function = FUNCTIONS[expression.op].compute
        try:
            return function(*(values[arg] if isinstance(arg, Expr) else arg for arg in expression.args))
        except (ArithmeticError, ValueError):
            return math.nan

    return fold(number, combine, values) if isinstance(number, Expr) else number


def built(op: str, *operands: Number) -> Any:
    """One of `FUNCTIONS`, simplified."""
    return rounded(op, *operands) if op in ROUNDINGS else _BUILDERS.get(op, functools.partial(call, op))(*operands)


def rebuilt(expression: Expr, operands: MutableMapping[Expr, Any]) -> Any:
    """The same expression over other operands."""
    if all(operands[operand] is operand for operand in expression.operands):
        return expression
    if expression.op == "sum":
        return sum(c * math.prod([operands[atom] for atom in monomial]) for monomial, c in expression.args)
    try:
        return built(expression.op, *(operands[arg] if isinstance(arg, Expr) else arg for arg in expression.args))
    except (ArithmeticError, ValueError):
        return expression


_BUILDERS: dict[str, Callable[..., Number]] = {
    "zero": lambda number: equal(number, 0),
    "nonnegative": lambda number: at_most(0, number),
    "not": negate,
    "and": both,
    "where": where,
    "broadcast": broadcast,
    "floordiv": floor_divide,
    "mod": remainder,
}
_serial = operator.attrgetter("serial")


def _rank(monomial: Monomial) -> tuple[int, ...]:
    return tuple([atom.serial for atom in monomial])


def _has_float(first: Number, second: Number) -> bool:
    return kind_of(first) is float or kind_of(second) is float


def _widest_kind(numbers: Sequence[Number]) -> type:
    return float if float in map(kind_of, numbers) else int


def _whole(number: Number) -> Number:
    """A float as the int that it holds, if it plainly holds one."""
    if isinstance(number, Expr):
        return number.args[0] if number.op == "float" and not is_from_elements(number) else number
    return int(number) if float(number).is_integer() and abs(number) < 2**31 else number


def _operands_of(op: str, number: Number) -> Sequence[Any]:
    return number.args if isinstance(number, Expr) and number.op == op else [number]


def _compared(op: str, rest: Expr, constant: int) -> Condition:
    if rest.op == "where" and not any(isinstance(side, Expr) for side in rest.args[1:]):
        return where(rest.args[0], *(FUNCTIONS[op].compute(side + constant) for side in rest.args[1:]))
    return call(op, rest + constant)


def _exact_quotient(dividend: Size, divisor: Expr) -> Size | None:
    quotient: Size = 0
    leading, factor = next(iter(terms_of(divisor).items()))
    while dividend != 0:
        monomial, coefficient = next(iter(terms_of(dividend).items()))
        if coefficient % factor or any(monomial.count(atom) < leading.count(atom) for atom in leading):
            return None
        atoms = list(monomial)
        for atom in leading:
            atoms.remove(atom)
        term = from_terms({tuple(atoms): coefficient // factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient
