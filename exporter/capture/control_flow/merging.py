"""One Python state out of two: those after the sides of a branch, or those before and after a round of a loop."""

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
from exporter.capture.control_flow.state import (
    Changes,
    Contents,
    DynamicKey,
    PythonState,
    Unmergeable,
    contents_of,
    like,
)
from exporter.capture.signals import Signal, Site
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import Tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.statements import Block
from exporter.program.symbols import decide
from exporter.program.tensors import RAGGED, ListVariable, TensorType, Variable


class Grows(Signal):
    """A list changes its length in a block, so it has to be a TensorList before that block starts."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class Merger(abc.ABC):
    """Walks two states side by side. What differs at the leaves is up to the If or the Loop."""

    def __init__(self, tracer: Tracer, site: Site) -> None:
        self.tracer, self.site = tracer, site
        self._first_inner = tracer.symbols.next_serial

    @abc.abstractmethod
    def tensors(self, first: Variable, second: Variable, original: Any) -> Any:
        """`original` is the first as the model holds it."""

    @abc.abstractmethod
    def numbers(self, first: ex.Number, second: ex.Number, original: Any) -> Any: ...

    def merged(
        self,
        state: PythonState,
        sides: tuple[Changes, Changes],
        blocks: tuple[Block, Block],
        unread: Mapping[int, int] | None = None,
    ) -> Changes:
        """`unread` has the cells that nothing reads after one side, which has returned, with that side."""
        self._state, self._sides, self._blocks = state, sides, blocks
        self._containers: dict[tuple[int, int], Any] = {}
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
                merged[key] = self._contents(
                    *([UNDEFINED] if at == returned else one for at, one in enumerate((first, second)))
                )
        self.tracer.cleanup.callback(state.undoing(merged))
        return merged

    def is_outer(self, number: Any) -> bool:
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

    def _contents(self, first: Any, second: Any) -> Contents:
        if isinstance(first, dict):
            one_sided = dict.fromkeys(first | second, OneSided(self.tracer, self.site))
            return one_sided | {key: self._value(first[key], second[key]) for key in first if key in second}
        if len(first) != len(second):
            raise Unmergeable("a sequence has different lengths on its paths")
        return [self._value(*pair) for pair in zip(first, second, strict=True)]

    def _value(self, first: Any, second: Any) -> Any:
        if first is second:
            return first
        pair = [first, second]
        if one_sided := [one for one in pair if isinstance(one, OneSided)]:
            return one_sided[0]
        if any(isinstance(one, Maybe) for one in pair):
            return Maybe(*self._contents(*map(as_maybe, pair)))
        if any(isinstance(one, (torch.Tensor, ListVariable, *NUMBERS)) for one in pair):
            return self._leaf(pair)
        if (key := (id(first), id(second))) not in self._containers:
            self._containers[key] = self._container(pair), pair
        return self._containers[key][0]

    def _leaf(self, pair: list[Any]) -> Any:
        for side in (0, 1):
            one, other = pair[side], pair[1 - side]
            with self._on(side):
                if one is UNDEFINED:
                    pair[side] = self._placeholder(other)
                elif isinstance(one, NUMBERS) and isinstance(other, torch.Tensor) and not other.ndim:
                    is_lossy = not torch.can_cast(as_tensor(one).dtype, other.dtype)
                    pair[side] = one if is_lossy else as_tensor(one, other.dtype, other.device)
        operands = []
        for side, one in enumerate(pair):
            with self._on(side):
                operands.append(self.tracer.operand(one))
        first, second = operands
        if all(isinstance(one, NUMBERS) for one in pair):
            kinds = {ex.kind_of(first), ex.kind_of(second)}
            convert: Callable[[Any], Any] = ex.to_float if float in kinds else lambda number: ex.add(number, 0)
            first, second = operands if len(kinds) == 1 else map(convert, operands)
            return self.numbers(first, second, pair[0])
        if type(first) is not type(second):
            raise Unmergeable(f"a value is {_described(pair[0])} on one path and {_described(pair[1])} on another")
        for what in ("rank", "dtype"):
            if getattr(first, what) != getattr(second, what):
                raise Unmergeable(
                    f"a tensor has the {what} {getattr(first, what)} on one path and {getattr(second, what)} on another"
                )
        return (
            pair[0]
            if first is second and not isinstance(pair[0], ListVariable) and self._is_usable(pair[0])
            else self.tensors(first, second, pair[0])
        )

    def _is_usable(self, tensor: torch.Tensor) -> bool:
        return getattr(tensor, "block", self.tracer.block) in self.tracer.open_blocks

    def _placeholder(self, other: Any) -> Any:
        """For a path on which a name is not bound. Eager would raise if it were read."""
        if isinstance(other, NUMBERS):
            return ex.kind_of(self.tracer.operand(other))(0)
        if isinstance(other, ListVariable):
            return new_list(other.type._replace(shape=tuple(n if self.is_outer(n) else RAGGED for n in other.shape)))
        sizes = (unwrapped(size) for size in other.shape)
        shape = [self.tracer.wrapped(size) if self.is_outer(size) and decide(size >= 0) else 0 for size in sizes]
        return torch.zeros(shape, dtype=other.dtype, device=other.device)

    def _container(self, pair: list[Any]) -> Any:
        given = [one for one in pair if one is not UNDEFINED]
        model = given[0]
        if len(given) == 1 and model in self._state:
            return model
        if all(isinstance(one, list) for one in given):
            return self._list(pair)
        if len({type(one) for one in given}) > 1:
            raise Unmergeable(f"a value is {_described(pair[0])} on one path and {_described(pair[1])} on another")
        if isinstance(model, slice):
            return slice(*self._members(pair, lambda one, _: [one.start, one.stop, one.step]))
        if isinstance(model, tuple):
            return like(model, self._members(pair, lambda one, _: list(one)))
        if isinstance(model, dict):
            _check_keys(*(self._held(one, side) for side, one in enumerate(pair) if one is not UNDEFINED))
            twin = copy.copy(model)
            for key, member in self._members(pair, self._held).items():
                twin[key] = member
            return twin
        is_record = hasattr(model, "__dict__") and not callable(model) and not all(one in self._state for one in given)
        if is_record and not isinstance(model, BaseException):
            twin = copy.copy(model)
            vars(twin).update(self._members(pair, lambda one, side: self._held(vars(one), side)))
            return twin
        if len(given) == 1 or isinstance(model, BaseException) or (pair[0] == pair[1]) is True:
            return model
        raise Unmergeable(f"{_described(model)} differs between its paths")

    def _list(self, pair: list[Any]) -> Any:
        held = [
            one if one is UNDEFINED or isinstance(one, DynamicSequence) else self._held(one, side)
            for side, one in enumerate(pair)
        ]
        given = [one for one in held if one is not UNDEFINED]
        if not any(isinstance(one, DynamicSequence) for one in given) and len(set(map(len, given))) == 1:
            return self._members(held, lambda one, _: one)
        for side, one in enumerate(held):
            if one is not UNDEFINED and not isinstance(one, TensorList):
                try:
                    with self._on(side):
                        held[side] = TensorList(one)
                except TypeError as error:
                    raise Unmergeable(str(error)) from error
        merged = TensorList()
        vars(merged).update(self._members(held, lambda one, side: self._held(vars(one), side)))
        return merged

    def _held(self, holder: Any, side: int) -> Any:
        """A container's contents at the end of one path."""
        if id(holder) in self._state.saved:
            return self._sides[side].get(id(holder), self._state.saved[id(holder)][1])
        return contents_of(holder)

    def _members(self, pair: list[Any], members: Callable[[Any, int], Any]) -> Any:
        first, second = (None if one is UNDEFINED else members(one, side) for side, one in enumerate(pair))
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
