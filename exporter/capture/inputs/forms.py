"""What several examples show together: lists whose length varies, and inputs that may be left out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from exporter.interface.pytree import Path, PyTree


class ExampleItems(list[torch.Tensor]):
    """The example of a sequence. The interpreter copies it as it does a tensor."""

    varying: frozenset[int] = frozenset()  # the axes along which the items of all the examples differ

    def detach(self) -> ExampleItems:
        return ExampleItems(item.detach() for item in self)

    def clone(self) -> ExampleItems:
        return ExampleItems(item.clone() for item in self)


def forms_of(examples: Sequence[PyTree]) -> list[PyTree]:
    """One example for each set of tensors that they give, the fullest first."""
    forms: dict[frozenset[Path], PyTree] = {}
    for example in _with_sequences(examples):
        forms.setdefault(frozenset(tensor_paths(example)), example)
    return [forms[paths] for paths in sorted(forms, key=len, reverse=True)]


def tensor_paths(pytree: PyTree) -> list[Path]:
    return [path for path, leaf in pytree.leaves() if isinstance(leaf, (torch.Tensor, ExampleItems))]


def union_of(forms: Sequence[PyTree]) -> PyTree:
    """It has the tensors of each. It names and describes them, and cannot be filled."""
    first = next((form for form in forms if tensor_paths(form)), forms[0])
    if first.members is None or len(forms) == 1:
        return first
    keys = dict.fromkeys(key for form in (first, *forms) for key in form.members or ())
    members = {key: union_of([held for form in forms if (held := form.member((key,)))]) for key in keys}
    return dataclasses.replace(first, members=members)


def _with_sequences(examples: Sequence[PyTree]) -> Sequence[PyTree]:
    if len(examples) == 1 or any(example.members is None for example in examples):
        return examples
    if items := _items_of(examples):
        return [PyTree.sequence(example.value, PyTree(items)) for example in examples]
    tables = [dict(example.members or {}) for example in examples]
    for key in [key for key in tables[0] if all(key in table for table in tables)]:
        for table, member in zip(tables, _with_sequences([table[key] for table in tables]), strict=True):
            table[key] = member
    return [dataclasses.replace(example, members=table) for example, table in zip(examples, tables, strict=True)]


def _items_of(examples: Sequence[PyTree]) -> ExampleItems | None:
    """For lists of like tensors that have several lengths. One that is either empty or full is state."""
    lists = [example.value for example in examples]
    if any(type(items) is not list for items in lists) or len(set(map(len, lists)) - {0}) < 2:
        return None
    every = [item for items in lists for item in items]
    if not all(type(item) is torch.Tensor and item.layout == torch.strided and not item.is_nested for item in every):
        return None
    if len({(item.dtype, item.ndim, item.device) for item in every}) > 1 or every[0].is_complex():
        return None
    example = ExampleItems(next(filter(None, lists)))
    sizes = zip(*(item.shape for item in every), strict=True)
    example.varying = frozenset(axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1)
    return example
