"""The inputs as variables, with a symbol for each dynamic axis."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from exporter.capture.inputs.axes import DynamicAxis
from exporter.capture.inputs.examples import Input, sizes_of
from exporter.capture.inputs.forms import ExampleItems
from exporter.capture.weights import type_of
from exporter.errors import InvalidInputError
from exporter.interface.metadata import Axis
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.facts import Facts
from exporter.program.symbols import Symbols
from exporter.program.tensors import RAGGED, ListVariable, TensorType, Variable


@dataclasses.dataclass(frozen=True)
class FixedAxis:
    input: Input
    index: int
    source: str  # the line that fixed it

    def __str__(self) -> str:
        if self.input.is_derived:
            return f"the length of {self.input.name.rpartition('_')[0]!r}"
        name = self.input.axes[self.index].name
        return f"axis {self.index}{f' ({name!r})' if name else ''} of input {self.input.name!r}"


class InputSymbols:
    def __init__(self, symbols: Symbols, inputs: Sequence[Input]) -> None:
        self._symbols, self._inputs = symbols, inputs
        self._by_name: dict[str, Expr] = {}
        self.axes: list[Axis] = []
        self._sizes = [[self._size(given, index) for index in range(len(sizes_of(given.example)))] for given in inputs]
        self.operands = [_operand(given, sizes) for given, sizes in zip(inputs, self._sizes, strict=True)]

    def fixed_axes(self, stated: Mapping[Expr, str]) -> list[FixedAxis]:
        """The dynamic axes that these conditions leave just one size."""
        facts, fixed = Facts(self._symbols.scope.facts.declared), dict[tuple[str, int], FixedAxis]()
        for condition, source in stated.items():
            facts.assume(condition)
            for given, index, size in self._dynamic() if condition.op in ("zero", "eq") or facts.replacements else ():
                if not isinstance(facts.simplified(size), Expr) or _pins(condition, size, given.size(index), facts):
                    fixed.setdefault((given.name, index), FixedAxis(given, index, source))
        return list(fixed.values())

    def optional_axes_in(self, numbers: Iterable[object]) -> list[FixedAxis]:
        symbols = ex.symbols_in(numbers)
        found = ((given, index) for given, index, size in self._dynamic() if not symbols.isdisjoint(size.symbols))
        return [FixedAxis(given, index, "") for given, index in found if given.axes[index].may_be_fixed]

    def _dynamic(self) -> Iterator[tuple[Input, int, Expr]]:
        for given, sizes in zip(self._inputs, self._sizes, strict=True):
            yield from ((given, index, size) for index, size in enumerate(sizes) if isinstance(size, Expr))

    def _size(self, given: Input, index: int) -> Size:
        example = given.size(index)
        if isinstance(given.example, ExampleItems):
            return RAGGED if index in given.axes or index in given.example.varying else example
        if (axis := given.axes.get(index)) is None:
            return example
        if not (axis.root and axis.from_root):
            return self._symbol(axis.name or f"{given.name}_dim{index}", axis, example)
        start, step = axis.from_root(0), axis.from_root(1) - axis.from_root(0)
        size = start + step * self._symbol(str(axis.root.name), axis.root, (example - start) // step)
        assert isinstance(size, Expr)
        self._symbols.printer.name(size, str(axis.name))
        return size

    def _symbol(self, name: str, axis: DynamicAxis, example: int) -> Expr:
        if name not in self._by_name:
            low, high = axis.min if example >= 0 else -math.inf, math.inf if axis.max is None else axis.max
            self._by_name[name] = self._symbols.new(name, int, min(max(example, 2), high), (low, high))
            self._symbols.example_axes[self._by_name[name]] = example
            self.axes.append(Axis(name, axis.min, axis.max))
        if self._symbols.example_axes[self._by_name[name]] != example:
            raise InvalidInputError(f"the example's axis {name!r} does not have the size that its name says")
        return self._by_name[name]


def _pins(condition: Expr, size: Expr, example: int, facts: Facts) -> bool:
    """Whether an equality such as `n // 2 == 5` leaves an axis next to no sizes, though more than one."""
    if condition.symbols != {size} or condition.op not in ("zero", "eq"):
        return False
    return condition.op == "eq" or facts.bounds(size)[1] < 2 * example <= facts.declared[size][1]


def _operand(given: Input, sizes: Sequence[Size]) -> Variable | Size:
    if isinstance(given.example, ExampleItems):
        item = given.example[0]
        return ListVariable(TensorType.dense(item.shape, item.dtype, item.device)._replace(shape=tuple(sizes)))
    if not isinstance(given.example, torch.Tensor):
        return sizes[0]
    example = type_of(given.example)._replace(is_conj=False, is_neg=False)
    if not given.axes:
        return Variable(example)
    # The example's order in memory, with its gaps and repeats.
    strides: list[Size] = [0] * example.rank
    step: Size = 1
    expected = 1
    for axis in reversed(range(example.rank) if given.example.is_contiguous() else example.memory_order()):
        size, stride = given.example.shape[axis], given.example.stride(axis)
        if stride or size < 2:
            strides[axis] = step if stride == expected or size < 2 or given.example.is_contiguous() else 2 * step
            step, expected = strides[axis] * sizes[axis], stride * size if size > 1 else expected
    return Variable(example._replace(shape=tuple(sizes), strides=tuple(strides)))
