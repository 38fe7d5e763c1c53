"""One Python state out of two: those after the sides of a branch, or those before and after a loop's iteration."""

from __future__ import annotations

import abc
import collections
import contextlib
import contextvars
import copy
import enum
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.optionals import Maybe, Partial, as_maybe, as_partial
from exporter.capture.control_flow.sequences import NUMBERS, DynamicSequence, TensorList, as_tensor, new_list
from exporter.capture.control_flow.text import Text
from exporter.capture.control_flow.variables import in_reach, replace_everywhere
from exporter.capture.signals import Grows, Internal, Refusal, Site
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import Tracer, current_tracer
from exporter.isolation.code_usage import Home, home_of_class, is_native
from exporter.isolation.holders import (
    BUFFERS,
    GENERATORS,
    STREAMS,
    UNDEFINED,
    Defaults,
    base_of,
    contents_of,
    differ,
    fill,
    like,
    slots_of,
)
from exporter.isolation.python_state import Changes, PythonState
from exporter.isolation.reach import is_process_wide
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.overflow import fits_a_float
from exporter.program.statements import Block
from exporter.program.symbols import decide
from exporter.program.tensors import RAGGED, ListVariable, TensorType, Variable

_COPYING = ("copy", "dataclasses")  # these take attributes that no code names


class Unmergeable(Internal):
    """Why a block cannot become part of an If or a Loop."""


class Merger(abc.ABC):
    """Walks two states side by side. What differs at the leaves is up to the If or the Loop."""

    def __init__(self, site: Site) -> None:
        self.tracer, self.site = current_tracer(), site
        self._first_inner = self.tracer.symbols.next_serial
        self._were_there: set[int] = set()
        self._copies: dict[int, tuple[object, list[object]]] = {}  # each with the containers that it stands for

    @abc.abstractmethod
    def tensors(self, first: Variable, second: Variable, original: object) -> object:
        """`original` is the first as the model holds it."""

    @abc.abstractmethod
    def numbers(self, first: ex.Number, second: ex.Number, original: object) -> object: ...

    def taken_back(self, state: PythonState, is_whole_call: bool = False) -> Changes:
        """What a block has changed."""
        changes, moved = state.changes(), state.moved()
        state.restore()
        if any(_has_finalizer(holder, self.tracer) for holder, _ in list(state.saved.values())):
            raise Refusal("a branch or a loop may let go of an object that has a `__del__`.", "Call a method instead.")
        if any(
            contents_of(state.saved[key][0])[0] is not UNDEFINED for key in changes if _was_unset(*state.saved[key])
        ):
            raise Unmergeable("it sets a context variable that had no value")
        for native in (native for native in moved if not (is_whole_call and is_process_wide(native))):
            if isinstance(native, (*GENERATORS, torch.Generator)):
                raise Unmergeable("it draws from a generator of random numbers")
            if isinstance(native, (*BUFFERS, *STREAMS, Defaults)):
                raise Unmergeable("it changes an array, a stream or the default dtype")
            is_iterator = isinstance(native, Iterator)
            raise Unmergeable("it advances an iterator" if is_iterator else f"it uses {_described(native)}")
        lookalikes.of(self.tracer).check_unchanged(changes)
        return changes

    def watch_copies(self) -> None:
        """A merged container is a copy. That shows if an original still has a name, and either is changed later."""
        uses = collections.Counter(id(original) for _, originals in self._copies.values() for original in originals)
        reach, marks = None, lookalikes.of(self.tracer)
        for twin, originals in self._copies.values():
            old = [original for original in originals if id(original) in self._were_there]
            reach = reach or (in_reach(self.tracer) if old else None)
            shared = [original for original in originals if uses[id(original)] > 1 or marks.is_watched(original)]
            if shared or (reach and any(original in reach for original in old)):
                marks.add_copy(self.site, twin, originals)

    def merged(
        self,
        state: PythonState,
        sides: tuple[Changes, Changes],
        blocks: tuple[Block, Block],
        unread: Mapping[int, int] | None = None,
    ) -> Changes:
        """`unread` has the cells that nothing reads after one side, which has returned, with that side."""
        self._state, self._sides, self._blocks = state, sides, blocks
        self._containers: dict[tuple[int, int], tuple[object, list[object]]] = {}
        if any(namespace.get("__name__") in _COPYING for namespace in state.usages.values()):
            state.follow_everything()
        merged: Changes = {}
        for key in sides[0] | sides[1]:
            holder, before = state.saved[key]
            first, second = (side.get(key, before) for side in sides)
            if type(holder) is list and len(first) != len(second):
                self.tracer.send(Grows(holder))
            if isinstance(holder, set) and differ(first, second):
                raise Unmergeable("it changes a set")
            if isinstance(holder, dict) and not state.is_namespace(holder):
                _check_keys(first, second)
            try:
                merged[key] = self._contents(first, second)
            except Unmergeable:
                if (returned := (unread or {}).get(key)) is None:
                    raise
                merged[key] = self._contents(first, [UNDEFINED]) if returned else self._contents([UNDEFINED], second)
        return merged

    def is_outer(self, number: object) -> bool:
        """Whether it can be computed outside the block."""
        return not isinstance(number, Expr) or all(symbol.serial < self._first_inner for symbol in number.symbols)

    def merged_variable(self, first: Variable, second: Variable, shape: Iterable[Size]) -> Variable:
        self.tracer.known.shared |= {first.storage, second.storage}
        if isinstance(first, ListVariable):
            result: Variable = ListVariable(first.type._replace(shape=tuple(shape)))
        else:
            order = first.type.memory_order()
            is_shared = all(map(has_layout, (first, second), [order] * 2))
            result = Variable(TensorType.dense(shape, first.dtype, first.type.device, order if is_shared else None))
            result.storage.is_layout_known = is_shared
        self.tracer.sites[result.storage] = self.site
        return result

    def _on(self, side: int) -> contextlib.AbstractContextManager[None]:
        block = self._blocks[side]
        return contextlib.nullcontext() if block is self.tracer.block else self.tracer.inside(block)

    def _contents(self, first: Any, second: Any) -> Any:
        if isinstance(first, dict):
            one_sided = dict.fromkeys(first | second, OneSided(self.tracer, self.site))
            lookalikes.of(self.tracer).add_attributes(self.site, first.keys() ^ second.keys())
            return one_sided | {key: self._value(first[key], second[key]) for key in first if key in second}
        if len(first) != len(second):
            raise Unmergeable("a sequence has different lengths on its paths")
        return [self._value(*pair) for pair in zip(first, second, strict=True)]

    def _value(self, first: object, second: object) -> object:
        if first is second:
            return first
        pair = [first, second]
        if one_sided := [value for value in pair if isinstance(value, OneSided)]:
            return one_sided[0]
        if any(isinstance(value, Partial) for value in pair):
            return Partial(*self._contents(*map(as_partial, pair)))
        if any(isinstance(value, Maybe) for value in pair):
            return Maybe(*self._contents(*map(as_maybe, pair)))
        if any(isinstance(value, (torch.Tensor, ListVariable, *NUMBERS)) for value in pair) and not any(
            map(_is_more_than_a_number, pair)
        ):
            return self._leaf(pair)
        if (key := (id(first), id(second))) not in self._containers:
            self._containers[key] = self._container(pair), pair
        return self._containers[key][0]

    def _leaf(self, pair: list[Any]) -> object:
        given, marks = list(pair), lookalikes.of(self.tracer)
        merged = self._of_one_kind(pair)
        if not isinstance(merged, ListVariable):
            marks.add_merged(self.site, merged, [value for value in given if value is not UNDEFINED])
        return merged

    def _of_one_kind(self, pair: list[Any]) -> object:
        for side in (0, 1):
            value, other = pair[side], pair[1 - side]
            with self._on(side):
                if value is UNDEFINED:
                    pair[side] = self._placeholder(other)
                elif isinstance(other, torch.Tensor) and not other.ndim and lookalikes.fits(value, other.dtype):
                    pair[side] = as_tensor(value, other.dtype, other.device)
        operands = []
        for side, value in enumerate(pair):
            with self._on(side):
                operands.append(self.tracer.operand(value))
        first, second = operands
        if all(isinstance(value, NUMBERS) for value in pair):
            kinds = {ex.kind_of(first), ex.kind_of(second)}
            if len(kinds) > 1:
                for side, number in enumerate(operands if float in kinds else ()):
                    with self._on(side):
                        self.tracer.conditions.require(fits_a_float(number))
                first, second = (ex.to_float(number) if float in kinds else ex.add(number, 0) for number in operands)
            return self.numbers(first, second, pair[0])
        if type(first) is not type(second):
            raise _unlike(*pair)
        for what in ("rank", "dtype"):
            if (ours := getattr(first, what)) != (theirs := getattr(second, what)):
                raise Unmergeable(f"a tensor has the {what} {ours} on one path and {theirs} on another")
        is_unchanged = first is second and not isinstance(pair[0], ListVariable) and self._is_usable(pair[0])
        return pair[0] if is_unchanged else self.tensors(first, second, pair[0])

    def _is_usable(self, tensor: torch.Tensor) -> bool:
        return getattr(tensor, "block", self.tracer.block) in self.tracer.open_blocks

    def _placeholder(self, other: Any) -> object:
        """For a path on which a name is not bound. A read of it there is guarded."""
        if isinstance(other, NUMBERS):
            return ex.kind_of(self.tracer.operand(other))(0)
        if isinstance(other, ListVariable):
            return new_list(other.type._replace(shape=tuple(n if self.is_outer(n) else RAGGED for n in other.shape)))
        sizes = (unwrapped(size) for size in other.shape)
        shape = [self.tracer.wrapped(size) if self.is_outer(size) and decide(size >= 0) else 0 for size in sizes]
        return torch.zeros(shape, dtype=other.dtype, device=other.device)

    def _container(self, pair: list[Any]) -> object:
        given = [value for value in pair if value is not UNDEFINED]
        model = given[0]
        if len(given) == 1 and (model in self._state or isinstance(model, BaseException)):
            return model
        if len({type(value) for value in given}) > 1 and not all(_is_list(value) for value in given):
            raise _unlike(*pair)
        if isinstance(model, slice):
            return slice(*self._members(pair, lambda value, _: [value.start, value.stop, value.step]))
        if isinstance(model, tuple):
            return like(model, self._members(pair, lambda value, _: list(value)))
        if (twin := self._copy(pair, given)) is None:
            if len(given) == 1 or _are_interchangeable(*given):
                return model
            raise Unmergeable(f"{_described(model)} differs between its paths")
        self._were_there.update(id(value) for value in given if value in self._state)
        earlier = (self._copies.pop(id(value), (None, [value]))[1] for value in given)
        self._copies[id(twin)] = twin, [original for originals in earlier for original in originals]
        return twin

    def _copy(self, pair: list[Any], given: list[Any]) -> object:
        model = given[0]
        if _is_list(model):
            return self._list(pair)
        is_record = home_of_class(type(model)) >= Home.PACKAGE or type(model) is types.SimpleNamespace
        is_record &= not (callable(model) or isinstance(model, (BaseException, enum.Enum, str, int, float, set)))
        if not (is_record or base_of(model) in (dict, collections.OrderedDict, collections.deque)):
            return None
        if isinstance(model, dict):
            _check_keys(*(self._held(value, side) for side, value in enumerate(pair) if value is not UNDEFINED))
        if len({getattr(value, "maxlen", None) for value in given if base_of(value)}) > 1:
            return None
        twin = copy.copy(model)
        if twin is model or (is_record and all(value in self._state for value in given) and not base_of(model)):
            return None
        if base_of(model) or slots_of(type(model)):
            fill(twin, self._members(pair, self._held))
        if hasattr(model, "__dict__"):
            vars(twin).update(self._members(pair, lambda value, side: self._held(vars(value), side)))
        return twin

    def _list(self, pair: list[Any]) -> object:
        held = [
            items if items is UNDEFINED or isinstance(items, DynamicSequence) else self._held(items, side)
            for side, items in enumerate(pair)
        ]
        given = [items for items in held if items is not UNDEFINED]
        if not any(isinstance(items, DynamicSequence) for items in given) and len(set(map(len, given))) == 1:
            return self._members(held, lambda items, _: items)
        if len({getattr(items, "kind", list) for items in given}) > 1:
            raise _unlike(*pair)
        for side, items in enumerate(held):
            if items is not UNDEFINED and not isinstance(items, TensorList):
                try:
                    with self._on(side):
                        held[side] = TensorList(items)
                        held[side].kind = getattr(items, "kind", list)
                except Refusal as error:
                    raise Unmergeable(str(error)) from error
        merged = TensorList()
        vars(merged).update(self._members(held, lambda items, side: self._held(vars(items), side)))
        return merged

    def _held(self, holder: object, side: int) -> Any:
        """A container's contents at the end of one path."""
        if id(holder) in self._state.saved:
            return self._sides[side].get(id(holder), self._state.saved[id(holder)][1])
        return contents_of(holder)

    def _members(self, pair: list[object], members: Callable[[Any, int], Any]) -> Any:
        first, second = (None if value is UNDEFINED else members(value, side) for side, value in enumerate(pair))
        if first is None or second is None:
            given: Any = second if first is None else first
            unbound = dict.fromkeys(given, UNDEFINED) if isinstance(given, dict) else [UNDEFINED] * len(given)
            first, second = (unbound, given) if first is None else (given, unbound)
        return self._contents(first, second)


def _has_finalizer(kind: object, tracer: Tracer) -> bool:
    """Whether it is such a class, and the call has made an instance. A saved state would keep that alive."""
    if not (isinstance(kind, type) and "__del__" in vars(kind) and home_of_class(kind) is Home.USER):
        return False
    code = getattr(inspect.getattr_static(kind, "__init__"), "__code__", None)
    return code is None or any(usage.code is code for usage in tracer.python.usages)


def _was_unset(holder: object, contents: Any) -> bool:
    return type(holder) is contextvars.ContextVar and contents[0] is UNDEFINED


def _is_more_than_a_number(value: object) -> bool:
    """As a member of an `IntEnum` is."""
    return issubclass(type(value), (int, float)) and not is_native(type(value))


def _is_list(value: object) -> bool:
    return type(value) is list or isinstance(value, DynamicSequence)


def _are_interchangeable(first: Any, second: Any) -> bool:
    if isinstance(first, BaseException):
        ours, theirs = ([*error.args, *vars(error).values(), error.__cause__] for error in (first, second))
        return len(ours) == len(theirs) and all(map(_is_same_part, ours, theirs))
    if home_of_class(type(first)) >= Home.PACKAGE and differ(
        *(getattr(one, "__dict__", [one]) for one in (first, second))
    ):
        return False  # its `==` may leave something out
    is_value = type(first).__hash__ is not None and type(first).__eq__ is not object.__eq__
    return (
        is_value
        and not isinstance(first, Text)
        and (first == second) is True
        and (type(first) is not range or repr(first) == repr(second))
    )


def _is_same_part(first: object, second: object) -> bool:
    return first is second or (isinstance(first, str) and isinstance(second, str) and str.__eq__(first, second))


def _check_keys(*dicts: Iterable[object]) -> None:
    first, *others = map(list, dicts)
    for other in others:
        if len(first) != len(other) or any(
            a is not b and not _is_same_key(a, b) for a, b in zip(first, other, strict=True)
        ):
            raise Unmergeable("a dict has different keys on its paths")


def _is_same_key(first: object, second: object) -> bool:
    return hash(first) == hash(second) and type(first) is type(second) and first == second


def has_layout(variable: Variable, order: list[int]) -> bool:
    tensor = variable.type
    return variable.storage.is_layout_known and tensor.is_dense(order) and not (tensor.is_conj or tensor.is_neg)


def _unlike(first: object, second: object) -> Unmergeable:
    return Unmergeable(f"a value is {_described(first)} on one path and {_described(second)} on another")


def _described(value: object) -> str:
    if isinstance(value, (torch.Tensor, *NUMBERS)):
        return "a tensor" if isinstance(value, torch.Tensor) else "a number"
    return "None" if value is None else f"a {type(value).__name__}"


def with_saved_state(tracer: Tracer, site: Site, roots: Sequence[object], trace: Callable[[PythonState], None]) -> None:
    """Trace a branch or a loop, again for each list that turns out to grow in it."""
    while True:
        tracer.states.append(state := PythonState(*roots, within=tracer.python))
        first_inner = tracer.symbols.next_serial
        try:
            with state.watched():
                return trace(state)
        except Unmergeable as error:
            tracer.give_up(site, str(error))
        except Grows as signal:
            state.restore()
            if any(signal.items in outer for outer in tracer.states[:-1]):
                raise
            tracer.signal, grows = None, signal
        finally:
            tracer.states.pop()
        if grows.items not in state:
            tracer.give_up(site, "a list that it rebinds also grows in it")
        try:
            _make_dynamic(tracer, site, grows, roots, first_inner)
        except Refusal as error:
            tracer.give_up(site, str(error))


def _make_dynamic(tracer: Tracer, site: Site, grows: Grows, roots: Sequence[object], first_inner: int) -> None:
    items, filler = grows.items, grows.filler
    dynamic = items.as_tensor_list() if isinstance(items, DynamicSequence) else TensorList(items)
    if isinstance(filler, TensorType):
        filler = filler.mapped(lambda n: n if all(s.serial < first_inner for s in ex.symbols_in([n])) else 0)
    if filler is not None:
        dynamic.make_room(filler)
    if dynamic is items:
        return
    marks = lookalikes.of(tracer)
    marks.successors[id(items)] = items, dynamic
    if not replace_everywhere(tracer, items, dynamic, *roots, *marks.iterators):
        tracer.give_up(site, "a list grows in it that an iterator or a method also holds")
    marks.add_copy(site, items, [])
