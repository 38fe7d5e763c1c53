"""One Python state out of two: those after the sides of a branch, or those before and after a loop's iteration."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.optionals import Maybe, as_maybe
from exporter.capture.control_flow.sequences import NUMBERS, UNDEFINED, DynamicSequence, TensorList, as_tensor, new_list
from exporter.capture.control_flow.state import Changes, DynamicKey, PythonState, Unmergeable, contents_of, like
from exporter.capture.signals import Signal, Site
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import Tracer, current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.statements import Block
from exporter.program.symbols import decide
from exporter.program.tensors import RAGGED, ListVariable, TensorType, Variable


class Grows(Signal):
    """A list changes its length in a block, so it has to be a TensorList before that block starts."""

    def __init__(self, items: list[object]) -> None:
        self.items = items


class Merger(abc.ABC):
    """Walks two states side by side. What differs at the leaves is up to the If or the Loop."""

    def __init__(self, site: Site) -> None:
        self.tracer, self.site = current_tracer(), site
        self._first_inner = self.tracer.symbols.next_serial

    @abc.abstractmethod
    def tensors(self, first: Variable, second: Variable, original: object) -> object:
        """`original` is the first as the model holds it."""

    @abc.abstractmethod
    def numbers(self, first: ex.Number, second: ex.Number, original: object) -> object: ...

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
        merged: Changes = {}
        for key in sides[0] | sides[1]:
            holder, before = state.saved[key]
            first, second = (side.get(key, before) for side in sides)
            if type(holder) is list and len(first) != len(second):
                self.tracer.send(Grows(holder))
            if isinstance(holder, set):
                raise Unmergeable("it changes a set")
            if isinstance(holder, dict) and not state.is_namespace(holder):
                _check_keys(first, second)
            try:
                merged[key] = self._contents(first, second)
            except Unmergeable:
                if (returned := (unread or {}).get(key)) is None:
                    raise
                merged[key] = self._contents(first, [UNDEFINED]) if returned else self._contents([UNDEFINED], second)
        self.tracer.cleanup.callback(state.undoing(merged))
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
        if any(isinstance(value, Maybe) for value in pair):
            return Maybe(*self._contents(*map(as_maybe, pair)))
        if any(isinstance(value, (torch.Tensor, ListVariable, *NUMBERS)) for value in pair):
            return self._leaf(pair)
        if (key := (id(first), id(second))) not in self._containers:
            self._containers[key] = self._container(pair), pair
        return self._containers[key][0]

    def _leaf(self, pair: list[Any]) -> object:
        for side in (0, 1):
            value, other = pair[side], pair[1 - side]
            with self._on(side):
                if value is UNDEFINED:
                    pair[side] = self._placeholder(other)
                elif isinstance(value, NUMBERS) and isinstance(other, torch.Tensor) and not other.ndim:
                    is_lossy = not torch.can_cast(as_tensor(value).dtype, other.dtype)
                    pair[side] = value if is_lossy else as_tensor(value, other.dtype, other.device)
        operands = []
        for side, value in enumerate(pair):
            with self._on(side):
                operands.append(self.tracer.operand(value))
        first, second = operands
        if all(isinstance(value, NUMBERS) for value in pair):
            kinds = {ex.kind_of(first), ex.kind_of(second)}
            if len(kinds) > 1:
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
        """For a path on which a name is not bound. Eager would raise if it were read."""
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
        if len(given) == 1 and model in self._state:
            return model
        if all(isinstance(value, list) for value in given):
            return self._list(pair)
        if len({type(value) for value in given}) > 1:
            raise _unlike(*pair)
        if isinstance(model, slice):
            return slice(*self._members(pair, lambda value, _: [value.start, value.stop, value.step]))
        if isinstance(model, tuple):
            return like(model, self._members(pair, lambda value, _: list(value)))
        if isinstance(model, dict):
            _check_keys(*(self._held(value, side) for side, value in enumerate(pair) if value is not UNDEFINED))
            twin = copy.copy(model)
            for key, member in self._members(pair, self._held).items():
                twin[key] = member
            return twin
        is_record = hasattr(model, "__dict__") and not callable(model) and not all(map(self._state.__contains__, given))
        if is_record and not isinstance(model, BaseException):
            twin = copy.copy(model)
            vars(twin).update(self._members(pair, lambda value, side: self._held(vars(value), side)))
            return twin
        if len(given) == 1 or isinstance(model, BaseException) or (pair[0] == pair[1]) is True:
            return model
        raise Unmergeable(f"{_described(model)} differs between its paths")

    def _list(self, pair: list[Any]) -> object:
        held = [
            items if items is UNDEFINED or isinstance(items, DynamicSequence) else self._held(items, side)
            for side, items in enumerate(pair)
        ]
        given = [items for items in held if items is not UNDEFINED]
        if not any(isinstance(items, DynamicSequence) for items in given) and len(set(map(len, given))) == 1:
            return self._members(held, lambda items, _: items)
        for side, items in enumerate(held):
            if items is not UNDEFINED and not isinstance(items, TensorList):
                try:
                    with self._on(side):
                        held[side] = TensorList(items)
                except TypeError as error:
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


def _check_keys(*dicts: Iterable[object]) -> None:
    if len({tuple(key for key in keys if not isinstance(key, DynamicKey)) for keys in dicts}) > 1:
        raise Unmergeable("a dict has different keys on its paths")


def has_layout(variable: Variable, order: list[int]) -> bool:
    tensor = variable.type
    return variable.storage.is_layout_known and tensor.is_dense(order) and not (tensor.is_conj or tensor.is_neg)


def _unlike(first: object, second: object) -> Unmergeable:
    return Unmergeable(f"a value is {_described(first)} on one path and {_described(second)} on another")


def _described(value: object) -> str:
    if isinstance(value, (torch.Tensor, *NUMBERS)):
        return "a tensor" if isinstance(value, torch.Tensor) else "a number"
    return "None" if value is None else f"a {type(value).__name__}"


@contextlib.contextmanager
def saved_state(tracer: Tracer, site: Site, roots: Iterable[object]) -> Iterator[PythonState]:
    tracer.states.append(state := PythonState(*roots))
    try:
        if state.reads_iterator:
            raise Unmergeable("it advances an iterator")
        yield state
    except Unmergeable as error:
        tracer.give_up(site, str(error))
    except Grows:
        state.restore()
        raise
    finally:
        tracer.states.pop()


def with_saved_state(tracer: Tracer, site: Site, roots: Iterable[object], trace: Callable[[PythonState], None]) -> None:
    """Trace a branch or a loop, again for each list that turns out to grow in it."""
    while True:
        try:
            with saved_state(tracer, site, roots) as state:
                return trace(state)
        except Grows as signal:
            if any(signal.items in outer for outer in tracer.states):
                raise
            tracer.signal = None
            if signal.items not in state:
                tracer.give_up(site, "a list that it rebinds also grows in it")
            try:
                dynamic = TensorList(signal.items)
            except TypeError as error:
                tracer.give_up(site, str(error))
            tracer.cleanup.callback(state.restore)
            state.replace({id(signal.items): dynamic})
            signal.items[:] = [UNDEFINED]  # any use of it through a name that was not found now fails
