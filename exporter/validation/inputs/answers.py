"""What an eager call gives back, in its result and in its arguments, taken apart as the file has it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from exporter.interface import objects
from exporter.interface.assignments import patch_between
from exporter.interface.metadata import UPDATED, Interface, ports_by_path
from exporter.interface.pytree import Path, PyTree


def result_leaves(returned: object, interface: Interface) -> dict[Path, object]:
    """A plain object stays whole if the file has no outputs for its tensors."""
    leaves = dict(PyTree.of(returned).with_sequences(interface.results).leaves())
    if interface.results is not None and interface.results.get("dict") is not None:
        return leaves
    if sum(isinstance(leaf, torch.Tensor) for leaf in leaves.values()) <= len(interface.outputs):
        return leaves
    return dict(PyTree.of(returned, _whole_if_plain).with_sequences(interface.results).leaves())


def _whole_if_plain(value: object) -> PyTree | None:
    is_container = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
    return PyTree(value) if not is_container and objects.fields_of_plain(value, ()) else None


def assigned_outputs(before: PyTree, interface: Interface) -> dict[str, object]:
    """What the model has put into the arguments that `before` was made of. An export of ours must have it all."""
    after = PyTree.of(before.value)
    now, ports = dict(after.with_sequences(interface.patch).leaves()), ports_by_path(interface.patch)
    found = {name: now.get(path) for path, name in ports.items()}
    found = {name: leaf for name, leaf in found.items() if isinstance(leaf, torch.Tensor | list | int | float)}
    earlier = dict(before.leaves())
    for path, leaf in PyTree.of(patch_between(before, after)).leaves() if interface.results else ():
        if isinstance(leaf, torch.Tensor) and path in now and path not in ports and not _equal(leaf, earlier.get(path)):
            found["_".join(map(str, ("argument", *path[1:]))) + UPDATED] = leaf
    return found


def _equal(new: torch.Tensor, old: object) -> bool:
    is_alike = isinstance(old, torch.Tensor) and (old.shape, old.dtype, old.device) == (
        new.shape,
        new.dtype,
        new.device,
    )
    return is_alike and bool(((new == old) | ((new != new) & (old != old))).all())


def item_by_item(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A sequence is compared by its length and by each item."""
    spread: dict[str, Any] = {}
    for name, output in outputs.items():
        if isinstance(output, list):
            spread[name] = torch.tensor(len(output), device="cpu")
            spread |= {f"{name}[{index}]": item for index, item in enumerate(output)}
        else:
            spread[name] = output
    return spread
