"""The Python side of a model, recorded so that whatever a call changes can be found and put back."""

from __future__ import annotations

import collections
import functools
import inspect
import logging
import operator
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_OPAQUE = (str, bytes, int, float, type(None), type, logging.Logger, torch.fx.Graph, random.SystemRandom)
_HELPER_DEPTH = 2  # how far to follow objects that are not modules: a cache, then its layers
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # their entries read as attributes of the module

Container = dict[object, object] | list[object] | set[object] | collections.deque[object]
_Generator = random.Random | np.random.Generator | np.random.RandomState


class Assignment(NamedTuple):
    name: str  # "encoder.layers.0.cache"
    before: object  # None for a new attribute
    after: object


class _Contents(NamedTuple):
    prefix: str
    container: Container
    keys: list[object]
    members: list[object]

    def changed(self) -> bool:
        keys, members = _keys_and_members(self.container)
        return len(members) != len(self.members) or any(map(operator.is_not, keys + members, self.keys + self.members))

    def restore(self) -> None:
        self.container.clear()
        if isinstance(self.container, dict):
            for key, member in zip(self.keys, self.members, strict=True):
                self.container[key] = member
        elif isinstance(self.container, set):
            self.container.update(self.members)
        else:
            self.container.extend(self.members)


class Snapshot:
    """The attributes, parameters and buffers of modules, the containers they hold, and which memory each tensor views.

    No tensor data is copied. As a context manager it restores on the way out.
    """

    def __init__(self, *roots: object) -> None:
        self._seen: dict[int, object] = {}
        self._contents: list[_Contents] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self._generators: list[tuple[_Generator, object]] = []
        for root in roots:
            self._visit(root, "", _HELPER_DEPTH)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def changed(self) -> bool:
        return any(contents.changed() for contents in self._contents)

    def drew(self) -> bool:
        """Whether a generator of Python's or NumPy's that the model holds has advanced."""
        return any(pickle.dumps(_state_of(generator)) != pickle.dumps(state) for generator, state in self._generators)

    def assignments(self) -> Iterator[Assignment]:
        """Each attribute, or entry of a dict or a list, that now holds another object. Names start below the root."""
        for contents in filter(_Contents.changed, self._contents):
            before = dict(_entries(contents.keys, contents.members))
            for key, member in _entries(*_keys_and_members(contents.container)):
                if member is not before.get(key) and not isinstance(contents.container, set):
                    yield Assignment(f"{contents.prefix}{key}", before.get(key), member)

    def restore(self) -> None:
        for contents in filter(_Contents.changed, self._contents):
            contents.restore()
        for generator, state in self._generators:
            _rewind(generator, state)
        for tensor, alias, grad in self._tensors:
            if _memory_of(tensor) != _memory_of(alias):
                tensor.data = alias
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad

    def _visit(self, item: object, prefix: str, depth: int) -> None:
        if isinstance(item, _OPAQUE) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, dict | list | set | tuple | collections.deque):
            keys, members = _keys_and_members(item)
            if not isinstance(item, tuple):
                self._contents.append(_Contents(prefix, item, keys, members))
            for key, member in _entries(keys, members):
                if not isinstance(member, _OPAQUE):
                    is_table = isinstance(key, str) and key in _MODULE_TABLES
                    self._visit(member, prefix if is_table else f"{prefix}{key}.", depth)
        elif isinstance(item, torch.Tensor):
            if type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided and not item.is_nested:
                self._tensors.append((item, item.detach(), item.grad if item.is_leaf else None))
        elif isinstance(item, torch.nn.Module):
            self._visit(vars(item), prefix, _HELPER_DEPTH)
        elif isinstance(item, GENERATORS):
            self._generators.append((item, _state_of(item)))
        elif isinstance(item, functools.partial):
            for part in (item.func, item.args, item.keywords):
                self._visit(part, prefix, depth)
        elif depth and hasattr(item, "__dict__") and not (inspect.ismodule(item) or inspect.isroutine(item)):
            self._visit(vars(item), prefix, depth - 1)


def _keys_and_members(container: Container | tuple[object, ...]) -> tuple[list[object], list[object]]:
    return (list(container), list(container.values())) if isinstance(container, dict) else ([], list(container))


def _entries(keys: list[object], members: list[object]) -> Iterable[tuple[object, object]]:
    return zip(keys, members, strict=True) if keys else enumerate(members)


def _state_of(generator: _Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _rewind(generator: _Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
