"""Nested arguments and results: taking them apart into leaves, and putting them back together."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exporter.interface import caches
from exporter.interface.caches import Path
from exporter.interface.metadata import Tree
from exporter.torch_internals import pytree


@dataclasses.dataclass(frozen=True)
class PyTree:
    """A container with its members by key, or else a leaf."""

    value: Any
    members: Mapping[Any, PyTree] | None = None
    build: Callable[[Sequence[object]], object] = list
    is_keyed: bool = False

    @classmethod
    def of(cls, value: object) -> PyTree:
        if isinstance(value, torch.Tensor):
            return cls(value)
        if caches.is_cache(value):
            held = {key: cls(member) for key, member in caches.members_of(value).items()}
            return cls(value, held, lambda items: caches.with_members(value, items), True)
        members = pytree.tree_flatten(value, is_leaf=_is_other_than(value))
        if not members[1].is_leaf():
            return cls._of_registered(value, *members)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: cls.of(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return cls(value, fields, lambda items: _with_fields(value, dict(zip(fields, items, strict=True))), True)
        if isinstance(value, Mapping):
            entries = {key: cls.of(item) for key, item in value.items()}
            return cls(value, entries, lambda items: _with_entries(value, dict(zip(entries, items, strict=True))), True)
        if isinstance(value, (list, tuple)):
            return cls(value, dict(enumerate(map(cls.of, value))), type(value))
        return cls(value)

    @classmethod
    def _of_registered(cls, value: object, members: list[object], spec: pytree.TreeSpec) -> PyTree:
        keys: Sequence[Hashable] = range(len(members))
        if isinstance(value, Mapping) and len(value) == len(members):
            keys = list(value)
        elif dataclasses.is_dataclass(value):
            paths, _ = pytree.tree_flatten_with_path(value, is_leaf=_is_other_than(value))
            keys = [getattr(path[0], "name", getattr(path[0], "key", at)) for at, (path, _) in enumerate(paths)]
        pytrees = dict(zip(keys, map(cls.of, members), strict=True))
        return cls(value, pytrees, spec.unflatten, not isinstance(keys, range))

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        if self.members is None:
            yield path, self.value
        for key, member in (self.members or {}).items():
            yield from member.leaves((*path, key))

    def filled(self, replacements: Mapping[Path, object], path: Path = ()) -> Any:
        """New containers of the same types, with other leaves at the given paths."""
        if self.members is None:
            return replacements.get(path, self.value)
        return self.build([member.filled(replacements, (*path, key)) for key, member in self.members.items()])

    def tree(self, ports: Mapping[Path, str], path: Path = ()) -> Tree:
        if self.members is None:
            return {"port": ports[path]} if path in ports else {"constant": _as_json(self.value)}
        trees = {key: member.tree(ports, (*path, key)) for key, member in self.members.items()}
        if self.is_keyed:
            return {"dict": [[_as_json(key), tree] for key, tree in trees.items()]}
        return {"list" if isinstance(self.value, list) else "tuple": list(trees.values())}


def _is_other_than(value: object) -> Callable[[object], bool]:
    """By id, since PyTorch keeps the test in a reference cycle, which would keep the value's tensors alive."""
    identity = id(value)
    return lambda node: id(node) != identity


def _with_fields(instance: object, fields: Mapping[str, object]) -> object:
    twin = copy.copy(instance)
    for name, member in fields.items():
        object.__setattr__(twin, name, member)  # it may be frozen
    return twin


def _with_entries(mapping: object, entries: Mapping[Hashable, object]) -> object:
    if not hasattr(mapping, "update"):
        return dict(entries)
    twin = copy.copy(mapping)
    twin.update(entries)
    return twin


def _as_json(value: object) -> object:
    if isinstance(value, tuple):
        return list(map(_as_json, value))
    return value if value is None or isinstance(value, (bool, int, float, str)) else str(value)
