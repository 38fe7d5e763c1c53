"""Tensors of one integer that a model computes from sizes, as with `torch.div(n, 4, rounding_mode="trunc")`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence

import torch

from exporter.program import expressions as ex
from exporter.program.expressions import Size
from exporter.program.facts import Facts
from exporter.program.overflow import LARGEST, Overflow
from exporter.program.statements import Block, Op, variables_in
from exporter.program.symbols import decide
from exporter.program.tensors import Storage, Variable

aten = torch.ops.aten


def _quotient(dividend: Size, divisor: Size, rounding_mode: str | None = "floor") -> Size | None:
    is_floor = rounding_mode == "floor" or (rounding_mode == "trunc" and decide(dividend >= 0))
    return dividend // divisor if is_floor and decide(divisor > 0) else None


_FORMULAS: dict[Hashable, Callable[..., Size | None]] = {
    aten.full: lambda _, value: value,
    aten.scalar_tensor: lambda value: value,
    **dict.fromkeys((aten.to, aten._to_copy, aten.clone), lambda value, *_: value),
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.rsub: lambda first, second: second - first,
    aten.mul: operator.mul,
    aten.floor_divide: _quotient,
    aten.div: _quotient,
}


class Scalars:
    """When the model uses one as a size, it gets the expression, and so all that is known about it."""

    def __init__(self, history: Sequence[tuple[Op, Block]], declared: Facts) -> None:
        self._history, self._facts = history, declared
        self._values: dict[Storage, Size] = {}

    def of(self, variable: Variable) -> Size | None:
        return self._values.get(variable.storage) if variable.dtype == torch.int64 else None

    def note(self, op: Op) -> None:
        for written in op.written:
            self._values.pop(written.storage, None)
        result = op.results
        if not (isinstance(result, Variable) and not result.rank and result.dtype == torch.int64) or op.written:
            return
        formula = _FORMULAS.get(packet := getattr(op.target, "overloadpacket", None))
        operands = [self.of(arg) if isinstance(arg, Variable) else arg for arg in op.args]
        if (
            formula is None
            or "alpha" in op.kwargs
            or any(operand is None or ex.kind_of(operand) is float for operand in operands)
        ):
            return
        options = {name: option for name, option in op.kwargs.items() if name == "rounding_mode"}
        is_binary_with_more = len(operands) > 2 and packet not in (aten.to, aten._to_copy)
        if not is_binary_with_more and (value := formula(*operands, **options)) is not None:
            value = ex.add(value, 0)
            if not self._may_wrap(value):
                self._values[result.storage] = value

    def _may_wrap(self, value: Size) -> bool:
        """A tensor's int does, and Python's does not."""
        if not isinstance(value, ex.Expr):
            return abs(value) > LARGEST
        overflow = Overflow(self._facts)
        overflow.note_shapes((axis,) for axis in value.table.example_axes)
        if overflow.may_overflow(value):  # a product of sizes is bounded if some tensor has them all
            overflow = Overflow(self._facts, overflow)
            overflow.note_shapes(
                tensor.shape for op, _ in self._history for tensor in variables_in([op.args, op.results])
            )
        return overflow.may_overflow(value)
