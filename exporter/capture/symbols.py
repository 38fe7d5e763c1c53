"""The symbols of a traced program: their names, and what the trace assumed about them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from exporter.capture.examples import Input, sizes_of
from exporter.errors import CaptureError
from exporter.interface import Assumption, Axis
from exporter.torch_internals import PythonPrinter, original_expression

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


class Symbols:
    def __init__(self, shape_env: Any, inputs: Sequence[Input], fakes: Sequence[Any]) -> None:
        self.shape_env = shape_env
        self._dynamic = [
            (one, index, axis, sizes_of(fake)[index])
            for one, fake in zip(inputs, fakes, strict=True)
            for index, axis in one.axes.items()
        ]
        self._assumed: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._labels: dict[Any, int | str] = {}
        for one, index, axis, size in sorted(self._dynamic, key=lambda entry: entry[2].name is None):
            if (expression := expression_of(size)).is_Symbol:
                self._names.setdefault(expression.name, axis.name or f"{one.name}_dim{index}")

    def label(self, size: Any) -> int | str:
        """A size as a shape in the file holds it."""
        if isinstance(size, int):
            return size
        return self.label_of(size.node.expr)

    def label_of(self, expression: Any) -> int | str:
        if expression not in self._labels:
            self._labels[expression] = int(expression) if expression.is_Integer else self._text(expression)
        return self._labels[expression]

    def input_shape(self, one: Input, fake: Any) -> list[int | str]:
        return [
            (index in one.axes and one.axes[index].name) or self.label(size)
            for index, size in enumerate(sizes_of(fake))
        ]

    def axes(self) -> tuple[Axis, ...]:
        axes: dict[str, Axis] = {}
        for _, _, axis, size in self._dynamic:
            declared = axis.root or axis
            if declared.name or expression_of(size).is_Symbol:
                name = declared.name or str(self.label(size))
                axes.setdefault(name, Axis(name, declared.min, declared.max))
        return tuple(axes.values())

    def assumptions(self) -> tuple[Assumption, ...]:
        found = dict(self._assumed)
        for _, _, axis, size in self._dynamic:
            if axis.name and not axis.root and axis.name.isidentifier() and axis.name != self.label(size):
                found.setdefault(f"{axis.name} == {self.label(size)}", self._replaced_at(size))
        for guard in self.shape_env.guards:
            condition = self.shape_env.replace(guard.expr)
            symbols = getattr(condition, "free_symbols", ())
            if symbols and all(symbol.name in self._names for symbol in symbols) and not _is_routine(condition):
                found.setdefault(self._text(condition), str(guard.sloc))
        return tuple(Assumption(*entry) for entry in found.items())

    def fixed_axes(self) -> Iterator[tuple[str, int, str]]:
        """The axes that had to be dynamic but are not: a description, the size, and the line that fixed it."""
        for one, index, axis, size in self._dynamic:
            expression, name = expression_of(size), f" ({axis.name!r})" if axis.name else ""
            if axis.may_be_fixed:
                continue
            if expression.is_number:
                yield f"axis {index}{name} of input {one.name!r}", int(expression), self._replaced_at(size)
            elif guard := next((g for g in self.shape_env.guards if _pins(g.expr, expression, one.size(index))), None):
                yield f"axis {index}{name} of input {one.name!r}", one.size(index), str(guard.sloc)

    def check_still_dynamic(self) -> None:
        for axis, size, source in self.fixed_axes():
            raise CaptureError(
                f"{axis} is marked dynamic, but the model fixes its size to {size}"
                + (f"\n    at {source}" if source else "")
                + "\nLeave the axis out of the dynamic ones, or make the code take the size from the tensor's shape."
            )

    def check_example_fits(self) -> None:
        """The trace may have run at larger sizes, and found equal two axes that in the example are not."""
        sizes: dict[Any, int] = {}
        for one, index, _, size in self._dynamic:
            if sizes.setdefault(expression_of(size), one.size(index)) != one.size(index):
                raise CaptureError(f"the model needs axis {index} of {one.name!r} to equal {self.label(size)!r}")

    def assume_not_one(self, size: Any, source: str) -> bool:
        """Note that a result's rank holds only while this size is not 1. False if the example says otherwise."""
        expression = expression_of(size)
        least = {expression_of(each): max(axis.min, 1) for _, _, axis, each in self._dynamic}
        if not (bound := sympy.sympify(expression.xreplace(least))).is_number or bound <= 1:
            self._assumed.setdefault(f"{self.label(size)} != 1", source)
        return expression.xreplace({expression_of(each): one.size(at) for one, at, _, each in self._dynamic}) != 1

    def _replaced_at(self, size: Any) -> str:
        symbol = original_expression(size) if isinstance(size, SYMBOLIC) else None
        places = self.shape_env.replacements_slocs
        for _ in places:  # follow a chain such as `a = b`, `b = 4` to its end
            if self.shape_env.replacements.get(symbol) not in places:
                break
            symbol = self.shape_env.replacements[symbol]
        final = self.shape_env.replacements.get(symbol)
        guards = [guard for guard in self.shape_env.guards if guard.expr.is_Equality and guard.expr.rhs == final]
        return str(places.get(symbol, "")) or (str(guards[0].sloc) if guards else "")

    def _text(self, expression: Any) -> str:
        if expression.is_Symbol and expression.name in self._names:
            return self._names[expression.name]
        try:
            text = PythonPrinter().doprint(expression)
        except (NotImplementedError, TypeError, AssertionError):
            text = str(expression)
        return re.sub(r"\b(?:s|u|zuf|zf)\d+\b", self._rename, text)

    def _rename(self, symbol: re.Match[str]) -> str:
        name = self._names.get(symbol[0], f"size_{symbol[0]}")
        return name if name.isidentifier() else f"({name})"


def _pins(condition: Any, size: Any, example: int) -> bool:
    """Whether a guard such as `2 * n == 2` or `n // 2 == 5` holds a size in place, though its symbol remains.

    One such as `ceil(n / 64) == 1` does not count: PyTorch adds it for any axis that has size 1 in the example.
    """
    if not condition.is_Equality or condition.free_symbols != {size}:
        return False
    if (condition.lhs - condition.rhs).is_polynomial(size) or condition.rhs.is_Float:
        return True
    if "Mod" in str(condition) or not any(side.is_number and side > 1 for side in condition.args):
        return False
    return not any(condition.subs(size, factor * (example + 1)) for factor in (2, 64))


def _is_routine(condition: Any) -> bool:
    """Whether a guard only says that a size is not tiny or not absurd, as PyTorch's own shape rules ask."""
    if not condition.is_Relational:
        return False
    sides = condition.lhs, condition.rhs
    if any(side.is_number and abs(side) >= 2**31 - 1 for side in sides):
        return True
    if "Mod" in str(condition):
        return False
    if condition.is_Equality:
        return any(
            type(side).__name__ == "Max" and set(side.args) == {1, other} for side, other in (sides, sides[::-1])
        )
    if isinstance(condition, sympy.Ne):
        return any(side in (0, 1) for side in sides)
    return bool(condition.lts.is_number and 0 <= condition.lts <= (2 if "=" in condition.rel_op else 1))
