"""The arguments of one call, and which input of the file each of them feeds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from exporter.errors import InvalidInputError
from exporter.interface.metadata import Interface, ports_by_path
from exporter.interface.pytree import Path, PyTree
from exporter.runtime.signature import listed
from exporter.runtime.trees import bind
from exporter.validation.inputs.resizing import resized
from exporter.validation.inputs.sizes import Shapes

_SPARE_BYTES = 1 << 24  # of an input's storage outside the input, beyond which a copy leaves them out


@dataclasses.dataclass(frozen=True)
class Inputs:
    pytree: PyTree  # of the pair (args, kwargs)
    leaves: Mapping[Path, Any]
    places: Mapping[str, Path]  # the leaf that feeds each input of the file
    is_only_read: bool = False  # known from an earlier run, so that a run needs no copy

    @classmethod
    def of(cls, args: Sequence[object], kwargs: Mapping[str, object], interface: Interface) -> Inputs:
        named, form = (kwargs, None) if interface.arguments is None else bind(interface, args, kwargs)
        pytree = PyTree.of((tuple(args), dict(kwargs))).with_sequences(form)
        leaves = dict(pytree.leaves())
        places = {name: path for path, name in ports_by_path(form).items() if path in leaves}
        for name in (port.name for port in interface.inputs if port.name in named and port.name not in places):
            free = (path for path, leaf in leaves.items() if leaf is named[name] and path not in places.values())
            if (path := next(free, None)) is not None:
                places[name] = path
        places |= _rest_in_order(interface, leaves, places)
        detached = {path: leaf.detach() for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        return cls(pytree, leaves | detached, places)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.leaves[at] for name, at in self.places.items() if isinstance(self.leaves[at], torch.Tensor)}

    @property
    def shapes(self) -> Shapes:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def as_tensors(self) -> dict[str, torch.Tensor]:
        """Every input of the file, Python's numbers too."""
        leaves = {name: self.leaves[at] for name, at in self.places.items()}
        numbers = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, int | float)}
        return self.tensors | {name: torch.tensor(number, device="cpu") for name, number in numbers.items()}

    def is_fewer_rows_of(self, other: Inputs) -> bool:
        pairs = [(shape, other.shapes[name]) for name, shape in self.shapes.items()]
        return all(ours[1:] == theirs[1:] and list(ours) <= list(theirs) for ours, theirs in pairs)

    def feeds(self) -> dict[str, object]:
        given = {name: self.leaves[place] for name, place in self.places.items()}
        return given | {name: plain(tensor, copy=False) for name, tensor in self.tensors.items()}

    def arguments(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """(args, kwargs) in new containers, which a model is free to change."""
        return self.pytree.filled(self.leaves)

    def copy(self) -> Inputs:
        """The same tensors in other memory, with their strides, offsets and overlaps."""
        storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        return dataclasses.replace(self, leaves={path: _copied(leaf, storages) for path, leaf in self.leaves.items()})

    def replaced(self, values: Mapping[str, torch.Tensor]) -> Inputs:
        """With other values for these inputs. A Python number stays one."""
        tensors = self.tensors
        fresh = {self.places[name]: value if name in tensors else value.item() for name, value in values.items()}
        return dataclasses.replace(self, leaves={**self.leaves, **fresh})

    def resized(self, shapes: Shapes, cautious: bool) -> Inputs:
        tensors, leaves = self.tensors, dict(self.leaves)
        pairs = {pair for name, shape in shapes.items() for pair in zip(tensors[name].shape, shape, strict=True)}
        shrunk = sorted((old, new) for old, new in pairs if new < old)
        for name, shape in shapes.items():
            leaves[self.places[name]] = resized(name, tensors[name], shape, shrunk, cautious)
        return dataclasses.replace(self, leaves=leaves)


def plain(tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
    """A contiguous tensor on the CPU, as a file has it: a complex one gets a last axis of 2."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor.to_dense()
    if not copy and type(tensor) is torch.Tensor and tensor.is_cpu and _has_usual_strides(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _has_usual_strides(tensor: torch.Tensor) -> bool:
    """`is_contiguous` overlooks the stride of an axis of size 1."""
    return tensor.stride() == tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.dim()))


def _rest_in_order(interface: Interface, leaves: Mapping[Path, object], places: Mapping[str, Path]) -> dict[str, Path]:
    """The places of the inputs that were not matched by name, as in a file of another exporter."""
    optional = interface.optional_inputs
    names = [port.name for port in interface.inputs if port.name not in optional]
    unnamed = [name for name in names if name not in places]
    for kinds in (torch.Tensor, torch.Tensor | int | float):
        rest = [path for path, leaf in leaves.items() if isinstance(leaf, kinds) and path not in places.values()]
        if len(rest) == len(unnamed) or not unnamed:
            return dict(zip(unnamed, rest, strict=False))
    count = sum(isinstance(leaf, torch.Tensor) for leaf in leaves.values())
    raise InvalidInputError(f"the arguments hold {count} tensors, but the file takes {len(names)}: {listed(names)}")


def _copied(leaf: object, storages: dict[torch.UntypedStorage, torch.UntypedStorage]) -> object:
    if type(leaf) is list:
        return [_copied(item, storages) for item in leaf]
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if type(leaf) is not torch.Tensor or leaf.layout != torch.strided or leaf.is_conj() or leaf.is_neg():
        return leaf.clone()
    storage = leaf.untyped_storage()
    if storage.nbytes() > leaf.nbytes + _SPARE_BYTES:
        return leaf.clone()
    if storage not in storages:
        storages[storage] = storage.clone()
    return leaf.new_empty(0).set_(storages[storage], leaf.storage_offset(), leaf.shape, leaf.stride())
