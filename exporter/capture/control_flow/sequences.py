"""Python sequences whose length is dynamic."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from exporter.capture.symbolic import SYMBOLIC, expect
from exporter.capture.traced import Traced
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program import lists
from exporter.program.expressions import Size
from exporter.program.symbols import SIZE, choose, maximum, minimum, same
from exporter.program.tensors import RAGGED, ListVariable, TensorType

NUMBERS = (bool, int, float, *SYMBOLIC)
_STAND_IN = torch.zeros((), dtype=torch.int64, device="meta")


class Undefined:
    """The value of a name that is not bound."""


UNDEFINED: Any = Undefined()


class DynamicSequence(list[Any]):
    """A list of one tensor in name only, so that PyTorch's argument parser hands it to the function mode."""

    def __init__(self, length: Any, item: Callable[[Any], Any]) -> None:
        super().__init__([_STAND_IN])
        self.length, self.item = length, item

    def frozen(self) -> DynamicSequence:
        return self

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __iter__(self) -> Iterator[object]:
        return map(self.frozen().item, range(len(self)))

    def __reversed__(self) -> Any:
        whole = self.frozen()
        return DynamicSequence(whole.length, lambda index: whole.item(whole.length - 1 - index))

    def __getitem__(self, key: Any) -> Any:
        tracer, whole = current_tracer(), self.frozen()
        length = tracer.operand(whole.length)
        if not isinstance(key, slice):
            return whole.item(tracer.wrapped(self._checked(key)))
        if key == slice(None, None, -1):
            return reversed(whole)
        start, stop = (_place(tracer.operand(end), length, n) for end, n in ((key.start, 0), (key.stop, length)))
        first, step = tracer.wrapped(start), key.step or 1
        expect(tracer.operand(step) > 0, "a sequence with a dynamic length can be sliced only forwards")
        count = (maximum(stop - start, 0) + tracer.operand(step) - 1) // tracer.operand(step)
        return DynamicSequence(tracer.wrapped(count), lambda index: whole.item(first + index * step))

    def _checked(self, key: object) -> Size:
        index, length = _index_in(key), current_tracer().operand(self.length)
        expect(ex.both(index < length, index >= -length), "the index is out of range")
        return choose(index < 0, index + length, index)

    def __add__(self, items: list[object]) -> TensorList:  # type: ignore[override]
        return (self.copy() if isinstance(self, TensorList) else TensorList(self)).__iadd__(items)

    def __radd__(self, items: list[object]) -> TensorList:
        return TensorList(items).__iadd__(self)

    def __repr__(self) -> str:
        return f"[{self.length} items]"


def dynamic_sequence(iterable: object) -> DynamicSequence | None:
    """Its items as they are now, if their number is dynamic."""
    if isinstance(iterable, Traced) and iterable.ndim and isinstance(iterable.shape[0], torch.SymInt):
        return DynamicSequence(iterable.shape[0], lambda index: iterable[index])
    if isinstance(iterable, DynamicSequence) and isinstance(iterable.length, torch.SymInt):
        return iterable.frozen()
    return None


def _refuse(name: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise TypeError(f"a list with a dynamic length has no {name}")

    return method


for _name in vars(list).keys() - vars(DynamicSequence).keys() - {"__new__", "__getattribute__", "__class_getitem__"}:
    if callable(getattr(list, _name)):
        setattr(DynamicSequence, _name, _refuse(_name))


def _index_in(key: object) -> Size:
    if isinstance(key, slice):
        raise TypeError("a slice of a list with a dynamic length cannot be changed")
    return current_tracer().operand(key.item() if isinstance(key, torch.Tensor) else key)


def _place(bound: Size | None, length: Size, default: Size) -> Size:
    return default if bound is None else choose(bound < 0, maximum(length + bound, 0), minimum(bound, length))


class TensorList(DynamicSequence):
    """A list of tensors, numbers, or tuples or dicts of those, which a branch or a loop changes."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        list.__init__(self, [_STAND_IN])
        self.length = 0
        self.variable: ListVariable = UNDEFINED
        self.last = UNDEFINED  # kept apart, as loops often read it
        self.has_last = True
        self.holds = UNDEFINED  # the items' type, with `int` for any number
        self.columns: list[TensorList] = UNDEFINED  # for items such as tuples, a list of each member
        self.extend(items)

    def append(self, item: object) -> None:
        self._insert(None, item)
        self.last, self.has_last = item, True

    def insert(self, index: object, item: object) -> None:
        self._insert(_place(_index_in(index), current_tracer().operand(self.length), 0), item)

    def pop(self, index: object = -1) -> object:
        item = self[index]
        del self[index]
        return item

    def clear(self) -> None:
        vars(self).update(vars(TensorList()))

    def reverse(self) -> None:
        vars(self).update(vars(TensorList(reversed(self))))

    def __setitem__(self, index: object, item: object) -> None:
        place = self._checked(index)
        self._erase(place)
        self._insert(place, item)

    def __delitem__(self, index: object) -> None:
        self._erase(self._checked(index))

    def _insert(self, place: Size | None, item: Any) -> None:
        holds = _kind_of(item)
        if self.holds not in (UNDEFINED, holds):
            raise TypeError("the items of a list with a dynamic length must be of one kind")
        if holds in (torch.Tensor, int):
            self._insert_tensor(place, item if holds is torch.Tensor else as_tensor(item))
        else:
            members = _members(item)
            columns = [TensorList() for _ in members] if self.columns is UNDEFINED else self.columns
            self.columns = [column.copy() for column in columns]
            for column, member in zip(self.columns, members, strict=True):
                column._insert(place, member)
        self.holds, self.length, self.last, self.has_last = holds, self.length + 1, UNDEFINED, False

    def _erase(self, place: Size) -> None:
        if self.columns is UNDEFINED:
            self._change(lists.list_erase, [place], self.variable.shape)
        else:
            self.columns = [column.copy() for column in self.columns]
            for column in self.columns:
                column._erase(place)
        self.length, self.last, self.has_last = self.length - 1, UNDEFINED, False

    def _insert_tensor(self, place: Size | None, tensor: torch.Tensor) -> None:
        tracer = current_tracer()
        element = tracer.variable(tensor)
        if self.variable is UNDEFINED:
            self.variable = new_list(element.type)
        if (self.variable.rank, self.variable.dtype) != (element.rank, element.dtype):
            raise TypeError("the items of a list with a dynamic length must have one rank and one dtype")
        sizes = zip(self.variable.shape, element.shape, strict=True)
        shape = [a if RAGGED not in (a, b) and same(a, b) else RAGGED for a, b in sizes]
        tracer.known.shared.add(element.storage)
        self._change(lists.list_insert, [element, place], shape)

    def _change(self, op: Callable[..., object], args: list[object], shape: Iterable[Size]) -> None:
        tracer, before = current_tracer(), self.variable
        self.variable = ListVariable(before.type._replace(shape=tuple(shape)))
        tracer.sites[self.variable.storage] = tracer.sites.get(tracer.block) or tracer.sites.get(before.storage)
        tracer.emit(op, [before, *args], {}, self.variable)

    def extend(self, items: Iterable[object]) -> None:
        if dynamic_sequence(items) is None:
            for item in items:
                self.append(item)
        else:  # it takes a Loop, and loops are built on this class
            current_tracer().override(TensorList.extend, self, items)

    def __iadd__(self, items: Iterable[object]) -> TensorList:  # type: ignore[misc]
        self.extend(items)
        return self

    def copy(self) -> TensorList:
        twin = TensorList()
        vars(twin).update(vars(self))
        return twin

    def frozen(self) -> DynamicSequence:
        twin = self.copy()
        return DynamicSequence(twin.length, twin._item)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and key == -1 and self.last is not UNDEFINED and self.has_last is True:
            return self.last
        return super().__getitem__(key)

    def _item(self, index: int) -> object:
        if self.columns is not UNDEFINED:
            members = [column._item(index) for column in self.columns]
            item = self.holds(members) if self.holds in (tuple, list, torch.Size) else self.holds(*members)
            _members(item)
            return item
        tracer = current_tracer()
        result = self.variable.new(self._sizes())
        result.storage.is_layout_known = result.rank < 2
        tracer.sites[result.storage] = tracer.sites.get(self.variable.storage)
        tracer.emit(lists.list_item, [self.variable, tracer.operand(index)], {}, result)
        return tracer.wrapped(result) if self.holds is torch.Tensor else tracer.wrapped(result).item()

    def joined(self, dim: int, *, stack: bool) -> torch.Tensor:
        tracer = current_tracer()
        length = tracer.operand(self.length)
        expect(self.variable is not UNDEFINED and length > 0, "there are no tensors to join")
        axis, shape = range(self.variable.rank + stack)[dim], self._sizes()
        if stack:
            shape.insert(axis, length)
        elif self.variable.shape[axis] != RAGGED:
            shape[axis] *= length
        tracer.emit(lists.list_join, [self.variable, axis, stack], {}, result := self.variable.new(shape))
        return tracer.wrapped(result)

    def _sizes(self) -> list[Size]:
        symbols = current_tracer().symbols
        return [symbols.new("size", int, 3, SIZE) if size == RAGGED else size for size in self.variable.shape]


@dataclasses.dataclass(frozen=True)
class _DictWith:
    keys: tuple[object, ...]

    def __call__(self, *values: object) -> dict[object, object]:
        return dict(zip(self.keys, values, strict=True))


def _kind_of(item: object) -> Callable[..., object]:
    if isinstance(item, (torch.Tensor, *NUMBERS)):
        return torch.Tensor if isinstance(item, torch.Tensor) else int
    return _DictWith(tuple(item)) if type(item) is dict else type(item)


def _members(item: object) -> list[object]:
    """The list has these by value, so a later change to the item itself would be lost."""
    if isinstance(item, slice):
        return [item.start, item.stop, item.step]
    if item is None:
        return []
    if not (isinstance(item, (tuple, list)) or type(item) is dict) or isinstance(item, DynamicSequence):
        raise TypeError(f"a list with a dynamic length cannot hold a {type(item).__name__}")
    view = item.values() if isinstance(item, dict) else item
    members, tracer = list(view), current_tracer()

    def check() -> None:
        if len(view) != len(members) or any(map(operator.is_not, view, members)):
            tracer.give_up(site, f"a {type(item).__name__} is changed while a list with a dynamic length holds it")

    site = tracer.sites.get(tracer.block) or next(filter(None, reversed(tracer.sites.values())))
    tracer.final_checks.append(check)
    return members


def new_list(element: TensorType) -> ListVariable:
    variable = ListVariable(TensorType(element.shape, (), 0, element.dtype, element.device))
    current_tracer().emit(lists.new_list, [], {}, variable)
    return variable


def as_tensor(number: Any, dtype: torch.dtype | None = None, device: torch.device | None = None) -> torch.Tensor:
    is_float = isinstance(number, (float, torch.SymFloat))
    return torch.full((), number, dtype=dtype or (torch.float64 if is_float else None), device=device)
