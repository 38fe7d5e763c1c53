"""Python sequences whose length is dynamic."""

from __future__ import annotations

import dataclasses
import enum
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from exporter.capture.assertions import catching_frame
from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.iterators import can_push, spent
from exporter.capture.control_flow.messages import is_shown
from exporter.capture.signals import Grows, Refusal
from exporter.capture.symbolic import SYMBOLIC, expect, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.holders import UNDEFINED, contents_of, differ
from exporter.isolation.reach import Followed
from exporter.program import expressions as ex
from exporter.program import lists
from exporter.program.expressions import Size
from exporter.program.symbols import SIZE, choose, maximum, minimum, same
from exporter.program.tensors import RAGGED, ListVariable, TensorType

NUMBERS = (bool, int, float, *SYMBOLIC)
_STAND_IN = torch.zeros((), dtype=torch.int64, device="meta")


class DynamicSequence(list[Any], Followed):
    """A list of one tensor in name only, so that PyTorch's argument parser hands it to the function mode."""

    kind: type = list  # what eager has in its place: a list, a tuple, a range, a set or an Iterator
    sources: tuple[DynamicSequence, ...] = ()  # the lists that an iterator reads as it goes
    as_made: tuple[tuple[object, object], ...] = ()  # what holds their items, with what it held then
    remade: Callable[[], DynamicSequence] | None = None  # the iterator from its start, over those lists as they are now
    runs_code = False  # whether taking an item calls a function of the model's, as with `map`
    tensor: torch.Tensor | None = None  # its numbers, if they come from one

    def __init__(self, length: Any, item: Callable[[Any], Any], kind: type = list) -> None:
        super().__init__([_STAND_IN])
        self.length, self.item, self.kind = length, item, kind
        if kind is not list:
            current_tracer().notes[DynamicSequence] = True  # `isinstance` has to be converted

    def __copy__(self) -> DynamicSequence:
        return self.copy()

    def frozen(self) -> DynamicSequence:
        if self.item is spent:
            spent(None)
        if any(differ(contents_of(holder), before) for holder, before in self.as_made):
            raise Refusal("a list is changed after an iterator over it was made.", "Make the iterator later.")
        twin = DynamicSequence(self.length, self.item, self.kind)
        twin.tensor, twin.runs_code = self.tensor, self.runs_code
        return twin

    def copy(self) -> DynamicSequence:
        return self.frozen()

    def as_kind(self, kind: type) -> DynamicSequence:
        twin = self.copy()
        twin.kind = kind
        return twin

    def as_tensor_list(self) -> TensorList:
        """It becomes one, for all who hold it."""
        items = TensorList(self.frozen())
        vars(self).clear()
        vars(self).update(vars(items))
        self.__class__ = TensorList
        assert isinstance(self, TensorList)
        return self

    def __next__(self) -> object:
        if self.kind is not Iterator:
            raise TypeError(f"'{self.kind.__name__}' object is not an iterator")
        if not current_tracer().conditions.passes(unwrapped(self.length > 0)):
            raise StopIteration
        item = self.item
        self.length, self.item, self.tensor = self.length - 1, lambda index: item(index + 1), None
        self.remade = None
        return item(0)

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return self.kind is Iterator or bool(self.length > 0)

    def __iter__(self) -> Iterator[object]:
        items = map(self.ordered().item, range(len(self)))
        if self.kind is Iterator:
            self.length = 0
        return items

    def ordered(self) -> DynamicSequence:
        if self.kind is set:
            raise Refusal("the order of a set of dynamic numbers is used.", "Take them in order, with `sorted`.")
        return self.frozen()

    def __reversed__(self) -> Any:
        whole = self.ordered()
        return DynamicSequence(whole.length, lambda index: whole.item(whole.length - 1 - index))

    def __getitem__(self, key: Any) -> Any:
        tracer, whole = current_tracer(), self.ordered()
        length = tracer.operand(whole.length)
        if not isinstance(key, slice):
            return whole.item(tracer.wrapped(self._checked(key)))
        step = 1 if key.step is None else key.step
        if not tracer.conditions.passes(ex.truth(_index_in(step)), stands_in=True):
            raise ValueError("slice step cannot be zero")
        if not tracer.conditions.either_way(_index_in(step) > 0, True):
            top, bottom = (None if at is None else tracer.wrapped(-1 - _index_in(at)) for at in (key.start, key.stop))
            return whole.__reversed__().as_kind(self.kind)[top:bottom:-step]
        (start, stop), step = _span(key, length), tracer.wrapped(_index_in(step))
        first = tracer.wrapped(start)
        count = (maximum(stop - start, 0) + tracer.operand(step) - 1) // tracer.operand(step)
        return DynamicSequence(tracer.wrapped(count), lambda index: whole.item(first + index * step), self.kind)

    def _checked(self, key: object) -> Size:
        index, length = _index_in(key), current_tracer().operand(self.length)
        return checked_index(index, length)

    def __add__(self, items: list[object]) -> TensorList:  # type: ignore[override]
        joined = self.copy() if isinstance(self, TensorList) else TensorList(self)
        joined.kind = self.kind
        joined.extend(items)
        return joined

    def __radd__(self, items: list[object]) -> TensorList:
        joined = TensorList(items)
        joined.kind = self.kind
        joined.extend(self)
        return joined

    def __iadd__(self, items: Iterable[object]) -> DynamicSequence:
        if self.kind is tuple:
            return self + items  # type: ignore[operator]
        self.extend(items)
        return self

    def __repr__(self) -> str:
        if active.get() is None or is_shown():
            return f"[{self.length!r} items]"
        if self.kind not in (list, tuple):
            raise Refusal(f"the text of a {self.kind.__name__} with a dynamic length is used for more than a message")
        return repr(self.kind(iter(self)))


def checked_index(index: Size, length: Size) -> Size:
    """Counted from the start."""
    index = ex.add(index, 0)
    if ex.kind_of(index) is float:
        raise TypeError("list indices must be integers or slices, not float")
    if not current_tracer().conditions.passes(ex.both(ex.less(index, length), ex.at_most(-length, index))):
        raise IndexError("list index out of range")
    return choose(index < 0, index + length, index)


def spend(*iterables: object) -> None:
    """For those that were handed to code which takes their items."""
    for iterable in iterables:
        if isinstance(iterable, DynamicSequence) and iterable.kind is Iterator and is_dynamic(iterable):
            iterable.item, iterable.tensor = spent, None


def snapshot(iterable: Iterable[object]) -> Iterable[object]:
    """For `extend`, which may be given the list itself."""
    return iterable.frozen() if isinstance(iterable, DynamicSequence) and iterable.kind is list else iterable


def is_dynamic(iterable: object) -> bool:
    if isinstance(iterable, Traced):
        return bool(iterable.ndim) and isinstance(iterable.shape[0], torch.SymInt)
    return isinstance(iterable, DynamicSequence) and isinstance(iterable.length, torch.SymInt)


def dynamic_sequence(iterable: object) -> DynamicSequence | None:
    """Its items as they are now, if their number is dynamic."""
    if not is_dynamic(iterable):
        return None
    if isinstance(iterable, Traced):
        return DynamicSequence(iterable.shape[0], lambda index: iterable[index])
    assert isinstance(iterable, DynamicSequence)
    return iterable.frozen()


_CHANGING = ("append", "insert", "pop", "clear", "reverse", "extend", "__setitem__", "__delitem__")


def _method(name: str) -> Callable[..., object]:
    def method(self: DynamicSequence, *args: object, **kwargs: object) -> object:
        tracer = current_tracer()
        if name in _CHANGING and self.kind is list:
            if any(self in state for state in tracer.states):
                tracer.send(Grows(self))
            return getattr(self.as_tensor_list(), name)(*args, **kwargs)
        if (version := tracer.overrides.get((DynamicSequence, name))) is None:
            raise Refusal(f"a {self.kind.__name__} with a dynamic length has no {name}")
        return version(self, *args, **kwargs)  # it takes a Loop, and loops are built on this class

    return method


for _name in vars(list).keys() - vars(DynamicSequence).keys() - {"__new__", "__getattribute__", "__class_getitem__"}:
    if callable(getattr(list, _name)):
        setattr(DynamicSequence, _name, _method(_name))


def _index_in(key: object) -> Size:
    return current_tracer().operand(key.item() if isinstance(key, torch.Tensor) else key)


def _span(key: slice, length: Size) -> tuple[Size, Size]:
    start, stop = (None if end is None else _index_in(end) for end in (key.start, key.stop))
    return _place(start, length, 0), _place(stop, length, length)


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
        self.is_none: TensorList = UNDEFINED  # once `[blank] * n` has items of another kind, whether each is blank
        self.blank: object = None
        self.is_all_blank = False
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
        if isinstance(index, slice):
            if not isinstance(item, Iterable):
                raise TypeError("can only assign an iterable")
            return self._splice(index, item)
        place, tracer = self._checked(index), current_tracer()
        is_like_blank = isinstance(item, NUMBERS) and ex.kind_of(unwrapped(item)) is type(self.blank)
        if self.is_all_blank is True and isinstance(item, (torch.Tensor, *NUMBERS)) and not is_like_blank:
            filler = tracer.variable(item).type if isinstance(item, torch.Tensor) else ex.kind_of(unwrapped(item))
            if any(self in state for state in tracer.states):
                tracer.send(Grows(self, filler))
            self.make_room(filler)
        self._erase(place)
        return self._insert(place, item)

    def __delitem__(self, index: object) -> None:
        self._splice(index, ()) if isinstance(index, slice) else self._erase(self._checked(index))

    def _splice(self, key: slice, items: Iterable[object]) -> None:
        if key.step is not None:
            raise Refusal("a slice with a step of a list with a dynamic length cannot be changed")
        tracer = current_tracer()
        start, stop = _span(key, tracer.operand(self.length))
        spliced = TensorList(self[: tracer.wrapped(start)])
        spliced.extend(items)
        spliced.extend(self[tracer.wrapped(maximum(start, stop)) :])
        vars(self).update(vars(spliced))

    def make_room(self, filler: TensorType | type) -> None:
        """For a list of blanks that is to get such items."""
        item: object = filler(0) if isinstance(filler, type) else None
        if isinstance(filler, TensorType):
            shape = list(map(current_tracer().wrapped, filler.shape))
            item = torch.zeros(shape, dtype=filler.dtype, device=filler.device)
        items, flags = (TensorList(DynamicSequence(self.length, lambda _, v=value: v)) for value in (item, True))  # type: ignore[misc]
        vars(self).update(
            vars(items), is_none=flags, blank=self.blank, length=self.length, last=UNDEFINED, has_last=False
        )

    def _insert(self, place: Size | None, item: Any) -> None:
        holds, self.is_all_blank = _kind_of(item), False
        if self.is_none is not UNDEFINED:
            self.is_none = self.is_none.copy()
            self.is_none._insert(place, False)
        if self.holds not in (UNDEFINED, holds):
            raise Refusal("the items of a list with a dynamic length must be of one kind")
        if holds in (torch.Tensor, int):
            self._insert_tensor(place, item if holds is torch.Tensor else as_tensor(item))
        else:
            members = _members(item)
            columns = [TensorList() for _ in members] if self.columns is UNDEFINED else self.columns
            if len(columns) != len(members):
                raise Refusal("the items of a list with a dynamic length must be of one length")
            self.columns = [column.copy() for column in columns]
            for column, member in zip(self.columns, members, strict=True):
                column._insert(place, member)
        self.holds, self.length, self.last, self.has_last = holds, self.length + 1, UNDEFINED, False

    def _erase(self, place: Size) -> None:
        if self.is_none is not UNDEFINED:
            self.is_none = self.is_none.copy()
            self.is_none._erase(place)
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
            raise Refusal("the items of a list with a dynamic length must have one rank and one dtype")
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
        if dynamic_sequence(items) is None and not can_push(items):
            for item in items:
                self.append(item)
        else:  # it takes a Loop, and loops are built on this class
            current_tracer().override(TensorList.extend, self, snapshot(items))

    def copy(self) -> TensorList:
        twin = TensorList()
        vars(twin).update(vars(self))
        return twin

    def frozen(self) -> DynamicSequence:
        twin = self.copy()
        return DynamicSequence(twin.length, twin._item, self.kind)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and key == -1 and self.last is not UNDEFINED and self.has_last is True:
            return self.last
        return super().__getitem__(key)

    def as_tensor_list(self) -> TensorList:
        return self

    def _item(self, index: int) -> object:
        is_none = self.is_none is not UNDEFINED and unwrapped(self.is_none._item(index))
        if not current_tracer().conditions.either_way(ex.negate(is_none), True):
            return self.blank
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
        if catching_frame() and not tracer.conditions.either_way(length > 0, True):
            raise (RuntimeError if stack else ValueError)("expected a non-empty list of tensors")
        expect(self.variable is not UNDEFINED and length > 0, "there are no tensors to join")
        if self.is_none is not UNDEFINED:
            tracer.conditions.require(ex.negate(unwrapped(self.is_none.joined(0, stack=True).any().item())))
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


@dataclasses.dataclass(frozen=True)
class _Record:
    kind: type
    names: tuple[str, ...]

    def __call__(self, *values: object) -> object:
        record = types.SimpleNamespace() if self.kind is types.SimpleNamespace else object.__new__(self.kind)
        vars(record).update(zip(self.names, values, strict=True))
        return record


@dataclasses.dataclass(frozen=True)
class _Constant:
    """The same in every item."""

    value: object

    def __call__(self) -> object:
        return self.value


def _is_record(item: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(item) and hasattr(item, "__dict__") and not isinstance(item, (dict, type))
    return is_dataclass or type(item) is types.SimpleNamespace


def _is_constant(item: object) -> bool:
    return type(item) in (str, torch.dtype, torch.device) or isinstance(item, enum.Enum)


def _kind_of(item: object) -> Callable[..., object]:
    if isinstance(item, (torch.Tensor, *NUMBERS)):
        return torch.Tensor if isinstance(item, torch.Tensor) else int
    if _is_record(item):
        return _Record(type(item), tuple(vars(item)))
    return _DictWith(tuple(item)) if type(item) is dict else _Constant(item) if _is_constant(item) else type(item)


def _members(item: Any) -> list[object]:
    """The list has these by value, so a later change to the item itself would be lost."""
    if isinstance(item, slice):
        return [item.start, item.stop, item.step]
    if item is None or _is_constant(item):
        return []
    is_listed = isinstance(item, tuple) or type(item) is list
    if not (is_listed or type(item) is dict or _is_record(item)):
        raise Refusal(
            f"a list with a dynamic length cannot hold a {getattr(item, 'kind', type(item)).__name__} of this kind"
        )
    view = item if is_listed else (item if type(item) is dict else vars(item)).values()
    members, tracer = list(view), current_tracer()
    (marks := lookalikes.of(tracer)).items[id(item)] = item

    def check() -> None:
        if id(item) in marks.successors or len(view) != len(members) or any(map(operator.is_not, view, members)):
            reason = f"a {type(item).__name__} is changed while a list with a dynamic length holds it"
            if site is None:
                raise Refusal(reason)
            tracer.give_up(site, reason)

    site = tracer.sites.get(tracer.block) or next(filter(None, reversed(tracer.sites.values())), None)
    tracer.final_checks.append(check)
    return members


def new_list(element: TensorType) -> ListVariable:
    variable = ListVariable(TensorType(element.shape, (), 0, element.dtype, element.device))
    current_tracer().emit(lists.new_list, [], {}, variable)
    return variable


def as_tensor(number: Any, dtype: torch.dtype | None = None, device: torch.device | None = None) -> torch.Tensor:
    is_float = isinstance(number, (float, torch.SymFloat))
    return torch.full((), number, dtype=dtype or (torch.float64 if is_float else None), device=device)
