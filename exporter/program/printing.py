"""Symbolic numbers as Python expressions over the axes' names."""

from __future__ import annotations

from collections.abc import Mapping

from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Number
from exporter.program.functions import FUNCTIONS

Text = tuple[str, int]  # with how tightly it binds

_CHOICE, _OR, _AND, _COMPARISON, _SUM, _PRODUCT, _ATOM = range(7)
_LONGEST = 120  # a longer expression gets a name, as its text can grow exponentially
_BINDINGS = {**dict.fromkeys("+-", _SUM), **dict.fromkeys(("*", "/", "//", "%"), _PRODUCT)}


class Printer:
    def __init__(self) -> None:
        self._texts: dict[Expr, Text] = {}

    def name(self, expression: Expr, name: str) -> None:
        self._texts[expression] = name, _ATOM if name.isidentifier() else _CHOICE

    def text(self, number: Number) -> str:
        return self._text(number)[0]

    def _text(self, number: Number) -> Text:
        if not isinstance(number, Expr):
            return repr(number), _SUM if number < 0 else _ATOM
        return ex.fold(number, self._shortened, self._texts)

    def _within(self, number: Number, binding: int) -> str:
        text, own = self._text(number)
        return text if own >= binding else f"({text})"

    def _shortened(self, expression: Expr) -> Text:
        text = self._printed(expression)
        return text if len(text[0]) <= _LONGEST or expression.kind is bool else (f"size_{expression.serial}", _ATOM)

    def _printed(self, expression: Expr) -> Text:
        op, args = expression.op, expression.args
        if op == "eq" and args[0] is args[1]:
            return f"not isnan({self.text(args[0])})", _AND
        if op in FUNCTIONS and (sign := FUNCTIONS[op].sign):
            binding = _BINDINGS.get(sign, _COMPARISON)
            return f"{self._within(args[0], binding)} {sign} {self._within(args[1], binding + 1)}", binding
        match op:
            case "sum":
                return self._sum(ex.terms_of(expression))
            case "zero" | "nonnegative":
                return self._comparison(args[0], "==" if op == "zero" else ">=")
            case "not" if args[0].op in ("zero", "nonnegative"):
                return self._comparison(args[0].args[0], "!=" if args[0].op == "zero" else "<")
            case "not" if args[0].op == "and":
                return " or ".join(self._within(ex.negate(part), _AND) for part in args[0].args), _OR
            case "not":
                return f"not {self._within(args[0], _COMPARISON)}", _AND
            case "and":
                return " and ".join(self._within(part, _AND) for part in args), _AND
            case "where":
                condition, first, second = (self._within(arg, _OR) for arg in args)
                return f"{first} if {condition} else {second}", _CHOICE
        return f"{op}({', '.join(map(self.text, args))})", _ATOM

    def _comparison(self, number: Expr, sign: str) -> Text:
        terms = ex.terms_of(number)
        if sign in ("==", "!=") and (remainder := self._remainder(terms)):
            return f"{remainder[0]} {sign} {remainder[1]}", _COMPARISON
        left = {monomial: c for monomial, c in terms.items() if c > 0 and monomial}
        right = {monomial: -c for monomial, c in terms.items() if monomial not in left}
        if sign == "<" and list(right) == [()]:
            sign, right = "<=", {(): right[()] - 1}
        if sign == "==" and len(left) > 1 == len(right) and () not in right:
            left, right = right, left
        return f"{self._sum(left)[0]} {sign} {self._sum(right)[0]}", _COMPARISON

    def _remainder(self, terms: Mapping[ex.Monomial, int]) -> tuple[str, str] | None:
        """`8*(n // 8) - n + 1 == 0` reads better as `n % 8 == 1`."""
        (atom, *more), factor = next(iter(terms.items()))
        if more or atom.op != "floordiv" or atom.args[1] != factor:
            return None
        value = ex.from_terms(dict(terms)) + atom.args[0] % factor
        return None if isinstance(value, Expr) else (f"{self._within(atom.args[0], _PRODUCT)} % {factor}", str(value))

    def _sum(self, terms: Mapping[ex.Monomial, int]) -> Text:
        text = ""
        oldest_first = reversed(list(terms.items()))
        for monomial, c in sorted(oldest_first, key=lambda term: (not term[0], term[1] < 0)):
            binding = _ATOM if len(monomial) > 1 or abs(c) != 1 or (c < 0 and not text) else _PRODUCT
            factors = [self._within(atom, binding) for atom in reversed(monomial)]
            product = "*".join(factors if abs(c) == 1 and factors else [str(abs(c)), *factors])
            text += f" {'-' if c < 0 else '+'} {product}" if text else f"-{product}" if c < 0 else product
        return text or "0", _PRODUCT if len(terms) == 1 and not text.startswith("-") else _SUM
