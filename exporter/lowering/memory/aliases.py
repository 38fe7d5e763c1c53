"""Storage and aliases. A storage has one current ONNX value; an alias is a recipe for reading a part of it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from exporter.lowering import geometry
from exporter.program.tensors import TensorType, Variable
from onnx_ops.core import Complex, Tensor, Unsupported, Value, partwise
from onnx_ops.ops.view_scatter import element_numbers, put_elements

Put = Callable[[Any, Any], Tensor]  # (the parent's old value, the alias's new one) to the parent's new


@dataclasses.dataclass(frozen=True)
class View:
    """How an alias follows from its parent."""

    get: Callable[[Any], Any]
    put: Put | None = None
    reinterprets: bool = False  # it changes the numbers, not just their places


next_version = itertools.count(1).__next__  # never the same twice, as the sides of an If start from one state
SAME = View(lambda whole: whole, lambda _, part: part)


@dataclasses.dataclass(eq=False)
class Memory:
    value: Tensor  # the contents, in the shape of the root alias
    version: int = 0
    is_addressed: bool = False  # read by position in memory, as `as_strided` does
    # Storages that eager makes one with this at some dynamic sizes, each with a test that gives the reason if so.
    may_alias: list[tuple[Memory, Callable[[], str | None]]] = dataclasses.field(default_factory=list)
    hazards: list[Callable[[], str | None]] = dataclasses.field(default_factory=list)


class Alias:
    """One tensor of the program. `variable` has its dtype, sizes, strides and offset."""

    __slots__ = ("_value", "_version", "parent", "storage", "variable", "view")

    def __init__(self, variable: Variable, storage: Memory, value: Tensor, parent: Alias | None, view: View) -> None:
        self.variable, self.storage, self.parent, self.view = variable, storage, parent, view
        self._value, self._version = value, storage.version

    @classmethod
    def fresh(cls, value: Tensor, variable: Variable) -> Alias:
        return cls(variable, Memory(value), value, None, SAME)

    def viewed(self, variable: Variable, view: View = SAME, value: Tensor | None = None) -> Alias:
        return Alias(variable, self.storage, view.get(self.read()) if value is None else value, self, view)

    @property
    def type(self) -> TensorType:
        return self.variable.type

    @property
    def root(self) -> Alias:
        return self.lineage()[0]

    def read(self) -> Tensor:
        storage = self.storage
        while storage.hazards:
            if reason := storage.hazards.pop()():
                raise Unsupported(reason)
        if self._version != storage.version:
            for alias in self.lineage():
                if alias._version != storage.version:
                    alias._value = storage.value if alias.parent is None else alias.view.get(alias.parent._value)
                    alias._version = storage.version
        return self._value

    def can_be_undone(self) -> bool:
        """Whether `write` can follow this alias's views back. Element numbers do not survive a reinterpretation."""
        if geometry.overlaps_itself(self.root.type):  # the storage's value would hold one place twice
            return False
        views = [alias.view for alias in self.lineage()]
        first_by_number = next((index for index, view in enumerate(views) if view.put is None), len(views))
        return not any(view.reinterprets for view in views[first_by_number:])

    def write(self, value: Tensor, *, is_uniform: bool = False) -> None:
        """Give every element a new value. `is_uniform` says that elements in one place get the same one."""
        lineage = self.lineage()
        for alias in lineage:
            alias.read()
        chain = [alias for alias in lineage if alias.parent is None or alias.view is not SAME]
        if not is_uniform and any(alias.view.put is None for alias in chain) and geometry.overlaps_itself(self.type):
            raise Unsupported(
                "it writes to a view whose elements share memory, so eager's result depends on their order"
            )
        end = next((index for index, alias in enumerate(chain) if alias.view.put is None), len(chain))
        written = _put_by_number(chain[end - 1]._value, chain[end:], value) if chain[end:] else value
        for parent, alias in reversed(list(itertools.pairwise(chain[:end]))):
            assert alias.view.put is not None
            written = alias.view.put(parent._value, written)
        self.storage.value = written
        self.storage.version = next_version()
        self._value, self._version = value, self.storage.version
        for other, hazard in self.storage.may_alias:
            other.hazards.append(hazard)

    def lineage(self) -> list[Alias]:
        lineage = [self]
        while (parent := lineage[-1].parent) is not None:
            lineage.append(parent)
        return lineage[::-1]


def _put_by_number(whole: Tensor, stretch: list[Alias], part: Tensor) -> Tensor:
    """Number the elements, take the same views of the numbers, and scatter to those."""
    numbers: Value = element_numbers(whole.real if isinstance(whole, Complex) else whole)
    for alias in stretch:
        numbers = alias.view.get(numbers)
    return partwise(lambda old, new: put_elements(old, numbers, new), whole, part)
