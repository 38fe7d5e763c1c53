"""Nested arguments and results: taking them apart into leaves, and putting them back together."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exporter.interface import caches, objects
from exporter.interface.caches import Path
from exporter.interface.metadata import EACH, Mark, Tree, children_of, has_sequence
from exporter.torch_internals import pytree


@dataclasses.dataclass(frozen=True)
class PyTree:
    """A container with its members by key, or else a leaf."""

    value: Any
    members: Mapping[Any, PyTree] | None = None
    build: Callable[[Sequence[object]], object] = list
    is_keyed: bool = False

    @classmethod
    def of(cls, value: object, special: Special | None = None) -> PyTree:
        """`special` gives the tree of a value that it knows better."""
        return _Reader(special).read(value)

    @classmethod
    def sequence(cls, value: object, item: PyTree) -> PyTree:
        """A list of any length. Each leaf of `item` stands for that part of all the items."""
        return cls(value, {EACH: item}, _only_column)

    @property
    def is_sequence(self) -> bool:
        return not self.is_keyed and EACH in (self.members or ())

    def member(self, path: Path) -> PyTree | None:
        first = (self.members or {}).get(path[0]) if path else None
        return first.member(path[1:]) if first else None if path else self

    def with_sequences(self, tree: Tree | None) -> PyTree:
        """With each list that `tree` has as a sequence turned into lists at the leaves."""
        if tree is None or self.members is None or not has_sequence(tree):
            return self
        if "sequence" in tree:
            return PyTree.sequence(self.value, _columns(tree["sequence"], list(self.members.values())))
        children = children_of(tree)
        members = {key: member.with_sequences(children.get(key)) for key, member in self.members.items()}
        return dataclasses.replace(self, members=members)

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

    def plain(self) -> object:
        """In dicts, lists and tuples alone."""
        if self.members is None or isinstance(self.value, torch.Tensor):
            return self.value
        members = {key: member.plain() for key, member in self.members.items()}
        return members if self.is_keyed else (list if isinstance(self.value, list) else tuple)(members.values())

    def tree(self, ports: Mapping[Path, str], path: Path = ()) -> Tree:
        if isinstance(self.value, Mark):
            return {self.value.value: True}
        if self.members is None:
            return {"port": ports[path]} if path in ports else {"constant": _as_json(self.value)}
        trees = {key: member.tree(ports, (*path, key)) for key, member in self.members.items()}
        if self.is_sequence:
            return {"sequence": trees[EACH]}
        if not self.is_keyed:
            return {"list" if isinstance(self.value, list) else "tuple": list(trees.values())}
        layout = self.value.layout if isinstance(self.value, torch.Tensor) else None
        sparse = next(({"layout": name} for name, known in objects.SPARSE_LAYOUTS.items() if known == layout), {})
        return {"dict": [[_as_json(key), tree] for key, tree in trees.items()], **sparse}


Special = Callable[[Any], PyTree | None]


class _Reader:
    def __init__(self, special: Special | None) -> None:
        self._special = special
        self._outer: set[int] = set()  # what holds the value that is being read

    def read(self, value: object) -> PyTree:
        if self._special and (known := self._special(value)):
            return known
        if id(value) in self._outer:
            return PyTree(value)
        self._outer.add(id(value))
        try:
            return self._container(value) or PyTree(value)
        finally:
            self._outer.remove(id(value))

    def _container(self, value: object) -> PyTree | None:
        if fields := objects.fields_of_known(value):
            return self._keyed(value, *fields)
        if isinstance(value, torch.Tensor):
            return None
        if caches.is_cache(value):
            return self._keyed(value, caches.members_of(value), lambda held: caches.with_members(value, held.values()))
        members, spec = pytree.tree_flatten(value, is_leaf=_is_other_than(value))
        if not spec.is_leaf():
            return self._registered(value, members, spec)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            others = objects.attributes_of(value).items()
            held = declared | {name: member for name, member in others if objects.holds_tensor(member, self._outer)}
            return self._keyed(value, held, functools.partial(objects.with_attributes, value))
        if isinstance(value, Mapping):
            return self._keyed(value, value, functools.partial(_with_entries, value))
        if isinstance(value, (list, tuple)):
            return PyTree(value, dict(enumerate(map(self.read, value))), type(value))
        fields = objects.fields_of_plain(value, self._outer)
        return self._keyed(value, *fields) if fields else None

    def _keyed(self, value: object, entries: Mapping[Any, object], build: Callable[[Any], object]) -> PyTree:
        members = {key: self.read(member) for key, member in entries.items()}
        return PyTree(value, members, lambda items: build(dict(zip(members, items, strict=True))), True)

    def _registered(self, value: object, members: list[object], spec: pytree.TreeSpec) -> PyTree:
        keys: Sequence[Hashable] = range(len(members))
        if isinstance(value, Mapping) and len(value) == len(members):
            keys = list(value)
        elif dataclasses.is_dataclass(value):
            paths, _ = pytree.tree_flatten_with_path(value, is_leaf=_is_other_than(value))
            keys = [getattr(path[0], "name", getattr(path[0], "key", at)) for at, (path, _) in enumerate(paths)]
        pytrees = dict(zip(keys, map(self.read, members), strict=True))
        return PyTree(value, pytrees, spec.unflatten, not isinstance(keys, range))


def _only_column(columns: Sequence[object]) -> object:
    return copy.copy(columns[0]) if type(columns[0]) is list else columns[0]


def _columns(tree: Tree, items: Sequence[PyTree]) -> PyTree:
    if "constant" in tree:
        return PyTree(None)
    if "port" in tree:
        return PyTree([item.value for item in items])
    columns = {
        key: _columns(child, [item.member((key,)) or PyTree(None) for item in items])
        for key, child in children_of(tree).items()
    }
    return PyTree(None, columns, is_keyed="dict" in tree)


def _is_other_than(value: object) -> Callable[[object], bool]:
    """By id, since PyTorch keeps the test in a reference cycle, which would keep the value's tensors alive."""
    identity = id(value)
    return lambda node: id(node) != identity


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
