"""A value that a call leaves in Python, as an outline with slots for its tensors and numbers."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from exporter.capture.control_flow.containers import holds_symbol
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.sequences import NUMBERS, DynamicSequence
from exporter.capture.control_flow.text import Text
from exporter.capture.symbolic import unwrapped
from exporter.capture.traced import Traced
from exporter.isolation.holders import UNDEFINED, base_of, contents_of, fill, like
from exporter.isolation.python_state import PythonState
from exporter.program import expressions as ex

VARIES = object()
_DEEPEST = 8
_VALUES = (str, bytes, type(None), enum.Enum, torch.dtype, torch.device, type)


class Slot(NamedTuple):
    name: str
    kind: type | torch.dtype  # of a number, or of a tensor
    shape: tuple[int | None, ...] = ()  # None for a dynamic size


@dataclasses.dataclass(frozen=True)
class Whole:
    """An object that is not looked into."""

    key: object
    value: object = dataclasses.field(compare=False)
    is_new: bool = dataclasses.field(compare=False, default=False)  # so it may hold values of one trace


@dataclasses.dataclass(frozen=True)
class Container:
    kind: type
    keys: tuple[Outline, ...] | None
    members: tuple[Outline, ...]
    model: Any = dataclasses.field(compare=False)  # one like it


Outline = Slot | Whole | Container


class Outliner:
    def __init__(self, state: PythonState, constants: dict[str, object] | None = None) -> None:
        """`constants` has, by name, the inner numbers that have always been the same, and VARIES for the others."""
        self._constants = constants
        self.leaves: dict[Slot, Any] = {}
        self.repeats: dict[Slot, torch.Tensor] = {}  # further names of those tensors
        self.sizes_in_keys: list[ex.Expr] = []
        self.can_be_rebuilt = True
        self._state, self._slots = state, dict[int, Slot]()

    def of(self, value: Any, name: str, depth: int = 0, *, is_member: bool = False) -> Outline:
        """With `is_member`, a tensor that was there before gets a slot too, as it will be moved or dropped."""
        if isinstance(value, OneSided) and self._constants is not None:  # the next call has to know if it is there
            value.give_up()
        if isinstance(value, torch.Tensor) and (is_member or isinstance(value, Traced) or value not in self._state):
            shape = tuple(size if type(size) is int else None for size in value.shape)
            slot = Slot(name, value.dtype, shape)
            if isinstance(value, Traced) and (first := self._slots.setdefault(id(value), slot)) != slot:
                self.repeats[slot] = value
                return first
            return self._add(slot, value)
        if isinstance(value, NUMBERS) and not isinstance(value, enum.Enum):
            if depth and self._is_constant(name, value):
                return Whole((type(value), value), value)
            return self._add(Slot(name, ex.kind_of(unwrapped(value))), value)
        if (isinstance(value, _VALUES) and not isinstance(value, Text)) or value is UNDEFINED:
            return Whole(value, value)
        if value in self._state and not isinstance(value, tuple):
            return Whole(id(value), value)
        has_own_call = (
            callable(value) and inspect.isfunction(type(value).__call__) and not isinstance(value, torch.nn.Module)
        )
        is_record = hasattr(value, "__dict__") and (has_own_call or not callable(value))
        if (
            depth > _DEEPEST
            or isinstance(value, (Text, DynamicSequence))
            or not (is_record or base_of(value) or isinstance(value, tuple))
        ):
            self.can_be_rebuilt = False
            return Whole(type(value), value, is_new=True)
        contents = list(value) if isinstance(value, tuple) else contents_of(value if base_of(value) else vars(value))
        return self.of_contents(contents, name, depth, value)

    def of_contents(self, contents: Any, name: str, depth: int = 0, model: object = None) -> Container:
        entries = contents.items() if type(contents) is dict else enumerate(contents)
        members = (
            self.of(member, f"{name}.{place if _is_odd(key) else key}", depth + 1, is_member=model is None)
            for place, (key, member) in enumerate(entries)
        )
        keys = tuple(map(self._key, contents)) if type(contents) is dict else None
        return Container(type(contents if model is None else model), keys, tuple(members), model)

    def _is_constant(self, name: str, number: object) -> bool:
        if self._constants is None:
            return False
        earlier = self._constants.setdefault(name, number)
        if type(number) not in (bool, int, float) or type(earlier) is not type(number) or earlier != number:
            self._constants[name] = VARIES
        return self._constants[name] is not VARIES

    def _key(self, key: object) -> Whole:
        is_dynamic = holds_symbol(key)
        self.can_be_rebuilt &= not is_dynamic
        self.sizes_in_keys += _sizes_in(key)
        return Whole(hash(key) if is_dynamic else key, key)

    def _add(self, slot: Slot, value: object) -> Slot:
        self.leaves[slot] = value
        return slot


def _sizes_in(key: object) -> list[ex.Expr]:
    if isinstance(key, Text):
        key = tuple(part.value for part in key.parts if not isinstance(part, str))
    if isinstance(key, tuple):
        return [size for member in key for size in _sizes_in(member)]
    return [size] if isinstance(size := unwrapped(key), ex.Expr) and size.kind is int else []


def _is_odd(key: object) -> bool:
    return type(key) not in (str, int)


def rebuilt(outline: Outline, value_of: Callable[[Slot], object]) -> Any:
    if not isinstance(outline, Container):
        return value_of(outline) if isinstance(outline, Slot) else outline.value
    members = [rebuilt(member, value_of) for member in outline.members]
    keys = (rebuilt(key, value_of) for key in outline.keys or ())
    contents = members if outline.keys is None else dict(zip(keys, members, strict=True))
    if outline.model is None:
        return contents
    if isinstance(outline.model, tuple):
        return like(outline.model, members)
    twin = copy.copy(outline.model)
    fill(twin if base_of(twin) else vars(twin), contents)
    return twin
